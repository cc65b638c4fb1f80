//! Bounds the memory that files can make the agent fill, all of them together.

use stacktap_memory::{Lease, Share};

use crate::error::{Error, Result};

const MAX_BYTES: usize = 256 << 20;
/// So much is always granted, so that hostile files cannot starve the usual ones.
const FREE_BYTES: u64 = 64 << 10;

/// To be held as long as the memory is.
pub(crate) struct Allowance {
    _lease: Option<Lease>,
}

impl Allowance {
    pub fn of(bytes: u64, what: &'static str) -> Result<Self> {
        let lease = || Share::FileContents.lease(bytes as usize, MAX_BYTES).ok_or(Error::TooLarge(what));
        Ok(Self { _lease: (bytes > FREE_BYTES).then(lease).transpose()? })
    }
}
