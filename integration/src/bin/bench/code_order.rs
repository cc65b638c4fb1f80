//! Finds which of the agent's functions run under the loads, for the linker to put them side by side.

use std::fs::{self, File};

use stacktap_integration::{Agent, Collector, built, command, repository};

use crate::mix::Mix;

/// Long enough for caches to expire.
const SECONDS: &str = "100";

pub fn write(mixes: &[Mix]) -> String {
    let _loads = Vec::from_iter(mixes.iter().map(|mix| mix.start()));
    // One exporter gathers its batches. The other does not, and has no server.
    let alone = "endpoint: 'http://127.0.0.1:1', sending_queue: { batch: { flush_timeout: 0 } }";
    let exporters = [("otlp_grpc", Agent::TO_COLLECTOR), ("otlp_grpc/down", alone)];
    Agent::configure_with("frequency: 199, collection_interval: 10s, group_by: thread", &exporters, "");
    let _collector = Collector::start();
    let mut tracer = command(&[&repository().join("scripts/order-code").display().to_string(), SECONDS]);
    tracer.args([&built("release/stacktap"), "run", "--config", "stacktap.yaml"]);
    assert!(tracer.stdout(File::create("code-order.ld").unwrap()).status().unwrap().success());
    let path = repository().join("packaging/code-order.ld");
    fs::write(&path, fs::read("code-order.ld").unwrap()).unwrap();
    format!("wrote {}", path.display())
}
