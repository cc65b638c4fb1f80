//! The bytes that one node sends, at the default interval.

use std::thread::sleep;
use std::time::Duration;

use stacktap_integration::Agent;
use stacktap_integration::mock::{Mock, Reply};
use stacktap_integration::telemetry::Metrics;

use crate::mix::Mix;

/// By then the first requests have left, which are smaller than the later ones.
const WARM_UP: Duration = Duration::from_secs(85);
const WINDOW: Duration = Duration::from_secs(120);
/// Each with the keys of its exporter.
const WAYS: [(&str, &str); 4] = [
    ("default", ""),
    ("zstd", "compression: zstd"),
    ("uncompressed", "compression: none"),
    ("not_gathered", "sending_queue: { batch: { flush_timeout: 0 } }"),
];

/// The same batches go to a server for each way, which only counts.
pub fn per_hour(mixes: &[Mix], rates: &[u32]) -> String {
    let names = WAYS.map(|(name, _)| name);
    let mut table = format!(
        "| Load | Samples a second | MB in an hour: {} |\n|---|---|---|---|---|---|",
        names.join(" | ")
    );
    for (mix, rate) in mixes.iter().flat_map(|mix| rates.iter().map(move |rate| (mix, rate))) {
        let _load = mix.start();
        let servers = WAYS.map(|_| Mock::start(true, |_, _| Reply::status(0, &[])));
        let exporters = Vec::from_iter(WAYS.iter().zip(&servers).map(|((name, keys), server)| {
            (format!("otlp_grpc/{name}"), format!("endpoint: '{}', {keys}", server.endpoint))
        }));
        Agent::configure_with(&format!("frequency: {rate}"), &exporters, "");
        let agent = Agent::from_file();
        let bytes = || {
            servers
                .each_ref()
                .map(|server| server.received().iter().map(|sent| sent.body.len()).sum::<usize>())
        };
        // A request may be on its way between the two readings, or hold the batches of any part of the window.
        let read = || loop {
            let (before, metrics) = (bytes(), Metrics::scrape());
            sleep(Duration::from_millis(100));
            let exported = |metrics: &Metrics| {
                names.map(|name| metrics.of(&format!("otlp_grpc/{name}"), "samples_exported_total"))
            };
            if bytes() == before && exported(&metrics) == exported(&Metrics::scrape()) {
                break (before, exported(&metrics), metrics.sum("samples_reported_total", ""));
            }
        };
        sleep(WARM_UP);
        let first = read();
        sleep(WINDOW);
        let last = read();
        let samples_a_second = (last.2 - first.2) / WINDOW.as_secs_f64();
        table += &format!("\n| {}, {rate} Hz | {samples_a_second:.0} |", mix.name());
        for way in 0..WAYS.len() {
            let bytes_a_sample = (last.0[way] - first.0[way]) as f64 / (last.1[way] - first.1[way]) as f64;
            table += &format!(" {:.1} |", bytes_a_sample * samples_a_second * 3600.0 / 1e6);
        }
        agent.stop();
    }
    table
}
