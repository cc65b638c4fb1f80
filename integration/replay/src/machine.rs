//! A machine whose processes are fixtures: their /proc, their memory and their files.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::io::{self, Cursor, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use stacktap_host::{Folder, Machine, Result, Stamp, Status};

use crate::fixture::DEVICE;
use crate::{File, Fixture, Source};

const UNIX_OFFSET: u64 = 1_700_000_000_000_000_000;
const USER_MEMORY_END: u64 = 1 << 47;
const FILE_TIME: i128 = 1_600_000_000_000_000_000;
const REGULAR_FILE: u16 = 0o100_755;
const EXT4: i64 = 0xef53;

#[derive(Default)]
pub struct State {
    pub now: u64,
    /// Those that run now.
    pub processes: BTreeMap<u32, Arc<Fixture>>,
    /// All that have run. Their files stay, and the last one's are found first.
    pub installed: Vec<Arc<Fixture>>,
    pub deleted: Vec<String>,
    /// The reads that no fixture had an answer to.
    pub missing: Vec<String>,
    pub open_files: usize,
}

#[derive(Clone, Default)]
pub struct Simulated(Arc<Mutex<State>>);

struct OpenFile {
    machine: Simulated,
    file: File,
    /// Each fixture that has the file has other parts of it.
    sources: Vec<Arc<dyn Source>>,
}

fn not_found() -> io::Error {
    io::ErrorKind::NotFound.into()
}

fn status_of(inode: u64, size: u64) -> Status {
    let (device, time) = (rustix::fs::makedev(DEVICE.0, DEVICE.1), FILE_TIME);
    let stamp = Stamp {
        device,
        inode,
        size,
        modified_unix_nanos: time,
        changed_unix_nanos: time,
        created_unix_nanos: time,
    };
    Status { stamp, mount: 1, mode: REGULAR_FILE, links: 1, ..Status::default() }
}

/// The ids of a process's threads follow its own. The first is not among those that were recorded.
pub fn thread_id(pid: u32, index: usize) -> u32 {
    pid + 1 + index as u32
}

impl Simulated {
    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    fn process_of(&self, task: u32) -> io::Result<Arc<Fixture>> {
        let state = self.state();
        let process = state.processes.range(..=task).next_back();
        let process =
            process.filter(|&(&pid, fixture)| task < thread_id(pid, fixture.manifest.threads.len()));
        process.map(|(_, fixture)| Arc::clone(fixture)).ok_or(io::Error::from_raw_os_error(libc::ESRCH))
    }

    /// For `/proc/PID/NAME` and `/proc/PID/task/TID/NAME`.
    fn entry<'a>(&self, path: &'a str) -> io::Result<(Arc<Fixture>, &'a str)> {
        let (pid, rest) =
            path.strip_prefix("/proc/").and_then(|rest| rest.split_once('/')).ok_or_else(not_found)?;
        let (task, name) =
            rest.strip_prefix("task/").and_then(|rest| rest.split_once('/')).unwrap_or((pid, rest));
        Ok((self.process_of(task.parse().map_err(|_| not_found())?).map_err(|_| not_found())?, name))
    }

    fn open(&self, file: &File) -> Box<dyn stacktap_host::File> {
        let mut state = self.state();
        state.open_files += 1;
        let source = |fixture: &Arc<Fixture>| {
            Some(Arc::clone(&fixture.sources[1 + fixture.manifest.files.iter().position(|own| own == file)?]))
        };
        Box::new(OpenFile {
            machine: self.clone(),
            file: file.clone(),
            sources: state.installed.iter().filter_map(source).collect(),
        })
    }
}

impl Machine for Simulated {
    fn now(&self) -> u64 {
        self.state().now
    }

    fn unix_offset(&self) -> u64 {
        UNIX_OFFSET
    }

    fn thread_cpu_time(&self) -> u64 {
        0
    }

    fn sleep(&self, time: Duration) {
        self.state().now += time.as_nanos() as u64;
    }

    fn can_block(&self) -> bool {
        false
    }

    fn read_memory(&self, task: u32, address: u64, out: &mut [u8]) -> io::Result<usize> {
        let process = self.process_of(task)?;
        let length = out.len().min(USER_MEMORY_END.saturating_sub(address) as usize);
        let count = if length == 0 { Some(0) } else { process.sources[0].read(address, &mut out[..length]) };
        let note = || self.state().missing.push(format!("{} bytes of memory at {address:#x}", out.len()));
        count
            .ok_or_else(note)
            .ok()
            .filter(|&count| count > 0)
            .ok_or(io::Error::from_raw_os_error(libc::EFAULT))
    }

    fn robust_list(&self, task: u32) -> io::Result<u64> {
        Ok(self.process_of(task)?.manifest.robust_list)
    }

    fn vdso(&self) -> io::Result<Vec<u8>> {
        Err(not_found())
    }

    fn open_text(&self, path: &str) -> io::Result<Box<dyn Read>> {
        let (process, name) = self.entry(path)?;
        let text = match name {
            "comm" => format!("{}\n", process.manifest.name),
            "cmdline" => process.manifest.command.join("\0"),
            "environ" => String::new(),
            "status" => "State:\tS (sleeping)\nUid:\t0\t0\t0\t0\nvoluntary_ctxt_switches:\t0\n".into(),
            "maps" => process.manifest.mmaps().fold(String::new(), |mut text, mmap| {
                let ((major, minor), path) = (mmap.file.device, String::from_utf8_lossy(&mmap.path));
                let (start, end, offset, inode) = (mmap.start, mmap.end, mmap.file_offset, mmap.file.inode);
                writeln!(text, "{start:x}-{end:x} r-xp {offset:08x} {major:02x}:{minor:02x} {inode} {path}")
                    .unwrap();
                text
            }),
            _ => return Err(not_found()),
        };
        Ok(Box::new(Cursor::new(text)))
    }

    fn read_link(&self, path: &str) -> io::Result<PathBuf> {
        let (process, name) = self.entry(path)?;
        (name == "exe").then(|| process.manifest.files[0].path.clone().into()).ok_or_else(not_found)
    }

    fn numbers_in(&self, path: &str) -> Box<dyn Iterator<Item = u32>> {
        Box::new(
            Vec::from_iter(self.state().processes.keys().copied().filter(|_| path == "/proc")).into_iter(),
        )
    }

    fn status(&self, path: &str) -> io::Result<Status> {
        match self.entry(path)? {
            (process, "exe") => {
                Ok(status_of(process.manifest.files[0].inode(), process.manifest.files[0].size))
            }
            (_, "root") => Ok(Folder::status(self)),
            _ => Err(not_found()),
        }
    }

    fn open_file(&self, path: &Path, _lane: u64) -> Result<Box<dyn stacktap_host::File>> {
        let (process, name) = self.entry(path.to_str().unwrap())?;
        let mut mappings = process.manifest.mappings.iter();
        let mapping =
            mappings.find(|mapping| name == format!("map_files/{:x}-{:x}", mapping.start, mapping.end));
        let index = if name == "exe" { Some(0) } else { mapping.and_then(|mapping| mapping.file) };
        Ok(self.open(&process.manifest.files[index.ok_or_else(not_found)?]))
    }

    fn open_folder(&self, path: &str) -> io::Result<Box<dyn Folder>> {
        let is_root = path == "/" || self.entry(path)?.1 == "root";
        is_root.then(|| Box::new(self.clone()) as _).ok_or_else(not_found)
    }
}

/// All processes have one root.
impl Folder for Simulated {
    fn status(&self) -> Status {
        status_of(2, 0)
    }

    fn open_file(&self, path: &Path, _lane: u64) -> Result<Box<dyn stacktap_host::File>> {
        let state = self.state();
        let mut files = state.installed.iter().rev().flat_map(|fixture| &fixture.manifest.files);
        let file =
            files.find(|file| Path::new(&file.path) == path && !state.deleted.contains(&file.path)).cloned();
        drop(state);
        Ok(self.open(&file.ok_or_else(not_found)?))
    }
}

impl stacktap_host::File for OpenFile {
    fn status(&self) -> io::Result<Status> {
        let links = (!self.machine.state().deleted.contains(&self.file.path)).into();
        Ok(Status { links, ..status_of(self.file.inode(), self.file.size) })
    }

    fn file_system(&self) -> i64 {
        EXT4
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        // A fixture has zeros where nothing matters to its own stacks, and another may have the true bytes.
        let (mut part, mut count) = (vec![0; if self.sources.len() > 1 { out.len() } else { 0 }], None);
        for source in &self.sources {
            if count.is_none() {
                count = source.read(offset, out);
            } else if source.read(offset, &mut part).is_some() {
                out.iter_mut().zip(&part).for_each(|(byte, other)| *byte |= other);
            }
        }
        if count.is_none() {
            self.machine.state().missing.push(format!(
                "{} bytes of {} at {offset:#x}",
                out.len(),
                self.file.path
            ));
        }
        Ok((count == Some(out.len())).then_some(()).ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?)
    }

    fn duplicate(&self) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::Unsupported.into())
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        self.machine.state().open_files -= 1;
    }
}
