//! Finds the BEAM's layout in a live process. No package has its internal headers, and releases move its fields.

use stacktap_binary::IS_ARM64;
use stacktap_ebpf::abi::{BEAM_ATOM_TEXT, BEAM_MODULE_LINES, BEAM_SHORT_BINARY_TEXT, ErlangOffsets};

use crate::common::memory::{Memory, is_pointer};
use crate::common::threads::thread_pointer_above;

/// Of the start of a struct, within which its fields are sought.
const HEAD_WORDS: usize = 48;
/// On each side of another static variable of the same source file.
const NEARBY_WORDS: usize = 64;
const CODE_INDICES: usize = 3;
const RANGES_WORDS: usize = 4;
const RANGE_BYTES: u64 = 16;
/// From a thread's pointer, past its thread-local variables.
const MAX_REGISTERS_DEPTH: u64 = 512 << 10;
const FIRST_ATOM: &[u8] = b"false";

/// In the file's own numbering.
pub(super) struct Variables {
    pub program_start: u64,
    pub schedulers: u64,
    pub dirty_schedulers: u64,
    /// Points to a process that every system has.
    pub purger: u64,
    pub normal_exit: u64,
    pub active_code_index: u64,
    pub atom_table: u64,
    /// The table of code ranges is static, so stripping hides it.
    pub beside_ranges: u64,
}

pub(super) struct Layout {
    pub offsets: ErlangOffsets,
    pub first_scheduler: u64,
    pub its_thread_pointer: u64,
}

/// `None` until the schedulers run.
pub(super) fn read(memory: &impl Memory, variables: &Variables, bias: u64) -> Option<Layout> {
    let value = |variable: u64| memory.word(variable.wrapping_sub(bias), 0);
    let head = |variable| Some(memory.words(value(variable).filter(|&word| is_pointer(word))?, HEAD_WORDS));
    let (scheduler, dirty) = (head(variables.schedulers)?, head(variables.dirty_schedulers)?);
    let (thread, its_thread_pointer) = thread_field(memory, &scheduler)?;
    // Its loop notes where on its stack the registers are. Before that the thread may lack its key, and other
    // pointers to the scheduler would pass for that.
    if scheduler[thread].wrapping_sub(scheduler[0]) > MAX_REGISTERS_DEPTH {
        return None;
    }
    let process = scheduler_type(&scheduler, &dirty)?.checked_sub(1)?;
    let (stack, heap_end) = stack_fields(memory, &head(variables.purger)?, value(variables.normal_exit)?)?;
    let (code_ranges, first_range) = code_ranges(memory, variables, bias)?;
    let (segments, has_binary_atoms) = atom_segments(memory, variables.atom_table.wrapping_sub(bias))?;

    let distance = |variable: u64| u32::try_from(variable.wrapping_sub(variables.program_start)).ok();
    let offset = |index: usize| 8 * index as u16;
    let offsets = ErlangOffsets {
        code_ranges: distance(code_ranges.wrapping_add(bias))?,
        active_code_index: distance(variables.active_code_index)?,
        atom_segments: distance(variables.atom_table.wrapping_add(offset(segments).into()))?,
        normal_exit: distance(variables.normal_exit)?,
        scheduler_thread: offset(thread),
        scheduler_process: offset(process),
        process_stack: offset(stack),
        process_heap_end: offset(heap_end),
        module_functions: offset(module_functions(memory, first_range)?),
        has_binary_atoms: has_binary_atoms.into(),
    };
    Some(Layout { offsets, first_scheduler: value(variables.schedulers)?, its_thread_pointer })
}

/// The field with the address of the C library's record of the thread. Also gives the thread pointer.
fn thread_field(memory: &impl Memory, scheduler: &[u64]) -> Option<(usize, u64)> {
    let mut pointers = scheduler.iter().copied().enumerate().filter(|&(_, word)| is_pointer(word));
    if !IS_ARM64 {
        // The record starts with its own address.
        return pointers.find(|&(_, word)| memory.word(word, 0) == Some(word));
    }
    // It is the nearest thing above the registers, which lie on the same stack.
    let (field, record) = pointers.filter(|&(_, word)| word > scheduler[0]).min_by_key(|&(_, word)| word)?;
    Some((field, thread_pointer_above(memory, record)?))
}

/// The type is followed by a scheduler's number among the normal ones, and among the dirty ones.
fn scheduler_type(first: &[u64], first_dirty: &[u64]) -> Option<usize> {
    let fields = |words: &[u64]| [words[0] as u32 as u64, words[1], words[2]];
    let mut both = first.windows(3).zip(first_dirty.windows(3));
    both.position(|(normal, dirty)| (fields(normal), fields(dirty)) == ([0, 1, 0], [1, 0, 1]))
}

/// The stack's top follows the heap's. The heap's end follows its start, and the outermost return address is there.
fn stack_fields(memory: &impl Memory, process: &[u64], normal_exit: u64) -> Option<(usize, usize)> {
    let is_heap = |pair: &[u64]| {
        is_pointer(pair[0]) && pair[0] < pair[1] && memory.word(pair[1] - 8, 0) == Some(normal_exit)
    };
    let start = process.windows(2).position(is_heap).filter(|_| normal_exit != 0)?;
    let are_tops = |pair: &[u64]| [process[start], pair[0], pair[1], process[start + 1]].is_sorted();
    Some((process[..start].windows(2).position(are_tops)? + 1, start + 1))
}

/// Each code index has a table, its length, its capacity, and a pointer into it. Also gives one table.
fn code_ranges(memory: &impl Memory, variables: &Variables, bias: u64) -> Option<(u64, u64)> {
    let start = (variables.beside_ranges.wrapping_sub(bias) & !7).checked_sub(8 * NEARBY_WORDS as u64)?;
    let active = || memory.half(variables.active_code_index.wrapping_sub(bias), 0);
    let (before, words) = (active()?, memory.words(start, 2 * NEARBY_WORDS));
    let is_table = |fields: &&[u64]| {
        let &&[table, count, capacity, middle] = fields else { return false };
        is_pointer(table) && count <= capacity && middle.wrapping_sub(table) / RANGE_BYTES < count
    };
    let count_from = |first: usize| words[first..].chunks(RANGES_WORDS).take_while(is_table).count();
    let first = (0..words.len()).find(|&first| count_from(first) > 0)?;
    // The indices come into use in turn. One that is being filled has no table, and the next may pass for it.
    let is_first = [CODE_INDICES, before as usize + 1].contains(&count_from(first)) && active()? == before;
    is_first.then(|| (start.wrapping_add(8 * first as u64), words[first]))
}

/// A module's header ends with the addresses of its functions, of which it has at least two, and of their end.
fn module_functions(memory: &impl Memory, range: u64) -> Option<usize> {
    let module = memory.word(range, 0)?..=memory.word(range, 8)?;
    let are_functions = |words: &[u64]| words.is_sorted() && words.iter().all(|word| module.contains(word));
    let first = BEAM_MODULE_LINES as usize / 8 + 1;
    Some(first + memory.words(*module.start(), HEAD_WORDS).windows(3).skip(first).position(are_functions)?)
}

/// The field that leads to the first atom, and whether its text is in a binary.
fn atom_segments(memory: &impl Memory, table: u64) -> Option<(usize, bool)> {
    let follow = |address, offset| memory.word(Some(address).filter(|&address| is_pointer(address))?, offset);
    let has_name = |text| memory.bytes(text, FIRST_ATOM.len() as u64).is_some_and(|text| text == FIRST_ATOM);
    memory.words(table, HEAD_WORDS).into_iter().enumerate().find_map(|(index, segments)| {
        let text = follow(follow(follow(segments, 0)?, 0)?, BEAM_ATOM_TEXT)?;
        let in_binary = (text & !7).wrapping_add(BEAM_SHORT_BINARY_TEXT.into());
        [text, in_binary].into_iter().position(has_name).map(|kind| (index, kind == 1))
    })
}
