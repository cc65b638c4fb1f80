//! What the other threads tell the follower.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use stacktap_discovery::Discovery;

use crate::ingest::ProcessEvent;

const MAX_EVENTS: usize = 8192;
/// Only a follower that is stuck in the kernel takes this long.
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
pub struct Mail {
    pub events: Vec<(u32, ProcessEvent)>,
    /// Processes that stand at their first instruction until the sender is dropped.
    pub held: Vec<(u32, Sender<()>)>,
    pub has_lost_events: bool,
    pub has_new_decisions: bool,
    pub is_over: bool,
}

/// Readable when there is mail.
pub struct Inbox {
    mail: Mutex<Mail>,
    bell: OwnedFd,
}

/// Dropping it ends the follower, and waits until its probes are closed.
pub struct FollowerHandle {
    pub(super) inbox: Arc<Inbox>,
    pub(super) discovery: Arc<Discovery>,
    pub(super) told_version: u64,
    pub(super) wants_libraries: bool,
    pub(super) seeks_malloc: bool,
    pub(super) ended: Receiver<()>,
}

/// For whoever can keep a new process from running.
#[derive(Clone)]
pub struct Prober {
    inbox: Arc<Inbox>,
    /// Whether a new program is to be held again once the dynamic linker has mapped its libraries.
    pub needs_libraries: bool,
}

impl Inbox {
    pub fn new() -> io::Result<Self> {
        Ok(Self { mail: Mutex::default(), bell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)? })
    }

    fn mail(&self) -> MutexGuard<'_, Mail> {
        self.mail.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn post(&self, write: impl FnOnce(&mut Mail)) {
        let mut mail = self.mail();
        if !mail.is_over {
            write(&mut mail);
            drop(mail);
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }

    pub fn take(&self) -> Mail {
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
        let mut mail = self.mail();
        let empty = Mail { is_over: mail.is_over, ..Mail::default() };
        std::mem::replace(&mut mail, empty)
    }
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}

impl FollowerHandle {
    pub fn notify(&mut self, events: &mut Vec<(u32, ProcessEvent)>) {
        let version = self.discovery.version();
        let has_new_decisions = std::mem::replace(&mut self.told_version, version) != version;
        if has_new_decisions || !events.is_empty() {
            self.inbox.post(|mail| {
                mail.has_new_decisions |= has_new_decisions;
                if mail.events.len() + events.len() > MAX_EVENTS {
                    mail.has_lost_events = true;
                } else {
                    mail.events.append(events);
                }
            });
        }
    }

    pub fn wants_libraries(&self) -> bool {
        self.wants_libraries
    }

    pub fn prober(&self) -> Prober {
        Prober { inbox: Arc::clone(&self.inbox), needs_libraries: self.seeks_malloc }
    }
}

impl Drop for FollowerHandle {
    fn drop(&mut self) {
        self.inbox.post(|mail| mail.is_over = true);
        // At the agent's exit the kernel would close them one by one, with a wait for each.
        let _ = self.ended.recv_timeout(TIMEOUT);
    }
}

impl Prober {
    /// Returns once a process that has just been forked, or has just called exec, has its probes.
    pub fn probe(&self, pid: u32) {
        let (release, released) = mpsc::channel();
        self.inbox.post(|mail| mail.held.push((pid, release)));
        let _ = released.recv_timeout(TIMEOUT);
    }
}
