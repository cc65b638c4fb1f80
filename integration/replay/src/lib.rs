//! Replays recorded processes through the real walkers and stages, with no kernel and no privileges.
//!
//! A [`Fixture`] is one stopped process: its mappings, the registers of some threads, and the bytes that a
//! replay reads of its memory and its files. A [`World`] is a machine on which a test starts, forks, samples
//! and ends such processes, on a clock that only the test moves. The kernel side's C code takes each sample.

mod feed;
mod fixture;
mod machine;
pub mod scenarios;
mod sparse;
mod stacks;
mod world;

pub use fixture::{
    FORMAT_VERSION, File, Fixture, Manifest, Mapping, Package, Source, Thread, Walk, fixtures_folder,
};
pub use sparse::Sparse;
pub use stacks::{Frame, Stack};
pub use world::{World, default_options};
