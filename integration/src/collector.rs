//! A real OpenTelemetry Collector on loopback, which writes what it receives to a file.

use std::fs;

use rustix::process::Signal;

use crate::process::{Running, command};
use crate::profile::{Samples, decode_request};

const RECEIVED: &str = "received.bin";

pub struct Collector(Running);

impl Collector {
    pub const ENDPOINT: &str = "127.0.0.1:4317";

    pub fn start() -> Self {
        Self::start_with("", "profiles")
    }

    /// `keys` holds further keys of both protocols, each after a comma.
    pub fn start_with(keys: &str, pipeline: &str) -> Self {
        let receivers = format!(
            "otlp: {{ protocols: {{ grpc: {{ endpoint: '{}'{keys} }}, http: {{ endpoint: '127.0.0.1:4318'{keys} }} }} }}",
            Self::ENDPOINT
        );
        Self::start_as(&receivers, &format!("{pipeline}: {{ receivers: [otlp], exporters: [file] }}"))
    }

    /// Both are in YAML's flow style. The exporter `file/json` writes `received.json`.
    pub fn start_as(receivers: &str, pipelines: &str) -> Self {
        let _ = fs::remove_file(RECEIVED);
        let config = format!(
            "receivers: {{ {receivers} }}\n\
             exporters: {{ file: {{ path: {RECEIVED}, format: proto, flush_interval: 100ms }},\n  \
             file/json: {{ path: received.json, flush_interval: 100ms }} }}\n\
             service:\n  telemetry: {{ metrics: {{ level: none }} }}\n  pipelines: {{ {pipelines} }}\n",
        );
        Self(Self::launch(&crate::built("rig/otelcol"), "collector.yaml", &config))
    }

    /// Starts any distribution of the Collector, and waits until it is ready.
    pub fn launch(executable: &str, config_path: &str, config: &str) -> Running {
        fs::write(config_path, config).unwrap();
        let mut collector = Running::start(&mut command(&[
            executable,
            "--feature-gates=+service.profilesSupport",
            "--config",
            config_path,
        ]));
        collector.wait_for_output("Everything is ready");
        collector
    }

    /// The samples of each request so far.
    pub fn requests(&self) -> Vec<Samples> {
        Self::requests_in(RECEIVED)
    }

    /// The same, of any file in the form that the Collector writes.
    pub fn requests_in(path: &str) -> Vec<Samples> {
        let bytes = fs::read(path).unwrap_or_default();
        let (mut rest, mut requests) = (&bytes[..], Vec::new());
        while let Some((length, tail)) = rest.split_first_chunk()
            && let Some((request, tail)) = tail.split_at_checked(u32::from_be_bytes(*length) as usize)
        {
            requests.push(decode_request(request));
            rest = tail;
        }
        requests
    }

    pub fn samples(&self) -> Samples {
        Samples(self.requests().into_iter().flat_map(|request| request.0).collect())
    }

    /// Ends it with SIGKILL, once `count` samples are in its file, and returns them.
    pub fn kill(self, count: u64) -> Samples {
        crate::wait_until("the Collector has written what it took", || self.samples().len() as u64 >= count);
        self.samples()
    }

    /// Stops it, so that its file is complete.
    pub fn finish(mut self) -> Samples {
        self.0.signal(Signal::TERM);
        assert!(self.0.wait().success(), "{}", self.0.output());
        self.samples()
    }
}
