//! When to read a process's tasks, so that the cost is bounded and the totals have no bias.
//!
//! Time is cut into strata. Each has one reading, at a random moment, which stands for all of it. A stratum's
//! length depends only on what earlier readings have cost, and never on what its own finds.

use std::ops::Range;

use crate::SECOND;

/// Readings may take one part in so many of the time, after a burst.
const SHARE: u64 = 100;
const BURST: u64 = SECOND / 100;

/// On a busy host a reading waits for a CPU, which costs nothing. But it holds up the sampling thread, so the time
/// that has passed counts for a tenth.
pub fn cost_of(cpu_time: u64, passed: u64) -> u64 {
    cpu_time.max(passed / 10)
}

#[derive(Default)]
pub struct Pace {
    pub stratum: Range<u64>,
    /// `None` once the stratum has had its reading.
    reading_at: Option<u64>,
    /// In nanoseconds of reading.
    debt: u64,
}

impl Pace {
    /// Ends the stratum at this time. The budget is shared by so many processes.
    pub fn begin_stratum(&mut self, time: u64, period: u64, sharers: u64) {
        self.debt = self.debt.saturating_sub(time.saturating_sub(self.stratum.start) / (SHARE * sharers));
        let length = period.max(self.debt.saturating_sub(BURST / sharers) * SHARE * sharers);
        (self.stratum, self.reading_at) = (time..time + length, Some(time + fastrand::u64(..length)));
    }

    /// That takes a further reading, and keeps the interval's time in the interval. A long stratum cannot afford it.
    pub fn ends_with(&self, interval: Range<u64>) -> bool {
        self.stratum.end - self.stratum.start <= (interval.end - interval.start) / 4
    }

    pub fn next_reading(&self) -> Option<u64> {
        self.reading_at
    }

    pub fn note_reading(&mut self, cost: u64) {
        (self.debt, self.reading_at) = (self.debt + cost, None);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reading_that_has_waited_for_a_cpu_does_not_put_off_the_next() {
        let (mut pace, period, passed) = (Pace::default(), SECOND / 250, SECOND / 20);
        pace.note_reading(cost_of(SECOND / 5000, passed));
        pace.begin_stratum(passed, period, 1);
        assert_eq!(pace.stratum, passed..passed + period);
    }

    /// An hour in which a reading costs 5 ms and finds something for 30 ms of each 100, and is else nearly free.
    #[test]
    fn the_cost_is_bounded_and_costly_moments_have_their_true_share() {
        fastrand::seed(1);
        let (mut pace, mut spent, mut found, end) = (Pace::default(), 0, 0, 3600 * SECOND);
        while pace.stratum.end < end {
            pace.begin_stratum(pace.stratum.end, SECOND / 500, 1);
            let is_busy = pace.next_reading().unwrap() % (SECOND / 10) < SECOND / 100 * 3;
            let cost = if is_busy { SECOND / 200 } else { SECOND / 20_000 };
            pace.note_reading(cost);
            (spent, found) =
                (spent + cost, found + u64::from(is_busy) * (pace.stratum.end - pace.stratum.start));
        }
        assert!(spent <= end / SHARE + 2 * BURST, "{spent}");
        assert!((found as f64 / end as f64 - 0.3).abs() < 0.015, "{found}");
    }
}
