//! Decodes arm64 instructions, as far as they touch the stack, pointers or the flow of control.

mod encodings;

use encodings::*;

pub const FRAME_POINTER: u8 = 29;
pub const LINK: u8 = 30;
pub const STACK_POINTER: u8 = 31;

/// Distances are in bytes from the instruction itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instruction {
    /// `nop`, or the zeros between sections.
    Padding,
    /// `bti c`, or an instruction that signs the return address. Either marks the start of a function.
    Landing,
    /// `to = from + amount`, in 64 bits.
    Add {
        to: u8,
        from: u8,
        amount: i32,
    },
    /// `adrp`: the distance is between pages of 4 KiB.
    Page {
        to: u8,
        distance: i64,
    },
    /// `ubfx` of one bit.
    ExtractBit {
        to: u8,
        bit: u32,
    },
    Transfer(Transfer),
    /// Any other way to write this register.
    Write(u8),
    /// `None` for a call through a register.
    Call(Option<i64>),
    Branch(i64),
    Jump(i64),
    JumpThrough(u8),
    Return,
    Trap,
    Other,
}

/// A load or a store at a fixed offset from a register.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transfer {
    pub is_load: bool,
    /// The general registers that it moves. A second one lies `bytes` after the first.
    pub registers: [Option<u8>; 2],
    pub bytes: i32,
    pub base: u8,
    pub offset: i32,
    /// What it adds to `base`.
    pub advance: i32,
}

/// The whole instructions in `code`, as words.
pub fn words(code: &[u8]) -> impl Iterator<Item = u32> {
    code.as_chunks().0.iter().map(|&bytes| u32::from_le_bytes(bytes))
}

#[derive(Clone, Copy)]
struct Word(u32);

impl Word {
    fn is(self, pattern: Pattern) -> bool {
        self.0 & pattern.mask == pattern.bits
    }

    fn field(self, lowest: u32, width: u32) -> u32 {
        self.0 >> lowest & ((1 << width) - 1)
    }

    fn signed(self, lowest: u32, width: u32) -> i32 {
        (self.0 << (32 - lowest - width)) as i32 >> (32 - width)
    }

    fn register(self, lowest: u32) -> u8 {
        self.field(lowest, 5) as u8
    }

    fn distance(self, lowest: u32, width: u32) -> i64 {
        i64::from(self.signed(lowest, width)) * 4
    }
}

impl Instruction {
    pub fn decode(word: u32) -> Self {
        let word = Word(word);
        match word.field(25, 4) {
            _ if word.0 == 0 => Self::Padding,
            bits if bits == group::RESERVED || group::UNALLOCATED.contains(&bits) => Self::Trap,
            group::SCALABLE_VECTOR if word.is(ADD_VECTOR_LENGTH) => Self::Write(word.register(0)),
            bits if group::CONTROL.contains(&bits) => Self::control(word),
            bits if group::ARITHMETIC.contains(&bits) => Self::arithmetic(word),
            bits if group::MEMORY.contains(&bits) => Self::memory(word),
            _ => Self::Other,
        }
    }

    fn control(word: Word) -> Self {
        match word.0 {
            NOP => Self::Padding,
            BTI_C | PACIASP | PACIBSP => Self::Landing,
            RET | RETAA | RETAB => Self::Return,
            _ if word.is(JUMP) => Self::Jump(word.distance(0, 26)),
            _ if word.is(CALL) => Self::Call(Some(word.distance(0, 26))),
            _ if word.is(BRANCH_ON_CONDITION) || word.is(BRANCH_ON_ZERO) => {
                Self::Branch(word.distance(5, 19))
            }
            _ if word.is(BRANCH_ON_BIT) => Self::Branch(word.distance(5, 14)),
            _ if word.is(CALL_THROUGH_REGISTER) => Self::Call(None),
            _ if word.is(BRANCH_THROUGH_REGISTER) => Self::JumpThrough(word.register(5)),
            _ if word.is(BREAKPOINT) => Self::Trap,
            _ => Self::Other,
        }
    }

    fn arithmetic(word: Word) -> Self {
        let to = word.register(0);
        // In every other instruction, register 31 is the zero register and not the stack pointer.
        let may_write_stack_pointer = word.is(ADD_IMMEDIATE)
            || word.is(ADD_EXTENDED_REGISTER)
            || (word.is(LOGIC_IMMEDIATE) && word.field(29, 2) != 3);
        let is_conditional_compare = word.is(CONDITIONAL_COMPARE);
        if word.is(ADD_IMMEDIATE_64) {
            let amount = (word.field(10, 12) << (12 * word.field(22, 1))) as i32;
            Self::Add {
                to,
                from: word.register(5),
                amount: if word.field(30, 1) == 1 { -amount } else { amount },
            }
        } else if (to == STACK_POINTER && !may_write_stack_pointer) || is_conditional_compare {
            Self::Other
        } else if word.is(PAGE_ADDRESS) {
            Self::Page { to, distance: (word.distance(5, 19) + i64::from(word.field(29, 2))) << 12 }
        } else if word.is(UNSIGNED_BITFIELD_MOVE) && word.field(16, 6) == word.field(10, 6) {
            Self::ExtractBit { to, bit: word.field(16, 6) }
        } else {
            Self::Write(to)
        }
    }

    fn memory(word: Word) -> Self {
        let is_vector = word.field(26, 1) == 1;
        let general = |lowest| Some(word.register(lowest)).filter(|&number| !is_vector && number != 31);
        let transfer = |is_load, second, bytes, offset, mode| {
            // Mode 1 moves the base after the access, and mode 3 before it.
            let (offset, advance) =
                (if mode == 1 { 0 } else { offset }, if mode & 1 == 1 { offset } else { 0 });
            let (registers, base) = ([general(0), second], word.register(5));
            Self::Transfer(Transfer { is_load, registers, bytes, base, offset, advance })
        };
        let (size, operation) = (word.field(30, 2), word.field(22, 2));
        let bytes = if is_vector && operation >= 2 { 16 } else { 1 << size };
        let is_load = if is_vector { operation & 1 == 1 } else { operation != 0 };
        if word.is(TRANSFER_PAIR) {
            let bytes = 4 << if is_vector { size } else { size / 2 };
            transfer(operation & 1 == 1, general(10), bytes, word.signed(15, 7) * bytes, word.field(23, 2))
        } else if word.is(TRANSFER_SCALED) {
            transfer(is_load, None, bytes, word.field(10, 12) as i32 * bytes, 0)
        } else if word.is(TRANSFER_UNSCALED) {
            transfer(is_load, None, bytes, word.signed(12, 9), word.field(10, 2))
        } else {
            let is_literal = word.is(LOAD_LITERAL);
            general(0).filter(|_| is_load || is_literal).map_or(Self::Other, Self::Write)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Instruction::*;
    use super::*;

    #[test]
    fn what_the_assembler_wrote_comes_back() {
        let pair = |is_load, offset, advance| {
            let registers = [Some(FRAME_POINTER), Some(LINK)];
            Transfer(super::Transfer { is_load, registers, bytes: 8, base: STACK_POINTER, offset, advance })
        };
        let load = super::Transfer {
            is_load: true,
            registers: [Some(17), None],
            bytes: 8,
            base: 16,
            offset: 776,
            advance: 0,
        };
        let cases = [
            ("stp x29, x30, [sp, #-176]!", 0xa9b5_7bfd, pair(false, -176, -176)),
            ("ldp x29, x30, [sp], #16", 0xa8c1_7bfd, pair(true, 0, 16)),
            ("ldr x17, [x16, #776]", 0xf941_8611, Transfer(load)),
            ("mov x29, sp", 0x9100_03fd, Add { to: 29, from: 31, amount: 0 }),
            ("sub sp, sp, #0x10000", 0xd140_43ff, Add { to: 31, from: 31, amount: -0x10000 }),
            ("sub sp, sp, x12", 0xcb2c_63ff, Write(STACK_POINTER)),
            ("cmn w0, #1", 0x3100_041f, Other),
            ("mov x30, #0", 0xd280_001e, Write(LINK)),
            ("adrp x16, . + 0x34a000", 0xd000_1a50, Page { to: 16, distance: 0x34_a000 }),
            ("ubfx w0, w0, #5, #1", 0x5305_1400, ExtractBit { to: 0, bit: 5 }),
            ("bl . - 0x4600", 0x97ff_ee80, Call(Some(-0x4600))),
            ("blr x1", 0xd63f_0020, Call(None)),
            ("b.eq . + 16", 0x5400_0080, Branch(16)),
            ("br x17", 0xd61f_0220, JumpThrough(17)),
            ("svc #0", 0xd400_0001, Other),
        ];
        for (text, word, expected) in cases {
            assert_eq!(Instruction::decode(word), expected, "{text}");
        }
    }
}
