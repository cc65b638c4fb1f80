//! What `run` delivers to a real Collector.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use rustix::process::Signal;
use stacktap_integration::telemetry::Metrics;
use stacktap_integration::workloads::compile;
use stacktap_integration::*;

/// Writes `{prefix}cert.pem`, which signs itself, and `{prefix}key.pem`.
pub fn make_certificate(prefix: &str) {
    shell(&format!(
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout {prefix}key.pem \
         -out {prefix}cert.pem -subj /CN=test{prefix} -addext subjectAltName=IP:127.0.0.1,DNS:collector.test \
         -addext basicConstraints=CA:FALSE"
    ));
}

/// A process that keeps a CPU busy for as long as the test holds it.
pub fn spinner() -> Running {
    compile("spin.c", "spin", &[]);
    Running::start(&mut command(&["./spin", "600000"]))
}

#[test]
fn attributes_follow_group_by() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        let path = std::env::current_dir().unwrap().join("spin").display().to_string();
        for (group_by, extra) in [
            ("service", &[][..]),
            ("process", &["process.pid"]),
            ("thread", &["process.pid", "thread.id", "thread.name"]),
        ] {
            let samples = Agent::profile(&format!("frequency: 199, group_by: {group_by}"), || {
                drop(shell("./spin 200; ./spin 200"))
            })
            .samples
            .of("spin");
            samples.assert_calls("main;a;b;c");
            let series: BTreeSet<_> = samples.iter().map(|sample| &*sample.attributes).collect();
            assert_eq!(series.len(), if extra.is_empty() { 1 } else { 2 });

            let sample = &samples.0[0];
            let always = [
                "host.arch",
                "host.name",
                "os.type",
                "process.executable.name",
                "process.executable.path",
                "service.name",
            ];
            let keys: BTreeSet<_> =
                sample.attributes.keys().map(String::as_str).filter(|&key| key != "host.id").collect();
            assert_eq!(keys, always.iter().chain(extra).copied().collect());
            assert_eq!(
                ["service.name", "process.executable.path"].map(|key| sample.attribute(key)),
                ["unknown_service:spin", &path]
            );
            assert_eq!(
                (sample.attribute("host.name"), sample.period_nanos),
                (shell("uname -n").trim(), 1_000_000_000 / 199)
            );
        }
    });
}

#[test]
fn mappings_carry_build_ids_and_frames_their_types() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        let samples = Agent::profile("frequency: 499", || {
            drop(shell("./spin 200; head -c 50M /dev/urandom >/dev/null"))
        })
        .samples;
        let gnu = shell("readelf -n spin | sed -n 's/.*Build ID: //p'");
        let hash = shell(
            "{ head -c 4096 spin; tail -c 4096 spin; perl -e 'print pack \"Q>\", -s \"spin\"'; } | sha256sum",
        );
        let leaf = samples.within("c").0[0].frame("c").unwrap().clone();
        assert_eq!((&*leaf.mapping, leaf.kind()), ("spin", "native"));
        assert_eq!(leaf.attributes["process.executable.build_id.gnu"], gnu.trim());
        assert_eq!(leaf.attributes["process.executable.build_id.htlhash"], hash[..32]);

        assert!(
            samples
                .iter()
                .any(|sample| sample.frame("do_syscall_64").is_some_and(|frame| frame.kind() == "kernel"))
        );
        for frame in samples.iter().flat_map(|sample| sample.frames.iter()) {
            assert!(
                !frame.name.is_empty()
                    && (frame.mapping.is_empty()
                        || frame.attributes.keys().any(|key| key.contains("build_id"))),
                "{frame:?}"
            );
        }
    });
}

#[test]
fn one_batch_leaves_in_each_interval() {
    alone(|| {
        let _spin = spinner();
        let collector = Collector::start();
        let _agent = Agent::start("frequency: 100, collection_interval: 500ms");
        wait_until("six batches have arrived", || collector.requests().len() >= 6);
        let starts: Vec<_> = collector
            .requests()
            .iter()
            .map(|batch| batch.iter().map(|sample| sample.unix_nanos).min().unwrap())
            .collect();
        let spacing = (starts[5] - starts[1]) as f64 / 4e9;
        assert!((0.4..0.6).contains(&spacing), "{spacing}");
    });
}

#[test]
fn gathered_batches_share_a_request_and_the_last_leave_at_shutdown() {
    isolated(|| {
        let _spin = spinner();
        let collector = Collector::start();
        let keys = format!("{}, sending_queue: {{ batch: {{ flush_timeout: 1h }} }}", Agent::TO_COLLECTOR);
        Agent::configure_with("frequency: 199, collection_interval: 200ms", &[("otlp_grpc", keys)], "");
        let agent = Agent::from_file();
        let is_long = |request: &Samples| {
            let times = || request.iter().map(|sample| sample.unix_nanos);
            times().max().zip(times().min()).is_some_and(|(last, first)| last - first > 1_000_000_000)
        };
        wait_until("a request has many batches", || collector.requests().iter().any(is_long));
        wait_until("more are gathered", || Metrics::scrape().sum("exporter_queue_samples", "") > 0.0);
        let recording = Recording { log: agent.stop(), samples: collector.finish() };
        recording.assert_accounts_for_all("otlp_grpc");
        assert_eq!(recording.samples.len() as u64, recording.figure("taken"), "{}", recording.log);
    });
}

#[test]
fn sigterm_and_sigint_flush_the_last_interval() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        for signal in [Signal::TERM, Signal::INT] {
            let collector = Collector::start();
            let agent = Agent::start("frequency: 199, collection_interval: 1h");
            shell("./spin 300");
            agent.0.signal(signal);
            agent.0.finish();
            collector.finish().of("spin").assert_calls("main;a;b;c");
        }
    });
}

#[test]
fn names_that_are_not_utf8_are_cleaned_and_accepted() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        // The kernel cuts a thread's name after 15 bytes, in the middle of the last character.
        let name = OsStr::from_bytes(b"./sp\xffin-\n-123456\xc3\xa9");
        std::fs::rename("spin", name).unwrap();
        let samples = Agent::profile("frequency: 199, group_by: thread", || {
            drop(run(std::process::Command::new(name).arg("300")))
        })
        .samples;
        let samples = samples.of("sp\u{fffd}in-\u{fffd}-123456é");
        samples.assert_calls("main;a;b;c");
        assert_eq!(samples.0[0].attribute("thread.name"), "sp\u{fffd}in-\u{fffd}-123456\u{fffd}");
    });
}

#[test]
fn without_a_file_the_standard_variables_decide() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        make_certificate("");
        let mutual_tls = [
            ("ENDPOINT", "https://127.0.0.1:4317"),
            ("CERTIFICATE", "cert.pem"),
            ("CLIENT_CERTIFICATE", "cert.pem"),
            ("CLIENT_KEY", "key.pem"),
            ("PROTOCOL", "GRPC"),
        ];
        let plain = [
            ("ENDPOINT", "127.0.0.1:4317"),
            ("INSECURE", "true"),
            ("COMPRESSION", "none"),
            ("HEADERS", "x-tenant=a%20b"),
            ("TIMEOUT", "0"),
        ];
        let http = [
            ("ENDPOINT", "http://127.0.0.1:4318"),
            ("PROTOCOL", ""),
            ("HEADERS", "x-tenant=a"),
            ("COMPRESSION", "zstd"),
            ("TIMEOUT", "20000"),
        ];
        for (variables, server) in [
            (http, ""),
            (plain, ""),
            (mutual_tls, ", tls: { cert_file: cert.pem, key_file: key.pem, client_ca_file: cert.pem }"),
        ] {
            let collector = Collector::start_with(server, "profiles");
            let variables = variables.map(|(key, value)| (format!("OTEL_EXPORTER_OTLP_{key}"), value));
            let agent = Agent::launch(
                stacktap(&["run"]).envs(variables).env("OTEL_RESOURCE_ATTRIBUTES", "host.name=node%201"),
            );
            shell("./spin 2000");
            let samples = agent.finish(collector).samples.of("spin");
            samples.assert_calls("main;a;b;c");
            samples.assert_share(1.0, "the defaults", |sample| {
                (sample.attribute("host.name"), sample.attribute("process.pid"), sample.period_nanos)
                    == ("node 1", "", 1_000_000_000 / 19)
            });
        }
    });
}

#[test]
fn the_debug_exporter_logs_the_hottest_functions() {
    isolated(|| {
        compile("spin.c", "spin", &["-DLEAF=hot_spot"]);
        Agent::configure_with("", &[("debug", "")], "");
        let agent = Agent::from_file();
        shell("./spin 1000");
        let log = agent.stop();
        let hottest = log.lines().skip_while(|line| !line.ends_with("function")).nth(1).unwrap_or_default();
        assert!(hottest.split_whitespace().skip(1).eq(["spin", "hot_spot"]), "{log}");
    });
}

#[test]
fn a_collector_that_comes_up_late_gets_everything() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        let mut agent = Agent::start("frequency: 199, collection_interval: 200ms");
        shell("./spin 500");
        agent.0.wait_for_output("will try again");
        let collector = Collector::start();
        agent.finish(collector).samples.of("spin").assert_calls("main;a;b;c");
    });
}

#[test]
fn a_collector_without_a_profiles_pipeline_is_named_as_the_cause() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        let _collector = Collector::start_with("", "traces");
        let exporters =
            [("otlp_grpc", Agent::TO_COLLECTOR), ("otlp_http", "endpoint: 'http://127.0.0.1:4318'")];
        Agent::configure_with("frequency: 199", &exporters, "");
        let agent = Agent::from_file();
        shell("./spin 200");
        let recording = agent.figures();
        assert_eq!(recording.log.matches("profiles pipeline").count(), 2, "{}", recording.log);
        for (id, _) in exporters {
            assert_eq!(recording.figure_of(id, "dropped_rejected"), recording.figure("taken"));
        }
    });
}
