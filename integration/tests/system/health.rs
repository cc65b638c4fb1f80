//! Probes, metrics and logs.

use std::fs;
use std::net::{TcpListener, TcpStream};

use stacktap_integration::telemetry::{Metrics, get};
use stacktap_integration::*;

use crate::delivery::{BRISK, wait_for_metric};
use crate::export::spinner;

#[test]
fn probes_and_metrics_answer_on_loopback_while_the_backend_is_down() {
    isolated(|| {
        let _spin = spinner();
        let deep = "import sys\nsys.setrecursionlimit(9999)\ndef down(n):\n  while not n: pass\n  down(n - 1)\ndown(9000)";
        let _python = Running::start(&mut command(&["python3", "-c", deep]));
        let _agent = Agent::start(BRISK);
        wait_for_metric("otlp_grpc", "failed_attempts_total", 1);
        let _idle: Vec<_> = (0..100).map(|_| TcpStream::connect("127.0.0.1:13190").unwrap()).collect();
        assert_eq!(["/healthz", "/readyz", "/other"].map(|path| get(path).0), [200, 200, 404]);
        assert_eq!(shell("ss -Hltn | awk '{ print $4 }'"), "127.0.0.1:13190\n");

        wait_until("a stack is truncated", || {
            Metrics::scrape().0.contains(r#"cut_total{runtime="python",reason="too_deep"}"#)
        });
        wait_until("a table is used again", || Metrics::scrape().sum("cache_hits_total", "symbols") > 0.0);
        let metrics = Metrics::scrape();
        for (name, labels) in [
            ("samples_taken_total", ""),
            ("exporter_queue_requests", "otlp_grpc"),
            ("exporter_queue_size_bytes", "memory"),
            ("cache_size_bytes", "symbols"),
            ("cache_size_bytes", "unwind_tables"),
            ("ebpf_map_memory_bytes", ""),
            ("cpu_seconds_total", ""),
        ] {
            assert!(metrics.sum(name, labels) > 0.0, "{name} in {metrics:?}");
        }
        assert!(!metrics.0.contains("ebpf_run"), "run time is counted only on request");

        let manual = fs::read_to_string(repository().join("docs/health.md")).unwrap();
        let names =
            metrics.0.lines().filter_map(|line| line.strip_prefix("# TYPE stacktap_")?.split(' ').next());
        names.for_each(|name| assert!(manual.contains(&format!("`{name}`")), "{name} is not in the manual"));
    });
}

#[test]
fn the_same_metrics_reach_the_collector_over_both_protocols() {
    isolated(|| {
        let _spin = spinner();
        for (id, port) in [("otlp_grpc", 4317), ("otlp_http", 4318)] {
            let collector = Collector::start_as(
                "otlp: { protocols: { grpc: { endpoint: '127.0.0.1:4317' }, http: { endpoint: '127.0.0.1:4318' } } }",
                "profiles: { receivers: [otlp], exporters: [file] }, metrics: { receivers: [otlp], exporters: [file/json] }",
            );
            let telemetry = format!(
                "telemetry: {{ metrics: {{ exporters: [{id}], interval: 200ms, ebpf_run_time: true }} }}"
            );
            Agent::configure_with(BRISK, &[(id, format!("endpoint: 'http://127.0.0.1:{port}'"))], &telemetry);
            let agent = Agent::launch(
                stacktap(&["run", "--config=stacktap.yaml"]).env("OTEL_EXPORTER_OTLP_COMPRESSION", "zstd"),
            );
            wait_for_metric(id, "samples_exported_total", 50);
            wait_until("metrics have arrived", || {
                fs::read_to_string("received.json").unwrap().contains('\n')
            });
            agent.reload("reloaded");
            let scraped = Metrics::scrape();
            let recording = agent.finish(collector);

            let text = fs::read_to_string("received.json").unwrap();
            let last: serde_json::Value = serde_json::from_str(text.lines().last().unwrap()).unwrap();
            let metrics = last["resourceMetrics"][0]["scopeMetrics"][0]["metrics"].as_array().unwrap();
            let find = |name: &str| {
                metrics
                    .iter()
                    .find(|metric| metric["name"] == name)
                    .unwrap_or_else(|| panic!("no {name} in {last}"))
            };
            let total = |name| find(name)["sum"]["dataPoints"][0]["asDouble"].as_f64().unwrap();
            assert_eq!(total("stacktap_exporter_samples_exported"), recording.figure("taken") as f64);
            assert!(total("stacktap_ebpf_run_seconds") > 0.0 && text.contains(r#""stringValue":"stacktap""#));
            let start = &find("stacktap_samples_taken")["sum"]["dataPoints"][0]["startTimeUnixNano"];
            assert!(
                text.lines().next().unwrap().contains(start.as_str().unwrap()),
                "a reload keeps the start"
            );
            for series in scraped.0.lines().filter(|line| !line.starts_with('#')) {
                find(series.split(['{', ' ']).next().unwrap().trim_end_matches("_total"));
            }
            fs::remove_file("received.json").unwrap();
        }
    });
}

#[test]
fn json_logs_hold_back_repeats_and_only_a_chosen_port_must_be_free() {
    isolated(|| {
        let (_spin, taken_port) = (spinner(), TcpListener::bind("127.0.0.1:13190").unwrap());
        let exporters =
            [("otlp_http", "endpoint: 'http://127.0.0.1:1', retry_on_failure: { max_interval: 5ms }")];
        Agent::configure_with(BRISK, &exporters, "telemetry: { endpoint: 'localhost:13190' }");
        let refused = stacktap(&["run", "--config=stacktap.yaml"]).output().unwrap();
        assert!(
            !refused.status.success()
                && String::from_utf8_lossy(&refused.stderr).contains("on 127.0.0.1:13190")
        );

        Agent::configure_with(BRISK, &exporters, "telemetry: { logs: { encoding: json } }");
        let mut agent = Agent::from_file();
        agent.0.wait_for_output("cannot serve /healthz");
        drop(taken_port);
        agent.reload("reloaded");
        wait_for_metric("otlp_http", "failed_attempts_total", 30);
        let lines: Vec<serde_json::Value> =
            agent.stop().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let repeats = lines.iter().filter(|line| line["msg"].as_str().unwrap().contains("will try again"));
        assert_eq!(repeats.map(|line| line["level"].as_str().unwrap()).collect::<Vec<_>>(), ["warn"; 5]);
    });
}
