//! Go's list of all goroutines, and their stacks by frame pointers.

use std::collections::HashMap;
use std::ops::Range;

use stacktap_binary::{Executable, IS_ARM64};
use stacktap_ebpf::abi::TraceConfig;
use stacktap_ebpf::read_go_labels;
use stacktap_host::ProcessMemory;
use zerocopy::IntoBytes;

use super::{Choice, Group, MAX_TASK_FRAMES, MAX_TASKS, Suspended, TaskFrame, TaskReader, Timed};
use crate::common::memory::{Cached, Memory, Snapshot};
use crate::traces::go_layout;

/// Of a `g`, up to its labels in any release.
const WORDS: usize = 46;
// In words.
const STACK_TOP: usize = 1;
const STACK_POINTER: usize = 7;
const ADDRESS: usize = 8;
const ITSELF: usize = 9;

const RUNNABLE: u32 = 1;
/// Waiting, stopped for the collector, and found to wait for ever.
const PARKED: [u32; 3] = [4, 9, 10];
const IS_BEING_SCANNED: u32 = 0x1000;
const MAX_STACK_BYTES: u64 = 128 << 10;

#[derive(Clone)]
pub struct Goroutines {
    /// The variables `allglen` and `allgptr`.
    count: u64,
    list: u64,
    /// The function through which a goroutine leaves by itself, and the one at the root of every stack.
    mcall: u64,
    goexit: Range<u64>,
    // In words.
    frame_pointer: usize,
    status: usize,
    labels: TraceConfig,
}

#[derive(PartialEq, Eq, Hash)]
struct Goroutine {
    addresses: Vec<u64>,
    is_whole: bool,
    is_ready: bool,
    labels: u64,
}

impl Goroutines {
    /// In the file's own addresses. The variables are found from the code that uses them, which stripping leaves.
    pub fn of(program: &Executable) -> Option<Self> {
        let release = program.go_release()?;
        let (frame_pointer, status) = match release {
            18..=22 => (13, 18),
            23..=24 => (13, 19),
            25..=27 => (12, 18),
            _ => return None,
        };
        let [each, mcall, goexit] =
            program.go_functions(["runtime.forEachGRace", "runtime.mcall", "runtime.goexit"]);
        let &[count, list] = program.data_used_by(&each?).first_chunk()?;
        let (mcall, goexit, labels) = (mcall?.start, goexit?, go_layout(release)?);
        Some(Self { count, list, mcall, goexit, frame_pointer, status, labels })
    }

    /// `bias` leads from the process's addresses to the file's own, wrapping.
    pub fn in_process(&self, bias: u64) -> Box<dyn TaskReader> {
        let [count, list, mcall, start, end] =
            [self.count, self.list, self.mcall, self.goexit.start, self.goexit.end]
                .map(|address| address.wrapping_sub(bias));
        Box::new(Self { count, list, mcall, goexit: start..end, ..*self })
    }

    fn read_from(&self, memory: &impl Memory, choice: Choice) -> Option<Suspended> {
        // The runtime stores a longer list before its length.
        let count = memory.word(self.count, 0).filter(|&count| count <= MAX_TASKS as u64)? as usize;
        let (list, mut picker) = (memory.word(self.list, 0)?, choice.among(count));
        let (pointers, structs) = (Cached::by_pages(memory), Cached::by_pages(memory));
        let (mut counts, mut buffer) = (HashMap::<Goroutine, u64>::new(), Vec::new());
        for (index, weight) in (0..count).filter_map(|index| Some((index, picker.pick()?))) {
            let address = pointers.word(list, index as u32 * 8)?;
            let Some(found) = self.goroutine(&structs, memory, address, &mut buffer) else { continue };
            // One that has run meanwhile may give a stack that never was. That is harmless if another has it.
            if counts.contains_key(&found)
                || self.goroutine(memory, memory, address, &mut buffer).as_ref() == Some(&found)
            {
                *counts.entry(found).or_default() += weight;
            }
        }
        let labels = Cached::new(memory);
        let group = |(found, count): (Goroutine, u64)| Group {
            frames: found.addresses.into_iter().map(TaskFrame::Native).collect(),
            is_whole: found.is_whole,
            is_ready: found.is_ready,
            span: (found.labels != 0)
                .then(|| {
                    read_go_labels(&|address, out| labels.read(address, out), &self.labels, found.labels)
                })
                .flatten(),
            count,
        };
        Some(counts.into_iter().map(group).collect())
    }

    /// `None` for one that is running, is in a system call, or has ended.
    fn goroutine(
        &self,
        structs: &impl Memory,
        memory: &impl Memory,
        address: u64,
        buffer: &mut Vec<u8>,
    ) -> Option<Goroutine> {
        let mut g = [0u64; WORDS];
        let is_read = structs.read(address, g.as_mut_bytes()) == size_of_val(&g);
        let status = g[self.status] as u32 & !IS_BEING_SCANNED;
        if !is_read || g[ITSELF] != address || !(status == RUNNABLE || PARKED.contains(&status)) {
            return None;
        }
        // On arm64 a frame's record begins below its stack pointer.
        let start = g[STACK_POINTER].checked_sub(8)?;
        buffer.resize(g[STACK_TOP].checked_sub(start)?.min(MAX_STACK_BYTES) as usize, 0);
        let length = memory.read(start, buffer);
        let stack = Snapshot { start, bytes: &buffer[..length] };

        let mut addresses = vec![g[ADDRESS].wrapping_sub(1)];
        // One that is new, or was stopped as it checked its stack, is in a function that has no frame yet.
        let caller = match IS_ARM64 {
            true => Some(g[self.frame_pointer - 1]).filter(|&link| link != 0),
            false => (!self.has_left(structs, g[ADDRESS])).then(|| stack.word(start, 8)).flatten(),
        };
        if let Some(caller) = caller {
            addresses = vec![g[ADDRESS], caller.wrapping_sub(1)];
        }
        let (mut frame, is_root) =
            (g[self.frame_pointer], |last: Option<&u64>| last.is_some_and(|last| self.goexit.contains(last)));
        while !is_root(addresses.last())
            && addresses.len() < MAX_TASK_FRAMES
            && let (Some(outer), Some(caller)) = (stack.word(frame, 0), stack.word(frame, 8))
        {
            addresses.push(caller.wrapping_sub(1));
            frame = if outer > frame { outer } else { 0 };
        }
        let labels = g[self.labels.go_labels_at as usize / 8];
        Some(Goroutine {
            is_whole: is_root(addresses.last()),
            addresses,
            is_ready: status == RUNNABLE,
            labels,
        })
    }

    /// Whether the instruction before the address calls `mcall`.
    fn has_left(&self, memory: &impl Memory, address: u64) -> bool {
        let distance = memory.half(address.wrapping_sub(4), 0);
        distance.is_some_and(|distance| address.wrapping_add_signed((distance as i32).into()) == self.mcall)
    }
}

impl TaskReader for Goroutines {
    fn read(&mut self, memory: ProcessMemory, choice: Choice) -> Option<Suspended> {
        Timed::read(memory, |memory| self.read_from(memory, choice))
    }

    fn trace_config(&self) -> Option<TraceConfig> {
        Some(self.labels)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_goroutines() {
        let labels = go_layout(27).unwrap();
        let reader = Goroutines {
            count: 0,
            list: 8,
            mcall: 0x100,
            goexit: 0x5000..0x5010,
            frame_pointer: 12,
            status: 18,
            labels,
        };
        let mut seed = [0u64; 1024];
        seed[..3].copy_from_slice(&[1, 16, 24]);
        let g = [(STACK_TOP, 512), (STACK_POINTER, 448), (ADDRESS, 0x200), (ITSELF, 24), (12, 464), (18, 4)];
        g.into_iter().for_each(|(word, value)| seed[3 + word] = value);
        seed[58..62].copy_from_slice(&[480, 0x4001, 0, 0x5001]);
        // The distance of a call of `mcall`.
        seed[63] = (-0x100i64 as u64) << 32;
        let read = |bytes: &[u8]| {
            reader.read_from(&bytes.to_vec(), Choice { most: 64, chance: 0 }).unwrap_or_default()
        };
        let [Group { frames, is_whole: true, count: 1, .. }] = &read(seed.as_bytes())[..] else {
            panic!("one whole stack")
        };
        assert!(matches!(
            frames[..],
            [TaskFrame::Native(0x1ff), TaskFrame::Native(0x4000), TaskFrame::Native(0x5000)]
        ));
        stacktap_fuzz::run("goroutines", &[seed.as_bytes()], |bytes| !read(bytes).is_empty());
    }
}
