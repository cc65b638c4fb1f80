//! Code that is recognised by its shape, and needs no paths followed. Each function adds its rules and returns
//! the offset after it.

use std::ops::Range;

use super::decode::{Effect, Flow, Instruction, RSP};
use super::{FRAME_SETUPS, FUNCTION_ALIGNMENT, Gap};
use crate::unwind::Spans;
use crate::unwind::rule::{Cfa, Rule, Saved};
use crate::x86::{
    BREAKPOINT, END_BRANCH, FRAME_SETUP, JUMP, LEAVE, POP_FRAME_POINTER, PUSH_SLOT, RETURN, SIGNAL_RETURN,
    TRAP,
};

const MAX_ENTRY_BYTES: usize = 128;
const PLT_ENTRY_BYTES: u64 = 16;

impl Gap<'_> {
    pub(super) fn signal_return(&self, at: usize, spans: &mut Spans) -> Option<usize> {
        let end = self.code[at..].starts_with(&SIGNAL_RETURN).then_some(at + SIGNAL_RETURN.len())?;
        // This address is used as a return address, so the unwinder looks up the byte before it.
        let Range { start, end: limit } = self.addresses(at..end);
        spans.push((start.saturating_sub(1)..limit, Rule::Signal));
        Some(end)
    }

    /// lld writes no call frame information for the PLT.
    pub(super) fn lazy_plt(&self, at: usize, plt: &Range<u64>, spans: &mut Spans) -> Option<usize> {
        let (start, entries) = (self.address + at as u64, plt.start + PLT_ENTRY_BYTES);
        (plt.start == start && plt.end > entries && self.code[at..].starts_with(&PUSH_SLOT)).then_some(())?;
        let pushed = start + PUSH_SLOT.len() as u64 + 4;
        // An entry's push of 5 bytes follows either `endbr64` or a jump of 6 bytes.
        let first_entry = self.code.get(at + PLT_ENTRY_BYTES as usize..).unwrap_or_default();
        let pushed_at = if first_entry.starts_with(&END_BRANCH) { 9 } else { 11 };
        spans.extend([
            (start..pushed, Rule::sized(16, Saved::Unchanged)),
            (pushed..entries, Rule::sized(24, Saved::Unchanged)),
            (
                entries..plt.end,
                Rule::plain(Cfa::Plt { register: RSP, offset: 8, pushed_at }, Saved::Unchanged),
            ),
        ]);
        Some(at + (plt.end - start) as usize)
    }

    /// A real entry point makes a call, with no branch and no frame before it. The entry address of
    /// a shared library is often just its first function.
    pub(super) fn entry_point(&self, start: usize, spans: &mut Spans) -> Option<usize> {
        let (mut at, mut limit) = (start, self.code.len().min(start + MAX_ENTRY_BYTES));
        let (mut has_called, mut has_aligned) = (false, false);
        while at < limit {
            let instruction = Instruction::decode(self.code, at);
            at = instruction.end() as usize;
            match (instruction.flow, instruction.effect) {
                (Flow::Call(distance), _) => {
                    has_called = true;
                    let ahead = distance.and_then(|distance| usize::try_from(distance).ok());
                    limit = ahead.map_or(limit, |ahead| limit.min(at + ahead));
                }
                (_, Effect::Write(registers)) if registers == 1 << RSP => has_aligned = true,
                _ if instruction.grows_stack() && !has_called && !has_aligned => {
                    return None;
                }
                (Flow::Next | Flow::Nop | Flow::SystemCall, _) => {}
                _ => break,
            }
        }
        has_called.then(|| spans.push((self.addresses(start..at), Rule::Root)))?;
        Some(at)
    }

    /// Scans the bytes of a function with a frame pointer, up to where another may start.
    pub(super) fn framed_function(&self, start: usize, spans: &mut Spans) -> Option<usize> {
        let code = self.code;
        let push = if code[start..].starts_with(&END_BRANCH) { start + END_BRANCH.len() } else { start };
        let body = code[push..].starts_with(&FRAME_SETUP).then_some(push + FRAME_SETUP.len())?;
        let may_start = |&at: &usize| {
            matches!(code[..at], [.., BREAKPOINT] | [.., JUMP, _, _, _, _])
                || code[..at].ends_with(&TRAP)
                // Free Pascal puts zeros after a return.
                || code[at.saturating_sub(FUNCTION_ALIGNMENT as usize)..at].iter().rfind(|&&byte| byte != 0) == Some(&RETURN)
        };
        // Functions that are built for size are not aligned.
        let next = FRAME_SETUPS.find(&code[body..]).map_or(code.len(), |distance| body + distance);
        let next = if code[body..next].ends_with(&END_BRANCH) { next - END_BRANCH.len() } else { next };
        let end = self.aligned_offsets(body).take_while(|&at| at < next).find(may_start).unwrap_or(next);

        let mut add = |offsets, rule| spans.push((self.addresses(offsets), rule));
        let bare = Rule::sized(8, Saved::Unchanged);
        add(start..push + 1, bare);
        add(push + 1..body, Rule::sized(16, Saved::AtCfa(-16)));
        let mut from = body;
        // This finds a return or a tail call. A false match inside an instruction does no harm, since no
        // sample has that address. The byte of `leave` also ends `xor %ecx, %ecx`, so no jump counts after it.
        let is_last_pop = |&at: &usize| {
            matches!(code[at..end], [POP_FRAME_POINTER, RETURN | JUMP, ..] | [LEAVE, RETURN, ..])
        };
        let pops = memchr::memchr2_iter(POP_FRAME_POINTER, LEAVE, &code[body..end]).map(|at| body + at);
        for exit in pops.filter(is_last_pop).map(|at| at + 1) {
            add(from..exit, Rule::GuessFramePointer);
            add(exit..exit + 1, bare);
            from = exit + 1;
        }
        if from < end {
            add(from..end, Rule::GuessFramePointer);
        }
        Some(end)
    }

    fn aligned_offsets(&self, from: usize) -> impl Iterator<Item = usize> {
        let first = (self.address + from as u64).next_multiple_of(FUNCTION_ALIGNMENT) - self.address;
        (first as usize..self.code.len()).step_by(FUNCTION_ALIGNMENT as usize)
    }
}
