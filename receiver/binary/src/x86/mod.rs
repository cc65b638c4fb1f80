//! x86-64 instructions. Those here are searched for by their bytes, where the decoder would be too slow or
//! the start of an instruction is not known.

pub mod decode;

/// Registers go by their DWARF numbers.
pub const RBX: u8 = 3;
pub const RBP: u8 = 6;
pub const RSP: u8 = 7;

pub const RETURN: u8 = 0xc3;
/// `int3`, with which linkers fill the space between functions.
pub const BREAKPOINT: u8 = 0xcc;
/// `jmp`, before a distance of 4 bytes.
pub const JUMP: u8 = 0xe9;
/// `ud2`
pub const TRAP: [u8; 2] = [0x0f, 0x0b];
/// `pop %rbp`
pub const POP_FRAME_POINTER: u8 = 0x5d;
pub const LEAVE: u8 = 0xc9;
/// `push %rbp; mov %rsp, %rbp`
pub const FRAME_SETUP: [u8; 4] = [0x55, 0x48, 0x89, 0xe5];
/// `mov $15, %rax; syscall`, that is `rt_sigreturn`.
pub const SIGNAL_RETURN: [u8; 9] = [0x48, 0xc7, 0xc0, 0x0f, 0, 0, 0, 0x0f, 0x05];
/// `endbr64`
pub const END_BRANCH: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];
/// `bnd`
pub const BOUND_PREFIX: u8 = 0xf2;
/// `jmp *distance(%rip)`, before its distance of 4 bytes.
pub const JUMP_THROUGH_SLOT: [u8; 2] = [0xff, 0x25];
/// `push distance(%rip)`, before its distance of 4 bytes.
pub const PUSH_SLOT: [u8; 2] = [0xff, 0x35];
