//! What `run` does, from a file or from the environment.

mod block;
mod client;
mod collector_keys;
#[cfg(test)]
mod collector_tests;
mod components;
mod discovery;
mod environment;
mod events;
mod exporters;
mod extensions;
mod file;
mod limits;
mod mistake;
mod processors;
mod quantity;
mod reader;
mod receiver;
#[cfg(test)]
mod released_tests;
mod runtimes;
mod service;
mod substitution;
mod telemetry;
#[cfg(test)]
mod tests;
mod value;
mod viewer;
mod yaml;

use std::time::Duration;

pub use environment::variable;
pub use events::check_events;
pub use exporters::{Direct, ExporterConfig, Verbosity};
pub use extensions::HealthCheckOptions;
pub use quantity::{Every, Frequency, RateLimit};
use stacktap_binary::{Demangle, SymbolizerOptions};
use stacktap_export::Processor;
use stacktap_sampler::GroupBy;
pub use telemetry::{LogEncoding, Telemetry};
pub use value::{FromText, parse_duration};
pub use viewer::ListenAddress;

const MIB: u64 = 1 << 20;
/// This is shorter than the time that Kubernetes and systemd allow before they kill the agent.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Config {
    pub sampler: stacktap_sampler::Options,
    /// Those that a pipeline uses, each with its id in the file.
    pub exporters: Vec<(String, ExporterConfig)>,
    pub pipelines: Vec<Pipeline>,
    pub telemetry: Telemetry,
    /// From the stop signal to the end of the last export, at most.
    pub shutdown_timeout: Duration,
    /// What in the file has no effect, and why.
    notes: Vec<String>,
}

impl Config {
    pub fn log_notes(&self) {
        self.notes.iter().for_each(|note| tracing::info!("{note}"));
    }
}

#[derive(Clone)]
pub struct Pipeline {
    pub processors: Vec<Processor>,
    /// By id.
    pub exporters: Vec<String>,
}

pub const DEBUGINFOD_CACHE: &str = "/var/cache/stacktap/debuginfod";
pub const DEBUGINFOD_CACHE_BYTES: u64 = 1024 * MIB;

pub fn default_sampler() -> stacktap_sampler::Options {
    stacktap_sampler::Options {
        kernel: stacktap_ebpf::Options {
            frequency: 19,
            events: vec![stacktap_ebpf::EventOptions::of(stacktap_ebpf::EventSource::Cpu)],
            probed_walker: None,
            kernel_stacks: true,
            user_stacks: true,
            script_stacks: true,
            targets: None,
            min_process_age: Duration::ZERO,
            table_bytes: 32 * MIB as usize,
            has_cpu_limit: false,
            wants_labels: false,
            allow_unsafe_kernel: false,
            memory: Default::default(),
        },
        symbols: SymbolizerOptions {
            demangle: Demangle::Full,
            dwarf: false,
            cache_bytes: 32 * MIB,
            debuginfod: None,
        },
        runtimes: stacktap_runtimes::Options::default(),
        probes: stacktap_sampler::ProbeOptions::default(),
        interval: Duration::from_secs(10),
        // This is often enough to open the files of a container that lives for only a second.
        poll_period: Duration::from_millis(250),
        group_by: GroupBy::Service,
        labels: Vec::new(),
        purpose: stacktap_sampler::Purpose::Continuous,
        limits: stacktap_sampler::Limits::default(),
        discovery: environment::default_discovery(),
    }
}
