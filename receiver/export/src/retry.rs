//! How an attempt can end, and how long to wait before the next.

use std::time::Duration;

/// The longest pause that a server can ask for.
const MAX_SERVER_DELAY: Duration = Duration::from_secs(3600);

/// How often a request is tried again after [`Retry::AFewTimes`].
pub(crate) const FEW_TIMES: u8 = 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RetryOptions {
    pub enabled: bool,
    pub initial_interval: Duration,
    pub max_interval: Duration,
    /// From a request's first attempt. With `None`, only the queue's size ends the retries.
    pub max_elapsed_time: Option<Duration>,
    pub multiplier: f64,
    pub randomization_factor: f64,
}

impl Default for RetryOptions {
    fn default() -> Self {
        Self {
            enabled: true,
            initial_interval: Duration::from_secs(1),
            max_interval: Duration::from_secs(30),
            max_elapsed_time: None,
            multiplier: 1.5,
            randomization_factor: 0.5,
        }
    }
}

#[derive(Debug)]
pub(crate) struct Failure {
    pub message: String,
    pub retry: Retry,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Retry {
    Never,
    WithBackOff,
    /// Retry with back-off, but only a few times, since the request itself may be the cause.
    AFewTimes,
    /// Retry after the time that the server asked for.
    After(Duration),
}

impl Failure {
    pub fn passing(error: &(dyn std::error::Error + 'static)) -> Self {
        Self { message: root_cause(error), retry: Retry::WithBackOff }
    }

    pub fn lasting(message: impl Into<String>) -> Self {
        Self { message: message.into(), retry: Retry::Never }
    }
}

pub(crate) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}

impl RetryOptions {
    /// The wait after this many earlier failures in a row. `random` is between 0 and 1, and keeps
    /// a fleet from retrying in step, also when all of it was told the same delay.
    pub(crate) fn delay(&self, earlier_failures: u32, retry: Retry, random: f64) -> Duration {
        let grown = self.initial_interval.as_secs_f64() * self.multiplier.powf(earlier_failures.into());
        let interval = grown.min(self.max_interval.as_secs_f64());
        let back_off =
            Duration::from_secs_f64(interval * (1.0 + self.randomization_factor * (2.0 * random - 1.0)));
        match retry {
            Retry::After(asked) => back_off.max(asked.min(MAX_SERVER_DELAY).mul_f64(1.0 + random / 10.0)),
            _ => back_off,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_grow_to_a_limit_and_never_undercut_the_server() {
        let options = RetryOptions { multiplier: 2.0, ..RetryOptions::default() };
        let seconds = |failures, retry, random| options.delay(failures, retry, random).as_secs_f64();
        let middles = [0, 1, 2, 5, u32::MAX].map(|failures| seconds(failures, Retry::WithBackOff, 0.5));
        assert_eq!(middles, [1.0, 2.0, 4.0, 30.0, 30.0]);
        assert_eq!([0.0, 1.0].map(|random| seconds(2, Retry::WithBackOff, random)), [2.0, 6.0]);
        let asked = [Duration::ZERO, Duration::from_secs(100), Duration::MAX];
        assert_eq!(asked.map(|asked| seconds(0, Retry::After(asked), 0.0)), [0.5, 100.0, 3600.0]);
    }
}
