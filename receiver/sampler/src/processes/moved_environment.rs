//! Finds the environment of a process that has written a title over it.
//!
//! Servers such as nginx and PostgreSQL first move it to the heap. Some put the new addresses in the
//! kernel's list on the stack, and others in a list of their own, to which `environ` points.

use std::ffi::CStr;
use std::ops::Range;

use stacktap_binary::{Executable, Faults};
use stacktap_ebpf::Mmap;
use stacktap_host::{Host, ProcessMemory, Root};
use zerocopy::IntoBytes;

use crate::common::procfs::{self, Stat};
use crate::files::{MappedFile, open_mapped};

const MAX_VARIABLES: usize = 4096;
pub const MAX_VARIABLE_BYTES: usize = 16 << 10;
const MAX_ENVIRONMENT_BYTES: usize = 1 << 20;
const C_LIBRARIES: [&[u8]; 3] = [b"libc.so", b"libc-", b"ld-musl"];

/// A title is padded with NULs or spaces.
pub fn is_intact(block: &[u8]) -> bool {
    let mut rest = block;
    while let Ok(entry) = CStr::from_bytes_until_nul(rest)
        && entry.to_bytes().contains(&b'=')
    {
        rest = &rest[entry.count_bytes() + 1..];
    }
    rest.is_empty()
}

/// Gives `NAME=value` entries that each end in NUL. `None` if the process has ended, or if it never had its
/// environment at `first_address` and so runs another program.
pub fn read(host: Host, pid: u32, first_address: Option<u64>) -> Option<Vec<u8>> {
    let stat = host.within_deadline(pid, move || Stat::of(host, pid, pid)).ok()??;
    let (stack, overwritten) = (stat.stack_start, stat.start_up_text);
    if stack == 0 || first_address.is_some_and(|address| !overwritten.contains(&address)) {
        return None;
    }
    let variable = environ_variable(host, pid);
    ProcessMemory::of(host, pid)
        .within_deadline(move |memory| read_lists(memory, stack, variable, &overwritten))
        .ok()
}

/// The address of the C library's `environ`, of which a program may have its own copy.
fn environ_variable(host: Host, pid: u32) -> Option<u64> {
    let (snapshot, root) = (procfs::snapshot(host, pid, pid, 0)?, Root::of_task(host, pid, None)?);
    let is_program = |mmap: &&Mmap| snapshot.is_program(mmap);
    let is_library = |mmap: &&Mmap| {
        let name = mmap.path.rsplit(|&byte| byte == b'/').next().unwrap_or_default();
        C_LIBRARIES.iter().any(|start| name.starts_with(start))
    };
    let files = [snapshot.mappings.iter().find(is_program), snapshot.mappings.iter().find(is_library)];
    files.into_iter().flatten().find_map(|mmap| {
        let mapped = MappedFile::unopened(mmap.clone());
        let file = open_mapped(&mapped, pid, &[&root], host.now(), host)?;
        let executable = Executable::open(file, mapped.path(), &[], &Faults::default()).ok()?;
        let symbol = executable.symbols(["__environ", "environ"]).into_iter().flatten().next()?;
        Some(symbol.address.wrapping_sub(executable.bias(mmap.start..mmap.end, mmap.file_offset)?))
    })
}

fn read_lists(memory: ProcessMemory, stack: u64, variable: Option<u64>, overwritten: &Range<u64>) -> Vec<u8> {
    let word = |address: u64| {
        let mut word = 0u64;
        (memory.copy(address, word.as_mut_bytes()) == 8).then_some(word)
    };
    // The count of arguments comes first, then their addresses and a null.
    let on_stack = word(stack).and_then(|count| stack.checked_add(count.checked_add(2)?.checked_mul(8)?));
    let (mut block, mut text) = (Vec::new(), vec![0; MAX_VARIABLE_BYTES]);
    for list in on_stack.into_iter().chain(variable.and_then(word)) {
        let mut addresses = vec![0u64; MAX_VARIABLES];
        memory.copy(list, addresses.as_mut_bytes());
        let addresses = addresses.into_iter().take_while(|&address| address != 0);
        for address in addresses.filter(|address| !overwritten.contains(address)) {
            let length = memory.copy(address, &mut text);
            let end = text[..length].iter().position(|&byte| byte == 0);
            if let Some(end) = end.filter(|end| block.len() + end < MAX_ENVIRONMENT_BYTES) {
                block.extend(&text[..=end]);
            }
        }
    }
    block
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_title_is_told_from_an_environment() {
        assert!([&b""[..], b"A=1\0", b"A=\0B=2\0"].into_iter().all(is_intact));
        assert!(![&b"\0\0\0"[..], b"ess\0E=shop\0", b"A=1\0      ", b"x=1     "].into_iter().any(is_intact));
    }
}
