//! Finds the Go programs, and turns their own heap profiles into `alloc` and `heap`.

use std::rc::Rc;

use hashbrown::{HashMap, HashSet};
use stacktap_ebpf::GoHeapList;
use stacktap_ebpf::abi::{FLAG_BUCKETS_SENT, Generation, SampleHeader};
use stacktap_memory::Share;
use stacktap_runtimes::memory::{Bucket, GoHeapLayout};

use super::holding::{Events, Holder, Holding};
use super::notices::Notices;
use crate::aggregate::{Interval, Site};
use crate::files::GoPrograms;
use crate::processes::SampleContext;
use crate::unwind::{Markers, Stack, Truncation};

/// Of one process, and of all together.
const MAX_BUCKETS: usize = 1 << 16;
const MAX_ALL_BUCKETS: usize = 1 << 19;
/// Of one reading.
const MAX_FRAMES: usize = 1 << 20;

pub struct GoHeaps {
    list: GoHeapList,
    events: Events,
    started_at: u64,
    processes: HashMap<u32, GoProcess>,
    programs: GoPrograms<Option<GoHeapLayout>>,
    /// Each event has a sample of its own for a process, and both may use one reading: its PID, rate and buckets.
    last_read: Option<(u32, u64, Vec<Bucket>)>,
}

struct GoProcess {
    /// `None` for a release that is not known.
    layout: Option<GoHeapLayout>,
    /// Once it has been announced.
    generation: Option<Generation>,
    /// By the address of the bucket: how many of its samples `alloc` has had. `None` before the first reading.
    reported: Option<HashMap<u64, u64>>,
    holdings: HashMap<u64, Holding>,
    /// What the kernel side has sent as the process ended.
    copied: Vec<Bucket>,
    was_announced: bool,
    has_ended: bool,
}

impl GoHeaps {
    pub fn new(list: GoHeapList, events: Events, now: u64) -> Self {
        Self {
            list,
            events,
            started_at: now,
            processes: HashMap::new(),
            programs: GoPrograms::default(),
            last_read: None,
        }
    }

    /// Whether a process of this executable needs [`Self::consider`].
    pub fn may_want(&self, pid: u32, key: u64) -> bool {
        !self.processes.contains_key(&pid) && !self.programs.is_other(key)
    }

    pub fn consider(&mut self, key: u64, context: &mut SampleContext<'_>) -> Option<()> {
        let opened = context.program()?;
        let layout = self.programs.layout(key, opened.code.executable()?, GoHeapLayout::of)?;
        let layout = layout.map(|layout| layout.in_process(opened.bias));
        let pid = context.process.identity.pid;
        let (reported, holdings, copied) = Default::default();
        let process = GoProcess {
            layout,
            generation: None,
            reported,
            holdings,
            copied,
            was_announced: true,
            has_ended: false,
        };
        self.list
            .add(pid, layout.map(|layout| layout.variables).unwrap_or_default())
            .then(|| drop(self.processes.insert(pid, process)))
    }

    /// Returns what it held, if it has ended by itself.
    pub fn forget(&mut self, pid: u32) -> Vec<Holding> {
        let Some(process) = self.processes.remove(&pid) else { return Vec::new() };
        self.list.remove(pid);
        process.holdings.into_values().filter(|_| process.has_ended).collect()
    }

    /// Has the ring bring a sample for each process, on which [`Self::read`] follows.
    pub fn announce(&mut self) {
        self.last_read = None;
        self.processes.values_mut().for_each(|process| process.was_announced = false);
        if !self.processes.is_empty() {
            let _ = self.list.announce();
        }
    }

    pub fn add_copy(&mut self, pid: u32, address: u64, words: &[u64]) {
        if let Some(GoProcess { layout: Some(layout), copied, .. }) = self.processes.get_mut(&pid) {
            copied.extend(layout.bucket(address, words));
        }
    }

    pub fn read(
        &mut self,
        header: &SampleHeader,
        context: &mut SampleContext<'_>,
        (interval, markers, notices): (&mut Interval, &mut Markers, &mut Notices),
    ) {
        let used: usize =
            self.processes.iter().filter(|(pid, _)| **pid != header.pid).map(|(_, other)| other.size()).sum();
        let Some(process) = self.processes.get_mut(&header.pid) else { return };
        if *process.generation.get_or_insert(header.generation) != header.generation {
            return drop(self.forget(header.pid));
        }
        let identity = Rc::clone(&context.process.identity);
        (process.was_announced, process.has_ended) = (true, header.has(FLAG_BUCKETS_SENT));
        let Some(layout) = process.layout else {
            return notices.of_go(&identity, "its release of Go is not known");
        };
        let room = MAX_BUCKETS.min(MAX_ALL_BUCKETS.saturating_sub(used));
        if !process.has_ended && self.last_read.as_ref().is_none_or(|read| read.0 != header.pid) {
            let frames = MAX_FRAMES.min(Share::Batches.bytes() / 4 / size_of::<u64>());
            let read = context.memory().within_deadline(move |memory| layout.read(memory, room, frames));
            self.last_read = read.ok().flatten().map(|(rate, buckets, is_whole)| {
                if !is_whole {
                    notices.of_go(&identity, "only the newest part of its heap profile fits");
                }
                (header.pid, rate, buckets)
            });
        }
        let (rate, buckets) = match &self.last_read {
            _ if process.has_ended => (&header.detail, &process.copied),
            Some((_, rate, buckets)) => (rate, buckets),
            None => return,
        };
        if *rate == 0 {
            return notices.of_go(
                &identity,
                "its heap profile is off, as it is in a Go program that does not import runtime/pprof",
            );
        }

        let is_heap = Some(header.event) == self.events.heap;
        let is_older = header.generation.start_time.max(context.process.executed_at) < self.started_at;
        let is_baseline = !is_heap && is_older && process.reported.is_none();
        let unix_nanos = header.time.wrapping_add(context.host().unix_offset());
        if is_heap && !process.has_ended {
            process.holdings.clear();
        }
        if let Some(reported) =
            process.reported.as_mut().filter(|all| all.len() >= MAX_BUCKETS && !process.has_ended)
        {
            let newest: HashSet<_> = buckets.iter().map(|bucket| bucket.address).collect();
            reported.retain(|address, _| newest.contains(address));
        }
        for bucket in buckets {
            let samples = if is_heap {
                process.holdings.remove(&bucket.address);
                bucket.live
            } else {
                let reported = process.reported.get_or_insert_default();
                // The runtime moves counts between its cycles while they are read, so a total can seem to fall.
                let known = reported.entry(bucket.address).or_default();
                bucket.sampled.saturating_sub(std::mem::replace(known, bucket.sampled.max(*known))) as f64
            };
            let objects = bucket.scale(samples, *rate);
            if objects.bytes == 0 || is_baseline {
                continue;
            }
            let site = site_of(bucket, context, interval, markers);
            let holding = Holding {
                holder: Holder { event: header.event, identity: Rc::clone(&identity), thread: None, site },
                objects,
            };
            if is_heap {
                process.holdings.insert(bucket.address, holding);
            } else {
                let before = interval.batch.samples.len();
                self.events.add(&holding, unix_nanos, interval);
                interval.made_count += (interval.batch.samples.len() - before) as u64;
            }
        }
        if !is_heap {
            process.reported.get_or_insert_default();
        }
    }

    /// Each with whether it has ended. One that was not announced may have been excluded, or missed by a full ring.
    pub fn states(&self, is_running: impl Fn(u32) -> bool) -> Vec<(u32, bool)> {
        let state = |(&pid, process): (&u32, &GoProcess)| {
            (pid, process.has_ended || !(process.was_announced || is_running(pid)))
        };
        self.processes.iter().map(state).collect()
    }

    pub fn holdings_of(&self, pid: u32) -> impl Iterator<Item = Holding> {
        self.processes.get(&pid).into_iter().flat_map(|process| process.holdings.values().cloned())
    }

    pub fn end_reading(&mut self) {
        self.last_read = None;
    }

    pub fn sites(&self) -> impl Iterator<Item = Site> {
        self.processes
            .values()
            .flat_map(|process| process.holdings.values().map(|holding| holding.holder.site))
    }
}

impl GoProcess {
    fn size(&self) -> usize {
        self.holdings.len().max(self.reported.as_ref().map_or(0, HashMap::len))
    }
}

fn site_of(
    bucket: &Bucket,
    context: &mut SampleContext<'_>,
    interval: &mut Interval,
    markers: &mut Markers,
) -> Site {
    let (mut stack, mut place) = (Stack::default(), None);
    stack.truncation = bucket.is_cut.then_some(Truncation::TooDeep);
    for address in bucket.return_addresses.iter().map(|address| address.wrapping_sub(1)) {
        if !stack.push_native(address, &mut place, context) {
            break;
        }
    }
    stack.frames.extend(stack.truncation.map(|truncation| markers.frame(truncation)));
    let site = interval.add_stack(&stack, context.time);
    interval.batch.requests.insert(site.stack);
    site
}
