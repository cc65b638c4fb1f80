//! Thins samples until they fit a budget, without bias.
//!
//! Each round keeps every k-th of the samples that are left, from a random start, and multiplies
//! their values by k. That leaves every expected total as it was, however many rounds it takes.
//! Drawing afresh until a draw fits would not: it would favour short stacks.

use std::time::Duration;

use stacktap_model::Sample;

#[derive(Clone, Copy)]
pub struct Budget {
    /// The bytes allowed in each interval, before the transport's compression.
    pub bytes: usize,
    pub interval: Duration,
    /// The number of pipelines that share the budget. Each submits a profile for the same interval.
    pub users: usize,
}

impl Budget {
    /// Returns how many bytes a profile may take. A profile that ended early earns only its fraction of an
    /// interval's bytes.
    pub(crate) fn room(self, spent_bytes: &mut usize, duration_nanos: u64) -> usize {
        let own = self.bytes / self.users.max(1);
        let earned = own as u128 * u128::from(duration_nanos) / self.interval.as_nanos().max(1);
        *spent_bytes -= earned.min(*spent_bytes as u128) as usize;
        own.saturating_sub(*spent_bytes)
    }
}

/// Thins the samples until their encoding fits. `encode` returns its result and that result's size. Returns
/// the first result that fits, and the number of samples that were left out.
pub fn fit<T>(
    samples: &[Sample],
    budget_bytes: usize,
    random: &mut fastrand::Rng,
    encode: impl Fn(&[Sample]) -> (T, usize),
) -> (T, usize) {
    let mut kept = samples.to_vec();
    // In this order each service, and each frequent stack, keeps its share almost exactly.
    kept.sort_unstable();
    loop {
        let (encoded, bytes) = encode(&kept);
        if bytes <= budget_bytes || kept.is_empty() {
            return (encoded, samples.len() - kept.len());
        }
        let step = bytes.div_ceil(budget_bytes.max(1));
        let scale = |sample: &Sample| Sample { value: sample.value.saturating_mul(step as u64), ..*sample };
        kept = kept.iter().skip(random.usize(..step)).step_by(step).map(scale).collect();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn profiles_that_leave_early_share_the_budget_of_their_interval() {
        let (budget, mut spent) = (Budget { bytes: 2000, interval: Duration::from_nanos(100), users: 2 }, 0);
        let rooms = [100, 25, 25, 50, 300].map(|nanos| {
            let room = budget.room(&mut spent, nanos);
            spent += room;
            room
        });
        assert_eq!(rooms, [1000, 250, 250, 500, 1000]);
    }

    #[test]
    fn rare_and_costly_stacks_keep_their_expected_weight() {
        const DRAWS: u64 = 4000;
        // Stack 0 is common and cheap, 1 is rare and costly, and 2 is one heavy sample.
        let sample = |stack, value| Sample {
            event: 0,
            resource: 0,
            thread: None,
            stack,
            link: 0,
            unix_nanos: 0,
            value,
        };
        let samples = [vec![sample(0, 1); 200], vec![sample(1, 1); 3], vec![sample(2, 1000)]].concat();
        let size = |kept: &[Sample]| kept.iter().map(|sample| if sample.stack == 1 { 50 } else { 1 }).sum();
        let (mut totals, mut random) = ([0; 3], fastrand::Rng::with_seed(1));
        for _ in 0..DRAWS {
            let (kept, left_out) = fit(&samples, 80, &mut random, |kept| (kept.to_vec(), size(kept)));
            assert!(size(&kept) <= 80 && kept.len() + left_out == samples.len());
            kept.iter().for_each(|sample| totals[sample.stack as usize] += sample.value);
        }
        for (total, expected) in totals.into_iter().zip([200, 3, 1000]) {
            let ratio = total as f64 / (DRAWS * expected) as f64;
            assert!((0.9..1.1).contains(&ratio), "{totals:?}");
        }
    }
}
