//! The bytes that one node sends, at the default rate and interval.

use std::thread::sleep;
use std::time::Duration;

use stacktap_integration::mock::{Mock, Reply};
use stacktap_integration::telemetry::Metrics;
use stacktap_integration::{Agent, wait_until};

use crate::mix::Mix;

const INTERVAL: Duration = Duration::from_secs(10);
const FREQUENCY: f64 = 19.0;
const BATCHES: usize = 6;
const COMPRESSIONS: [&str; 3] = ["none", "gzip", "zstd"];

/// The same batches go to three servers that only count, one for each compression.
pub fn per_hour(mixes: &[Mix]) -> String {
    let mut table =
        format!("| Load | Busy cores | MB in an hour: {} |\n|---|---|---|---|---|", COMPRESSIONS.join(" | "));
    for mix in mixes {
        let _load = mix.start();
        let servers = COMPRESSIONS.map(|_| Mock::start(true, |_, _| Reply::status(0, &[])));
        let exporters = Vec::from_iter(COMPRESSIONS.iter().zip(&servers).map(|(name, server)| {
            (format!("otlp_grpc/{name}"), format!("endpoint: '{}', compression: {name}", server.endpoint))
        }));
        Agent::configure_with("", &exporters, "");
        let agent = Agent::from_file();
        // The first batch covers the start, and is left out.
        sleep(INTERVAL * 3 / 2);
        let reported = || Metrics::scrape().sum("samples_reported_total", "");
        let before = reported();
        sleep(INTERVAL * BATCHES as u32);
        let seconds = INTERVAL.as_secs_f64() * BATCHES as f64;
        table +=
            &format!("\n| {mix:?} | {:.1} |", (reported() - before) / FREQUENCY / seconds).to_lowercase();
        for server in &servers {
            wait_until("the last batch has arrived", || server.received().len() > BATCHES);
            let bytes: usize = server.received()[1..=BATCHES].iter().map(|request| request.body.len()).sum();
            table += &format!(" {:.1} |", bytes as f64 / 1e6 * 3600.0 / seconds);
        }
        agent.stop();
    }
    table
}
