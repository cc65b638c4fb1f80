//! The time that tasks and goroutines spend suspended.

use std::rc::Rc;

use hashbrown::HashMap;
use stacktap_ebpf::EventSource;
use stacktap_ebpf::abi::SampleHeader;
use stacktap_host::{Host, ProcessMemory};
use stacktap_model::{FrameKind, Wait, clean_text};
use stacktap_runtimes::tasks::{Choice, Goroutines, Group, TaskFrame, TaskReader};
use stacktap_runtimes::waits::Cause;

use super::pace::{Pace, cost_of};
use super::slice_length;
use crate::aggregate::{Interval, Site, Slicing, Waiter};
use crate::attach::executable_key;
use crate::files::{Code, GoPrograms, ScriptAddress, Source};
use crate::processes::{Identity, SampleContext};
use crate::traces::Traces;
use crate::unwind::{Markers, Stack, Truncation};
use crate::{Options, Purpose, SECOND};

/// Of one process at one reading.
const MOST_TASKS: usize = 1024;
const MAX_NOTICES: usize = 64;
/// What the engine spends to wake up for a reading.
const WAKING_COST: u64 = SECOND / 25_000;
/// A recording is to show a single short wait. So its readings may take this long before they count against the
/// budget, and in return are never more frequent than this.
const FREE_COST: u64 = SECOND / 2500;
const SHORTEST_PERIOD: u64 = SECOND / 250;

pub struct Tasks {
    pub event: u32,
    host: Host,
    purpose: Purpose,
    period: u64,
    runtimes: stacktap_runtimes::Options,
    /// Those that have tasks, by PID.
    processes: HashMap<u32, Followed>,
    programs: GoPrograms<Option<Goroutines>>,
    /// What the frames of each kind of script point into.
    scripts: HashMap<FrameKind, Rc<Code>>,
    told: Vec<String>,
    /// Of the interval.
    start: u64,
}

struct Followed {
    /// Each is with a helper thread while that reads.
    readers: Vec<(FrameKind, Box<dyn TaskReader>)>,
    identity: Rc<Identity>,
    cgroup_key: u64,
    announced_at: u64,
    pace: Pace,
    /// What the last reading has found, each with its count, and from when that has yet to be booked.
    found: Vec<(Waiter, u64)>,
    unbooked_since: u64,
}

impl Tasks {
    /// `None` without the event.
    pub fn new(host: Host, options: &Options) -> Option<Self> {
        let event = options.kernel.index_of(&EventSource::Await)?;
        let period = options
            .kernel
            .period_nanos()
            .saturating_mul(options.kernel.events[event].every.unwrap_or(1))
            .clamp(SHORTEST_PERIOD, 3600 * SECOND);
        let (processes, programs, scripts, told) = Default::default();
        let (purpose, runtimes, start) = (options.purpose, options.runtimes.clone(), host.now());
        Some(Self {
            event: event as u32,
            host,
            purpose,
            period,
            runtimes,
            processes,
            programs,
            scripts,
            told,
            start,
        })
    }

    /// For the announcement of a process that the rules allow.
    pub fn meet(&mut self, header: &SampleHeader, context: &mut SampleContext<'_>) {
        let identity = Rc::clone(&context.process.identity);
        let (cgroup_key, announced_at) = (header.cgroup_key, header.time);
        if let Some(known) = self.processes.get_mut(&header.pid).filter(|known| !known.readers.is_empty()) {
            (known.identity, known.cgroup_key, known.announced_at) = (identity, cgroup_key, announced_at);
            return;
        }
        context.search_for_runtimes();
        let instances = context.process.runtimes.instances.iter();
        let of_runtimes = instances.filter_map(|known| {
            Some((known.language.frame_kind, known.instance.tasks(&self.runtimes).transpose()?))
        });
        let mut all: Vec<_> = of_runtimes.collect();
        all.extend(self.goroutines(context).map(|reader| (FrameKind::Go, reader)));
        let readers: Vec<_> = all
            .into_iter()
            .filter_map(|(kind, reader)| Some((kind, reader.map_err(|why| self.tell(&identity, why)).ok()?)))
            .collect();
        if readers.is_empty() {
            return;
        }
        // One whose readers have hung keeps its debt.
        let (pace, unbooked_since) = self.processes.remove(&header.pid).map_or_else(
            || {
                let (mut pace, now) = (Pace::default(), self.host.now());
                pace.begin_stratum(now, self.period, 1);
                (pace, now)
            },
            |known| (known.pace, known.unbooked_since),
        );
        let followed =
            Followed { readers, identity, cgroup_key, announced_at, pace, found: Vec::new(), unbooked_since };
        self.processes.insert(header.pid, followed);
    }

    fn goroutines(&mut self, context: &mut SampleContext<'_>) -> Option<Result<Box<dyn TaskReader>, String>> {
        let key = executable_key(self.host, context.process.identity.pid);
        let (key, opened) = (key.filter(|&key| !self.programs.is_other(key))?, context.program()?);
        let layout = self.programs.layout(key, opened.code.executable()?, Goroutines::of)?.clone();
        Some(
            layout
                .map(|layout| layout.in_process(opened.bias))
                .ok_or("its release of Go is not known".into()),
        )
    }

    fn tell(&mut self, identity: &Identity, why: String) {
        if self.told.len() < MAX_NOTICES && !self.told.contains(&why) {
            tracing::warn!(
                "the tasks of process {} ({}) cannot be read, since {why}",
                identity.pid,
                clean_text(&identity.name)
            );
            self.told.push(why);
        }
    }

    /// For a process that has ended, or has become another program.
    pub fn forget(&mut self, pid: u32, time: u64, interval: &mut Interval) {
        if let Some(mut followed) = self.processes.remove(&pid) {
            followed.book_until(time, self.slicing(), interval);
        }
    }

    /// The others have been excluded since.
    pub fn keep_announced_since(&mut self, time: u64, interval: &mut Interval) {
        let slicing = self.slicing();
        for (_, mut followed) in self.processes.extract_if(|_, followed| followed.announced_at < time) {
            followed.book_until(time, slicing, interval);
        }
    }

    /// When the next reading is due, and of which process.
    pub fn next_turn(&mut self, now: u64) -> Option<(u64, u32)> {
        let (sharers, period) = (self.processes.len() as u64, self.period);
        let next = |(&pid, Followed { pace, .. }): (&u32, &mut Followed)| {
            if pace.next_reading().is_none() {
                // Readings that the engine has come too late for cannot be made up.
                pace.begin_stratum(
                    pace.stratum.end,
                    period.max(now.saturating_sub(pace.stratum.end)),
                    sharers,
                );
            }
            Some((pace.next_reading()?, pid))
        };
        self.processes.iter_mut().filter(|_| self.purpose != Purpose::Dump).filter_map(next).min()
    }

    /// The processes whose present stratum ends with the interval, and has had no reading.
    pub fn unread(&self, end: u64, is_last: bool) -> Vec<u32> {
        let is_unread = |Followed { pace, .. }: &Followed| {
            pace.next_reading().is_some()
                && pace.stratum.start < end
                && (is_last || pace.ends_with(self.start..end))
        };
        self.processes.iter().filter(|(_, followed)| is_unread(followed)).map(|(&pid, _)| pid).collect()
    }

    pub fn read(
        &mut self,
        context: &mut SampleContext<'_>,
        (interval, markers, traces): (&mut Interval, &mut Markers, &mut Traces),
    ) {
        let (pid, began, slicing) = (context.process.identity.pid, self.host.now(), self.slicing());
        let used_before = self.host.thread_cpu_time();
        let free = if self.purpose == Purpose::Continuous {
            0
        } else {
            FREE_COST / self.processes.len().max(1) as u64
        };
        let Some(followed) = self.processes.get_mut(&pid) else { return };
        followed.book_until(followed.pace.stratum.start, slicing, interval);
        let most = if self.purpose == Purpose::Dump { usize::MAX } else { MOST_TASKS };
        let (mut readers, choice) =
            (std::mem::take(&mut followed.readers), Choice { most, chance: fastrand::usize(..) });
        let read = move |memory: ProcessMemory| {
            let used_before = memory.host.thread_cpu_time();
            let groups: Vec<_> = readers
                .iter_mut()
                .map(|(_, reader)| reader.read(memory, choice).or_else(|| reader.read(memory, choice)))
                .collect();
            (readers, groups, memory.host.thread_cpu_time() - used_before)
        };
        let (readers, groups, helper_time) = context.memory().within_deadline(read).unwrap_or_default();
        let has_failed = groups.is_empty() || groups.iter().any(Option::is_none);
        followed.found.clear();
        for ((kind, reader), groups) in readers.iter().zip(groups) {
            let script = self.scripts.entry(*kind).or_insert_with(|| Code::new(Source::Script(*kind)));
            for group in groups.into_iter().flatten() {
                let site = interval.add_stack(&stack_of(&group, script, context, markers), context.time);
                let identity = Rc::clone(&followed.identity);
                let span = group.span.as_deref().zip(reader.trace_config());
                let request = span.map(|(span, config)| {
                    traces.decode((span, &config, &[]), &identity, followed.cgroup_key, began)
                });
                let cause = if group.is_ready { Cause::Certain(Wait::Cpu) } else { Cause::Suspended };
                let waiter = Waiter {
                    event: self.event,
                    identity,
                    thread: None,
                    site,
                    cause,
                    request: request.unwrap_or_default(),
                };
                followed.found.push((waiter, group.count));
            }
        }
        followed.readers = readers;
        let cost = cost_of(helper_time + self.host.thread_cpu_time() - used_before, self.host.now() - began);
        followed.pace.note_reading((cost + WAKING_COST).saturating_sub(free));
        // A quick failure is that of a process that is ending.
        if has_failed && self.host.now() - began > SECOND / 2 {
            self.tell(&context.process.identity, "that takes too long".into());
        }
    }

    /// Every process that was [`Self::unread`] must have been read.
    pub fn end_interval(&mut self, end: u64, is_last: bool, interval: &mut Interval) {
        let (slicing, sharers) = (self.slicing(), self.processes.len() as u64);
        for followed in self.processes.values_mut() {
            if self.purpose == Purpose::Dump {
                followed.unbooked_since = end - 1;
            }
            if is_last || followed.pace.ends_with(self.start..end) {
                followed.book_until(end, slicing, interval);
                followed.found.clear();
                followed.pace.begin_stratum(end, self.period, sharers);
            } else {
                followed.book_until(end.min(followed.pace.stratum.start), slicing, interval);
            }
        }
        self.start = end;
    }

    pub fn lasting_sites(&self) -> impl Iterator<Item = Site> {
        self.processes.values().flat_map(|followed| followed.found.iter().map(|(waiter, _)| waiter.site))
    }

    /// For an interval that has given up its stacks.
    pub fn give_up(&mut self) {
        self.processes.values_mut().for_each(|followed| followed.found.clear());
    }

    fn slicing(&self) -> Slicing {
        Slicing {
            length: slice_length(self.purpose),
            unix_offset: self.host.unix_offset(),
            start: self.start,
            is_exact: false,
        }
    }
}

impl Followed {
    fn book_until(&mut self, time: u64, slicing: Slicing, interval: &mut Interval) {
        for (waiter, count) in &self.found {
            interval.add_wait(waiter, self.unbooked_since..time, *count, slicing);
        }
        self.unbooked_since = self.unbooked_since.max(time);
    }
}

fn stack_of(
    group: &Group,
    script: &Rc<Code>,
    context: &mut SampleContext<'_>,
    markers: &mut Markers,
) -> Stack {
    let (mut stack, mut place) = (Stack::default(), None);
    stack.truncation = (!group.is_whole).then_some(Truncation::UnreadableStack);
    for frame in &group.frames {
        match *frame {
            TaskFrame::Script(ref code, line) => {
                let index = stack.script_code.len() as u32;
                stack.script_code.push(code.clone());
                stack
                    .frames
                    .push((Rc::clone(script), ScriptAddress { name_of: index, file_of: index, line }.pack()));
            }
            TaskFrame::Native(address) if !stack.push_native(address, &mut place, context) => break,
            TaskFrame::Native(_) => {}
        }
    }
    stack.frames.extend(stack.truncation.map(|truncation| markers.frame(truncation)));
    stack
}
