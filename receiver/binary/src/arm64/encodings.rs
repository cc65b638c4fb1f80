//! The bit patterns of the arm64 instructions that the decoder tells apart.

/// A set of instructions: those whose bits under `mask` equal `bits`.
#[derive(Clone, Copy)]
pub struct Pattern {
    pub mask: u32,
    pub bits: u32,
}

/// The top-level groups of instructions, by bits 25 to 28.
pub mod group {
    pub const RESERVED: u32 = 0b0000;
    pub const UNALLOCATED: [u32; 2] = [0b0001, 0b0011];
    pub const SCALABLE_VECTOR: u32 = 0b0010;
    pub const CONTROL: [u32; 2] = [0b1010, 0b1011];
    pub const ARITHMETIC: [u32; 4] = [0b1000, 0b1001, 0b0101, 0b1101];
    pub const MEMORY: [u32; 4] = [0b0100, 0b0110, 0b1100, 0b1110];
}

// Instructions without operands, by their names in assembly.
pub const NOP: u32 = 0xd503_201f;
pub const BTI_C: u32 = 0xd503_245f;
pub const PACIASP: u32 = 0xd503_233f;
pub const PACIBSP: u32 = 0xd503_237f;
pub const RET: u32 = 0xd65f_03c0;
pub const RETAA: u32 = 0xd65f_0bff;
pub const RETAB: u32 = 0xd65f_0fff;

/// `b`
pub const JUMP: Pattern = Pattern { mask: 0xfc00_0000, bits: 0x1400_0000 };
/// `bl`
pub const CALL: Pattern = Pattern { mask: 0xfc00_0000, bits: 0x9400_0000 };
/// `b.eq` and the other conditions.
pub const BRANCH_ON_CONDITION: Pattern = Pattern { mask: 0xff00_0000, bits: 0x5400_0000 };
/// `cbz`, `cbnz`
pub const BRANCH_ON_ZERO: Pattern = Pattern { mask: 0x7e00_0000, bits: 0x3400_0000 };
/// `tbz`, `tbnz`
pub const BRANCH_ON_BIT: Pattern = Pattern { mask: 0x7e00_0000, bits: 0x3600_0000 };
/// `blr`, with or without pointer authentication.
pub const CALL_THROUGH_REGISTER: Pattern = Pattern { mask: 0xfeff_0000, bits: 0xd63f_0000 };
/// `br`, and every other branch to an address in a register.
pub const BRANCH_THROUGH_REGISTER: Pattern = Pattern { mask: 0xfe00_0000, bits: 0xd600_0000 };
/// `brk`
pub const BREAKPOINT: Pattern = Pattern { mask: 0xffe0_001f, bits: 0xd420_0000 };

/// `add` or `sub` of a constant, in either width, without setting the flags.
pub const ADD_IMMEDIATE: Pattern = Pattern { mask: 0x3f00_0000, bits: 0x1100_0000 };
/// The same, in 64 bits only.
pub const ADD_IMMEDIATE_64: Pattern = Pattern { mask: 0xbf80_0000, bits: 0x9100_0000 };
/// `add` or `sub` of an extended register, without setting the flags.
pub const ADD_EXTENDED_REGISTER: Pattern = Pattern { mask: 0x3fe0_0000, bits: 0x0b20_0000 };
/// `and`, `orr`, `eor` or `ands` with a constant.
pub const LOGIC_IMMEDIATE: Pattern = Pattern { mask: 0x1f80_0000, bits: 0x1200_0000 };
/// `ccmp`, `ccmn`
pub const CONDITIONAL_COMPARE: Pattern = Pattern { mask: 0x1fe0_0000, bits: 0x1a40_0000 };
/// `adrp`
pub const PAGE_ADDRESS: Pattern = Pattern { mask: 0x9f00_0000, bits: 0x9000_0000 };
/// `ubfm`, of which `ubfx` is an alias.
pub const UNSIGNED_BITFIELD_MOVE: Pattern = Pattern { mask: 0x7f80_0000, bits: 0x5300_0000 };
/// `addvl`, `addpl`
pub const ADD_VECTOR_LENGTH: Pattern = Pattern { mask: 0xffa0_f800, bits: 0x0420_5000 };

/// `ldp`, `stp`
pub const TRANSFER_PAIR: Pattern = Pattern { mask: 0x3a00_0000, bits: 0x2800_0000 };
/// `ldr` or `str` with an unsigned offset, counted in units of the register's size.
pub const TRANSFER_SCALED: Pattern = Pattern { mask: 0x3b00_0000, bits: 0x3900_0000 };
/// `ldur`, `stur`, and the forms of `ldr` and `str` that move their base.
pub const TRANSFER_UNSCALED: Pattern = Pattern { mask: 0x3b20_0000, bits: 0x3800_0000 };
/// `ldr` from an address relative to the instruction.
pub const LOAD_LITERAL: Pattern = Pattern { mask: 0x3b00_0000, bits: 0x1800_0000 };
