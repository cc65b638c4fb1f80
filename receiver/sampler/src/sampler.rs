//! Starts and stops the sampling and naming threads.

use std::io;
use std::os::fd::AsFd;
use std::sync::mpsc;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Duration;

use stacktap_binary::{Faults, KernelSymbols, Symbolizer, SymbolizerOptions};
use stacktap_discovery::Discovery;
use stacktap_ebpf::EventSource;
use stacktap_model::{Event, Measure, Profile};

use crate::attribution::{Attributor, Counts};
use crate::backlog::{Backlog, Loan, Work};
use crate::engine::Engine;
use crate::interval::Batch;
use crate::limits::{Governor, Limits};
use crate::naming::Namer;
use crate::probes::{Follower, FollowerHandle, Prober};
use crate::{GroupBy, ProbeOptions, SECOND, Statistics, Urgency, raise_priority};

/// Reading the kernel's counters costs as much as a quiet drain does.
const REPORT_PERIOD: u64 = SECOND;

#[derive(Clone, Debug)]
pub struct Options {
    pub kernel: stacktap_ebpf::Options,
    pub symbols: SymbolizerOptions,
    pub runtimes: stacktap_runtimes::Options,
    pub probes: ProbeOptions,
    /// One profile is made in each.
    pub interval: Duration,
    /// How often the rings are drained when they are not filling.
    pub poll_period: Duration,
    pub group_by: GroupBy,
    pub limits: Limits,
    pub discovery: stacktap_discovery::Options,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error(transparent)]
    Kernel(#[from] stacktap_ebpf::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

impl StartError {
    /// Whether it is about an event that the user has named.
    pub fn is_about_event(&self) -> bool {
        matches!(self, Self::Kernel(stacktap_ebpf::Error::Event { .. }))
    }
}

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
        options.kernel.has_cpu_limit = options.limits.cpu.is_some();
        let runtimes = &mut options.runtimes;
        runtimes.python_probes = !options.probes.python_files.is_empty();
        options.kernel.python_probes = runtimes.python_probes;
        options.kernel.script_stacks &= options.kernel.user_stacks && runtimes.has_any_language();
        let events = options.kernel.events.iter().map(|event| Event {
            name: event.source.to_string(),
            measure: match event.source {
                EventSource::Cpu => Measure::Ticks { period_nanos: options.kernel.period_nanos() },
                EventSource::OffCpu => Measure::Blocked,
                _ => Measure::Count,
            },
        });
        let namer = Namer {
            kernel: KernelSymbols::new(options.symbols.demangle),
            symbolizer: Symbolizer::new(options.symbols.clone())?,
            events: events.collect(),
            hides_interpreter_frames: options.runtimes.hide_interpreter_frames,
        };
        let mut kernel = stacktap_ebpf::load(&options.kernel)?;
        let discovery = Arc::new(Discovery::start(options.discovery.clone(), options.interval));
        let follower = Follower::start(&options, std::mem::take(&mut kernel.user_probes), &discovery)?;
        let attributor = Attributor::new(Arc::clone(&discovery), options.group_by);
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
            let engine = Engine::new(kernel, discovery, follower, &options, faults, backlog.clone());
            drop(is_ready);
            sample(engine, &options, &stopped, &backlog, &statistics, is_sampling);
        })?;
        let statistics = sampler.statistics.clone();
        // Demanglers recurse as deep as a symbol nests.
        let naming = thread::Builder::new().name("stacktap-name".into()).stack_size(8 << 20);
        naming.spawn(move || name(namer, attributor, work, &profile_sender, &statistics))?;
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
    options: &Options,
    stopped: &io::PipeReader,
    backlog: &Backlog,
    statistics: &SharedStatistics,
    mut is_sampling: tokio::sync::mpsc::Receiver<()>,
) {
    let (clock, interval) = (engine.clock(), options.interval.as_nanos() as u64);
    let mut governor = Governor::new(options, &engine);
    let (mut deadline, mut next_report) = (clock.now() + interval, 0);
    loop {
        let timeout = options.poll_period.min(Duration::from_nanos(deadline.saturating_sub(clock.now())));
        match engine.wait(timeout, stopped.as_fd()) {
            Ok(false) => engine.drain(),
            Ok(true) => break,
            Err(error) => {
                tracing::error!("cannot wait for samples: {error}");
                break;
            }
        }
        let overdue = clock.now().checked_sub(deadline);
        let is_over = overdue.is_some() || engine.is_full();
        governor.act(&mut engine);
        if is_over || clock.now() >= next_report {
            next_report = clock.now() + REPORT_PERIOD;
            governor.report(&mut statistics.lock());
            engine.report(&mut statistics.lock());
        }
        if is_over {
            deadline += overdue.map_or(0, |overdue| (overdue / interval + 1) * interval);
            if backlog.has_room_for_batch() {
                backlog.send(Work::Name(engine.end_interval().into()));
            } else if engine.is_full() {
                let dropped = engine.reduce_interval();
                tracing::warn!("naming has fallen behind: {dropped} samples show as [lost: backlog]");
                statistics.lock().dropped_backlog += dropped as u64;
            }
        }
    }

    engine.stop_sampling();
    loop {
        engine.drain();
        engine.report(&mut statistics.lock());
        let is_last = !engine.is_full();
        // Also if there is more, since whoever waits for this is not taking profiles.
        is_sampling.close();
        if !backlog.send(Work::Name(Batch { is_last, ..engine.end_interval() }.into())) || is_last {
            return;
        }
    }
}

fn name(
    mut namer: Namer,
    mut attributor: Attributor,
    work: impl Iterator<Item = Work>,
    profiles: &tokio::sync::mpsc::Sender<Profile>,
    statistics: &SharedStatistics,
) {
    raise_priority(Urgency::Delivering);
    for work in work {
        let batch = match work {
            Work::Name(batch) => *batch,
            Work::Learn(files) => {
                for (file, addresses) in files {
                    namer.symbolizer.learn(&file.executable, &addresses);
                }
                continue;
            }
            Work::Lend(Loan { lender, stripped }) => {
                namer.symbolizer.lend(&lender.executable, &stripped.executable);
                continue;
            }
        };
        let (is_last, mut counts) = (batch.is_last, Counts::default());
        let profile = attributor.attribute(namer.profile(batch), is_last, &mut counts);
        let mut totals = statistics.lock();
        totals.excluded += counts.excluded;
        totals.dropped_undecided += counts.dropped_undecided;
        totals.reported += profile.samples.len() as u64;
        totals.symbol_tables_built = namer.symbolizer.tables_built();
        totals.symbol_table_hits = namer.symbolizer.table_hits();
        totals.symbol_table_bytes = namer.symbolizer.cached_bytes();
        drop(totals);
        if profiles.blocking_send(profile).is_err() {
            return;
        }
    }
}
