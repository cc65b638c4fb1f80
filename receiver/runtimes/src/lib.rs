//! One module per language: recognise its interpreter, find the layout, name the frames.
//!
//! All that is read from a process is untrusted. It may change or vanish at any moment, so every
//! length is bounded and every failure is `None`.

mod code;
mod eval_loop;
#[cfg(test)]
mod fuzz;
mod interleave;
mod interpreter;
mod memory;
mod python;
mod ruby;
mod threads;
pub mod traces;

pub use code::{Lines, Named, ScriptCode};
pub use interleave::{Role, Slot, Step, interleave};
pub use interpreter::{Interpreter, Language, Options, Unsupported};
pub use memory::LiveMemory;

#[cfg(test)]
fn seeded() -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { rng_seed, ..Default::default() }
}
