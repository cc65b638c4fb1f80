//! Leads each sample through the stages. It is the only part that knows them all.

mod changes;
mod readings;
mod upkeep;

use std::ops::ControlFlow;
use std::rc::Rc;
use std::sync::Arc;

use stacktap_binary::Faults;
use stacktap_discovery::Discovery;
use stacktap_ebpf::abi::{FLAG_GO_HEAP, FLAG_STILL_BLOCKED};
use stacktap_ebpf::{KeySet, MemoryTables, RawSample, Record, TableStore};
use stacktap_host::Host;

use self::readings::NewPrograms;
use self::upkeep::Schedule;
use crate::aggregate::{Backlog, Batch, Interval, Throttling};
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
use crate::unwind::{BlockedThread, Markers, Stack, Unwinder};
use crate::{GroupBy, Options, SECOND, Statistics};

/// A sample that another CPU is still writing can hide later ones, so changes that no sample has
/// passed yet are held back this long.
const WATERMARK_LAG: u64 = SECOND / 100;
const READING_BLOCKED_TIME: u64 = 5 * SECOND;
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
    backlog: Backlog,

    follower: Option<FollowerHandle>,
    schedule: Schedule,
    new_programs: NewPrograms,
    counts: Counts,
    with_threads: bool,
    /// Owns the losses whose process is not known.
    nobody: Rc<Identity>,
    /// Kept here to be used again.
    stack: Stack,
    /// The processes that missed during this drain.
    missed: Vec<u32>,
    interval_start: u64,
    /// How far the timeline has got.
    replayed_until: u64,
    /// Once sampling has stopped: after this, the threads that were still blocked get no user stacks.
    read_blocked_until: Option<u64>,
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
            timeline: Timeline::new(host, parts.feed, parts.follower.is_some()),
            locator: Locator::new(Files::new(host, parts.faults, &options.runtimes)),
            processes: Processes::default(),
            filter: TargetFilter::new(parts.discovery, parts.exclusions),
            attacher: Attacher::default(),
            early_attacher: options.kernel.script_stacks.then(EarlyAttacher::default),
            names: ScriptNames::new(parts.described, &options.runtimes),
            unwinder: Unwinder::default(),
            merger: Merger::new(&options.runtimes),
            markers: Markers::default(),
            traces: Traces::default(),
            interval: Interval::default(),
            throttling: Throttling::new(&options.kernel),
            memory: Memory::new(host, parts.memory, options),
            backlog: parts.backlog,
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
            read_blocked_until: None,
        };
        engine.meet_running_processes(options.kernel.targets.as_ref());
        engine.find_go_programs(true);
        // What those have allocated so far is not to count.
        engine.memory.iter_mut().flat_map(|memory| &mut memory.go).for_each(GoHeaps::announce);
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
            if is_caught_up || self.interval.is_full() {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        });
        if flow.is_continue() {
            self.advance(now.saturating_sub(if self.read_blocked_until.is_some() {
                0
            } else {
                WATERMARK_LAG
            }));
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

        let Self { timeline, tables, locator, stack, .. } = self;
        let process = self.processes.sampled(header, sample.has_user_stack(), timeline, tables);
        start_up::learn(sample, &process.identity, timeline, &self.filter.discovery);
        // Also for a sample that the filter refuses: a published name may change that.
        self.traces.note(header, process);

        match self.filter.admits(header, &mut process.identity) {
            Admission::ThisEvent => {}
            refusal => {
                let memory = self.memory.as_mut().filter(|memory| memory.is_level(header.event));
                self.counts.excluded += u64::from(memory.is_none() && !header.has(FLAG_GO_HEAP));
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
        if let Some(memory) = memory.take_if(|_| header.has(FLAG_GO_HEAP)) {
            return memory.read_go_heap(header, context, &mut self.interval, &mut self.markers);
        }
        let is_blocked = header.has(FLAG_STILL_BLOCKED) && Some(self.host.now()) < self.read_blocked_until;
        let blocked = is_blocked.then(|| BlockedThread::read(sample, &mut self.names, context)).flatten();
        let completed = blocked.as_ref().map(|thread| thread.complete(sample));
        let sample = completed.as_ref().unwrap_or(sample);

        // Unwinding can take longer than the process has left, so its new code is read first. Unwinding may
        // also find a runtime whose code could not be read before.
        self.names.learn(sample, context);
        self.unwinder.unwind(sample, context, stack);
        self.names.learn(sample, context);
        self.merger.merge(sample, (&mut self.names, &mut self.attacher), context, stack);
        stack.frames.extend(stack.truncation.map(|truncation| self.markers.frame(truncation)));

        let link = self.traces.link(sample, context.process, context.tables);
        let identity = &context.process.identity;
        let first = self.interval.batch.samples.len();
        match memory {
            Some(memory) => memory.add(header, stack, context, &mut self.interval),
            None => self.interval.add(
                header,
                header.time.wrapping_add(unix_offset),
                identity,
                self.with_threads,
                stack,
            ),
        }
        link.inspect(|&link| self.interval.link_from(first, link));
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
        self.read_blocked_until = Some(self.host.now() + READING_BLOCKED_TIME);
    }

    pub fn is_full(&self) -> bool {
        self.interval.is_full()
    }

    /// For an interval that is full while the naming thread is behind. Returns how many samples are dropped.
    pub fn reduce_interval(&mut self) -> usize {
        self.interval.reduce_to_totals(self.host.unix_now())
    }

    pub fn end_interval(&mut self) -> Batch {
        // The batch itself holds no file open.
        self.send_new_addresses();
        self.counts.made += std::mem::take(&mut self.interval.made_count);
        let (now, offset) = (self.host.now(), self.host.unix_offset());
        let start = std::mem::replace(&mut self.interval_start, now);
        let next = self.interval.successor();
        let batch = std::mem::replace(&mut self.interval, next)
            .finish(start.wrapping_add(offset)..now.wrapping_add(offset));
        Batch { lasting_sites: self.memory.as_ref().map(Memory::lasting_sites).unwrap_or_default(), ..batch }
    }

    /// `taken_in_kernel` is how many samples the kernel side has begun.
    pub fn report(&mut self, taken_in_kernel: u64, statistics: &mut Statistics) {
        // The naming thread adds the samples of readings.
        let taken = taken_in_kernel + self.counts.made + self.interval.made_count;
        statistics.taken += taken.saturating_sub(self.counts.taken);
        self.counts.taken = taken.max(self.counts.taken);
        statistics.excluded += std::mem::take(&mut self.counts.excluded);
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
