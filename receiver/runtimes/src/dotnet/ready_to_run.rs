//! The methods of a ReadyToRun image, which were compiled ahead of time.

use stacktap_ebpf::abi::{DOTNET_SECTION_MODULE, RuntimeFunction};

use super::image::Image;
use super::layout::{Layout, follow};
use crate::common::memory::Memory;

const MAX_FUNCLETS: usize = 1024;
/// A bucket has this many keys, and then as many values. The first bucket holds the number of the others.
const SLOTS: usize = 4;
const BUCKET_BYTES: u64 = 16 * SLOTS as u64;
/// In a bucket's first value: a key that belongs here has gone on to another bucket.
const HAS_OVERFLOWED: u64 = 1 << 63;
const MAX_PROBES: usize = 64;
const DEBUG_INFO_SECTION: u32 = 105;
const MAX_SECTIONS: u32 = 64;
/// A sparse array has a tree for each so many entries.
const BLOCK_ENTRIES: u32 = 16;

pub struct Precompiled {
    /// Its MethodDesc.
    pub method: u64,
    pub start: u64,
    /// Of its first function.
    pub index: u32,
}

/// The method that has the function with this index. Its funclets come after its first function, which the runtime
/// has put in a map before it has run it. That map also has the instances of generic methods.
pub fn find(memory: &impl Memory, layout: &Layout, section: u64, index: u32) -> Option<Precompiled> {
    let info = follow(memory, section, &[DOTNET_SECTION_MODULE, layout.walk.module_ready_to_run])?;
    let (base, functions) = (memory.word(section, 0)?, memory.word(info, layout.walk.image_functions)?);
    let map = follow(memory, info, &[layout.image_composite, layout.image_entry_points])?;
    for index in (0..=index).rev().take(MAX_FUNCLETS) {
        let begin = memory.half(functions, index.checked_mul(size_of::<RuntimeFunction>() as u32)?)?;
        let start = base.checked_add(begin.into())?;
        if let Some(method) = look_up(memory, map, start)? {
            return Some(Precompiled { method, start, index });
        }
    }
    None
}

/// In the runtime's `PtrHashMap`. The outer `None` says that it cannot be read.
fn look_up(memory: &impl Memory, map: u64, key: u64) -> Option<Option<u64>> {
    let count = memory.half(map, 0).filter(|&count| count > 1)?;
    let (first, step) = ((key >> 2) as u32, 1 + ((key >> 5) as u32).wrapping_add(1) % (count - 1));
    for seed in std::iter::successors(Some(first), |seed| Some(seed.wrapping_add(step))).take(MAX_PROBES) {
        let bucket = memory.words(map.checked_add(u64::from(1 + seed % count) * BUCKET_BYTES)?, 2 * SLOTS);
        let (keys, values) = (bucket.get(..SLOTS)?, bucket.get(SLOTS..2 * SLOTS)?);
        let value = keys.iter().position(|&own| own == key).map(|slot| values[slot] << 1);
        if value.is_some() || values[0] & HAS_OVERFLOWED == 0 {
            return Some(value);
        }
    }
    None
}

/// Where the bounds are of the method whose first function has this index.
pub fn debug_record(memory: &impl Memory, image: &Image, index: u32) -> Option<u64> {
    let header = image.ready_to_run_header(memory)?;
    let mut sections = (0..memory.half(header, 12)?.min(MAX_SECTIONS)).map(|index| 16 + 12 * index);
    let section = sections.find(|&section| memory.half(header, section) == Some(DEBUG_INFO_SECTION))?;
    let entry = sparse_entry(memory, image.address(memory.half(header, section + 4)?)?, index)?;
    // Methods with the same record share it.
    match number(memory, entry)? {
        (0, next) => Some(next),
        (back, _) => entry.checked_sub(back.into()),
    }
}

fn sparse_entry(memory: &impl Memory, array: u64, index: u32) -> Option<u64> {
    let (header, base) = number(memory, array).filter(|(header, _)| index < header >> 2)?;
    let width = 1 << (header & 3).min(2);
    let tree = memory.half(base, index / BLOCK_ENTRIES * width)? & u32::MAX >> (32 - 8 * width);
    let mut at = base + u64::from(tree);
    for bit in [8, 4, 2, 1] {
        let (node, next) = number(memory, at)?;
        at = match (index & bit != 0, node & 3) {
            (true, 2 | 3) => at + u64::from(node >> 2),
            (false, 1 | 3) => next,
            (_, 0) if node >> 2 == index % BLOCK_ENTRIES => return Some(next),
            _ => return None,
        };
    }
    Some(at)
}

/// Its lowest bits say how long it is. Also gives the address after it.
fn number(memory: &impl Memory, address: u64) -> Option<(u32, u64)> {
    let word = memory.word(address, 0)?;
    let length = Some(word.trailing_ones() + 1).filter(|&length| length <= 5)?;
    let value = (word % (1 << (8 * length))) >> if length == 5 { 8 } else { length };
    Some((value as u32, address + u64::from(length)))
}
