//! Applies a [`Filter`] to one part after another.

use std::borrow::Cow;
use std::collections::BTreeSet;

use stacktap_model::{Frame, FrameKind, Link, Profile, Sample, Stacks, Wait, type_name};

use crate::wall::{self, WALL};
use crate::{Condition, Error, Filter, Frames, Result};

/// The key of a process's name, which some formats have in place of attributes.
const PROCESS: &str = "process";
const THREAD_KEYS: [&str; 2] = ["thread.name", "thread.id"];

/// An attribute of the sample's resource, thread or link.
pub fn value_of<'a>(profile: &'a Profile, sample: &Sample, key: &str) -> Option<Cow<'a, str>> {
    let resource = &profile.resources[sample.resource as usize];
    let thread = sample.thread.map(|thread| &profile.threads[thread as usize]);
    let value = match resource.get(key) {
        Some(stacktap_model::Value::Text(text)) => Some(Cow::from(text)),
        Some(other) => Some(other.to_string().into()),
        None => match key {
            PROCESS => Some(Cow::from(&resource.name)),
            "thread.name" => thread.map(|thread| Cow::from(&thread.name)),
            "thread.id" => thread.map(|thread| thread.id.to_string().into()),
            Link::TRACE_LABEL => profile.link(sample).and_then(Link::trace_hex).map(Cow::from),
            Link::SPAN_LABEL => profile.link(sample).map(|link| link.span_hex().into()),
            _ => None,
        },
    };
    value.filter(|value| !value.is_empty())
}

pub struct Selection<'a> {
    filter: &'a Filter,
    /// What the parts have had, to tell a mistyped name from one that matches nothing.
    events: BTreeSet<String>,
    keys: BTreeSet<String>,
}

impl<'a> Selection<'a> {
    pub fn new(filter: &'a Filter) -> Self {
        Self { filter, events: BTreeSet::new(), keys: BTreeSet::new() }
    }

    /// Keeps the samples of the type and attributes. Shares are relative to these.
    pub fn choose_samples(&mut self, part: &mut Profile) {
        self.note_names(part);
        if self.filter.event.as_deref() == Some(WALL)
            && wall::is_in(part)
            && part.events.iter().all(|event| event.name != WALL)
        {
            wall::add_up(part);
        }
        let is_wanted: Vec<_> = part.events.iter().map(|event| self.filter.wants(&event.name)).collect();
        let mut samples = std::mem::take(&mut part.samples);
        let conditions = &self.filter.conditions;
        samples.retain(|sample| {
            let holds = |Condition { key, pattern }: &Condition| match (pattern, value_of(part, sample, key))
            {
                (Some(pattern), Some(value)) => pattern.matches(&value),
                (pattern, value) => pattern.is_none() && value.is_none(),
            };
            let passes =
                |key: &str| conditions.iter().any(|condition| condition.key == key && holds(condition));
            is_wanted[sample.event as usize] && conditions.iter().all(|condition| passes(&condition.key))
        });
        part.samples = samples;
    }

    fn note_names(&mut self, part: &Profile) {
        let note = |set: &mut BTreeSet<String>, name: &str| {
            if !set.contains(name) {
                set.insert(name.into());
            }
        };
        part.events.iter().for_each(|event| note(&mut self.events, &event.name));
        if wall::is_in(part) {
            note(&mut self.events, WALL);
        }
        if part.samples.is_empty() {
            return;
        }
        let attributes = part.resources.iter().flat_map(|resource| &resource.attributes);
        let thread = THREAD_KEYS.into_iter().filter(|_| !part.threads.is_empty());
        let link = [Link::TRACE_LABEL, Link::SPAN_LABEL].into_iter().filter(|_| !part.links.is_empty());
        let keys = attributes.map(|attribute| &*attribute.key).chain([PROCESS]).chain(thread).chain(link);
        keys.for_each(|key| note(&mut self.keys, key));
    }

    /// Keeps the stacks that match, and then only the chosen frames of each.
    pub fn choose_stacks(&self, part: &mut Profile) {
        for pattern in &self.filter.patterns {
            let (mut frames, mut stacks) = (vec![None; part.frames.len()], vec![None; part.stacks.len()]);
            let mut matches = |&frame: &u32| {
                let mut names = part.frames[frame as usize].lines.iter().map(|line| &line.function.name);
                *frames[frame as usize].get_or_insert_with(|| names.any(|name| pattern.is_match(name)))
            };
            part.samples.retain(|sample| {
                *stacks[sample.stack as usize]
                    .get_or_insert_with(|| part.stacks.get(sample.stack).iter().any(&mut matches))
            });
        }
        let (wants_script, stand_in) = match self.filter.frames {
            Frames::All => return,
            Frames::Script => (true, "[no script frames]"),
            Frames::Native => (false, "[no native frames]"),
        };
        part.frames.push(Frame::named(FrameKind::Native, stand_in));
        let mut stacks = Stacks::default();
        for stack in part.stacks.iter() {
            let kind = |frame: &u32| part.frames[*frame as usize].kind;
            let is_chosen =
                |frame: &u32| kind(frame) != FrameKind::Truncated && kind(frame).is_script() == wants_script;
            // The time still counts in the total, and a stack that was truncated still says so.
            let stand_in = (!stack.iter().any(is_chosen)).then_some(part.frames.len() as u32 - 1);
            let kept = stack.iter().filter(|frame| is_chosen(frame) || kind(frame) == FrameKind::Truncated);
            stacks.push(stand_in.into_iter().chain(kept.copied()));
        }
        part.stacks = stacks;
    }

    /// Refuses a type or a key that no part has had.
    pub fn check(&self, further_key: Option<&str>) -> Result {
        let list = |names: &BTreeSet<String>| Vec::from_iter(names.iter().map(String::as_str)).join(", ");
        if let Some(name) = self.filter.event.as_ref().filter(|_| !self.events.is_empty())
            && !self.events.iter().any(|event| self.filter.wants(event))
        {
            return Err(Error::Question(format!(
                "there is no type {name:?}; the types are {}",
                list(&self.events)
            )));
        }
        let needing = self.filter.conditions.iter().filter(|condition| condition.pattern.is_some());
        let mut keys = needing.map(|condition| &*condition.key).chain(further_key);
        match keys.find(|key| !self.keys.is_empty() && !self.keys.contains(*key)) {
            Some(key) => Err(Error::Question(format!(
                "no sample has the attribute {key:?}; they have {}",
                list(&self.keys)
            ))),
            None => Ok(()),
        }
    }

    pub fn events(&self) -> impl Iterator<Item = &String> {
        self.events.iter()
    }
}

impl Filter {
    /// A condition on the wait also asks for it.
    pub fn wants_idle(&self) -> bool {
        self.idle.unwrap_or_else(|| self.conditions.iter().any(|condition| condition.key == Wait::KEY))
    }

    /// pprof keeps only the letters and digits of an event's name.
    pub(crate) fn wants(&self, event: &str) -> bool {
        self.event.as_ref().is_none_or(|wanted| type_name(wanted) == type_name(event))
    }
}
