//! The work that belongs to no one sample: before the first, around each drain, and on a timer.

use std::time::Duration;

use stacktap_ebpf::Targets;
use stacktap_host::ProcessMemory;
use stacktap_runtimes::may_hold_runtime;

use super::Engine;
use crate::SECOND;
use crate::aggregate::Work;
use crate::attach::{attach_to_running, executable_key, keep_configs_of_live_processes};
use crate::common::procfs;
use crate::files::NAMING_DELAY;
use crate::ingest::ProcessEvent;
use crate::probes::FollowerHandle;
use crate::processes::SampleContext;
use crate::unwind::publish_mappings;

const RELEASE_PERIOD: u64 = SECOND / 5;
const CLOSING_TIME: u64 = SECOND * 5 / 4;
const SWEEP_PERIOD: u64 = 2 * SECOND;
const HOTPLUG_PERIOD: u64 = 2 * SECOND;
/// Nothing wakes the engine for a program's libraries, which are mapped about this long after it starts.
const LINKING_TIME: u64 = SECOND / 200;
/// Of those that run when the agent starts.
const MAX_SEARCHED_PROCESSES: usize = 4096;
const MAX_PROGRAMS_AHEAD: usize = 16;

/// When each kind of work is next due.
pub struct Schedule {
    release: u64,
    sweep: u64,
    hotplug: u64,
    /// By then a new program has the libraries that probes wait for.
    linked: u64,
    /// Changes to the code that the kernel generates may have gone unreported.
    pub lacks_kernel_code: bool,
}

impl Schedule {
    pub fn starting_at(now: u64) -> Self {
        Self { release: now, sweep: now, hotplug: now + HOTPLUG_PERIOD, linked: 0, lacks_kernel_code: false }
    }
}

fn is_due(next: &mut u64, period: u64, now: u64) -> bool {
    (now >= *next).then(|| *next = now + period).is_some()
}

impl Engine {
    /// Reads the named processes while they are sure to be there, and attaches to one process of each
    /// interpreter without waiting for a sample.
    pub(super) fn meet_running_processes(&mut self, targets: Option<&Targets>) {
        let (host, now) = (self.host, self.host.now());
        let named = targets.map_or(&[][..], |targets| &targets.pids);
        for &pid in named {
            self.processes.learn(pid, now, &mut self.timeline, &mut self.tables);
            self.traces.expect(pid, pid);
        }
        self.look_at_publishers();
        if self.early_attacher.is_none() {
            return;
        }
        let others =
            targets.is_none_or(|targets| targets.among_others).then(|| procfs::likely_interpreters(host));
        let mut programs = Vec::new();
        for pid in named.iter().copied().chain(others.into_iter().flatten()).take(MAX_SEARCHED_PROCESSES) {
            let Some(key) = executable_key(host, pid).filter(|key| !programs.contains(key)) else { continue };
            self.processes.learn(pid, now, &mut self.timeline, &mut self.tables);
            let Self { processes, timeline, tables, locator, .. } = self;
            let Some(process) = processes.get_mut(pid) else { continue };
            attach_to_running(
                key,
                &mut SampleContext { tid: pid, time: now, process, timeline, tables, locator },
            );
            programs.push(key);
            if programs.len() == MAX_PROGRAMS_AHEAD {
                return;
            }
        }
    }

    /// How long the engine may sleep, if no ring fills.
    pub fn timeout(&self) -> Duration {
        let now = self.host.now();
        let linking = self.schedule.linked.checked_sub(now).map_or(Duration::MAX, Duration::from_nanos);
        let loading = self.early_attacher.as_ref().map_or(Duration::MAX, |early| early.timeout(now));
        let reading =
            self.memory.as_ref().map_or(Duration::MAX, |memory| Duration::from_nanos(memory.timeout(now)));
        let tasks = self.tasks_due.map_or(Duration::MAX, |due| Duration::from_nanos(due.saturating_sub(now)));
        self.attacher.timeout(now).min(linking).min(loading).min(reading).min(tasks)
    }

    /// False while the root and the files of a process that has ended may still have to be closed. Also after a
    /// library was loaded, since nothing would wake the engine for another at the same address.
    pub fn is_settled(&self) -> bool {
        self.replayed_until > self.processes.last_exit_or_load + CLOSING_TIME
    }

    /// Acts on what cannot wait for its turn in the timeline: a new process may need probes, or a walk
    /// configuration, before its first sample.
    pub(super) fn handle_urgent_events(&mut self) {
        let (host, now) = (self.host, self.host.now());
        let mut events = self.timeline.take_urgent();
        let has_exec = events.iter().any(|(_, event)| matches!(event, ProcessEvent::Exec));
        if has_exec && self.follower.as_ref().is_some_and(FollowerHandle::wants_libraries) {
            self.schedule.linked = now + LINKING_TIME;
        }
        let likely = |(pid, event): &(u32, ProcessEvent)| match event {
            ProcessEvent::Mapped(mmap) if may_hold_runtime(&mmap.path) => Some((*pid, mmap.clone())),
            _ => None,
        };
        let likely: Vec<_> = events.iter().filter_map(likely).collect();
        if has_exec
            || !likely.is_empty()
            || events.iter().any(|(_, event)| matches!(event, ProcessEvent::Fork))
        {
            self.census.call_for(now);
        }
        if let Some(follower) = &mut self.follower {
            follower.notify(&mut events);
        }
        if let Some(early) = &mut self.early_attacher {
            early.note_look(now);
            for (pid, mmap) in likely {
                let memory = ProcessMemory::of(host, pid);
                early.note_mapping(memory, mmap, &mut self.locator.files, &self.tables, &mut self.attacher);
            }
        }
        self.attacher.retry(host.now(), &mut self.tables);
    }

    pub(super) fn finish_drain(&mut self, now: u64) {
        self.publish_mappings();
        self.processes.pin_newcomers(self.host);
        self.look_at_publishers();
        self.find_go_programs(false);
        self.merger.close_files(&mut self.processes);
        self.handle_urgent_events();
        if self.interval.is_naming_due(self.replayed_until) || !self.locator.files.loans.is_empty() {
            self.send_new_addresses();
        }
        if std::mem::take(&mut self.schedule.lacks_kernel_code) {
            self.timeline.feed.list_kernel_code();
        }
        if is_due(&mut self.schedule.release, RELEASE_PERIOD, now) {
            self.processes.forget_ended(self.replayed_until, &mut self.tables);
            self.close_idle_files();
        }
        if is_due(&mut self.schedule.sweep, SWEEP_PERIOD, now) {
            self.sweep(now);
        }
        if !self.is_stopped && is_due(&mut self.schedule.hotplug, HOTPLUG_PERIOD, now) {
            self.timeline.follow_hotplug();
        }
    }

    fn close_idle_files(&mut self) {
        let idle = self.locator.files.idle(self.replayed_until);
        // Only a file that was sampled lately can still have addresses that wait for their names.
        if idle.iter().any(|(code, _)| self.interval.is_naming_due(code.used_at.get() + NAMING_DELAY)) {
            self.send_new_addresses();
        }
        idle.iter().filter(|(_, is_due)| *is_due).for_each(|(code, _)| code.release());
    }

    fn sweep(&mut self, now: u64) {
        let Self { processes, tables, replayed_until, .. } = self;
        processes.sweep(*replayed_until, tables);
        keep_configs_of_live_processes(processes, now, tables);
        self.traces.sweep(processes, now, tables);
        self.names.sweep();
        self.filter.sweep(*replayed_until);
        self.locator.files.sweep(*replayed_until, tables);
    }

    pub fn sweep_soon(&mut self) {
        self.schedule.sweep = 0;
    }

    /// Lets the kernel side walk the processes that have missed by itself.
    pub(super) fn publish_mappings(&mut self) {
        self.missed.sort_unstable();
        self.missed.dedup();
        let processes = self.missed.drain(..).filter_map(|pid| self.processes.get(pid));
        for process in processes.filter(|process| !process.is_gone()) {
            publish_mappings(process, self.replayed_until, &mut self.tables);
        }
    }

    /// Has frames named while their files are open, and still hold the code that was sampled.
    pub(super) fn send_new_addresses(&mut self) {
        let files = &mut self.locator.files;
        if !self.backlog.has_room_for_addresses() || !files.has_spare_descriptors() {
            return files.loans.clear();
        }
        let loans = files.loans.drain(..).map(Work::Lend);
        let addresses = Some(self.interval.take_new_addresses()).filter(|files| !files.is_empty());
        for work in loans.chain(addresses.map(Work::Learn)) {
            self.backlog.send(work);
        }
    }

    /// Reads what the processes that are due have published about themselves.
    fn look_at_publishers(&mut self) {
        while let Some((pid, tid)) = self.traces.next_due() {
            let Self { processes, timeline, tables, locator, .. } = self;
            let Some(process) = processes.get_mut(pid).filter(|process| !process.is_gone()) else { continue };
            if self.traces.look(&mut SampleContext {
                tid,
                time: self.host.now(),
                process,
                timeline,
                tables,
                locator,
            }) {
                self.filter.reconsider(pid);
                if let Some(published) = process.identity.subject().published {
                    timeline.note(pid, ProcessEvent::Published(published));
                }
            }
        }
    }
}
