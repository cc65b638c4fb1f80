//! The native frames that are no ordinary calls: the JIT's, trampolines, and those outside a greenlet.

use crate::common::interleave::Role;
use crate::{Context, Label, Shown};

pub const GREENLET_FILE: &[u8] = b"_greenlet";

static JIT: Label = Label { name: "[jit]", is_script: false, is_internal: true };
static TRAMPOLINE: Label = Label { name: "[trampoline]", is_script: false, is_internal: true };

/// The JIT's code is called by the eval loop. `-X perf` puts a trampoline before each call of that loop.
/// The frames are root first.
pub fn find_generated_code(frames: &mut [(Role, u64)], enters_jit_at: impl Fn(u64) -> bool) {
    for index in 1..frames.len() {
        let callee = frames.get(index + 1).map(|&(role, _)| role);
        frames[index].0 = match (frames[index - 1].0, frames[index].0, callee) {
            (Role::Eval | Role::Interpreter, Role::Generated, Some(Role::Eval)) => Role::Trampoline,
            (Role::Eval | Role::Jit, Role::Generated, _) => Role::Jit,
            // From 3.15 a function of the interpreter enters it.
            (Role::Interpreter, Role::Generated, _)
                if index >= 2 && frames[index - 2].0 == Role::Eval && enters_jit_at(frames[index - 1].1) =>
            {
                Role::Jit
            }
            (_, role, _) => role,
        };
    }
}

pub fn label_of(role: Role) -> Option<Shown> {
    match role {
        Role::Jit => Some(Shown::Label(&JIT)),
        Role::Trampoline => Some(Shown::Label(&TRAMPOLINE)),
        _ => None,
    }
}

/// The index of the frame with which the running greenlet begins. Greenlets share their thread's stack, so
/// what lies beyond belongs to another, and may have been overwritten.
pub fn start_of_greenlet(frames: &[(Role, u64)], has_scripts: bool, context: &dyn Context) -> Option<usize> {
    // A new greenlet spends a while in the interpreter before it has a frame of its own.
    let is_inside = |role| role == Role::Eval || (!has_scripts && role == Role::Interpreter);
    let inside = frames.iter().rposition(|&(role, _)| is_inside(role))?;
    let code = context.code_of_file(GREENLET_FILE)?;
    frames[..inside].iter().rposition(|(_, address)| code.contains(address))
}
