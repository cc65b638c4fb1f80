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
    if !IS_X86_64 {
        return Some(GoroutinePlace::Register);
    }
    let code = executable.go_code()?;
    code.step_by(BLOCK_BYTES).take(MAX_BLOCKS).find_map(|start| {
        let block = executable.bytes_at(start, BLOCK_BYTES + 16)?;
        block.windows(15).zip(start..).find_map(|(bytes, address)| {
            // xorps xmm15, xmm15
            let load = bytes.strip_prefix(b"\x45\x0f\x57\xff")?;
            match *load {
                // mov r14, fs:[offset]; or mov r14, offset and then mov r14, fs:[r14]
                [0x64, 0x4c, 0x8b, 0x34, 0x25, a, b, c, d, ..]
                | [0x49, 0xc7, 0xc6, a, b, c, d, 0x64, 0x4d, 0x8b, 0x36] => {
                    Some(GoroutinePlace::ThreadOffset(i32::from_le_bytes([a, b, c, d]).into()))
                }
                // mov r14, [rip + distance] and then mov r14, fs:[r14]
                [0x4c, 0x8b, 0x35, a, b, c, d, 0x64, 0x4d, 0x8b, 0x36] => Some(GoroutinePlace::OffsetAt(
                    (address + 11).wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()),
                )),
                _ => None,
            }
        })
    })
}
