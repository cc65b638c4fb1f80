//! Turns the kernel's raw records into named, attributed profiles on a timer.
//!
//! A sample passes through these stages, and each may use only those before it:
//!
//! | Stage | Job |
//! |---|---|
//! | `ingest` | Puts the kernel's records in the order in which they happened |
//! | `files` | Opens the files that code comes from, and builds their unwind rows |
//! | `processes` | Keeps each process's mappings, identity and runtimes as they were at the sample |
//! | `filter` | Decides whether the process is a target |
//! | `attach` | Tells the kernel side how to walk the process's runtimes |
//! | `script_code` | Reads the names and lines of script code that is new |
//! | `unwind` | Finds the native frames that the kernel side could not, and the file of each |
//! | `merge` | Puts script frames among the native ones |
//! | `labels` | Chooses among the labels that a process sets, and bounds them |
//! | `traces` | Finds the span that the thread was in, and its labels |
//! | `aggregate` | Stores each distinct stack of an interval once |
//! | `memory` | Follows what is allocated and still in use, and takes readings of it |
//! | `waits` | Books the waits of threads and tasks in the intervals that they span |
//! | `naming` | Turns addresses into functions, and says what each wait was for |
//! | `attribution` | Adds services, containers and pods |
//!
//! `engine` leads a sample through all but the last two, on the thread that drains the kernel's rings.
//! Those two run on a thread of their own, so that a large symbol table never holds up the rings.

mod aggregate;
mod attach;
mod attribution;
mod common;
mod engine;
mod files;
mod filter;
mod finisher;
mod ingest;
mod labels;
mod limiter;
mod memory;
mod merge;
mod naming;
mod options;
mod priority;
mod probes;
mod processes;
mod replay;
mod sampler;
mod script_code;
mod statistics;
mod traces;
mod unwind;
mod waits;

pub use ingest::Feed;
pub use options::{GroupBy, Limits, MemoryLimit, Options, ProbeOptions, Purpose, StartError};
pub use priority::{Urgency, raise_priority};
pub use probes::{Prober, list_probes};
pub use replay::Replay;
pub use sampler::Sampler;
pub use statistics::Statistics;

const SECOND: u64 = 1_000_000_000;

#[cfg(test)]
mod structure_tests;
