//! Bounds the time that one process can make the sampling thread spend on it.

use crate::SECOND;

/// A process may take this much at once, and after that one part for each `SHARE` that it leaves.
const BURST: u64 = 2 * SECOND;
const SHARE: u64 = 4;

#[derive(Clone, Copy, Default)]
pub struct TimeBudget {
    debt: u64,
    as_of: u64,
}

impl TimeBudget {
    /// Goes by the sample's time, so that a process is not served for the samples that it has held up.
    pub fn lasts_at(self, time: u64) -> bool {
        self.debt_at(time) < BURST
    }

    pub fn spend(&mut self, start: u64, end: u64) {
        *self = Self { debt: self.debt_at(start) + (end - start), as_of: end };
    }

    fn debt_at(self, time: u64) -> u64 {
        self.debt.saturating_sub(time.saturating_sub(self.as_of) / SHARE)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_short_readings_get_a_burst_and_then_a_share() {
        let (mut budget, step) = (TimeBudget::default(), SECOND / 100);
        let mut serve = |time: u64, now: u64| {
            let is_served = budget.lasts_at(time);
            is_served.then(|| budget.spend(now, now + step)).is_some()
        };
        let for_one_sample = (0..1024).filter(|frame| serve(0, frame * step)).count() as u64;
        assert_eq!(for_one_sample, BURST / step);
        let later = (1000..11_000).filter(|turn| serve(turn * step, turn * step)).count() as u64;
        assert!((10_000 / (SHARE + 1)..10_000 / SHARE).contains(&later), "{later}");
    }
}
