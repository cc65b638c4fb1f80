//! One module per language: recognise its interpreter, find the layout, name the frames.
//!
//! All that is read from a process is untrusted. It may change or vanish at any moment, so every
//! length is bounded and every failure is `None`.

mod code;
mod compiled;
mod eval_loop;
#[cfg(test)]
mod fuzz;
mod hotspot;
mod interleave;
mod interpreter;
mod language;
mod memory;
mod perf_map;
mod python;
mod ruby;
mod threads;
pub mod traces;
mod v8;

pub use code::{Lines, Named, ScriptCode};
pub use compiled::Compiled;
pub use interleave::{Evidence, Role, Slot, Step, interleave};
pub use interpreter::Interpreter;
pub use language::{Language, Options, Unsupported};
pub use memory::LiveMemory;
pub use perf_map::{PerfMapIndex, PerfMapLine, parse_perf_map_line};
pub use v8::{CodeKind, MachineCode};

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, ..Default::default() }
}
