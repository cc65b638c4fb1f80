//! Turns walked frames into shown ones, and matches their segments with the calls of the eval loop.

use std::borrow::Cow;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use stacktap_ebpf::abi::{
    PHP_FRAME_DELEGATES, PHP_FRAME_IS_FRAMELESS, PHP_FRAME_IS_INTERNAL, PHP_INCLUSION_MASK,
    PHP_INCLUSION_SHIFT, PHP_SAVED_LINE_SHIFT, ScriptFrame,
};

use super::names::{IS_DESTRUCTOR, IS_TOP_LEVEL};
use crate::common::interleave::{Role, Step};
use crate::common::segments::Segments;
use crate::{Context, NativeFrame, Placement, ScriptCode, ScriptLine, Shown};

/// What stack traces call the top level of a file that is run in each way, by the number of that way's bit.
static INCLUSIONS: LazyLock<[Arc<ScriptCode>; 5]> = LazyLock::new(|| {
    ["eval", "include", "include_once", "require", "require_once"]
        .map(|name| Arc::new(ScriptCode { name: name.into(), ..ScriptCode::default() }))
});

/// Puts each internal function that has no frame before its caller, if it is running, and otherwise leaves it out.
pub(super) fn with_frameless_calls<'a>(
    walked: &'a [ScriptFrame],
    native: &[NativeFrame],
    context: &mut dyn Context,
) -> Cow<'a, [ScriptFrame]> {
    let is_frameless = |frame: &ScriptFrame| frame.flags & PHP_FRAME_IS_FRAMELESS != 0;
    if !walked.iter().any(is_frameless) {
        return walked.into();
    }
    let mut frames = Vec::with_capacity(walked.len());
    for frame in walked {
        if !is_frameless(frame) {
            frames.push(*frame);
        } else if let Some(known) = context.known(frame.key)
            && native.iter().any(|native| known.native_function.contains(&native.address))
        {
            frames.insert(frames.len().saturating_sub(1), *frame);
        }
    }
    frames.into()
}

/// Adds a step for each frame, root first. Gives the indices of those that are destructors.
pub(super) fn add_steps(
    frames: &[ScriptFrame],
    context: &mut dyn Context,
    segments: &mut Segments,
    out: &mut Placement,
) -> Vec<usize> {
    let (mut destructors, mut caller, mut inclusion) = (Vec::new(), None::<ScriptLine>, 0u32);
    for chain in frames.chunk_by(|_, outer| outer.flags & PHP_FRAME_DELEGATES != 0).rev() {
        // The call of the eval loop that runs a generator counts as running all that delegate to it.
        let mut step = Step::of(&chain[0]);
        for frame in chain[1..].iter().chain(&chain[..1]) {
            let known = if frame.key == 0 { None } else { context.known(frame.key) };
            let extra = known.map_or(0, |known| known.extra);
            let is_c_method = frame.flags & PHP_FRAME_IS_INTERNAL != 0;
            let c_function = known.map(|known| known.native_function.clone());
            destructors.extend((extra == IS_DESTRUCTOR).then_some(segments.steps.len()));
            segments.steps.push(Step { is_c_method, c_function, ..std::mem::take(&mut step) });
            if frame.key == 0 {
                segments.shown.push(None);
                continue;
            }

            let mut line = out.add_code(known.map(|known| &known.code), frame.position);
            if is_c_method && let Some(caller) = caller {
                // An internal function has the place of its call.
                line = ScriptLine { name_of: line.name_of, ..caller };
            } else if extra == IS_TOP_LEVEL && inclusion != 0 {
                line.name_of = out.add_code(Some(&INCLUSIONS[inclusion.ilog2() as usize]), 0).name_of;
            }
            (caller, inclusion) = (Some(line), frame.flags >> PHP_INCLUSION_SHIFT & PHP_INCLUSION_MASK);
            segments.shown.push(Some(Shown::Script(line)));
        }
    }
    destructors
}

/// The JIT's code keeps the line up to date only for what it calls, and then only in the frame.
pub(super) fn mend_line_of_compiled_leaf(leaf: &ScriptFrame, Segments { roles, shown, .. }: &mut Segments) {
    let mut innermost_call = roles.iter().rev().take_while(|(role, _)| *role != Role::Eval);
    if let Some(callees) = innermost_call.position(|(role, _)| *role == Role::Jit)
        && leaf.flags & PHP_FRAME_IS_INTERNAL == 0
        && let Some(Some(Shown::Script(shown))) = shown.last_mut()
    {
        shown.line = if callees == 0 { 0 } else { leaf.flags >> PHP_SAVED_LINE_SHIFT };
    }
}

/// A frame becomes the leaf before its call of the eval loop begins, and stops being that before the call ends.
/// This takes out the segment or the call that has no partner. The native stack must be whole.
///
/// `destructors` are indices of steps, and `destroyer` is the function that calls those.
pub(super) fn balance(segments: &mut Segments, destructors: &[usize], destroyer: &Range<u64>) {
    let calls = segments.count(Role::Eval);
    let Segments { roles, steps, shown, .. } = segments;
    let entries = steps.iter().filter(|step| step.is_entry).count();
    if entries == calls + 1 {
        let last = steps.iter().rposition(|step| step.is_entry).unwrap_or(0);
        if !steps[last..].iter().any(|step| step.is_c_method) {
            steps.truncate(last);
            shown.truncate(last);
        }
        return;
    }
    // A call that is ending frees its variables, and so may run their destructors in further calls.
    let (mut spare, mut is_destroying) = (calls.saturating_sub(entries), false);
    let mut starts = (0..steps.len()).filter(|&index| steps[index].is_entry).peekable();
    for index in 0..roles.len() {
        is_destroying |= destroyer.contains(&roles[index].1);
        if spare == 0 || roles[index].0 != Role::Eval {
            continue;
        }
        let is_its = |start: &usize| is_destroying || !destructors.contains(start);
        let runs_destructor = || roles[index..].iter().any(|(_, address)| destroyer.contains(address));
        if starts.next_if(is_its).is_none() && (spare == 1 || runs_destructor()) {
            (roles[index].0, spare) = (Role::Interpreter, spare - 1);
        }
        is_destroying = false;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Native: `E` eval, `d` the destroyer, else the interpreter. Script: `A` and the destructor `D` begin a segment.
    /// Gives the native frames, with `-` for a call that was taken out, and how many steps are left.
    fn balanced(native: &str, script: &str) -> (String, usize) {
        let role = |letter| (if letter == b'E' { Role::Eval } else { Role::Interpreter }, u64::from(letter));
        let step = |letter: u8| Step { is_entry: letter.is_ascii_uppercase(), ..Step::default() };
        let (roles, steps) = (native.bytes().map(role).collect(), script.bytes().map(step).collect());
        let mut segments = Segments { roles, steps, ..Segments::default() };
        let destructors = Vec::from_iter(script.match_indices('D').map(|(index, _)| index));
        balance(&mut segments, &destructors, &(b'd'.into()..b'e'.into()));
        let letter = |&(role, letter): &(Role, u64)| match (role, letter as u8) {
            (Role::Interpreter, b'E') => '-',
            (_, letter) => letter.into(),
        };
        (segments.roles.iter().map(letter).collect(), segments.steps.len())
    }

    #[test]
    fn a_call_or_a_segment_without_its_partner_is_taken_out() {
        assert_eq!(balanced("iEiEi", "AbA"), ("iEiEi".into(), 3));
        assert_eq!(balanced("iEi", "AbA"), ("iEi".into(), 2));
        assert_eq!(balanced("iEiEi", "Ab"), ("iEi-i".into(), 2));
    }

    #[test]
    fn a_destructor_goes_with_the_call_that_was_made_for_it() {
        assert_eq!(balanced("EiEdE", "AD"), ("Ei-dE".into(), 2));
        assert_eq!(balanced("EdEiE", "AD"), ("EdEi-".into(), 2));
        assert_eq!(balanced("EiEdEiE", "AD"), ("Ei-dEi-".into(), 2));
        assert_eq!(balanced("EiEdE", "A"), ("Ei-d-".into(), 1));
    }

    #[test]
    fn stacks_that_differ_by_more_stay_as_they_are() {
        assert_eq!(balanced("EiEiE", "A"), ("EiEiE".into(), 1));
        assert_eq!(balanced("E", "AAA"), ("E".into(), 3));
    }
}
