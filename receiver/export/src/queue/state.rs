//! The queue's bookkeeping. It does no I/O, so its lock is never held for long.

use std::collections::{BTreeMap, BTreeSet};

use stacktap_memory::{Portion, Share};
use tokio::time::Instant;

use super::disk::{self, Found, Name};
use super::{QueueOptions, Request};
use crate::delivery::{Delivery, DropReason};

/// What an entry takes in memory beside its request.
const ENTRY_BYTES: usize = 256;

struct Entry {
    samples: u32,
    /// `None` once it is on disk.
    request: Option<Request>,
    /// Its size where it is now stored: in memory or on disk.
    bytes: u64,
    not_before: Instant,
    failures: u32,
    /// The number of failures that the request itself may have caused.
    doubts: u8,
    first_attempt: Option<Instant>,
}

pub struct Attempt {
    pub name: Name,
    /// `None` if it must be read from disk.
    pub request: Option<Request>,
    pub first_attempt: Instant,
}

pub struct State {
    pub delivery: Delivery,
    pub options: QueueOptions,
    /// Set at shutdown. No more requests will come, so none is delayed, and each gets one more attempt.
    pub is_closed: bool,
    /// The files of requests that have been exported or dropped.
    pub garbage: Vec<Name>,
    entries: BTreeMap<u64, Entry>,
    in_memory: BTreeSet<u64>,
    /// Each request's count of failures, and its id. Those with the fewest failures go first, so that a
    /// request that keeps failing holds up no other.
    turns: BTreeSet<(u32, u64)>,
    /// Requests that are being sent. The server may still accept them, so they are never dropped to make
    /// room.
    in_flight: BTreeSet<u64>,
    next_id: u64,
    memory: Portion,
}

impl State {
    pub fn new(options: QueueOptions, found: Found) -> Self {
        let mut state = Self {
            delivery: Delivery::default(),
            options,
            is_closed: false,
            garbage: Vec::new(),
            entries: BTreeMap::new(),
            in_memory: BTreeSet::new(),
            turns: BTreeSet::new(),
            in_flight: BTreeSet::new(),
            next_id: found.next_id,
            memory: Share::Queues.portion(),
        };
        for (name, bytes) in found.records {
            if !state.entries.contains_key(&name.id) {
                state.delivery.recovered += u64::from(name.samples);
                state.delivery.disk_bytes += bytes;
                state.insert(name, None, bytes, Instant::now());
            }
        }
        state
    }

    fn insert(&mut self, name: Name, request: Option<Request>, bytes: u64, not_before: Instant) {
        let entry = Entry {
            samples: name.samples,
            request,
            bytes,
            not_before,
            failures: 0,
            doubts: 0,
            first_attempt: None,
        };
        self.entries.insert(name.id, entry);
        self.turns.insert((0, name.id));
        self.delivery.queued += u64::from(name.samples);
        self.delivery.queued_requests += 1;
    }

    /// Returns how many samples were dropped to make room.
    pub fn push(&mut self, request: Request, not_before: Instant) -> u64 {
        let name = Name { id: self.next_id, samples: request.samples };
        let bytes = (ENTRY_BYTES + request.route.len() + request.body.len()) as u64;
        self.next_id += 1;
        self.delivery.memory_bytes += bytes;
        self.in_memory.insert(name.id);
        self.insert(name, Some(request), bytes, not_before);
        if bytes > self.options.memory_bytes {
            return self.settle(name.id, Err(DropReason::QueueFull));
        }
        self.hurry_if_filling();
        let mut dropped = 0;
        while self.delivery.memory_bytes > self.options.memory_bytes
            && let Some(&oldest) = self.in_memory.iter().find(|&&id| !self.in_flight.contains(&id))
        {
            dropped += self.settle(oldest, Err(DropReason::QueueFull));
        }
        // The newest request is always kept. Otherwise even a healthy backend might receive nothing.
        while self.size_bytes() > self.memory.bytes()
            && let Some(&oldest) = self.entries.keys().find(|&&id| id != name.id && self.frees_memory(id))
        {
            Share::Queues.note_shedding();
            dropped += self.settle(oldest, Err(DropReason::QueueFull));
        }
        dropped
    }

    /// Ends the delay of waiting requests when the queue fills up. The delay only spreads a fleet's load,
    /// which is not worth losing a request for.
    fn hurry_if_filling(&mut self) {
        let (now, bound) = (Instant::now(), self.options.memory_bytes.min(self.memory.bytes() as u64));
        if self.delivery.memory_bytes > bound / 4 {
            let held = self.entries.values_mut().rev().take_while(|entry| entry.not_before > now);
            held.for_each(|entry| entry.not_before = now);
        }
    }

    /// The memory in use, including the index entries of the requests that are on disk.
    fn size_bytes(&self) -> usize {
        self.delivery.memory_bytes as usize + (self.entries.len() - self.in_memory.len()) * ENTRY_BYTES
    }

    /// Whether dropping this request would help. One on disk is dropped only if the index entries alone take
    /// too much memory.
    fn frees_memory(&self, id: u64) -> bool {
        let is_crowded = || self.entries.len() * ENTRY_BYTES > self.memory.bytes() / 2;
        !self.in_flight.contains(&id) && (self.in_memory.contains(&id) || is_crowded())
    }

    /// Takes a request out, as exported or dropped. Returns the number of its samples.
    pub fn settle(&mut self, id: u64, outcome: Result<(), DropReason>) -> u64 {
        let Some(entry) = self.entries.remove(&id) else { return 0 };
        self.in_flight.remove(&id);
        self.turns.remove(&(entry.failures, id));
        if self.in_memory.remove(&id) {
            self.delivery.memory_bytes -= entry.bytes;
        } else {
            self.delivery.disk_bytes -= entry.bytes;
            self.garbage.push(Name { id, samples: entry.samples });
        }
        let samples = entry.samples.into();
        self.delivery.queued -= samples;
        self.delivery.queued_requests -= 1;
        match outcome {
            Ok(()) => self.delivery.exported += samples,
            Err(reason) => self.delivery.count_drop(reason, samples),
        }
        samples
    }

    /// Begins an attempt, if a request's time has come.
    pub fn take_turn(&mut self, now: Instant) -> Option<Attempt> {
        let turn = *self.turns.iter().find(|(_, id)| self.is_closed || self.entries[id].not_before <= now)?;
        self.turns.remove(&turn);
        self.in_flight.insert(turn.1);
        self.entries.get_mut(&turn.1).map(|entry| Attempt {
            name: Name { id: turn.1, samples: entry.samples },
            request: entry.request.clone(),
            first_attempt: *entry.first_attempt.get_or_insert(now),
        })
    }

    pub fn next_turn(&self) -> Option<Instant> {
        self.turns.iter().map(|(_, id)| self.entries[id].not_before).min()
    }

    /// Counts a failure that may be the request's own fault, and returns how many it has had.
    pub fn doubt(&mut self, id: u64) -> u8 {
        self.entries.get_mut(&id).map_or(0, |entry| {
            entry.doubts = entry.doubts.saturating_add(1);
            entry.doubts
        })
    }

    /// Ends an attempt, and keeps its request.
    pub fn put_back(&mut self, id: u64, gets_another_turn: bool) {
        if self.in_flight.remove(&id)
            && let Some(entry) = self.entries.get_mut(&id)
        {
            entry.failures = entry.failures.saturating_add(1);
            self.turns.extend(gets_another_turn.then_some((entry.failures, id)));
        }
    }

    /// The oldest request that is only in memory, and would fit the disk queue.
    pub fn next_to_store(&self) -> Option<(Name, Request)> {
        let limit = self.options.storage.as_ref()?.size_bytes;
        self.in_memory.iter().find_map(|&id| {
            let request =
                self.entries[&id].request.as_ref().filter(|request| disk::size_of(request) <= limit)?;
            Some((Name { id, samples: request.samples }, request.clone()))
        })
    }

    /// Notes that a request is on disk. Returns how many samples were dropped to make room.
    pub fn stored(&mut self, name: Name) -> u64 {
        let Some(entry) = self.entries.get_mut(&name.id) else {
            self.garbage.push(name);
            return 0;
        };
        self.in_memory.remove(&name.id);
        self.delivery.memory_bytes -= entry.bytes;
        entry.bytes = entry.request.take().as_ref().map_or(0, disk::size_of);
        self.delivery.disk_bytes += entry.bytes;

        let mut dropped = 0;
        while self
            .options
            .storage
            .as_ref()
            .is_some_and(|storage| self.delivery.disk_bytes > storage.size_bytes)
            && let Some(&oldest) = self
                .entries
                .keys()
                .find(|&&id| !self.in_flight.contains(&id) && !self.in_memory.contains(&id))
        {
            dropped += self.settle(oldest, Err(DropReason::QueueFull));
        }
        dropped
    }

    /// Drops what will not outlive the process.
    pub fn abandon_memory(&mut self) {
        while let Some(&id) = self.in_memory.first() {
            self.settle(id, Err(DropReason::Shutdown));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;
    use crate::queue::StorageOptions;

    fn state() -> State {
        let storage = Some(StorageOptions { directory: "unused".into(), size_bytes: 3 * 4096 });
        State::new(QueueOptions { memory_bytes: 3000, storage }, Found::default())
    }

    fn push(state: &mut State, bytes: usize, samples: u32) -> u64 {
        state.delivery.received += u64::from(samples);
        state.push(Request { route: String::new(), body: vec![0; bytes].into(), samples }, Instant::now())
    }

    fn take(state: &mut State) -> Option<u64> {
        Some(state.take_turn(Instant::now())?.name.id)
    }

    #[test]
    fn the_oldest_make_room_unless_in_flight_and_a_failing_request_yields() {
        let mut state = state();
        assert_eq!([1, 2, 4].map(|samples| push(&mut state, 700, samples)), [0; 3]);
        assert_eq!(take(&mut state), Some(0));
        assert_eq!([push(&mut state, 700, 8), push(&mut state, 9000, 16)], [2, 16]);
        state.put_back(0, true);
        assert_eq!([(); 4].map(|()| take(&mut state)), [Some(2), Some(3), Some(0), None]);
    }

    #[test]
    fn requests_are_not_held_back_in_a_queue_that_is_filling() {
        let (mut state, later) = (state(), Instant::now() + std::time::Duration::from_secs(3600));
        let request = Request { route: String::new(), body: vec![0; 400].into(), samples: 1 };
        state.push(request.clone(), later);
        assert_eq!(take(&mut state), None);
        state.push(request, later);
        assert_eq!([(); 2].map(|()| take(&mut state)), [Some(0), Some(1)]);
    }

    proptest! {
        #![proptest_config(stacktap_formats::testing::seeded())]

        #[test]
        fn every_sample_is_accounted_for_within_the_bounds(steps in vec((0..6u8, 0..3200usize, 1..50u32), 0..200)) {
            let (mut state, mut writing, mut files) = (state(), None, BTreeSet::new());
            for (step, bytes, samples) in steps {
                match (step, state.in_flight.first().copied()) {
                    (0 | 1, _) => drop(push(&mut state, bytes, samples)),
                    (2 | 3, None) => drop(take(&mut state)),
                    (2, Some(id)) => drop(state.settle(id, Ok(()))),
                    (3, Some(id)) => state.put_back(id, true),
                    _ => match writing.take() {
                        Some(name) => drop((files.insert(name), state.stored(name))),
                        None => writing = state.next_to_store().map(|(name, _)| name),
                    },
                }
                prop_assert!(state.garbage.drain(..).all(|name| files.remove(&name)));
                let delivery = state.delivery;
                prop_assert_eq!(delivery.received, delivery.exported + delivery.dropped() + delivery.queued);
                prop_assert!(delivery.memory_bytes <= 3000 && files.len() <= 3);
                prop_assert_eq!(delivery.disk_bytes, files.len() as u64 * 4096);
            }
            state.abandon_memory();
            prop_assert_eq!(state.delivery.queued, files.iter().map(|name| u64::from(name.samples)).sum::<u64>());
        }
    }
}
