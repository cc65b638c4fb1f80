//! An exporter takes profiles without ever making its caller wait.

use std::sync::Arc;
use std::time::Duration;

use stacktap_memory::Share;
use stacktap_model::{OOM_KILLED, Profile, Sample};
use tokio::sync::{mpsc, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout_at};

use crate::SetupError;
use crate::backend::{Backend, Gathering};
use crate::budget::{self, Budget};
use crate::delivery::{Delivery, DropReason};
use crate::queue::{Queue, QueueOptions, Request};
use crate::retry::RetryOptions;
use crate::sender::{Route, Sender};

/// The time that the disk queue gets for its last writes and deletions, once sending has ended.
const KEEPER_GRACE: Duration = Duration::from_secs(1);
const DEFAULT_FLUSH_TIMEOUT: Duration = Duration::from_secs(60);
/// Whoever sets a shorter interval wants to see each batch soon.
const MIN_GATHERED_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct ExporterOptions {
    pub backend: Backend,
    pub queue: QueueOptions,
    pub retry: RetryOptions,
    /// Requests in flight, at most.
    pub consumers: usize,
    /// Before compression.
    pub max_request_bytes: usize,
    pub budget: Option<Budget>,
    /// Between two batches. Requests are delayed by a random fraction of it, chosen once, so that the agents of
    /// a fleet do not all send together. With zero, nothing is delayed or gathered.
    pub interval: Duration,
    /// The longest that an OTLP batch waits for others to share its request. `None` for the default.
    pub flush_timeout: Option<Duration>,
}

impl ExporterOptions {
    pub fn new(backend: Backend) -> Self {
        Self {
            // These backends need a request for each service, so sending one at a time would be too slow for
            // a distant server.
            consumers: if matches!(backend, Backend::Pyroscope(_) | Backend::Coroot(_)) { 8 } else { 1 },
            max_request_bytes: backend.default_request_bytes(),
            backend,
            queue: QueueOptions::default(),
            retry: RetryOptions::default(),
            budget: None,
            interval: Duration::ZERO,
            flush_timeout: None,
        }
    }

    /// `None` if each batch leaves by itself. By default one does that is to be safe on disk.
    pub fn gathering_time(&self) -> Option<Duration> {
        let is_usual = self.interval >= MIN_GATHERED_INTERVAL && self.queue.storage.is_none();
        let can_gather = matches!(self.backend, Backend::Otlp { .. }) && self.budget.is_none();
        let time = self.flush_timeout.or(is_usual.then_some(DEFAULT_FLUSH_TIMEOUT));
        time.filter(|&time| can_gather && !self.interval.is_zero() && time > self.interval)
    }
}

/// The result of every step of a start or a reload that can fail. Making it does not affect a running
/// exporter.
pub struct Prepared {
    options: ExporterOptions,
    route: Route,
    queue: Arc<Queue>,
}

pub struct Exporter {
    options: ExporterOptions,
    /// The fraction of the interval, from 0 to 1, by which this exporter delays its requests.
    phase: f64,
    /// The part of the budget that is used up. It shrinks as time passes.
    spent_bytes: usize,
    /// The start of the last batch, and how many samples of it the pipelines have handed over.
    batch: (u64, u64),
    gathering: Gathering,
    queue: Arc<Queue>,
    routes: mpsc::UnboundedSender<Route>,
    deadline: watch::Sender<Option<Instant>>,
    sender: JoinHandle<()>,
    keeper: JoinHandle<()>,
}

impl Prepared {
    /// Takes over the queue of `running`, the exporter of the same name, if its queued requests are valid for
    /// the new backend.
    pub fn new(
        name: &str,
        options: &ExporterOptions,
        running: Option<&Exporter>,
    ) -> Result<Self, SetupError> {
        let directory = |options: &ExporterOptions| Some(options.queue.storage.as_ref()?.directory.clone());
        let fits = |running: &&Exporter| {
            directory(&running.options) == directory(options)
                && running.options.backend.encodes_as(&options.backend)
        };
        let route = Route {
            destinations: vec![options.backend.destination()?; options.consumers],
            retry: options.retry,
            endpoint: options.backend.client().map(|client| client.endpoint.clone()),
        };
        let queue = match running.filter(fits) {
            Some(running) => Arc::clone(&running.queue),
            None => Queue::open(name, &options.queue)?,
        };
        Ok(Self { options: options.clone(), route, queue })
    }

    pub fn continues(&self, running: &Exporter) -> bool {
        Arc::ptr_eq(&self.queue, &running.queue)
    }
}

impl Exporter {
    /// Must be called inside a tokio runtime.
    pub fn start(Prepared { options, route, queue }: Prepared) -> Self {
        let ((routes, new_routes), (deadline, watched)) = (mpsc::unbounded_channel(), watch::channel(None));
        let sender = Sender { queue: Arc::clone(&queue), route, new_routes, deadline: watched, failures: 0 };
        let (sender, keeper) = (tokio::spawn(sender.run()), tokio::spawn(Arc::clone(&queue).keep()));
        Self {
            options,
            phase: fastrand::f64(),
            spent_bytes: 0,
            batch: (0, 0),
            gathering: Gathering::new(Instant::now()),
            queue,
            routes,
            deadline,
            sender,
            keeper,
        }
    }

    /// Applies new options, for which [`Prepared::continues`] must be true. Waiting requests go to the new
    /// destination.
    pub fn reconfigure(&mut self, Prepared { options, route, .. }: Prepared) {
        self.flush();
        self.queue.lock().options = options.queue.clone();
        self.options = options;
        let _ = self.routes.send(route);
        self.queue.wakes_sender.notify_one();
    }

    /// `filtered` is the number of samples that the pipeline's processors took out of `profile`.
    pub fn submit(&mut self, profile: &Profile, filtered: u64) {
        let ExporterOptions { backend, max_request_bytes, budget, interval, .. } = &self.options;
        let is_supported = |sample: &&Sample| backend.takes(&profile.events[sample.event as usize]);
        let supported: Vec<_> = profile.samples.iter().filter(is_supported).copied().collect();
        let place = if self.batch.0 == profile.start_unix_nanos { self.batch.1 } else { 0 };
        self.batch = (profile.start_unix_nanos, place + supported.len() as u64);
        let encode = |profile: &Profile, samples: &[Sample]| {
            backend.encode(profile, samples, place, *max_request_bytes)
        };
        let (now, gathering_time, held) =
            (Instant::now(), self.options.gathering_time(), self.gathering.samples());
        let (mut requests, thinned) = match budget {
            None if gathering_time.is_some() => {
                (self.gathering.add((profile, &supported, place), *max_request_bytes, now), 0)
            }
            None => (encode(profile, &supported), 0),
            Some(budget) => {
                let size =
                    |requests: &[Request]| requests.iter().map(|request| request.body.len()).sum::<usize>();
                let room = budget.room(&mut self.spent_bytes, profile.duration_nanos);
                let (requests, thinned) =
                    budget::fit(profile, &supported, room, &mut fastrand::Rng::new(), |profile, samples| {
                        let requests = encode(profile, samples);
                        let bytes = size(&requests);
                        (requests, bytes)
                    });
                self.spent_bytes += size(&requests);
                (requests, thinned)
            }
        };
        let finished: u64 = requests.iter().map(|request| u64::from(request.samples)).sum();
        let too_large = supported.len() - thinned - (finished + self.gathering.samples() - held) as usize;
        if too_large > 0 {
            tracing::warn!(
                "{}: {too_large} samples are dropped: each exceeds `max_request_bytes`, or what is left \
                 of `max_bytes_per_interval`",
                self.queue.name
            );
        }

        // The host may be about to run out of memory too.
        let is_urgent = profile.resources.iter().any(|resource| resource.get(OOM_KILLED).is_some());
        let is_due = gathering_time.is_some_and(|time| self.gathering.is_due(time, *interval, now));
        // With their index, its tables take about twice their size.
        if is_urgent || is_due || self.gathering.size_bytes() > Share::Queues.bytes() / 8 {
            requests.extend(self.gathering.close());
        }
        let not_before = now + interval.mul_f64(if is_urgent { 0.0 } else { self.phase });
        let mut state = self.queue.lock();
        state.delivery.received += profile.samples.len() as u64 + filtered;
        state.delivery.count_drop(DropReason::Filtered, filtered);
        state.delivery.count_drop(DropReason::Unsupported, (profile.samples.len() - supported.len()) as u64);
        state.delivery.count_drop(DropReason::Thinned, thinned as u64);
        state.delivery.count_drop(DropReason::TooLarge, too_large as u64);
        drop(state);
        self.enqueue(requests, not_before);
    }

    fn flush(&mut self) {
        let requests = Vec::from_iter(self.gathering.close());
        self.enqueue(requests, Instant::now());
    }

    fn enqueue(&self, requests: Vec<Request>, not_before: Instant) {
        let mut state = self.queue.lock();
        let dropped = requests.into_iter().map(|request| state.push(request, not_before)).sum();
        drop(state);
        self.queue.warn_of_overflow(dropped);
        self.queue.wakes_keeper.notify_one();
        self.queue.wakes_sender.notify_one();
    }

    pub fn delivery(&self) -> Delivery {
        let mut delivery = self.queue.lock().delivery;
        delivery.queued += self.gathering.samples();
        delivery
    }

    /// Tries what is queued once more, at once. What is left at `deadline` stays on disk, or is dropped.
    /// Must be called only once.
    pub async fn finish(&mut self, deadline: Instant) -> Delivery {
        self.flush();
        self.queue.lock().is_closed = true;
        self.deadline.send_replace(Some(deadline));
        self.queue.wakes_sender.notify_one();
        let _ = timeout_at(deadline, &mut self.sender).await;
        self.sender.abort();
        self.queue.end_keeper();
        let _ = timeout_at(deadline.max(Instant::now() + KEEPER_GRACE), &mut self.keeper).await;
        self.keeper.abort();
        self.queue.lock().abandon_memory();
        self.delivery()
    }
}
