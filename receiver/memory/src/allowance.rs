//! How much of its cgroup's memory the process may take.

use crate::{MIN_LIMIT, cgroup};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allowance {
    /// The cgroup's limit, or a part of it while other processes use it too.
    Cgroup,
    /// That part in any case.
    PartOfCgroup,
    /// Or the cgroup's limit, if that is less.
    Bytes(usize),
}

impl Allowance {
    /// As things are now. `None` if nothing limits it.
    pub(crate) fn bytes(self) -> Option<usize> {
        let least = cgroup::limits().map(|(_, bytes)| bytes).min();
        match self {
            Self::Bytes(bytes) => Some(least.map_or(bytes, |least| least.min(bytes))),
            // Only the nearest can be meant for this process alone.
            Self::Cgroup if !cgroup::is_shared(cgroup::limits().next()?.0) => least,
            Self::Cgroup | Self::PartOfCgroup => least.map(part_of),
        }
    }
}

/// A quarter, or up to half if it needs that to work at all.
fn part_of(bytes: usize) -> usize {
    MIN_LIMIT.clamp(bytes / 4, bytes / 2)
}
