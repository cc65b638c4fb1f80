//! One stream of profiles, across the samplers that reloads replace.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use stacktap_discovery::{Handover, Released};
use stacktap_model::{Measure, Profile};
use stacktap_sampler::{Options, Sampler, Statistics};
use tokio::sync::oneshot;

/// A sampler, with a thread of its own for the tasks that follow Docker and Kubernetes. They end with it.
pub struct Started {
    sampler: Sampler,
    /// Options have no `PartialEq`, but their `Debug` shows every field.
    options: String,
    /// From its start to the handover, when the sampler before it ran too. That one reports this time.
    overlap: Range<u64>,
    handover: Handover,
    _keeps_thread: oneshot::Sender<()>,
}

impl Started {
    pub async fn new(options: Options) -> anyhow::Result<Self> {
        let ((started, start), (keeps_thread, dropped)) = (oneshot::channel(), oneshot::channel());
        let handover = options.discovery.handover.clone();
        let (described, now) = (format!("{options:?}"), unix_nanos());
        std::thread::Builder::new().name("stacktap-watch".into()).spawn(move || {
            match tokio::runtime::Builder::new_current_thread().enable_all().build() {
                Ok(runtime) => runtime.block_on(async {
                    let _ = started.send(Sampler::start(options));
                    let _ = dropped.await;
                }),
                Err(error) => drop(started.send(Err(error.into()))),
            }
        })?;
        Ok(Self {
            sampler: start.await??,
            options: described,
            overlap: now..now,
            handover,
            _keeps_thread: keeps_thread,
        })
    }
}

pub struct Sampling {
    current: Started,
    /// The one before, until it has given its last profile.
    previous: Option<Started>,
    /// The totals of the samplers that have ended.
    earlier: Statistics,
    /// Samples that were left out because the other sampler covers their time.
    pub overlapping: u64,
    /// Samples that were held for a while, and so are in no sampler's `reported`.
    late: u64,
    pub interval: Duration,
}

impl Sampling {
    pub fn new(current: Started, interval: Duration) -> Self {
        Self { current, previous: None, earlier: Statistics::default(), overlapping: 0, late: 0, interval }
    }

    /// A test of whether other options are the ones in force.
    pub fn same_options(&self) -> impl Fn(&Options) -> bool + use<> {
        let current = self.current.options.clone();
        move |options| format!("{options:?}") == current
    }

    /// For the options of the next sampler.
    pub fn next_handover(&self) -> Handover {
        self.current.handover.successor()
    }

    pub fn is_handing_over(&self) -> bool {
        self.previous.is_some()
    }

    pub fn replace(&mut self, mut next: Started, interval: Duration) {
        next.overlap.end = unix_nanos();
        self.current.handover.mark_replaced();
        self.stop();
        (self.previous, self.interval) = (Some(std::mem::replace(&mut self.current, next)), interval);
    }

    pub fn stop(&mut self) {
        self.current.sampler.stop();
    }

    /// An empty profile marks the end of a handover. `None` once the last sampler has ended.
    pub async fn next(&mut self) -> Option<Profile> {
        let end = if self.previous.is_some() { self.current.overlap.end } else { u64::MAX };
        let oldest = self.previous.as_mut().unwrap_or(&mut self.current);
        let mut trim = |profile: &mut Profile| {
            let samples = leave_out_overlap(profile, &oldest.overlap, end);
            self.overlapping += samples;
            samples
        };
        if let Some(Released { mut profile, is_inherited }) = oldest.handover.take_released() {
            self.late += profile.samples.len() as u64;
            if !is_inherited {
                trim(&mut profile);
            }
            return Some(profile);
        }
        if let Some(mut profile) = oldest.sampler.next().await {
            trim(&mut profile);
            return Some(profile);
        }

        let mut remains = oldest.handover.take_remains();
        self.late += remains
            .iter_mut()
            .filter(|held| !held.is_inherited)
            .map(|held| trim(&mut held.profile))
            .sum::<u64>();
        let Some(previous) = self.previous.take() else {
            self.earlier.dropped_undecided +=
                remains.iter().map(|held| held.profile.samples.len() as u64).sum::<u64>();
            return None;
        };
        remains.into_iter().for_each(|held| self.current.handover.inherit(held));
        add_totals(&mut self.earlier, &previous.sampler.statistics());
        Some(Profile::default())
    }

    pub fn statistics(&self) -> Statistics {
        let mut statistics = self.current.sampler.statistics();
        add_totals(&mut statistics, &self.earlier);
        self.previous.iter().for_each(|previous| add_totals(&mut statistics, &previous.sampler.statistics()));
        statistics.reported = statistics.reported + self.late - self.overlapping;
        statistics
    }
}

/// Takes out the samples whose time another sampler covers, and returns how many they were.
fn leave_out_overlap(profile: &mut Profile, overlap: &Range<u64>, end: u64) -> u64 {
    let (before, events) = (profile.samples.len(), &profile.events);
    // A sampler books waits only from when it is ready until it is stopped, which is the handover.
    let is_block = |event: u32| events[event as usize].measure == Measure::Blocked;
    profile.samples.retain(|sample| {
        is_block(sample.event) || (!overlap.contains(&sample.unix_nanos) && sample.unix_nanos < end)
    });
    (before - profile.samples.len()) as u64
}

pub fn unix_nanos() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_nanos() as u64)
}

/// Adds the counters, and not the sizes.
fn add_totals(sum: &mut Statistics, other: &Statistics) {
    macro_rules! add {
        ($($field:ident)+) => { $(sum.$field += other.$field;)+ };
    }
    add!(taken reported excluded excluded_in_kernel dropped_undecided dropped_ring_full dropped_backlog);
    add!(missed rescans unreadable_files symbol_tables_built symbol_table_hits);
    add!(skipped_by_every skipped_by_rate_limit lost_to_collisions untracked_blocks);
    add!(skipped_by_cpu_limit ebpf_nanos);
    other.truncated.iter().for_each(|(&cause, count)| *sum.truncated.entry(cause).or_default() += count);
}
