//! Puts successive batches into one request.
//!
//! Most of a small batch is names and lines, and the next has much the same ones. Each batch keeps its own
//! Profiles, so a backend loses no resolution.

use std::time::Duration;

use stacktap_formats::otlp::{self, ForServer};
use stacktap_model::{Profile, Sample};
use tokio::time::Instant;

use super::gauge::{Gauge, Load};
use super::{by_program, encode_sorted, identity};
use crate::backend::{Part, request};
use crate::queue::Request;

pub struct Gathering {
    started_at: Instant,
    open: Option<Open>,
}

struct Open {
    request: otlp::Request,
    samples: u32,
    load: Load,
    opened_at: Instant,
}

impl Gathering {
    pub fn new(now: Instant) -> Self {
        Self { started_at: now, open: None }
    }

    /// How many have been taken, and are in no finished request yet.
    pub fn samples(&self) -> u64 {
        self.open.as_ref().map_or(0, |open| open.samples.into())
    }

    pub fn size_bytes(&self) -> usize {
        self.open.as_ref().map_or(0, |open| open.request.size_bytes())
    }

    /// Returns the requests that are finished. A sample that alone is too large is left out.
    pub fn add(
        &mut self,
        (profile, samples, place): (&Profile, &[Sample], u64),
        limit_bytes: usize,
        now: Instant,
    ) -> Vec<Request> {
        let repeated = Vec::from_iter(profile.resources.iter().map(identity));
        let sorted = by_program(profile, samples);
        let (count, load) = Gauge::new(profile, &repeated).measure(&sorted);
        let add_to = |open: &mut Open| {
            let server = ForServer { repeated: &repeated, place };
            open.load = open
                .load
                .with(load)
                .filter(|_| open.request.add_within(limit_bytes, profile, &sorted, server))?;
            open.samples += sorted.len() as u32;
            Some(())
        };
        if sorted.is_empty() || (count == sorted.len() && self.open.as_mut().and_then(add_to).is_some()) {
            return Vec::new();
        }

        let mut finished = Vec::from_iter(self.close());
        let mut open =
            Open { request: Default::default(), samples: 0, load: Load::default(), opened_at: now };
        // A batch is not worth holding unless another like it would fit.
        match (count == sorted.len() && load.with(load).is_some()).then(|| add_to(&mut open)).flatten() {
            Some(()) => self.open = Some(open),
            None => finished.extend(encode_sorted(
                profile,
                &repeated,
                Part { samples: &sorted, place },
                limit_bytes,
            )),
        }
        finished
    }

    /// Whether the open request would be too late with one more batch. None waits for longer than its exporter had
    /// run when it was opened, so that a new agent's first profiles show at once.
    pub fn is_due(&self, flush_timeout: Duration, interval: Duration, now: Instant) -> bool {
        self.open.as_ref().is_some_and(|open| {
            now - open.opened_at + interval * 3 / 2 > flush_timeout.min(open.opened_at - self.started_at)
        })
    }

    pub fn close(&mut self) -> Option<Request> {
        self.open.take().map(|open| request(String::new(), open.request.into_bytes(), open.samples))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::testing::profile_of;

    const INTERVAL: Duration = Duration::from_secs(10);

    #[test]
    fn the_first_batch_leaves_at_once_and_later_ones_within_the_timeout() {
        let (profile, start) = (profile_of(&[&[]]), Instant::now());
        let mut gathering = Gathering::new(start);
        let batches_of_request = (1..=20).filter_map(|number| {
            let now = start + INTERVAL * number;
            assert_eq!(gathering.add((&profile, &profile.samples, 0), usize::MAX, now), []);
            let is_due = gathering.is_due(6 * INTERVAL, INTERVAL, now);
            Some(is_due.then(|| gathering.close())??.samples as usize / profile.samples.len())
        });
        assert_eq!(Vec::from_iter(batches_of_request), [1, 2, 4, 6, 6]);
    }

    #[test]
    fn a_request_holds_no_more_than_pyroscope_takes_at_once() {
        let (value, now) = ("x".repeat(30_000), Instant::now());
        let mut gathering = Gathering::new(now);
        let mut add = |resources: usize| {
            let profile = profile_of(&vec![&[("team", &*value)][..]; resources]);
            let finished = gathering.add((&profile, &profile.samples, 0), usize::MAX, now);
            (Vec::from_iter(finished.iter().map(|request| request.samples)), gathering.samples())
        };
        // Each sample is a pprof of 60 kB, and each resource has three.
        let expected = [(vec![], 12), (vec![], 24), (vec![24], 12), (vec![12, 24], 0)];
        assert_eq!([4, 4, 4, 8].map(&mut add), expected);
    }
}
