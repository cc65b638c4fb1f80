//! Hears from the kernel side when a probed process forks, changes its cgroup or ends.

use std::os::fd::{AsFd, BorrowedFd};

use aya::Ebpf;
use aya::maps::{Array, HashMap, MapData, RingBuf};
use zerocopy::FromBytes;

use crate::Error;
use crate::abi::{PROBE_NEWS_BYTES, ProbeNews, ProbedProcess};
use crate::loader::typed_map;

/// With the ring's own header.
const RECORD_BYTES: usize = 8 + size_of::<ProbeNews>();

// SAFETY: the struct is integers with no padding.
unsafe impl aya::Pod for ProbedProcess {}

pub struct ProcessWatch {
    processes: HashMap<MapData, u32, ProbedProcess>,
    news: RingBuf<MapData>,
    targets: Array<MapData, u64>,
}

impl ProcessWatch {
    /// Takes its maps, so every program must have been loaded.
    pub(crate) fn new(ebpf: &mut Ebpf) -> Result<Self, Error> {
        Ok(Self {
            processes: typed_map(ebpf, "probed_processes")?,
            news: typed_map(ebpf, "probe_news")?,
            targets: typed_map(ebpf, "targets")?,
        })
    }

    /// Whether the user has named this process, or one that it descends from.
    pub fn is_named(&self, pid: u32) -> bool {
        self.targets.get(&(pid / 64), 0).is_ok_and(|word| word >> (pid % 64) & 1 != 0)
    }

    /// `thread` is the one that the probes hang on. False if there is no room.
    pub fn add(&mut self, pid: u32, thread: u32, calls_since: u64) -> bool {
        let process = ProbedProcess { calls_since, pid, padding: 0 };
        [pid, thread].iter().all(|id| self.processes.insert(id, process, 0).is_ok())
    }

    pub fn remove(&mut self, pid: u32, thread: u32) {
        for id in [pid, thread] {
            let _ = self.processes.remove(&id);
        }
    }

    /// Also says whether the ring may have overflowed.
    pub fn news(&mut self) -> (Vec<ProbeNews>, bool) {
        let capacity = PROBE_NEWS_BYTES as usize / RECORD_BYTES - 1;
        let next = || ProbeNews::read_from_bytes(&self.news.next()?).ok();
        let news: Vec<_> = std::iter::from_fn(next).take(capacity).collect();
        let was_full = news.len() == capacity;
        (news, was_full)
    }
}

impl AsFd for ProcessWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.news.as_fd()
    }
}
