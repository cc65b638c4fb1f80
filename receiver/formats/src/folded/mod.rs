//! Folded stacks: one `root;…;leaf value` on each line.
//!
//! stacktap writes the process as the root. If there are several events, the event's name follows the
//! process as a frame of its own.

mod read;
#[cfg(test)]
mod tests;
mod write;

use stacktap_model::{Event, Measure};

pub(crate) use read::read;
pub use write::write;

const MILLION: u64 = 1_000_000;

/// The event that a frame such as `[cpu]` stands for.
fn event_in(frame: &str) -> Option<&str> {
    let name = frame.strip_prefix('[')?.strip_suffix(']')?;
    let source = name.split_once(':').map(|(source, _)| source);
    (name == "cpu"
        || measure_of(name) != Measure::Count
        || matches!(source, Some("tracepoint" | "kprobe" | "uprobe" | "usdt" | "perf")))
    .then_some(name)
}

/// The file does not say it.
fn measure_of(event: &str) -> Measure {
    match event {
        Event::OFF_CPU | Event::AWAIT => Measure::Blocked,
        Event::ALLOC | Event::HEAP | Event::RESIDENT => Measure::Bytes,
        _ => Measure::Count,
    }
}
