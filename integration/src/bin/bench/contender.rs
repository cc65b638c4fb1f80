//! The profilers, set up alike: the same rate and interval, threads, gRPC and gzip.

use std::fs;
use std::path::PathBuf;
use std::thread::sleep;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::process::Signal;
use stacktap_integration::{Agent, Collector, Running, Samples, built, command, run, shell, wait_until};

const INSTALLED: &str = "./profiler";
pub const EXPORT_INTERVAL: Duration = Duration::from_secs(5);

pub enum Contender {
    Stacktap,
    /// Another build of stacktap.
    Baseline(PathBuf),
    Reference(PathBuf),
}

impl Contender {
    /// stacktap comes first.
    pub fn all(reference: Option<PathBuf>, baseline: Option<PathBuf>) -> Vec<Self> {
        if reference.is_some() {
            // It attaches to tracepoints by name. The mount is private to this run.
            shell("mountpoint -q /sys/kernel/tracing || mount -t tracefs none /sys/kernel/tracing");
        }
        [Self::Stacktap]
            .into_iter()
            .chain(reference.map(Self::Reference))
            .chain(baseline.map(Self::Baseline))
            .collect()
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Stacktap => "stacktap",
            Self::Baseline(_) => "baseline",
            Self::Reference(_) => "reference",
        }
    }

    /// Copies its program anew. How much of that becomes resident depends on how the file came into the page cache,
    /// by several MiB.
    pub fn install(&self) {
        let program = match self {
            Self::Stacktap => built("release/stacktap").into(),
            Self::Baseline(path) | Self::Reference(path) => path.clone(),
        };
        run(command(&["cp", "--remove-destination"]).arg(program).arg(INSTALLED));
    }

    /// It must have been installed. Returns at once, before it is sampling.
    pub fn start(&self, rate: u32) -> Running {
        let interval = format!("{}s", EXPORT_INTERVAL.as_secs());
        match self {
            Self::Stacktap | Self::Baseline(_) => {
                Agent::configure(&format!(
                    "frequency: {rate}, collection_interval: {interval}, group_by: thread"
                ));
                Running::start(&mut command(&[INSTALLED, "run", "--config", "stacktap.yaml"]))
            }
            Self::Reference(_) => {
                // Error frames make it mark the stacks that it truncated, as stacktap does.
                let config = format!(
                    "receivers: {{ profiling: {{ samples_per_second: {rate}, reporter_interval: {interval}, \
                     pid_namespace_translation: true, send_error_frames: true }} }}\n\
                     exporters: {{ otlp_grpc: {{ endpoint: '{}', compression: gzip, tls: {{ insecure: true }} }} }}\n\
                     service:\n  telemetry: {{ metrics: {{ level: none }} }}\n  \
                     pipelines: {{ profiles: {{ receivers: [profiling], exporters: [otlp_grpc] }} }}\n",
                    Collector::ENDPOINT
                );
                fs::write("reference.yaml", config).unwrap();
                let gate = "--feature-gates=+service.profilesSupport";
                Running::start(&mut command(&[INSTALLED, gate, "--config", "reference.yaml"]))
            }
        }
    }

    /// What its log says once it is sampling.
    pub fn ready_line(&self) -> &'static str {
        match self {
            Self::Stacktap | Self::Baseline(_) => "sampling at",
            Self::Reference(_) => "Everything is ready",
        }
    }
}

pub fn stop(profiler: Running) {
    profiler.signal(Signal::TERM);
    profiler.finish();
}

/// Now, on the clock of the samples.
pub fn unix_nanos() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_nanos() as u64
}

/// Looks seldom, so as to leave the CPUs to what is being measured.
pub fn wait_for_samples(collector: &Collector, what: &str, condition: impl Fn(&Samples) -> bool) {
    wait_until(what, || {
        sleep(Duration::from_millis(250));
        condition(&collector.samples())
    });
}
