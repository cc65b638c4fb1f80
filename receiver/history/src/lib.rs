//! A host's profiles on disk, by time.
//!
//! The history is an SQLite database with a row for each [chunk](stacktap_formats::chunk). A batch becomes a
//! chunk at once, and old chunks are merged, since neighbours share most of their names and stacks. SQLite's
//! write-ahead log lets any number of readers see a consistent history while the agent writes.

mod archive;
mod compaction;
mod database;
mod snapshot;
mod store;
#[cfg(test)]
mod tests;

use std::io;
use std::time::Duration;

pub use archive::Archive;
pub use snapshot::{Extent, Snapshot};
pub use store::Store;

pub const DEFAULT_DIRECTORY: &str = "/var/lib/stacktap/history";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Limits {
    /// Of all the folder's files together.
    pub bytes: u64,
    pub retention: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self { bytes: 512 << 20, retention: Duration::from_secs(168 * 3600) }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Database(#[from] rusqlite::Error),
    #[error("it holds no history")]
    Missing,
    #[error("its {} is not stacktap's", database::FILE)]
    Foreign,
    #[error("it has version {0}, and this stacktap knows only version {VERSION}", VERSION = database::VERSION)]
    Version(i32),
    #[error("another agent or exporter writes to it")]
    InUse,
    #[error("its {} belongs to another user", database::FILE)]
    NotOurs,
    #[error("its disk does not answer")]
    Stalled,
    #[error("its disk is nearly full")]
    DiskFull,
    #[error("a reader has kept it open for too long")]
    HeldOpen,
    #[error("a profile of {0} bytes is too large for its `size_mib`")]
    TooLarge(usize),
}

pub type Result<T = ()> = std::result::Result<T, Error>;
