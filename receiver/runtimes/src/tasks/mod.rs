//! The tasks and goroutines that are suspended. No thread has their stacks, so they are read from outside.

mod goroutines;

use std::sync::Arc;

pub use goroutines::Goroutines;
use stacktap_ebpf::abi::{SpanRecord, TraceConfig};
use stacktap_host::ProcessMemory;

use crate::ScriptCode;
use crate::common::memory::Memory;

/// A process with more is not read.
pub(crate) const MAX_TASKS: usize = 1 << 22;
pub(crate) const MAX_TASK_FRAMES: usize = 1024;
/// Two tries fit into the time that a helper thread is waited for.
const READING_NANOS: u64 = 900_000_000;

/// Follows the tasks of one process. It runs on a helper thread, while the process goes on.
pub trait TaskReader: Send {
    /// `None` if the tasks cannot be listed at this moment.
    fn read(&mut self, memory: ProcessMemory, choice: Choice) -> Option<Suspended>;

    /// How the spans that it reads are to be decoded.
    fn trace_config(&self) -> Option<TraceConfig> {
        None
    }
}

/// The memory of a process, which becomes unreadable at a deadline. So no process can keep a reading going.
pub(crate) struct Timed {
    memory: ProcessMemory,
    deadline: u64,
}

impl Timed {
    /// `None` if the time has run out, since `read` has then seen only a part.
    pub fn read(memory: ProcessMemory, read: impl FnOnce(&Self) -> Option<Suspended>) -> Option<Suspended> {
        let timed = Self { memory, deadline: memory.host.now() + READING_NANOS };
        read(&timed).filter(|_| memory.host.now() < timed.deadline)
    }
}

impl Memory for Timed {
    fn read(&self, address: u64, out: &mut [u8]) -> usize {
        if self.memory.host.now() < self.deadline { self.memory.copy(address, out) } else { 0 }
    }
}

/// About how many tasks to read, and a random number.
#[derive(Clone, Copy)]
pub struct Choice {
    pub most: usize,
    pub chance: usize,
}

/// Cuts a list into runs of equal length, and picks one task from each.
pub(crate) struct Picker {
    chance: usize,
    most: usize,
    stride: usize,
    /// Until the stride doubles.
    runs_left: usize,
    position: usize,
}

impl Choice {
    pub(crate) fn among(self, expected: usize) -> Picker {
        let Self { most, chance } = self;
        Picker { chance, most, stride: expected.div_ceil(most).max(1), runs_left: most, position: 0 }
    }
}

impl Picker {
    /// How many tasks the next one stands for, if it is to be read.
    pub fn pick(&mut self) -> Option<u64> {
        let weight = (self.position == self.chance % self.stride).then_some(self.stride as u64);
        self.position = (self.position + 1) % self.stride;
        self.runs_left -= usize::from(self.position == 0);
        // There are more than expected.
        if self.runs_left == 0 {
            (self.stride, self.runs_left) = (2 * self.stride, self.most.div_ceil(2));
        }
        weight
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
        for (expected, starts) in [(10, 4), (0, 8)] {
            let mut weights = [0; 10];
            for chance in 0..starts {
                let mut picker = Choice { most: 3, chance }.among(expected);
                weights.iter_mut().for_each(|weight| *weight += picker.pick().unwrap_or(0));
            }
            assert_eq!(weights, [starts as u64; 10]);
        }
    }
}
