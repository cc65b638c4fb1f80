//! What a source has told us, kept a while after it is gone: its samples are named later.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use hashbrown::{HashMap, HashSet};

/// Beyond this, the entries that have been gone longest make room.
const MAX_ENTRIES: usize = 16_384;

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
        if entries.len() >= MAX_ENTRIES && !entries.contains_key(id) {
            let Some(oldest) = entries.values().filter_map(|entry| entry.gone_at).min() else { return };
            entries
                .retain(|_, entry| entry.gone_at.is_none_or(|time| time > oldest + Duration::from_secs(1)));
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

    pub fn sweep(&self) {
        let mut entries = self.lock();
        entries.retain(|_, entry| entry.gone_at.is_none_or(|time| time.elapsed() < self.retention));
        let room = 2 * entries.len();
        entries.shrink_to(room);
    }
}

/// Whether a source is answering. Logs each outage once, and its end.
pub(crate) struct Health {
    source: &'static str,
    is_down: AtomicBool,
    has_warned: AtomicBool,
}

impl Health {
    pub fn new(source: &'static str) -> Self {
        Self { source, is_down: AtomicBool::new(false), has_warned: AtomicBool::new(false) }
    }

    pub fn is_down(&self) -> bool {
        self.is_down.load(Ordering::Relaxed)
    }

    /// A source that nobody has asked for or needed yet goes down without a word.
    pub fn down(&self, cause: &str, is_needed: bool) {
        self.is_down.store(true, Ordering::Relaxed);
        if is_needed && !self.has_warned.swap(true, Ordering::Relaxed) {
            let cause = crate::selection::bounded(cause);
            tracing::warn!(
                "{} is not answering, so its containers have only their ids for now: {cause:.400}",
                self.source
            );
        }
    }

    pub fn up(&self) {
        self.is_down.store(false, Ordering::Relaxed);
        if self.has_warned.swap(false, Ordering::Relaxed) {
            tracing::info!("{} is answering again", self.source);
        }
    }
}

/// An error with its causes, each said once.
pub(crate) fn explain(error: &(dyn std::error::Error + 'static)) -> String {
    let causes = std::iter::successors(error.source(), |error| error.source()).map(ToString::to_string);
    causes.fold(
        error.to_string(),
        |text, cause| if text.contains(&cause) { text } else { format!("{text}: {cause}") },
    )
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
            registry.sweep();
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
