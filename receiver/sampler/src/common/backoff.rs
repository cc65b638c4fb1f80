//! Delays that double.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};

/// The first delay and the longest, in nanoseconds.
#[derive(Clone, Copy)]
pub struct Backoff(pub u64, pub u64);

impl Backoff {
    /// More than lie between any first delay and any longest.
    const MAX_DOUBLINGS: u32 = 40;

    /// The delay after this many earlier ones.
    pub fn delay(self, earlier: u32) -> u64 {
        let [first, longest] = [self.0, self.1].map(Duration::from_nanos);
        let delays =
            ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest).without_max_times();
        delays.build().nth(earlier.min(Self::MAX_DOUBLINGS) as usize).unwrap_or(longest).as_nanos() as u64
    }
}
