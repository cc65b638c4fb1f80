//! Rules for arm64 code that no table describes, worked out from its instructions.
//!
//! The PLT and the vDSO are such code. A stretch of it is trusted if all its paths agree on where
//! things are, and one of them returns, jumps through `x16` or `x17`, builds a frame record or joins earlier
//! code that is trusted. A direct jump out of the gap proves nothing, since it looks the same at any depth.

use std::ops::Range;

use crate::arm64::{self, FRAME_POINTER, Instruction, LINK, STACK_POINTER, Transfer};
use crate::unwind::Spans;
use crate::unwind::rule::{Cfa, FrameRule, Rule, Saved};

/// `mov x8, #139; svc #0`, that is `rt_sigreturn`.
const SIGNAL_RETURN: [u32; 2] = [0xd280_1168, 0xd400_0001];
/// `mov x30, #0`, which every C library has at the start of a program.
const CLEAR_LINK: u32 = 0xd280_001e;
/// The registers through which stubs and tail calls jump.
const CALL_SCRATCH: [u8; 2] = [16, 17];

#[derive(Clone, Copy, PartialEq)]
struct State {
    /// From the stack pointer to the CFA, while that is known.
    depth: Option<i32>,
    /// From the frame pointer to the CFA, while it points at this frame's record.
    record: Option<i32>,
    /// Where the caller's frame pointer and the return address are.
    saved: [Place; 2],
}

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Register,
    BelowCfa(i32),
    Lost,
}

const AT_ENTRY: State = State { depth: Some(0), record: None, saved: [Place::Register; 2] };

pub(super) fn describe(code: &[u8], address: u64, entry: u64, spans: &mut Spans) {
    let skipped = address.wrapping_neg() % 4;
    let words: Vec<_> = arm64::words(code.get(skipped as usize..).unwrap_or_default()).collect();
    let (states, steps_left) = (vec![None; words.len()], 16 * words.len());
    Gap { words, address: address + skipped, states, steps_left, spans }.describe(entry);
}

struct Gap<'a> {
    words: Vec<u32>,
    address: u64,
    /// The state before each trusted instruction.
    states: Vec<Option<State>>,
    steps_left: usize,
    spans: &'a mut Spans,
}

impl Gap<'_> {
    fn describe(mut self, entry: u64) {
        let (mut at, mut keeps_frame_pointer) = (0, true);
        while at < self.words.len() {
            let rest = &self.words[at..];
            let start = at;
            at = if let Some(state) = self.states[at] {
                self.add(at..at + 1, state.rule())
            } else if rest.starts_with(&SIGNAL_RETURN) {
                // This address is used as a return address, so the unwinder looks up the byte before it.
                let address = self.address_of(at);
                self.spans.push((address.saturating_sub(1)..address + 8, Rule::Signal));
                at + SIGNAL_RETURN.len()
            } else if self.address_of(at) == entry && rest.iter().take(4).any(|&word| word == CLEAR_LINK) {
                self.add(at..self.end_of_run(at, entry), Rule::Root)
            } else if self.instruction(at) == Instruction::Padding {
                // Padding before a function may be room for a patch, which then runs as the function's entry.
                self.add(at..at + 1, AT_ENTRY.rule())
            } else if self.follow(at) {
                at
            } else {
                let run = at..self.end_of_run(at, entry);
                let may_guess = self.keeps_frame_pointer(run.clone(), keeps_frame_pointer)
                    && !self.may_be_thunk(run.clone());
                self.add(run, if may_guess { Rule::GuessFramePointer } else { Rule::Unknown })
            };
            keeps_frame_pointer = self.keeps_frame_pointer(start..at, keeps_frame_pointer);
        }
    }

    fn address_of(&self, at: usize) -> u64 {
        self.address + 4 * at as u64
    }

    fn instruction(&self, at: usize) -> Instruction {
        self.words.get(at).map_or(Instruction::Trap, |&word| Instruction::decode(word))
    }

    /// Returns the end of `run`.
    fn add(&mut self, run: Range<usize>, rule: Rule) -> usize {
        let span = self.address_of(run.start)..self.address_of(run.end);
        match self.spans.last_mut() {
            Some((last, same)) if last.end == span.start && *same == rule => last.end = span.end,
            _ => self.spans.push((span, rule)),
        }
        run.end
    }

    /// The cases of a `switch` have no prologue, so they are assumed to belong to the last prologue that was
    /// seen.
    fn keeps_frame_pointer(&self, run: Range<usize>, before: bool) -> bool {
        run.fold(before, |keeps, at| match self.instruction(at) {
            Instruction::Add { to: FRAME_POINTER, from: STACK_POINTER, .. } => true,
            Instruction::Transfer(Transfer { is_load: false, registers, base: STACK_POINTER, .. }) => {
                keeps && !registers.contains(&Some(LINK))
            }
            _ => keeps,
        })
    }

    /// A thunk has no frame, so the frame pointer would skip its caller.
    fn may_be_thunk(&self, run: Range<usize>) -> bool {
        let last = run.end - 1;
        let Instruction::Jump(distance) = self.instruction(last) else { return false };
        last.checked_add_signed(distance as isize / 4).is_none_or(|target| target >= self.words.len())
            && !run.into_iter().any(|at| matches!(self.instruction(at), Instruction::Call(_)))
    }

    /// Whether only the start of a function looks like this.
    fn is_start(&self, at: usize) -> bool {
        match self.instruction(at) {
            Instruction::Transfer(Transfer { registers, base: STACK_POINTER, advance: ..0, .. }) => {
                registers.contains(&Some(LINK))
            }
            other => other == Instruction::Landing,
        }
    }

    /// The end of the instructions that follow each other from `start`.
    fn end_of_run(&self, start: usize, entry: u64) -> usize {
        use Instruction::{Jump, JumpThrough, Return, Trap};
        let ends_before = |&at: &usize| {
            matches!(self.instruction(at - 1), Jump(_) | JumpThrough(_) | Return | Trap)
                || self.words[at - 1] == 0
                || self.states[at].is_some()
                || self.is_start(at)
                || self.address_of(at) == entry
                || self.words[at..].starts_with(&SIGNAL_RETURN)
        };
        (start + 1..self.words.len()).find(ends_before).unwrap_or(self.words.len())
    }

    /// Assumes that a function starts at `start`, and keeps the states along its paths if they are
    /// consistent.
    fn follow(&mut self, start: usize) -> bool {
        let mut visited = Vec::new();
        let is_proven = self.visit(start, &mut visited) == Some(true);
        visited.into_iter().filter(|_| !is_proven).for_each(|at| self.states[at] = None);
        is_proven
    }

    fn visit(&mut self, start: usize, visited: &mut Vec<usize>) -> Option<bool> {
        let (mut pending, mut is_proven) = (vec![(start, AT_ENTRY)], false);
        while let Some((at, state)) = pending.pop() {
            // Earlier code has its rules already.
            match self.states.get(at) {
                Some(Some(earlier)) if *earlier != state => return None,
                Some(Some(_)) => is_proven |= at < start,
                Some(None) if at >= start && !self.words[at..].starts_with(&SIGNAL_RETURN) => {
                    self.steps_left = self.steps_left.checked_sub(1)?;
                    self.states[at] = Some(state);
                    visited.push(at);
                    let instruction = self.instruction(at);
                    let after = state.after(instruction)?;
                    let target = |distance: i64| Some((at.checked_add_signed(distance as isize / 4)?, after));
                    is_proven |= after.record.is_some();
                    match instruction {
                        Instruction::Return => is_proven = true,
                        Instruction::JumpThrough(register) => is_proven |= CALL_SCRATCH.contains(&register),
                        Instruction::Trap => {}
                        Instruction::Jump(distance) => pending.extend(target(distance)),
                        Instruction::Branch(distance) => {
                            pending.extend(target(distance).into_iter().chain(target(4)))
                        }
                        // A call that never returns is followed by the next function.
                        _ if self.words[at] == 0 || (after != AT_ENTRY && self.is_start(at + 1)) => {}
                        _ => pending.push((at + 1, after)),
                    }
                }
                _ => {}
            }
        }
        Some(is_proven)
    }
}

impl State {
    /// The state after the instruction. `None` if no valid function could execute it in this state.
    fn after(mut self, instruction: Instruction) -> Option<Self> {
        match instruction {
            Instruction::Add { to: STACK_POINTER, from, amount } => {
                let known = match from {
                    STACK_POINTER => self.depth,
                    FRAME_POINTER => self.record,
                    _ => None,
                };
                self.depth = known.and_then(|depth| depth.checked_sub(amount));
            }
            Instruction::Add { to: FRAME_POINTER, from: STACK_POINTER, amount } => {
                let below = self.depth?.checked_sub(amount)?;
                self.write(FRAME_POINTER);
                self.record = (self.saved[0] == Place::BelowCfa(below)).then_some(below);
            }
            Instruction::Add { to, .. }
            | Instruction::Page { to, .. }
            | Instruction::ExtractBit { to, .. }
            | Instruction::Write(to) => self.write(to),
            Instruction::Transfer(transfer) => self.transfer(transfer)?,
            Instruction::Call(_) => self.write(LINK),
            Instruction::Return if self != AT_ENTRY => return None,
            _ => {}
        }
        let is_placed = self.depth.map_or(self.record.is_some(), |depth| depth >= 0);
        (is_placed && self.saved[1] != Place::Lost).then_some(self)
    }

    fn place_of(&mut self, register: u8) -> Option<&mut Place> {
        self.saved.get_mut(usize::from(register.checked_sub(FRAME_POINTER)?))
    }

    fn write(&mut self, register: u8) {
        match register {
            STACK_POINTER => self.depth = None,
            FRAME_POINTER => self.record = None,
            _ => {}
        }
        if let Some(place @ Place::Register) = self.place_of(register) {
            *place = Place::Lost;
        }
    }

    fn transfer(
        &mut self,
        Transfer { is_load, registers, bytes, base, offset, advance }: Transfer,
    ) -> Option<()> {
        let depth = self.depth.filter(|_| base == STACK_POINTER && bytes == 8);
        for (register, offset) in registers.into_iter().zip([offset, offset + bytes]) {
            let Some(register) = register else { continue };
            let slot = depth.and_then(|depth| depth.checked_sub(offset)).filter(|&below| below > 0);
            if is_load {
                self.write(register);
            }
            match (self.place_of(register), slot.map(Place::BelowCfa)) {
                (Some(place), Some(slot)) if is_load && *place == slot => *place = Place::Register,
                (Some(place @ Place::Register), Some(slot)) if !is_load => *place = slot,
                _ => {}
            }
        }
        if let Some(depth) = self.depth.as_mut().filter(|_| base == STACK_POINTER) {
            *depth = depth.checked_sub(advance)?;
        }
        Some(())
    }

    fn rule(self) -> Rule {
        let (register, offset) =
            self.record.map_or((STACK_POINTER, self.depth.unwrap_or(0)), |offset| (FRAME_POINTER, offset));
        let cfa = Cfa::Offset { register, offset };
        let saved = |place, in_register| match place {
            Place::Register => in_register,
            Place::BelowCfa(below) => Saved::at(cfa, -i64::from(below)).unwrap_or(Saved::Lost),
            Place::Lost => Saved::Lost,
        };
        Rule::Frame(FrameRule {
            cfa,
            return_address: saved(self.saved[1], Saved::InRegister(LINK)),
            frame_pointer: saved(self.saved[0], Saved::Unchanged),
            base: Saved::Lost,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const START: u64 = 0x1000;
    const NOP: u32 = 0xd503_201f;
    const RETURN: u32 = 0xd65f_03c0;
    const CALL: u32 = 0x9400_0100;
    /// `stp x29, x30, [sp, #-16]!`, `mov x29, sp` and `ldp x29, x30, [sp], #16`
    const PUSH_RECORD: u32 = 0xa9bf_7bfd;
    const SET_FRAME_POINTER: u32 = 0x9100_03fd;
    const POP_RECORD: u32 = 0xa8c1_7bfd;

    fn infer(words: &[u32], entry: u64) -> Spans {
        let (code, mut spans) = (words.iter().flat_map(|word| word.to_le_bytes()), Spans::new());
        describe(&code.collect::<Vec<_>>(), START, entry, &mut spans);
        spans
    }

    /// The rule at the last byte of each instruction.
    fn rules(words: &[u32], entry: u64) -> Vec<Rule> {
        let spans = infer(words, entry);
        let rule = |address| spans.iter().rfind(|(span, _)| span.contains(&address)).unwrap().1;
        (START + 3..).step_by(4).take(words.len()).map(rule).collect()
    }

    fn frame(register: u8, offset: i32, return_address: Saved, frame_pointer: Saved) -> Rule {
        let cfa = Cfa::Offset { register, offset };
        Rule::Frame(FrameRule { cfa, return_address, frame_pointer, base: Saved::Lost })
    }

    fn leaf() -> Rule {
        frame(STACK_POINTER, 0, Saved::InRegister(LINK), Saved::Unchanged)
    }

    #[test]
    fn a_framed_function_is_exact_in_its_prologue_and_epilogue() {
        let [pushed, framed] =
            [STACK_POINTER, FRAME_POINTER].map(|base| frame(base, 16, Saved::AtCfa(-8), Saved::AtCfa(-16)));
        assert_eq!(
            rules(&[PUSH_RECORD, SET_FRAME_POINTER, CALL, POP_RECORD, RETURN], 0),
            [leaf(), pushed, framed, framed, leaf()]
        );
    }

    #[test]
    fn the_plt_pushes_only_in_its_shared_part() {
        let stub = [0xd000_1a50, 0xf941_8611, 0x910c_2210, 0xd61f_0220];
        // stp x16, x30, [sp, #-16]!
        let found = rules(&[&[0xa9bf_7bf0][..], &stub, &[NOP], &stub].concat(), 0);
        assert_eq!(found[1..5], [frame(STACK_POINTER, 16, Saved::AtCfa(-8), Saved::Unchanged); 4]);
        assert_eq!(found[6..], [leaf(); 4]);
    }

    #[test]
    fn the_middle_of_a_function_is_not_taken_for_its_start() {
        assert_eq!(rules(&[POP_RECORD, RETURN], 0)[0], Rule::GuessFramePointer);
        assert_eq!(rules(&[CALL, RETURN], 0)[0], Rule::GuessFramePointer);
    }

    #[test]
    fn a_switch_case_guesses_only_if_its_function_has_a_frame_pointer() {
        // The case follows a `br x0`.
        let case = |prologue: &[u32]| {
            let found = rules(&[prologue, &[0xd61f_0000, CALL, POP_RECORD, RETURN]].concat(), 0);
            found[prologue.len() + 1]
        };
        assert_eq!(case(&[PUSH_RECORD, SET_FRAME_POINTER]), Rule::GuessFramePointer);
        assert_eq!(case(&[PUSH_RECORD]), Rule::Unknown);
    }

    #[test]
    fn a_thunk_that_leaves_the_gap_is_not_stepped_by_the_frame_pointer() {
        // mov x1, #0; b .+0x400
        assert_eq!(rules(&[0xd280_0001, 0x1400_0100], 0), [Rule::Unknown; 2]);
        assert_eq!(rules(&[CALL, 0x1400_0100], 0), [Rule::GuessFramePointer; 2]);
    }

    #[test]
    fn entry_points_and_signal_trampolines_are_known_by_their_code() {
        assert_eq!(rules(&[NOP, CLEAR_LINK, CALL], START), [Rule::Root; 3]);
        assert_eq!(rules(&[RETURN], START), [leaf()]);
        assert_eq!(rules(&[NOP, SIGNAL_RETURN[0], SIGNAL_RETURN[1]], 0), [Rule::Signal; 3]);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn any_words_give_rules_inside_the_gap(words in prop::collection::vec(
            prop_oneof![any::<u32>(), prop::sample::select(&[PUSH_RECORD, SET_FRAME_POINTER, POP_RECORD, RETURN])],
            0..200,
        )) {
            for (span, _) in infer(&words, START) {
                prop_assert!(span.start >= START - 1 && span.end <= START + 4 * words.len() as u64);
            }
        }
    }
}
