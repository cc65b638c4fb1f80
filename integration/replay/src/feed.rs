//! The rings of a simulated kernel side.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::ControlFlow;

use stacktap_ebpf::{Event, Record, RecordParser};
use stacktap_sampler::Feed;
use zerocopy::IntoBytes;

enum Waiting {
    /// Aligned as in the ring, with its length in bytes.
    Raw(Vec<u64>, usize),
    CgroupPath(u64, String),
}

#[derive(Default)]
pub struct Rings {
    records: RefCell<VecDeque<Waiting>>,
    parser: RefCell<RecordParser>,
    changes: RefCell<Vec<Event>>,
}

impl Rings {
    pub fn send(&self, record: &[u8]) {
        let mut words = vec![0u64; record.len().div_ceil(8)];
        words.as_mut_bytes()[..record.len()].copy_from_slice(record);
        self.records.borrow_mut().push_back(Waiting::Raw(words, record.len()));
    }

    pub fn send_cgroup_path(&self, key: u64, path: &str) {
        self.records.borrow_mut().push_back(Waiting::CgroupPath(key, path.into()));
    }

    pub fn report(&self, event: Event) {
        self.changes.borrow_mut().push(event);
    }
}

impl Feed for Rings {
    fn drain_records(&self, consume: &mut dyn FnMut(Record<'_>) -> ControlFlow<()>) -> ControlFlow<()> {
        while let Some(waiting) = self.records.borrow_mut().pop_front() {
            match waiting {
                Waiting::CgroupPath(key, path) => consume(Record::CgroupPath { key, path })?,
                Waiting::Raw(words, length) => {
                    let mut parser = self.parser.borrow_mut();
                    parser
                        .parse(&words.as_bytes()[..length])
                        .map_or(ControlFlow::Continue(()), &mut *consume)?;
                }
            }
        }
        ControlFlow::Continue(())
    }

    fn drain_changes(&self, consume: &mut dyn FnMut(Event)) {
        self.changes.take().into_iter().for_each(consume);
    }
}
