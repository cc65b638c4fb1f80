//! The `processors` block.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::{self, MapAccess};
use serde_saphyr::{Location, Spanned};
use stacktap_export::{Action, Filter, Rule};
use stacktap_model::Attribute;

use super::components::{Component, keys};
use super::file::Mistake;
use super::value::{Value, choice};

pub enum Processor {
    Resource(ResourceKeys),
    Filter(FilterKeys),
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ResourceKeys {
    attributes: Vec<Spanned<Change>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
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
    "`insert`, `update`, `upsert` or `delete`",
    "insert" => Self::Set(Action::Insert),
    "update" => Self::Set(Action::Update),
    "upsert" => Self::Set(Action::Upsert),
    "delete" => Self::Delete
);

type Pairs = Spanned<BTreeMap<String, Value<String>>>;

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FilterKeys {
    include: Option<Vec<Pairs>>,
    exclude: Option<Vec<Pairs>>,
}

impl Component for Processor {
    fn read<'de, A: MapAccess<'de>>(kind: &str, map: &mut A) -> Result<Self, A::Error> {
        match kind {
            "resource" => keys(map).map(Self::Resource),
            "filter" => keys(map).map(Self::Filter),
            other => Err(de::Error::unknown_field(other, &["resource", "filter"])),
        }
    }
}

impl Processor {
    pub fn build(self, location: Location) -> Result<stacktap_export::Processor, Mistake> {
        match self {
            Self::Resource(ResourceKeys { attributes }) if attributes.is_empty() => {
                Err(Mistake::at(location, "expected a list of `attributes`"))
            }
            Self::Resource(ResourceKeys { attributes }) => attributes
                .into_iter()
                .map(action)
                .collect::<Result<_, _>>()
                .map(stacktap_export::Processor::Resource),
            Self::Filter(FilterKeys { include: None, exclude: None }) => {
                Err(Mistake::at(location, "expected `include` or `exclude`"))
            }
            Self::Filter(FilterKeys { include, exclude }) => {
                let rules =
                    |rules: Option<Vec<_>>| rules.into_iter().flatten().map(rule).collect::<Result<_, _>>();
                Ok(stacktap_export::Processor::Filter(Filter {
                    include: rules(include)?,
                    exclude: rules(exclude)?,
                }))
            }
        }
    }
}

fn action(
    Spanned { value: Change { key, value, action }, referenced, .. }: Spanned<Change>,
) -> Result<Action, Mistake> {
    let expected = match (action.0, value) {
        _ if key.0.is_empty() => "expected a `key` that is not empty",
        (Verb::Set(action), Some(value)) => return Ok(action(Attribute::text(key.0, value.0))),
        (Verb::Delete, None) => return Ok(Action::Delete(key.0)),
        (Verb::Set(_), None) => "expected a `value`",
        (Verb::Delete, Some(_)) => "expected no `value` with `delete`",
    };
    Err(Mistake::at(referenced, expected))
}

fn rule(pairs: Pairs) -> Result<Rule, Mistake> {
    if pairs.value.is_empty() || pairs.value.values().any(|glob| glob.0.is_empty()) {
        return Err(Mistake::at(pairs.referenced, "expected `attribute: glob` pairs, none of them empty"));
    }
    Ok(Rule::new(pairs.value.into_iter().map(|(key, glob)| (key, glob.0))))
}
