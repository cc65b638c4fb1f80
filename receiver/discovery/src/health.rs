//! Whether a source is answering.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use backon::{BackoffBuilder, ExponentialBackoff, ExponentialBuilder};

/// A source that fails again sooner than this is still in the same outage.
const STABLE_AFTER: Duration = Duration::from_secs(10);
const LAST_RETRY_DELAY: Duration = Duration::from_secs(8);
const RETRY_DELAYS: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(250))
    .with_max_delay(LAST_RETRY_DELAY)
    .without_max_times();

/// Logs each outage once, and paces the retries in it.
pub(crate) struct Health {
    source: &'static str,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    is_down: bool,
    up_since: Option<Instant>,
    down_since: Option<Instant>,
    outage: Outage,
}

#[derive(Default)]
struct Outage {
    has_warned: bool,
    has_named_remedy: bool,
    has_told_of_end: bool,
    retry_delays: Option<ExponentialBackoff>,
}

impl Health {
    pub fn new(source: &'static str) -> Self {
        Self { source, state: Mutex::default() }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_down(&self) -> bool {
        self.lock().is_down
    }

    pub fn is_up(&self) -> bool {
        self.lock().up_since.is_some()
    }

    /// Reports a failure that only the user can fix.
    pub fn refused(&self, cause: &str, remedy: &str) {
        self.down(cause, false);
        let mut state = self.lock();
        state.outage.has_warned = true;
        if !std::mem::replace(&mut state.outage.has_named_remedy, true) {
            let cause = crate::selection::bounded(cause);
            tracing::error!(
                "{} cannot be used, so containers that may have opted out are not profiled: {remedy} ({cause:.400})",
                self.source
            );
        }
    }

    /// Reports a failure. It is logged only if the source was configured or has been needed.
    pub fn down(&self, cause: &str, is_needed: bool) {
        let mut state = self.lock();
        if !std::mem::replace(&mut state.is_down, true) {
            state.down_since = Some(Instant::now());
        }
        // If the log last said that the source is back, it must warn again.
        if state.outage.has_told_of_end && state.down_since.is_some_and(|time| time.elapsed() >= STABLE_AFTER)
        {
            (state.outage.has_warned, state.outage.has_told_of_end) = (false, false);
        }
        if state.up_since.take().is_some_and(|time| time.elapsed() >= STABLE_AFTER) {
            state.outage = Outage::default();
        }
        if is_needed && !std::mem::replace(&mut state.outage.has_warned, true) {
            let cause = crate::selection::bounded(cause);
            tracing::warn!(
                "{} is not answering, so the samples of containers that it has not told of are held back: {cause:.400}",
                self.source
            );
        }
    }

    /// How long to wait before the next try. The jitter keeps a cluster's nodes from retrying together.
    pub fn next_pause(&self) -> Duration {
        let delay = self.lock().outage.retry_delays.get_or_insert_with(|| RETRY_DELAYS.build()).next();
        delay.unwrap_or(LAST_RETRY_DELAY).mul_f64(0.5 + fastrand::f64())
    }

    pub fn up(&self) {
        let mut state = self.lock();
        state.is_down = false;
        state.up_since.get_or_insert_with(Instant::now);
        if state.outage.has_warned && !std::mem::replace(&mut state.outage.has_told_of_end, true) {
            tracing::info!("{} is answering again", self.source);
        }
    }
}

/// Formats an error with its causes, leaving out any that the text already holds.
pub(crate) fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(error.source(), |error| error.source()).map(ToString::to_string);
    causes.fold(
        error.to_string(),
        |text, cause| if text.contains(&cause) { text } else { format!("{text}: {cause}") },
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_double_up_to_a_limit() {
        let health = Health::new("a source");
        for seconds in [0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 8.0, 8.0] {
            let pause = health.next_pause().as_secs_f64();
            assert!((0.5 * seconds..=1.5 * seconds).contains(&pause), "{pause} for {seconds}");
        }
    }
}
