//! Finds the code of an eval loop without symbols.
//!
//! A process only says where to look. All that is kept for others is read from the file.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, OnceLock};

use stacktap_binary::arm64::{self, Instruction};
use stacktap_binary::{Executable, IS_ARM64};

use super::instructions::{direct_calls, x86_64_branches};
use super::interleave::Role;
use super::lock;

const MAX_FUNCTION_BYTES: u64 = 1 << 20;
/// Bytes that only look like a jump lead all over the file, and seldom to one function this often.
const MIN_JUMPS: usize = 16;
const MAX_TARGETS: usize = 8192;
/// An interpreter has two or three functions that call its eval loop.
const MAX_CALLER_PARTS: usize = 16;
/// A file has one. The others are what processes have falsely pointed to.
const MAX_LOOPS: usize = 4;
const RETRY_NANOS: u64 = 1_000_000_000;

/// In the file's own numbering.
struct Loop {
    body: Vec<Range<u64>>,
    /// Ruby's loop is counted at these, which stay on the stack when compiled code runs in its place.
    callers: Mutex<Vec<Range<u64>>>,
}

/// The eval loop of one fork family.
#[derive(Default)]
pub(crate) struct EvalLoop {
    own: OnceLock<Arc<Loop>>,
    /// What all processes of the file have found, the latest last.
    found: Arc<Mutex<Vec<Arc<Loop>>>>,
    failed_at: Mutex<Option<u64>>,
}

fn contains(parts: &[Range<u64>], address: u64) -> bool {
    parts.iter().any(|part| part.contains(&address))
}

impl EvalLoop {
    pub fn for_family(&self) -> Self {
        Self { found: Arc::clone(&self.found), ..Self::default() }
    }

    pub fn is_known(&self) -> bool {
        self.own.get().is_some()
    }

    /// `address` is somewhere in it.
    pub fn find(&self, executable: &Executable, address: u64, now: u64) {
        if self.is_known() {
            return;
        }
        let mut found = lock(&self.found);
        let known = found.iter().position(|known| known.body[0].contains(&address));
        let read = || {
            let body = self.unless_failing(now, || function_parts(executable, address))?;
            Some(Arc::new(Loop { body, callers: Mutex::default() }))
        };
        let Some(own) = known.map(|index| found.remove(index)).or_else(read) else { return };
        if found.len() == MAX_LOOPS {
            found.remove(0);
        }
        found.push(Arc::clone(self.own.get_or_init(|| own)));
    }

    /// A file may be unreadable for a while, and a process may point at nothing with every sample.
    fn unless_failing<T>(&self, now: u64, read: impl FnOnce() -> Option<T>) -> Option<T> {
        let mut failed_at = lock(&self.failed_at);
        failed_at.is_none_or(|time| now > time + RETRY_NANOS).then_some(())?;
        let value = read();
        *failed_at = value.is_none().then_some(now);
        value
    }

    /// For a loop that each call has one frame of.
    pub fn assign_own_roles(&self, frames: &mut [(Role, u64)], bias: u64) {
        let Some(own) = self.own.get() else { return };
        for (role, address) in frames {
            if *role == Role::Interpreter && contains(&own.body, address.wrapping_add(bias)) {
                *role = Role::Eval;
            }
        }
    }

    /// For a loop that is counted at its callers. With `may_borrow`, a family that has not shown
    /// its own gets that of another. Says whether there was one.
    pub fn assign_callers_roles(
        &self,
        (executable, bias): (&Executable, u64),
        frames: &mut [(Role, u64)],
        may_borrow: bool,
        now: u64,
    ) -> bool {
        let borrow = || may_borrow.then(|| lock(&self.found).last().cloned())?;
        let Some(known) = self.own.get().cloned().or_else(borrow) else { return false };
        let mut callers = lock(&known.callers);
        let in_file =
            |&(role, address): &(Role, u64)| (role == Role::Interpreter).then(|| address.wrapping_add(bias));
        for pair in frames.windows(2) {
            if in_file(&pair[1]).is_some_and(|callee| contains(&known.body, callee))
                && let Some(caller) = in_file(&pair[0])
                && !contains(&callers, caller)
                && callers.len() < MAX_CALLER_PARTS
            {
                let read = || {
                    function_parts(executable, caller).filter(|parts| calls(executable, parts, &known.body))
                };
                callers.extend(self.unless_failing(now, read).into_iter().flatten());
            }
        }
        let mut is_after_caller = false;
        for frame in frames {
            let address = in_file(frame);
            let is_caller = address.is_some_and(|address| contains(&callers, address));
            // The loop is entered through one function, or through two after an exception.
            if is_caller && !is_after_caller {
                frame.0 = Role::Eval;
            } else if is_caller || address.is_some_and(|address| contains(&known.body, address)) {
                frame.0 = Role::InnerEval;
            }
            is_after_caller = is_caller;
        }
        true
    }
}

fn code_of(executable: &Executable, function: &Range<u64>) -> Option<Vec<u8>> {
    executable.bytes_at(function.start, (function.end - function.start).min(MAX_FUNCTION_BYTES) as usize)
}

/// Whether one function has a direct call of the other.
fn calls(executable: &Executable, caller: &[Range<u64>], callee: &[Range<u64>]) -> bool {
    let is_callee = |target| callee.iter().any(|part| part.start == target);
    caller.iter().any(|part| {
        let code = code_of(executable, part).unwrap_or_default();
        direct_calls(&code, part.start).into_iter().any(|(_, target)| is_callee(target))
    })
}

/// The function at `address` and, if the compiler has moved its rare paths away, those too.
fn function_parts(executable: &Executable, address: u64) -> Option<Vec<Range<u64>>> {
    let hot = executable.functions_at([address]).pop()??;
    let code = code_of(executable, &hot)?;
    let is_elsewhere = |target: &u64| !hot.contains(target) && executable.code().contains(target);
    let mut targets: Vec<_> = match IS_ARM64 {
        true => arm64_targets(&code, hot.start).filter(is_elsewhere).take(MAX_TARGETS).collect(),
        false => {
            let all = x86_64_branches(&code, hot.start).map(|(_, target)| target);
            all.filter(is_elsewhere).take(MAX_TARGETS).collect()
        }
    };
    targets.sort_unstable();
    // A tail call goes to a function's start, however often it is made.
    targets.dedup();

    let mut counts = BTreeMap::<_, usize>::new();
    for function in executable.functions_at(targets).into_iter().flatten() {
        *counts.entry((function.start, function.end)).or_default() += 1;
    }
    let cold = counts.into_iter().filter(|&(_, count)| count >= MIN_JUMPS).max_by_key(|&(_, count)| count);
    Some([hot].into_iter().chain(cold.map(|((start, end), _)| start..end)).collect())
}

fn arm64_targets(code: &[u8], start: u64) -> impl Iterator<Item = u64> {
    (start..).step_by(4).zip(arm64::words(code)).filter_map(|(address, word)| {
        match Instruction::decode(word) {
            Instruction::Jump(distance) | Instruction::Branch(distance) => {
                Some(address.wrapping_add_signed(distance))
            }
            _ => None,
        }
    })
}
