//! Merges the per-CPU streams of code changes into one, ordered by time.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use stacktap_discovery::Published;
use stacktap_ebpf::abi::LOSS_RING_FULL;
use stacktap_ebpf::{Change, Event, Lost, Mmap};
use stacktap_host::Host;
use stacktap_memory::Share;
use stacktap_runtimes::may_hold_runtime;

use super::Feed;

const MAX_URGENT: usize = 4096;
/// Beyond what may wait, changes are treated as if the kernel had lost them.
const PENDING: std::ops::Range<usize> = 8192..262_144;
const EVENT_BYTES: usize = 256;
const NEXT_FEW: usize = 128;

/// What has happened to a process, for those who must hear of it before its turn in the timeline.
pub enum ProcessEvent {
    Exec,
    Fork,
    Exit,
    Mapped(Mmap),
    Published(Arc<Published>),
    /// Of any process, there may have been some that were missed.
    Lost,
}

pub struct Timeline {
    pub host: Host,
    pub feed: Rc<dyn Feed>,
    pending: VecDeque<Event>,
    /// Those whose time has not been reached yet, the latest first.
    losses: Vec<Lost>,
    urgent: Vec<(u32, ProcessEvent)>,
    /// Otherwise only the mappings of likely runtimes are urgent.
    is_all_urgent: bool,
    /// Every event before this time has been read.
    complete_until: u64,
    /// Calls of [`Self::future_of`]: one for each look at /proc.
    pub look_aheads: u64,
}

impl Timeline {
    pub fn new(host: Host, feed: Rc<dyn Feed>, is_all_urgent: bool) -> Self {
        let (pending, losses, urgent) = Default::default();
        Self { host, feed, pending, losses, urgent, is_all_urgent, complete_until: 0, look_aheads: 0 }
    }

    pub fn refill(&mut self) {
        self.complete_until = self.host.now();
        let room = (Share::Processes.bytes() / EVENT_BYTES).clamp(PENDING.start, PENDING.end);
        let mut first_dropped = u64::MAX;
        self.feed.drain_changes(&mut |event| {
            if self.pending.len() >= room {
                first_dropped = first_dropped.min(event.time);
                return;
            }
            let urgent = match &event.change {
                _ if self.urgent.len() > MAX_URGENT => None,
                _ if self.urgent.len() == MAX_URGENT => Some(ProcessEvent::Lost),
                Change::Mmap(mmap) if may_hold_runtime(&mmap.path) => {
                    Some(ProcessEvent::Mapped(mmap.clone()))
                }
                _ if !self.is_all_urgent => None,
                Change::Mmap(mmap) if mmap.file.inode != 0 => Some(ProcessEvent::Mapped(mmap.clone())),
                Change::Exec { .. } => Some(ProcessEvent::Exec),
                Change::Fork { .. } => Some(ProcessEvent::Fork),
                Change::Exit => Some(ProcessEvent::Exit),
                Change::Lost { .. } => Some(ProcessEvent::Lost),
                _ => None,
            };
            self.urgent.extend(urgent.map(|urgent| (event.pid, urgent)));
            self.pending.push_back(event);
        });
        if first_dropped != u64::MAX {
            let change = Change::Lost { until: self.host.now() };
            self.pending.push_back(Event { time: first_dropped, pid: 0, change });
            self.note(0, ProcessEvent::Lost);
        }
        self.pending.make_contiguous().sort_by_key(|event| event.time);
    }

    pub fn note(&mut self, pid: u32, urgent: ProcessEvent) {
        if self.is_all_urgent && self.urgent.len() <= MAX_URGENT {
            self.urgent
                .push((pid, if self.urgent.len() == MAX_URGENT { ProcessEvent::Lost } else { urgent }));
        }
    }

    /// The urgent events that have been read, of the processes that may be sampled.
    pub fn take_urgent(&mut self) -> Vec<(u32, ProcessEvent)> {
        self.urgent.retain(|(pid, event)| matches!(event, ProcessEvent::Lost) || self.feed.may_sample(*pid));
        std::mem::take(&mut self.urgent)
    }

    /// What happened on a CPU before it was sampled has gone unreported.
    pub fn follow_hotplug(&mut self) {
        if self.feed.follow_hotplug() {
            let time = self.host.now();
            self.pending.push_back(Event { time, pid: 0, change: Change::Lost { until: time } });
            self.note(0, ProcessEvent::Lost);
        }
    }

    pub fn refill_losses(&mut self, now: u64) {
        self.losses.extend(self.feed.take_losses(now));
        self.losses.sort_by_key(|lost| std::cmp::Reverse(lost.header.time));
    }

    /// The next loss that happened by `time`.
    pub fn next_loss_until(&mut self, time: u64) -> Option<Lost> {
        self.losses.pop_if(|lost| lost.header.time <= time)
    }

    /// Whether samples of about this time have found the ring full.
    pub fn is_overflowing(&self) -> bool {
        self.losses.iter().any(|lost| lost.reason == LOSS_RING_FULL)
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
