//! An exporter takes profiles without ever making its caller wait.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use stacktap_model::Profile;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::Instant;

use crate::encode::otlp;
use crate::grpc::{Client, GrpcOptions, SetupError};
use crate::summary::Summary;

/// gRPC servers commonly refuse more than 4 MiB.
const MAX_REQUEST_BYTES: usize = 4_000_000;
const MAX_QUEUE_BYTES: usize = 16 << 20;
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);
const LAST_RETRY_DELAY: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub enum ExporterOptions {
    /// Logs each profile's hottest functions.
    Debug,
    OtlpGrpc(GrpcOptions),
}

/// What became of the samples that an exporter was given.
#[derive(Clone, Copy, Debug, Default)]
pub struct Delivery {
    pub exported: usize,
    pub dropped: usize,
}

pub struct Exporter {
    name: String,
    queue: Arc<Queue>,
    /// `None` for the debug exporter.
    sender: Option<JoinHandle<()>>,
}

#[derive(Default)]
struct Queue {
    state: Mutex<QueueState>,
    has_news: Notify,
    is_closing: Notify,
}

#[derive(Default)]
struct QueueState {
    /// Each request with the number of its samples.
    waiting: VecDeque<(Bytes, usize)>,
    accepted: usize,
    exported: usize,
    is_closed: bool,
}

impl Queue {
    fn lock(&self) -> MutexGuard<'_, QueueState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn next(&self) -> Option<(Bytes, usize)> {
        loop {
            match &mut *self.lock() {
                state if state.is_closed || !state.waiting.is_empty() => return state.waiting.pop_front(),
                _ => {}
            }
            self.has_news.notified().await;
        }
    }
}

impl Exporter {
    /// Must be called inside a tokio runtime.
    pub fn start(name: &str, options: &ExporterOptions) -> Result<Self, SetupError> {
        let queue = Arc::<Queue>::default();
        let sender = match options {
            ExporterOptions::Debug => None,
            ExporterOptions::OtlpGrpc(options) => {
                Some(tokio::spawn(send(name.into(), Client::new(options)?, Arc::clone(&queue))))
            }
        };
        Ok(Self { name: name.into(), queue, sender })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn submit(&self, profile: &Profile) {
        let mut queue = self.queue.lock();
        queue.accepted += profile.samples.len();
        if self.sender.is_none() {
            queue.exported += profile.samples.len();
            tracing::info!("{}", Summary::of(profile));
        } else if !profile.samples.is_empty() {
            let requests = otlp::encode_within(profile, MAX_REQUEST_BYTES);
            queue.waiting.extend(requests.into_iter().map(|request| (request.body.into(), request.samples)));
            let mut dropped = 0;
            while queue.waiting.iter().map(|(body, _)| body.len()).sum::<usize>() > MAX_QUEUE_BYTES {
                dropped += queue.waiting.pop_front().map_or(0, |(_, samples)| samples);
            }
            if dropped > 0 {
                tracing::warn!(
                    "{}: the queue is full, so its {dropped} oldest samples are dropped",
                    self.name
                );
            }
            self.queue.has_news.notify_one();
        }
    }

    /// Says that no more profiles will come, so that what is queued is tried once more, at once.
    pub fn close(&self) {
        self.queue.lock().is_closed = true;
        self.queue.has_news.notify_one();
        self.queue.is_closing.notify_one();
    }

    /// Waits, after [`Self::close`], for the queue to empty. What is left at `deadline` is dropped.
    pub async fn finish(&mut self, deadline: Instant) -> Delivery {
        if let Some(mut sender) = self.sender.take() {
            let _ = tokio::time::timeout_at(deadline, &mut sender).await;
            sender.abort();
        }
        let queue = self.queue.lock();
        Delivery { exported: queue.exported, dropped: queue.accepted - queue.exported }
    }
}

async fn send(name: String, mut client: Client, queue: Arc<Queue>) {
    while let Some((body, samples)) = queue.next().await {
        let mut delay = FIRST_RETRY_DELAY;
        loop {
            let is_last_try = queue.lock().is_closed;
            match client.export(body.clone()).await {
                Ok(response) => {
                    if let Some(partial) =
                        response.partial_success.filter(|partial| *partial != Default::default())
                    {
                        let reason = stacktap_model::clean_text(partial.error_message.as_bytes());
                        tracing::warn!(
                            "{name}: the server rejected {} profiles: {reason:.500}",
                            partial.rejected_profiles
                        );
                    }
                    queue.lock().exported += samples;
                }
                Err(failure) if failure.may_retry && !is_last_try => {
                    tracing::warn!("{name}: cannot export, and will try again: {}", failure.message);
                    let _ = tokio::time::timeout(with_jitter(delay), queue.is_closing.notified()).await;
                    delay = (delay * 2).min(LAST_RETRY_DELAY);
                    continue;
                }
                Err(failure) => tracing::warn!("{name}: {samples} samples are dropped: {}", failure.message),
            }
            break;
        }
    }
}

/// Between half and one and a half times `delay`, so that a fleet does not retry in step.
fn with_jitter(delay: Duration) -> Duration {
    let random = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ());
    delay.mul_f64(0.5 + random as f64 / u64::MAX as f64)
}
