//! The bytes that one node sends, at the default interval.

use std::thread::sleep;
use std::time::Duration;

use stacktap_integration::Agent;
use stacktap_integration::mock::{Mock, Reply};
use stacktap_integration::telemetry::Metrics;

use crate::mix::Mix;

const INTERVAL: Duration = Duration::from_secs(10);
const BATCHES: usize = 6;
const COMPRESSIONS: [&str; 3] = ["none", "gzip", "zstd"];

/// The same batches go to three servers that only count, one for each compression.
pub fn per_hour(mixes: &[Mix], rates: &[u32]) -> String {
    let mut table = format!(
        "| Load | Samples a second | MB in an hour: {} |\n|---|---|---|---|---|",
        COMPRESSIONS.join(" | ")
    );
    for (mix, rate) in mixes.iter().flat_map(|mix| rates.iter().map(move |rate| (mix, rate))) {
        let _load = mix.start();
        let servers = COMPRESSIONS.map(|_| Mock::start(true, |_, _| Reply::status(0, &[])));
        let exporters = Vec::from_iter(COMPRESSIONS.iter().zip(&servers).map(|(name, server)| {
            (format!("otlp_grpc/{name}"), format!("endpoint: '{}', compression: {name}", server.endpoint))
        }));
        Agent::configure_with(&format!("frequency: {rate}"), &exporters, "");
        let agent = Agent::from_file();
        // The first batch covers the start, and is left out.
        sleep(INTERVAL * 3 / 2);
        let reported = || Metrics::scrape().sum("samples_reported_total", "");
        // A batch may be several requests.
        let request_counts = || servers.each_ref().map(|server| server.received().len());
        let (before, first) = (reported(), request_counts());
        sleep(INTERVAL * BATCHES as u32);
        let last = request_counts();
        let seconds = INTERVAL.as_secs_f64() * BATCHES as f64;
        let name = mix.name();
        table += &format!("\n| {name}, {rate} Hz | {:.0} |", (reported() - before) / seconds);
        for (index, server) in servers.iter().enumerate() {
            let requests = &server.received()[first[index]..last[index]];
            let bytes: usize = requests.iter().map(|request| request.body.len()).sum();
            table += &format!(" {:.1} |", bytes as f64 / 1e6 * 3600.0 / seconds);
        }
        agent.stop();
    }
    table
}
