//! The processes that are named, as a bit for each PID.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicU64, Ordering};

/// A further scan finds what a descendant started between the scan before and its own mark.
const MAX_SCANS: usize = 3;

/// The processes to sample. What they start is a target too.
#[derive(Clone, Debug, Default)]
pub struct Targets {
    pub pids: Vec<u32>,
    /// Adds each program that this process starts, from its first instruction.
    pub own_children: bool,
    /// Whether the descendants that they already have are targets too.
    pub with_descendants: bool,
    /// Samples the other processes too, and only flags these.
    pub among_others: bool,
}

/// Says whether the mark is new.
fn mark(bits: &[AtomicU64], pid: u32) -> bool {
    let bit = 1 << (pid % 64);
    bits.get(pid as usize / 64).is_some_and(|word| word.fetch_or(bit, Ordering::Relaxed) & bit == 0)
}

impl Targets {
    pub(crate) fn mark(&self, bits: &[AtomicU64]) {
        self.pids.iter().for_each(|&pid| _ = mark(bits, pid));
    }

    /// Call it once the kernel side passes marks on to new children.
    pub(crate) fn mark_descendants(&self, bits: &[AtomicU64]) {
        for _ in 0..if self.pids.is_empty() { 0 } else { MAX_SCANS } {
            let (children, mut waiting) = (children_by_parent(), self.pids.clone());
            // A PID that is reused during the scan could close a circle.
            let (mut seen, mut has_new) = (HashSet::from([std::process::id()]), false);
            while let Some(parent) = waiting.pop() {
                for &child in children.get(&parent).into_iter().flatten().filter(|&&child| seen.insert(child))
                {
                    has_new |= mark(bits, child);
                    waiting.push(child);
                }
            }
            if !has_new {
                return;
            }
        }
    }
}

fn children_by_parent() -> HashMap<u32, Vec<u32>> {
    let parent_of = |pid: u32| {
        let stat = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
        // The name before these fields may hold anything.
        let fields = stat.rsplit(|&byte| byte == b')').next()?;
        str::from_utf8(fields).ok()?.split_whitespace().nth(1)?.parse().ok()
    };
    let mut children = HashMap::<_, Vec<_>>::new();
    for pid in stacktap_host::live().numbers_in("/proc") {
        parent_of(pid).inspect(|&parent| children.entry(parent).or_default().push(pid));
    }
    children
}
