//! What /proc says of a process that was running before the agent was.

use std::io::{BufRead, BufReader, Read};
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use hashbrown::HashMap;
use stacktap_ebpf::{InodeId, Mmap};
use stacktap_host::{Host, ProcessMemory};
use stacktap_runtimes::may_hold_runtime;

use super::moved_code::MovedCode;

/// The mapping that is sought is kept regardless of these.
const MAX_MAPPINGS: usize = 8192;
/// Keeps one file, or anonymous code, from crowding out the libraries above it.
const MAX_MAPPINGS_PER_FILE: usize = 1024;

const MAX_START_UP_BYTES: u64 = 1 << 20;
/// In the flags of `stat`: the process has been forked, and has not called exec since.
pub const PF_FORKNOEXEC: u64 = 0x40;

pub struct Snapshot {
    pub name: Box<[u8]>,
    pub executable: Option<Box<[u8]>>,
    pub mappings: Vec<Mmap>,
    /// Its first thread has ended, so nothing will report the end of its last.
    pub has_lost_leader: bool,
}

impl Snapshot {
    pub fn is_program(&self, mapping: &Mmap) -> bool {
        self.executable.as_deref() == Some(without_deleted(&mapping.path))
    }
}

/// Reads through a thread, since the first one may have ended. `None` if the process has, or holds the call up.
pub fn snapshot(host: Host, pid: u32, tid: u32, sought: u64) -> Option<Snapshot> {
    let read = move || {
        let mut name = host.read_text(&format!("/proc/{pid}/comm")).ok()?;
        name.pop_if(|last| *last == b'\n');
        let mut snapshot =
            Snapshot { name: name.into(), executable: None, mappings: Vec::new(), has_lost_leader: false };
        let others = std::iter::once_with(|| host.numbers_in(&format!("/proc/{pid}/task")).take(2)).flatten();
        for task in [pid, tid].into_iter().chain(others) {
            let found = maps(host, pid, task).map(|maps| executable_mappings(maps, sought));
            let (mut mappings, moved) = found.unwrap_or_default();
            moved.restore(ProcessMemory { host, pid, tid: task }, &mut mappings);
            snapshot.mappings = mappings;
            if !snapshot.mappings.is_empty() {
                snapshot.has_lost_leader = task != pid;
                let executable = host.read_link(&format!("/proc/{pid}/task/{task}/exe")).ok();
                snapshot.executable =
                    executable.map(|path| without_deleted(&path.into_os_string().into_vec()).into());
                break;
            }
        }
        Some(snapshot)
    };
    // Reading `maps` takes a lock that the process can hold for as long as it likes.
    host.within_deadline(pid, read).ok()?
}

/// The text of `maps`. Reading it needs a deadline.
pub fn maps(host: Host, pid: u32, tid: u32) -> Option<impl BufRead + use<>> {
    Some(BufReader::with_capacity(32 << 10, host.open_text(&format!("/proc/{pid}/task/{tid}/maps")).ok()?))
}

/// `environ` or `cmdline`. `None` once the process has ended.
pub fn start_up_file(host: Host, pid: u32, tid: u32, name: &'static str) -> Option<Vec<u8>> {
    let read = move || {
        let (mut bytes, task) = (Vec::new(), format!("/proc/{pid}/task/{tid}"));
        host.open_text(&format!("{task}/{name}"))
            .ok()?
            .take(MAX_START_UP_BYTES)
            .read_to_end(&mut bytes)
            .ok()?;
        // A process that is exiting has an empty environment, and no executable either.
        (!bytes.is_empty() || host.read_link(&format!("{task}/exe")).is_ok()).then_some(bytes)
    };
    host.within_deadline(pid, read).ok()?
}

/// What `stat` says of a thread. Its addresses are 0 unless it has a program.
pub struct Stat {
    pub parent: u32,
    pub flags: u64,
    pub code_start: u64,
    pub stack_start: u64,
    /// Where the kernel put the text of arguments and environment.
    pub start_up_text: Range<u64>,
}

impl Stat {
    /// Reading it needs a deadline, since it waits for an exec.
    pub fn of(host: Host, pid: u32, tid: u32) -> Option<Self> {
        let text = host.read_text(&format!("/proc/{pid}/task/{tid}/stat")).ok()?;
        // The name, which is the second field, may hold anything.
        let rest = str::from_utf8(text.rsplit(|&byte| byte == b')').next()?).ok()?;
        let field = |number: usize| rest.split_ascii_whitespace().nth(number - 3)?.parse::<u64>().ok();
        Some(Self {
            parent: field(4)? as u32,
            flags: field(9)?,
            code_start: field(26)?,
            stack_start: field(28)?,
            start_up_text: field(48)?..field(51)?,
        })
    }
}

/// The PID in the process's own namespace, and the user that owns the files that it makes.
pub fn own_pid_and_user(host: Host, pid: u32) -> Option<(u32, u32)> {
    let status =
        host.within_deadline(pid, move || host.read_text(&format!("/proc/{pid}/status"))).ok()?.ok()?;
    let status = String::from_utf8_lossy(&status);
    let last =
        |key| status.lines().find_map(|line| line.strip_prefix(key)?.rsplit('\t').next()?.parse().ok());
    Some((last("NSpid:").unwrap_or(pid), last("Uid:")?))
}

/// The processes whose programs have the name of an interpreter.
pub fn likely_interpreters(host: Host) -> impl Iterator<Item = u32> {
    host.numbers_in("/proc").filter(move |pid| {
        host.read_link(&format!("/proc/{pid}/exe"))
            .is_ok_and(|path| may_hold_runtime(path.as_os_str().as_bytes()))
    })
}

/// The kernel marks the path of a file that has been unlinked.
pub fn without_deleted(path: &[u8]) -> &[u8] {
    path.strip_suffix(b" (deleted)").unwrap_or(path)
}

fn executable_mappings(mut maps: impl BufRead, sought: u64) -> (Vec<Mmap>, MovedCode) {
    let (mut mappings, mut counts, mut line) = (Vec::new(), HashMap::<_, usize>::new(), Vec::new());
    let mut moved = MovedCode::default();
    while maps.read_until(b'\n', &mut line).is_ok_and(|count| count > 0) {
        if let Some((mapping, is_code)) = parse_line(line.strip_suffix(b"\n").unwrap_or(&line)) {
            let has_room = is_code && mappings.len() < MAX_MAPPINGS && {
                let count = counts.entry((mapping.file.inode, mapping.path.is_empty())).or_default();
                *count += 1;
                *count <= MAX_MAPPINGS_PER_FILE
            };
            let is_kept = has_room || (is_code && (mapping.start..mapping.end).contains(&sought));
            moved.note(&mapping, is_kept.then_some(mappings.len()));
            mappings.extend(is_kept.then_some(mapping));
        }
        line.clear();
    }
    (mappings, moved)
}

/// `start-end permissions offset major:minor inode path`. Also says whether the mapping is executable.
fn parse_line(line: &[u8]) -> Option<(Mmap, bool)> {
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut text = || str::from_utf8(fields.next()?).ok();
    let hex = |text| u64::from_str_radix(text, 16).ok();
    let (range, permissions) = (text()?, text()?);
    let ((start, end), file_offset) = (range.split_once('-')?, hex(text()?)?);
    let ((major, minor), inode) = (text()?.split_once(':')?, text()?.parse().ok()?);
    let file = InodeId { device: (hex(major)? as u32, hex(minor)? as u32), inode, generation: None };
    let path = fields.next().unwrap_or_default().trim_ascii_start().into();
    Some(Mmap { start: hex(start)?, end: hex(end)?, file_offset, file, path })
        .filter(|mapping| mapping.start < mapping.end)
        .map(|mapping| (mapping, permissions.contains('x')))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_crowd_of_mappings_hides_neither_files_nor_the_one_sought() {
        let anonymous = (1..=10_000u64)
            .map(|page| format!("{:x}-{:x} rwxp 00000000 00:00 0 \n", page << 13, (page << 13) + 4096));
        let maps =
            anonymous.collect::<String>() + "f0000000-f0001000 r-xp 00001000 fe:00 7   /lib/libc.so.6\n";
        let (mappings, _) = executable_mappings(maps.as_bytes(), 9000 << 13);
        assert_eq!(mappings.len(), MAX_MAPPINGS_PER_FILE + 2);
        assert_eq!(mappings[MAX_MAPPINGS_PER_FILE].start, 9000 << 13);
        assert_eq!(&*mappings[MAX_MAPPINGS_PER_FILE + 1].path, b"/lib/libc.so.6");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_path_survives(start in 0..1u64 << 47, inode: u64, tail in prop::collection::vec(any::<u8>(), 0..40)) {
            let path = [b"/".as_slice(), &tail].concat();
            let head = format!("{start:x}-{:x} r-xp 00002000 103:0a {inode}      ", start + 4096);
            let file = InodeId { device: (0x103, 10), inode, generation: None };
            let expected = Mmap { start, end: start + 4096, file_offset: 0x2000, file, path: path.clone().into() };
            prop_assert_eq!(parse_line(&[head.as_bytes(), &path].concat()), Some((expected.clone(), true)));
            prop_assert_eq!(parse_line(&[head.replace("r-x", "rw-").as_bytes(), &path].concat()), Some((expected, false)));
        }
    }

    #[test]
    fn fuzz_lists_of_mappings() {
        let seed = "1000-2000 r-xp 00001000 fe:01 77   /bin/a b (deleted)\n3000-4000 rwxp 00000000 00:00 0\n";
        stacktap_fuzz::run("lists_of_mappings", &[seed], |maps| {
            let (mappings, _) = executable_mappings(maps, 0);
            assert!(mappings.iter().all(|mapping| mapping.start < mapping.end));
            !mappings.is_empty()
        });
    }
}
