//! Counts the probes of all processes, and closes them in waves.
//!
//! A close first waits for RCU, for up to a tenth of a second, and closes that begin together share that
//! wait. It then waits again under a global lock: briefly, unless another is in its first wait.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use super::files::ProbedFile;

const MAX_WAVE: usize = 256;
const STACK_BYTES: usize = 128 << 10;
const BACKLOG_WAIT: Duration = Duration::from_secs(2);
const LAST_WAIT: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Census {
    state: Mutex<State>,
    wave_ended: Condvar,
}

#[derive(Default)]
struct State {
    /// With those that are being closed.
    open: usize,
    /// Each probe goes before its file's lease.
    waiting: VecDeque<(OwnedFd, Arc<ProbedFile>)>,
    is_closing: bool,
}

impl Census {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn is_closing(&self) -> bool {
        self.state().is_closing
    }

    pub fn count_one(&self) {
        self.state().open += 1;
    }

    /// Waits while more than a wave is left, so that probes are not opened faster than they can be closed.
    pub fn open_after_backlog(&self) -> usize {
        drop(
            self.wave_ended
                .wait_timeout_while(self.state(), BACKLOG_WAIT, |state| state.waiting.len() > MAX_WAVE),
        );
        self.state().open
    }

    pub fn wait_until_closed(&self) {
        drop(self.wave_ended.wait_timeout_while(self.state(), LAST_WAIT, |state| state.is_closing));
    }

    pub fn close(self: &Arc<Self>, probes: Vec<OwnedFd>, file: &Arc<ProbedFile>) {
        let mut state = self.state();
        state.waiting.extend(probes.into_iter().map(|probe| (probe, Arc::clone(file))));
        let is_running = std::mem::replace(&mut state.is_closing, true);
        drop(state);
        let census = Arc::clone(self);
        if !is_running && closer().spawn(move || census.close_waiting()).is_err() {
            self.close_waiting();
        }
    }

    fn close_waiting(&self) {
        let mut state = self.state();
        while !state.waiting.is_empty() {
            let count = state.waiting.len().min(MAX_WAVE);
            let wave: Vec<_> = state.waiting.drain(..count).collect();
            drop(state);
            thread::scope(|scope| {
                // A probe for which no thread can be made is closed here.
                wave.into_iter().for_each(|probe| drop(closer().spawn_scoped(scope, move || drop(probe))));
            });
            state = self.state();
            state.open -= count;
            self.wave_ended.notify_all();
        }
        state.is_closing = false;
        self.wave_ended.notify_all();
    }
}

fn closer() -> thread::Builder {
    thread::Builder::new().name("stacktap-close".into()).stack_size(STACK_BYTES)
}
