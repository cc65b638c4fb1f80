//! Thins samples until they fit a budget, without bias.
//!
//! Each round keeps every k-th of the samples that are left, from a random start, and multiplies
//! their values by k. That leaves every expected total as it was, however many rounds it takes.
//! Drawing afresh until a draw fits would not: it would favour short stacks.

use stacktap_model::Sample;

/// `encode` gives its result and the size of that. Returns the first that fits, and the number of
/// samples that were left out.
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
