//! The tasks and goroutines that are suspended. No thread has their stacks, so they are read from outside.

mod goroutines;

use std::sync::Arc;

pub use goroutines::Goroutines;
use stacktap_ebpf::abi::{SpanRecord, TraceConfig};
use stacktap_host::ProcessMemory;

use crate::ScriptCode;

/// A process with more is not read.
pub(crate) const MAX_TASKS: usize = 1 << 22;
pub(crate) const MAX_TASK_FRAMES: usize = 1024;

/// Follows the tasks of one process. It runs on a helper thread, while the process goes on.
pub trait TaskReader: Send {
    /// `None` if the tasks cannot be listed at this moment.
    fn read(&mut self, memory: ProcessMemory, choice: Choice) -> Option<Suspended>;

    /// How the spans that it reads are to be decoded.
    fn trace_config(&self) -> Option<TraceConfig> {
        None
    }
}

/// About how many tasks to read, and a random number.
#[derive(Clone, Copy)]
pub struct Choice {
    pub most: usize,
    pub chance: usize,
}

/// Picks every so many tasks, from a random start.
pub(crate) struct Picker {
    choice: Choice,
    stride: usize,
    to_skip: usize,
    picked: usize,
}

impl Choice {
    pub(crate) fn among(self, expected: usize) -> Picker {
        let stride = expected.div_ceil(self.most).max(1);
        Picker { choice: self, stride, to_skip: self.chance % stride, picked: 0 }
    }
}

impl Picker {
    /// How many tasks the next one stands for, if it is to be read.
    pub fn pick(&mut self) -> Option<u64> {
        if self.to_skip > 0 {
            self.to_skip -= 1;
            return None;
        }
        let weight = self.stride as u64;
        (self.picked, self.to_skip) = (self.picked + 1, self.stride - 1);
        // There are more than expected.
        if self.picked > self.choice.most {
            self.choice.chance /= self.stride;
            (self.picked, self.stride) = (self.picked / 2, self.stride * 2);
            self.to_skip = self.choice.chance % self.stride;
        }
        Some(weight)
    }
}

pub type Suspended = Vec<Group>;

/// Tasks that are alike.
pub struct Group {
    /// Leaf first.
    pub frames: Vec<TaskFrame>,
    pub is_whole: bool,
    /// They wait only for their turn.
    pub is_ready: bool,
    pub span: Option<Box<SpanRecord>>,
    /// With those that were not read.
    pub count: u64,
}

pub enum TaskFrame {
    /// An address inside its instruction.
    Native(u64),
    /// With its line.
    Script(Arc<ScriptCode>, u32),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn over_all_starts_each_task_counts_once() {
        for (expected, starts) in [(10, 4), (0, 2 * 4 * 8)] {
            let mut weights = [0; 10];
            for chance in 0..starts {
                let mut picker = Choice { most: 3, chance }.among(expected);
                weights.iter_mut().for_each(|weight| *weight += picker.pick().unwrap_or(0));
            }
            assert_eq!(weights, [starts as u64; 10]);
        }
    }
}
