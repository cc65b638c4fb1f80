//! The verifier allows calls 8 deep. The programs keep two levels free, for runtimes that need more.

use std::collections::BTreeSet;

use aya_obj::Object;
use aya_obj::generated::{BPF_CALL, BPF_JMP, BPF_PSEUDO_CALL, bpf_insn};

use crate::loader::{FOR_EVENTS, FOR_TICKS};

const MAX_DEPTH: usize = 6;

/// Where the function begins that the instruction at this index calls.
fn callee(code: &[bpf_insn], index: usize) -> Option<usize> {
    let instruction = code[index];
    let is_call = u32::from(instruction.code) == BPF_JMP | BPF_CALL
        && u32::from(instruction.src_reg()) == BPF_PSEUDO_CALL;
    is_call.then(|| (index + 1).strict_add_signed(instruction.imm as isize))
}

fn depth(code: &[bpf_insn], starts: &BTreeSet<usize>, start: usize) -> usize {
    let end = starts.range(start + 1..).next().map_or(code.len(), |&next| next);
    let callees: BTreeSet<_> = (start..end).filter_map(|index| callee(code, index)).collect();
    1 + callees.into_iter().map(|callee| depth(code, starts, callee)).max().unwrap_or(0)
}

#[test]
fn the_deepest_chain_of_calls_leaves_two_levels_free() {
    for bytes in [FOR_TICKS, FOR_EVENTS] {
        let mut object = Object::parse(bytes).unwrap();
        let sections = object.functions.keys().map(|&(section, _)| section).collect();
        object.relocate_calls(&sections).unwrap();
        let depths = object.programs.iter().map(|(name, program)| {
            let code = &object.functions[&program.function_key()].instructions;
            let starts = (0..code.len()).filter_map(|index| callee(code, index)).collect();
            (depth(code, &starts, 0), name)
        });
        let (deepest, name) = depths.max().unwrap();
        assert_eq!(deepest, MAX_DEPTH, "{name}");
    }
}
