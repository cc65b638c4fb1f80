//! pprof's `profile.proto`, compressed with gzip.

pub mod proto;
mod read;
#[cfg(test)]
mod tests;
mod write;

pub(crate) use read::read;
pub use write::{Column, encode_column, write};

/// A file that has no heap gives resident memory the sample type that pprof knows, and this comment.
const IS_RESIDENT: &str = "inuse_space is resident memory";
