//! Holds the sampler to its limits of memory and of CPU time.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use stacktap_ebpf::abi::Slowdowns;
use stacktap_ebpf::{Control, EventSource};
use stacktap_memory::Watch;

use crate::{Options, Statistics};

const STEP: Duration = Duration::from_millis(500);
/// Naming and encoding come once in an interval, so that is what costs are averaged over, within these bounds.
const WINDOW: std::ops::Range<Duration> = Duration::from_secs(2)..Duration::from_secs(60);
const MAX_EVENT_SLOWDOWN: u64 = 4096;

pub struct Limiter {
    memory: Watch,
    pace: Option<Pace>,
    frequency: u64,
    /// When the CPU time was last read, and what it was.
    last_reading: (Instant, Duration),
}

impl Limiter {
    pub fn new(options: &Options, control: &Control) -> Self {
        let frequency = options.kernel.frequency.into();
        let has_only_ticks = options.kernel.events.iter().all(|event| event.source == EventSource::Cpu);
        let pace = options.limits.cpu.map(|limit| Pace {
            limit,
            window: options.interval.clamp(WINDOW.start, WINDOW.end),
            max_slowdown: if has_only_ticks { frequency } else { MAX_EVENT_SLOWDOWN.max(frequency) },
            steps: VecDeque::new(),
            slowdown: 1,
        });
        Self { memory: Watch::default(), pace, frequency, last_reading: (Instant::now(), cpu_time(control)) }
    }

    /// Says whether the caches are to be swept at once.
    pub fn is_short_of_memory(&mut self) -> bool {
        self.memory.look()
    }

    pub fn adjust_rate(&mut self, control: &Control) {
        let Some(pace) = self.pace.as_mut().filter(|_| self.last_reading.0.elapsed() >= STEP) else { return };
        let (now, used, before) = (Instant::now(), cpu_time(control), pace.slowdown);
        let (then, used_then) = std::mem::replace(&mut self.last_reading, (now, used));
        pace.step(now - then, used.saturating_sub(used_then));
        // A CPU is still sampled once a second.
        let slowdowns = Slowdowns { of_ticks: pace.slowdown.min(self.frequency), of_others: pace.slowdown };
        control.brake.set(slowdowns);
        if before == 1 && pace.slowdown > 1 {
            tracing::warn!("`cpu_limit` is reached, so fewer samples are taken, and each counts for more");
        }
        if before < pace.max_slowdown && pace.slowdown == pace.max_slowdown {
            tracing::warn!("`cpu_limit` may be exceeded: the rate is at its lowest");
        }
    }

    pub fn report(&self, statistics: &mut Statistics) {
        statistics.slowdown = self.pace.as_ref().map_or(1, |pace| pace.slowdown);
    }
}

fn cpu_time(control: &Control) -> Duration {
    Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default()
        + Duration::from_nanos(control.counters().run_nanos)
}

/// Chooses how many occurrences one sample stands for.
struct Pace {
    limit: f64,
    window: Duration,
    max_slowdown: u64,
    /// The length of each, and the CPU time that it would have taken at the full rate.
    steps: VecDeque<(Duration, f64)>,
    slowdown: u64,
}

impl Pace {
    /// Takes all cost to follow the rate. What does not is overrated by the slowdown, which then grows
    /// until the samples fit in what that part leaves of the limit.
    fn step(&mut self, length: Duration, used: Duration) {
        self.steps.push_back((length, used.as_secs_f64() * self.slowdown as f64));
        let mut span: Duration = self.steps.iter().map(|(length, _)| length).sum();
        while let Some((length, _)) = self.steps.pop_front_if(|(length, _)| span - *length >= self.window) {
            span -= length;
        }
        let demand = self.steps.iter().map(|(_, cost)| cost).sum::<f64>() / span.as_secs_f64();
        self.slowdown = ((demand / self.limit).ceil() as u64).clamp(1, self.max_slowdown);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs for two minutes, and returns the cores that the second one used. Half of the samples' cost
    /// comes at the end of each interval.
    fn settle(pace: &mut Pace, fixed: f64, at_full_rate: f64) -> f64 {
        let (mut total, mut unnamed) = (0.0, 0.0);
        for step in 1..=240 {
            let half = at_full_rate / pace.slowdown as f64 / 2.0 * STEP.as_secs_f64();
            unnamed += half;
            let naming = if step % 20 == 0 { std::mem::take(&mut unnamed) } else { 0.0 };
            let used = fixed * STEP.as_secs_f64() + half + naming;
            pace.step(STEP, Duration::from_secs_f64(used));
            total += if step > 120 { used } else { 0.0 };
        }
        total / 60.0
    }

    #[test]
    fn the_rate_settles_just_below_the_limit_and_comes_back() {
        let window = Duration::from_secs(10);
        let mut pace = Pace { limit: 0.01, window, max_slowdown: 997, steps: VecDeque::new(), slowdown: 1 };
        for (fixed, at_full_rate) in [(0.0, 0.075), (0.005, 0.2), (0.001, 3.0)] {
            let used = settle(&mut pace, fixed, at_full_rate);
            assert!((0.008..0.0103).contains(&used), "{used} with {fixed} and {at_full_rate}");
        }
        settle(&mut pace, 0.02, 0.1);
        assert_eq!(pace.slowdown, 997);
        settle(&mut pace, 0.001, 0.005);
        assert_eq!(pace.slowdown, 1);
    }
}
