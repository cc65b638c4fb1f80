//! The named stacks of memory that is still in use, and of threads that are still blocked.
//!
//! Either may be days old, and its files long closed. So its stack is named once, with its own batch.

use hashbrown::{HashMap, HashSet};
use stacktap_memory::Share;
use stacktap_model::{Frame, FrameKind, Interned, Profile, Sample};

use crate::aggregate::{LossReason, Site};

const MAX_BYTES: usize = 64 << 20;
/// With its slot in the index, and its part of the names.
const FRAME_BYTES: usize = 256;

#[derive(Default)]
pub struct Sites {
    stack_of: HashMap<Site, u32>,
    table: Table,
    /// When the table last held only what was needed.
    tidy_bytes: usize,
}

#[derive(Default)]
struct Table {
    frames: Interned<Frame>,
    stacks: Interned<Box<[u32]>>,
    size_bytes: usize,
}

impl Table {
    fn insert<'a>(&mut self, stack: impl Iterator<Item = &'a Frame>) -> u32 {
        let known_frames = self.frames.len();
        let index = |frame: &Frame| {
            self.frames.get_index_of(frame).unwrap_or_else(|| self.frames.insert_full(frame.clone()).0) as u32
        };
        let stack: Box<[u32]> = stack.map(index).collect();
        let (bytes, (index, is_new)) = (size_of_val(&*stack) + 48, self.stacks.insert_full(stack));
        self.size_bytes += (self.frames.len() - known_frames) * FRAME_BYTES + if is_new { bytes } else { 0 };
        index as u32
    }

    fn get(&self, stack: u32) -> impl Iterator<Item = &Frame> {
        self.stacks[stack as usize].iter().map(|&frame| &self.frames[frame as usize])
    }
}

impl Sites {
    /// `profile` has the stacks of the interval with this number.
    pub fn add_readings(
        &mut self,
        profile: &mut Profile,
        number: u32,
        readings: Vec<(Site, Sample)>,
        lasting: &HashSet<Site>,
    ) {
        let needed = lasting.iter().chain(readings.iter().map(|(site, _)| site));
        for &site in needed.filter(|site| site.interval == number) {
            if !self.stack_of.contains_key(&site) && !self.is_full() {
                let frames =
                    profile.stacks.get(site.stack).iter().map(|&frame| &profile.frames[frame as usize]);
                self.stack_of.insert(site, self.table.insert(frames));
            }
        }
        self.copy_into(profile, readings);
        let has_dropped_some = self.stack_of.extract_if(|site, _| !lasting.contains(site)).count() > 0;
        if self.table.size_bytes > self.tidy_bytes + self.tidy_bytes / 4
            || (has_dropped_some && self.is_full())
        {
            let (old, mut new_index) = (std::mem::take(&mut self.table), HashMap::new());
            for stack in self.stack_of.values_mut() {
                *stack = *new_index.entry(*stack).or_insert_with(|| self.table.insert(old.get(*stack)));
            }
            self.tidy_bytes = self.table.size_bytes;
        }
    }

    fn is_full(&self) -> bool {
        self.table.size_bytes >= MAX_BYTES || Share::Names.is_exceeded_by(2 * self.table.size_bytes)
    }

    /// Sites of different intervals often have one stack, so their samples become one.
    fn copy_into(&self, profile: &mut Profile, readings: Vec<(Site, Sample)>) {
        let (mut frames, mut stacks, mut positions) = (HashMap::new(), HashMap::new(), HashMap::new());
        let mut add_frame = |frame: Frame| {
            profile.frames.push(frame);
            profile.frames.len() as u32 - 1
        };
        for (site, sample) in readings {
            // A reading that has found nothing has one sample, with no value and no frames.
            let own = self.stack_of.get(&site).filter(|_| sample.value > 0).ok_or(sample.value > 0);
            let stack = *stacks.entry(own).or_insert_with(|| match own {
                Ok(&stack) => profile.stacks.push(self.table.stacks[stack as usize].iter().map(|&frame| {
                    *frames
                        .entry(frame)
                        .or_insert_with(|| add_frame(self.table.frames[frame as usize].clone()))
                })),
                Err(is_lost) => profile.stacks.push(is_lost.then(|| {
                    add_frame(Frame::named(FrameKind::Truncated, LossReason::Backlog.frame_name()))
                })),
            });
            let key = (sample.event, sample.resource, sample.thread, sample.link, sample.unix_nanos, stack);
            let position = *positions.entry(key).or_insert(profile.samples.len());
            match profile.samples.get_mut(position) {
                Some(equal) => equal.value = equal.value.saturating_add(sample.value),
                None => profile.samples.push(Sample { stack, ..sample }),
            }
        }
    }
}
