use crate::{Frame, FrameKind, Line, Resource, Stacks, Thread};

/// The CPU samples of one span of time. Its tables may hold equal entries; encoders merge them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Profile {
    /// Every sample's time lies in `start..start + duration`.
    pub start_unix_nanos: u64,
    pub duration_nanos: u64,
    /// The CPU time that one sample stands for.
    pub period_nanos: u64,
    pub resources: Vec<Resource>,
    pub threads: Vec<Thread>,
    pub frames: Vec<Frame>,
    pub stacks: Stacks,
    pub samples: Vec<Sample>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Sample {
    pub resource: u32,
    pub thread: Option<u32>,
    pub stack: u32,
    pub unix_nanos: u64,
}

impl Profile {
    /// A stack's functions, inlined ones included, from the leaf to the root.
    pub fn lines(&self, stack: u32) -> impl DoubleEndedIterator<Item = (&Frame, &Line)> {
        let frames = self.stacks.get(stack).iter().map(|&frame| &self.frames[frame as usize]);
        frames.flat_map(|frame| frame.lines.iter().map(move |line| (frame, line)))
    }

    /// The marker at the root of a stack that was cut short.
    pub fn truncation(&self, stack: u32) -> Option<&Line> {
        self.lines(stack)
            .next_back()
            .filter(|(frame, _)| frame.kind == FrameKind::Truncated)
            .map(|(_, line)| line)
    }

    /// Adds the samples of a profile with the same period.
    pub fn append(&mut self, other: Self) {
        if self.duration_nanos == 0 {
            *self = other;
            return;
        }
        let end =
            (self.start_unix_nanos + self.duration_nanos).max(other.start_unix_nanos + other.duration_nanos);
        self.start_unix_nanos = self.start_unix_nanos.min(other.start_unix_nanos);
        self.duration_nanos = end - self.start_unix_nanos;

        let [resources, threads, frames, stacks] =
            [self.resources.len(), self.threads.len(), self.frames.len(), self.stacks.len()]
                .map(|count| count as u32);
        self.samples.extend(other.samples.iter().map(|sample| Sample {
            resource: sample.resource + resources,
            thread: sample.thread.map(|thread| thread + threads),
            stack: sample.stack + stacks,
            unix_nanos: sample.unix_nanos,
        }));
        for stack in other.stacks.iter() {
            self.stacks.push(stack.iter().map(|frame| frame + frames));
        }
        self.resources.extend(other.resources);
        self.threads.extend(other.threads);
        self.frames.extend(other.frames);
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
            period_nanos: 1,
            resources: vec![Resource { name: process.into(), attributes: Vec::new() }],
            threads: vec![Thread { id: 1, name: process.into() }],
            frames,
            stacks,
            samples: vec![Sample { resource: 0, thread: Some(0), stack, unix_nanos: start }],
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
    }
}
