//! What a source has told us, kept a while after it is gone: its samples are named later.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hashbrown::{HashMap, HashSet};
use stacktap_memory::Share;

/// Beyond this, the entries that have been gone longest make room.
const MAX_ENTRIES: usize = 16_384;
/// A usual entry, once in each of the three registries.
const ENTRY_BYTES: usize = 3 * 512;

pub(crate) struct Registry<T> {
    entries: Mutex<HashMap<Box<str>, Entry<T>>>,
    retention: Duration,
    /// Grows with every change, in this registry or another.
    version: Arc<AtomicU64>,
}

struct Entry<T> {
    value: Arc<T>,
    gone_at: Option<Instant>,
}

impl<T: PartialEq> Registry<T> {
    pub fn new(retention: Duration, version: &Arc<AtomicU64>) -> Self {
        Self { entries: Mutex::default(), retention, version: Arc::clone(version) }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Box<str>, Entry<T>>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self, id: &str) -> Option<Arc<T>> {
        self.lock().get(id).map(|entry| Arc::clone(&entry.value))
    }

    /// One that is not `is_present` is only kept for the retention time.
    pub fn insert(&self, id: &str, value: impl Into<Arc<T>>, is_present: bool) {
        let (value, mut entries) = (value.into(), self.lock());
        let is_full = entries.len() >= MAX_ENTRIES;
        if !entries.contains_key(id) && (is_full || entries.len() * ENTRY_BYTES > Share::Metadata.bytes()) {
            match entries.values().filter_map(|entry| entry.gone_at).min() {
                Some(oldest) if is_full || Share::Metadata.is_exceeded_by(entries.len() * ENTRY_BYTES) => {
                    entries.retain(|_, entry| {
                        entry.gone_at.is_none_or(|time| time > oldest + Duration::from_secs(1))
                    })
                }
                None if is_full => return,
                // To save memory is no reason to miss the opt-out of a container that runs.
                _ => {}
            }
        }
        let earlier = entries.insert(
            id.into(),
            Entry { value: Arc::clone(&value), gone_at: (!is_present).then(Instant::now) },
        );
        if earlier.is_none_or(|earlier| earlier.value != value) {
            self.version.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn mark_gone_if(&self, is_gone: impl Fn(&str, &T) -> bool) {
        for (_, entry) in self.lock().iter_mut().filter(|(id, entry)| is_gone(id, &entry.value)) {
            entry.gone_at.get_or_insert_with(Instant::now);
        }
    }

    /// After a full listing.
    pub fn mark_gone_except(&self, listed: &HashSet<String>) {
        self.mark_gone_if(|id, _| !listed.contains(id));
    }

    pub fn sweep(&self, backlog: Duration) {
        let mut entries = self.lock();
        entries.retain(|_, entry| entry.gone_at.is_none_or(|time| time.elapsed() < self.retention + backlog));
        let room = 2 * entries.len();
        entries.shrink_to(room);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_gone_stays_for_the_retention_time_only() {
        for (retention, is_kept) in [(Duration::from_secs(3600), true), (Duration::ZERO, false)] {
            let registry = Registry::<u8>::new(retention, &Arc::default());
            registry.insert("stays", 1, true);
            registry.insert("goes", 2, true);
            registry.mark_gone_except(&HashSet::from(["stays".into()]));
            registry.sweep(Duration::ZERO);
            assert_eq!((registry.get("stays").is_some(), registry.get("goes").is_some()), (true, is_kept));
        }
    }

    #[test]
    fn churn_neither_grows_it_nor_pushes_out_what_runs() {
        let registry = Registry::<usize>::new(Duration::from_secs(3600), &Arc::default());
        registry.insert("running", 0, true);
        (0..3 * MAX_ENTRIES).for_each(|number| registry.insert(&number.to_string(), number, false));
        assert!(registry.lock().len() <= MAX_ENTRIES && registry.get("running").is_some());
    }
}
