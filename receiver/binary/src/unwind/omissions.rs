//! Mends the entries of x86-64 tables that leave out what their code does.

use std::ops::Range;

use super::inferred::x86;
use super::rule::STACK_POINTER;
use super::{Cfa, FrameRule, Rule, Saved, Spans};
use crate::error::Result;
use crate::io::Reader;
use crate::machine::IS_ARM64;

/// A shorter function without a frame is not worth a look at its code.
const LEAST_DOUBTED_BYTES: u64 = 128;
const PROLOGUE_BYTES: u64 = 32;
const MAX_DECODED_BYTES: u64 = 16 << 10;

/// The rules in `spans`, from `first` on, are all that one entry says. `code` reads from the address `base` on.
pub(super) fn mend(code: &mut Reader<'_>, base: u64, spans: &mut Spans, first: usize) -> Result<()> {
    const BARE: Cfa = Cfa::Offset { register: STACK_POINTER, offset: 8 };
    let is_bare = |(_, rule): &(_, Rule)| matches!(rule, Rule::Frame(FrameRule { cfa: BARE, .. }));
    let [head, rest @ ..] = &spans[first..] else { return Ok(()) };
    let Range { start, end } = head.0.start..rest.last().unwrap_or(head).0.end;
    if IS_ARM64 || !is_bare(head) || rest.iter().any(is_bare) {
        return Ok(());
    }
    if rest.is_empty() && end - start >= LEAST_DOUBTED_BYTES {
        // Assembly may have an empty entry although it builds a frame. Its rules are then inferred.
        if x86::builds_frame(code.bytes(start - base, PROLOGUE_BYTES)?) {
            spans.truncate(first);
        }
    } else if !rest.is_empty() && end - start <= MAX_DECODED_BYTES {
        // OCaml and older compilers do not say that the frame pointer is popped before a return.
        for exit in x86::exits_after_frame_pointer(code.bytes(start - base, end - start)?) {
            split(spans, first, start + u64::from(exit));
        }
    }
    Ok(())
}

/// Gives the instruction at `address` a bare frame. No sample has the address of its further bytes.
fn split(spans: &mut Spans, first: usize, address: u64) {
    let Some(index) = (first..spans.len()).rfind(|&index| spans[index].0.contains(&address)) else { return };
    let (span, rule) = spans[index].clone();
    let exit = Rule::sized(8, Saved::Unchanged);
    let parts = [(span.start..address, rule), (address..address + 1, exit), (address + 1..span.end, rule)];
    spans.splice(index..=index, parts.into_iter().filter(|(part, _)| !part.is_empty()));
}
