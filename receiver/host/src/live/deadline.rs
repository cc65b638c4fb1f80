//! Runs calls that may block on a helper thread, since NFS and FUSE can hold a caller for ever.
//!
//! Each call runs in a *lane*, which names what it waits for: a device, a process or a path. A lane
//! in which a call is stuck fails at once until that call returns, and other lanes go on.

use std::cell::{Cell, OnceCell, RefCell};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, Result};

const DEADLINE: Duration = Duration::from_secs(2);
/// A call that is merely slow may still fill a cache.
const GRACE: Duration = Duration::from_secs(8);
/// Files without a disk, and processes, that are blocked for this long are taken to be stuck. The ring
/// has room for about twice as long of samples that bring their stacks.
const FIRST_WAIT: Duration = Duration::from_millis(250);
/// A lost server takes many mounts with it. Each stall within this time quarters the wait for the next.
const STORM_TIME: Duration = Duration::from_secs(10);
/// A lane that has stalled gets a short wait for this long.
const PROBATION: Duration = Duration::from_secs(300);
const WAIT_ON_PROBATION: Duration = Duration::from_millis(20);
const LEAST_WAIT: Duration = Duration::from_millis(5);
const LEAST_WAIT_FOR_DISK: Duration = Duration::from_millis(250);
/// Anyone can make FUSE mounts, so disks have threads of their own beyond these.
const MAX_STUCK_THREADS: usize = 1024;
const MAX_STUCK_ON_DISKS: usize = 256;

type Job = Box<dyn FnOnce() + Send>;

struct Helper {
    jobs: Sender<Job>,
    state: Arc<HelperState>,
}

#[derive(Default)]
struct HelperState {
    thread_id: AtomicI32,
    lane: AtomicU64,
    /// The lane is a file system that is not a disk, but mostly lies on one.
    is_layered: AtomicBool,
}

struct Stall {
    lane: u64,
    helper: Arc<HelperState>,
    /// What the helper is to drop once the lane answers.
    parked: Vec<Box<dyn Send>>,
}

struct Stalls {
    present: Vec<Stall>,
    /// Each lane's latest, oldest first.
    past: Vec<(u64, Instant)>,
}

thread_local! {
    static HELPER: RefCell<Option<Helper>> = const { RefCell::new(None) };
    /// Set on helper threads.
    static OWN_STATE: OnceCell<Arc<HelperState>> = const { OnceCell::new() };
    static ABANDONED_AT: Cell<Option<Instant>> = const { Cell::new(None) };
}

fn stalls() -> MutexGuard<'static, Stalls> {
    static STALLS: Mutex<Stalls> = Mutex::new(Stalls { present: Vec::new(), past: Vec::new() });
    STALLS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Devices without a disk have the major number 0, and other lanes have high bits set.
fn is_disk(lane: u64) -> bool {
    (1..1 << 12).contains(&rustix::fs::major(lane))
}

impl Stalls {
    fn admits(&self, lane: u64) -> Result<()> {
        let room = MAX_STUCK_THREADS + if is_disk(lane) { MAX_STUCK_ON_DISKS } else { 0 };
        let is_open = self.present.len() < room && self.present.iter().all(|stall| stall.lane != lane);
        is_open.then_some(()).ok_or(Error::Stalled)
    }

    /// How long a call may stay blocked in this lane.
    fn longest_wait(&self, lane: u64, is_on_disk: bool) -> Duration {
        let (first, least) =
            if is_on_disk { (DEADLINE, LEAST_WAIT_FOR_DISK) } else { (FIRST_WAIT, LEAST_WAIT) };
        let has_stalled = self.past.iter().any(|(other, time)| *other == lane && time.elapsed() < PROBATION);
        let storm = self.past.iter().rev().take(4).filter(|(_, time)| time.elapsed() < STORM_TIME).count();
        let most = if has_stalled { WAIT_ON_PROBATION } else { first };
        (first / 4u32.pow(storm as u32)).min(most).max(least)
    }

    fn note(&mut self, lane: u64, helper: &Arc<HelperState>) {
        self.present.push(Stall { lane, helper: Arc::clone(helper), parked: Vec::new() });
        self.past.retain(|(other, time)| *other != lane && time.elapsed() < PROBATION);
        self.past.push((lane, Instant::now()));
    }
}

/// Whether this thread runs a call that was given up long ago, and should fail as soon as it can.
pub fn is_abandoned() -> bool {
    ABANDONED_AT.get().is_some_and(|time| Instant::now() > time)
}

/// Whether a call in this lane would fail at once.
pub fn is_stuck(lane: u64) -> bool {
    stalls().admits(lane).is_err()
}

/// Gives up on `call` after two seconds, or sooner if it is blocked.
pub fn within_deadline<T: Send + 'static>(
    lane: u64,
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    stalls().admits(lane)?;
    run(lane, None, call)
}

/// For a call that is known to queue for a lock of the kernel's. Only `patience` ends it, blocked or not.
pub fn with_patience<T: Send + 'static>(
    lane: u64,
    patience: Duration,
    call: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    stalls().admits(lane)?;
    run(lane, Some(patience), move || Ok(call()))
}

/// For a running call that has learnt what it is going to wait for.
pub(super) fn change_lane(lane: u64) -> Result<()> {
    stalls().admits(lane)?;
    OWN_STATE.with(|state| state.get().inspect(|state| state.lane.store(lane, Ordering::Relaxed)).map(drop));
    Ok(())
}

/// For a running call: overlayfs and btrfs get the time that a disk does.
pub(super) fn note_layered(is_layered: bool) {
    OWN_STATE.with(|state| state.get().map(|state| state.is_layered.store(is_layered, Ordering::Relaxed)));
}

/// Closing a file waits for its server, and closing the last file of a detached mount tears that down.
pub fn drop_within_deadline(lane: u64, value: impl Send + 'static) {
    if OWN_STATE.try_with(|state| state.get().is_some()).unwrap_or(false) {
        return;
    }
    if let Some(stall) = stalls().present.iter_mut().find(|stall| stall.lane == lane) {
        return stall.parked.push(Box::new(value));
    }
    let _ = run(lane, None, move || {
        drop(value);
        Ok(())
    });
}

fn run<T: Send + 'static>(
    lane: u64,
    patience: Option<Duration>,
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let helper = match HELPER.try_with(RefCell::take) {
        Ok(Some(helper)) => helper,
        _ => Helper::spawn()?,
    };
    let ((reply, result), start) = (mpsc::sync_channel(1), Instant::now());
    helper.state.lane.store(lane, Ordering::Relaxed);
    helper.state.is_layered.store(false, Ordering::Relaxed);
    let _ = helper.jobs.send(Box::new(move || {
        ABANDONED_AT.set(Some(Instant::now() + DEADLINE + GRACE));
        drop(reply.send(call()));
    }));
    loop {
        // Looked at before the result, so that a helper that has just finished is not taken to be stuck.
        let stuck_in = (start.elapsed() >= patience.unwrap_or(LEAST_WAIT))
            .then(|| helper.stuck_in(start.elapsed()))
            .flatten();
        match (result.recv_timeout(stuck_in.map_or(LEAST_WAIT, |_| Duration::ZERO)), stuck_in) {
            (Ok(result), _) => {
                let _ = HELPER.try_with(|slot| slot.replace(Some(helper)));
                return result;
            }
            (Err(RecvTimeoutError::Timeout), None) => {}
            (Err(RecvTimeoutError::Timeout), Some(lane)) => {
                stalls().note(lane, &helper.state);
                let _ = helper.jobs.send(Box::new(move || end_stall(&helper.state)));
                return Err(Error::Stalled);
            }
            (Err(RecvTimeoutError::Disconnected), _) => return Err(Error::Stalled),
        }
    }
}

fn end_stall(helper: &Arc<HelperState>) {
    loop {
        let mut stalls = stalls();
        let Some(index) = stalls.present.iter().position(|stall| Arc::ptr_eq(&stall.helper, helper)) else {
            return;
        };
        let parked = std::mem::take(&mut stalls.present[index].parked);
        if parked.is_empty() {
            stalls.present.swap_remove(index);
        }
        drop((stalls, parked));
    }
}

impl Helper {
    fn spawn() -> Result<Self> {
        let ((jobs, queue), state) = (mpsc::channel::<Job>(), Arc::<HelperState>::default());
        let own = Arc::clone(&state);
        thread::Builder::new().name("stacktap-files".into()).spawn(move || {
            own.thread_id.store(rustix::thread::gettid().as_raw_nonzero().get(), Ordering::Relaxed);
            OWN_STATE.with(|state| drop(state.set(own)));
            queue.into_iter().for_each(|job| job());
        })?;
        Ok(Self { jobs, state })
    }

    /// The lane of a call that is to be given up. Only the deadline ends one that is working, or waiting for a CPU.
    fn stuck_in(&self, waited: Duration) -> Option<u64> {
        let lane = self.state.lane.load(Ordering::Relaxed);
        let is_on_disk = is_disk(lane) || self.state.is_layered.load(Ordering::Relaxed);
        let is_overdue = waited >= stalls().longest_wait(lane, is_on_disk);
        (waited >= DEADLINE || (is_overdue && self.is_blocked())).then_some(lane)
    }

    fn is_blocked(&self) -> bool {
        let path = format!("/proc/self/task/{}/status", self.state.thread_id.load(Ordering::Relaxed));
        std::fs::read_to_string(path).is_ok_and(|status| !status.contains("State:\tR"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn stuck_lanes_are_avoided_until_they_answer_and_cost_no_other() {
        let (lanes, mut releases) = (u64::MAX - 40..u64::MAX, Vec::new());
        for lane in lanes.clone() {
            let (release, blocked) = mpsc::channel::<()>();
            assert!(matches!(within_deadline(lane, move || Ok(blocked.recv())), Err(Error::Stalled)));
            assert!(matches!(within_deadline(lane, || Ok(1)), Err(Error::Stalled)));
            releases.push(release);
        }
        assert!(is_stuck(crate::process_lane(1)) && !is_stuck(crate::probe_lane(1)));
        assert_eq!(stalls().longest_wait(0, false), LEAST_WAIT);
        assert_eq!(within_deadline(u64::MAX, || Ok(2)).unwrap(), 2);
        assert!(within_deadline(u64::MAX, move || change_lane(u64::MAX - 1)).is_err());

        let (parked, is_dropped) = mpsc::channel::<()>();
        drop_within_deadline(lanes.start, parked);
        assert_eq!(is_dropped.try_recv(), Err(mpsc::TryRecvError::Empty));
        drop(releases);
        assert!(is_dropped.recv().is_err());
        while lanes.clone().any(|lane| within_deadline(lane, || Ok(())).is_err()) {
            thread::yield_now();
        }
    }
}
