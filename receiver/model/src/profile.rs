use std::ops::Range;

use crate::{Event, Frame, FrameKind, Line, Link, Resource, Stacks, Thread};

/// The samples of one span of time. Its tables may hold equal entries; encoders merge them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    /// Every sample's time lies in `start..start + duration`.
    pub start_unix_nanos: u64,
    pub duration_nanos: u64,
    pub events: Vec<Event>,
    pub resources: Vec<Resource>,
    pub threads: Vec<Thread>,
    pub frames: Vec<Frame>,
    pub stacks: Stacks,
    pub links: Vec<Link>,
    pub samples: Vec<Sample>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Sample {
    pub event: u32,
    pub resource: u32,
    pub thread: Option<u32>,
    pub stack: u32,
    /// A position in `links`, counted from 1. 0 outside any span.
    pub link: u32,
    pub unix_nanos: u64,
    /// In the event's measure, scaled to stand for what was skipped too.
    pub value: u64,
}

impl Profile {
    pub fn link(&self, sample: &Sample) -> Option<&Link> {
        sample.link.checked_sub(1).map(|index| &self.links[index as usize])
    }

    pub fn span(&self) -> Range<u64> {
        self.start_unix_nanos..self.start_unix_nanos.saturating_add(self.duration_nanos)
    }

    /// Formats that keep no time for a sample put them all at the start, and those of a level at the end.
    pub fn has_times(&self) -> bool {
        self.samples.iter().any(|sample| sample.unix_nanos > self.start_unix_nanos && !self.is_level(sample))
    }

    /// A stack's functions, inlined ones included, from the leaf to the root.
    pub fn lines(&self, stack: u32) -> impl DoubleEndedIterator<Item = (&Frame, &Line)> {
        let frames = self.stacks.get(stack).iter().map(|&frame| &self.frames[frame as usize]);
        frames.flat_map(|frame| frame.lines.iter().map(move |line| (frame, line)))
    }

    /// The marker at the root of a stack that was truncated.
    pub fn truncation(&self, stack: u32) -> Option<&Line> {
        self.lines(stack)
            .next_back()
            .filter(|(frame, _)| frame.kind == FrameKind::Truncated)
            .map(|(_, line)| line)
    }

    /// A profile of some of this one's samples, with only the entries that they need. Also gives
    /// the index that each of its resources had here.
    pub fn subset(&self, samples: &[Sample]) -> (Self, Vec<u32>) {
        let [mut resources, mut threads, mut stacks, mut frames, mut links] = [
            self.resources.len(),
            self.threads.len(),
            self.stacks.len(),
            self.frames.len(),
            self.links.len(),
        ]
        .map(Renumbering::of);
        let renumber = |sample: &Sample| Sample {
            resource: resources.keep(sample.resource),
            thread: sample.thread.map(|thread| threads.keep(thread)),
            stack: stacks.keep(sample.stack),
            link: sample.link.checked_sub(1).map_or(0, |index| links.keep(index) + 1),
            ..*sample
        };
        let mut subset = Self { samples: samples.iter().map(renumber).collect(), ..Self::default() };
        for &stack in &stacks.kept {
            subset.stacks.push(self.stacks.get(stack).iter().map(|&frame| frames.keep(frame)));
        }
        (subset.start_unix_nanos, subset.duration_nanos) = (self.start_unix_nanos, self.duration_nanos);
        subset.events = self.events.clone();
        subset.resources = resources.select(&self.resources);
        subset.threads = threads.select(&self.threads);
        subset.frames = frames.select(&self.frames);
        subset.links = links.select(&self.links);
        (subset, resources.kept)
    }

    /// Sets the profile's span, widened to hold every sample.
    pub fn set_span(&mut self, unix_nanos: Range<u64>) {
        let times = || self.samples.iter().map(|sample| sample.unix_nanos);
        let start = times().fold(unix_nanos.start, u64::min);
        let end = times().map(|time| time + 1).fold(unix_nanos.end.max(start + 1), u64::max);
        (self.start_unix_nanos, self.duration_nanos) = (start, end - start);
    }

    /// Adds the samples of a profile with the same events.
    pub fn append(&mut self, other: Self) {
        if self.duration_nanos == 0 {
            *self = other;
            return;
        }
        let end = self.span().end.max(other.span().end);
        self.start_unix_nanos = self.start_unix_nanos.min(other.start_unix_nanos);
        self.duration_nanos = end - self.start_unix_nanos;

        let [resources, threads, frames, stacks, links] = [
            self.resources.len(),
            self.threads.len(),
            self.frames.len(),
            self.stacks.len(),
            self.links.len(),
        ]
        .map(|count| count as u32);
        self.samples.extend(other.samples.iter().map(|sample| Sample {
            resource: sample.resource + resources,
            thread: sample.thread.map(|thread| thread + threads),
            stack: sample.stack + stacks,
            link: if sample.link == 0 { 0 } else { sample.link + links },
            ..*sample
        }));
        for stack in other.stacks.iter() {
            self.stacks.push(stack.iter().map(|frame| frame + frames));
        }
        self.resources.extend(other.resources);
        self.threads.extend(other.threads);
        self.frames.extend(other.frames);
        self.links.extend(other.links);
    }
}

/// New indices for the entries of a table that are kept.
struct Renumbering {
    new_index: Vec<Option<u32>>,
    kept: Vec<u32>,
}

impl Renumbering {
    fn of(count: usize) -> Self {
        Self { new_index: vec![None; count], kept: Vec::new() }
    }

    fn keep(&mut self, index: u32) -> u32 {
        *self.new_index[index as usize].get_or_insert_with(|| {
            self.kept.push(index);
            self.kept.len() as u32 - 1
        })
    }

    fn select<T: Clone>(&self, table: &[T]) -> Vec<T> {
        self.kept.iter().map(|&index| table[index as usize].clone()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn one_sample(process: &str, frames: Vec<Frame>, start: u64) -> Profile {
        let mut stacks = Stacks::default();
        let stack = stacks.push(0..frames.len() as u32);
        Profile {
            start_unix_nanos: start,
            duration_nanos: 10,
            events: vec![Event::cpu(1)],
            resources: vec![Resource { name: process.into(), attributes: Vec::new() }],
            threads: vec![Thread { id: 1, name: process.into() }],
            frames,
            stacks,
            links: vec![Link { span_id: start.to_be_bytes(), ..Link::default() }],
            samples: vec![Sample {
                event: 0,
                value: 1,
                resource: 0,
                thread: Some(0),
                stack,
                link: 1,
                unix_nanos: start,
            }],
        }
    }

    #[test]
    fn appended_samples_keep_their_meaning() {
        let mut profile = Profile::default();
        profile.append(one_sample("a", vec![Frame::named(FrameKind::Native, "f")], 100));
        profile.append(one_sample("b", vec![Frame::named(FrameKind::Go, "g"), Frame::truncated("why")], 110));

        assert_eq!((profile.start_unix_nanos, profile.duration_nanos), (100, 20));
        let [first, second] = profile.samples[..] else { panic!("two samples") };
        assert_eq!(profile.resources[second.resource as usize].name, "b");
        assert_eq!(profile.threads[second.thread.unwrap() as usize].name, "b");
        let names: Vec<_> = profile.lines(second.stack).map(|(_, line)| &*line.function.name).collect();
        assert_eq!(names, ["g", "[truncated: why]"]);
        assert!(profile.truncation(first.stack).is_none() && profile.truncation(second.stack).is_some());

        let (subset, resources) = profile.subset(&[second]);
        let alone = one_sample("b", vec![Frame::named(FrameKind::Go, "g"), Frame::truncated("why")], 110);
        assert_eq!(
            (subset, resources),
            (Profile { start_unix_nanos: 100, duration_nanos: 20, ..alone }, vec![1])
        );
    }
}
