//! The profilers, set up alike: the same rate and interval, threads, gRPC and gzip.

use std::path::PathBuf;
use std::time::Duration;

use stacktap_integration::{Agent, Collector, Running};

pub const EXPORT_INTERVAL: Duration = Duration::from_secs(5);

pub enum Contender {
    Stacktap,
    Reference(PathBuf),
}

impl Contender {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Stacktap => "stacktap",
            Self::Reference(_) => "reference",
        }
    }

    pub fn start(&self, rate: u32) -> Running {
        let interval = format!("{}s", EXPORT_INTERVAL.as_secs());
        match self {
            Self::Stacktap => {
                Agent::start(&format!("frequency: {rate}, collection_interval: {interval}, group_by: thread"))
                    .0
            }
            Self::Reference(path) => {
                // Error frames make it mark the stacks that it cut, as stacktap does.
                let config = format!(
                    "receivers: {{ profiling: {{ samples_per_second: {rate}, reporter_interval: {interval}, \
                     pid_namespace_translation: true, send_error_frames: true }} }}\n\
                     exporters: {{ otlp_grpc: {{ endpoint: '{}', compression: gzip, tls: {{ insecure: true }} }} }}\n\
                     service:\n  telemetry: {{ metrics: {{ level: none }} }}\n  \
                     pipelines: {{ profiles: {{ receivers: [profiling], exporters: [otlp_grpc] }} }}\n",
                    Collector::ENDPOINT
                );
                Collector::launch(path.to_str().unwrap(), "reference.yaml", &config)
            }
        }
    }
}
