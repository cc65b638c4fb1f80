//! Follows what is allocated and still in use, and takes readings of it.
//!
//! A sample of `heap` or `resident` only gives a stack. Whether its memory is still in use is in a table of the
//! kernel side, or in Go's own profile. A reading puts all of that into the interval, under one time.

mod go_heaps;
mod holding;
mod ledger;
mod moved;
mod notices;

use std::rc::Rc;

use hashbrown::{HashMap, HashSet};
use stacktap_ebpf::abi::{LiveRecord, SampleHeader};
use stacktap_ebpf::{LiveTable, MemoryTables};
use stacktap_host::Host;
use stacktap_model::clean_text;
use stacktap_runtimes::memory::Objects;

pub use self::go_heaps::GoHeaps;
use self::holding::{Events, Holder, Holding, Sums, objects_in};
use self::ledger::{Ledger, Sweep};
use self::notices::Notices;
use crate::aggregate::{Interval, LossReason, Site};
use crate::processes::{Identity, SampleContext};
use crate::unwind::{Markers, Stack};
use crate::{GroupBy, Options, SECOND};

/// By then a victim has sent Go's buckets, and the others of its cgroup have been killed too.
const VICTIM_DELAY: u64 = SECOND / 10;
const VICTIM_READINGS_APART: u64 = SECOND;
const MAX_VICTIMS: usize = 4096;
const SWEEPS_APART: u64 = SECOND / 20;
/// A recording takes readings this often at first, and then each time that it has grown by one part in so many.
const FIRST_READINGS_APART: u64 = SECOND / 2;
const READING_GROWTH: u64 = 20;
/// The history has times to the millisecond, and must not take two readings for one.
const READINGS_APART: u64 = SECOND / 500;
const MAX_REMAINS: usize = 1 << 17;

/// Why the tables are looked at.
#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    /// Only to make room in them.
    Sweep,
    Reading,
    /// The interval is to end after it.
    Kill,
    Last,
}

pub struct Memory {
    pub go: Option<GoHeaps>,
    host: Host,
    events: Events,
    table: Option<LiveTable>,
    ledger: Ledger,
    notices: Notices,
    is_recording: bool,
    with_threads: bool,
    /// When each was killed.
    victims: HashMap<u32, u64>,
    /// What the processes of a recording held when they ended.
    remains: Sums,
    /// For each level, a holder of the last reading if that had any.
    last_holders: HashMap<u32, Holder>,
    started_at: u64,
    swept_at: u64,
    read_at: u64,
    next_victims: u64,
}

impl Memory {
    /// `None` without a memory event.
    pub fn new(host: Host, MemoryTables { live, go_heaps }: MemoryTables, options: &Options) -> Option<Self> {
        let (events, now) = (Events::of(options), host.now());
        (live.is_some() || go_heaps.is_some()).then(|| Self {
            go: go_heaps.map(|list| GoHeaps::new(list, events, now)),
            host,
            events,
            table: live,
            ledger: Ledger::default(),
            notices: Notices::new(events, options.kernel.memory.traps_malloc),
            is_recording: options.kernel.memory.is_recording,
            with_threads: options.group_by == GroupBy::Thread,
            victims: HashMap::new(),
            remains: Sums::default(),
            last_holders: HashMap::new(),
            started_at: now,
            swept_at: now,
            read_at: now,
            next_victims: 0,
        })
    }

    pub fn is_level(&self, event: u32) -> bool {
        self.events.is_level(event)
    }

    pub fn has_event(&self, event: u32) -> bool {
        self.is_level(event) || Some(event) == self.events.alloc
    }

    /// For a sample of one of the memory events.
    pub fn add(
        &mut self,
        header: &SampleHeader,
        stack: &mut Stack,
        context: &SampleContext<'_>,
        interval: &mut Interval,
    ) {
        let is_request = Some(header.event) != self.events.resident;
        if is_request && stack.user.len() > 1 {
            // It is the allocator's own.
            stack.frames.remove(0);
            self.notices.of_runtimes(context);
        }
        let (site, identity) = (interval.add_stack(stack, header.time), Rc::clone(&context.process.identity));
        interval.batch.requests.extend(is_request.then_some(site.stack));
        let holder = Holder {
            event: header.event,
            identity,
            thread: self.with_threads.then_some((header.tid, header.thread_name)),
            site,
        };
        if self.is_level(header.event) {
            return self.ledger.add((header.pid, header.detail), Some(holder));
        }
        let objects = Objects {
            count: objects_in(header.value, header.detail, header.time).max(1),
            bytes: header.value,
        };
        self.events.add(
            &Holding { holder, objects },
            header.time.wrapping_add(self.host.unix_offset()),
            interval,
        );
        interval.made_count += 1;
    }

    pub fn read_go_heap(
        &mut self,
        header: &SampleHeader,
        context: &mut SampleContext<'_>,
        interval: &mut Interval,
        markers: &mut Markers,
    ) {
        if let Some(go) = &mut self.go {
            go.read(header, context, (interval, markers, &mut self.notices));
        }
    }

    /// For a sample of a level that the filter has refused.
    pub fn refuse(&mut self, header: &SampleHeader) {
        self.ledger.add((header.pid, header.detail), None);
    }

    /// The PID has become another program's: by exec, or else because it was free.
    pub fn note_new_program(&mut self, pid: u32, time: u64, is_exec: bool) {
        let held = self.go.as_mut().map(|go| go.forget(pid)).unwrap_or_default();
        if !is_exec {
            self.keep_remains(held);
        } else if self.is_recording {
            self.ledger.execs.insert(pid, time);
        }
    }

    pub fn note_kill(&mut self, pid: u32, time: u64) {
        if self.victims.len() < MAX_VICTIMS {
            self.victims.entry(pid).or_insert(time);
        }
    }

    fn victims_due_at(&self) -> Option<u64> {
        self.victims.values().min().map(|time| (time + VICTIM_DELAY).max(self.next_victims))
    }

    /// How long the engine may sleep, in nanoseconds.
    pub fn timeout(&self, now: u64) -> u64 {
        self.victims_due_at().map_or(u64::MAX, |time| time.saturating_sub(now))
    }

    /// What is due before the interval's own end.
    pub fn due(&self, now: u64) -> Option<Occasion> {
        let is_crowded = |table: &LiveTable| {
            table.used() > table.capacity / 16 * 9 || self.ledger.len() > 2 * table.capacity
        };
        if self.victims_due_at().is_some_and(|time| time <= now) {
            Some(Occasion::Kill)
        } else if self.is_recording
            && now.saturating_sub(self.read_at)
                >= FIRST_READINGS_APART.max((now - self.started_at) / READING_GROWTH)
        {
            Some(Occasion::Reading)
        } else {
            (now - self.swept_at >= SWEEPS_APART && self.table.as_ref().is_some_and(is_crowded))
                .then_some(Occasion::Sweep)
        }
    }

    pub fn is_recording(&self) -> bool {
        self.is_recording
    }

    /// The ring must be drained between this and [`Self::finish_look`].
    pub fn begin_look(&mut self, occasion: Occasion) -> Option<(u64, Vec<LiveRecord>)> {
        if let Some(go) = self.go.as_mut().filter(|_| occasion != Occasion::Sweep) {
            go.announce();
        }
        let records = self.table.as_mut().map(|table| {
            table.read().inspect_err(|error| tracing::warn!("cannot read which memory is in use: {error}"))
        });
        // Taken for empty, a table that cannot be read would have the ledger drop every stack.
        Some((self.host.now(), records.transpose().ok()?.unwrap_or_default()))
    }

    /// Returns whether the reading has a process that was killed.
    pub fn finish_look(
        &mut self,
        (time, records): (u64, Vec<LiveRecord>),
        occasion: Occasion,
        interval: &mut Interval,
    ) -> bool {
        let is_due = |killed_at: u64| {
            occasion == Occasion::Last || (occasion != Occasion::Sweep && killed_at + VICTIM_DELAY <= time)
        };
        let victims: HashMap<_, _> =
            self.victims.iter().map(|(&pid, &killed_at)| (pid, is_due(killed_at))).collect();
        let sweep = Sweep {
            time,
            capacity: self.table.as_ref().map_or(0, |table| table.capacity),
            is_recording: self.is_recording,
            is_last: occasion == Occasion::Last,
            victims: &victims,
            moved_and_present: &moved::still_present(self.host, &records, self.events.resident),
        };
        let nobody = Identity::nobody();
        let mut found = self.ledger.sweep(&records, self.events.resident, &sweep, |identity, event| Holder {
            event,
            identity: Rc::clone(identity.unwrap_or(&nobody)),
            thread: None,
            site: interval.site_of_loss(LossReason::RingFull),
        });
        if let Some(table) = self.table.as_mut().filter(|_| occasion != Occasion::Last) {
            found.finished.iter().for_each(|&index| table.remove(&records[index]));
        }
        if let Some(go) = self.go.as_mut().filter(|_| occasion != Occasion::Sweep) {
            for (pid, has_ended) in go.states(|pid| self.host.read_link(&format!("/proc/{pid}/exe")).is_ok())
            {
                let is_over = victims.get(&pid).copied().unwrap_or(has_ended);
                match (is_over, self.is_recording) {
                    (true, true) => found.remains.extend(go.holdings_of(pid)),
                    (true, false) if !victims.contains_key(&pid) => {}
                    _ => found.holdings.extend(go.holdings_of(pid)),
                }
                if is_over {
                    go.forget(pid);
                }
            }
            go.end_reading();
        }

        let has_victims = mark_victims(found.holdings.iter_mut().chain(&mut found.remains), &victims);
        self.keep_remains(found.remains);
        self.swept_at = self.host.now();
        if occasion != Occasion::Sweep {
            self.add_reading(found.holdings, time, interval);
        }
        if victims.values().any(|&is_due| is_due) {
            self.victims.retain(|pid, _| !victims[pid]);
            self.next_victims = time + if has_victims { VICTIM_READINGS_APART } else { VICTIM_DELAY };
        }
        has_victims
    }

    fn keep_remains(&mut self, holdings: Vec<Holding>) {
        if !self.is_recording {
            return;
        }
        self.remains.extend(holdings);
        if self.remains.0.len() > MAX_REMAINS {
            // The smaller half keeps only its total, under a site that shows as lost.
            let mut all: Vec<_> =
                self.remains.0.drain().map(|(holder, objects)| Holding { holder, objects }).collect();
            all.sort_unstable_by_key(|holding| std::cmp::Reverse(holding.objects.bytes));
            let (identity, site) = (Identity::nobody(), Site { interval: u32::MAX, stack: 0 });
            for Holding { holder, .. } in &mut all[MAX_REMAINS / 2..] {
                *holder = Holder { event: holder.event, identity: Rc::clone(&identity), thread: None, site };
            }
            self.remains.extend(all);
        }
    }

    fn add_reading(&mut self, holdings: Vec<Holding>, time: u64, interval: &mut Interval) {
        self.read_at = time.max(self.read_at + READINGS_APART);
        let (mut sums, unix_nanos) =
            (self.remains.clone(), self.read_at.wrapping_add(self.host.unix_offset()));
        sums.extend(holdings);
        if !self.is_recording {
            interval.drop_readings();
        }
        let present: HashMap<_, _> = sums.0.keys().map(|holder| (holder.event, holder.clone())).collect();
        // Otherwise the reading before would pass for the latest.
        for (_, holder) in std::mem::replace(&mut self.last_holders, present) {
            if !self.last_holders.contains_key(&holder.event) {
                sums.0
                    .insert(Holder { identity: holder.identity.marked(false), ..holder }, Objects::default());
            }
        }
        for (holder, objects) in sums.0 {
            self.events.add(&Holding { holder, objects }, unix_nanos, interval);
        }
    }

    pub fn lasting_sites(&self) -> HashSet<Site> {
        let of_go = self.go.iter().flat_map(GoHeaps::sites);
        self.ledger.sites().chain(of_go).chain(self.remains.0.keys().map(|holder| holder.site)).collect()
    }
}

/// Says whether there were any that are due.
fn mark_victims<'a>(holdings: impl Iterator<Item = &'a mut Holding>, victims: &HashMap<u32, bool>) -> bool {
    let (mut marked, mut told) = (HashMap::new(), HashSet::new());
    for Holding { holder: Holder { identity, .. }, .. } in holdings {
        let Some(&is_due) = victims.get(&identity.pid) else { continue };
        if is_due && told.insert(identity.pid) {
            tracing::warn!(
                "the kernel has killed process {} ({}) for lack of memory",
                identity.pid,
                clean_text(&identity.name)
            );
        }
        let mark = || (Rc::clone(identity), identity.marked(true));
        *identity = Rc::clone(&marked.entry(Rc::as_ptr(identity)).or_insert_with(mark).1);
    }
    !told.is_empty()
}
