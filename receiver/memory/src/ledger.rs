//! Tracks the memory limit, the fixed costs that count against it, and the room that is left for caches.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{LazyLock, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crate::{Allowance, MIB, cgroup};

/// Loading the eBPF programs takes most of this for a moment.
pub const MIN_LIMIT: usize = 48 * MIB;
/// For the executable's pages. The kernel can drop them, but an agent without them would crawl.
const CODE_BYTES: usize = 12 * MIB;
/// The kernel's symbols, thread stacks, connections and compressors.
const BASE_HEAP_BYTES: usize = 6 * MIB;
const MIN_ROOM: usize = 4 * MIB;
const MAX_HALVINGS: u32 = 3;

static ROOM: AtomicUsize = AtomicUsize::new(usize::MAX);
static LEDGER: Mutex<Ledger> = Mutex::new(Ledger { limits: Vec::new(), kernel_bytes: 0, halvings: 0 });

struct Ledger {
    /// Each limit with its present value in bytes. During a reload there are two.
    limits: Vec<(Allowance, Option<usize>)>,
    kernel_bytes: usize,
    halvings: u32,
}

impl Ledger {
    fn limit(&self) -> Option<usize> {
        self.limits.iter().filter_map(|&(_, bytes)| bytes).min()
    }
}

fn with_ledger<T>(change: impl FnOnce(&mut Ledger) -> T) -> T {
    let mut ledger = LEDGER.lock().unwrap_or_else(PoisonError::into_inner);
    let result = change(&mut ledger);
    let spent = CODE_BYTES + BASE_HEAP_BYTES + ledger.kernel_bytes;
    let room = |limit| high_mark(limit).saturating_sub(spent).max(MIN_ROOM) >> ledger.halvings;
    ROOM.store(ledger.limit().map_or(usize::MAX, room), Ordering::Relaxed);
    result
}

/// The most that the agent plans to use. The rest is for what it cannot count: page tables, socket buffers
/// and heap fragmentation.
fn high_mark(limit: usize) -> usize {
    limit / 8 * 7
}

pub(crate) fn room() -> usize {
    ROOM.load(Ordering::Relaxed)
}

pub fn limit() -> Option<usize> {
    with_ledger(|ledger| ledger.limit())
}

/// What counts against the limit: anonymous memory as the kernel tells it, eBPF maps, perf rings and code.
pub fn used_bytes() -> usize {
    static STATUS: LazyLock<Option<File>> = LazyLock::new(|| File::open("/proc/self/status").ok());
    let mut text = [0; 4096];
    let length = STATUS.as_ref().and_then(|file| file.read_at(&mut text, 0).ok()).unwrap_or(0);
    cgroup::anonymous_bytes(&text[..length]) + CODE_BYTES + with_ledger(|ledger| ledger.kernel_bytes)
}

/// The memory that can be taken for a moment, if the kernel drops the executable's pages for it.
pub fn free_bytes() -> usize {
    limit().map_or(usize::MAX, |limit| (limit + CODE_BYTES / 2).saturating_sub(used_bytes()))
}

/// A limit that is in force until it is dropped. If there are several, the lowest applies.
pub struct Limit(Allowance);

impl Limit {
    pub fn impose(allowance: Allowance) -> Self {
        let bytes = allowance.bytes();
        with_ledger(|ledger| ledger.limits.push((allowance, bytes)));
        bytes.into_iter().for_each(announce);
        Self(allowance)
    }
}

fn announce(bytes: usize) {
    match bytes / MIB {
        mebibytes if bytes < MIN_LIMIT => tracing::warn!(
            "the cgroup leaves {mebibytes} MiB of memory, and stacktap may be killed with less than {} MiB",
            MIN_LIMIT / MIB
        ),
        mebibytes => tracing::debug!("memory is limited to {mebibytes} MiB"),
    }
}

/// Reads the limits again, since a cgroup can be resized or joined by other processes. Returns whether the
/// limit has fallen.
fn review_limits() -> bool {
    let before = limit();
    for (allowance, _) in with_ledger(|ledger| ledger.limits.clone()) {
        let bytes = allowance.bytes();
        with_ledger(|ledger| {
            ledger.limits.iter_mut().filter(|limit| limit.0 == allowance).for_each(|limit| limit.1 = bytes)
        });
    }
    let news = limit().filter(|&bytes| Some(bytes) != before);
    news.inspect(|&bytes| announce(bytes)).is_some_and(|bytes| before.is_none_or(|before| bytes < before))
}

impl Drop for Limit {
    fn drop(&mut self) {
        with_ledger(|ledger| {
            let own = ledger.limits.iter().position(|&(allowance, _)| allowance == self.0);
            own.map(|index| ledger.limits.swap_remove(index))
        });
    }
}

/// Counts an eBPF map or a perf ring against the limit, until it is dropped.
pub struct KernelMemory(usize);

impl KernelMemory {
    pub fn new(bytes: usize) -> Self {
        with_ledger(|ledger| ledger.kernel_bytes += bytes);
        Self(bytes)
    }
}

impl Drop for KernelMemory {
    fn drop(&mut self) {
        with_ledger(|ledger| ledger.kernel_bytes -= self.0);
    }
}

/// Caches only estimate their sizes. This measures the whole, and halves every share while that is too much.
pub struct Watch {
    last_look: Instant,
    last_change: Instant,
    last_review: Instant,
}

impl Default for Watch {
    fn default() -> Self {
        Self { last_look: Instant::now(), last_change: Instant::now(), last_review: Instant::now() }
    }
}

impl Watch {
    const LOOK_PERIOD: Duration = Duration::from_millis(20);
    const REVIEW_PERIOD: Duration = Duration::from_secs(5);
    /// Lets one halving take effect before the next.
    const HALVING_PERIOD: Duration = Duration::from_millis(500);
    const DOUBLING_PERIOD: Duration = Duration::from_secs(30);

    /// Call it often. Returns true when the shares have shrunk, and caches should be swept at once.
    pub fn look(&mut self) -> bool {
        if self.last_review.elapsed() >= Self::REVIEW_PERIOD {
            self.last_review = Instant::now();
            if review_limits() {
                return true;
            }
        }
        if room() == usize::MAX || self.last_look.elapsed() < Self::LOOK_PERIOD {
            return false;
        }
        self.last_look = Instant::now();
        let Some(limit) = limit() else { return false };
        let (used, since) = (used_bytes(), self.last_change.elapsed());
        let is_tight = used > high_mark(limit) && since > Self::HALVING_PERIOD;
        if is_tight {
            self.last_change = self.last_look;
            with_ledger(|ledger| ledger.halvings = (ledger.halvings + 1).min(MAX_HALVINGS));
            tracing::warn!(
                "{} of the {} MiB of `memory_limit` are in use, so all caches shrink",
                used / MIB,
                limit / MIB
            );
        } else if used < limit / 4 * 3 && since > Self::DOUBLING_PERIOD {
            self.last_change = self.last_look;
            with_ledger(|ledger| ledger.halvings = ledger.halvings.saturating_sub(1));
        }
        is_tight
    }
}
