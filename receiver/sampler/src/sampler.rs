//! Starts and stops the sampling and naming threads.

use std::io;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread;
use std::time::Duration;

use stacktap_binary::Faults;
use stacktap_discovery::Discovery;
use stacktap_ebpf::Kernel;
use stacktap_model::Profile;

use crate::aggregate::{Backlog, Batch, Work, WorkQueue};
use crate::engine::{Engine, Parts};
use crate::finisher::Finisher;
use crate::ingest::KernelFeed;
use crate::limiter::Limiter;
use crate::probes::{Follower, FollowerHandle, Prober};
use crate::{Options, Purpose, SECOND, StartError, Statistics, Urgency, raise_priority};

/// Reading the kernel's counters costs as much as a quiet drain does.
const REPORT_PERIOD: u64 = SECOND;
/// Between two drains while nothing new comes. An idle file is still closed within 2 s of its last sample.
const DOZE_PERIOD: Duration = Duration::from_millis(800);

/// Samples until it is stopped or dropped.
pub struct Sampler {
    /// Closing it stops the sampling thread.
    stop: Option<io::PipeWriter>,
    /// Closed once the last sample has been read.
    sampling: tokio::sync::mpsc::Sender<()>,
    profiles: tokio::sync::mpsc::Receiver<Profile>,
    statistics: SharedStatistics,
    faults: Faults,
    prober: Option<Prober>,
    _memory_limit: Option<stacktap_memory::Limit>,
}

#[derive(Clone, Default)]
struct SharedStatistics(Arc<Mutex<Statistics>>);

impl SharedStatistics {
    fn lock(&self) -> MutexGuard<'_, Statistics> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Sampler {
    /// When this returns, every online CPU is being sampled. Must be called inside a tokio runtime,
    /// which then follows Docker and Kubernetes.
    pub fn start(mut options: Options) -> Result<Self, StartError> {
        let _memory_limit = options.limits.memory.impose();
        options.kernel.wants_labels = !options.labels.is_empty();
        options.kernel.has_cpu_limit = options.limits.cpu.is_some();
        options.kernel.memory.traps_malloc = !options.malloc_events().is_empty();
        let (host, runtimes) = (stacktap_host::live(), &options.runtimes);
        options.kernel.probed_walker =
            runtimes.probed.and_then(|language| Some(language.call_probes.as_ref()?.walker));
        options.kernel.script_stacks &= options.kernel.user_stacks && runtimes.has_any_language();
        let Kernel { samples, clocks, tables, exclusions, described, losses, user_probes, memory, control } =
            stacktap_ebpf::load(&options.kernel)?;
        let discovery = Arc::new(Discovery::start(options.discovery.clone(), options.interval));
        let finisher = Finisher::new(host, &options, Arc::clone(&discovery))?;
        let follower = Follower::start(&options, user_probes, &discovery)?;
        let (stopped, stop) = io::pipe()?;
        let (backlog, work) = Backlog::new();
        let (profile_sender, profiles) = tokio::sync::mpsc::channel(1);
        let (sampling, is_sampling) = tokio::sync::mpsc::channel(1);
        let sampler = Self {
            sampling,
            stop: Some(stop),
            profiles,
            statistics: SharedStatistics::default(),
            faults: Faults::default(),
            prober: follower.as_ref().map(FollowerHandle::prober),
            _memory_limit,
        };

        let (statistics, faults) = (sampler.statistics.clone(), sampler.faults.clone());
        let (is_ready, ready) = mpsc::channel::<()>();
        thread::Builder::new().name("stacktap-sample".into()).spawn(move || {
            raise_priority(Urgency::Draining);
            let (samples, clocks, losses) = (samples.into(), clocks.into(), losses.into());
            let feed = Rc::new(KernelFeed { samples, clocks, losses, control });
            let parts = Parts {
                host,
                feed: Rc::clone(&feed) as _,
                tables,
                exclusions,
                described,
                memory,
                discovery,
                follower,
                faults,
                backlog: backlog.clone(),
            };
            let engine = Engine::new(parts, &options);
            drop(is_ready);
            sample(engine, &feed, &options, &stopped, &backlog, &statistics, is_sampling);
        })?;
        let statistics = sampler.statistics.clone();
        // Demanglers recurse as deep as a symbol nests.
        let naming = thread::Builder::new().name("stacktap-name".into()).stack_size(8 << 20);
        naming.spawn(move || finish(finisher, work, &profile_sender, &statistics))?;
        let _ = ready.recv();
        Ok(sampler)
    }

    /// The next interval's profile, which may be empty. `None` once the last one has been taken.
    pub async fn next(&mut self) -> Option<Profile> {
        self.profiles.recv().await
    }

    /// `None` unless there are probes in files.
    pub fn prober(&self) -> Option<Prober> {
        self.prober.clone()
    }

    /// Ends sampling. [`Self::next`] still gives all that was sampled.
    pub fn stop(&mut self) {
        self.stop = None;
    }

    /// After [`Self::stop`], waits until the threads that are still blocked have been read.
    pub async fn stopped(&self) {
        self.sampling.closed().await;
    }

    pub fn statistics(&self) -> Statistics {
        Statistics { unreadable_files: self.faults.count(), ..self.statistics.lock().clone() }
    }
}

fn sample(
    mut engine: Engine,
    feed: &KernelFeed,
    options: &Options,
    stopped: &io::PipeReader,
    backlog: &Backlog,
    statistics: &SharedStatistics,
    mut is_sampling: tokio::sync::mpsc::Receiver<()>,
) {
    let (host, interval) = (stacktap_host::live(), options.interval.as_nanos() as u64);
    let mut limiter = Limiter::new(options, &feed.control);
    let (mut deadline, mut next_report, mut has_kill) = (host.now() + interval, 0, false);
    let can_doze = options.purpose == Purpose::Continuous && !options.kernel.needs_early_notice();
    loop {
        let dozes = can_doze && engine.is_settled() && feed.control.may_doze();
        let period = if dozes { DOZE_PERIOD } else { options.poll_period };
        let timeout = period.min(Duration::from_nanos(deadline.saturating_sub(host.now())));
        match feed.wait(timeout.min(engine.timeout()), stopped.as_fd()) {
            Ok(false) => engine.drain(),
            Ok(true) => break,
            Err(error) => {
                tracing::error!("cannot wait for samples: {error}");
                break;
            }
        }
        engine.attend_to_tasks();
        let overdue = host.now().checked_sub(deadline);
        has_kill |= engine.attend_to_memory(overdue.is_some());
        let is_over = has_kill || overdue.is_some() || engine.is_full();
        limiter.adjust_rate(&feed.control);
        if limiter.is_short_of_memory() {
            engine.sweep_soon();
        }
        if is_over || host.now() >= next_report {
            next_report = host.now() + REPORT_PERIOD;
            limiter.report(&mut statistics.lock());
            report(&mut engine, feed, &mut statistics.lock());
        }
        if is_over {
            deadline += overdue.map_or(0, |overdue| (overdue / interval + 1) * interval);
            if backlog.has_room_for_batch() {
                has_kill = false;
                engine.book_waits();
                backlog.send(Work::Name(engine.end_interval().into()));
            } else if engine.is_full() {
                let dropped = engine.reduce_interval();
                tracing::warn!("naming has fallen behind: {dropped} samples show as [lost: backlog]");
                statistics.lock().dropped_backlog += dropped as u64;
            }
        }
    }

    feed.stop();
    engine.note_stop();
    engine.book_waits();
    loop {
        engine.drain();
        let is_last = !engine.is_full();
        if is_last {
            engine.take_last_reading();
        }
        report(&mut engine, feed, &mut statistics.lock());
        // Also if there is more, since whoever waits for this is not taking profiles.
        is_sampling.close();
        if !backlog.send(Work::Name(Batch { is_last, ..engine.end_interval() }.into())) || is_last {
            return;
        }
    }
}

fn report(engine: &mut Engine, feed: &KernelFeed, statistics: &mut Statistics) {
    let counters = feed.control.counters();
    engine.report(counters.taken, statistics);
    statistics.excluded_in_kernel = counters.excluded;
    statistics.dropped_ring_full = counters.ring_full;
    statistics.skipped_by_every = counters.skipped_by_every;
    statistics.skipped_by_rate_limit = counters.skipped_by_rate_limit;
    statistics.skipped_by_cpu_limit = counters.skipped_by_cpu_limit;
    statistics.lost_to_collisions = counters.collisions;
    statistics.untracked_blocks = counters.untracked_blocks;
    statistics.ebpf_nanos = counters.run_nanos;
}

fn finish(
    mut finisher: Finisher,
    queue: WorkQueue,
    profiles: &tokio::sync::mpsc::Sender<Profile>,
    statistics: &SharedStatistics,
) {
    raise_priority(Urgency::Delivering);
    for work in queue {
        if let Some(profile) = finisher.handle(work) {
            finisher.report(&mut statistics.lock());
            if profiles.blocking_send(profile).is_err() {
                return;
            }
        }
    }
}
