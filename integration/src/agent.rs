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

pub struct Agent(pub Running);

impl Agent {
    /// Writes `stacktap.yaml`, which exports to the [`Collector`]. `receiver` is the keys of the
    /// `stacktap` block, in YAML's flow style.
    pub fn configure(receiver: &str) {
        let config = format!(
            "receivers: {{ stacktap: {{ {receiver} }} }}\n\
             exporters: {{ otlp_grpc: {{ endpoint: '{}', tls: {{ insecure: true }} }} }}\n\
             service: {{ pipelines: {{ profiles: {{ receivers: [stacktap], exporters: [otlp_grpc] }} }} }}\n",
            Collector::ENDPOINT
        );
        fs::write("stacktap.yaml", config).unwrap();
    }

    pub fn start(receiver: &str) -> Self {
        Self::configure(receiver);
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

    /// Stops both, and checks that every sample has arrived, unless the target rules kept it back.
    pub fn finish(self, collector: Collector) -> Recording {
        let recording = Recording { log: self.stop(), samples: collector.finish() };
        let left_out = recording.figure("excluded") + recording.figure("dropped_undecided");
        assert_eq!(recording.figure("taken"), recording.samples.len() as u64 + left_out, "{}", recording.log);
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
