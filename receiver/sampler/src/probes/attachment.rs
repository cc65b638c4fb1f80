//! The probes that one process has in one file, from their opening to their closing.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::process::{Resource, getrlimit};
use stacktap_binary::within_deadline;
use stacktap_ebpf::shared::MAX_USER_PROBES;

use super::Problem;
use super::files::ProbedFile;
use crate::procfs;

/// A close waits for RCU, for up to a tenth of a second. Those that run at once share that wait.
const MAX_CLOSING: usize = 128;
const CLOSING_STACK_BYTES: usize = 128 << 10;
const LAST_WAIT: Duration = Duration::from_secs(10);

/// Counts the probes of all processes.
#[derive(Default)]
pub struct Census {
    counts: Mutex<Counts>,
    has_closed: Condvar,
}

#[derive(Default)]
struct Counts {
    open: usize,
    closing: usize,
}

/// Dropping it closes the probes in the background. The file stays leased until that is done.
pub struct Attachment {
    pub file: Arc<ProbedFile>,
    probes: Vec<OwnedFd>,
    census: Arc<Census>,
}

/// In the order in which they must be let go.
struct Closing {
    _probe: OwnedFd,
    _file: Arc<ProbedFile>,
    _turn: Turn,
}

struct Turn(Arc<Census>);

impl Census {
    fn counts(&self) -> MutexGuard<'_, Counts> {
        self.counts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn wait_until_closed(&self) {
        drop(self.has_closed.wait_timeout_while(self.counts(), LAST_WAIT, |counts| counts.closing > 0));
    }

    fn take_turn(self: &Arc<Self>) -> Turn {
        let counts = self.has_closed.wait_while(self.counts(), |counts| counts.closing >= MAX_CLOSING);
        counts.unwrap_or_else(PoisonError::into_inner).closing += 1;
        Turn(Arc::clone(self))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut counts = self.0.counts();
        (counts.open, counts.closing) = (counts.open - 1, counts.closing - 1);
        self.0.has_closed.notify_all();
    }
}

impl Attachment {
    pub fn open(
        file: &Arc<ProbedFile>,
        pid: u32,
        thread: u32,
        census: &Arc<Census>,
    ) -> Result<Self, Problem> {
        if !file.lease.holds() {
            return Err(Problem::being_written());
        }
        // The rest of the agent needs descriptors too.
        let limit = (getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / 4).min(MAX_USER_PROBES.into());
        if census.counts().open + file.probes.len() > limit as usize {
            return Err(Problem::Lasting(format!(
                "it has {} sites, and {limit} is the limit for all probes in all processes together",
                file.probes.len()
            )));
        }
        let mut attachment = Self { file: Arc::clone(file), probes: Vec::new(), census: Arc::clone(census) };
        for index in 0..file.probes.len() {
            // The kernel takes the lock on the process's mappings, and may read the file.
            let add = move || Ok(attachment.add(index, thread).map(|()| attachment));
            attachment = within_deadline(procfs::lane_of(pid), add)
                .map_err(|error| Problem::Passing(error.to_string()))??;
        }
        Ok(attachment)
    }

    fn add(&mut self, index: usize, thread: u32) -> Result<(), Problem> {
        let probe =
            self.file.probes[index].attach(self.file.lease.as_fd(), thread).map_err(Problem::Lasting)?;
        self.probes.push(probe.ok_or_else(|| Problem::Passing("its threads keep ending".into()))?);
        self.census.counts().open += 1;
        Ok(())
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        for probe in self.probes.drain(..) {
            let closing =
                Closing { _probe: probe, _file: Arc::clone(&self.file), _turn: self.census.take_turn() };
            // If no thread can be made, it is closed here.
            let thread = std::thread::Builder::new().name("stacktap-close".into());
            let _ = thread.stack_size(CLOSING_STACK_BYTES).spawn(move || drop(closing));
        }
    }
}
