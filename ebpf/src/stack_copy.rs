//! Runs the kernel's step function in user space, on a copy of the stack.

use std::ffi::{c_int, c_void};

use crate::abi::{Outcome, PIECE_BYTES, Registers, Rule};

const PIECE: usize = PIECE_BYTES as usize;

/// The resident parts of a stack at the moment of a sample. They may hold secrets, so this type
/// has no way to print or export them.
#[derive(Clone, Default)]
pub struct StackCopy {
    addresses: Vec<u64>,
    pieces: Vec<[u8; PIECE]>,
}

unsafe extern "C" {
    fn stacktap_step(memory: *const c_void, regs: &mut Registers, rule: &Rule) -> c_int;
    safe fn stacktap_frame_address(regs: &Registers, rule: &Rule) -> u64;
    /// The bits of a return address that pointer authentication leaves alone.
    pub(crate) safe fn stacktap_code_address_mask() -> u64;
}

/// The address to report for the frame that `registers` describe.
pub fn frame_address(registers: &Registers, rule: &Rule) -> u64 {
    stacktap_frame_address(registers, rule)
}

impl StackCopy {
    /// `address` must be a multiple of the piece size.
    pub fn add(&mut self, address: u64, bytes: &[u8; PIECE]) {
        self.addresses.push(address);
        self.pieces.extend_from_slice(std::slice::from_ref(bytes));
    }

    pub(crate) fn clear(&mut self) {
        self.addresses.clear();
        self.pieces.clear();
    }

    /// Replaces `registers` with those of the caller.
    pub fn step(&self, registers: &mut Registers, rule: &Rule) -> Outcome {
        // SAFETY: the C code only hands the pointer back to `stacktap_read_copy`, during this call.
        unsafe { stacktap_step(std::ptr::from_ref(self).cast(), registers, rule) as Outcome }
    }

    pub(crate) fn read(&self, mut address: u64, mut out: &mut [u8]) -> Option<()> {
        while !out.is_empty() {
            let within = address as usize % PIECE;
            let index = self.addresses.iter().position(|&start| start == address - within as u64)?;
            let (now, later) = out.split_at_mut(out.len().min(PIECE - within));
            now.copy_from_slice(&self.pieces[index][within..within + now.len()]);
            address = address.checked_add(now.len() as u64)?;
            out = later;
        }
        Some(())
    }
}

/// # Safety
/// `to` must be writable for `bytes` bytes.
#[unsafe(no_mangle)]
unsafe extern "C" fn stacktap_read_copy(copy: &StackCopy, to: *mut u8, bytes: u64, address: u64) -> c_int {
    // SAFETY: the step function passes a local and its size. Zeroing makes the bytes initialised.
    let out = unsafe {
        to.write_bytes(0, bytes as usize);
        std::slice::from_raw_parts_mut(to, bytes as usize)
    };
    c_int::from(copy.read(address, out).is_none())
}

// The steps of arm64 are tested in guests.
#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;
    use crate::abi::*;

    const STACK: u64 = 0x7000_0000;
    const RBP: usize = 6;
    const RSP: usize = 7;

    /// Two pieces, with `words` starting `at` bytes into them.
    fn stack(at: usize, words: &[u64]) -> StackCopy {
        let mut bytes = [[0; PIECE]; 2];
        bytes.as_flattened_mut()[at..at + words.len() * 8].copy_from_slice(words.as_bytes());
        let mut copy = StackCopy::default();
        copy.add(STACK, &bytes[0]);
        copy.add(STACK + PIECE as u64, &bytes[1]);
        copy
    }

    fn registers(stack_pointer: u64, pc: u64) -> Registers {
        let mut registers = Registers { pc, known: 0xffff, ..Registers::default() };
        registers.value[RSP] = stack_pointer;
        registers
    }

    fn rule(kind: RuleKind, cfa_offset: i32, operand: i8) -> Rule {
        let place = [PLACE_CFA as u8, PLACE_UNCHANGED as u8, PLACE_LOST as u8];
        Rule { kind: kind as u8, base: RSP as u8, cfa_offset, operand, at: [-8, 0, 0], place }
    }

    #[test]
    fn a_step_restores_saved_registers() {
        let mut saves_rbp = rule(RULE_OFFSET, 24, 0);
        (saves_rbp.place[1], saves_rbp.at[1]) = (PLACE_CFA as u8, -16);
        let mut regs = registers(STACK, 0x5000);
        assert_eq!(stack(0, &[0, 0xbb, 0x6001]).step(&mut regs, &saves_rbp), OUTCOME_CONTINUE);
        assert_eq!((regs.pc, regs.value[RSP], regs.value[RBP]), (0x6000, STACK + 24, 0xbb));
        assert_eq!(regs.known, 1 << RSP | 1 << RBP);
    }

    #[test]
    fn a_plt_entry_pushes_a_word_midway() {
        for (pc, caller) in [(0x501a, 0x6000), (0x501b, 0x7000)] {
            let mut regs = registers(STACK, pc);
            stack(0, &[0x6001, 0x7001]).step(&mut regs, &rule(RULE_PLT, 8, 11));
            assert_eq!(regs.pc, caller);
        }
    }

    #[test]
    fn a_cfa_may_be_loaded_twice_or_by_an_index() {
        let copy = stack(0, &[STACK + 8, STACK + 24, STACK + 32, 0x6001, 0x7001]);
        let mut regs = registers(STACK, 0x5000);
        regs.value[9] = 1;
        for (rule, caller) in [
            (rule(RULE_DEREF_TWICE, 0, 8), 0x6000),
            (Rule { base: 9, ..rule(RULE_DEREF_INDEXED, 8, 8) }, 0x7000),
        ] {
            let mut regs = regs;
            assert_eq!((copy.step(&mut regs, &rule), regs.pc), (OUTCOME_CONTINUE, caller));
        }
    }

    #[test]
    fn a_caller_may_rely_only_on_a_register_that_no_callee_would_have_saved() {
        let (rax, r12) = (0, 12);
        for (base, outcome) in [(rax, OUTCOME_CONTINUE), (r12, OUTCOME_UNSUPPORTED_RULE)] {
            let mut regs = Registers { known: 1 << RSP, ..registers(STACK, 0x5000) };
            regs.value[usize::from(base)] = STACK + 8;
            assert_eq!(
                stack(0, &[0, 0x6001]).step(&mut regs, &Rule { base, ..rule(RULE_OFFSET, 8, 0) }),
                outcome
            );
        }
    }

    #[test]
    fn a_signal_frame_may_straddle_pieces() {
        let mut saved = [0; 22];
        (saved[20], saved[21]) = (0x9000, 0x4444);
        let mut regs = registers(STACK + 2000, 0x5000);
        assert_eq!(stack(2000, &saved).step(&mut regs, &rule(RULE_SIGNAL, 0, 0)), OUTCOME_CONTINUE);
        assert_eq!((regs.pc, regs.value[RSP], regs.known), (0x4444, 0x9000, 0xffff));
    }

    #[test]
    fn a_walk_stops_where_it_cannot_know() {
        let copy = stack(0, &[0x6001]);
        let step = |mut regs, rule| copy.step(&mut regs, &rule);
        assert_eq!(step(registers(STACK, 0x5000), rule(RULE_OFFSET, 1 << 20, 0)), OUTCOME_UNREADABLE_STACK);
        assert_eq!(step(registers(STACK, 0x5000), rule(RULE_FRAME_POINTER, 0, 0)), OUTCOME_NO_UNWIND_INFO);
        let outer = Registers { known: 1 << RSP, ..registers(STACK, 0x5000) };
        assert_eq!(step(outer, Rule { base: 10, ..rule(RULE_OFFSET, 8, 0) }), OUTCOME_UNSUPPORTED_RULE);
    }
}
