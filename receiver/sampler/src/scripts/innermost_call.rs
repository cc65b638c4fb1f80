//! Tells whether the innermost call of Python's eval loop runs the innermost script frames.
//!
//! It does if their record on the native stack lies within that call's own frame.

use stacktap_ebpf::TableStore;
use stacktap_ebpf::shared::{
    FRAME_DISTANCE_SHIFT, MAX_DISTANCE_WORDS, RECORD_DISTANCE_SHIFT, REG_STACK, RULE_OFFSET, ScriptFrame,
};
use stacktap_runtimes::Role;

use crate::code::{RawFrame, Source};

/// Its DWARF number.
const FRAME_POINTER: u32 = if cfg!(target_arch = "x86_64") { 6 } else { 29 };

/// `native` is leaf first, and `roles` root first. `None` if it cannot be told.
pub fn runs_last_segment(
    leaf: &ScriptFrame,
    native: &[RawFrame],
    roles: &[(Role, u64)],
    tables: &mut TableStore,
) -> Option<bool> {
    // All places count bytes from the sample's stack pointer.
    let distance = |shift: u32| i64::from(leaf.flags >> shift & MAX_DISTANCE_WORDS) * 8;
    let (record, farthest) = (distance(RECORD_DISTANCE_SHIFT), i64::from(MAX_DISTANCE_WORDS) * 8);
    let eval_depth = roles.iter().rev().position(|(role, _)| *role == Role::Eval).filter(|_| record != 0)?;
    let mut frame_pointer = Some(distance(FRAME_DISTANCE_SHIFT)).filter(|&place| place < farthest);
    let mut frame_end = 0;
    for (code, address) in &native[..=eval_depth] {
        let Source::Executable(executable) = &code.source else { return None };
        let rule = code.keys.as_ref()?.rule(executable, *address, tables)?;
        let base = match (rule.kind.into(), rule.base.into(), frame_pointer.take()) {
            (RULE_OFFSET, REG_STACK, _) => frame_end,
            (RULE_OFFSET, FRAME_POINTER, Some(place)) => place,
            _ => return None,
        };
        frame_end = base + i64::from(rule.cfa_offset);
    }
    (record < farthest || frame_end <= farthest).then_some(record < frame_end)
}
