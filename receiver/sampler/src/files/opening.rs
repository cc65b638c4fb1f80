//! Opens the file behind a mapping, and never another one that has the same path or inode number.

use std::os::unix::ffi::OsStrExt;

use stacktap_host::{Host, OpenFile, Root, process_lane};

use super::mapped::MappedFile;
use crate::SECOND;
use crate::common::procfs;

/// The times of files come from a clock that only moves at the kernel's tick.
pub const CLOCK_SLACK: u64 = SECOND / 50;

/// The mapping itself is the surest way in, and also leads to a deleted file. It ends with the
/// process; the path may outlast that, but may by then be another file's. `sampled_at` is the time
/// whose content is wanted.
pub fn open_mapped(
    mapped: &MappedFile,
    tid: u32,
    roots: &[&Root],
    sampled_at: u64,
    host: Host,
) -> Option<OpenFile> {
    let mmap = &mapped.mmap;
    let device = rustix::fs::makedev(mmap.file.device.0, mmap.file.device.1);
    let unix_offset = host.unix_offset();
    let unix = |time: u64| i128::from(time.wrapping_add(unix_offset));
    // A time in the future says only that some clock is wrong.
    let is_after = |file_time, time: u64| unix(time) < file_time && file_time <= unix(host.now());
    let is_same = |file: &OpenFile| {
        let stamp = file.stamp();
        // overlayfs may put the number of the layer in the inode's high bits.
        let is_same_inode = match file.is_layered() {
            true => stamp.inode as u32 == mmap.file.inode as u32,
            false => (stamp.device, stamp.inode) == (device, mmap.file.inode),
        };
        is_same_inode
            && !mapped.mapped_at.is_some_and(|time| is_after(stamp.created_unix_nanos, time))
            && !is_after(stamp.modified_unix_nanos, sampled_at)
    };

    // Unlike those of the mappings, this link takes no lock that the process can hold.
    let (program_link, lane) = (format!("/proc/{tid}/exe"), process_lane(tid));
    let links = host.read_link(&program_link).into_iter().flat_map(|program| {
        let is_program =
            procfs::without_deleted(program.as_os_str().as_bytes()) == mapped.path().as_os_str().as_bytes();
        let mapping_link = format!("/proc/{tid}/map_files/{:x}-{:x}", mmap.start, mmap.end);
        is_program.then(|| program_link.clone()).into_iter().chain([mapping_link])
    });
    links.flat_map(|link| OpenFile::open(host, link, lane)).find(is_same).or_else(|| {
        // Nothing keeps the file of a process that has ended from being written, with any time of modification.
        let settled_by = mapped.mapped_at.unwrap_or(0).max(sampled_at.saturating_sub(CLOCK_SLACK));
        let mut files = roots.iter().flat_map(|root| root.open_file(mapped.path(), device));
        files.find(|file| is_same(file) && !is_after(file.stamp().changed_unix_nanos, settled_by))
    })
}

/// Updates `known` to the task's present root. Leaves it alone if the task is gone, so that its files
/// outlive it for a moment.
pub fn refresh_root(host: Host, task: u32, known: &mut Option<Root>) {
    *known = Root::of_task(host, task, known.as_ref()).or(known.take());
}
