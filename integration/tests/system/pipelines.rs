//! Several pipelines, their processors, and reloads.

use std::fs;
use std::path::PathBuf;

use stacktap_integration::telemetry::Metrics;
use stacktap_integration::*;

use crate::delivery::{BRISK, wait_for_metric};
use crate::export::spinner;

const TWO_PIPELINES: &str = "
receivers: { stacktap: { frequency: 199 } }
processors:
  filter/spin: { include: [{ process.executable.name: 'sp*', profile.type: cpu }] }
  resource:
    attributes:
      - { key: team, value: payments, action: insert }
      - { key: os.type, value: other, action: insert }
      - { key: service.name, value: renamed, action: upsert }
      - { key: host.name, action: delete }
exporters:
  otlp_grpc: { endpoint: 'http://127.0.0.1:4317' }
  file: { path: all.otlp }
service:
  pipelines:
    profiles/some: { receivers: [stacktap], processors: [filter/spin, resource], exporters: [otlp_grpc] }
    profiles/whole: { receivers: [stacktap], exporters: [file] }
";

#[test]
fn processors_change_only_their_own_pipeline() {
    isolated(|| {
        workloads::compile("spin.c", "spin", &[]);
        fs::write("stacktap.yaml", TWO_PIPELINES).unwrap();
        let (collector, agent) = (Collector::start(), Agent::from_file());
        shell("cp spin other; ./spin 200; ./other 200");
        let (recording, some, all) =
            (agent.figures(), collector.finish(), Collector::requests_in("all.otlp").remove(0));

        assert_eq!((all.len() as u64, all.of("spin").len()), (recording.figure("taken"), some.len()));
        assert_eq!(recording.figure_of("otlp_grpc", "dropped_filtered"), (all.len() - some.len()) as u64);
        assert!(!all.of("other").is_empty());
        some.assert_calls("main;a;b;c");
        some.0[0].assert_attributes(&[
            ("team", "payments"),
            ("os.type", "linux"),
            ("service.name", "renamed"),
            ("host.name", ""),
        ]);
        all.of("spin").0[0].assert_attributes(&[("team", ""), ("service.name", "unknown_service:spin")]);
    });
}

#[test]
fn a_reload_keeps_the_queue_and_a_bad_file_changes_nothing() {
    isolated(|| {
        let (_spin, collector) = (spinner(), Collector::start());
        Agent::configure_with(BRISK, &[("otlp_grpc", "endpoint: 'http://127.0.0.1:1'"), ("debug", "")], "");
        let agent = Agent::from_file();
        wait_for_metric("otlp_grpc", "failed_attempts_total", 1);

        fs::write("stacktap.yaml", "receivers:\n  stacktap: { frequenzy: 1 }\n").unwrap();
        agent.reload("stays in force: stacktap.yaml:2:15: unknown key `frequenzy`");
        let unusable = "endpoint: 'https://127.0.0.1:1', tls: { ca_file: absent.pem }";
        Agent::configure_with("frequency: 7", &[("file", "path: a.otlp"), ("otlp_grpc", unusable)], "");
        agent.reload("stays in force: otlp_grpc: cannot use absent.pem");
        wait_for_metric(
            "debug",
            "samples_exported_total",
            Metrics::scrape().of("debug", "samples_exported_total") + 50,
        );

        Agent::configure(BRISK);
        agent.reload("the sampler is unchanged");
        wait_for_metric("otlp_grpc", "samples_exported_total", 1);
        assert_eq!(
            ["failure", "success"].map(|result| Metrics::scrape().sum("reloads_total", result)),
            [2.0, 1.0]
        );
        let recording = agent.finish(collector);
        assert!(recording.log.contains("debug: exported=") && !fs::exists("a.otlp").unwrap());
        recording
            .samples
            .assert_share(1.0, "the first rate", |sample| sample.period_nanos == 1_000_000_000 / 199);
    });
}

#[test]
fn a_changed_receiver_is_restarted_with_no_loss_no_overlap_and_no_leak() {
    isolated(|| {
        let (_spin, collector, agent) = (spinner(), Collector::start(), Agent::start(BRISK));
        // By id, since a sampler starts some threads only when it needs them.
        let threads = || shell(&format!("grep -ls stacktap- /proc/{}/task/*/comm || true", agent.0.pid()));
        let (mut old_threads, rates) = (Vec::new(), [199, 97, 149]);
        for rate in rates {
            if rate != rates[0] {
                old_threads.extend(threads().lines().map(PathBuf::from));
                Agent::configure(&format!("frequency: {rate}, collection_interval: 200ms"));
                agent.reload("the sampler is restarted");
            }
            wait_until("it has sampled", || {
                collector.samples().filter(|sample| sample.period_nanos == 1_000_000_000 / rate).len() > 50
            });
        }
        assert!(old_threads.len() >= 6, "{old_threads:?}");
        wait_until("the old samplers' threads have ended", || !old_threads.iter().any(|path| path.exists()));
        let (recording, mut samples) = (agent.figures(), collector.finish().0);
        recording.assert_accounts_for_all("otlp_grpc");
        assert_eq!([samples.len() as u64, 0], [recording.figure("exported"), recording.figure("dropped")]);
        samples.sort_by_key(|sample| sample.unix_nanos);
        samples.dedup_by_key(|sample| sample.period_nanos);
        assert_eq!(
            samples.iter().map(|sample| 1_000_000_000 / sample.period_nanos).collect::<Vec<_>>(),
            rates
        );
    });
}
