//! Turns raw kernel events into named, attributed profiles on a timer.
//!
//! One thread drains the kernel's rings, follows processes and finishes the walks that missed.
//! Another names each interval's stacks, so that a large symbol table never holds up the rings.

mod address_space;
mod attachment;
mod attribution;
mod backlog;
mod blocked;
mod cgroups;
mod chunks;
mod code;
mod cut;
mod early;
mod engine;
mod files;
mod gate;
mod identity;
mod interval;
mod jit_frames;
mod jvm;
mod kernel_code;
mod limits;
mod losses;
mod mapping_lists;
mod moved_environment;
mod naming;
mod opening;
mod patience;
mod perf_maps;
mod priority;
mod probes;
mod processes;
mod procfs;
mod sampler;
mod script_names;
mod scripts;
mod start_up;
mod statistics;
mod timeline;
mod traces;
mod unwinder;
mod v8_code;

pub use attribution::GroupBy;
pub use limits::{Limits, MemoryLimit};
pub use priority::{Urgency, raise_priority};
pub use probes::{ProbeOptions, Prober, list_probes};
pub use sampler::{Options, Sampler, StartError};
pub use statistics::Statistics;

const SECOND: u64 = 1_000_000_000;
