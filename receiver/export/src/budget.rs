//! Thins samples until they fit a budget, without bias.
//!
//! Each round keeps every k-th of the samples that are left, from a random start, and multiplies
//! their values by k. That leaves every expected total as it was, however many rounds it takes.
//! Drawing afresh until a draw fits would not: it would favour short stacks.

use std::time::Duration;

use stacktap_model::{Frame, Profile, Sample, Stacks};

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
/// the first result that fits, and the number of samples whose weight went to others.
pub fn fit<T>(
    profile: &Profile,
    samples: &[Sample],
    budget_bytes: usize,
    random: &mut fastrand::Rng,
    encode: impl Fn(&Profile, &[Sample]) -> (T, usize),
) -> (T, usize) {
    let mut kept = samples.to_vec();
    // In this order each service, and each frequent stack, keeps its share almost exactly.
    kept.sort_unstable();
    loop {
        let (encoded, bytes) = encode(profile, &kept);
        if bytes <= budget_bytes || kept.is_empty() {
            return (encoded, samples.len() - kept.len());
        }
        if let [last] = kept[..] {
            // It carries the weight of the whole batch, which matters more than its stack.
            let alone = without_stack(profile, last);
            return match encode(&alone, &alone.samples) {
                (encoded, bytes) if bytes <= budget_bytes => (encoded, samples.len() - 1),
                _ => (encode(profile, &[]).0, 0),
            };
        }
        let step = bytes.div_ceil(budget_bytes.max(1)).min(kept.len());
        let scale = |sample: &Sample| Sample { value: sample.value.saturating_mul(step as u64), ..*sample };
        kept = kept.iter().skip(random.usize(..step)).step_by(step).map(scale).collect();
    }
}

fn without_stack(profile: &Profile, sample: Sample) -> Profile {
    let mut stacks = Stacks::default();
    stacks.push([0]);
    Profile { frames: vec![Frame::truncated("export budget")], stacks, ..profile.subset(&[sample]).0 }
}

#[cfg(test)]
mod tests {
    use stacktap_model::{FrameKind, Resource};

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

    fn sample(stack: u32, value: u64) -> Sample {
        Sample { event: 0, resource: 0, thread: None, stack, link: 0, unix_nanos: 0, value }
    }

    /// Each stack has this many frames, and each frame of a sample takes a byte.
    fn profile(depths: [usize; 3]) -> Profile {
        let resources = vec![Resource { name: "shop".into(), attributes: Vec::new() }];
        let mut profile =
            Profile { resources, frames: vec![Frame::named(FrameKind::Native, "f")], ..Profile::default() };
        depths.into_iter().for_each(|depth| _ = profile.stacks.push(vec![0; depth]));
        profile
    }

    fn encode(profile: &Profile, samples: &[Sample]) -> (Profile, usize) {
        let bytes = samples.iter().map(|sample| profile.stacks.get(sample.stack).len()).sum();
        (Profile { samples: samples.to_vec(), ..profile.clone() }, bytes)
    }

    #[test]
    fn rare_and_costly_stacks_keep_their_expected_weight() {
        const DRAWS: u64 = 4000;
        // Stack 0 is common and cheap, 1 is rare and costly, and 2 is one heavy sample.
        let samples = [vec![sample(0, 1); 200], vec![sample(1, 1); 3], vec![sample(2, 1000)]].concat();
        let (profile, mut totals, mut random) = (profile([1, 50, 1]), [0; 3], fastrand::Rng::with_seed(1));
        for _ in 0..DRAWS {
            let (kept, left_out) = fit(&profile, &samples, 80, &mut random, encode);
            assert!(encode(&kept, &kept.samples).1 <= 80 && kept.samples.len() + left_out == samples.len());
            kept.samples.iter().for_each(|sample| totals[sample.stack as usize] += sample.value);
        }
        for (total, expected) in totals.into_iter().zip([200, 3, 1000]) {
            let ratio = total as f64 / (DRAWS * expected) as f64;
            assert!((0.9..1.1).contains(&ratio), "{totals:?}");
        }
    }

    #[test]
    fn a_stack_that_is_larger_than_the_budget_does_not_take_the_total_with_it() {
        let (profile, samples) = (profile([100; 3]), vec![sample(2, 1); 64]);
        for seed in 0..20 {
            let (kept, left_out) = fit(&profile, &samples, 50, &mut fastrand::Rng::with_seed(seed), encode);
            assert_eq!((&kept.samples[..], left_out), (&[sample(0, 64)][..], 63));
            assert_eq!(&*kept.truncation(0).unwrap().function.name, "[truncated: export budget]");
        }
        let (kept, left_out) = fit(&profile, &samples, 0, &mut fastrand::Rng::with_seed(1), encode);
        assert_eq!((kept.samples.len(), left_out), (0, 0));
    }
}
