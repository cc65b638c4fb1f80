//! Go's frames on arm64: the return address is at the stack pointer, and the caller's frame pointer
//! just below it. A function without a frame keeps both in their registers.

use std::ops::Range;

use crate::arm64::{FRAME_POINTER, LINK, STACK_POINTER};
use crate::unwind::{Cfa, FrameRule, Rule, Saved, Spans};

const INSTRUCTION: u64 = 4;
/// What the runtime's signal handler pushes to fake a call.
const INJECTED_CALL_BYTES: i32 = 16;

/// `name` may be empty, for a function that the runtime does not treat specially.
pub(super) fn describe_frames(
    name: &[u8],
    switches_stacks: bool,
    sizes: Vec<(Range<u64>, i32)>,
    spans: &mut Spans,
) {
    let pushed = match name {
        b"runtime.asyncPreempt" | b"runtime.sigpanic" => INJECTED_CALL_BYTES,
        _ => 0,
    };
    let (mut is_prologue, last) = (true, sizes.last().map(|(span, _)| span.end));
    for (span, size) in sizes {
        let from = |register, offset: i32| Cfa::Offset { register, offset: offset.saturating_add(pushed) };
        let cfa = from(STACK_POINTER, size);
        let sized = frame(cfa, Saved::AtCfaBase(0), Saved::AtCfaBase(-8));
        if size <= 0 {
            spans.push((span, frame(cfa, Saved::InRegister(LINK), Saved::Unchanged)));
            continue;
        }
        let body = match name {
            // It is called from C, and has a frame as C does.
            b"crosscall2" => frame(cfa, Saved::AtCfa(-8), Saved::AtCfa(-16)),
            b"runtime.asmcgocall" => {
                frame(Cfa::GoCall { offset: size }, Saved::AtCfaBase(0), Saved::AtCfaBase(-8))
            }
            // Only the frame pointer leads back from the system stack.
            _ if switches_stacks => {
                frame(from(FRAME_POINTER, size.saturating_add(8)), Saved::AtCfaBase(8), Saved::AtCfaBase(0))
            }
            _ => sized,
        };
        // A prologue goes on to save the frame pointer and to set it. An epilogue has restored it
        // one instruction before the frame goes.
        let prologue = [frame(cfa, Saved::AtCfaBase(0), Saved::Unchanged), sized];
        let mut start = span.start;
        for rule in prologue.into_iter().filter(|_| is_prologue && name != b"crosscall2") {
            let end = start.saturating_add(INSTRUCTION).min(span.end);
            spans.extend((start < end).then_some((start..end, rule)));
            start = end;
        }
        let has_epilogue = switches_stacks && Some(span.end) != last;
        let end = span.end.saturating_sub(if has_epilogue { INSTRUCTION } else { 0 }).max(start);
        spans.extend(
            [(start..end, body), (end..span.end, sized)].into_iter().filter(|(span, _)| !span.is_empty()),
        );
        is_prologue = false;
    }
}

fn frame(cfa: Cfa, return_address: Saved, frame_pointer: Saved) -> Rule {
    Rule::Frame(FrameRule { cfa, return_address, frame_pointer, base: Saved::Lost })
}
