//! Merges the per-CPU streams of code changes into one, ordered by time.

use std::collections::VecDeque;
use std::sync::Arc;

use stacktap_discovery::Published;
use stacktap_ebpf::{Change, Clock, CpuClocks, Event, Mmap};
use stacktap_memory::Share;

use crate::procfs;

const MAX_NOTICES: usize = 4096;
/// Beyond what may wait, changes are treated as if the kernel had lost them.
const PENDING: std::ops::Range<usize> = 8192..262_144;
const EVENT_BYTES: usize = 256;
const NEXT_FEW: usize = 128;

pub enum Notice {
    Exec,
    Fork,
    Exit,
    Mapped(Mmap),
    Published(Arc<Published>),
    /// Of any process, there may have been some that were missed.
    Lost,
}

pub struct Timeline {
    pub clocks: CpuClocks,
    pub clock: Clock,
    pending: VecDeque<Event>,
    /// What cannot wait for its turn, as soon as it has been read.
    pub notices: Vec<(u32, Notice)>,
    /// Otherwise only the mappings of likely interpreters are noticed.
    pub notices_all: bool,
    /// The processes whose perf maps are open until the end of this drain.
    pub with_open_maps: Vec<u32>,
    /// Every event before this time has been read.
    complete_until: u64,
    /// Calls of [`Self::future_of`]: one for each look at /proc.
    pub look_aheads: u64,
}

impl Timeline {
    pub fn new(clocks: CpuClocks) -> Self {
        Self {
            clocks,
            clock: Clock::default(),
            pending: VecDeque::new(),
            notices: Vec::new(),
            notices_all: true,
            with_open_maps: Vec::new(),
            complete_until: 0,
            look_aheads: 0,
        }
    }

    pub fn refill(&mut self) {
        self.complete_until = self.clock.now();
        let room = (Share::Processes.bytes() / EVENT_BYTES).clamp(PENDING.start, PENDING.end);
        let mut first_dropped = u64::MAX;
        self.clocks.drain(self.clock, |event| {
            if self.pending.len() >= room {
                first_dropped = first_dropped.min(event.time);
                return;
            }
            let notice = match &event.change {
                _ if self.notices.len() > MAX_NOTICES => None,
                _ if self.notices.len() == MAX_NOTICES => Some(Notice::Lost),
                Change::Mmap(mmap) if procfs::may_be_interpreter(&mmap.path) => {
                    Some(Notice::Mapped(mmap.clone()))
                }
                _ if !self.notices_all => None,
                Change::Mmap(mmap) if mmap.file.inode != 0 => Some(Notice::Mapped(mmap.clone())),
                Change::Exec { .. } => Some(Notice::Exec),
                Change::Fork { .. } => Some(Notice::Fork),
                Change::Exit => Some(Notice::Exit),
                Change::Lost { .. } => Some(Notice::Lost),
                _ => None,
            };
            self.notices.extend(notice.map(|notice| (event.pid, notice)));
            self.pending.push_back(event);
        });
        if first_dropped != u64::MAX {
            let change = Change::Lost { until: self.clock.now() };
            self.pending.push_back(Event { time: first_dropped, pid: 0, change });
            self.note(0, Notice::Lost);
        }
        self.pending.make_contiguous().sort_by_key(|event| event.time);
    }

    pub fn note(&mut self, pid: u32, notice: Notice) {
        if self.notices_all && self.notices.len() <= MAX_NOTICES {
            self.notices.push((pid, if self.notices.len() == MAX_NOTICES { Notice::Lost } else { notice }));
        }
    }

    pub fn follow_hotplug(&mut self) {
        match self.clocks.follow_hotplug() {
            Ok(false) => {}
            Ok(true) => {
                let time = self.clock.now();
                self.pending.push_back(Event { time, pid: 0, change: Change::Lost { until: time } });
                self.note(0, Notice::Lost);
            }
            Err(error) => tracing::debug!("a CPU that came online is not sampled yet: {error}"),
        }
    }

    /// The next event that happened by `time`.
    pub fn next_until(&mut self, time: u64) -> Option<Event> {
        if time > self.complete_until {
            self.refill();
        }
        self.pending.pop_front_if(|event| event.time <= time)
    }

    /// Whether a process's exit is among the next few events, so that /proc has nothing of it.
    pub fn is_about_to_end(&self, pid: u32) -> bool {
        self.pending.iter().take(NEXT_FEW).any(|event| event.pid == pid && event.change == Change::Exit)
    }

    /// Whether a PID is, or may be, another program's by now than at the event being handled.
    pub fn will_replace(&mut self, pid: u32) -> bool {
        self.future_of(pid).any(|event| {
            matches!(event.change, Change::Exec { .. } | Change::Fork { .. } | Change::Lost { .. })
        })
    }

    /// What has, or may have, happened to a process between the event being handled and now.
    pub fn future_of(&mut self, pid: u32) -> impl Iterator<Item = &Event> {
        self.look_aheads += 1;
        self.refill();
        self.pending
            .iter()
            .filter(move |event| event.pid == pid || matches!(event.change, Change::Lost { .. }))
    }
}
