//! Merges a native stack and a script stack into the order of their calls.
//!
//! Each call of the eval loop runs a *segment* of the script frames. The interpreter marks where
//! each begins, so the n-th segment goes after the n-th native frame of the eval loop.

use std::ops::Range;

/// What a native frame is to the interpreter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// One call of the eval loop, or the first of the frames that make it up.
    Eval,
    /// The rest of that call.
    InnerEval,
    Jit,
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slot {
    Native(usize),
    Script(usize),
}

/// Both stacks, and the result, are root first. Native frames come with their run-time addresses.
/// Where the two stacks reach their roots, they are matched from there, because a call of the eval
/// loop and its segment do not begin or end at the same instruction. Otherwise from their leaves.
pub fn interleave(native: &[(Role, u64)], script: &[Step], are_whole: bool, merged: &mut Vec<Slot>) {
    let evals = native.iter().filter(|(role, _)| *role == Role::Eval).count();
    let mut segments = script.chunk_by(|_, next| !next.is_entry).peekable();
    let total = segments.clone().count();
    // C methods that the program which embeds the interpreter has called.
    let has_prelude = are_whole && script.first().is_some_and(|first| !first.is_entry);

    // A coroutine library may leave the native frames of other script stacks underneath.
    let is_at_leaf = native
        .iter()
        .rev()
        .take_while(|(role, _)| *role != Role::Eval)
        .all(|(role, _)| *role != Role::Foreign);
    let from_root = are_whole && evals <= total + usize::from(is_at_leaf);
    let (mut idle_evals, early_segments) = match from_root {
        true => (0, usize::from(has_prelude)),
        false => (evals.saturating_sub(total), total.saturating_sub(evals)),
    };

    let mut merger = Merger { native, script, merged, next_native: 0, next_script: 0 };
    for segment in segments.by_ref().take(early_segments) {
        if from_root {
            merger.place_segment(segment.len());
        } else {
            merger.script_until(merger.next_script + segment.len());
        }
    }
    while let Some(eval) = merger.next_eval().filter(|_| segments.peek().is_some()) {
        let inner =
            native[eval + 1..].iter().take_while(|(role, _)| matches!(role, Role::InnerEval | Role::Jit));
        merger.native_until(eval + 1 + inner.count());
        if idle_evals > 0 {
            idle_evals -= 1;
        } else if let Some(segment) = segments.next() {
            merger.place_segment(segment.len());
        }
    }
    // With no eval loop in sight, all that is certain is that foreign code at the leaf was called by the rest.
    let leaf =
        native.iter().rposition(|(role, _)| *role != Role::Foreign).map_or(native.len(), |last| last + 1);
    merger.native_until(leaf);
    merger.script_until(script.len());
    merger.native_until(native.len());
}

struct Merger<'a> {
    native: &'a [(Role, u64)],
    script: &'a [Step],
    merged: &'a mut Vec<Slot>,
    next_native: usize,
    next_script: usize,
}

impl Merger<'_> {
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

    /// Native: `E` eval, `e` inner, `i` interpreter, else foreign. Script: `A` begins a segment,
    /// `a` does not, and a digit is the C method behind the native frame with that digit.
    fn merge(native: &str, script: &str, are_whole: bool) -> String {
        let role = |letter| match letter {
            b'E' => Role::Eval,
            b'e' => Role::InnerEval,
            b'i' => Role::Interpreter,
            _ => Role::Foreign,
        };
        let step = |letter: u8| Step {
            is_entry: letter.is_ascii_uppercase(),
            is_c_method: letter.is_ascii_digit(),
            c_function: Some(letter.into()..u64::from(letter) + 1),
        };
        let frames: Vec<_> = native.bytes().map(|letter| (role(letter), letter.into())).collect();
        let mut merged = Vec::new();
        interleave(&frames, &script.bytes().map(step).collect::<Vec<_>>(), are_whole, &mut merged);
        let show = |slot| match slot {
            Slot::Native(index) => native[index..=index].into(),
            Slot::Script(index) => format!("({})", &script[index..=index]),
        };
        merged.into_iter().map(show).collect()
    }

    #[test]
    fn segments_follow_their_eval_loops() {
        assert_eq!(merge("xEeixiEey", "AbC", true), "xEe(A)(b)ixiEe(C)y");
        assert_eq!(merge("xEi1i2iE", "A12B", true), "xE(A)i(1)1i(2)2iE(B)");
        assert_eq!(merge("xi1iE", "1B", true), "xi(1)1iE(B)");
    }

    #[test]
    fn a_call_that_is_beginning_or_ending_shifts_nothing() {
        assert_eq!(merge("xEixiE", "A", true), "xE(A)ixiE");
        assert_eq!(merge("xEixi", "AB", true), "xE(A)ixi(B)");
    }

    #[test]
    fn cut_stacks_and_coroutines_are_matched_from_the_leaf() {
        assert_eq!(merge("ixiEy", "AbC", false), "(A)(b)ixiE(C)y");
        assert_eq!(merge("xEiEiE", "bC", false), "xEiE(b)iE(C)");
        assert_eq!(merge("xEixiEy", "A", true), "xEixiE(A)y");
        assert_eq!(merge("xiiy", "Ab", true), "xii(A)(b)y");
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn both_stacks_survive_in_order(native in "[Eeix12]{0,12}", script in "[Ab12]{0,12}", are_whole: bool) {
            let merged = merge(&native, &script, are_whole);
            let parts: Vec<_> = merged.split(['(', ')']).collect();
            prop_assert_eq!(parts.iter().copied().step_by(2).collect::<String>(), native);
            prop_assert_eq!(parts.iter().copied().skip(1).step_by(2).collect::<String>(), script);
        }
    }
}
