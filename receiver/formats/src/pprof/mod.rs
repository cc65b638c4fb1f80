//! pprof's `profile.proto`, compressed with gzip.

pub mod proto;
mod read;
#[cfg(test)]
mod tests;
mod write;

pub(crate) use read::read;
pub use write::{Column, encode_column, write};
