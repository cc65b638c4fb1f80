//! The stacktap binary, as `run` and as `record`.

use std::fs;
use std::process::Command;

use rustix::process::Signal;

use crate::collector::Collector;
use crate::process::{Running, command, wait_until};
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

    /// A figure from an exporter's last line, which leaves out the reasons that it had no drop for.
    pub fn figure_of(&self, exporter: &str, name: &str) -> u64 {
        let line = self.log.lines().rfind(|line| line.contains(&format!(" {exporter}: exported=")));
        let line = line.unwrap_or_else(|| panic!("no figures of {exporter} in:\n{}", self.log));
        line.split(' ').find_map(|word| word.strip_prefix(name)?.strip_prefix('=')?.parse().ok()).unwrap_or(0)
    }

    /// Every sample that the kernel took, or the disk held, is exported, dropped or queued.
    #[track_caller]
    pub fn assert_accounts_for_all(&self, exporter: &str) {
        let [recovered, exported, dropped, queued] =
            ["recovered", "exported", "dropped", "queued"].map(|name| self.figure_of(exporter, name));
        let taken = self.figure("taken") - self.figure("dropped_overlap");
        assert!(taken > 0 && taken + recovered == exported + dropped + queued, "{exporter}:\n{}", self.log);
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

    /// Ends the recording once a process has had 0.3 s of CPU time in it, however busy the machine is.
    pub fn finish_after_work_of(self, pid: u32) -> Recording {
        let cpu_nanos = || {
            let text = fs::read_to_string(format!("/proc/{pid}/schedstat")).unwrap();
            text.split(' ').next().unwrap().parse::<u64>().unwrap()
        };
        let before = cpu_nanos();
        wait_until("the process has worked", || cpu_nanos() - before > 300_000_000);
        self.0.signal(Signal::INT);
        self.finish()
    }

    pub fn finish(self) -> Recording {
        let log = self.0.finish();
        Recording { samples: decode_request(&fs::read("recording.otlp").unwrap()), log }
    }
}

pub fn record(command: &[&str]) -> Recording {
    Recorder::start(&[&["--"], command].concat()).finish()
}

/// What `stacktap report` prints as JSON.
pub fn report(arguments: &[&str]) -> serde_json::Value {
    serde_json::from_str(&crate::run(stacktap(&["report", "--format=json"]).args(arguments))).unwrap()
}

/// The message of a command that must be refused as a mistake of its user's.
#[track_caller]
pub fn refusal(command: &mut Command) -> String {
    let mut running = Running::start(command);
    assert_eq!(running.wait().code(), Some(2), "{}", running.output());
    running.output()
}

pub struct Agent(pub Running);

impl Agent {
    pub const TO_COLLECTOR: &str = "endpoint: '127.0.0.1:4317', tls: { insecure: true }";

    /// Writes `stacktap.yaml`, which exports to the [`Collector`]. `receiver` is the keys of the
    /// `stacktap` block, in YAML's flow style.
    pub fn configure(receiver: &str) {
        Self::configure_with(receiver, &[("otlp_grpc", Self::TO_COLLECTOR)], "");
    }

    /// The same with one pipeline to these exporters, each an id and its keys. `service` has further keys.
    pub fn configure_with(receiver: &str, exporters: &[(impl AsRef<str>, impl AsRef<str>)], service: &str) {
        let ids: Vec<_> = exporters.iter().map(|(id, _)| id.as_ref()).collect();
        let blocks: String = exporters
            .iter()
            .map(|(id, keys)| format!("  {}: {{ {} }}\n", id.as_ref(), keys.as_ref()))
            .collect();
        let config = format!(
            "receivers: {{ stacktap: {{ {receiver} }} }}\nexporters:\n{blocks}\
             service: {{ pipelines: {{ profiles: {{ receivers: [stacktap], exporters: [{}] }} }}, {service} }}\n",
            ids.join(", ")
        );
        fs::write("stacktap.yaml", config).unwrap();
    }

    pub fn start(receiver: &str) -> Self {
        Self::configure(receiver);
        Self::from_file()
    }

    /// Runs `stacktap.yaml`.
    pub fn from_file() -> Self {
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

    /// Sends SIGHUP, and waits for the line that `outcome` is in.
    pub fn reload(&self, outcome: &str) {
        let count = || self.0.output().matches(outcome).count();
        let before = count();
        self.0.signal(Signal::HUP);
        crate::wait_until(outcome, || count() > before);
    }

    /// Stops it, and keeps only its log.
    pub fn figures(self) -> Recording {
        Recording { log: self.stop(), samples: Samples::default() }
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
