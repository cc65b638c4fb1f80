//! The one way by which the profiler reads the clock, /proc, files and the memory of processes.
//!
//! [`live`] gives the machine that the agent runs on. The replay tests put a recording in its place.

mod file;
mod live;
mod memory;
mod root;
mod status;

use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::time::Duration;

pub use file::OpenFile;
pub use live::{drop_within_deadline, live, with_patience, within_deadline};
pub use memory::ProcessMemory;
pub use root::{Root, WeakRoot};
pub use status::{Stamp, Status};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Io(#[from] io::Error),
    /// The call was given up. It may work later.
    #[error("its file system does not answer")]
    Stalled,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        Self::Io(errno.into())
    }
}

/// A machine, as far as the profiler looks at it. Paths that are text lie under /proc or /sys.
pub trait Machine: Send + Sync {
    /// The clock that stamps the kernel's records: the host's `CLOCK_MONOTONIC`, in nanoseconds.
    fn now(&self) -> u64;
    /// What to add (wrapping) to [`Self::now`] for Unix time. It changes when the wall clock steps.
    fn unix_offset(&self) -> u64;
    /// The nanoseconds for which the calling thread has run.
    fn thread_cpu_time(&self) -> u64;
    fn sleep(&self, time: Duration);
    /// Whether a process or a file system can make a call wait for ever.
    fn can_block(&self) -> bool;

    /// Returns how many bytes, from the first, could be read.
    fn read_memory(&self, task: u32, address: u64, out: &mut [u8]) -> io::Result<usize>;
    /// The address of the list of robust futexes that a thread has registered.
    fn robust_list(&self, task: u32) -> io::Result<u64>;
    /// The image of the vDSO, which is the same in every 64-bit process.
    fn vdso(&self) -> io::Result<Vec<u8>>;

    fn open_text(&self, path: &str) -> io::Result<Box<dyn Read>>;
    fn read_link(&self, path: &str) -> io::Result<PathBuf>;
    /// The entries of a folder whose names are numbers: processes, threads or descriptors.
    fn numbers_in(&self, path: &str) -> Box<dyn Iterator<Item = u32>>;
    fn status(&self, path: &str) -> io::Result<Status>;

    /// Opens a regular file. `lane` names what the path may wait for: see [`process_lane`].
    fn open_file(&self, path: &Path, lane: u64) -> Result<Box<dyn File>>;
    fn open_folder(&self, path: &str) -> io::Result<Box<dyn Folder>>;
}

/// How a [`Machine`] is passed around.
pub type Host = &'static dyn Machine;

/// What a [`Machine`] puts behind an [`OpenFile`].
pub trait File: Send + Sync {
    fn status(&self) -> io::Result<Status>;
    /// The magic number of its file system.
    fn file_system(&self) -> i64;
    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()>;
    fn duplicate(&self) -> io::Result<OwnedFd>;
}

/// What a [`Machine`] puts behind a [`Root`].
pub trait Folder: Send + Sync {
    fn status(&self) -> Status;
    /// Opens a regular file by a path that cannot lead out of the folder.
    fn open_file(&self, path: &Path, lane: u64) -> Result<Box<dyn File>>;
}

/// The lane of the calls that this process can hold up. While one is stuck, the others fail at once.
pub fn process_lane(pid: u32) -> u64 {
    u64::MAX - u64::from(pid)
}

/// The lane in which a process's probes are opened. That can wait for any other probe on the host, while the
/// process itself can be read as ever.
pub fn probe_lane(pid: u32) -> u64 {
    process_lane(pid) - (1u64 << u32::BITS)
}

impl dyn Machine {
    pub fn unix_now(&self) -> u64 {
        self.now().wrapping_add(self.unix_offset())
    }

    /// All of a small file under /proc or /sys.
    pub fn read_text(&self, path: &str) -> io::Result<Vec<u8>> {
        let mut text = Vec::new();
        self.open_text(path)?.read_to_end(&mut text).map(|_| text)
    }

    /// Whether [`Self::within_deadline`] would fail at once, since an earlier call has yet to return.
    pub fn is_held_up_by(&self, pid: u32) -> bool {
        self.can_block() && live::is_stuck(process_lane(pid))
    }

    /// Runs a call that the process can hold up, and gives up on it after two seconds at most.
    pub fn within_deadline<T: Send + 'static>(
        &self,
        pid: u32,
        call: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        match self.can_block() {
            true => within_deadline(process_lane(pid), move || Ok(call())),
            false => Ok(call()),
        }
    }
}
