//! Finds the way from a thread's pointer to the interpreter's state for that thread.
//!
//! Interpreters keep it under a pthread key or in a thread-local variable, and where those lie
//! depends on the C library and on how the program was linked. So the places are searched for a pointer
//! to a state that refers back to the same thread. The kernel side makes the same check at every sample.

use stacktap_binary::{Executable, IS_ARM64};
use stacktap_ebpf::abi::{
    MAX_HOPS, PATH_INTO_PROGRAM, PATH_TO_ADDRESS, PROGRAM_ALIGNMENT, THREAD_PATHS, ThreadPath,
};
use stacktap_host::ProcessMemory;

use crate::common::memory::{Memory, PAGE_BYTES, is_pointer};

/// The C library's record of the thread, with glibc's first keys. It lies above the thread pointer
/// on x86-64, and below it on arm64.
const RECORD_WORDS: usize = if IS_ARM64 { 256 } else { 168 };
/// On the other side: the thread-local variables of the program and its first libraries.
const VARIABLE_WORDS: usize = 256;
/// Where glibc or musl has the table of each library's thread-local variables.
const MODULE_TABLES: &[i32] = if IS_ARM64 { &[0, -8] } else { &[8] };
const MODULE_TABLE_WORDS: usize = 128;
const BLOCK_WORDS: usize = 128;
/// Where glibc has the blocks of its later keys, or musl all of its keys, is within this.
const INDIRECT_RECORD_WORDS: usize = RECORD_WORDS + 32;

pub(crate) type Paths = [ThreadPath; THREAD_PATHS as usize];

/// Whether `id`, the address of a thread's record, belongs with this thread pointer.
pub(crate) fn is_thread_at(id: u64, thread_pointer: u64) -> bool {
    if IS_ARM64 { (1..=PAGE_BYTES).contains(&thread_pointer.wrapping_sub(id)) } else { id == thread_pointer }
}

/// Keys come first: a thread-local variable may be cleared while the thread is without the lock.
pub(crate) fn find_paths(
    memory: &impl Memory,
    thread_pointer: u64,
    is_state: impl Fn(u64) -> bool,
) -> Option<Paths> {
    let pointers = |base: u64, count| {
        (0..).step_by(8).zip(memory.words(base, count)).filter(|&(_, word)| is_pointer(word))
    };
    // The nearest come first.
    let beside = |is_below: bool, count: usize| -> Vec<(i32, u64)> {
        if !is_below {
            return pointers(thread_pointer, count).collect();
        }
        let start = thread_pointer.wrapping_sub(8 * count as u64);
        // What the first thread has there may begin a mapping.
        let start = if memory.word(start, 0).is_some() { start } else { thread_pointer & !(PAGE_BYTES - 1) };
        let below = thread_pointer.wrapping_sub(start) as i32;
        let mut found: Vec<_> =
            pointers(start, below as usize / 8).map(|(at, word)| (at - below, word)).collect();
        found.reverse();
        found
    };
    let is_other = |&(_, word): &(i32, u64)| word != thread_pointer;

    let mut first_keys = beside(IS_ARM64, RECORD_WORDS).into_iter().map(|(hop, word)| (vec![hop], word));
    let mut later_keys =
        beside(IS_ARM64, INDIRECT_RECORD_WORDS).into_iter().filter(is_other).flat_map(|(first, block)| {
            // A list of threads leads to the record of another one.
            let is_thread = memory.word(block, 0) == Some(block);
            pointers(block, if is_thread { 0 } else { BLOCK_WORDS })
                .map(move |(hop, word)| (vec![first, hop], word))
        });
    let mut variables = beside(!IS_ARM64, VARIABLE_WORDS).into_iter().map(|(hop, word)| (vec![hop], word));
    let mut loaded_later = MODULE_TABLES.iter().flat_map(|&first| {
        let table = memory.word(thread_pointer.wrapping_add_signed(first.into()), 0).unwrap_or(0);
        pointers(table, MODULE_TABLE_WORDS).flat_map(move |(module, block)| {
            pointers(block, BLOCK_WORDS).map(move |(hop, word)| (vec![first, module, hop], word))
        })
    });

    let finds_in = |place: &mut dyn Iterator<Item = (Vec<i32>, u64)>| -> Vec<_> {
        place.filter(|&(_, word)| is_state(word)).take(2).map(|(hops, _)| hops).collect()
    };
    let mut finds = vec![finds_in(&mut first_keys), finds_in(&mut variables)];
    if finds[0].is_empty() {
        finds.extend([finds_in(&mut later_keys), finds_in(&mut loaded_later)]);
    }
    // One of each kind before a second of any, since a find may be a copy that only this thread has.
    let mut finds = (0..2).flat_map(|rank| finds.iter().filter_map(move |kind| kind.get(rank))).peekable();
    finds.peek()?;
    Some(std::array::from_fn(|_| finds.next().map(|hops| path(hops)).unwrap_or_default()))
}

/// `is_state` is given a candidate and the thread pointer. Without one, the first thread's is sought.
pub(crate) fn find_thread_paths(
    memory: ProcessMemory,
    thread_pointer: Option<u64>,
    is_state: impl Fn(u64, u64) -> bool,
) -> Option<Paths> {
    let thread_pointer = thread_pointer.or_else(|| first_thread_pointer(memory))?;
    find_paths(&memory, thread_pointer, |state| is_state(state, thread_pointer))
}

/// For a runtime whose state is the global variable at this address of its file. If that file is the program,
/// they serve all its processes, and otherwise those with this `bias`. So `begin` must check what it is given.
pub(crate) fn paths_to_variable(file: &Executable, bias: u64, address: u64) -> Paths {
    let path = |kind: u32, value: u64| ThreadPath {
        hop: [value as i32, (value >> 32) as i32, 0],
        length: 0,
        kind: kind as u16,
    };
    let mut paths = Paths::default();
    paths[0] = path(PATH_INTO_PROGRAM, address.wrapping_sub(program_start(file)));
    paths[1] = path(PATH_TO_ADDRESS, address.wrapping_sub(bias));
    paths
}

/// A sample's `program_start` if this file is the program, in the file's own numbering.
pub(crate) fn program_start(file: &Executable) -> u64 {
    file.code().start & !u64::from(PROGRAM_ALIGNMENT - 1)
}

/// For a process that has not been sampled. glibc registers a list that lies in its record of the thread.
fn first_thread_pointer(memory: ProcessMemory) -> Option<u64> {
    let list = memory.host.robust_list(memory.pid).ok().filter(|&list| is_pointer(list))?;
    let mut distances = (0..RECORD_WORDS as u64).map(|index| 8 * index);
    if IS_ARM64 {
        thread_pointer_above(&memory, list)
    } else {
        // The record starts with its own address, twice.
        let is_record =
            |&address: &u64| [0, 16].map(|offset| memory.word(address, offset)) == [Some(address); 2];
        distances.find_map(|distance| Some(list - distance).filter(is_record))
    }
}

/// On arm64, from an address in glibc's record of a thread.
pub(crate) fn thread_pointer_above(memory: &impl Memory, record: u64) -> Option<u64> {
    // After the record comes the table of modules, whose first has its variables just above.
    let first_block = |address| memory.word(memory.word(address, 0).filter(|&table| is_pointer(table))?, 16);
    (0..RECORD_WORDS as u64).map(|index| record + 8 * index).find(|&address| {
        first_block(address).is_some_and(|block| (16..PAGE_BYTES).contains(&block.wrapping_sub(address)))
    })
}

fn path(hops: &[i32]) -> ThreadPath {
    let mut hop = [0; MAX_HOPS as usize];
    hop[..hops.len()].copy_from_slice(hops);
    ThreadPath { hop, length: hops.len() as u16, ..ThreadPath::default() }
}

#[cfg(test)]
mod tests {
    use super::*;

    const THREAD: u64 = 0x2_0000;
    const STATE: u64 = 0x7_0000;

    fn paths_in(words: &[(u64, u64)]) -> Vec<Vec<i32>> {
        let mut memory = vec![0; 0x8_0000];
        for &(address, word) in words {
            memory[address as usize..][..8].copy_from_slice(&word.to_ne_bytes());
        }
        let paths = find_paths(&memory, THREAD, |word| word == STATE).unwrap_or_default();
        paths
            .iter()
            .filter(|path| path.length > 0)
            .map(|path| path.hop[..path.length as usize].into())
            .collect()
    }

    #[test]
    fn every_kind_of_place_is_found() {
        let [variable, key, keys] = [-16, 792, 128].map(|hop| if IS_ARM64 { -hop } else { hop });
        let (table, at) = (MODULE_TABLES[0], |hop: i32| THREAD.wrapping_add_signed(hop.into()));
        assert_eq!(paths_in(&[(at(variable), STATE), (at(key), STATE)]), [[key], [variable]]);
        assert_eq!(paths_in(&[(at(keys), 0x3_0000), (0x3_0008, STATE)]), [[keys, 8]]);
        assert_eq!(
            paths_in(&[(at(table), 0x3_0000), (0x3_0020, 0x4_0000), (0x4_0018, STATE)]),
            [[table, 32, 24]]
        );
        assert!(paths_in(&[(at(table), 0x3_0000)]).is_empty());
    }
}
