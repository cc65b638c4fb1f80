//! The containers or pods that a source has reported. An entry is kept for a while after it has ended and was
//! last looked up, since its samples are named later.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hashbrown::{HashMap, HashSet};
use stacktap_memory::Share;

/// Beyond this number, the entries that ended longest ago are evicted.
const MAX_ENTRIES: usize = 16_384;
/// The typical size of an entry, counted once for each of the three registries.
const ENTRY_BYTES: usize = 3 * 512;

pub(crate) trait Value: PartialEq {
    fn opts_out(&self) -> bool {
        false
    }
}

/// What the registries of one sampler have in common.
#[derive(Clone, Default)]
pub(crate) struct Registries {
    pub retention: Duration,
    /// Grows with every change in any of them.
    pub version: Arc<AtomicU64>,
}

pub(crate) struct Registry<T> {
    entries: Mutex<HashMap<Box<str>, Entry<T>>>,
    max_entries: usize,
    common: Registries,
}

struct Entry<T> {
    value: Arc<T>,
    gone_at: Option<Instant>,
}

impl Registries {
    pub fn create<T: Value>(&self, earlier: Option<&Registry<T>>) -> Registry<T> {
        let mut entries = HashMap::new();
        for (id, Entry { value, gone_at }) in earlier.map(Registry::lock).iter().flat_map(|all| all.iter()) {
            entries.insert(id.clone(), Entry { value: Arc::clone(value), gone_at: *gone_at });
        }
        Registry { entries: Mutex::new(entries), max_entries: MAX_ENTRIES, common: self.clone() }
    }
}

impl<T: Value> Registry<T> {
    pub fn with_room_for(self, max_entries: usize) -> Self {
        Self { max_entries, ..self }
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<Box<str>, Entry<T>>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self, id: &str) -> Option<Arc<T>> {
        let mut entries = self.lock();
        let entry = entries.get_mut(id)?;
        // A look-up extends the retention, since its processes may outlive it and its samples may still be
        // held.
        entry.gone_at = entry.gone_at.map(|_| Instant::now());
        Some(Arc::clone(&entry.value))
    }

    pub fn is_empty(&self) -> bool {
        self.lock().is_empty()
    }

    pub fn forget_if(&self, is_void: impl Fn(&T) -> bool) {
        if self.lock().extract_if(|_, entry| is_void(&entry.value)).count() > 0 {
            self.common.version.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// One that is not `is_present` is only kept for the retention time.
    pub fn insert(&self, id: &str, value: impl Into<Arc<T>>, is_present: bool) {
        let (value, mut entries) = (value.into(), self.lock());
        let is_full = entries.len() >= self.max_entries;
        // An opt-out is never forgotten merely to save memory.
        let spare_since = |entry: &Entry<T>| entry.gone_at.filter(|_| is_full || !entry.value.opts_out());
        if !entries.contains_key(id) && (is_full || entries.len() * ENTRY_BYTES > Share::Metadata.bytes()) {
            match entries.values().filter_map(spare_since).min() {
                Some(oldest) if is_full || Share::Metadata.is_exceeded_by(entries.len() * ENTRY_BYTES) => {
                    entries.retain(|_, entry| {
                        spare_since(entry).is_none_or(|time| time > oldest + Duration::from_secs(1))
                    })
                }
                None if is_full => return,
                _ => {}
            }
        }
        let earlier = entries.insert(
            id.into(),
            Entry { value: Arc::clone(&value), gone_at: (!is_present).then(Instant::now) },
        );
        if earlier.is_none_or(|earlier| earlier.value != value) {
            self.common.version.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn mark_gone_if(&self, is_gone: impl Fn(&str, &T) -> bool) {
        for (_, entry) in self.lock().iter_mut().filter(|(id, entry)| is_gone(id, &entry.value)) {
            entry.gone_at.get_or_insert_with(Instant::now);
        }
    }

    /// Marks every entry that a full listing lacks as ended.
    pub fn mark_gone_except(&self, listed: &HashSet<String>) {
        self.mark_gone_if(|id, _| !listed.contains(id));
    }

    pub fn sweep(&self, backlog: Duration) {
        let mut entries = self.lock();
        entries.retain(|_, entry| {
            entry.gone_at.is_none_or(|time| time.elapsed() < self.common.retention + backlog)
        });
        let room = 2 * entries.len();
        entries.shrink_to(room);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Value for usize {}

    fn registry(retention: Duration) -> Registry<usize> {
        Registries { retention, ..Registries::default() }.create(None)
    }

    #[test]
    fn what_is_gone_stays_for_the_retention_time_only() {
        for (retention, is_kept) in [(Duration::from_secs(3600), true), (Duration::ZERO, false)] {
            let registry = registry(retention);
            registry.insert("stays", 1, true);
            registry.insert("goes", 2, true);
            registry.mark_gone_except(&HashSet::from(["stays".into()]));
            registry.sweep(Duration::ZERO);
            assert_eq!((registry.get("stays").is_some(), registry.get("goes").is_some()), (true, is_kept));
        }
    }

    #[test]
    fn churn_neither_grows_it_nor_pushes_out_what_runs() {
        let registry = registry(Duration::from_secs(3600));
        registry.insert("running", 0, true);
        (0..3 * MAX_ENTRIES).for_each(|number| registry.insert(&number.to_string(), number, false));
        assert!(registry.lock().len() <= MAX_ENTRIES && registry.get("running").is_some());
    }
}
