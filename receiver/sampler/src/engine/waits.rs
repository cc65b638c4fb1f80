//! The engine's part in `off_cpu` and `await`: visiting threads and processes, and draining the ring meanwhile.

use std::rc::Rc;

use stacktap_ebpf::Visit;
use stacktap_ebpf::abi::SampleHeader;
use stacktap_model::Wait;
use stacktap_runtimes::waits::Cause;

use super::Engine;
use crate::processes::{Process, SampleContext};
use crate::{Purpose, SECOND};

/// For the stacks of the threads that have blocked since the last visit. The others then lack their user side.
const READING_TIME: u64 = 5 * SECOND;
/// In `run` that is one part in so many of the interval, but for the first.
const READING_SHARE: u64 = 20;
/// By then a new program has been mapped.
const MAPPING_TIME: u64 = SECOND / 1000;

/// When to look for processes that have tasks.
#[derive(Default)]
pub struct Census {
    due: Option<u64>,
    not_before: u64,
}

impl Census {
    /// For a process that may have tasks from this time on.
    pub fn call_for(&mut self, time: u64) {
        self.due = self.due.or(Some((time + MAPPING_TIME).max(self.not_before)));
    }
}

pub fn cause_of(header: &SampleHeader, process: &Process) -> Cause {
    let has_lock =
        || process.runtimes.instances.iter().any(|known| known.instance.is_global_lock(header.futex));
    match Cause::of(header) {
        Cause::Futex if has_lock() => Cause::Certain(Wait::Gil),
        cause => cause,
    }
}

impl Engine {
    pub(super) fn begin_waits(&mut self) {
        self.take_census();
        let now = self.host.now();
        if let Some(blocks) = &mut self.blocks {
            blocks.start_at(now);
            self.timeline.feed.note_booked_until(now);
            self.interval_start = now;
        }
    }

    fn drain_during(&mut self, visit: Option<Visit>) {
        let Some(mut visit) = visit else { return };
        self.is_visiting = true;
        // The last drain brings the blocks of the threads that have run before they could be read.
        while visit.go_on() {
            self.drain();
        }
        self.drain();
        self.is_visiting = false;
    }

    fn take_census(&mut self) {
        let began = self.host.now();
        self.census.due = None;
        self.drain_during(Rc::clone(&self.timeline.feed).visit_processes());
        self.tasks.iter_mut().for_each(|tasks| tasks.keep_announced_since(began, &mut self.interval));
        // Without a recording, a process that ends sooner is not worth a look.
        let (least, parts) = if self.purpose == Purpose::Continuous { (SECOND, 500) } else { (0, 20) };
        let spent = self.host.now() - began;
        self.census.not_before = began + (spent * parts).clamp(least, least * 10 + SECOND / 10);
        self.census.due = self.census.due.map(|due| due.max(self.census.not_before));
    }

    /// Reads the tasks of the processes whose turn it is.
    pub fn attend_to_tasks(&mut self) {
        let now = self.host.now();
        if self.tasks.is_some() && self.census.due.is_some_and(|due| due <= now) {
            self.take_census();
        }
        while let Some((_, pid)) = self.note_next_turn().filter(|&(due, _)| due <= now) {
            self.read_tasks(pid);
        }
    }

    fn note_next_turn(&mut self) -> Option<(u64, u32)> {
        let turn = self.tasks.as_mut()?.next_turn(self.host.now());
        self.tasks_due = turn.map(|(due, _)| due).into_iter().chain(self.census.due).min();
        turn
    }

    fn read_tasks(&mut self, pid: u32) {
        let Self { tasks: Some(tasks), processes, timeline, tables, locator, interval, .. } = self else {
            return;
        };
        let time = self.host.now();
        match processes.get_mut(pid) {
            Some(process) => tasks.read(
                &mut SampleContext { tid: pid, time, process, timeline, tables, locator },
                (interval, &mut self.markers, &mut self.traces),
            ),
            None => tasks.forget(pid, time, interval),
        }
    }

    /// Fixes the interval's end, and books all waits until then.
    pub fn book_waits(&mut self) {
        if self.blocks.is_none() && self.tasks.is_none() {
            return;
        }
        let end = self.host.now();
        if let Some(blocks) = &mut self.blocks {
            let is_routine = self.purpose == Purpose::Continuous && self.interval.batch.number > 0;
            let share = if is_routine {
                ((end - self.interval_start) / READING_SHARE).max(SECOND / 10)
            } else {
                u64::MAX
            };
            self.read_blocked_until = end + READING_TIME.min(share);
            blocks.begin_visit(end);
            self.drain_during(Rc::clone(&self.timeline.feed).visit_blocked_threads(end));
            self.blocks
                .iter_mut()
                .for_each(|blocks| blocks.book(&mut self.interval, self.host.unix_offset(), self.is_stopped));
            self.timeline.feed.note_booked_until(end);
        }
        for pid in self.tasks.as_ref().map(|tasks| tasks.unread(end, self.is_stopped)).unwrap_or_default() {
            self.read_tasks(pid);
        }
        if let Some(tasks) = &mut self.tasks {
            tasks.end_interval(end, self.is_stopped, &mut self.interval);
            // Cgroups, names and exclusions may have changed.
            self.census.call_for(end);
            self.note_next_turn();
        }
        self.interval.close_waits(end.wrapping_add(self.host.unix_offset()));
        self.interval_end = Some(end);
    }
}
