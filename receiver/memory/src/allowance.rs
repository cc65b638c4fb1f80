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
        let mut limits = cgroup::limits();
        // Only the nearest can be meant for this process. Those above it are always shared.
        let own = match self {
            Self::Bytes(bytes) => bytes,
            Self::PartOfCgroup => part_of(limits.next()?.1),
            Self::Cgroup => match limits.next()? {
                (folder, bytes) if cgroup::is_shared(folder) => part_of(bytes),
                (_, bytes) => bytes,
            },
        };
        Some(limits.map(|(_, bytes)| bytes).fold(own, usize::min))
    }
}

/// A quarter, or up to half if it needs that to work at all.
fn part_of(bytes: usize) -> usize {
    MIN_LIMIT.clamp(bytes / 4, bytes / 2)
}
