//! Requests on their way out. They enter in memory; with storage, a task then moves them to disk.
//! What the disk refuses stays in memory.

mod disk;
mod state;

use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
pub(crate) use state::Attempt;
use tokio::sync::Notify;

use self::disk::{Disk, Found};
use self::state::State;
use crate::SetupError;

#[derive(Clone, Debug, PartialEq)]
pub struct QueueOptions {
    pub memory_bytes: u64,
    pub storage: Option<StorageOptions>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct StorageOptions {
    /// Each exporter has a folder of its own in it.
    pub directory: PathBuf,
    pub size_bytes: u64,
}

impl Default for QueueOptions {
    fn default() -> Self {
        Self { memory_bytes: 16 << 20, storage: None }
    }
}

/// Holds no header, so no credential reaches the disk.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Request {
    /// What this request adds to the backend's own route.
    pub route: String,
    pub body: Bytes,
    pub samples: u32,
}

pub(crate) struct Queue {
    pub name: String,
    state: Mutex<State>,
    disk: Option<Disk>,
    pub wakes_sender: Notify,
    pub wakes_keeper: Notify,
    /// Tells the task that runs [`Self::keep`] to end once it has nothing to do.
    is_ending: AtomicBool,
}

/// Runs file I/O on another thread, so that a stalled disk holds up nothing else.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

impl Queue {
    pub fn open(name: &str, options: &QueueOptions) -> Result<Arc<Self>, SetupError> {
        const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-');
        let open = |storage: &StorageOptions| {
            let path = storage.directory.join(utf8_percent_encode(name, ESCAPED).to_string());
            Disk::open(&path).map_err(|source| SetupError::File { path, source })
        };
        let (disk, found): (_, Option<Found>) = options.storage.as_ref().map(open).transpose()?.unzip();
        Ok(Arc::new(Self {
            name: name.into(),
            state: Mutex::new(State::new(options.clone(), found.unwrap_or_default())),
            disk,
            wakes_sender: Notify::new(),
            wakes_keeper: Notify::new(),
            is_ending: false.into(),
        }))
    }

    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn warn_of_overflow(&self, dropped: u64) {
        if dropped > 0 {
            tracing::warn!("{}: the queue is full, so its {dropped} oldest samples are dropped", self.name);
        }
    }

    async fn on_disk<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Disk) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let queue = Arc::clone(self);
        blocking(move || work(queue.disk.as_ref().ok_or(io::ErrorKind::NotFound)?)).await
    }

    /// `None` if its record is damaged.
    pub async fn load(self: &Arc<Self>, attempt: &Attempt) -> io::Result<Option<Request>> {
        let name = attempt.name;
        match &attempt.request {
            Some(request) => Ok(Some(request.clone())),
            None => self.on_disk(move |disk| disk.read(name)).await,
        }
    }

    /// The background task that writes new requests to disk, and deletes the files of finished ones.
    pub async fn keep(self: Arc<Self>) {
        while self.disk.is_some() {
            let is_last_round = self.is_ending.load(Ordering::Relaxed);
            if let Err(error) = self.catch_up().await {
                tracing::warn!(
                    "{}: cannot write the disk queue, so requests wait in memory: {error}",
                    self.name
                );
            }
            if is_last_round {
                return;
            }
            self.wakes_keeper.notified().await;
        }
    }

    pub fn end_keeper(&self) {
        self.is_ending.store(true, Ordering::Relaxed);
        self.wakes_keeper.notify_one();
    }

    async fn catch_up(self: &Arc<Self>) -> io::Result<()> {
        loop {
            let (garbage, next) = {
                let mut state = self.lock();
                (std::mem::take(&mut state.garbage), state.next_to_store())
            };
            if garbage.is_empty() && next.is_none() {
                return Ok(());
            }
            let written = self.on_disk(move |disk| {
                garbage.into_iter().for_each(|name| disk.remove(name));
                next.map(|(name, request)| disk.write(name, &request).map(|()| name)).transpose()
            });
            if let Some(name) = written.await? {
                let dropped = self.lock().stored(name);
                self.warn_of_overflow(dropped);
            }
        }
    }
}
