//! Runs file system calls on a helper thread, since NFS and FUSE can block a caller for ever.

use std::cell::{Cell, RefCell};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::error::{Error, Result};

const DEADLINE: Duration = Duration::from_secs(2);
/// A call that is merely slow may still fill a cache.
const GRACE: Duration = Duration::from_secs(8);
const MAX_STUCK_THREADS: usize = 32;

type Job = Box<dyn FnOnce() + Send>;

thread_local! {
    static HELPER: RefCell<Option<Sender<Job>>> = const { RefCell::new(None) };
    static ABANDONED_AT: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Whether this thread runs a call that was given up long ago, and should fail as soon as it can.
pub fn is_abandoned() -> bool {
    ABANDONED_AT.get().is_some_and(|time| Instant::now() > time)
}

/// The devices on which a helper is stuck. Further calls to them fail at once.
fn stalled_devices() -> MutexGuard<'static, Vec<u64>> {
    static STALLED: Mutex<Vec<u64>> = Mutex::new(Vec::new());
    STALLED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Gives up on `call` after two seconds. `device` names what it waits for.
pub fn within_deadline<T: Send + 'static>(
    device: u64,
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let stalled = stalled_devices();
    if stalled.contains(&device) || stalled.len() >= MAX_STUCK_THREADS {
        return Err(Error::Stalled);
    }
    drop(stalled);

    let helper = match HELPER.try_with(RefCell::take) {
        Ok(Some(helper)) => helper,
        _ => spawn_helper()?,
    };
    let (reply, result) = mpsc::sync_channel(1);
    let _ = helper.send(Box::new(move || {
        ABANDONED_AT.set(Some(Instant::now() + DEADLINE + GRACE));
        drop(reply.send(call()));
    }));
    match result.recv_timeout(DEADLINE) {
        Ok(result) => {
            let _ = HELPER.try_with(|slot| slot.replace(Some(helper)));
            result
        }
        Err(RecvTimeoutError::Disconnected) => Err(Error::Stalled),
        Err(RecvTimeoutError::Timeout) => {
            stalled_devices().push(device);
            let _ = helper.send(Box::new(move || stalled_devices().retain(|&stalled| stalled != device)));
            Err(Error::Stalled)
        }
    }
}

fn spawn_helper() -> Result<Sender<Job>> {
    let (sender, jobs) = mpsc::channel::<Job>();
    thread::Builder::new()
        .name("stacktap-files".into())
        .spawn(move || jobs.into_iter().for_each(|job| job()))?;
    Ok(sender)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stuck_device_is_avoided_until_it_answers() {
        let (release, blocked) = mpsc::channel::<()>();
        assert!(matches!(within_deadline(u64::MAX, move || Ok(blocked.recv())), Err(Error::Stalled)));
        assert!(matches!(within_deadline(u64::MAX, || Ok(1)), Err(Error::Stalled)));
        assert_eq!(within_deadline(u64::MAX - 1, || Ok(2)).unwrap(), 2);
        drop(release);
        while within_deadline(u64::MAX, || Ok(())).is_err() {
            thread::yield_now();
        }
    }
}
