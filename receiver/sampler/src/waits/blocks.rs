//! The time that threads spend off a CPU.
//!
//! The kernel side sends a block when it ends, and each block that is still going on when an interval ends.
//! So a block that had lasted a unit by the end of an interval counts only from then on.

use std::cmp::Reverse;
use std::ops::Range;
use std::rc::Rc;

use hashbrown::{HashMap, HashSet};
use stacktap_ebpf::EventSource;
use stacktap_ebpf::abi::{FLAG_STILL_BLOCKED, SampleHeader};

use super::slice_length;
use crate::Options;
use crate::aggregate::{Interval, LossReason, Site, Slicing, Waiter};

/// Slices are made ten times longer until about so many cover an interval's waits.
const MAX_SLICES: u64 = 10_000;

pub struct Blocks {
    pub event: u32,
    unit: u64,
    slice_length: u64,
    started_at: u64,
    /// The end of the last interval.
    booked_until: u64,
    /// The end of this one, while the blocked threads are being visited.
    visiting_for: Option<u64>,
    ended: Vec<Block>,
    /// By thread. Its stack is read once, however long it sleeps.
    lasting: HashMap<u32, Lasting>,
}

#[derive(Clone)]
struct Block {
    tid: u32,
    waiter: Waiter,
    time: Range<u64>,
}

struct Lasting {
    since: u64,
    state: u8,
    waiter: Waiter,
    /// Otherwise the next visit reads its stack again.
    is_settled: bool,
    is_visited: bool,
}

impl Blocks {
    /// `None` without the event.
    pub fn new(options: &Options) -> Option<Self> {
        let event = options.kernel.index_of(&EventSource::OffCpu)?;
        let (unit, slice_length) =
            (options.kernel.block_unit(&options.kernel.events[event]), slice_length(options.purpose));
        let (booked_until, visiting_for, ended, lasting) = Default::default();
        Some(Self {
            event: event as u32,
            unit,
            slice_length,
            started_at: 0,
            booked_until,
            visiting_for,
            ended,
            lasting,
        })
    }

    pub fn start_at(&mut self, time: u64) {
        (self.booked_until, self.started_at) = (time, time);
        self.ended.clear();
    }

    pub fn begin_visit(&mut self, end: u64) {
        self.visiting_for = Some(end);
    }

    pub fn unbooked_count(&self) -> u64 {
        self.ended.len() as u64
    }

    /// For a thread that is still blocked. Says whether its stack is known from the last visit.
    pub fn renew(&mut self, header: &SampleHeader) -> bool {
        let is_same = |known: &&mut Lasting| {
            known.is_settled && (known.since, known.state) == (header.detail, header.block_state)
        };
        self.lasting.get_mut(&header.tid).filter(is_same).map(|known| known.is_visited = true).is_some()
    }

    pub fn add(&mut self, header: &SampleHeader, waiter: Waiter, is_settled: bool, interval: &mut Interval) {
        let (tid, since) = (header.tid, header.detail);
        if header.has(FLAG_STILL_BLOCKED) {
            self.lasting.insert(
                tid,
                Lasting { since, state: header.block_state, waiter, is_settled, is_visited: true },
            );
            return;
        }
        if self.visiting_for.is_none_or(|end| since < end) {
            self.lasting.remove(&tid);
        }
        // A sample of short blocks stands for more time than its own.
        let end = since.saturating_add(header.value).min(header.time);
        let start =
            if self.is_booked(since) { self.booked_until } else { 0 }.max(end.saturating_sub(header.value));
        self.ended.push(Block { tid, waiter, time: start..end });
        interval.pinned_bytes += size_of::<Block>();
    }

    fn is_booked(&self, since: u64) -> bool {
        since < self.started_at || since + self.unit <= self.booked_until
    }

    /// Ends the visit.
    pub fn book(&mut self, interval: &mut Interval, unix_offset: u64, is_last: bool) {
        let Some(end) = self.visiting_for.take() else { return };
        self.lasting.retain(|_, known| std::mem::take(&mut known.is_visited));
        let mut blocks = std::mem::take(&mut self.ended);
        blocks.extend(self.lasting.iter().map(|(&tid, Lasting { since, waiter, .. })| Block {
            tid,
            waiter: waiter.clone(),
            time: if self.is_booked(*since) { self.booked_until } else { *since }..end,
        }));
        let start = std::mem::replace(&mut self.booked_until, end);
        blocks.retain(|block| !block.time.is_empty());
        // Those that are exact get their room first.
        blocks.sort_unstable_by_key(|Block { tid, time, .. }| {
            (*tid, time.end < end, Reverse(time.end - time.start))
        });
        let threads = blocks.chunk_by_mut(|a, b| a.tid == b.tid);
        let surplus: Vec<_> = threads.flat_map(|own| self.hold_back(own, start..end, is_last)).collect();
        blocks.extend(surplus);

        // Threads that wait in one place throughout have one sample for each slice, unless they are told apart.
        let kind = |Block { waiter, time, .. }: &Block| {
            (time.clone(), waiter.site, waiter.thread, Rc::as_ptr(&waiter.identity), waiter.request.clone())
        };
        let kinds: HashSet<_> = blocks.iter().map(kind).collect();
        let total: u64 = kinds.iter().map(|(time, ..)| time.end - time.start).sum();
        let mut lengths = std::iter::successors(Some(self.slice_length), |length| length.checked_mul(10));
        let length = lengths
            .find(|length| total / length <= MAX_SLICES || *length >= end - start)
            .unwrap_or(self.slice_length);
        for Block { waiter, time, .. } in blocks {
            interval.add_wait(&waiter, time, 1, Slicing { length, unix_offset, start, is_exact: true });
        }
    }

    /// Keeps for the next interval what one thread's blocks have after this one, or beyond its length. Samples of
    /// short blocks can add up to more than that, and far more under the rate limit. Returns what cannot be kept,
    /// which is booked under no thread, so that the total has no bias.
    fn hold_back(&mut self, blocks: &mut [Block], interval: Range<u64>, is_last: bool) -> Vec<Block> {
        let (mut room, mut surplus) = (interval.end - interval.start, Vec::new());
        let mut allowed = if is_last { 0 } else { room };
        for block in blocks {
            let Range { start, end } = block.time;
            let within = end.min(interval.end).saturating_sub(start);
            let kept = within.min(room);
            let held = (within - kept).min(allowed);
            (room, allowed, block.time.end) = (room - kept, allowed - held, start + kept);
            let part = |time: Range<u64>| (!time.is_empty()).then(|| Block { time, ..block.clone() });
            self.ended.extend(
                [start + kept..start + kept + held, start + within..end].into_iter().filter_map(part),
            );
            surplus.extend(part(start + kept + held..start + within));
        }
        let total: u64 = surplus.iter().map(|block| block.time.end - block.time.start).sum();
        // Without the rate limit a thread's total is right to within a few units, either way.
        surplus.retain(|_| total > 4 * self.unit);
        surplus.iter_mut().for_each(|block| block.waiter.thread = None);
        surplus
    }

    /// For an interval that has given up its stacks. Returns how many samples that drops.
    pub fn give_up(&mut self, interval: &mut Interval, unix_nanos: u64) -> usize {
        self.lasting.clear();
        interval.made_count += self.ended.len() as u64;
        let lose = |Block { waiter, time, .. }: Block| {
            interval.add_loss(
                &waiter.identity,
                self.event,
                LossReason::Backlog,
                time.end.saturating_sub(time.start),
                unix_nanos,
            )
        };
        self.ended.drain(..).map(lose).count()
    }

    pub fn lasting_sites(&self) -> impl Iterator<Item = Site> {
        let held_back = self.ended.iter().map(|block| block.waiter.site);
        self.lasting.values().map(|known| known.waiter.site).chain(held_back)
    }
}

#[cfg(test)]
mod tests {
    use stacktap_runtimes::waits::Cause;

    use super::*;
    use crate::processes::Identity;

    /// For each interval of 1,000 ns: the time and the value of each sample. A block is its start, its value and
    /// when it was sent, which is 0 for one that is still going on.
    fn book(intervals: &[&[(u64, u64, u64)]]) -> Vec<Vec<(u64, u64)>> {
        let (visiting_for, ended, lasting) = Default::default();
        let mut blocks = Blocks {
            event: 0,
            unit: 10,
            slice_length: 500,
            started_at: 1000,
            booked_until: 1000,
            visiting_for,
            ended,
            lasting,
        };
        let (identity, site) = (Identity::nobody(), Site { interval: 0, stack: 0 });
        let waiter = Waiter {
            event: 0,
            identity,
            thread: None,
            site,
            cause: Cause::Futex,
            request: Default::default(),
        };
        let samples = |(own, end): (&&[(u64, u64, u64)], u64)| {
            let mut interval = Interval::default();
            blocks.begin_visit(end);
            for &(detail, value, time) in *own {
                let flags = if time == 0 { FLAG_STILL_BLOCKED } else { 0 };
                blocks.add(
                    &SampleHeader { detail, value, time, flags, ..Default::default() },
                    waiter.clone(),
                    true,
                    &mut interval,
                );
            }
            blocks.book(&mut interval, 0, end == 1000 * (intervals.len() as u64 + 1));
            interval.close_waits(end);
            interval.batch.samples.iter().map(|sample| (sample.unix_nanos, sample.value)).collect()
        };
        intervals.iter().zip((2000..).step_by(1000)).map(samples).collect()
    }

    #[test]
    fn a_long_block_is_booked_once_in_each_slice() {
        let booked = book(&[&[(5, 0, 0)], &[(5, 2195, 2200)]]);
        assert_eq!(booked, [vec![(1250, 500), (1750, 500)], vec![(2100, 200)]]);
    }

    #[test]
    fn a_block_that_ends_during_the_visit_counts_once() {
        assert_eq!(book(&[&[(1800, 0, 0), (1800, 220, 2020)], &[]]), [[(1900, 200)], [(2010, 20)]]);
    }

    #[test]
    fn a_block_too_young_for_the_visit_keeps_its_whole_time() {
        assert_eq!(book(&[&[], &[(1995, 105, 2100)]]), [vec![], vec![(2047, 105)]]);
    }

    #[test]
    fn no_thread_has_more_time_than_the_interval_lasts_and_none_is_lost() {
        let booked = book(&[&[(1000, 990, 1990), (1991, 40, 1995)], &[]]);
        let sums: Vec<u64> =
            booked.iter().map(|samples| samples.iter().map(|sample| sample.1).sum()).collect();
        assert_eq!(sums, [1000, 30]);
    }

    #[test]
    fn what_the_rate_limit_has_scaled_up_is_all_booked_by_the_end() {
        let booked = book(&[&[(1900, 800, 1901), (1950, 800, 1951)]]);
        assert_eq!(booked[0].iter().map(|sample| sample.1).sum::<u64>(), 1600);
    }

    #[test]
    fn a_block_from_just_before_the_start_lasts_to_the_end() {
        assert_eq!(book(&[&[(995, 0, 0)]]), [[(1250, 500), (1750, 500)]]);
    }
}
