use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Io(#[from] std::io::Error),
    /// The file cannot be read now, but may be later. This includes a file that is closed, or that has
    /// changed while it was read.
    #[error("its file system does not answer")]
    Stalled,
    #[error("not an ELF file for this machine")]
    NotElf,
    #[error("bad {0}")]
    Malformed(&'static str),
    #[error("{0} too large")]
    TooLarge(&'static str),
    #[error("bad DWARF: {0}")]
    Dwarf(#[from] gimli::Error),
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl From<stacktap_host::Error> for Error {
    fn from(error: stacktap_host::Error) -> Self {
        match error {
            stacktap_host::Error::Io(error) => Self::Io(error),
            stacktap_host::Error::Stalled => Self::Stalled,
        }
    }
}

/// Counts the files that could not be read in full.
#[derive(Clone, Default)]
pub struct Faults(Arc<AtomicU64>);

impl Faults {
    /// Keeps a stream of broken files from flooding the log.
    const MAX_WARNINGS: u64 = 20;

    pub fn count(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }

    pub fn report(&self, path: &str, error: &Error) {
        if self.0.fetch_add(1, Ordering::Relaxed) < Self::MAX_WARNINGS {
            tracing::warn!("cannot read all of {path}: {error}; its stacks may be truncated or unnamed");
        } else {
            tracing::debug!("cannot read all of {path}: {error}");
        }
    }
}
