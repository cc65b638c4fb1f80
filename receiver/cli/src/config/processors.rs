//! The `processors` block.

use std::collections::BTreeMap;

use serde::Deserialize;
use stacktap_export::{Action, Filter, Rule};
use stacktap_memory::MIN_LIMIT;
use stacktap_model::Attribute;
use stacktap_sampler::MemoryLimit;

use super::MIB;
use super::components::Component;
use super::mistake::{Location, Mistake, Notes};
use super::quantity::{CountOrZero, Percentage};
use super::reader::{Located, Reader};
use super::value::{Value, choice};

pub enum Processor {
    Step(stacktap_export::Processor),
    /// The Collector's `memory_limiter`, in bytes.
    MemoryLimit(Located<usize>),
    /// A processor of the Collector's that is ignored, since stacktap does that work by itself.
    Idle,
}

#[derive(Deserialize)]
struct MemoryLimiter {
    limit_mib: Option<Located<Value<CountOrZero>>>,
    limit_percentage: Option<Located<Value<Percentage>>>,
}

#[derive(Deserialize)]
struct ResourceKeys {
    #[serde(default)]
    attributes: Vec<Located<Change>>,
}

#[derive(Deserialize)]
struct Change {
    key: Value<String>,
    value: Option<Value<String>>,
    action: Value<Verb>,
}

enum Verb {
    Set(fn(Attribute) -> Action),
    Delete,
}

choice!(
    Verb,
    in any case,
    "`insert`, `update`, `upsert` or `delete`",
    "insert" => Self::Set(Action::Insert),
    "update" => Self::Set(Action::Update),
    "upsert" => Self::Set(Action::Upsert),
    "delete" => Self::Delete
);

type Pairs = Located<BTreeMap<String, Value<String>>>;

#[derive(Deserialize)]
struct FilterKeys {
    include: Option<Vec<Pairs>>,
    exclude: Option<Vec<Pairs>>,
}

impl Component for Processor {
    const NOUN: &str = "processor";
    const TYPES: &[&str] = &["resource", "filter", "memory_limiter", "batch"];
    const OTHERWISE: &str = "for any other, send the profiles through a Collector that has it";

    fn read(kind: &str, id: Location, keys: Reader<'_>) -> Result<Option<Self>, Mistake> {
        let (block, reason) = match kind {
            "resource" => return keys.read::<ResourceKeys>()?.build(id).map(Self::Step).map(Some),
            "filter" => return keys.read::<FilterKeys>()?.build(id).map(Self::Step).map(Some),
            "memory_limiter" => return keys.read::<MemoryLimiter>()?.build(id, keys.notes).map(Some),
            "batch" => (kind, "stacktap sends one batch in each `collection_interval` by itself"),
            "k8s_attributes" | "k8sattributes" => {
                ("k8s_attributes", "stacktap adds the attributes of each pod and container by itself")
            }
            "resource_detection" | "resourcedetection" => (
                "resource_detection",
                "stacktap adds the host's attributes and OTEL_RESOURCE_ATTRIBUTES by itself",
            ),
            _ => return Ok(None),
        };
        keys.own_entries(block, &[])?;
        keys.notes.ignore(id, kind, reason);
        Ok(Some(Self::Idle))
    }
}

impl Processor {
    /// What it does to each profile, if anything.
    pub fn step(&self) -> Option<stacktap_export::Processor> {
        if let Self::Step(step) = self { Some(step.clone()) } else { None }
    }
}

/// The lowest memory limit that any of these processors sets.
pub fn memory_limit(processors: &[&Processor]) -> Option<Located<MemoryLimit>> {
    let limits = processors.iter().filter_map(|processor| match processor {
        Processor::MemoryLimit(limit) => Some(limit),
        _ => None,
    });
    let least = limits.min_by_key(|limit| limit.value)?;
    Some(Located { value: MemoryLimit::Bytes(least.value), location: least.location })
}

impl MemoryLimiter {
    fn build(self, id: Location, notes: &Notes) -> Result<Processor, Mistake> {
        // As in the Collector, 0 is unset and `limit_mib` wins.
        let percentage = self.limit_percentage.filter(|percentage| percentage.value.0.0 > 0);
        match (self.limit_mib.filter(|limit| limit.value.0.0 > 0), percentage) {
            (Some(Located { value: Value(CountOrZero(mebibytes)), location }), _) => {
                let value = mebibytes as usize * MIB as usize;
                if value < MIN_LIMIT {
                    return Err(Mistake::at(location, format!("expected at least {} MiB", MIN_LIMIT >> 20)));
                }
                Ok(Processor::MemoryLimit(Located { value, location }))
            }
            (None, Some(percentage)) => {
                let reason = "stacktap keeps within its cgroup's limit by itself";
                notes.ignore(percentage.location, "limit_percentage", reason);
                Ok(Processor::Idle)
            }
            (None, None) => Err(Mistake::at(id, "expected `limit_mib` or `limit_percentage`")),
        }
    }
}

impl ResourceKeys {
    fn build(self, id: Location) -> Result<stacktap_export::Processor, Mistake> {
        if self.attributes.is_empty() {
            return Err(Mistake::at(id, "expected a list of `attributes`"));
        }
        let actions = self.attributes.into_iter().map(action).collect::<Result<_, _>>()?;
        Ok(stacktap_export::Processor::Resource(actions))
    }
}

impl FilterKeys {
    fn build(self, id: Location) -> Result<stacktap_export::Processor, Mistake> {
        if self.include.is_none() && self.exclude.is_none() {
            return Err(Mistake::at(id, "expected `include` or `exclude`"));
        }
        let rules = |rules: Option<Vec<_>>| rules.into_iter().flatten().map(rule).collect::<Result<_, _>>();
        let (include, exclude) = (rules(self.include)?, rules(self.exclude)?);
        Ok(stacktap_export::Processor::Filter(Filter { include, exclude }))
    }
}

fn action(
    Located { value: Change { key, value, action }, location }: Located<Change>,
) -> Result<Action, Mistake> {
    let expected = match (action.0, value) {
        _ if key.0.is_empty() => "expected a `key` that is not empty",
        (Verb::Set(action), Some(value)) => return Ok(action(Attribute::text(key.0, value.0))),
        (Verb::Delete, None) => return Ok(Action::Delete(key.0)),
        (Verb::Set(_), None) => "expected a `value`",
        (Verb::Delete, Some(_)) => "expected no `value` with `delete`",
    };
    Err(Mistake::at(location, expected))
}

fn rule(pairs: Pairs) -> Result<Rule, Mistake> {
    if pairs.value.is_empty() || pairs.value.values().any(|glob| glob.0.is_empty()) {
        return Err(Mistake::at(pairs.location, "expected `attribute: glob` pairs, none of them empty"));
    }
    Ok(Rule::new(pairs.value.into_iter().map(|(key, glob)| (key, glob.0))))
}
