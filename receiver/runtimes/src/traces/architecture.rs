//! All that trace links need to know of the processor and its layout of thread-local variables.
//! The kernel side has only `GOROUTINE_REGISTER`.

use stacktap_binary::{Executable, ThreadBlock};

use super::CLibrary;

const IS_X86_64: bool = cfg!(target_arch = "x86_64");

/// The kinds of relocation: initial-exec, TLSDESC and general-dynamic.
pub const THREAD_OFFSET: u32 = if IS_X86_64 { 18 } else { 1030 };
pub const DESCRIPTOR: u32 = if IS_X86_64 { 36 } else { 1031 };
pub const MODULE_NUMBER: u32 = if IS_X86_64 { 16 } else { 1028 };

/// From the thread pointer to the program's own block, which is below it on x86-64. On arm64 it is
/// above, after two words.
pub fn program_block_offset(ThreadBlock { address, size, align }: ThreadBlock) -> i64 {
    if IS_X86_64 {
        -((size + (address.wrapping_add(size).wrapping_neg() & (align - 1))) as i64)
    } else {
        (16 + (address.wrapping_sub(16) & (align - 1))) as i64
    }
}

/// Tells an offset from the thread pointer from an address, and from a word that is not filled in yet.
pub fn is_thread_offset(word: u64) -> bool {
    if IS_X86_64 { (-1 << 32..0).contains(&(word as i64)) } else { (16..4 << 20).contains(&word) }
}

/// From the thread pointer to the address of the thread's table of blocks.
pub fn module_table_offset(library: CLibrary) -> i32 {
    match library {
        _ if IS_X86_64 => 8,
        CLibrary::Glibc => 0,
        CLibrary::Musl => -8,
    }
}

/// Where a thread has its running goroutine.
pub enum GoroutinePlace {
    Register,
    ThreadOffset(i64),
    /// In a library: the word at this address has the offset.
    OffsetAt(u64),
}

/// On x86-64 the linker decides the place, so it is read from the code that restores `r14` after a
/// call of assembly.
pub fn goroutine_place(executable: &Executable) -> Option<GoroutinePlace> {
    const BLOCK_BYTES: usize = 32 << 10;
    const MAX_BLOCKS: usize = 64;
    /// The instructions up to their operands: `xorps xmm15, xmm15`, and the ways to load `r14`.
    const CLEAR_XMM15: &[u8] = b"\x45\x0f\x57\xff";
    const LOAD_FROM_FS: &[u8] = b"\x64\x4c\x8b\x34\x25";
    const LOAD_CONSTANT: &[u8] = b"\x49\xc7\xc6";
    const LOAD_FROM_RIP: &[u8] = b"\x4c\x8b\x35";
    const LOAD_FROM_FS_AT_R14: &[u8] = b"\x64\x4d\x8b\x36";
    if !IS_X86_64 {
        return Some(GoroutinePlace::Register);
    }
    let code = executable.go_code()?;
    code.step_by(BLOCK_BYTES).take(MAX_BLOCKS).find_map(|start| {
        let block = executable.bytes_at(start, BLOCK_BYTES + 16)?;
        block.windows(15).zip(start..).find_map(|(bytes, address)| {
            let load = bytes.strip_prefix(CLEAR_XMM15)?;
            let operand = |first: &[u8], second: &[u8]| {
                let (operand, rest) = load.strip_prefix(first)?.split_first_chunk()?;
                rest.starts_with(second).then(|| i64::from(i32::from_le_bytes(*operand)))
            };
            let offset = operand(LOAD_FROM_FS, &[]).or(operand(LOAD_CONSTANT, LOAD_FROM_FS_AT_R14));
            let next = address + (CLEAR_XMM15.len() + LOAD_FROM_RIP.len() + size_of::<i32>()) as u64;
            let place = operand(LOAD_FROM_RIP, LOAD_FROM_FS_AT_R14)
                .map(|distance| next.wrapping_add_signed(distance));
            offset.map(GoroutinePlace::ThreadOffset).or(place.map(GoroutinePlace::OffsetAt))
        })
    })
}
