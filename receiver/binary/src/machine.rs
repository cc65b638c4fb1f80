//! What differs between x86-64 and arm64. An agent reads only files for its own machine.
//!
//! Code for both is compiled and tested on either; the optimiser drops the other's.

use object::elf;

pub const IS_ARM64: bool = cfg!(target_arch = "aarch64");

pub(crate) const ELF_MACHINE: u16 = if IS_ARM64 { elf::EM_AARCH64 } else { elf::EM_X86_64 };
pub(crate) const RELATIVE: u32 = if IS_ARM64 { elf::R_AARCH64_RELATIVE } else { elf::R_X86_64_RELATIVE };
pub(crate) const INDIRECT: u32 = if IS_ARM64 { elf::R_AARCH64_IRELATIVE } else { elf::R_X86_64_IRELATIVE };
/// The size of every instruction is a multiple of this.
pub(crate) const INSTRUCTION_UNIT: u64 = if IS_ARM64 { 4 } else { 1 };
