//! The machine that the agent runs on.

mod clock;
mod deadline;
mod files;

use std::fs;
use std::io::{self, IoSliceMut, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::Duration;

use nix::sys::uio::{RemoteIoVec, process_vm_readv};
use nix::unistd::Pid;
use rustix::time::{ClockId, clock_gettime};

use self::clock::Clock;
pub(crate) use self::deadline::is_stuck;
pub use self::deadline::{drop_within_deadline, with_patience, within_deadline};
use self::files::{LiveFile, LiveFolder};
use crate::{File, Folder, Host, Machine, Result, Status};

struct Live(Clock);

pub fn live() -> Host {
    static LIVE: LazyLock<Live> = LazyLock::new(|| Live(Clock::default()));
    &*LIVE
}

impl Machine for Live {
    fn now(&self) -> u64 {
        self.0.now()
    }

    fn unix_offset(&self) -> u64 {
        self.0.unix_offset()
    }

    fn thread_cpu_time(&self) -> u64 {
        Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default().as_nanos() as u64
    }

    fn sleep(&self, time: Duration) {
        std::thread::sleep(time);
    }

    fn can_block(&self) -> bool {
        true
    }

    fn read_memory(&self, task: u32, address: u64, out: &mut [u8]) -> io::Result<usize> {
        if deadline::is_abandoned() {
            return Err(io::ErrorKind::TimedOut.into());
        }
        let remote = [RemoteIoVec { base: address as usize, len: out.len() }];
        Ok(process_vm_readv(Pid::from_raw(task as i32), &mut [IoSliceMut::new(out)], &remote)?)
    }

    fn robust_list(&self, task: u32) -> io::Result<u64> {
        let (mut list, mut length) = (0u64, 0usize);
        // SAFETY: the call writes one word to each of the two locals.
        let status =
            unsafe { libc::syscall(libc::SYS_get_robust_list, task, &raw mut list, &raw mut length) };
        if status == 0 { Ok(list) } else { Err(io::Error::last_os_error()) }
    }

    fn vdso(&self) -> io::Result<Vec<u8>> {
        let maps = fs::read("/proc/self/maps")?;
        let maps = String::from_utf8_lossy(&maps);
        let range = maps.lines().find(|line| line.ends_with("[vdso]")).and_then(|line| {
            let (start, end) = line.split_once(' ')?.0.split_once('-')?;
            Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
        });
        let range = range.ok_or_else(|| io::Error::other("the kernel maps no vDSO"))?;
        let mut image = vec![0; (range.end - range.start) as usize];
        fs::File::open("/proc/self/mem")?.read_exact_at(&mut image, range.start).map(|()| image)
    }

    fn open_text(&self, path: &str) -> io::Result<Box<dyn Read>> {
        Ok(Box::new(fs::File::open(path)?))
    }

    fn read_link(&self, path: &str) -> io::Result<PathBuf> {
        fs::read_link(path)
    }

    fn numbers_in(&self, path: &str) -> Box<dyn Iterator<Item = u32>> {
        let entries = fs::read_dir(path).into_iter().flatten().flatten();
        Box::new(entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()))
    }

    fn status(&self, path: &str) -> io::Result<Status> {
        files::status_of(rustix::fs::CWD, path)
    }

    fn open_file(&self, path: &Path, lane: u64) -> Result<Box<dyn File>> {
        LiveFile::open(path.into(), lane)
    }

    fn open_folder(&self, path: &str) -> io::Result<Box<dyn Folder>> {
        Ok(Box::new(LiveFolder::open(path)?))
    }
}
