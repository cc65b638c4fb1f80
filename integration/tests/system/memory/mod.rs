//! `alloc`, `heap` and `resident`, against programs whose use of memory is known.

mod agent;
pub mod allocators;
mod languages;
pub mod pages;

use stacktap_integration::*;

const MB: f64 = 1e6;
const MIB: f64 = 1_048_576.0;

fn record_with(events: &str, command: &[&str]) -> Recording {
    let events = events.split(' ').flat_map(|event| ["-e", event]);
    Recorder::start(&events.chain(["--"]).chain(command.iter().copied()).collect::<Vec<_>>()).finish()
}

#[track_caller]
pub fn assert_near(measured: impl Into<f64>, truth: f64, tolerance: f64, what: &str) {
    let measured = measured.into();
    assert!((measured - truth).abs() <= truth * tolerance, "{what}: {measured}, not {truth}");
}

pub fn total_in(samples: &Samples, event: &str, function: &str) -> f64 {
    samples.of_event(event).within(function).total() as f64
}

/// One function has leaked 200 MB, and another has allocated and freed ten times as much.
#[track_caller]
pub fn assert_leak_is_found(Recording { samples, log }: &Recording, [leak, churn]: [&str; 2]) {
    let live = total_in(samples, "inuse_space", leak);
    assert_near(live, 200.0 * MB, 0.1, log);
    assert!(live >= 0.95 * samples.of_event("inuse_space").total() as f64, "{log}");
    assert_near(total_in(samples, "alloc_space", leak), 200.0 * MB, 0.1, log);
    assert_near(total_in(samples, "alloc_space", churn), 2000.0 * MB, 0.1, log);
    let allocated = samples.of_event("alloc_space");
    assert!(allocated.filter(Sample::is_whole).total() as f64 >= 0.99 * allocated.total() as f64, "{log}");
}
