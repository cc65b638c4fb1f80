//! What became of the samples that an exporter was given.

use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DropReason {
    /// By a `filter` processor.
    Filtered,
    /// The backend has no place for this profile type.
    Unsupported,
    /// Left out to meet the budget; the samples that were kept stand for them.
    Thinned,
    /// A single sample is larger than a request may be or than the budget allows, or a single profile is larger
    /// than the viewer's window.
    TooLarge,
    QueueFull,
    /// The server's refusal was final.
    Rejected,
    /// The server kept a part of the request, and does not say which.
    PartlyRejected,
    RetriesExhausted,
    /// Its record on disk was torn or has gone.
    Damaged,
    Shutdown,
}

impl DropReason {
    const NAMES: [&str; 10] = [
        "filtered",
        "unsupported",
        "thinned",
        "too_large",
        "queue_full",
        "rejected",
        "partly_rejected",
        "retries_exhausted",
        "damaged",
        "shutdown",
    ];
}

/// At every moment, `received + recovered = exported + dropped + queued`, in samples.
#[derive(Clone, Copy, Debug, Default)]
pub struct Delivery {
    pub received: u64,
    /// Found in the disk queue at the start.
    pub recovered: u64,
    pub exported: u64,
    dropped: [u64; DropReason::NAMES.len()],
    pub queued: u64,
    pub queued_requests: u64,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
    pub failed_attempts: u64,
}

impl Delivery {
    pub fn count_drop(&mut self, reason: DropReason, samples: u64) {
        self.dropped[reason as usize] += samples;
    }

    pub fn dropped(&self) -> u64 {
        self.dropped.iter().sum()
    }

    pub fn dropped_by_reason(&self) -> impl Iterator<Item = (&'static str, u64)> {
        DropReason::NAMES.into_iter().zip(self.dropped)
    }
}

impl fmt::Display for Delivery {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { received, recovered, exported, queued, .. } = self;
        write!(out, "exported={exported} dropped={} queued={queued}", self.dropped())?;
        write!(out, " received={received} recovered={recovered}")?;
        let mut reasons = self.dropped_by_reason().filter(|&(_, samples)| samples > 0);
        reasons.try_for_each(|(reason, samples)| write!(out, " dropped_{reason}={samples}"))
    }
}
