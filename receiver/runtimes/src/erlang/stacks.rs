//! Puts the frames of an Erlang process between its scheduler and the C that it has called.

use std::ops::Range;

use stacktap_binary::IS_ARM64;
use stacktap_ebpf::abi::{BEAM_DIGEST_BITS, BEAM_STACK_IS_GUESSED, ScriptFrame};

use super::functions::{LINE_BITS, LINE_MASK};
use super::program::Program;
use crate::{
    Activity, Context, Finding, Label, NativeEnd, NativeFrame, Origin, Placement, ScriptStack,
    ScriptTruncation, Shown, Stacks,
};

/// Code that all modules share.
static FRAGMENT: Label = Label { name: "[jit]", is_script: false, is_internal: true };

pub(super) fn place(
    program: &Program,
    stacks: &Stacks<'_>,
    context: &mut dyn Context,
    out: &mut Placement,
) -> Finding {
    let native = stacks.native;
    let find = |code: &Range<u64>| {
        native
            .iter()
            .position(|frame| matches!(frame.origin, Origin::Runtime(address) if code.contains(&address)))
    };
    let generated = generated_frames(native, program);
    let dirty = find(&program.dirty_process_main);
    let is_in_process = find(&program.schedule).is_none()
        && (!generated.is_empty() || dirty.is_some() || stacks.native_end != NativeEnd::Whole);
    let caller = dirty.unwrap_or(generated.end);
    let script = stacks.script.filter(|_| is_in_process);
    let mut frames = script.map_or(&[][..], |script| script.frames);

    let is_wrong_guess = |script: &ScriptStack<'_>| {
        let kept = native[generated.clone()].get(1).and_then(|frame| frame.stack_pointer);
        let is_confirmed = if IS_ARM64 {
            kept.is_some_and(|both| {
                [both >> BEAM_DIGEST_BITS, both % (1 << BEAM_DIGEST_BITS)].contains(&script.flags)
            })
        } else {
            kept == frames.first().map(|first| first.stack_address)
        };
        script.flags & BEAM_STACK_IS_GUESSED != 0 && !is_confirmed
    };
    let truncation = script.and_then(|script| {
        if is_wrong_guess(&script) { Some(ScriptTruncation::UnreadableStack) } else { script.truncation() }
    });
    // Only its end shows that a walk was on the stack, which the collector may have moved.
    if truncation == Some(ScriptTruncation::UnreadableStack) {
        // On arm64 the code that runs is part of the guess.
        let is_first_certain = !(IS_ARM64 && script.as_ref().is_some_and(is_wrong_guess));
        frames = &frames[..frames.len().min(is_first_certain.into())];
    }
    if is_in_process && !generated.is_empty() && frames.first().is_none_or(|first| first.key == 0) {
        out.added.push((caller, Shown::Label(&FRAGMENT)));
    }
    add_functions(frames, caller, context, out);
    if !generated.is_empty() {
        out.added.push((caller, Shown::InRuntime(program.process_main)));
    }
    out.hidden.extend(generated.clone());

    let activity = if stacks.script.is_none() && is_in_process && caller < native.len() {
        Activity::RunsScripts
    } else if native.iter().any(|frame| matches!(frame.origin, Origin::Runtime(_))) {
        Activity::Inside
    } else {
        Activity::Outside
    };
    Finding { activity, truncation: truncation.or(out.unreadable_code()), ..Finding::default() }
}

/// The one or two that stand for the scheduler's loop and all that it runs. Without them, none at the root.
fn generated_frames(native: &[NativeFrame], program: &Program) -> Range<usize> {
    let scheduler = Origin::Runtime(program.scheduler_return - 1);
    let Some(end) = native.iter().position(|frame| frame.origin == scheduler) else {
        return native.len()..native.len();
    };
    let callees = native[..end].iter().rev().take(2);
    end - callees.take_while(|frame| frame.origin == Origin::Anonymous).count()..end
}

fn add_functions(frames: &[ScriptFrame], caller: usize, context: &mut dyn Context, out: &mut Placement) {
    let Some(first) = frames.iter().position(|frame| frame.key != 0) else { return };
    let (innermost, callers) = (&frames[first], &frames[first + 1..]);
    let words = context
        .known(innermost.key)
        .map_or(0, |known| known.code.lines.at(innermost.position.wrapping_sub(known.base)) >> LINE_BITS);
    // What comes before the return address at the end of its frame is stale.
    let end = innermost.stack_address.wrapping_add(8 * words + 8);
    let stale = callers.iter().take(words as usize + 1).position(|frame| frame.stack_address == end);
    let callers = callers[stale.unwrap_or(0)..]
        .chunk_by(|one, other| (one.key, one.position) == (other.key, other.position));
    for frame in [innermost].into_iter().chain(callers.map(|run| &run[0])).filter(|frame| frame.key != 0) {
        let known = context.known(frame.key);
        match known.and_then(|known| Some((known.code.compiled.as_ref()?, known.base))) {
            Some((compiled, base)) => {
                out.add_inlined(caller, compiled.frames(Some(frame.position.wrapping_sub(base))))
            }
            None => {
                let mut line = out.line_of(known, frame.position);
                line.line &= LINE_MASK;
                out.added.push((caller, Shown::Script(line)));
            }
        }
    }
}
