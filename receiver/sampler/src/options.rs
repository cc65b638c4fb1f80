//! What a sampler is started with, and why it may not start.

use std::io;
use std::path::PathBuf;
use std::time::Duration;

use stacktap_binary::SymbolizerOptions;
use stacktap_memory::{Allowance, Limit};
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
    pub limits: Limits,
    pub discovery: stacktap_discovery::Options,
}

impl Options {
    /// Has the call probes in these files give a language's stacks.
    pub fn probe_calls(&mut self, language: &'static Language, files: Vec<PathBuf>) {
        if !files.is_empty() {
            (self.runtimes.probed, self.probes.call_files) = (Some(language), files);
        }
    }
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
