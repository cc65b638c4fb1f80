//! The most recent profiles, bounded by total size and by age.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use stacktap_formats::chunk::Chunk;
use stacktap_memory::{Portion, Share};

/// What an entry takes beside its bytes.
const OVERHEAD: usize = 128;
/// An answer holds no more than this, or one profile, so that slow clients hold little memory.
const ANSWER_BYTES: usize = 256 << 10;

pub struct Window {
    entries: VecDeque<(Instant, Arc<Chunk>)>,
    /// The number of the oldest entry. The others count on from it.
    oldest: u64,
    bytes: usize,
    max_bytes: usize,
    max_age: Duration,
    memory: Arc<Portion>,
}

#[derive(Clone)]
pub struct SharedWindow(Arc<Mutex<Window>>);

impl From<Window> for SharedWindow {
    fn from(window: Window) -> Self {
        Self(Arc::new(Mutex::new(window)))
    }
}

impl SharedWindow {
    pub fn lock(&self) -> MutexGuard<'_, Window> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Answer {
    pub oldest: u64,
    /// The number of the first of `chunks`.
    pub first: u64,
    /// The number that the next profile to arrive will get.
    pub end: u64,
    pub chunks: Vec<Arc<Chunk>>,
}

impl Window {
    pub fn new(max_bytes: usize, max_age: Duration) -> Self {
        // The numbers start above those of any earlier run, so that a page that stayed open carries on.
        let oldest = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64;
        Self {
            entries: VecDeque::new(),
            oldest,
            bytes: 0,
            max_bytes,
            max_age,
            memory: Share::Queues.portion().into(),
        }
    }

    /// A copy, which shares the profiles' bytes.
    pub fn with_limits(&self, max_bytes: usize, max_age: Duration) -> Self {
        Self { entries: self.entries.clone(), max_bytes, max_age, memory: Arc::clone(&self.memory), ..*self }
    }

    /// False if the profile alone is larger than the window.
    pub fn push(&mut self, chunk: &Arc<Chunk>, now: Instant) -> bool {
        let size = chunk.bytes.len() + OVERHEAD;
        if size > self.max_bytes {
            return false;
        }
        self.bytes += size;
        self.entries.push_back((now, chunk.clone()));
        self.evict(now);
        true
    }

    pub fn all(&mut self, now: Instant) -> Vec<Arc<Chunk>> {
        self.evict(now);
        self.entries.iter().map(|(_, chunk)| chunk.clone()).collect()
    }

    /// The first profiles whose number is `from` or more.
    pub fn read(&mut self, from: u64, now: Instant) -> Answer {
        self.evict(now);
        let end = self.oldest + self.entries.len() as u64;
        let first = if (self.oldest..=end).contains(&from) { from } else { self.oldest };
        let (mut chunks, mut size) = (Vec::new(), 0);
        for (_, entry) in self.entries.range((first - self.oldest) as usize..) {
            size += entry.bytes.len();
            if size > ANSWER_BYTES && !chunks.is_empty() {
                break;
            }
            chunks.push(entry.clone());
        }
        Answer { oldest: self.oldest, first, end, chunks }
    }

    fn evict(&mut self, now: Instant) {
        while let Some((arrival, entry)) = self.entries.front()
            && (self.bytes > self.max_bytes
                || now.duration_since(*arrival) > self.max_age
                || (self.entries.len() > 1 && self.memory.is_exceeded_by(self.bytes)))
        {
            self.bytes -= entry.bytes.len() + OVERHEAD;
            self.oldest += 1;
            self.entries.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    fn chunk(size: usize) -> Arc<Chunk> {
        Arc::new(Chunk { span: 0..1, samples: 0, bytes: vec![0; size] })
    }

    fn sizes_in(answer: Answer) -> Vec<usize> {
        answer.chunks.iter().map(|chunk| chunk.bytes.len()).collect()
    }

    #[test]
    fn old_profiles_leave() {
        let (mut window, start) = (Window::new(1 << 20, HOUR), Instant::now());
        window.push(&chunk(1), start);
        window.push(&chunk(2), start + HOUR);
        assert_eq!(sizes_in(window.read(0, start + HOUR)), [1, 2]);
        assert_eq!(sizes_in(window.read(0, start + 2 * HOUR)), [2]);
        assert!(window.read(u64::MAX, start + 3 * HOUR).chunks.is_empty());
    }

    proptest! {
        #![proptest_config(stacktap_formats::testing::seeded())]

        #[test]
        fn a_reader_gets_the_newest_profiles_that_fit(sizes in prop::collection::vec(0..600_000usize, 0..12)) {
            const LIMIT: usize = 500_000;
            let (mut window, now) = (Window::new(LIMIT, HOUR), Instant::now());
            let kept: Vec<_> = sizes.into_iter().filter(|&size| window.push(&chunk(size), now)).collect();
            let mut room = Some(LIMIT);
            let fits = |size: &&usize| {
                room = room.and_then(|room| room.checked_sub(**size + OVERHEAD));
                room.is_some()
            };
            let expected: Vec<_> = kept.iter().rev().take_while(fits).copied().collect();

            let (mut read, mut from) = (Vec::new(), 0);
            while let answer = window.read(from, now) && answer.first < answer.end {
                from = answer.first + answer.chunks.len() as u64;
                sizes_in(answer).into_iter().for_each(|size| read.insert(0, size));
            }
            prop_assert_eq!(read, expected);
        }
    }
}
