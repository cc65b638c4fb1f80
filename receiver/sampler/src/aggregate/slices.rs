//! Cuts waits into slices of time, so that a range of a profile has the waits of that range.

use std::ops::Range;
use std::rc::Rc;

use stacktap_model::Sample;
use stacktap_runtimes::waits::Cause;

use super::{Interval, RawThread, Site, Tags};
use crate::processes::Identity;
use crate::traces::Request;

/// Who waits, where, and why.
#[derive(Clone)]
pub struct Waiter {
    pub event: u32,
    pub identity: Rc<Identity>,
    pub thread: Option<RawThread>,
    pub site: Site,
    pub cause: Cause,
    pub request: Request,
}

#[derive(Clone, Copy)]
pub struct Slicing {
    /// The nanoseconds of a slice. Slices begin at multiples of it on the wall clock.
    pub length: u64,
    pub unix_offset: u64,
    /// Of the interval. What lies before is booked at that moment.
    pub start: u64,
    /// Whether a part of a slice keeps its own time. Otherwise equal ones are added up.
    pub is_exact: bool,
}

impl Interval {
    /// For `count` waiters. Each piece has the time of its middle, which rounding cannot move to another slice.
    pub fn add_wait(&mut self, waiter: &Waiter, time: Range<u64>, count: u64, slicing: Slicing) {
        if time.is_empty() {
            return;
        }
        let tags = Tags { labels: waiter.request.labels.clone(), cause: Some(waiter.cause) };
        let blank = self.tagged_sample(&waiter.identity, tags, waiter.thread, 0);
        let blank = Sample { event: waiter.event, link: self.link_number(waiter.request.link), ..blank };
        let [mut from, end, start] =
            [time.start, time.end, slicing.start].map(|time| time.wrapping_add(slicing.unix_offset));
        while from < end {
            let slice = from.max(start) / slicing.length * slicing.length;
            let to = end.min(slice + slicing.length);
            let middle = if slicing.is_exact { from.midpoint(to) } else { slice + slicing.length / 2 };
            let sum = self
                .waits
                .entry((waiter.site, Sample { unix_nanos: middle.max(start), ..blank }))
                .or_default();
            (*sum, from) = (sum.saturating_add((to - from).saturating_mul(count)), to);
        }
    }

    /// Makes samples of the waits. `end` is the interval's, on the wall clock.
    pub fn close_waits(&mut self, end: u64) {
        let mut waits = Vec::from_iter(std::mem::take(&mut self.waits));
        waits.sort_unstable_by_key(|&((site, sample), _)| (sample.unix_nanos, site, sample));
        for ((site, sample), value) in waits {
            let sample =
                Sample { value, stack: site.stack, unix_nanos: sample.unix_nanos.min(end - 1), ..sample };
            if site.interval == self.batch.number {
                self.batch.samples.push(sample);
                self.made_count += 1;
            } else {
                self.batch.readings.push((site, sample));
            }
        }
    }
}
