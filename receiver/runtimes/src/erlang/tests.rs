//! Feeds all that reads a BEAM's memory with made-up memory.

use std::cell::RefCell;
use std::sync::Arc;

use stacktap_ebpf::abi::{
    BEAM_ATOM_LENGTH, BEAM_ATOM_TEXT, BEAM_FUNCTION_NAME, BEAM_LINES_HEAD_BYTES, BEAM_MODULE_LINES,
    BEAM_MODULE_LITERALS, WALK_OWN_STACK, WALKER_ERLANG, WalkConfig,
};
use stacktap_fuzz::Reads;

use super::functions::{self, Function};
use super::layout::{self, Variables};
use super::program::Program;
use crate::Image;
use crate::common::config::{new_config, with_layout};
use crate::common::fuzz::{self, object};
use crate::common::memory::{Described, Memory};

const VARIABLES: Variables = Variables {
    program_start: 0,
    schedulers: object(1),
    dirty_schedulers: object(1) + 8,
    purger: object(1) + 16,
    normal_exit: object(1) + 24,
    active_code_index: object(1) + 32,
    atom_table: object(1) + 0x100,
    beside_ranges: object(1) + 0x800,
};

/// A BEAM whose dirty scheduler runs a process that has called from `false:false/1`, at line 7 of the file `a`.
fn words() -> Vec<(u64, u32, u64)> {
    let [thread, _, scheduler, dirty, process, heap, ranges, module, lines, atoms] =
        std::array::from_fn(|number| object(number as u64));
    let (function, end, exit, tables) = (module + 0x100, module + 0x140, object(10), VARIABLES.beside_ranges);
    let table = |at: u32| {
        [(tables, at, ranges), (tables, at + 8, 1), (tables, at + 16, 1), (tables, at + 24, ranges)]
    };
    let words = [
        &[(VARIABLES.schedulers, 0, scheduler), (VARIABLES.dirty_schedulers, 0, dirty)][..],
        &[(VARIABLES.purger, 0, process), (VARIABLES.normal_exit, 0, exit), (VARIABLES.atom_table, 8, atoms)],
        &[(thread, 0, dirty), (object(11), 0, object(11)), (scheduler, 8, object(11)), (scheduler, 56, 1)],
        &[(scheduler, 0, object(11) - 0x100)],
        &[(dirty, 8, thread), (dirty, 40, process), (dirty, 48, 1), (dirty, 64, 1)],
        &[(process, 0, heap), (process, 8, heap + 0x30), (process, 24, heap), (process, 32, heap + 0x40)],
        &[(heap, 0x30, end - 4), (heap, 0x38, exit), (ranges, 0, module), (ranges, 8, module + 0x200)],
        &[(module, 0, 2), (module, BEAM_MODULE_LITERALS, lines), (module, BEAM_MODULE_LINES, lines)],
        &[
            (module, 96, function),
            (module, 104, end),
            (module, 112, end + 0x40),
            (function, BEAM_FUNCTION_NAME + 16, 1),
        ],
        &[
            (lines, 0, lines + 0x40),
            (lines, 8, 2),
            (lines, 16, lines + 0x48),
            (lines, 0x48, 7),
            (lines, 0x50, function),
        ],
        &[(lines, BEAM_LINES_HEAD_BYTES, lines + 0x50), (lines, BEAM_LINES_HEAD_BYTES + 8, lines + 0x58)],
        &[(lines, 0x40, lines + 0x61), (lines, 0x60, u64::from(b'a') << 4 | 0xf), (lines, 0x68, 0x3b)],
        &[(atoms, 0, atoms + 8), (atoms, 8, atoms + 0x40), (atoms + 0x40, BEAM_ATOM_LENGTH, 5)],
        &[(atoms + 0x40, BEAM_ATOM_TEXT, atoms + 0x80), (atoms, 0x80, u64::from_le_bytes(*b"false\0\0\0"))],
        &[table(0), table(32), table(64)].concat(),
    ];
    words.concat()
}

fn memory() -> Vec<u8> {
    let mut memory = vec![0; object(16) as usize];
    for (object, offset, word) in words() {
        memory[(object + u64::from(offset)) as usize..][..8].copy_from_slice(&word.to_le_bytes());
    }
    memory
}

fn config() -> WalkConfig {
    new_config(WALKER_ERLANG, WALK_OWN_STACK, &layout::read(&memory(), &VARIABLES, 0).unwrap().offsets)
}

/// Notes the input on which [`Reads`] would give the same answers.
struct Noting(Vec<u8>, RefCell<Vec<u8>>);

impl Memory for Noting {
    fn read(&self, address: u64, out: &mut [u8]) -> usize {
        self.0.read(address, out);
        self.1.borrow_mut().extend(Reads::answer(out));
        out.len()
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn a_function_is_named_by_its_description_alone() {
    let memory = memory();
    let descriptions = fuzz::walk(config(), &|address, out| memory.read(address, out));
    let [description] = &descriptions[..] else { panic!("{} descriptions", descriptions.len()) };
    let code = functions::name(&Described { description, live: None }).unwrap().code;
    assert_eq!((&*code.name, &*code.file, code.lines.at(0x3b)), ("false:false/1", "a", 7));
}

#[test]
fn fuzz_erlang_memory() {
    let config = config();
    let parse = |memory: &dyn Fn(u64, &mut [u8]) -> usize, part: u8| match part % 4 {
        0 => layout::read(&Through(memory), &VARIABLES, 0).is_some(),
        _ => fuzz::walk(config, memory).iter().fold(false, |any, description| {
            let described = Described { description, live: None };
            // What a description lacks is read from the process.
            let function = Function::new(&described, &description.header);
            let read_live = function.and_then(|function| function.read(&Through(memory)));
            any | fuzz::is_code(functions::name(&described).map(|named| named.code))
                | fuzz::is_code(read_live)
        }),
    };
    let seed = |part| {
        let memory = Noting(memory(), RefCell::new(vec![part]));
        parse(&|address, out| memory.read(address, out), part);
        memory.1.take()
    };
    stacktap_fuzz::run("erlang_memory", &[seed(0), seed(1)], |input| {
        let [part, input @ ..] = input else { return false };
        let memory = Reads::new(input);
        parse(&|_, out| memory.read(out), *part)
    });
}

struct Through<'a>(&'a dyn Fn(u64, &mut [u8]) -> usize);

impl Memory for Through<'_> {
    fn read(&self, address: u64, out: &mut [u8]) -> usize {
        self.0(address, out)
    }
}

#[test]
fn the_code_ranges_are_found_from_the_first_load_on_and_not_while_the_first_is_being_filled() {
    let found = |active: u8, without: &[u64]| {
        let mut memory = memory();
        memory[VARIABLES.active_code_index as usize] = active;
        without
            .iter()
            .for_each(|index| memory[(VARIABLES.beside_ranges + 32 * index) as usize..][..32].fill(0));
        layout::read(&memory, &VARIABLES, 0).map(|layout| u64::from(layout.offsets.code_ranges))
    };
    assert_eq!([found(0, &[1, 2]), found(1, &[2]), found(1, &[])], [Some(VARIABLES.beside_ranges); 3]);
    assert_eq!(found(2, &[0]), None);
}

/// As happens when a second runtime is found in a process that its executable's suggestion has served.
#[test]
fn a_process_that_was_never_attached_to_keeps_the_suggested_layout() {
    let program = Program {
        release: "OTP 27".into(),
        variables: VARIABLES,
        process_main: 0,
        scheduler_return: 0,
        dirty_process_main: 0..0,
        schedule: 0..0,
    };
    let instance = Arc::new(program).instantiate(0);
    let suggested = with_layout(*instance.template().unwrap(), &[8u32, 16]);
    assert!(instance.adopt(&suggested) == Some(suggested));
}
