//! The downloads that are under way, for a command whose user would rather wait than lack names.

use std::io::{self, Read};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use hashbrown::HashSet;

#[derive(Clone, Debug, Default)]
pub struct Downloads(Arc<(Mutex<State>, Condvar)>);

#[derive(Debug, Default)]
struct State {
    /// Build ids.
    pending: HashSet<String>,
    bytes: u64,
    is_abandoned: bool,
}

impl Downloads {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// How many files are awaited, and how many bytes have arrived in all. `None` if none is.
    pub fn progress(&self) -> Option<(usize, u64)> {
        let state = self.state();
        (!state.pending.is_empty() && !state.is_abandoned).then_some((state.pending.len(), state.bytes))
    }

    /// From now on, nothing waits.
    pub fn abandon(&self) {
        self.state().is_abandoned = true;
        self.0.1.notify_all();
    }

    pub(super) fn begin(&self, gnu_id: &str) {
        self.state().pending.insert(gnu_id.into());
    }

    pub(super) fn end(&self, gnu_id: &str) {
        self.state().pending.remove(gnu_id);
        self.0.1.notify_all();
    }

    pub(super) fn wait_for(&self, gnu_id: &str) {
        drop(
            self.0.1.wait_while(self.state(), |state| !state.is_abandoned && state.pending.contains(gnu_id)),
        );
    }
}

/// Counts what is read.
pub(super) struct Counted<'a, R>(pub R, pub &'a Downloads);

impl<R: Read> Read for Counted<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&count| self.1.state().bytes += count as u64)
    }
}
