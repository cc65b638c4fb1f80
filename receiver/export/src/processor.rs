//! Processors change a profile on its way to a pipeline's exporters.

use std::borrow::Cow;

use stacktap_model::{Attribute, Profile, Resource, Sample, Value};
use wildmatch::WildMatch;

#[derive(Clone)]
pub enum Processor {
    /// Applied to each resource, in order.
    Resource(Vec<Action>),
    Filter(Filter),
}

#[derive(Clone)]
pub enum Action {
    /// Only where the key is absent.
    Insert(Attribute),
    /// Only where the key is present.
    Update(Attribute),
    Upsert(Attribute),
    Delete(String),
}

/// Keeps a sample that matches no `exclude` rule and, if there are any, an `include` rule.
#[derive(Clone)]
pub struct Filter {
    pub include: Vec<Rule>,
    pub exclude: Vec<Rule>,
}

/// Pairs of a key and a glob, all of which must match.
#[derive(Clone)]
pub struct Rule(Vec<(String, WildMatch)>);

impl Processor {
    /// The profile is copied only if it has to change.
    pub fn apply(&self, profile: &mut Cow<'_, Profile>) {
        match self {
            Self::Resource(actions) => {
                for resource in &mut profile.to_mut().resources {
                    actions.iter().for_each(|action| action.apply(resource));
                }
            }
            Self::Filter(filter) => {
                let kept: Vec<_> =
                    profile.samples.iter().filter(|sample| filter.keeps(profile, sample)).copied().collect();
                if kept.len() < profile.samples.len() {
                    *profile = Cow::Owned(profile.subset(&kept).0);
                }
            }
        }
    }
}

impl Action {
    fn apply(&self, resource: &mut Resource) {
        if let Self::Update(new) | Self::Upsert(new) = self
            && let Some(old) = resource.attributes.iter_mut().find(|old| old.key == new.key)
        {
            old.value = new.value.clone();
        }
        match self {
            Self::Insert(new) | Self::Upsert(new) => resource.insert(new.clone()),
            Self::Delete(key) => resource.attributes.retain(|old| old.key != *key),
            Self::Update(_) => {}
        }
    }
}

impl Filter {
    fn keeps(&self, profile: &Profile, sample: &Sample) -> bool {
        let any = |rules: &[Rule]| rules.iter().any(|rule| rule.matches(profile, sample));
        (self.include.is_empty() || any(&self.include)) && !any(&self.exclude)
    }
}

impl Rule {
    pub fn new(pairs: impl IntoIterator<Item = (String, String)>) -> Self {
        Self(pairs.into_iter().map(|(key, glob)| (key, WildMatch::new(&glob))).collect())
    }

    fn matches(&self, profile: &Profile, sample: &Sample) -> bool {
        let thread = sample.thread.map(|thread| &profile.threads[thread as usize]);
        self.0.iter().all(|(key, glob)| match &**key {
            "profile.type" => glob.matches(&profile.events[sample.event as usize].name),
            "thread.name" => thread.is_some_and(|thread| glob.matches(&thread.name)),
            "thread.id" => thread.is_some_and(|thread| glob.matches(&thread.id.to_string())),
            _ => profile.resources[sample.resource as usize].attributes.iter().any(|attribute| {
                attribute.key == *key
                    && match &attribute.value {
                        Value::Text(text) => glob.matches(text),
                        Value::Integer(number) => glob.matches(&number.to_string()),
                        Value::List(texts) => texts.iter().any(|text| glob.matches(text)),
                    }
            }),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::testing::profile_of;

    #[test]
    fn actions_mind_whether_the_key_is_there() {
        let mut profile =
            Cow::Owned(profile_of(&[&[("a", "old"), ("b", "old"), ("c", "old"), ("d", "old")]]));
        let new = |key| Attribute::text(key, "new");
        let each = |keys: [&'static str; 2], action: fn(Attribute) -> Action| keys.map(new).map(action);
        let actions = [
            each(["a", "e"], Action::Insert),
            each(["b", "f"], Action::Update),
            each(["c", "g"], Action::Upsert),
        ];
        Processor::Resource([&actions.concat()[..], &[Action::Delete("d".into())]].concat())
            .apply(&mut profile);
        let expected = [Attribute::text("a", "old"), new("b"), new("c"), new("e"), new("g")];
        assert_eq!(profile.resources[0].attributes, expected);
    }

    #[test]
    fn a_rule_needs_all_of_its_pairs_and_exclude_wins() {
        let whole = profile_of(&[&[("name", "web-1")], &[("name", "web-2")], &[("name", "db")], &[]]);
        let rule =
            |pairs: &[(&str, &str)]| Rule::new(pairs.iter().map(|&(key, glob)| (key.into(), glob.into())));
        let filter = Filter {
            include: vec![rule(&[("name", "web-*"), ("profile.type", "tracepoint:*")])],
            exclude: vec![rule(&[("name", "*2")])],
        };
        let mut profile = Cow::Borrowed(&whole);
        Processor::Filter(filter).apply(&mut profile);
        assert_eq!(profile.resources, whole.resources[..1]);
        assert_eq!(profile.samples.iter().map(|sample| sample.event).collect::<Vec<_>>(), [2]);
    }
}
