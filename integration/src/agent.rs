//! The stacktap binary, as `run` and as `record`.

use std::fs;
use std::process::Command;

use rustix::process::Signal;

use crate::collector::Collector;
use crate::process::{Running, command};
use crate::profile::{Samples, decode_request};

pub fn stacktap(arguments: &[&str]) -> Command {
    let mut stacktap = command(&[&crate::built("release/stacktap")]);
    stacktap.args(arguments);
    stacktap
}

/// What a finished `run` or `record` left behind.
pub struct Recording {
    pub samples: Samples,
    /// Its own output and that of its command.
    pub log: String,
}

impl Recording {
    /// The last value of a `name=value` figure in the log.
    pub fn figure(&self, name: &str) -> u64 {
        let mut values = self
            .log
            .split_whitespace()
            .filter_map(|word| word.strip_prefix(name)?.strip_prefix('=')?.parse().ok());
        values.next_back().unwrap_or_else(|| panic!("no {name} in:\n{}", self.log))
    }
}

pub struct Recorder(pub Running);

impl Recorder {
    /// Returns once it is sampling.
    pub fn start(arguments: &[&str]) -> Self {
        let mut recorder = Running::start(
            stacktap(&["record", "--log-level=debug", "-o", "recording.otlp"]).args(arguments),
        );
        recorder.wait_for_output("DEBUG recording");
        Self(recorder)
    }

    /// Records a workload that waits in `meet_test`, from now to its end.
    pub fn attach(workload: &mut Running) -> Self {
        let recorder = Self::start(&["-p", &workload.pid().to_string()]);
        workload.release();
        recorder
    }

    pub fn finish(self) -> Recording {
        let log = self.0.finish();
        Recording { samples: decode_request(&fs::read("recording.otlp").unwrap()), log }
    }
}

pub fn record(command: &[&str]) -> Recording {
    Recorder::start(&[&["--"], command].concat()).finish()
}

/// The parts of a configuration that exports to the [`Collector`].
pub struct AgentConfig<'a> {
    /// The keys of the `stacktap` block, in YAML's flow style.
    pub receiver: &'a str,
    /// The keys of the exporter, beside its endpoint.
    pub exporter: &'a str,
}

pub struct Agent(pub Running);

impl Agent {
    pub fn start(receiver: &str) -> Self {
        Self::start_with(&AgentConfig { receiver, exporter: "tls: { insecure: true }" })
    }

    pub fn start_with(AgentConfig { receiver, exporter }: &AgentConfig<'_>) -> Self {
        let config = format!(
            "receivers: {{ stacktap: {{ {receiver} }} }}\n\
             exporters: {{ otlp_grpc: {{ endpoint: '{}', {exporter} }} }}\n\
             service: {{ pipelines: {{ profiles: {{ receivers: [stacktap], exporters: [otlp_grpc] }} }} }}\n",
            Collector::ENDPOINT
        );
        fs::write("stacktap.yaml", config).unwrap();
        Self::launch(&mut stacktap(&["run", "--config", "stacktap.yaml"]))
    }

    /// Returns once it is sampling.
    pub fn launch(command: &mut Command) -> Self {
        let mut agent = Running::start(command);
        agent.wait_for_output("sampling at");
        Self(agent)
    }

    /// Returns the log.
    pub fn stop(self) -> String {
        self.0.signal(Signal::TERM);
        self.0.finish()
    }

    /// Stops both, and checks that every sample that was taken has arrived.
    pub fn finish(self, collector: Collector) -> Recording {
        let recording = Recording { log: self.stop(), samples: collector.finish() };
        assert_eq!(recording.figure("taken"), recording.samples.len() as u64, "{}", recording.log);
        recording
    }

    /// Profiles `work` with this `stacktap` block, through a Collector.
    pub fn profile(receiver: &str, work: impl FnOnce()) -> Recording {
        let collector = Collector::start();
        let agent = Self::start(receiver);
        work();
        agent.finish(collector)
    }
}
