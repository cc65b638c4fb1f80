//! Decides how much of a perf map an earlier program wrote. Nobody deletes a map, and PIDs come round.

use std::os::unix::ffi::OsStrExt;

use stacktap_host::{Host, OpenFile};
use stacktap_runtimes::parse_perf_map_line;

use super::{Writer, tail_of};
use crate::common::procfs::{PF_FORKNOEXEC, Stat};
use crate::files::CLOCK_SLACK;

const MAX_SEARCHED_DESCRIPTORS: usize = 4096;
const ADDR_NO_RANDOMIZE: u32 = 0x4_0000;
/// The kernel places mappings from the libraries downwards. One further away was given its address.
const PLACED_WITHIN: u64 = 64 << 30;

/// The start of a map that is not known to be this program's.
#[derive(Clone, Default)]
pub struct Foreign {
    inode: u64,
    pub length: u32,
    pub tail: Vec<u8>,
}

impl Foreign {
    /// For a file that is seen for the first time. In doubt, all that it has so far.
    pub fn in_file(file: &OpenFile, writer: &Writer<'_>, name: &str) -> Option<Self> {
        let stamp = file.stamp();
        let length = if is_begun_by_program(file, writer, name) { 0 } else { stamp.size as u32 };
        Some(Self { inode: stamp.inode, length, tail: tail_of(file, length)? })
    }

    /// Otherwise the file has been begun anew, while this program ran.
    pub fn is_still_in(&self, file: &OpenFile) -> bool {
        self.inode == file.stamp().inode && tail_of(file, self.length).is_some_and(|tail| tail == self.tail)
    }
}

/// As files count time.
fn program_start(writer: &Writer<'_>) -> i128 {
    let start = writer.header.generation.start_time.max(writer.executed_at);
    start.wrapping_add(writer.timeline.host.unix_offset()).into()
}

/// Whether the file was last written before the program began.
pub fn is_untouched(file: &OpenFile, writer: &Writer<'_>) -> bool {
    file.stamp().modified_unix_nanos + i128::from(CLOCK_SLACK) < program_start(writer)
}

fn is_begun_by_program(file: &OpenFile, writer: &Writer<'_>, name: &str) -> bool {
    let (pid, executed_at, began) = (writer.header.pid, writer.executed_at, program_start(writer));
    if is_untouched(file, writer) {
        return false;
    }
    let (host, tid) = (writer.timeline.host, writer.header.tid);
    let is_forked = move || Stat::of(host, pid, tid).is_some_and(|stat| stat.flags & PF_FORKNOEXEC != 0);
    let is_forked = executed_at == 0 && host.within_deadline(pid, is_forked).unwrap_or(false);
    // Of an exec that was not seen, it is only known that it came after the birth.
    if (executed_at != 0 || is_forked) && file.created_unix_nanos() >= began {
        return true;
    }
    let may_be_new = file.created_unix_nanos() + i128::from(CLOCK_SLACK) >= began;
    // A fork has the addresses of its parent, and so of its siblings.
    let has_own_address = !is_forked && may_be_new && starts_in_placed_code(file, writer);
    let (task, name, size) =
        (format!("/proc/{pid}/task/{}", writer.header.tid), name.to_owned(), file.stamp().size);
    let ask = move || {
        (has_own_address && is_randomised(host, &task)) || has_written_all(host, pid, &task, &name, size)
    };
    host.within_deadline(pid, ask).unwrap_or(false)
}

/// No earlier program can have known an address that the kernel drew for this one.
fn starts_in_placed_code(file: &OpenFile, writer: &Writer<'_>) -> bool {
    let mut head = vec![0; file.stamp().size.min(4096) as usize];
    let first = file
        .read_at(0, &mut head)
        .ok()
        .and_then(|()| head.split(|&byte| byte == b'\n').find_map(parse_perf_map_line));
    let space = writer.space;
    let libraries = space.regions().iter().rfind(|region| region.file.is_some());
    first.zip(libraries).is_some_and(|((start, size, _), libraries)| {
        space.find(start).is_some_and(|region| start + u64::from(size) <= region.end)
            && libraries.start.abs_diff(start) < PLACED_WITHIN.min(libraries.start / 2)
    })
}

fn read_string(host: Host, path: &str) -> Option<String> {
    String::from_utf8(host.read_text(path).ok()?).ok()
}

fn is_randomised(host: Host, task: &str) -> bool {
    let number = |path: &str| u32::from_str_radix(read_string(host, path)?.trim(), 16).ok();
    number("/proc/sys/kernel/randomize_va_space").is_some_and(|level| level > 0)
        && number(&format!("{task}/personality")).is_some_and(|flags| flags & ADDR_NO_RANDOMIZE == 0)
}

/// Whether the process has got to the end of the file by writing it, and not by appending or seeking.
fn has_written_all(host: Host, pid: u32, task: &str, name: &str, size: u64) -> bool {
    let number = |text: &str, key, radix| {
        text.lines().find_map(|line| u64::from_str_radix(line.strip_prefix(key)?.trim(), radix).ok())
    };
    let descriptors = host.numbers_in(&format!("{task}/fd")).take(MAX_SEARCHED_DESCRIPTORS);
    let writers: Vec<_> = descriptors
        .filter(|descriptor| {
            host.read_link(&format!("{task}/fd/{descriptor}"))
                .is_ok_and(|path| path.as_os_str().as_bytes().ends_with(name.as_bytes()))
        })
        .filter_map(|descriptor| {
            let info = read_string(host, &format!("{task}/fdinfo/{descriptor}"))?;
            Some((number(&info, "flags:", 8)? as i32, number(&info, "pos:", 10)?))
        })
        .filter(|(flags, _)| flags & libc::O_ACCMODE != libc::O_RDONLY)
        .collect();
    let written = read_string(host, &format!("/proc/{pid}/io")).and_then(|text| number(&text, "wchar:", 10));
    !writers.is_empty()
        && writers.iter().all(|&(flags, position)| flags & libc::O_APPEND == 0 && position >= size)
        && written.is_none_or(|bytes| bytes >= size)
}
