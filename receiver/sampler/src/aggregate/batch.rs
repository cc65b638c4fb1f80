//! What an interval hands to the naming thread.

use std::sync::Arc;

use hashbrown::HashSet;
use stacktap_model::{Link, Sample, Stacks, Thread};
use stacktap_runtimes::waits::Cause;
use stacktap_runtimes::{Language, ScriptCode};

use crate::files::Source;
use crate::labels::Labels;
use crate::processes::Owner;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LossReason {
    RingFull,
    Collision,
    Throttled,
    Backlog,
}

impl LossReason {
    /// The only frame of the samples that stand for such a loss.
    pub fn frame_name(self) -> &'static str {
        match self {
            Self::RingFull => "[lost: ring full]",
            Self::Collision => "[lost: collision]",
            Self::Throttled => "[lost: throttled]",
            Self::Backlog => "[lost: backlog]",
        }
    }
}

/// A stack that the readings of later intervals may refer to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Site {
    pub interval: u32,
    pub stack: u32,
}

/// What tells the samples of one process apart, beside their thread and their span.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Tags {
    pub labels: Option<Labels>,
    pub cause: Option<Cause>,
}

/// The thread of a sample, as the kernel side gave it.
pub type RawThread = (u32, [u8; 16]);

/// A finished interval, on its way to be named.
#[derive(Default)]
pub struct Batch {
    pub unix_nanos: std::ops::Range<u64>,
    /// No more will follow.
    pub is_last: bool,
    pub sources: Vec<Source>,
    /// For each source, the languages whose runtimes it holds.
    pub languages: Vec<Vec<&'static Language>>,
    /// What the addresses of script frames index.
    pub scripts: Vec<Arc<ScriptCode>>,
    /// An index into `sources`, and an address there.
    pub locations: Vec<(u32, u64)>,
    /// Of indices into `locations`.
    pub stacks: Stacks,
    /// What a sample's `resource` indexes.
    pub owners: Vec<Owner>,
    pub tags: Vec<Tags>,
    pub threads: Vec<Thread>,
    pub links: Vec<Link>,
    pub samples: Vec<Sample>,
    /// Counts the intervals.
    pub number: u32,
    /// The stacks that end in a request for memory.
    pub requests: HashSet<u32>,
    /// Samples of levels and of long waits, whose stacks are given by their sites.
    pub readings: Vec<(Site, Sample)>,
    /// Those that are still needed after this batch.
    pub lasting_sites: HashSet<Site>,
}
