//! Rules for x86-64 code that no table describes, worked out from its instructions.
//!
//! Every process runs such code: the dynamic linker's entry, `_init`, the C runtime's constructors, and the
//! system call in `clone`. A range of code is trusted only if all its paths agree on the stack's depth, and
//! at least one path confirms that depth, for example by returning. The rest is unwound by the frame pointer.

use std::ops::Range;

use hashbrown::HashMap;
use yaxpeax_arch::LengthedInstruction;
use yaxpeax_x86::long_mode::{InstDecoder, Opcode, Operand, RegSpec};

use super::rule::{Cfa, Rule, STACK_POINTER, Saved};
use super::{Spans, inferred_arm64};
use crate::elf::Elf;
use crate::error::Result;
use crate::io::Reader;
use crate::machine::IS_ARM64;
use crate::x86::{BREAKPOINT, FRAME_SETUP, JUMP, POP_FRAME_POINTER, PUSH_SLOT, RETURN, SIGNAL_RETURN, TRAP};

const MAX_ENTRY_BYTES: usize = 128;
/// In a gap this long, such as all of Chromium, decoding every function would take too long.
const LONG_GAP_BYTES: usize = 16 << 10;
const FUNCTION_ALIGNMENT: u64 = 16;

/// What an instruction does to the stack and to the flow of control.
#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Padding,
    Plain,
    Grow(i32),
    PushFramePointer,
    PopFramePointer,
    SetFramePointer,
    ClobberStackPointer,
    Call(Option<i64>),
    Branch(i64),
    Jump(i64),
    JumpThroughSlot,
    Return,
    Stop,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Bare { size: i32, frame_pointer: Saved },
    Framed,
}

const AT_ENTRY: State = State::Bare { size: 8, frame_pointer: Saved::Unchanged };

pub(super) fn describe(elf: &Elf, gaps: &[Range<u64>], spans: &mut Spans) -> Result<()> {
    for segment in elf.code_segments() {
        let data = elf.segment_data(segment)?;
        let mut reader = Reader::new(&data);
        for gap in gaps.iter().filter(|gap| segment.addresses.contains(&gap.start)) {
            let code = reader.bytes(gap.start - segment.addresses.start, gap.end - gap.start)?;
            if IS_ARM64 {
                inferred_arm64::describe(code, gap.start, elf.entry, spans);
                continue;
            }
            let lazy_plt = elf.section(".plt").map(|section| section.addresses.clone());
            Gap { code, address: gap.start, trusted: HashMap::new(), steps_left: 8 * code.len(), spans }
                .describe(elf.entry, lazy_plt);
        }
    }
    Ok(())
}

struct Gap<'a> {
    code: &'a [u8],
    address: u64,
    /// The state before each trusted instruction, by offset.
    trusted: HashMap<usize, State>,
    steps_left: usize,
    spans: &'a mut Spans,
}

impl Gap<'_> {
    fn describe(mut self, entry: u64, plt: Option<Range<u64>>) {
        let (mut at, mut keeps_frame_pointer) = (0, true);
        while at < self.code.len() {
            let address = self.address + at as u64;
            let (effect, length) = self.decode(at);
            at = if effect == Effect::Padding || self.trusted.contains_key(&at) {
                at + length
            } else if self.code[at..].starts_with(&SIGNAL_RETURN) {
                // This address is used as a return address, so the unwinder looks up the byte before it.
                self.spans
                    .push((address.saturating_sub(1)..address + SIGNAL_RETURN.len() as u64, Rule::Signal));
                at + SIGNAL_RETURN.len()
            } else if let Some(plt) =
                plt.as_ref().filter(|plt| plt.start == address && plt.end > address + 16)
                && self.code[at..].starts_with(&PUSH_SLOT)
            {
                self.add_lazy_plt(plt);
                at + (plt.end - plt.start) as usize
            } else if let Some(end) = (address == entry).then(|| self.end_of_entry(at)).flatten() {
                self.add(at..end, Rule::Root);
                end
            } else if self.code.len() > LONG_GAP_BYTES && self.code[at..].starts_with(&FRAME_SETUP) {
                keeps_frame_pointer = true;
                self.add_framed_function(at)
            } else {
                // The cases of a `switch` have no prologue, so they are assumed to belong to the last
                // prologue that was seen.
                let (end, sets_frame_pointer) = self.scan_run(at, entry);
                keeps_frame_pointer = sets_frame_pointer.unwrap_or(keeps_frame_pointer);
                if self.follow(at).is_some() {
                    at + length
                } else {
                    self.add(
                        at..end,
                        if keeps_frame_pointer { Rule::GuessFramePointer } else { Rule::Unknown },
                    );
                    end
                }
            };
        }
    }

    fn add(&mut self, offsets: Range<usize>, rule: Rule) {
        self.spans.push((self.address + offsets.start as u64..self.address + offsets.end as u64, rule));
    }

    /// Adds rules for a function with a frame pointer by scanning bytes, without decoding. Returns the next
    /// offset at which a function may start.
    fn add_framed_function(&mut self, start: usize) -> usize {
        let (code, body) = (self.code, start + FRAME_SETUP.len());
        let aligned =
            ((self.address + body as u64).next_multiple_of(FUNCTION_ALIGNMENT) - self.address) as usize;
        let may_start = |&at: &usize| {
            let follows_end = matches!(code[..at], [.., BREAKPOINT | RETURN] | [.., JUMP, _, _, _, _])
                || code[..at].ends_with(&TRAP);
            follows_end || code[at..].starts_with(&FRAME_SETUP)
        };
        let end =
            (aligned..code.len()).step_by(FUNCTION_ALIGNMENT as usize).find(may_start).unwrap_or(code.len());

        self.add(start..start + 1, AT_ENTRY.rule());
        self.add(start + 1..body, Rule::sized(16, Saved::AtCfa(-16)));
        let mut from = body;
        // This finds a return or a tail call. A false match inside an instruction does no harm, since no
        // sample has that address.
        let pops = memchr::memchr_iter(POP_FRAME_POINTER, &code[body..end]).map(|at| body + at + 1);
        for exit in pops.filter(|&at| at < end && matches!(code[at], RETURN | JUMP)) {
            self.add(from..exit, Rule::GuessFramePointer);
            self.add(exit..exit + 1, AT_ENTRY.rule());
            from = exit + 1;
        }
        if from < end {
            self.add(from..end, Rule::GuessFramePointer);
        }
        end
    }

    /// lld writes no call frame information for the PLT.
    fn add_lazy_plt(&mut self, plt: &Range<u64>) {
        let entries =
            Rule::plain(Cfa::Plt { register: STACK_POINTER, offset: 8, pushed_at: 11 }, Saved::Unchanged);
        self.spans.extend([
            (plt.start..plt.start + 6, Rule::sized(16, Saved::Unchanged)),
            (plt.start + 6..plt.start + 16, Rule::sized(24, Saved::Unchanged)),
            (plt.start + 16..plt.end, entries),
        ]);
    }

    /// A real entry point makes a call, with no branch and no frame before it. The entry address of
    /// a shared library is often just its first function.
    fn end_of_entry(&self, start: usize) -> Option<usize> {
        let (mut at, mut limit) = (start, self.code.len().min(start + MAX_ENTRY_BYTES));
        let (mut has_called, mut has_aligned) = (false, false);
        while at < limit {
            let (effect, length) = self.decode(at);
            at += length;
            match effect {
                Effect::Call(distance) => {
                    has_called = true;
                    limit = distance
                        .and_then(|distance| usize::try_from(distance).ok())
                        .map_or(limit, |ahead| limit.min(at + ahead));
                }
                Effect::ClobberStackPointer => has_aligned = true,
                Effect::Grow(1..) | Effect::PushFramePointer if !has_called && !has_aligned => return None,
                Effect::Branch(_)
                | Effect::Jump(_)
                | Effect::JumpThroughSlot
                | Effect::Return
                | Effect::Stop => break,
                _ => {}
            }
        }
        has_called.then_some(at)
    }

    /// The end of the instructions that follow each other from `at`. If they build a frame, also
    /// whether they give it a frame pointer.
    fn scan_run(&self, mut at: usize, entry: u64) -> (usize, Option<bool>) {
        let mut sets_frame_pointer = None;
        loop {
            let (effect, length) = self.decode(at);
            at += length;
            sets_frame_pointer = match effect {
                Effect::SetFramePointer => Some(true),
                Effect::Grow(1..) | Effect::PushFramePointer => sets_frame_pointer.or(Some(false)),
                _ => sets_frame_pointer,
            };
            let is_last =
                matches!(effect, Effect::Jump(_) | Effect::JumpThroughSlot | Effect::Return | Effect::Stop);
            let starts_anew =
                || self.code[at..].starts_with(&FRAME_SETUP) || self.address + at as u64 == entry;
            if is_last || at >= self.code.len() || self.trusted.contains_key(&at) || starts_anew() {
                return (at, sets_frame_pointer);
            }
        }
    }

    /// Assumes that a function starts at `start`, follows every path, and adds the rules if the paths are
    /// consistent.
    fn follow(&mut self, start: usize) -> Option<()> {
        let mut seen = HashMap::new();
        let mut is_proven = false;
        let mut pending = vec![(start, AT_ENTRY)];
        while let Some((at, state)) = pending.pop() {
            if at >= self.code.len() {
                continue;
            }
            let earlier = self.trusted.get(&at).inspect(|_| is_proven = true).copied();
            if let Some(earlier) = earlier.or(seen.get(&at).map(|&(state, _, _)| state)) {
                (earlier == state).then_some(())?;
                continue;
            }
            self.steps_left = self.steps_left.checked_sub(1)?;
            let (effect, length) = self.decode(at);
            seen.insert(at, (state, effect, length));
            let (next, after) = (at + length, state.after(effect)?);
            let target =
                |distance: i64| next.checked_add_signed(distance as isize).map(|target| (target, after));
            is_proven |= after == State::Framed
                || effect == Effect::Return
                || (effect, at) == (Effect::JumpThroughSlot, start);
            match effect {
                Effect::Return | Effect::Stop | Effect::JumpThroughSlot => {}
                Effect::Jump(distance) => pending.extend(target(distance)),
                Effect::Branch(distance) => {
                    pending.extend(target(distance).into_iter().chain([(next, after)]))
                }
                // A call that never returns is followed by the next function.
                _ if after != AT_ENTRY && self.code[next..].starts_with(&FRAME_SETUP) => {}
                _ => pending.push((next, after)),
            }
        }
        is_proven.then_some(())?;

        for (at, (state, effect, length)) in seen {
            self.trusted.insert(at, state);
            self.add(at..at + length, state.rule());
            // The depth was only checked along direct branches, which is not reliable enough to unwind
            // through this function as a caller. The unwinder looks up the last byte of a call, so that byte
            // gets no rule.
            if matches!(effect, Effect::Call(_)) && state != State::Framed {
                self.add(at + length - 1..at + length, Rule::Unknown);
            }
        }
        Some(())
    }

    fn decode(&self, at: usize) -> (Effect, usize) {
        let Ok(instruction) = InstDecoder::default().decode_slice(&self.code[at..]) else {
            return (Effect::Stop, 1);
        };
        let operand = |index| {
            if index < instruction.operand_count() { instruction.operand(index) } else { Operand::Nothing }
        };
        let is = |index, register| operand(index) == Operand::Register { reg: register };
        let number = |index| match operand(index) {
            Operand::ImmediateI8 { imm } => Some(i64::from(imm)),
            Operand::ImmediateI32 { imm } => Some(imm.into()),
            Operand::ImmediateI64 { imm } => Some(imm),
            _ => None,
        };
        let grow = |sign: i64| {
            let bytes = number(1).and_then(|bytes| i32::try_from(bytes.checked_mul(sign)?).ok());
            bytes.map_or(Effect::ClobberStackPointer, Effect::Grow)
        };
        let effect = match instruction.opcode() {
            // Linkers fill the space between sections with zeros.
            _ if self.code[at..].starts_with(&[0, 0]) || self.code[at..] == [0] => {
                return (Effect::Padding, self.code[at..].iter().take_while(|&&byte| byte == 0).count());
            }
            Opcode::NOP => Effect::Padding,
            Opcode::INT if self.code[at] == BREAKPOINT => Effect::Padding,
            Opcode::PUSH if is(0, RegSpec::rbp()) => Effect::PushFramePointer,
            Opcode::POP if is(0, RegSpec::rbp()) => Effect::PopFramePointer,
            Opcode::LEAVE => Effect::PopFramePointer,
            Opcode::PUSH | Opcode::PUSHF => Effect::Grow(8),
            Opcode::POP | Opcode::POPF => Effect::Grow(-8),
            Opcode::SUB if is(0, RegSpec::rsp()) => grow(1),
            Opcode::ADD if is(0, RegSpec::rsp()) => grow(-1),
            Opcode::MOV if is(0, RegSpec::rbp()) && is(1, RegSpec::rsp()) => Effect::SetFramePointer,
            Opcode::CALL => Effect::Call(number(0)),
            Opcode::JMP if matches!(operand(0), Operand::Disp { base: RegSpec::RIP, .. }) => {
                Effect::JumpThroughSlot
            }
            Opcode::JMP => number(0).map_or(Effect::Stop, Effect::Jump),
            Opcode::RETURN => Effect::Return,
            Opcode::HLT | Opcode::UD2 => Effect::Stop,
            opcode if opcode.is_jcc() => number(0).map_or(Effect::Stop, Effect::Branch),
            Opcode::CMP | Opcode::TEST => Effect::Plain,
            _ if is(0, RegSpec::rsp()) => Effect::ClobberStackPointer,
            _ => Effect::Plain,
        };
        (effect, instruction.len().to_const() as usize)
    }
}

impl State {
    /// The state after the instruction. `None` if no valid function could execute it in this state.
    fn after(self, effect: Effect) -> Option<Self> {
        let Self::Bare { size, frame_pointer } = self else {
            return match effect {
                Effect::PopFramePointer => Some(AT_ENTRY),
                Effect::Return => None,
                _ => Some(self),
            };
        };
        let slot = |size: i32| i16::try_from(-size).ok().map(Saved::AtCfa);
        let (growth, frame_pointer) = match effect {
            Effect::Grow(bytes) => (bytes, frame_pointer),
            Effect::PushFramePointer if frame_pointer == Saved::Unchanged => (8, slot(size.checked_add(8)?)?),
            Effect::PushFramePointer => (8, frame_pointer),
            Effect::PopFramePointer if slot(size) == Some(frame_pointer) => (-8, Saved::Unchanged),
            Effect::PopFramePointer => (-8, frame_pointer),
            Effect::SetFramePointer if (size, frame_pointer) == (16, Saved::AtCfa(-16)) => {
                return Some(Self::Framed);
            }
            Effect::ClobberStackPointer => return None,
            Effect::Return if self != AT_ENTRY => return None,
            _ => (0, frame_pointer),
        };
        size.checked_add(growth).filter(|&size| size >= 8).map(|size| Self::Bare { size, frame_pointer })
    }

    fn rule(self) -> Rule {
        match self {
            Self::Bare { size, frame_pointer } => Rule::sized(size, frame_pointer),
            Self::Framed => Rule::framed(),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn infer(code: &[u8], entry: u64) -> Spans {
        let mut spans = Spans::new();
        Gap { code, address: 0x1000, trusted: HashMap::new(), steps_left: 8 * code.len(), spans: &mut spans }
            .describe(entry, None);
        spans.sort_by_key(|(span, _)| span.start);
        spans
    }

    fn rule_at(code: &[u8], offset: u64) -> Rule {
        infer(code, 0).iter().rfind(|(span, _)| span.start <= 0x1000 + offset).unwrap().1
    }

    #[test]
    fn a_framed_function_is_exact_in_its_prologue_and_epilogue() {
        // push %rbp; mov %rsp,%rbp; call .; pop %rbp; ret
        let code = [0x55, 0x48, 0x89, 0xe5, 0xe8, 0, 0, 0, 0, 0x5d, 0xc3];
        assert_eq!(rule_at(&code, 0), Rule::sized(8, Saved::Unchanged));
        assert_eq!(rule_at(&code, 1), Rule::sized(16, Saved::AtCfa(-16)));
        assert_eq!(rule_at(&code, 8), Rule::framed());
        assert_eq!(rule_at(&code, 10), Rule::sized(8, Saved::Unchanged));
    }

    #[test]
    fn a_long_gap_is_as_exact_without_decoding() {
        // The same function, and then a leaf without a frame: xor %eax,%eax; ret
        let mut code = vec![0x55, 0x48, 0x89, 0xe5, 0xe8, 0, 0, 0, 0, 0x5d, 0xc3];
        code.resize(16, 0xcc);
        code.extend([0x31, 0xc0, 0xc3]);
        code.resize(2 * LONG_GAP_BYTES, 0xcc);
        let (bare, pushed) = (AT_ENTRY.rule(), Rule::sized(16, Saved::AtCfa(-16)));
        assert_eq!(
            [0, 1, 8, 10, 16].map(|at| rule_at(&code, at)),
            [bare, pushed, Rule::GuessFramePointer, bare, bare]
        );
    }

    #[test]
    fn a_function_may_follow_the_zeros_between_sections() {
        assert_eq!(
            rule_at(&[0, 0, 0, 0, 0x55, 0x48, 0x89, 0xe5, 0xe8, 0, 0, 0, 0, 0x5d, 0xc3], 12),
            Rule::framed()
        );
    }

    #[test]
    fn no_walk_passes_through_a_call_without_a_frame_pointer() {
        // sub $8,%rsp; call .; add $8,%rsp; ret
        let code = [0x48, 0x83, 0xec, 8, 0xe8, 0, 0, 0, 0, 0x48, 0x83, 0xc4, 8, 0xc3];
        assert_eq!(rule_at(&code, 4), Rule::sized(16, Saved::Unchanged));
        assert_eq!(rule_at(&code, 8), Rule::Unknown);
    }

    #[test]
    fn the_middle_of_a_function_is_not_taken_for_its_start() {
        // xor %eax,%eax; pop %rbx; ret
        assert_eq!(rule_at(&[0x31, 0xc0, 0x5b, 0xc3], 0), Rule::GuessFramePointer);
    }

    #[test]
    fn a_switch_case_guesses_only_if_its_function_has_a_frame_pointer() {
        // push %rbx; jmp *%rax; then a case: pop %rbx; ret
        assert_eq!(rule_at(&[0x53, 0xff, 0xe0, 0x5b, 0xc3], 3), Rule::Unknown);
        // push %rbp; mov %rsp,%rbp; jmp *%rax; then a case: pop %rbp; ret
        assert_eq!(rule_at(&[0x55, 0x48, 0x89, 0xe5, 0xff, 0xe0, 0x5d, 0xc3], 6), Rule::GuessFramePointer);
    }

    #[test]
    fn only_a_real_entry_point_is_a_root() {
        // mov %rsp,%rdi; call .-0x100; jmp *%r12
        assert_eq!(
            infer(&[0x48, 0x89, 0xe7, 0xe8, 0, 0xff, 0xff, 0xff, 0x41, 0xff, 0xe4], 0x1000)[0].1,
            Rule::Root
        );
        // push %rax; call .-0x100; pop %rax; ret
        assert_ne!(infer(&[0x50, 0xe8, 0, 0xff, 0xff, 0xff, 0x58, 0xc3], 0x1000)[0].1, Rule::Root);
    }

    proptest! {
        #![proptest_config(crate::testing::seeded(256))]

        #[test]
        fn any_bytes_give_rules_inside_the_gap(code in prop::collection::vec(any::<u8>(), 0..400)) {
            for (span, _) in infer(&code, 0x1000) {
                prop_assert!(span.start >= 0xfff && span.end <= 0x1000 + code.len() as u64);
            }
        }
    }
}
