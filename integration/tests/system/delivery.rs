//! Outages and faults: what arrives, and that the rest is counted.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use stacktap_integration::mock::{Mock, Reply};
use stacktap_integration::telemetry::Metrics;
use stacktap_integration::*;

use crate::export::{make_certificate, spinner};

pub const BRISK: &str = "frequency: 199, collection_interval: 200ms";
pub const EAGER: &str = "retry_on_failure: { initial_interval: 50ms, max_interval: 200ms }";
const STORED: &str = "sending_queue: { storage: { directory: queue } }";

pub fn wait_for_metric(exporter: &str, name: &str, least: u64) {
    wait_until(&format!("{name} of {exporter} is {least}"), || Metrics::scrape().of(exporter, name) >= least);
}

fn configure(keys: &str) {
    Agent::configure_with(BRISK, &[("otlp_grpc", format!("{}, {keys}", Agent::TO_COLLECTOR))], "");
}

/// Gives every resource an attribute of this size, so that little work makes much data.
fn inflate(bytes: usize) {
    let config = fs::read_to_string("stacktap.yaml")
        .unwrap()
        .replace("[stacktap],", "[stacktap], processors: [resource],");
    let action = format!("{{ key: ballast, action: insert, value: {} }}", "x".repeat(bytes));
    fs::write("stacktap.yaml", format!("{config}processors: {{ resource: {{ attributes: [{action}] }} }}\n"))
        .unwrap();
}

fn records() -> Vec<String> {
    shell("ls queue/otlp_grpc | grep request || true")
        .lines()
        .map(|name| format!("queue/otlp_grpc/{name}"))
        .collect()
}

fn samples_in(record: &str) -> u64 {
    record.trim_end_matches(".request").rsplit('-').next().unwrap().parse().unwrap()
}

fn outage(length: Duration, keys: &str) {
    let (spin, collector) = (spinner(), Collector::start());
    configure(keys);
    let agent = Agent::from_file();
    wait_for_metric("otlp_grpc", "samples_exported_total", 100);
    // What a killed Collector has taken and not yet written is lost by it, so the agent pauses for the kill.
    agent.0.signal(Signal::STOP);
    let (mut count, mut since) = (0, Instant::now());
    wait_until("the Collector's file is at rest", || {
        let now = collector.samples().len();
        since = if now == std::mem::replace(&mut count, now) { since } else { Instant::now() };
        since.elapsed() > Duration::from_millis(500)
    });
    let (before, killed) = (collector.kill(count as u64), Instant::now());
    agent.0.signal(Signal::CONT);
    wait_for_metric("otlp_grpc", "failed_attempts_total", 3);
    wait_until("the outage is over", || killed.elapsed() > length);

    let (missed, collector) =
        (Metrics::scrape().of("otlp_grpc", "samples_received_total"), Collector::start());
    wait_for_metric("otlp_grpc", "samples_exported_total", missed);
    drop(spin);
    let (recording, after) = (agent.figures(), collector.finish());
    let times: BTreeSet<_> = before.iter().chain(after.iter()).map(|sample| sample.unix_nanos).collect();
    let taken = recording.figure("taken");
    assert_eq!([times.len() as u64, recording.figure("exported")], [taken; 2], "{}", recording.log);
}

#[test]
fn every_sample_arrives_after_a_short_outage() {
    isolated(|| outage(Duration::from_secs(2), EAGER));
}

#[test]
#[ignore = "make test-all"]
fn every_sample_arrives_after_a_minute_without_the_collector() {
    isolated(|| outage(Duration::from_secs(60), ""));
}

#[test]
fn the_disk_queue_outlives_a_kill_skips_a_torn_record_and_spares_newer_files() {
    isolated(|| {
        let spin = spinner();
        configure(STORED);
        let mut killed = Agent::from_file();
        wait_until("five requests are on disk", || records().len() >= 5);
        killed.0.signal(Signal::STOP);
        // The last may have been caught half written.
        let mut stored = records();
        killed.0.signal(Signal::KILL);
        killed.0.wait();
        records()[stored.len() - 1..].iter().for_each(|last| fs::remove_file(last).unwrap());
        stored.pop();
        let killed_at = std::time::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
        shell(&format!("truncate -s -1 {}", stored[1]));
        let (newer, content) =
            ("queue/otlp_grpc/0000000000000900-5.request", b"stacktap\x02\0\0\0 of the future");
        fs::write(newer, content).unwrap();

        let (collector, agent) = (Collector::start(), Agent::from_file());
        let (on_disk, torn) = (stored.iter().map(|record| samples_in(record)).sum(), samples_in(&stored[1]));
        wait_for_metric("otlp_grpc", "samples_exported_total", on_disk);
        drop(spin);
        let (recording, samples) = (agent.figures(), collector.finish());
        recording.assert_accounts_for_all("otlp_grpc");
        assert_eq!(
            ["recovered", "dropped_damaged", "dropped"].map(|name| recording.figure(name)),
            [on_disk, torn, torn]
        );
        assert_eq!(samples.filter(|sample| sample.unix_nanos < killed_at).len() as u64, on_disk - torn);
        assert_eq!((records(), fs::read(newer).unwrap()), (vec![newer.into()], content.into()));
    });
}

#[test]
fn a_full_disk_loses_nothing_and_shutdown_leaves_the_queue_on_disk() {
    isolated(|| {
        let _spin = spinner();
        shell("mkdir queue && mount -t tmpfs -o size=12k none queue");
        configure(STORED);
        let mut agent = Agent::from_file();
        agent.0.wait_for_output("No space left on device");
        let second = stacktap(&["run", "--config", "stacktap.yaml"]).output().unwrap();
        assert!(String::from_utf8_lossy(&second.stderr).contains("another exporter or agent is using it"));
        shell("mount -o remount,size=16m queue");
        let first = agent.figures();
        assert_eq!(
            [first.figure("queued"), first.figure("dropped")],
            [first.figure("taken"), 0],
            "{}",
            first.log
        );

        let (collector, agent) = (Collector::start(), Agent::from_file());
        let second = agent.figures();
        assert_eq!(collector.finish().len() as u64, first.figure("taken") + second.figure("taken"));
        assert_eq!(records(), [""; 0]);
    });
}

/// Each fault's name, its reply, and the figure that must hold all of its samples.
fn faults(is_grpc: bool) -> Vec<(&'static str, Reply, &'static str)> {
    let status = |grpc, http| Reply::status(if is_grpc { grpc } else { http }, &[]);
    let late = |delay| Reply { delay, ..Reply::default() };
    let answer = |body: &[u8]| Reply { body: body.into(), ..Reply::default() };
    let echo = Reply { body: b"bad token hunter2".into(), ..Reply::status(401, &[]) };
    let echo = if is_grpc { Reply::status(16, &[("grpc-message", "bad token hunter2")]) } else { echo };
    vec![
        ("hanging", late(Duration::from_secs(3600)), "dropped_shutdown"),
        ("slow", late(Duration::from_millis(50)), "exported"),
        ("throttling", status(8, 429), if is_grpc { "dropped_rejected" } else { "dropped_shutdown" }),
        ("unavailable", status(14, 503), "dropped_shutdown"),
        ("broken", status(13, 500), "dropped_rejected"),
        ("reset", Reply { is_reset: true, body: vec![10], ..status(0, 503) }, "dropped_shutdown"),
        ("partial", answer(b"\x0a\x06\x08\x01\x12\x02no"), "dropped_partly_rejected"),
        ("warning", answer(b"\x0a\x04\x12\x02hm"), "exported"),
        ("verbose", answer(&vec![0; 5 << 20]), "dropped_rejected"),
        ("echoing", echo, "dropped_rejected"),
    ]
}

#[test]
fn under_every_fault_each_sample_is_accounted_for_and_other_exporters_go_on() {
    isolated(|| {
        let _spin = spinner();
        ["", "other-"].into_iter().for_each(make_certificate);
        let collector =
            Collector::start_with(", tls: { cert_file: cert.pem, key_file: key.pem }", "profiles");
        let secure = |port, authority| {
            format!("endpoint: 'https://127.0.0.1:{port}', tls: {{ ca_file: {authority} }}")
        };
        let mut cases = vec![("otlp_grpc/good".to_owned(), secure(4317, "cert.pem"), "exported")];
        for (kind, is_grpc, port) in [("otlp_grpc", true, 4317), ("otlp_http", false, 4318)] {
            for (name, reply, fate) in faults(is_grpc) {
                let timeout = if name == "hanging" { "300ms" } else { "30s" };
                let endpoint = Mock::start(is_grpc, move |_, _| reply.clone()).endpoint;
                cases.push((
                    format!("{kind}/{name}"),
                    format!("endpoint: '{endpoint}', timeout: {timeout}"),
                    fate,
                ));
            }
            let refused = "endpoint: 'http://127.0.0.1:1'";
            cases.push((format!("{kind}/refused"), refused.into(), "dropped_shutdown"));
            cases.push((format!("{kind}/impostor"), secure(port, "other-cert.pem"), "dropped_shutdown"));
        }
        let with_secret = |keys| format!("{keys}, {EAGER}, headers: {{ authorization: Bearer hunter2 }}");
        let mut exporters: Vec<_> =
            cases.iter().map(|(id, keys, _)| (id.clone(), with_secret(keys))).collect();
        for (name, retry) in [("once", "enabled: false"), ("briefly", "max_elapsed_time: 1ms")] {
            let keys = format!("endpoint: 'http://127.0.0.1:1', retry_on_failure: {{ {retry} }}");
            exporters.push((format!("otlp_http/{name}"), keys));
            cases.push((format!("otlp_http/{name}"), String::new(), "dropped_retries_exhausted"));
        }
        Agent::configure_with("frequency: 199, collection_interval: 500ms", &exporters, "");
        let agent = Agent::launch(&mut stacktap(&["run", "--log-level=debug", "--config=stacktap.yaml"]));

        wait_until("the good exporter has delivered, and a hanging one has tried again", || {
            let metrics = Metrics::scrape();
            for (id, ..) in &cases {
                let parts = ["samples_exported_total", "samples_dropped_total", "queue_samples"];
                let sum: u64 = parts.iter().map(|name| metrics.of(id, name)).sum();
                assert_eq!(sum, metrics.of(id, "samples_received_total"), "{id}");
            }
            metrics.of("otlp_grpc/good", "samples_exported_total") > 300
                && metrics.of("otlp_grpc/hanging", "failed_attempts_total") >= 2
        });
        let recording = agent.finish(collector);
        for (id, _, fate) in &cases {
            recording.assert_accounts_for_all(id);
            assert_eq!(recording.figure_of(id, fate), recording.figure("taken"), "{id}:\n{}", recording.log);
        }
        for words in
            ["bad token ***", "invalid peer certificate", "rejected 1 profiles: no", "the server warns: hm"]
        {
            assert!(recording.log.contains(words), "{words}:\n{}", recording.log);
        }
        assert!(!recording.log.contains("hunter2"), "{}", recording.log);
    });
}

#[test]
fn a_server_that_asks_for_a_pause_gets_it_and_an_old_one_is_named() {
    isolated(|| {
        let _spin = spinner();
        // A google.rpc.Status whose RetryInfo says two seconds.
        let details = "CAgaMAoodHlwZS5nb29nbGVhcGlzLmNvbS9nb29nbGUucnBjLlJldHJ5SW5mbxIECgIIAg";
        let pauses = [
            (true, Reply::status(8, &[("grpc-status-details-bin", details)])),
            (false, Reply::status(429, &[("retry-after", "2")])),
        ];
        let mocks = pauses.map(|(is_grpc, pause)| {
            Mock::start(is_grpc, move |index, _| if index == 0 { pause.clone() } else { Reply::default() })
        });
        let old = Mock::start(true, |_, _| {
            Reply::status(13, &[("grpc-message", "grpc: error unmarshalling request")])
        });
        let keys = |mock: &Mock| format!("endpoint: '{}', {EAGER}", mock.endpoint);
        let exporters =
            [("otlp_grpc", keys(&mocks[0])), ("otlp_http", keys(&mocks[1])), ("otlp_grpc/old", keys(&old))];
        Agent::configure_with(BRISK, &exporters, "");
        let agent = Agent::from_file();
        wait_until("both have asked", || mocks.iter().all(|mock| !mock.received().is_empty()));
        // Not even shutdown cuts the pause short.
        let recording = agent.figures();
        for (mock, (id, _)) in mocks.iter().zip(&exporters) {
            assert_eq!(recording.figure_of(id, "exported"), recording.figure("taken"), "{}", recording.log);
            assert!(mock.received()[1].time - mock.received()[0].time >= Duration::from_secs(2));
        }
        assert!(recording.log.contains("must be v0.148 or later"), "{}", recording.log);
    });
}

#[test]
fn shutdown_does_not_wait_for_a_server_beyond_its_deadline() {
    isolated(|| {
        let _spin = spinner();
        let mock = Mock::start(false, |_, _| Reply { delay: Duration::from_secs(3600), ..Reply::default() });
        let keys = format!("endpoint: '{}', timeout: 1h", mock.endpoint);
        Agent::configure_with(BRISK, &[("otlp_http", keys)], "shutdown_timeout: 2s");
        let mut agent = Agent::from_file();
        wait_until("a request hangs", || !mock.received().is_empty());
        let signalled = Instant::now();
        agent.0.signal(Signal::TERM);
        agent.0.wait_for_output("stopped sampling");
        assert_eq!(["/healthz", "/readyz"].map(|path| telemetry::get(path).0), [200, 503]);
        let recording = agent.figures();
        // The default deadline is 20 s.
        assert!(signalled.elapsed() < Duration::from_secs(15), "{}", recording.log);
        assert_eq!(recording.figure("dropped_shutdown"), recording.figure("taken"));
    });
}

#[test]
fn while_the_backend_is_down_and_processes_churn_memory_levels_off() {
    isolated(|| {
        workloads::compile("spin.c", "spin", &[]);
        let keys = format!(
            "{}, {EAGER}, sending_queue: {{ sizer: bytes, queue_size: 2000000 }}",
            Agent::TO_COLLECTOR
        );
        Agent::configure_with(&format!("{BRISK}, group_by: process"), &[("otlp_grpc", keys)], "");
        inflate(200_000);
        let agent = Agent::from_file();
        let churn = Running::start(&mut command(&["bash", "-c", "while :; do ./spin 10; done"]));
        let resident_after = |dropped| {
            wait_for_metric("otlp_grpc", "samples_dropped_total", dropped);
            // The least of several, since a batch may be in the making.
            let readings =
                (0..20).map(|_| (std::thread::sleep(Duration::from_millis(20)), Metrics::scrape()).1);
            let readings =
                readings.inspect(|metrics| assert!(metrics.of("otlp_grpc", "queue_size_bytes") <= 2_000_000));
            readings.map(|metrics| metrics.sum("resident_memory_bytes", "")).fold(f64::MAX, f64::min)
        };
        // Between the two, about 50 MB pass through the queue.
        let (early, late) = (resident_after(200), resident_after(900));
        assert!(late - early < 10e6, "{early} then {late}");
        drop(churn);

        let collector = Collector::start();
        wait_for_metric("otlp_grpc", "samples_exported_total", 1);
        let recording = agent.figures();
        recording.assert_accounts_for_all("otlp_grpc");
        assert_eq!(recording.figure("dropped"), recording.figure("dropped_queue_full"));
        assert_eq!(collector.finish().len() as u64, recording.figure("exported"));
    });
}

#[test]
fn an_interval_above_four_mebibytes_is_split_and_arrives_whole() {
    isolated(|| {
        workloads::compile("spin.c", "spin", &[]);
        Agent::configure("frequency: 199, collection_interval: 1h, group_by: process");
        inflate(500_000);
        let (collector, agent) = (Collector::start(), Agent::from_file());
        shell("for _ in $(seq 12); do ./spin 40; done");
        let samples = agent.finish(collector).samples;
        let ballast: BTreeMap<_, _> = samples
            .iter()
            .map(|sample| (sample.attribute("process.pid"), sample.attribute("ballast").len()))
            .collect();
        assert!(ballast.into_values().sum::<usize>() > 4 << 20);
        assert!(Collector::requests_in("received.bin").len() > 1);
    });
}

#[test]
fn a_backlog_leaves_several_requests_at_a_time() {
    isolated(|| {
        let _spin = spinner();
        let hanging = Reply { delay: Duration::from_secs(3600), ..Reply::default() };
        let replies = [Reply::status(503, &[("retry-after", "2")]), Reply::default()];
        let mock = Mock::start(false, move |index, _| replies.get(index).unwrap_or(&hanging).clone());
        let keys =
            format!("endpoint: '{}', timeout: 1h, sending_queue: {{ num_consumers: 3 }}", mock.endpoint);
        Agent::configure_with(BRISK, &[("otlp_http", keys)], "shutdown_timeout: 1s");
        let agent = Agent::from_file();
        wait_until("three requests hang", || mock.received().len() >= 5);
        agent.figures().assert_accounts_for_all("otlp_http");
        assert_eq!(mock.received().len(), 5);
    });
}

#[test]
fn exporters_that_start_together_do_not_send_together() {
    alone(|| {
        let (_spin, mock) = (spinner(), Mock::start(false, |_, _| Reply::default()));
        let exporter =
            |index| (format!("otlp_http/{index}"), format!("endpoint: '{}/{index}'", mock.endpoint));
        Agent::configure_with("collection_interval: 1s", &(0..16).map(exporter).collect::<Vec<_>>(), "");
        let _agent = Agent::from_file();
        wait_until("sixteen requests have come", || mock.received().len() >= 16);
        // Each draws its own phase, as another agent would. All within 0.3 s has a chance of 2 in 10 million.
        assert!(mock.received()[15].time - mock.received()[0].time > Duration::from_millis(300));
    });
}
