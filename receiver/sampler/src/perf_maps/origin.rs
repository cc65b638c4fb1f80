//! Decides how much of a perf map an earlier program wrote. Nobody deletes a map, and PIDs come round.

use std::fs;
use std::os::unix::ffi::OsStrExt;

use stacktap_binary::{OpenFile, within_deadline};
use stacktap_ebpf::shared::SampleHeader;
use stacktap_runtimes::parse_perf_map_line;

use super::{CLOCK_SLACK, tail_of};
use crate::probes::Task;
use crate::procfs;
use crate::unwinder::Walked;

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
    pub fn in_file(file: &OpenFile, header: &SampleHeader, walked: &Walked<'_>, name: &str) -> Option<Self> {
        let stamp = file.stamp();
        let length = if is_begun_by_program(file, header, walked, name) { 0 } else { stamp.size as u32 };
        Some(Self { inode: stamp.inode, length, tail: tail_of(file, length)? })
    }

    /// Otherwise the file has been begun anew, while this program ran.
    pub fn is_still_in(&self, file: &OpenFile) -> bool {
        self.inode == file.stamp().inode && tail_of(file, self.length).is_some_and(|tail| tail == self.tail)
    }
}

/// As files count time.
fn program_start(header: &SampleHeader, walked: &Walked<'_>) -> i128 {
    let start = header.generation.start_time.max(walked.process.executed_at);
    start.wrapping_add(walked.timeline.clock.unix_offset()).into()
}

/// Whether the file was last written before the program began.
pub fn is_untouched(file: &OpenFile, header: &SampleHeader, walked: &Walked<'_>) -> bool {
    file.stamp().modified_unix_nanos + i128::from(CLOCK_SLACK) < program_start(header, walked)
}

fn is_begun_by_program(file: &OpenFile, header: &SampleHeader, walked: &Walked<'_>, name: &str) -> bool {
    let (pid, executed_at, began) = (header.pid, walked.process.executed_at, program_start(header, walked));
    if is_untouched(file, header, walked) {
        return false;
    }
    let is_forked = executed_at == 0
        && Task::of(pid, header.tid).is_ok_and(|task| task.is_some_and(|task| task.is_forked()));
    // Of an exec that was not seen, it is only known that it came after the birth.
    if (executed_at != 0 || is_forked) && file.created_unix_nanos() >= began {
        return true;
    }
    let may_be_new = file.created_unix_nanos() + i128::from(CLOCK_SLACK) >= began;
    // A fork has the addresses of its parent, and so of its siblings.
    let has_own_address = !is_forked && may_be_new && starts_in_placed_code(file, walked);
    let (task, name, size) = (format!("/proc/{pid}/task/{}", header.tid), name.to_owned(), file.stamp().size);
    let ask =
        move || Ok((has_own_address && is_randomised(&task)) || has_written_all(pid, &task, &name, size));
    within_deadline(procfs::lane_of(pid), ask).unwrap_or(false)
}

/// No earlier program can have known an address that the kernel drew for this one.
fn starts_in_placed_code(file: &OpenFile, walked: &Walked<'_>) -> bool {
    let mut head = vec![0; file.stamp().size.min(4096) as usize];
    let first = file
        .read_at(0, &mut head)
        .ok()
        .and_then(|()| head.split(|&byte| byte == b'\n').find_map(parse_perf_map_line));
    let space = &walked.process.space;
    let libraries = space.regions().iter().rfind(|region| region.file.is_some());
    first.zip(libraries).is_some_and(|((start, size, _), libraries)| {
        space.find(start).is_some_and(|region| start + u64::from(size) <= region.end)
            && libraries.start.abs_diff(start) < PLACED_WITHIN.min(libraries.start / 2)
    })
}

fn is_randomised(task: &str) -> bool {
    let number = |path: &str| u32::from_str_radix(fs::read_to_string(path).ok()?.trim(), 16).ok();
    number("/proc/sys/kernel/randomize_va_space").is_some_and(|level| level > 0)
        && number(&format!("{task}/personality")).is_some_and(|flags| flags & ADDR_NO_RANDOMIZE == 0)
}

/// Whether the process has got to the end of the file by writing it, and not by appending or seeking.
fn has_written_all(pid: u32, task: &str, name: &str, size: u64) -> bool {
    let number = |text: &str, key, radix| {
        text.lines().find_map(|line| u64::from_str_radix(line.strip_prefix(key)?.trim(), radix).ok())
    };
    let descriptors =
        fs::read_dir(format!("{task}/fd")).into_iter().flatten().flatten().take(MAX_SEARCHED_DESCRIPTORS);
    let writers: Vec<_> = descriptors
        .filter(|entry| {
            fs::read_link(entry.path())
                .is_ok_and(|path| path.as_os_str().as_bytes().ends_with(name.as_bytes()))
        })
        .filter_map(|entry| {
            let info = fs::read_to_string(format!("{task}/fdinfo/{}", entry.file_name().display())).ok()?;
            Some((number(&info, "flags:", 8)? as i32, number(&info, "pos:", 10)?))
        })
        .filter(|(flags, _)| flags & libc::O_ACCMODE != libc::O_RDONLY)
        .collect();
    let written =
        fs::read_to_string(format!("/proc/{pid}/io")).ok().and_then(|text| number(&text, "wchar:", 10));
    !writers.is_empty()
        && writers.iter().all(|&(flags, position)| flags & libc::O_APPEND == 0 && position >= size)
        && written.is_none_or(|bytes| bytes >= size)
}
