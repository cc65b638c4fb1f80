//! The part of the memory limit that each cache gets, and what is lost when that is not enough.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crate::ledger;

macro_rules! shares {
    ($($variant:ident $name:literal $percent:literal $loss:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Share { $($variant,)+ }

        impl Share {
            pub const ALL: &[Self] = &[$(Self::$variant,)+];

            /// For the log and the metrics.
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)+ }
            }

            fn percent(self) -> usize {
                match self { $(Self::$variant => $percent,)+ }
            }

            fn loss(self) -> &'static str {
                match self { $(Self::$variant => $loss,)+ }
            }
        }

        const _: () = assert!(0 $(+ $percent)+ == 100);
    };
}

// docs/limits.md repeats this table.
shares! {
    Batches "batches" 20 "batches leave early",
    Names "names" 8 "some frames of a batch get no names",
    Symbols "symbols" 16 "symbol tables are built again, and a file whose table does not fit gets no names",
    FileContents "file_contents" 6 "compressed or unindexed debug information is skipped",
    UnwindTables "unwind_tables" 10 "more stacks are finished in user space",
    Processes "processes" 8 "idle processes are forgotten, and read from /proc when they are next sampled",
    ScriptNames "script_names" 9 "script code is read again",
    JitNames "jit_names" 8 "compiled code is read again, or gets no names",
    Metadata "metadata" 3 "containers that have ended are forgotten early",
    Queues "queues" 12 "the oldest profiles that wait for a backend or a viewer are dropped",
}

struct Account {
    sheddings: AtomicU64,
    leased_bytes: AtomicUsize,
    portions: AtomicUsize,
}

static ACCOUNTS: [Account; Share::ALL.len()] = [const {
    Account { sheddings: AtomicU64::new(0), leased_bytes: AtomicUsize::new(0), portions: AtomicUsize::new(0) }
}; _];

impl Share {
    fn account(self) -> &'static Account {
        &ACCOUNTS[self as usize]
    }

    /// The bytes that the share may hold at the moment. Without a limit, this is more than any machine has.
    pub fn bytes(self) -> usize {
        ledger::room() / 100 * self.percent()
    }

    /// If this returns true, the caller must free something. The event is counted and logged here.
    pub fn is_exceeded_by(self, bytes: usize) -> bool {
        let is_exceeded = bytes > self.bytes();
        if is_exceeded {
            self.note_shedding();
        }
        is_exceeded
    }

    /// Counts and logs that a cache has dropped something to stay within [`Self::bytes`].
    #[cold]
    pub fn note_shedding(self) {
        // The log line comes at growing intervals, since a tight limit is reached all the time.
        let count = self.account().sheddings.fetch_add(1, Relaxed) + 1;
        if count == 16u64.pow(count.ilog(16)) {
            let (name, kibibytes) = (self.name(), self.bytes() >> 10);
            tracing::warn!("`memory_limit` leaves {kibibytes} KiB for {name}, so {}", self.loss());
        }
    }

    pub fn sheddings(self) -> u64 {
        self.account().sheddings.load(Relaxed)
    }

    /// Reserves bytes for one of many owners. Together they may hold `max_bytes`, or the share if that is
    /// less.
    pub fn lease(self, bytes: usize, max_bytes: usize) -> Option<Lease> {
        let add = |leased: usize| {
            leased.checked_add(bytes).filter(|&total| total <= max_bytes && !self.is_exceeded_by(total))
        };
        self.account().leased_bytes.fetch_update(Relaxed, Relaxed, add).ok()?;
        Some(Lease { share: self, bytes })
    }

    /// Gives one of several caches an equal part of the share, so that none can starve the others.
    pub fn portion(self) -> Portion {
        self.account().portions.fetch_add(1, Relaxed);
        Portion(self)
    }
}

/// Reserved bytes of a share. Dropping the lease releases them.
pub struct Lease {
    share: Share,
    bytes: usize,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.share.account().leased_bytes.fetch_sub(self.bytes, Relaxed);
    }
}

/// An equal part of a share.
pub struct Portion(Share);

impl Portion {
    pub fn bytes(&self) -> usize {
        self.0.bytes() / self.0.account().portions.load(Relaxed)
    }

    /// As [`Share::is_exceeded_by`].
    pub fn is_exceeded_by(&self, bytes: usize) -> bool {
        self.0.is_exceeded_by(bytes.saturating_mul(self.0.account().portions.load(Relaxed)))
    }
}

impl Drop for Portion {
    fn drop(&mut self) {
        self.0.account().portions.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Allowance, KernelMemory, Limit, MIB};

    // One test, since the limit is the process's.
    #[test]
    fn shares_follow_the_least_limit_and_what_the_kernel_takes() {
        let total = || Share::ALL.iter().map(|share| share.bytes()).sum::<usize>();
        assert!(!Share::Queues.is_exceeded_by(1 << 40));
        let wide = Limit::impose(Allowance::Bytes(1000 * MIB));
        let under_wide = total();
        let narrow = Limit::impose(Allowance::Bytes(100 * MIB));
        let under_narrow = total();
        assert!((50 * MIB..100 * MIB).contains(&under_narrow) && under_wide > 800 * MIB);
        let maps = KernelMemory::new(20 * MIB);
        assert!((under_narrow - total()).abs_diff(20 * MIB) < 100);

        let (one, other) = (Share::Queues.portion(), Share::Queues.portion());
        assert!(!one.is_exceeded_by(other.bytes()) && one.is_exceeded_by(Share::Queues.bytes() / 2 + 1));
        drop(other);
        assert_eq!((one.bytes(), Share::Queues.sheddings()), (Share::Queues.bytes(), 1));

        let most = || Share::FileContents.lease(Share::FileContents.bytes() / 3 * 2, usize::MAX);
        let first = most();
        assert!(first.is_some() && most().is_none());
        drop(first);
        assert!(most().is_some() && Share::FileContents.lease(2, 1).is_none());

        drop((narrow, maps));
        assert_eq!(total(), under_wide);
        drop(wide);
        assert_eq!(crate::limit(), None);
    }
}
