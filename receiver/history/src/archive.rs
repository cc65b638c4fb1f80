//! The thread that writes the history, so that a slow or full disk never holds up the agent.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;

use stacktap_formats::chunk::Chunk;
use stacktap_memory::{Portion, Share};

use crate::{Error, Limits, Result, Snapshot, Store};

const OPEN_TIME: Duration = Duration::from_secs(5);
/// Of the chunks that wait for the disk. Beyond this the oldest are dropped.
const MAX_WAITING_BYTES: usize = 8 << 20;
const NICENESS: i32 = 10;

/// Once it is dropped, its thread writes what waits, and ends.
pub struct Archive(Arc<Shared>);

struct Shared {
    directory: PathBuf,
    queue: Mutex<Queue>,
    has_changed: Condvar,
    /// Held while a chunk moves from the queue to the disk, so that a snapshot has it exactly once.
    moving: Mutex<()>,
}

struct Queue {
    chunks: VecDeque<Arc<Chunk>>,
    limits: Limits,
    /// False once a write has failed, until the next chunk arrives.
    is_worth_trying: bool,
    is_closed: bool,
    has_dropped: bool,
    memory: Portion,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Archive {
    pub fn open(directory: &Path) -> Result<Self> {
        let queue = Queue {
            chunks: VecDeque::new(),
            limits: Limits::default(),
            is_worth_trying: true,
            is_closed: false,
            has_dropped: false,
            memory: Share::Queues.portion(),
        };
        let (has_changed, moving) = Default::default();
        let archive =
            Self(Arc::new(Shared { directory: directory.into(), queue: queue.into(), has_changed, moving }));
        let (shared, (tell, outcome)) = (archive.0.clone(), mpsc::channel());
        std::thread::Builder::new().name("stacktap-history".into()).spawn(move || {
            let _ = rustix::process::nice(NICENESS);
            match Store::open(&shared.directory) {
                Ok(store) => tell.send(Ok(())).map(|()| shared.write_until_closed(store)),
                Err(error) => tell.send(Err(error)),
            }
        })?;
        outcome.recv_timeout(OPEN_TIME).unwrap_or(Err(Error::Stalled)).map(|()| archive)
    }

    pub fn directory(&self) -> &Path {
        &self.0.directory
    }

    pub fn submit(&self, chunk: Arc<Chunk>, limits: Limits) {
        let mut queue = lock(&self.0.queue);
        queue.chunks.push_back(chunk);
        (queue.limits, queue.is_worth_trying) = (limits, true);
        let mut bytes: usize = queue.chunks.iter().map(|chunk| chunk.bytes.len()).sum();
        while queue.chunks.len() > 1 && (bytes > MAX_WAITING_BYTES || queue.memory.is_exceeded_by(bytes)) {
            bytes -= queue.chunks.pop_front().map_or(0, |chunk| chunk.bytes.len());
            if !std::mem::replace(&mut queue.has_dropped, true) {
                tracing::warn!(
                    "the history in {} loses the profiles that have waited longest for its disk",
                    self.0.directory.display()
                );
            }
        }
        self.0.has_changed.notify_one();
    }

    /// Whether waiting would bring more to the disk.
    pub fn is_writing(&self) -> bool {
        let queue = lock(&self.0.queue);
        queue.is_worth_trying && !queue.chunks.is_empty()
    }

    /// With the chunks that wait for the disk. This may wait for the disk too.
    pub fn snapshot(&self) -> Result<Snapshot> {
        let _moving = lock(&self.0.moving);
        let snapshot = Snapshot::open(&self.0.directory)?;
        Ok(snapshot.followed_by(lock(&self.0.queue).chunks.iter().cloned().collect()))
    }
}

impl Drop for Archive {
    fn drop(&mut self) {
        lock(&self.0.queue).is_closed = true;
        self.0.has_changed.notify_one();
    }
}

impl Shared {
    fn write_until_closed(&self, store: Store) {
        let (mut store, mut is_failing, folder) = (Some(store), false, self.directory.display());
        while let Some((chunk, limits)) = self.next() {
            let outcome = self.write(&mut store, &chunk, &limits).and_then(|store| {
                while self.is_idle() && store.compact(chunk.span.end, &limits)? {}
                Ok(())
            });
            match (std::mem::replace(&mut is_failing, outcome.is_err()), outcome) {
                (false, Err(error)) => tracing::warn!("cannot write the history in {folder}: {error}"),
                (true, Ok(())) => tracing::info!("the history in {folder} is written again"),
                _ => {}
            }
        }
    }

    fn next(&self) -> Option<(Arc<Chunk>, Limits)> {
        let is_idle =
            |queue: &mut Queue| !queue.is_closed && (queue.chunks.is_empty() || !queue.is_worth_trying);
        let queue =
            self.has_changed.wait_while(lock(&self.queue), is_idle).unwrap_or_else(PoisonError::into_inner);
        Some((queue.chunks.front().filter(|_| queue.is_worth_trying)?.clone(), queue.limits))
    }

    fn is_idle(&self) -> bool {
        let queue = lock(&self.queue);
        queue.chunks.is_empty() && !queue.is_closed
    }

    fn write<'a>(
        &self,
        store: &'a mut Option<Store>,
        chunk: &Arc<Chunk>,
        limits: &Limits,
    ) -> Result<&'a mut Store> {
        let _moving = lock(&self.moving);
        let present = store.take().filter(|store| !store.is_deleted());
        let outcome = present.map_or_else(|| Store::open(&self.directory), Ok).and_then(|opened| {
            let store = store.insert(opened);
            store.add(chunk, limits).map(|()| store)
        });
        let mut queue = lock(&self.queue);
        match outcome {
            Ok(_) | Err(Error::TooLarge(_)) => queue.chunks.retain(|waiting| !Arc::ptr_eq(waiting, chunk)),
            Err(_) => queue.is_worth_trying = false,
        }
        queue.has_dropped &= !queue.chunks.is_empty();
        outcome
    }
}
