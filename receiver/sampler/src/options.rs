//! What a sampler is started with, and why it may not start.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use stacktap_binary::SymbolizerOptions;
use stacktap_ebpf::EventSource;
use stacktap_memory::{Allowance, Limit};
use stacktap_model::{Event, Measure};
use stacktap_runtimes::Language;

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
    /// Globs for the keys of the labels that samples keep.
    pub labels: Vec<String>,
    pub purpose: Purpose,
    pub limits: Limits,
    pub discovery: stacktap_discovery::Options,
}

impl Options {
    /// The kernel side's, and then those that count the objects of one of them.
    pub(crate) fn profile_events(&self) -> Vec<Event> {
        let events = self.kernel.events.iter().map(|event| Event {
            name: event.source.to_string(),
            measure: match &event.source {
                EventSource::Cpu => Measure::Ticks { period_nanos: self.kernel.period_nanos() },
                EventSource::OffCpu | EventSource::Await => Measure::Blocked,
                source if source.is_of_memory() => Measure::Bytes,
                _ => Measure::Count,
            },
        });
        events.clone().chain(events.filter_map(|event| event.objects())).collect()
    }

    /// The events whose targets get probes on `malloc`. Only those that someone has chosen may be slowed so much.
    pub(crate) fn malloc_events(&self) -> Vec<usize> {
        let is_narrowed = self.kernel.targets.is_some() || !self.discovery.targets.include.is_empty();
        let has_targets = |&event: &usize| {
            (self.kernel.memory.is_recording && is_narrowed)
                || matches!(self.discovery.event_targets.get(event), Some(Some(_)))
        };
        [EventSource::Alloc, EventSource::Heap]
            .iter()
            .filter_map(|source| self.kernel.index_of(source))
            .filter(has_targets)
            .collect()
    }

    /// Has the call probes in these files give a language's stacks.
    pub fn probe_calls(&mut self, language: &'static Language, files: Vec<PathBuf>) {
        if !files.is_empty() {
            (self.runtimes.probed, self.probes.call_files) = (Some(language), files);
        }
    }
}

/// What the profiles are for, which decides how much detail is worth its cost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Purpose {
    #[default]
    Continuous,
    Recording,
    /// Tasks are read only at the end, all of them, and a value of `await` is how many have that stack.
    Dump,
}

/// How finely samples are told apart, and so how many series a backend must keep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GroupBy {
    #[default]
    Service,
    Process,
    Thread,
}

#[derive(Clone, Debug, Default)]
pub struct ProbeOptions {
    /// The interpreters or libraries whose call probes are to give the stacks of `runtimes.probed`.
    pub call_files: Vec<PathBuf>,
    /// Else a file that no root has yet is waited for.
    pub requires_files: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Limits {
    pub memory: MemoryLimit,
    /// In cores, for the process and its eBPF programs together.
    pub cpu: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MemoryLimit {
    #[default]
    OfCgroup,
    /// For a cgroup that is known to be shared.
    PartOfCgroup,
    /// Or the cgroup's, if that is less.
    Bytes(usize),
    None,
}

impl MemoryLimit {
    pub(crate) fn impose(self) -> Option<Limit> {
        Some(Limit::impose(match self {
            Self::None => return None,
            Self::OfCgroup => Allowance::Cgroup,
            Self::PartOfCgroup => Allowance::PartOfCgroup,
            Self::Bytes(bytes) => Allowance::Bytes(bytes),
        }))
    }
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
