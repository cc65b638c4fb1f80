//! The runtimes of script languages: how to recognise each, walk its stacks, and name and place its frames.
//!
//! A language is one folder here, one file in `ebpf/c/runtimes` and one line in [`LANGUAGES`]. It implements
//! the three traits [`Runtime`], [`Image`] and [`Instance`], and the sampler knows it only through those.
//!
//! All that is read from a process is untrusted. It may change or vanish at any moment, so every
//! length is bounded and every failure is `None`.

mod api;
mod common;
mod dotnet;
mod erlang;
mod gdb_jit;
mod hotspot;
pub mod memory;
mod options;
mod perf_map;
mod perl;
mod php;
mod placement;
mod python;
mod registry;
mod ruby;
pub mod tasks;
pub mod traces;
mod v8;
pub mod waits;

pub use api::{
    CallProbes, GeneratedCode, Image, Instance, Language, OwnHeap, Runtime, Unsupported, Unwinder,
};
pub use common::code::{Lines, Named, ScriptCode};
pub use common::compiled::Compiled;
pub use common::memory::with_cached_reads;
pub use common::naming::name_code;
pub use options::Options;
pub use perf_map::{PerfMapIndex, PerfMapLine, parse_perf_map_line};
pub use placement::{
    Activity, Context, Finding, Known, Label, NativeEnd, NativeFrame, Origin, Placement, ProcessRead,
    ScriptLine, ScriptStack, ScriptTruncation, Shown, Stacks,
};
pub use registry::{LANGUAGES, RuntimeFile, Runtimes, holds_generated_code, may_hold_runtime};

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, ..Default::default() }
}
