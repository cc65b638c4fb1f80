//! Finds what a program was started with, also after it has written a title over that.
//!
//! Servers such as nginx and PostgreSQL move their environment to the heap to make room for the title.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use stacktap_binary::within_deadline;
use stacktap_discovery::Discovery;
use stacktap_ebpf::RawSample;
use stacktap_ebpf::shared::{FLAG_HAS_PROGRAM, SampleHeader};
use stacktap_runtimes::LiveMemory;
use zerocopy::IntoBytes;

use crate::identity::StartUp;
use crate::processes::Process;
use crate::unwinder::{Unwinder, Walked};
use crate::{SECOND, procfs};

const RETRY_DELAY: u64 = 5 * SECOND;
const MAX_COMMAND_LINE_BYTES: usize = 128 << 10;
const MAX_VARIABLES: usize = 4096;
const MAX_VARIABLE_BYTES: usize = 16 << 10;
const MAX_ENVIRONMENT_BYTES: usize = 1 << 20;

/// Completes the process's identity, if this sample is the one to try that with.
pub fn learn(
    sample: &RawSample<'_>,
    walked: &mut Walked<'_>,
    unwinder: &mut Unwinder,
    discovery: &Discovery,
) {
    let (header, identity) = (sample.header, &walked.process.identity);
    let is_due = header.environment_start != 0 || header.time >= identity.next_start_up_read.get();
    if identity.start_up.get().is_some() || !is_due || !header.has(FLAG_HAS_PROGRAM) {
        return;
    }
    identity.next_start_up_read.set(header.time + RETRY_DELAY);
    identity.verdict.set(None);
    if let Some(start_up) = read(sample, walked, unwinder, discovery) {
        let _ = walked.process.identity.start_up.set(start_up);
    }
}

/// For a variable that the kernel side has sent from an exec at this time.
pub fn note_variable(process: &Process, time: u64, entry: &[u8], discovery: &Discovery) {
    let program = &process.identity.program;
    let mut variables = program.service_variables.borrow_mut();
    if (1..=time).contains(&process.executed_at) && variables.len() < 2 * MAX_VARIABLE_BYTES {
        variables.extend(entry);
        program.service.replace(Some(Arc::new(discovery.environment(&variables))));
    }
}

fn read(
    sample: &RawSample<'_>,
    walked: &mut Walked<'_>,
    unwinder: &mut Unwinder,
    discovery: &Discovery,
) -> Option<StartUp> {
    let (pid, tid) = (sample.header.pid, sample.header.tid);
    let from_proc = |walked: &mut Walked<'_>, file| {
        let bytes = procfs::start_up_file(pid, tid, file)?;
        (!walked.timeline.will_replace(pid)).then_some(bytes)
    };
    let program = Rc::clone(&walked.process.identity.program);
    let environment = match program.environment.get() {
        Some(environment) => Arc::clone(environment),
        None => {
            let block = sample.environment().or_else(|| from_proc(walked, "environ"))?;
            let moved = (!is_intact(&block)).then(|| moved_environment(sample.header, walked, unwinder));
            let is_complete = moved.as_ref().is_none_or(Option::is_some);
            // The first of a repeated variable is the one that counts.
            let block =
                [&program.service_variables.borrow()[..], &moved.flatten().unwrap_or_default(), &block];
            let environment = Arc::new(discovery.environment(&block.concat()));
            if is_complete {
                let _ = program.environment.set(Arc::clone(&environment));
            }
            environment
        }
    };
    let command_line = discovery.wants_command_line().then(|| from_proc(walked, "cmdline")).flatten();
    let command_line = command_line.filter(|words| !words.is_empty());
    Some(StartUp {
        environment,
        command_line: command_line.map(|words| words[..words.len().min(MAX_COMMAND_LINE_BYTES)].into()),
    })
}

/// A title is padded with NULs or spaces.
fn is_intact(block: &[u8]) -> bool {
    block.split_inclusive(|&byte| byte == 0).all(|entry| entry.contains(&b'=') && entry.ends_with(&[0]))
}

/// Reads it from the process or, if that has ended, from the one that it was forked from.
fn moved_environment(
    header: &SampleHeader,
    walked: &mut Walked<'_>,
    unwinder: &mut Unwinder,
) -> Option<Vec<u8>> {
    let variable = environ_variable(walked, unwinder);
    let (sampled, start) = (header.pid, header.environment_start);
    [sampled, walked.process.identity.program.founder].into_iter().find_map(|pid| {
        let read = move || {
            let (memory, areas) = (LiveMemory { pid, tid: pid }, procfs::start_up_areas(pid));
            // The founder may run another program by now, which has its environment elsewhere.
            let areas = areas.filter(|(_, overwritten)| pid == sampled || overwritten.contains(&start));
            Ok(areas.map(|(stack, overwritten)| read_lists(memory, stack, variable, &overwritten)))
        };
        let block = within_deadline(procfs::lane_of(pid), read).ok()??;
        (!walked.timeline.will_replace(pid)).then_some(block)
    })
}

/// The address of the C library's `environ`, of which a program may have its own copy.
fn environ_variable(walked: &mut Walked<'_>, unwinder: &mut Unwinder) -> Option<u64> {
    let program = walked.process.identity.executable.get().cloned();
    let mut files: Vec<_> = (walked.process.space.regions().iter())
        .filter_map(|region| {
            let path = region.file.as_ref()?.path();
            let (name, path) = (path.file_name()?.as_encoded_bytes(), path.as_os_str().as_encoded_bytes());
            let is_library =
                [&b"libc.so"[..], b"libc-", b"ld-musl"].iter().any(|start| name.starts_with(start));
            (is_library || program.as_deref() == Some(path)).then_some((is_library, region.start))
        })
        .take(8)
        .collect();
    files.sort_unstable();
    files.into_iter().find_map(|(_, address)| {
        let opened = unwinder.file_at(address, walked)?;
        let symbol =
            opened.code.executable()?.symbols(["__environ", "environ"]).into_iter().flatten().next()?;
        Some(symbol.address.wrapping_sub(opened.bias))
    })
}

/// Some programs put the new addresses in the kernel's list on the stack, and others in a list of their own.
fn read_lists(memory: LiveMemory, stack: u64, variable: Option<u64>, overwritten: &Range<u64>) -> Vec<u8> {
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
