//! The work that waits for the naming thread.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use super::Batch;
use crate::files::{Held, Loan};

/// While this many batches wait, the next interval goes on instead of ending.
const MAX_BATCHES: usize = 4;
/// Further ones wait in their interval, with no hold on their files.
const MAX_ADDRESSES: usize = 1 << 18;

pub enum Work {
    /// Addresses that the present interval has for the first time, in order.
    Learn(Vec<(Held, Vec<u64>)>),
    Lend(Loan),
    Name(Box<Batch>),
}

#[derive(Default)]
struct Waiting {
    batches: AtomicUsize,
    addresses: AtomicUsize,
}

#[derive(Clone)]
pub struct Backlog {
    sender: mpsc::Sender<Work>,
    waiting: Arc<Waiting>,
}

/// The naming thread's end of a [`Backlog`]. It is over once every clone of that has been dropped.
pub struct WorkQueue {
    receiver: mpsc::Receiver<Work>,
    waiting: Arc<Waiting>,
}

impl Waiting {
    /// The count that the work belongs to, and its part of that.
    fn of(&self, work: &Work) -> (&AtomicUsize, usize) {
        match work {
            Work::Learn(files) => {
                (&self.addresses, files.iter().map(|(_, addresses)| addresses.len() + 16).sum())
            }
            Work::Lend(_) => (&self.addresses, 16),
            Work::Name(_) => (&self.batches, 1),
        }
    }
}

impl Backlog {
    pub fn new() -> (Self, WorkQueue) {
        let ((sender, receiver), waiting) = (mpsc::channel(), Arc::<Waiting>::default());
        (Self { sender, waiting: Arc::clone(&waiting) }, WorkQueue { receiver, waiting })
    }

    pub fn has_room_for_batch(&self) -> bool {
        self.waiting.batches.load(Ordering::Relaxed) < MAX_BATCHES
    }

    pub fn has_room_for_addresses(&self) -> bool {
        self.waiting.addresses.load(Ordering::Relaxed) < MAX_ADDRESSES
    }

    /// Returns false if the naming thread has ended.
    pub fn send(&self, work: Work) -> bool {
        let (count, part) = self.waiting.of(&work);
        count.fetch_add(part, Ordering::Relaxed);
        self.sender.send(work).is_ok()
    }
}

impl WorkQueue {
    /// `None` if nothing waits.
    pub fn try_next(&self) -> Option<Work> {
        self.receiver.try_recv().ok().inspect(|work| self.note_taken(work))
    }

    fn note_taken(&self, work: &Work) {
        let (count, part) = self.waiting.of(work);
        count.fetch_sub(part, Ordering::Relaxed);
    }
}

impl Iterator for WorkQueue {
    type Item = Work;

    fn next(&mut self) -> Option<Work> {
        self.receiver.recv().ok().inspect(|work| self.note_taken(work))
    }
}
