//! Replays samples and code changes in the order in which they happened.

use std::io;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, BorrowedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use stacktap_binary::Faults;
use stacktap_discovery::Discovery;
use stacktap_ebpf::shared::FLAG_STILL_BLOCKED;
use stacktap_ebpf::{Change, Clock, Control, Kernel, RawSample, Record, SampleRing, TableStore};

use crate::backlog::{Backlog, Work};
use crate::blocked::BlockedThread;
use crate::early::Lookout;
use crate::files::KEEP_OPEN;
use crate::gate::{Admission, Gate};
use crate::identity::Identity;
use crate::interval::{Batch, Interval};
use crate::losses::Losses;
use crate::probes::FollowerHandle;
use crate::processes::{Process, Processes};
use crate::scripts::Scripts;
use crate::timeline::Timeline;
use crate::traces::Traces;
use crate::unwinder::{Stack, Unwinder, Walked};
use crate::{GroupBy, Options, SECOND, Statistics, mapping_lists, procfs, start_up};

/// A sample that another CPU is still writing can hide later ones, so changes that no sample has
/// passed yet are held back this long.
const WATERMARK_LAG: u64 = SECOND / 100;
const RELEASE_PERIOD: u64 = SECOND / 5;
const SWEEP_PERIOD: u64 = 2 * SECOND;
const READING_BLOCKED_TIME: u64 = 5 * SECOND;
const PUBLISH_AFTER_MISSES: usize = 16;
const HOTPLUG_PERIOD: u64 = 2 * SECOND;

pub struct Engine {
    ring: SampleRing,
    control: Control,
    state: State,
    lookout: Lookout,
    interval_start: u64,
    watermark_lag: u64,
    next_release: u64,
    next_sweep: u64,
    next_hotplug: u64,
}

pub struct State {
    pub timeline: Timeline,
    pub tables: TableStore,
    pub processes: Processes,
    pub gate: Gate,
    pub unwinder: Unwinder,
    pub scripts: Scripts,
    pub traces: Traces,
    pub interval: Interval,
    pub losses: Losses,
    backlog: Backlog,
    with_threads: bool,
    has_been_throttled: bool,
    /// Whether the code that the kernel has generated is to be listed, since changes to it may have gone unreported.
    lacks_kernel_code: bool,
    /// The samples that stand for losses.
    loss_count: u64,
    /// The processes that missed during this drain.
    missed: Vec<u32>,
    miss_count: u64,
    excluded_count: u64,
    stack: Stack,
    /// How far the replay has got.
    replayed_until: u64,
    /// After this, the threads that were still blocked at the end get no user stacks.
    last_read_by: u64,
}

impl Engine {
    pub fn new(
        Kernel { samples, clocks, tables, exclusions, described, losses, control, .. }: Kernel,
        discovery: Arc<Discovery>,
        follower: Option<FollowerHandle>,
        options: &Options,
        faults: Faults,
        backlog: Backlog,
    ) -> Self {
        let timeline = Timeline::new(clocks);
        let now = timeline.clock.now();
        let mut state = State {
            unwinder: Unwinder::new(faults, timeline.clock, options.runtimes),
            scripts: Scripts::new(described, &options.runtimes),
            traces: Traces::default(),
            timeline,
            tables,
            processes: Processes::default(),
            interval: Interval::default(),
            with_threads: options.group_by == GroupBy::Thread,
            losses: Losses::new(losses, &options.kernel),
            backlog,
            has_been_throttled: false,
            lacks_kernel_code: false,
            loss_count: 0,
            missed: Vec::new(),
            miss_count: 0,
            excluded_count: 0,
            gate: Gate::new(discovery, exclusions),
            stack: Stack::default(),
            replayed_until: 0,
            last_read_by: 0,
        };
        // Named processes are read from /proc at once, while they are sure to be there.
        let targets = options.kernel.targets.as_ref();
        let named = targets.map_or(&[][..], |targets| &targets.pids);
        for &pid in named {
            state.processes.learn(pid, now, &mut state.timeline, &mut state.tables);
            state.traces.expect(pid, pid);
        }
        state.look_at_publishers();
        if options.kernel.script_stacks {
            let others = targets.is_none_or(|targets| targets.among_others).then(procfs::likely_interpreters);
            state.attach_ahead(named.iter().copied().chain(others.into_iter().flatten()), now);
        }
        Self {
            ring: samples,
            control,
            state,
            lookout: Lookout::new(follower, options.kernel.script_stacks),
            interval_start: now,
            watermark_lag: WATERMARK_LAG,
            next_release: now,
            next_sweep: now,
            next_hotplug: now + HOTPLUG_PERIOD,
        }
    }

    pub fn clock(&self) -> Clock {
        self.state.timeline.clock
    }

    /// Sleeps until a ring is filling or the time is up. Returns whether `stop` is readable.
    pub fn wait(&self, timeout: Duration, stop: BorrowedFd<'_>) -> io::Result<bool> {
        let timeout = self.lookout.patience(&self.state, self.clock().now()).min(timeout);
        let fds = [stop, self.ring.as_fd()].into_iter().chain(self.state.timeline.clocks.fds());
        let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        match poll(&mut fds, timeout.try_into().ok().as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(!fds[0].revents().is_empty()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// Replays all that has happened so far, or as much as the interval has room for.
    pub fn drain(&mut self) {
        let (clock, state) = (self.clock(), &mut self.state);
        state.timeline.refill();
        self.lookout.act(state, &self.control);
        let (now, unix_offset) = (clock.now(), clock.unix_offset());
        state.losses.refill(now);
        let flow = self.ring.drain(|record| {
            let mut is_caught_up = false;
            match record {
                Record::CgroupPath { key, path } => state.gate.cgroups.add_path(key, &path, now),
                Record::Description(description) => state.scripts.names.receive(description),
                Record::KernelSymbol(symbol) => state.unwinder.kernel.update(symbol),
                Record::Variable { pid, time, entry } => {
                    state.advance(time);
                    if let Some(process) = state.processes.get(pid) {
                        start_up::note_variable(process, time, entry, &state.gate.discovery);
                    }
                }
                Record::Sample(sample) => {
                    state.add(&sample, unix_offset);
                    is_caught_up = sample.header.time > now;
                }
            }
            if is_caught_up || state.interval.is_full() {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        if flow.is_continue() {
            state.advance(now.saturating_sub(self.watermark_lag));
        }
        state.publish();
        state.processes.pin_newcomers();
        state.look_at_publishers();
        self.lookout.act(state, &self.control);
        if state.interval.is_naming_due(state.replayed_until) || !state.unwinder.files.loans.is_empty() {
            state.send_new_addresses();
        }
        if std::mem::take(&mut state.lacks_kernel_code) {
            let _ = self.control.list_kernel_code();
        }

        if now >= self.next_release {
            self.next_release = now + RELEASE_PERIOD;
            state.processes.forget_ended(state.replayed_until, &mut state.tables);
            state.unwinder.files.close_idle(state.replayed_until);
        }
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP_PERIOD;
            state.processes.sweep(state.replayed_until, &mut state.tables);
            state.traces.sweep(&state.processes, &mut state.tables);
            state.scripts.names.sweep();
            state.scripts.jit_frames.v8_code.sweep(now);
            state.gate.sweep(state.replayed_until);
            state.unwinder.sweep(state.replayed_until, &mut state.tables);
        }
        if now >= self.next_hotplug {
            self.next_hotplug = now + HOTPLUG_PERIOD;
            state.timeline.follow_hotplug();
        }
    }

    pub fn control(&self) -> &Control {
        &self.control
    }

    pub fn sweep_soon(&mut self) {
        self.next_sweep = 0;
    }

    pub fn stop_sampling(&mut self) {
        (self.next_hotplug, self.watermark_lag) = (u64::MAX, 0);
        self.state.timeline.clocks.stop();
        self.control.stop();
        self.state.last_read_by = self.clock().now() + READING_BLOCKED_TIME;
    }

    pub fn is_full(&self) -> bool {
        self.state.interval.is_full()
    }

    /// For an interval that is full while the naming thread is behind. Returns how many samples are dropped.
    pub fn reduce_interval(&mut self) -> usize {
        self.state.interval.reduce_to_totals(self.clock().now().wrapping_add(self.clock().unix_offset()))
    }

    pub fn end_interval(&mut self) -> Batch {
        // The batch itself holds no file open.
        self.state.send_new_addresses();
        self.state.loss_count += std::mem::take(&mut self.state.interval.loss_count);
        let (now, offset) = (self.clock().now(), self.clock().unix_offset());
        let start = std::mem::replace(&mut self.interval_start, now);
        std::mem::take(&mut self.state.interval).finish(start.wrapping_add(offset)..now.wrapping_add(offset))
    }

    pub fn report(&mut self, statistics: &mut Statistics) {
        let counters = self.control.counters();
        statistics.excluded_in_kernel = counters.excluded;
        statistics.excluded += std::mem::take(&mut self.state.excluded_count);
        statistics.taken = counters.taken + self.state.loss_count + self.state.interval.loss_count;
        statistics.dropped_ring_full = counters.ring_full;
        (statistics.skipped_by_every, statistics.skipped_by_rate_limit) =
            (counters.skipped_by_every, counters.skipped_by_rate_limit);
        (statistics.lost_to_collisions, statistics.untracked_blocks) =
            (counters.collisions, counters.untracked_blocks);
        (statistics.skipped_by_cpu_limit, statistics.ebpf_nanos) =
            (counters.skipped_by_cpu_limit, counters.run_nanos);
        statistics.process_table_bytes = self.state.processes.size_bytes as u64;
        statistics.rescans = self.state.timeline.look_aheads;
        statistics.script_name_bytes = self.state.scripts.names.size_bytes() as u64;
        statistics.cut.clear();
        for (reason, count) in self.state.unwinder.cut_counts() {
            *statistics.cut.entry(reason).or_default() += count;
        }
        statistics.missed = self.state.miss_count;
        statistics.unwind_table_bytes = self.state.tables.allocated_bytes() as u64;
    }
}

impl State {
    fn advance(&mut self, time: u64) {
        while let Some(lost) = self.losses.next_until(time) {
            self.apply_changes(lost.header.time);
            self.add_loss(lost);
        }
        self.apply_changes(time);
    }

    fn apply_changes(&mut self, time: u64) {
        while let Some(event) = self.timeline.next_until(time) {
            match event.change {
                Change::KernelSymbol(symbol) => self.unwinder.kernel.update(symbol),
                Change::Throttled { cpu, since } => {
                    self.add_throttling(cpu, since..event.time);
                    if !std::mem::replace(&mut self.has_been_throttled, true) {
                        tracing::warn!(
                            "the kernel is skipping ticks, whose time shows as [lost: throttled]: lower the frequency, or raise kernel.perf_event_max_sample_rate"
                        );
                    }
                }
                Change::Lost { until } => {
                    self.unwinder.blind_spot = event.time..until;
                    self.unwinder.kernel.forget();
                    self.lacks_kernel_code = true;
                    self.processes.apply(event, &mut self.timeline, &mut self.tables);
                }
                _ => {
                    // A service that is stopped may be about to get a new program.
                    let is_service = |process: &Process| {
                        process.generation.is_some() && process.executed_at + KEEP_OPEN < event.time
                    };
                    if event.change == Change::Exit && self.processes.get(event.pid).is_some_and(is_service) {
                        self.interval.hasten_naming();
                    }
                    self.processes.apply(event, &mut self.timeline, &mut self.tables);
                }
            }
        }
        self.replayed_until = self.replayed_until.max(time);
    }

    /// Who a loss belongs to.
    pub fn identify(&mut self, sample: &RawSample<'_>) -> Rc<Identity> {
        let process = self.processes.sampled(sample.header, false, &mut self.timeline, &mut self.tables);
        start_up::learn(sample, &process.identity, &mut self.timeline, &self.gate.discovery);
        Rc::clone(&process.identity)
    }

    fn add(&mut self, sample: &RawSample<'_>, unix_offset: u64) {
        let header = sample.header;
        self.advance(header.time);
        let has_user_stack = sample.miss.is_some() || !sample.user_frames.is_empty();
        let (timeline, tables) = (&mut self.timeline, &mut self.tables);
        let process = self.processes.sampled(header, has_user_stack, timeline, tables);
        self.traces.note(header, process);
        let mut walked = Walked { tid: header.tid, now: header.time, process, timeline, tables };
        start_up::learn(sample, &walked.process.identity, walked.timeline, &self.gate.discovery);
        match self.gate.admits(header, &mut walked.process.identity) {
            Admission::ThisEvent => {}
            refusal => {
                self.excluded_count += 1;
                if matches!(refusal, Admission::NoEvent) {
                    self.tables.remove_mappings(header.pid);
                }
                return;
            }
        }
        let is_readable = header.has(FLAG_STILL_BLOCKED) && walked.timeline.clock.now() < self.last_read_by;
        let blocked = is_readable
            .then(|| BlockedThread::read(sample, &mut walked, &mut self.unwinder, &mut self.scripts.names))
            .flatten();
        let completed = blocked.as_ref().map(|thread| thread.complete(sample));
        let sample = completed.as_ref().unwrap_or(sample);
        self.scripts.learn(sample, &mut walked, &mut self.unwinder);
        self.unwinder.unwind(sample, &mut walked, &mut self.stack);
        self.scripts.learn(sample, &mut walked, &mut self.unwinder);
        self.scripts.merge(sample, &mut walked, &mut self.interval, &mut self.stack);
        self.unwinder.close(sample, &mut self.stack);
        let unix_nanos = header.time.wrapping_add(unix_offset);
        self.interval.add(header, unix_nanos, &process.identity, self.with_threads, &self.stack.frames);
        if let Some(link) = self.traces.link(sample, process, &mut self.tables) {
            self.interval.link_last(link);
        }
        self.losses.note_sample(header, &process.identity);
        // A frame makes its file count as mapped.
        self.stack.frames.clear();
        if self.unwinder.files.is_crowded() {
            self.send_new_addresses();
            self.unwinder.files.close_idlest();
        }
        if sample.miss.is_some() {
            self.miss_count += 1;
            self.missed.push(header.pid);
            // A burst of probes can keep a drain going, and stays on the miss path until this is done.
            if self.missed.len() >= PUBLISH_AFTER_MISSES {
                self.publish();
            }
        }
    }

    /// Has frames named while their files are open, and still hold the code that was sampled.
    fn send_new_addresses(&mut self) {
        let files = &mut self.unwinder.files;
        if !self.backlog.has_room_for_addresses() || !files.has_spare_descriptors() {
            return files.loans.clear();
        }
        let loans = files.loans.drain(..).map(Work::Lend);
        let addresses = Some(self.interval.take_new_addresses()).filter(|files| !files.is_empty());
        for work in loans.chain(addresses.map(Work::Learn)) {
            self.backlog.send(work);
        }
    }

    fn publish(&mut self) {
        self.missed.sort_unstable();
        self.missed.dedup();
        for process in self
            .missed
            .drain(..)
            .filter_map(|pid| self.processes.get(pid))
            .filter(|process| !process.is_gone())
        {
            mapping_lists::publish(process, self.replayed_until, &mut self.tables);
        }
    }
}
