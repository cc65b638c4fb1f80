//! How much of its cgroup's memory the process may take.

use crate::{MIN_LIMIT, cgroup};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allowance {
    /// The cgroup's limit, or a part of it while other processes use it too.
    Cgroup,
    /// A part of the cgroup's limit, even while no other process uses the cgroup.
    PartOfCgroup,
    /// This many bytes, or the cgroup's limit if that is less.
    Bytes(usize),
}

impl Allowance {
    /// The limit in bytes at this moment. `None` if nothing limits the process.
    pub(crate) fn bytes(self) -> Option<usize> {
        let least = cgroup::limits().map(|(_, bytes)| bytes).min();
        match self {
            Self::Bytes(bytes) => Some(least.map_or(bytes, |least| least.min(bytes))),
            // Only the limit of the nearest cgroup can be meant for this process alone.
            Self::Cgroup if !cgroup::is_shared(cgroup::limits().next()?.0) => least,
            Self::Cgroup | Self::PartOfCgroup => least.map(part_of),
        }
    }
}

/// A quarter of the limit, or up to half if the agent needs that much to work at all.
fn part_of(bytes: usize) -> usize {
    MIN_LIMIT.clamp(bytes / 4, bytes / 2)
}
