//! Leads each sample through the stages. It is the only part that knows them all.

mod changes;
mod readings;
mod upkeep;
mod waits;

use std::ops::ControlFlow;
use std::rc::Rc;
use std::sync::Arc;

use stacktap_binary::Faults;
use stacktap_discovery::Discovery;
use stacktap_ebpf::abi::{FLAG_ANNOUNCEMENT, FLAG_STILL_BLOCKED};
use stacktap_ebpf::{EventSource, KeySet, MemoryTables, RawSample, Record, TableStore};
use stacktap_host::Host;

use self::readings::NewPrograms;
use self::upkeep::Schedule;
use self::waits::Census;
use crate::aggregate::{Backlog, Batch, Interval, Throttling, Waiter};
use crate::attach::{Attacher, EarlyAttacher};
use crate::files::Files;
use crate::filter::{Admission, TargetFilter};
use crate::ingest::{Feed, Timeline};
use crate::memory::{GoHeaps, Memory};
use crate::merge::Merger;
use crate::probes::FollowerHandle;
use crate::processes::{Identity, Locator, Processes, SampleContext, start_up};
use crate::script_code::ScriptNames;
use crate::traces::Traces;
use crate::unwind::{BlockedThread, Markers, Stack, Truncation, Unwinder};
use crate::waits::{Blocks, Tasks};
use crate::{GroupBy, Options, Purpose, SECOND, Statistics};

/// A sample that another CPU is still writing can hide later ones, so changes that no sample has
/// passed yet are held back this long.
const WATERMARK_LAG: u64 = SECOND / 100;
const PUBLISH_AFTER_MISSES: usize = 16;

/// What an engine works with.
pub struct Parts {
    pub host: Host,
    pub feed: Rc<dyn Feed>,
    pub tables: TableStore,
    pub exclusions: KeySet,
    pub described: KeySet,
    pub memory: MemoryTables,
    pub discovery: Arc<Discovery>,
    pub follower: Option<FollowerHandle>,
    pub faults: Faults,
    pub backlog: Backlog,
}

pub struct Engine {
    host: Host,
    tables: TableStore,
    // The stages, in their order.
    timeline: Timeline,
    locator: Locator,
    processes: Processes,
    filter: TargetFilter,
    attacher: Attacher,
    early_attacher: Option<EarlyAttacher>,
    names: ScriptNames,
    unwinder: Unwinder,
    merger: Merger,
    markers: Markers,
    traces: Traces,
    interval: Interval,
    throttling: Throttling,
    memory: Option<Memory>,
    blocks: Option<Blocks>,
    tasks: Option<Tasks>,
    backlog: Backlog,

    follower: Option<FollowerHandle>,
    schedule: Schedule,
    new_programs: NewPrograms,
    census: Census,
    tasks_due: Option<u64>,
    counts: Counts,
    purpose: Purpose,
    with_threads: bool,
    /// Owns the losses whose process is not known.
    nobody: Rc<Identity>,
    /// Kept here to be used again.
    stack: Stack,
    /// The processes that missed during this drain.
    missed: Vec<u32>,
    interval_start: u64,
    /// Once waits have been booked until then.
    interval_end: Option<u64>,
    /// How far the timeline has got.
    replayed_until: u64,
    /// After this, the threads that are still blocked get no user stacks.
    read_blocked_until: u64,
    /// The interval cannot end meanwhile.
    is_visiting: bool,
    is_stopped: bool,
}

#[derive(Default)]
struct Counts {
    /// The samples that user space has made by itself, in the intervals that have ended.
    made: u64,
    /// As of the last report.
    taken: u64,
    misses: u64,
    /// Since the last report.
    excluded: u64,
    throttlings: u64,
}

impl Engine {
    pub fn new(parts: Parts, options: &Options) -> Self {
        let (host, now) = (parts.host, parts.host.now());
        let mut engine = Self {
            host,
            tables: parts.tables,
            timeline: Timeline::new(
                host,
                parts.feed,
                parts.follower.is_some() || options.kernel.index_of(&EventSource::Await).is_some(),
            ),
            locator: Locator::new(Files::new(host, parts.faults, &options.runtimes)),
            processes: Processes::default(),
            filter: TargetFilter::new(parts.discovery, parts.exclusions),
            attacher: Attacher::default(),
            early_attacher: options.kernel.script_stacks.then(EarlyAttacher::default),
            names: ScriptNames::new(parts.described, &options.runtimes),
            unwinder: Unwinder::default(),
            merger: Merger::new(&options.runtimes),
            markers: Markers::default(),
            traces: Traces::new(options),
            interval: Interval::default(),
            throttling: Throttling::new(&options.kernel),
            memory: Memory::new(host, parts.memory, options),
            blocks: Blocks::new(options),
            tasks: Tasks::new(host, options),
            backlog: parts.backlog,
            census: Census::default(),
            tasks_due: None,
            purpose: options.purpose,
            new_programs: NewPrograms::default(),
            follower: parts.follower,
            schedule: Schedule::starting_at(now),
            counts: Counts::default(),
            with_threads: options.group_by == GroupBy::Thread,
            nobody: Identity::nobody(),
            stack: Stack::default(),
            missed: Vec::new(),
            interval_start: now,
            replayed_until: 0,
            interval_end: None,
            read_blocked_until: u64::MAX,
            is_visiting: false,
            is_stopped: false,
        };
        engine.meet_running_processes(options.kernel.targets.as_ref());
        engine.find_go_programs(true);
        // What those have allocated so far is not to count.
        engine.memory.iter_mut().flat_map(|memory| &mut memory.go).for_each(GoHeaps::announce);
        engine.begin_waits();
        engine
    }

    /// Handles all that has happened so far, or as much as the interval has room for.
    pub fn drain(&mut self) {
        self.timeline.refill();
        self.handle_urgent_events();
        let (now, unix_offset) = (self.host.now(), self.host.unix_offset());
        self.timeline.refill_losses(now);
        let flow = Rc::clone(&self.timeline.feed).drain_records(&mut |record| {
            let is_caught_up = matches!(&record, Record::Sample(sample) if sample.header.time > now);
            // The wall clock may have been set between the start of the drain and a later sample.
            self.handle(record, now, if is_caught_up { self.host.unix_offset() } else { unix_offset });
            if is_caught_up || (self.interval.is_full() && !self.is_visiting) {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        if flow.is_continue() {
            self.advance(now.saturating_sub(if self.is_stopped { 0 } else { WATERMARK_LAG }));
        }
        self.finish_drain(now);
    }

    fn handle(&mut self, record: Record<'_>, now: u64, unix_offset: u64) {
        match record {
            Record::Sample(sample) => self.add_sample(&sample, unix_offset),
            Record::CgroupPath { key, path } => self.filter.cgroups.add_path(key, &path, now),
            Record::Description(description) => self.names.receive(description),
            Record::KernelSymbol(symbol) => self.unwinder.kernel.update(symbol),
            Record::OomKill { pid, time } => {
                self.memory.iter_mut().for_each(|memory| memory.note_kill(pid, time))
            }
            Record::Bucket { pid, time, address, words } => {
                self.advance(time);
                self.memory
                    .iter_mut()
                    .flat_map(|memory| &mut memory.go)
                    .for_each(|go| go.add_copy(pid, address, words));
            }
            Record::Variable { pid, time, entry } => {
                self.advance(time);
                if let Some(process) = self.processes.get(pid) {
                    start_up::note_variable(process, time, entry, &self.filter.discovery);
                }
            }
        }
    }

    /// The path of one sample.
    fn add_sample(&mut self, sample: &RawSample<'_>, unix_offset: u64) {
        let header = sample.header;
        self.advance(header.time);

        let is_block = self.blocks.as_ref().is_some_and(|blocks| blocks.event == header.event);
        let Self { timeline, tables, locator, stack, .. } = self;
        let process = self.processes.sampled(header, sample.has_user_stack(), timeline, tables);
        start_up::learn(sample, &process.identity, timeline, &self.filter.discovery);
        // Also for a sample that the filter refuses: a published name may change that.
        self.traces.note(header, process);

        match self.filter.admits(header, &mut process.identity) {
            Admission::ThisEvent => {}
            refusal => {
                let memory = self.memory.as_mut().filter(|memory| memory.is_level(header.event));
                let is_counted = memory.is_none() && !is_block && !header.has(FLAG_ANNOUNCEMENT);
                self.counts.excluded += u64::from(is_counted);
                memory.into_iter().for_each(|memory| memory.refuse(header));
                if matches!(refusal, Admission::NoEvent) {
                    tables.remove_mappings(header.pid);
                }
                return;
            }
        }

        let context =
            &mut SampleContext { tid: header.tid, time: header.time, process, timeline, tables, locator };
        let mut memory = self.memory.as_mut().filter(|memory| memory.has_event(header.event));
        if let Some(memory) = memory.take_if(|_| header.has(FLAG_ANNOUNCEMENT)) {
            return memory.read_go_heap(header, context, &mut self.interval, &mut self.markers);
        }
        if let Some(tasks) = self.tasks.as_mut().filter(|tasks| tasks.event == header.event) {
            return tasks.meet(header, context);
        }
        let is_lasting = header.has(FLAG_STILL_BLOCKED);
        if is_lasting && self.blocks.as_mut().is_some_and(|blocks| blocks.renew(header)) {
            return;
        }
        let is_read = is_lasting && self.host.now() < self.read_blocked_until;
        let blocked = is_read.then(|| BlockedThread::read(sample, &mut self.names, context));
        // A thread that has run has sent its block by itself.
        let Ok(blocked) = blocked.unwrap_or(Ok(None)) else { return };
        let completed = blocked.as_ref().map(|thread| thread.complete(sample));
        let sample = completed.as_ref().unwrap_or(sample);

        // Unwinding can take longer than the process has left, so its new code is read first. Unwinding may
        // also find a runtime whose code could not be read before.
        self.names.learn(sample, context);
        self.unwinder.unwind(sample, context, stack);
        self.names.learn(sample, context);
        self.merger.merge(sample, (&mut self.names, &mut self.attacher), context, stack);
        stack.frames.extend(stack.truncation.map(|truncation| self.markers.frame(truncation)));

        let request = self.traces.request(sample, context.process, context.tables);
        let (identity, first) = (&context.process.identity, self.interval.batch.samples.len());
        match (memory, self.blocks.as_mut().filter(|_| is_block)) {
            (Some(memory), _) => memory.add(header, stack, context, &mut self.interval),
            (_, Some(blocks)) => {
                let waiter = Waiter {
                    event: header.event,
                    identity: Rc::clone(identity),
                    thread: self.with_threads.then_some((header.tid, header.thread_name)),
                    site: self.interval.add_stack(stack, header.time),
                    cause: waits::cause_of(header, context.process),
                    request: request.clone().unwrap_or_default(),
                };
                let is_settled = (blocked.is_some() || sample.miss.is_none())
                    && !matches!(stack.truncation, Some(Truncation::Script(..)));
                blocks.add(header, waiter, is_settled, &mut self.interval);
            }
            _ => self.interval.add(
                header,
                header.time.wrapping_add(unix_offset),
                identity,
                self.with_threads,
                stack,
            ),
        }
        request.into_iter().for_each(|request| self.interval.mark_from(first, request));
        self.throttling.note_sample(header, identity);

        stack.clear();
        self.finish_sample(sample);
    }

    fn finish_sample(&mut self, sample: &RawSample<'_>) {
        if self.locator.files.is_crowded() {
            self.send_new_addresses();
            self.locator.files.close_idlest();
        }
        if sample.miss.is_some() {
            self.counts.misses += 1;
            self.missed.push(sample.header.pid);
            // A burst of probes can keep a drain going, and goes on missing until this is done.
            if self.missed.len() >= PUBLISH_AFTER_MISSES {
                self.publish_mappings();
            }
        }
    }

    /// The tables that the kernel side reads: the table store, and the keys of the code that it has described.
    pub fn kernel_tables(&self) -> (&TableStore, &KeySet) {
        (&self.tables, self.names.described())
    }

    /// For when the feed has been stopped.
    pub fn note_stop(&mut self) {
        self.is_stopped = true;
    }

    pub fn is_full(&self) -> bool {
        self.interval.is_full()
    }

    /// For an interval that is full while the naming thread is behind. Returns how many samples are dropped.
    pub fn reduce_interval(&mut self) -> usize {
        let now = self.host.unix_now();
        self.tasks.iter_mut().for_each(Tasks::give_up);
        self.interval.reduce_to_totals(now)
            + self.blocks.as_mut().map_or(0, |blocks| blocks.give_up(&mut self.interval, now))
    }

    pub fn end_interval(&mut self) -> Batch {
        // The batch itself holds no file open.
        self.send_new_addresses();
        self.counts.made += std::mem::take(&mut self.interval.made_count);
        let (now, offset) = (self.interval_end.unwrap_or_else(|| self.host.now()), self.host.unix_offset());
        // After the stop, further batches add no time.
        self.interval_end = self.interval_end.filter(|_| self.is_stopped);
        let start = std::mem::replace(&mut self.interval_start, now);
        let next = self.interval.successor();
        let batch = std::mem::replace(&mut self.interval, next)
            .finish(start.wrapping_add(offset)..now.wrapping_add(offset));
        let mut lasting_sites = self.memory.as_ref().map(Memory::lasting_sites).unwrap_or_default();
        lasting_sites.extend(self.blocks.iter().flat_map(Blocks::lasting_sites));
        lasting_sites.extend(self.tasks.iter().flat_map(Tasks::lasting_sites));
        Batch { lasting_sites, ..batch }
    }

    /// `taken_in_kernel` is how many samples the kernel side has begun.
    pub fn report(&mut self, taken_in_kernel: u64, statistics: &mut Statistics) {
        // The naming thread adds the samples of readings.
        let taken = taken_in_kernel + self.counts.made + self.interval.made_count;
        statistics.taken += taken.saturating_sub(self.counts.taken);
        self.counts.taken = taken.max(self.counts.taken);
        statistics.excluded += std::mem::take(&mut self.counts.excluded);
        statistics.unbooked = self.blocks.as_ref().map_or(0, Blocks::unbooked_count);
        statistics.missed = self.counts.misses;
        statistics.rescans = self.timeline.look_aheads;
        statistics.process_table_bytes = self.processes.size_bytes as u64;
        statistics.script_name_bytes = self.names.size_bytes() as u64;
        statistics.unwind_table_bytes = self.tables.allocated_bytes() as u64;
        statistics.truncated.clear();
        for (truncation, count) in self.markers.counts() {
            *statistics.truncated.entry(truncation.words()).or_default() += count;
        }
    }
}
