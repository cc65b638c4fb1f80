//! Merges many profiles into one, which holds each frame and each stack once.

use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use crate::{Event, Frame, Function, Interned, Link, Mapping, Profile, Resource, Sample, Stack, Thread};

/// About what a table's entry takes beside its texts, with its slot in the index.
const ENTRY_BYTES: usize = 112;

/// What a merged profile keeps, beside names and values.
#[derive(Clone, Copy, Default)]
pub struct Kept {
    /// Without them, samples that differ in nothing else become one, unless they are of a level.
    pub times: bool,
    /// Without them, the frames of one line become one.
    pub addresses: bool,
}

#[derive(Default)]
pub struct Merger {
    kept: Kept,
    span: Option<Range<u64>>,
    events: Interned<Event>,
    resources: Interned<Resource>,
    threads: Interned<Thread>,
    links: Interned<Link>,
    frames: Interned<Frame>,
    functions: HashSet<Arc<Function>>,
    mappings: HashSet<Arc<Mapping>>,
    /// The tree of calls: each node's parent and frame. Nodes count from 1, since 0 is the empty stack.
    nodes: Interned<(u32, u32)>,
    /// Each has a node in place of its stack.
    samples: Vec<Sample>,
    /// Without times: where each sample is, by all but its value.
    positions: HashMap<[u32; 5], u32>,
    table_bytes: usize,
}

/// The merged index of each entry of a profile's table, found when it is first needed.
struct Indices(Vec<Option<u32>>);

impl Indices {
    fn get(&mut self, index: u32, find: impl FnOnce(usize) -> u32) -> u32 {
        *self.0[index as usize].get_or_insert_with(|| find(index as usize))
    }
}

impl Merger {
    pub fn new(kept: Kept) -> Self {
        Self { kept, ..Self::default() }
    }

    pub fn add(&mut self, profile: &Profile) {
        // A profile that does not say when it was made must not stretch the span back to 1970.
        let own = profile.span();
        self.span = Some(match self.span.take() {
            Some(span) if own.start == 0 && span.start > 0 => span,
            Some(span) if span.start > 0 || own.start == 0 => {
                span.start.min(own.start)..span.end.max(own.end)
            }
            _ => own,
        });
        let events: Vec<_> = profile.events.iter().map(|event| intern(&mut self.events, event).0).collect();
        let [mut resources, mut threads, mut links, mut frames, mut stacks] = [
            profile.resources.len(),
            profile.threads.len(),
            profile.links.len(),
            profile.frames.len(),
            profile.stacks.len(),
        ]
        .map(|count| Indices(vec![None; count]));
        // Neighbouring stacks often begin alike, which saves looking up their first nodes.
        let mut path = Vec::new();
        for sample in &profile.samples {
            let link = sample.link.checked_sub(1);
            let sample = Sample {
                event: events[sample.event as usize],
                resource: resources.get(sample.resource, |index| self.resource(&profile.resources[index])),
                thread: sample.thread.map(|thread| {
                    threads.get(thread, |index| intern(&mut self.threads, &profile.threads[index]).0)
                }),
                stack: stacks.get(sample.stack, |_| {
                    self.node(profile, profile.stacks.get(sample.stack), &mut frames, &mut path)
                }),
                link: link.map_or(0, |link| {
                    1 + links.get(link, |index| intern(&mut self.links, &profile.links[index]).0)
                }),
                ..*sample
            };
            self.push(sample);
        }
    }

    fn push(&mut self, sample: Sample) {
        // Two readings of a level must stay apart.
        if self.kept.times || self.events[sample.event as usize].is_level() {
            return self.samples.push(sample);
        }
        let Sample { event, resource, thread, stack, link, .. } = sample;
        let key = [event, resource, thread.unwrap_or(u32::MAX), stack, link];
        let position = *self.positions.entry(key).or_insert(self.samples.len() as u32);
        match self.samples.get_mut(position as usize) {
            Some(equal) => equal.value = equal.value.saturating_add(sample.value),
            None => self.samples.push(Sample { unix_nanos: 0, ..sample }),
        }
    }

    fn resource(&mut self, resource: &Resource) -> u32 {
        let (index, is_new) = intern(&mut self.resources, resource);
        for attribute in resource.attributes.iter().filter(|_| is_new) {
            self.table_bytes += ENTRY_BYTES + attribute.key.len() + attribute.value.to_string().len();
        }
        index
    }

    /// `path` has the profile's frames and our nodes of the stack before, root first.
    fn node(
        &mut self,
        profile: &Profile,
        stack: &Stack,
        frames: &mut Indices,
        path: &mut Vec<(u32, u32)>,
    ) -> u32 {
        let shared = stack.iter().rev().zip(&*path).take_while(|(frame, step)| **frame == step.0).count();
        path.truncate(shared);
        let mut node = path.last().map_or(0, |step| step.1);
        for &own in stack.iter().rev().skip(shared) {
            let frame = frames.get(own, |index| self.frame(&profile.frames[index]));
            node = 1 + self.nodes.insert_full((node, frame)).0 as u32;
            path.push((own, node));
        }
        node
    }

    fn frame(&mut self, frame: &Frame) -> u32 {
        let mut frame =
            Frame { address: if self.kept.addresses { frame.address } else { 0 }, ..frame.clone() };
        if let Some(index) = self.frames.get_index_of(&frame) {
            return index as u32;
        }
        // Equal functions and mappings are shared, however many profiles bring their own copy.
        for line in &mut frame.lines {
            let Function { name, system_name, file, .. } = &*line.function;
            let bytes = name.len() + system_name.len() + file.len();
            self.table_bytes += size_of_val(line) + share(&mut self.functions, &mut line.function, bytes);
        }
        if let Some(mapping) = &mut frame.mapping {
            let bytes = 2 * ENTRY_BYTES + mapping.file_name.len() + mapping.path.len();
            self.table_bytes += share(&mut self.mappings, mapping, bytes);
        }
        self.frames.insert_full(frame).0 as u32
    }

    /// About how much memory the merger holds.
    pub fn size_bytes(&self) -> usize {
        let entries = self.resources.len() + self.threads.len() + self.links.len() + self.frames.len();
        let samples = size_of_val(&*self.samples) + 32 * self.positions.len();
        self.table_bytes + ENTRY_BYTES * entries + 28 * self.nodes.len() + samples
    }

    /// Gives up if the stacks, spelt out, would take more than `max_bytes`.
    pub fn finish(self, max_bytes: usize) -> Option<Profile> {
        let (mut profile, nodes) = self.into_tree();
        let mut stacks = Indices(vec![None; nodes.len() + 1]);
        for sample in &mut profile.samples {
            let node_at = |node: u32| nodes.get((node as usize).checked_sub(1)?);
            let path = std::iter::successors(node_at(sample.stack), |(parent, _)| node_at(*parent));
            sample.stack = stacks.get(sample.stack, |_| profile.stacks.push(path.map(|(_, frame)| *frame)));
            if profile.stacks.size_bytes() > max_bytes {
                return None;
            }
        }
        Some(profile)
    }

    /// The profile without stacks, and the parent and frame of each node of the tree of calls. A sample has a
    /// node in place of its stack. Nodes count from 1, and each comes after its parent.
    pub fn into_tree(self) -> (Profile, Vec<(u32, u32)>) {
        let span = self.span.unwrap_or_default();
        let mut profile = Profile {
            events: self.events.into_iter().collect(),
            resources: self.resources.into_iter().collect(),
            threads: self.threads.into_iter().collect(),
            frames: self.frames.into_iter().collect(),
            links: self.links.into_iter().collect(),
            samples: self.samples,
            ..Profile::default()
        };
        profile.samples.iter_mut().for_each(|sample| sample.unix_nanos = sample.unix_nanos.max(span.start));
        profile.set_span(span);
        (profile, self.nodes.into_iter().collect())
    }
}

/// Also says whether the value is new.
fn intern<T: Clone + Hash + Eq>(table: &mut Interned<T>, value: &T) -> (u32, bool) {
    let known = table.get_index_of(value);
    (known.unwrap_or_else(|| table.insert_full(value.clone()).0) as u32, known.is_none())
}

/// Replaces the value with an equal one from the set. Returns the bytes that the set has grown by.
fn share<T: Hash + Eq>(set: &mut HashSet<Arc<T>>, value: &mut Arc<T>, text_bytes: usize) -> usize {
    let count = set.len();
    *value = set.get_or_insert(value.clone()).clone();
    (set.len() - count) * (ENTRY_BYTES + text_bytes)
}
