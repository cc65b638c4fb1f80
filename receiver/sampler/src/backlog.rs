//! The work that waits for the naming thread.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};

use stacktap_binary::{Executable, Hold};

use crate::code::Code;
use crate::interval::Batch;

/// While this many batches wait, the next interval goes on instead of ending.
const MAX_BATCHES: usize = 4;
/// Further ones wait in their interval, with no hold on their files.
const MAX_ADDRESSES: usize = 1 << 18;

/// An executable that stays open until the naming thread has dealt with it.
pub struct Held {
    pub executable: Arc<Executable>,
    _hold: Hold,
}

/// A stripped file, and a copy that may have its names.
pub struct Loan {
    pub lender: Held,
    pub stripped: Held,
}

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

impl Held {
    pub fn of(code: &Code) -> Option<Self> {
        code.executable().map(Self::new)
    }

    pub fn new(executable: &Arc<Executable>) -> Self {
        Self { executable: Arc::clone(executable), _hold: executable.hold() }
    }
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
    /// Also gives the naming thread's end, which is over once every clone of this has been dropped.
    pub fn new() -> (Self, impl Iterator<Item = Work> + Send) {
        let ((sender, receiver), waiting) = (mpsc::channel(), Arc::<Waiting>::default());
        let backlog = Self { sender, waiting: Arc::clone(&waiting) };
        let take = move |work: &Work| {
            let (count, part) = waiting.of(work);
            count.fetch_sub(part, Ordering::Relaxed);
        };
        (backlog, receiver.into_iter().inspect(take))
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
