//! Merges a native stack and a script stack into the order of their calls.
//!
//! Each call of the eval loop runs a *segment* of the script frames, and the interpreter marks where each
//! begins. A segment that has an address on the native stack goes after the frame that holds that address.
//! Otherwise the n-th segment goes after the n-th native frame of the eval loop. Where the two stacks
//! cannot be matched for certain, the native frames whose place is in doubt are left out.

use std::ops::Range;

use stacktap_ebpf::abi::{SCRIPT_ENTRY, ScriptFrame};

/// The interpreter has at least this many frames of its own before it calls a fiber's first method.
const LAUNCH_FRAMES: usize = 2;

/// What a native frame is to the interpreter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// One call of the eval loop, or the first of the frames that make it up.
    Eval,
    /// The rest of that call.
    InnerEval,
    /// Compiled code that runs in the eval loop's place.
    Jit,
    /// Generated code that only calls the eval loop.
    Trampoline,
    /// Generated code that matches a regular expression.
    RegularExpression,
    /// Other code that no file backs. The walk through it may have skipped its callers.
    Generated,
    /// Where foreign code has the interpreter run a source text.
    Launch,
    /// Other code in the interpreter's file.
    Interpreter,
    Foreign,
}

/// A script frame, as far as its place is concerned.
#[derive(Clone, Debug, Default)]
pub struct Step {
    /// It begins a segment.
    pub is_entry: bool,
    pub is_c_method: bool,
    /// The run-time addresses of the C function behind it.
    pub c_function: Option<Range<u64>>,
    /// For an entry: the low half of an address within the native frame of its call, or 0.
    pub stack_address: u32,
}

impl Step {
    pub fn of(frame: &ScriptFrame) -> Self {
        Self {
            is_entry: frame.flags & SCRIPT_ENTRY != 0,
            stack_address: frame.stack_address,
            ..Self::default()
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Native(usize),
    Script(usize),
}

/// What is known of a sample beside its frames.
#[derive(Clone, Copy, Debug)]
pub struct Evidence {
    pub is_native_whole: bool,
    pub is_script_whole: bool,
    /// Each native stack has its own script stack, whose segments begin just before their calls.
    pub segments_begin_early: bool,
}

/// Merges by counting. Both stacks, and the result, are root first. Native frames come with their run-time addresses.
/// Says whether the stacks fit, and so the result has every frame.
pub fn interleave(
    native: &[(Role, u64)],
    script: &[Step],
    evidence: Evidence,
    merged: &mut Vec<Slot>,
) -> bool {
    let evals = native.iter().filter(|(role, _)| *role == Role::Eval).count();
    let entries = script.iter().filter(|step| step.is_entry).count();
    let may_be_ahead = evidence.segments_begin_early && script.last().is_some_and(|leaf| leaf.is_entry);
    // A call of the eval loop and its segment do not begin or end at the same instruction.
    let fits = evidence.is_native_whole
        && evidence.is_script_whole
        && match evals as isize - entries as isize {
            0 => true,
            1 => evidence.segments_begin_early || !(is_launched(native) || may_have_switched(native)),
            -1 => may_be_ahead,
            _ => false,
        };

    let mut merger = Merger { native, script, merged, next_native: 0, next_script: 0 };
    if fits {
        merger.match_from_root();
    } else if !script.is_empty() {
        let lacks_evals = evidence.is_native_whole && evals < entries;
        merger.keep_ends(evidence, lacks_evals, may_be_ahead);
    }
    merger.native_until(native.len());
    fits
}

/// The same, for segments that have addresses. `root` is the stack pointer of the outermost native frame, and
/// `holds` says whether the native frame with an index holds an address.
pub fn interleave_by_address(
    native: &[(Role, u64)],
    script: &[Step],
    evidence: Evidence,
    (root, holds): (u32, impl Fn(usize, u32) -> bool),
    merged: &mut Vec<Slot>,
) -> bool {
    let mut merger = Merger { native, script, merged, next_native: 0, next_script: 0 };
    let mut lacks_segments = false;
    let mut place = |segment: &[Step]| {
        let address = Some(segment[0].stack_address).filter(|_| evidence.is_script_whole)?;
        let mut evals = (merger.next_native..native.len()).filter(|&index| native[index].0 == Role::Eval);
        match evals.position(|index| holds(index, address)) {
            Some(skipped) => {
                lacks_segments |= skipped > 0;
                (0..=skipped)
                    .for_each(|_| merger.native_until(merger.next_eval().map_or(0, |eval| eval + 1)));
            }
            // Its call is among the native frames that were lost.
            None if !evidence.is_native_whole
                && merger.next_native == 0
                && address.wrapping_sub(root) as i32 >= 0 => {}
            None => return None,
        }
        merger.place_segment(segment.len());
        Some(())
    };
    if script.chunk_by(|_, next| !next.is_entry).try_for_each(&mut place).is_none() {
        merged.clear();
        let mut merger = Merger { native, script, merged, next_native: 0, next_script: 0 };
        merger.keep_ends(evidence, evidence.is_native_whole && evidence.is_script_whole, false);
        merger.native_until(native.len());
        return false;
    }
    // The innermost call has no segment in the moments when it begins or ends.
    let calls_left = native[merger.next_native..].iter().filter(|(role, _)| *role == Role::Eval).count();
    merger.native_until(native.len());
    evidence.is_native_whole
        && !lacks_segments
        && (calls_left == 0 || (calls_left == 1 && !is_launched(native)))
}

/// Whether the innermost call may belong to a subinterpreter, whose state the thread need not point to.
fn is_launched(native: &[(Role, u64)]) -> bool {
    let callers = native.rsplit(|(role, _)| *role == Role::Eval).nth(1);
    callers.into_iter().flatten().any(|(role, _)| *role == Role::Launch)
}

/// Whether a library, such as one for coroutines, may have put aside the segment of the outermost call.
/// Otherwise a call without a segment is the innermost one, unless that is at work in foreign code.
fn may_have_switched(native: &[(Role, u64)]) -> bool {
    let mut calls = native.split(|(role, _)| *role == Role::Eval).skip(1);
    let ends = [calls.next(), calls.last()];
    ends.into_iter().flatten().flatten().any(|(role, _)| matches!(role, Role::Foreign | Role::Generated))
}

struct Merger<'a> {
    native: &'a [(Role, u64)],
    script: &'a [Step],
    merged: &'a mut Vec<Slot>,
    next_native: usize,
    next_script: usize,
}

impl Merger<'_> {
    fn match_from_root(&mut self) {
        for segment in self.script.chunk_by(|_, next| !next.is_entry) {
            // Without an entry, these are C methods that a fiber or an embedding program has called.
            if segment[0].is_entry {
                self.native_until(
                    self.next_eval().map_or(self.foreign_leaf(), |eval| self.end_of_call(eval)),
                );
            } else {
                let root = self.native.iter().take_while(|(role, _)| *role == Role::Foreign).count();
                let is_launching = |(role, address): &&(Role, u64)| {
                    let is_method =
                        |step: &Step| step.c_function.as_ref().is_some_and(|code| code.contains(address));
                    *role == Role::Interpreter && !segment.iter().any(is_method)
                };
                self.native_until(
                    root + self.native[root..].iter().take(LAUNCH_FRAMES).take_while(is_launching).count(),
                );
            }
            self.place_segment(segment.len());
        }
    }

    /// Keeps the native frames that are certain to come before all script frames, or after.
    fn keep_ends(&mut self, evidence: Evidence, lacks_evals: bool, may_be_ahead: bool) {
        let (native, script) = (self.native, self.script);
        let last = |wanted| native.iter().rposition(|&(role, _)| role == wanted);
        if evidence.is_native_whole {
            let first_eval = self.next_eval().filter(|_| !lacks_evals && !script[0].is_c_method);
            let foreign_root = native.iter().take_while(|(role, _)| *role == Role::Foreign).count();
            self.native_until(first_eval.map_or(foreign_root, |eval| self.end_of_call(eval)));
        }
        let leaf = match (last(Role::Eval), last(Role::Generated)) {
            (eval, generated @ Some(index)) if generated > eval => index,
            _ if lacks_evals || may_be_ahead => self.foreign_leaf(),
            (eval, _) => eval.map_or(0, |eval| self.end_of_call(eval)),
        };
        self.next_native = self.next_native.max(leaf);
        let last_entry = script.iter().rposition(|step| step.is_entry).unwrap_or(0);
        self.script_until(last_entry);
        self.place_segment(script.len() - last_entry);
    }

    /// Where the foreign code at the leaf begins, which all the rest has called.
    fn foreign_leaf(&self) -> usize {
        self.native.iter().rposition(|(role, _)| *role != Role::Foreign).map_or(0, |last| last + 1)
    }

    fn end_of_call(&self, eval: usize) -> usize {
        let inner = self.native[eval + 1..]
            .iter()
            .take_while(|(role, _)| matches!(role, Role::InnerEval | Role::Jit));
        eval + 1 + inner.count()
    }

    fn next_eval(&self) -> Option<usize> {
        (self.next_native..self.native.len()).find(|&index| self.native[index].0 == Role::Eval)
    }

    fn native_until(&mut self, end: usize) {
        self.merged.extend((self.next_native..end).map(Slot::Native));
        self.next_native = self.next_native.max(end);
    }

    fn script_until(&mut self, end: usize) {
        self.merged.extend((self.next_script..end).map(Slot::Script));
        self.next_script = end;
    }

    /// A C method goes just before its function, where that is on the stack.
    fn place_segment(&mut self, length: usize) {
        let end = self.next_script + length;
        let last_script = (self.next_script..end).rfind(|&index| !self.script[index].is_c_method);
        self.script_until(last_script.map_or(self.next_script, |last| last + 1));

        let (limit, mut from) = (self.next_eval().unwrap_or(self.native.len()), self.next_native);
        for index in self.next_script..end {
            if let Some(function) = &self.script[index].c_function
                && let Some(frame) = (from..limit).find(|&frame| function.contains(&self.native[frame].1))
            {
                self.native_until(frame);
                from = frame + 1;
            }
            self.script_until(index + 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const PYTHON: Evidence =
        Evidence { is_native_whole: true, is_script_whole: true, segments_begin_early: false };
    const RUBY: Evidence = Evidence { segments_begin_early: true, ..PYTHON };
    const TRUNCATED: Evidence = Evidence { is_native_whole: false, ..PYTHON };

    /// Native: `E` eval, `e` inner, `i` interpreter, `l` launch, `g` generated, else foreign. Script: `A` begins a
    /// segment, `a` does not, and a digit is the C method behind the native frame with that digit.
    /// The result starts with `!` if they do not fit.
    fn merge(native: &str, script: &str, evidence: Evidence) -> String {
        merge_at(native, script, &[], evidence)
    }

    /// `places` has, for each segment, the index of the native frame that holds it. -1 is beyond the root.
    fn merge_at(native: &str, script: &str, places: &[i32], evidence: Evidence) -> String {
        let address_in = |index: i32| (1000 - index) as u32;
        let mut addresses = places.iter().copied().map(address_in);
        let role = |letter| match letter {
            b'E' => Role::Eval,
            b'e' => Role::InnerEval,
            b'i' => Role::Interpreter,
            b'l' => Role::Launch,
            b'g' => Role::Generated,
            _ => Role::Foreign,
        };
        let step = |letter: u8| Step {
            is_entry: letter.is_ascii_uppercase(),
            is_c_method: letter.is_ascii_digit(),
            c_function: Some(letter.into()..u64::from(letter) + 1),
            stack_address: letter.is_ascii_uppercase().then(|| addresses.next()).flatten().unwrap_or(0),
        };
        let frames: Vec<_> = native.bytes().map(|letter| (role(letter), letter.into())).collect();
        let mut merged = Vec::new();
        let steps: Vec<_> = script.bytes().map(step).collect();
        let stack = (address_in(0), |index: usize, address| address == address_in(index as i32));
        let fits = match places {
            [] => interleave(&frames, &steps, evidence, &mut merged),
            _ => interleave_by_address(&frames, &steps, evidence, stack, &mut merged),
        };
        let show = |slot| match slot {
            Slot::Native(index) => native[index..=index].into(),
            Slot::Script(index) => format!("({})", &script[index..=index]),
        };
        String::from(if fits { "" } else { "!" }) + &merged.into_iter().map(show).collect::<String>()
    }

    #[test]
    fn segments_follow_their_eval_loops() {
        assert_eq!(merge("xEeixiEey", "AbC", RUBY), "xEe(A)(b)ixiEe(C)y");
        assert_eq!(merge("xEi1i2iE", "A12B", RUBY), "xE(A)i(1)1i(2)2iE(B)");
        assert_eq!(merge("xi1iE", "1B", RUBY), "xi(1)1iE(B)");
        // The function of this fiber's first method has ended in a tail call.
        assert_eq!(merge("iiiE", "1B", RUBY), "ii(1)iE(B)");
    }

    #[test]
    fn a_call_that_is_beginning_or_ending_shifts_nothing() {
        assert_eq!(merge_at("xEixiE", "A", &[1], PYTHON), "xE(A)ixiE");
        assert_eq!(merge("xEiEixiE", "AB", PYTHON), "xE(A)iE(B)ixiE");
        assert_eq!(merge("xEixiEy", "A", RUBY), "xE(A)ixiEy");
        assert_eq!(merge("xEixi", "AB", RUBY), "xE(A)ixi(B)");
    }

    #[test]
    fn a_call_whose_segment_was_put_aside_does_not_fit() {
        assert_eq!(merge_at("xEiEiE", "AB", &[3, 5], PYTHON), "!xEiE(A)iE(B)");
        assert_eq!(merge("xEixiEiEi", "AB", PYTHON), "!xE(A)(B)i");
        assert_eq!(merge_at("xEixliE", "A", &[1], PYTHON), "!xE(A)ixliE");
        assert_eq!(merge("xEiEy", "A", PYTHON), "!xE(A)y");
        assert_eq!(merge_at("xEiEiEi", "A", &[1], PYTHON), "!xE(A)iEiEi");
    }

    #[test]
    fn a_segment_whose_call_was_skipped_does_not_fit() {
        assert_eq!(merge("xEiigiy", "AB", PYTHON), "!x(A)(B)giy");
        assert_eq!(merge_at("xEigiE", "AB", &[1, 3], PYTHON), "!x(A)(B)");
        assert_eq!(merge("xiiy", "Ab", RUBY), "!x(A)(b)y");
    }

    #[test]
    fn truncated_stacks_keep_the_native_frames_whose_place_is_certain() {
        assert_eq!(merge_at("ixEiEy", "AbCD", &[-1, 2, 4], TRUNCATED), "!(A)(b)ixE(C)iE(D)y");
        assert_eq!(merge("ixiEy", "AbC", Evidence { is_native_whole: false, ..PYTHON }), "!(A)(b)(C)y");
        assert_eq!(merge("i1y", "Ab1", Evidence { is_native_whole: false, ..RUBY }), "!(A)(b)i(1)1y");
        assert_eq!(merge("xEiEiEy", "bC", Evidence { is_script_whole: false, ..PYTHON }), "!xE(b)(C)y");
        assert_eq!(merge("xEiEy", "", Evidence { is_script_whole: false, ..PYTHON }), "!xEiEy");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn both_stacks_keep_their_order(
            native in "[Eeigx12]{0,12}",
            script in "[Ab12]{0,12}",
            places in prop::collection::vec(-1..12, 0..4),
            (is_native_whole, is_script_whole, segments_begin_early) in any::<(bool, bool, bool)>(),
        ) {
            let merged = merge_at(&native, &script, &places, Evidence { is_native_whole, is_script_whole, segments_begin_early });
            let parts: Vec<_> = merged.trim_start_matches('!').split(['(', ')']).collect();
            let (kept, mut all) = (parts.iter().copied().step_by(2).collect::<String>(), native.chars());
            prop_assert!(kept.chars().all(|letter| all.any(|other| other == letter)));
            prop_assert!(merged.starts_with('!') || kept == native);
            prop_assert_eq!(parts.iter().copied().skip(1).step_by(2).collect::<String>(), script);
        }
    }
}
