//! Puts a sample's script frames among its native ones.

mod context;
mod merger;
mod perf_maps;

pub use merger::Merger;
