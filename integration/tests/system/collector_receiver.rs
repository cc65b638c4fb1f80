//! The Collector distribution, with stacktap as its receiver.

use std::fs;
use std::process::Command;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::process::Signal;
use stacktap_integration::workloads::{compile, script};
use stacktap_integration::*;

const TO_FILE: &str = "file: { path: profiles.bin, format: proto, flush_interval: 100ms }";

/// Installs both programs in `bin`, and returns the command that runs them with this block.
fn distribution(block: &str, exporter: &str) -> Command {
    let (collector, stacktap) = (built("release/otelcol-stacktap"), built("release/stacktap"));
    shell(&format!("[ -d bin ] || {{ mkdir bin sockets; cp {collector} bin; ln -s {stacktap} bin; }}"));
    let config = format!(
        "receivers: {{ stacktap: {{ {block} }} }}\nexporters: {{ {exporter} }}\n\
         service: {{ pipelines: {{ profiles: {{ receivers: [stacktap], exporters: [{}] }} }} }}\n",
        exporter.split(':').next().unwrap()
    );
    fs::write("otelcol.yaml", config).unwrap();
    let mut distribution = command(&[
        "bin/otelcol-stacktap",
        "--feature-gates=+service.profilesSupport",
        "--config=otelcol.yaml",
    ]);
    distribution.env("TMPDIR", "sockets");
    distribution
}

fn start(distribution: &mut Command) -> Running {
    let mut collector = Running::start(distribution);
    collector.wait_for_output("Everything is ready");
    collector
}

/// As Ctrl-C does it.
fn finish(collector: Running) -> Recording {
    collector.signal_group(Signal::INT);
    Recording { log: collector.finish(), samples: exported() }
}

fn exported() -> Samples {
    Samples(Collector::requests_in("profiles.bin").into_iter().flat_map(|request| request.0).collect())
}

/// The stacktap that is running, if any.
fn child() -> Option<String> {
    let found = shell("grep -hs '(stacktap) [^Z]' /proc/[0-9]*/stat || true");
    found.split(' ').next().filter(|pid| !pid.is_empty()).map(String::from)
}

fn metric(name: &str) -> f64 {
    let metrics = shell("busybox wget -qO- http://127.0.0.1:8888/metrics");
    let series = metrics.lines().filter(|line| line.starts_with(name));
    series.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap()).sum()
}

#[test]
fn one_file_gives_named_python_and_native_stacks_with_their_containers() {
    isolated(|| {
        let docker = Docker::start();
        docker.import_python();
        // Nothing leaves before the flush at shutdown.
        let block = "frequency: 199, collection_interval: 1h, docker: { labels: ['${env:LABEL}'] }";
        let collector = start(distribution(block, TO_FILE).env("LABEL", "team"));
        docker.run("--name=native --label=team=payments", "/spin 700");
        let source = format!("--volume={}:/guest.py:ro", script("python/guest.py"));
        let python = [Docker::PYTHON_IMAGE, "python3", "-S", "/guest.py"];
        docker.cli(&[&["run", "--network=none", "--name=ledger", &source], &python[..]].concat());

        let recording = finish(collector);
        assert_eq!(recording.figure("taken"), recording.samples.len() as u64, "{}", recording.log);
        let native = recording.samples.with("container.name", "native").of("spin");
        native.assert_calls("main;a;b;inside");
        native.0[0].assert_attributes(&[
            ("service.name", "native"),
            ("container.image.name", "example.invalid/shop/spin"),
            ("container.label.team", "payments"),
        ]);
        let ledger = recording.samples.with("container.name", "ledger").within("Ledger.rank");
        ledger.assert_share(0.95, "native and Python frames", |sample| {
            sample.passes_through(&["Py_BytesMain", "<module>", "Ledger.rank"])
                && sample.attribute("container.image.name") == Docker::PYTHON_IMAGE
        });
        assert!(recording.log.contains("\tinfo\tsampling at 199 Hz"), "{}", recording.log);
        assert!(child().is_none() && fs::read_dir("sockets").unwrap().next().is_none());
    });
}

#[test]
fn most_of_the_cgroups_memory_is_left_to_the_collector() {
    isolated(|| {
        let (cgroup, plain) = (Cgroups::with_memory(512 << 20), distribution("", TO_FILE));
        let mut limited = cgroup.command("", &[]);
        let collector = start(limited.arg(plain.get_program()).args(plain.get_args()));
        assert_eq!(telemetry::Metrics::scrape().sum("memory_limit_bytes", ""), f64::from(128 << 20));
        finish(collector);
    });
}

#[test]
fn what_stacktap_refuses_stops_the_collector_in_stacktaps_words() {
    isolated(|| {
        let assert_stops = |distribution: &mut Command, message: &str| {
            let mut collector = Running::start(distribution);
            assert!(
                !collector.wait().success() && collector.output().contains(message),
                "{}",
                collector.output()
            );
        };
        let typo = "unknown key `frequenzy`, expected one of `frequency`";
        assert_stops(&mut distribution("frequenzy: 19", TO_FILE), typo);
        assert_stops(distribution("frequenzy: 19", TO_FILE).arg("validate"), typo);
        assert_stops(
            &mut distribution("stacks: { user: 3 }", TO_FILE),
            "stacks.user: expected `true` or `false`",
        );

        let valid = distribution("", TO_FILE);
        let mut powerless = command(&["setpriv", "--bounding-set=-all"]);
        powerless.arg(valid.get_program()).args(valid.get_args());
        assert_stops(&mut powerless, "exit status 1: missing CAP_BPF and CAP_PERFMON");
        run(powerless.arg("validate"));

        shell("mkdir elsewhere; mv bin/stacktap elsewhere");
        assert_stops(distribution("", TO_FILE).env("PATH", "/nowhere"), "beside the Collector's, or on PATH");
        run(distribution("", TO_FILE).arg("validate").env("PATH", fs::canonicalize("elsewhere").unwrap()));
    });
}

#[test]
fn a_killed_child_costs_at_most_one_interval_and_a_killed_collector_leaves_none() {
    alone(|| {
        const INTERVAL: Duration = Duration::from_secs(2);
        let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
        compile("spin.c", "spin", &[]);
        let _load = Running::start(&mut command(&["./spin", "600000"]));
        let collector = start(&mut distribution("frequency: 199, collection_interval: 2s", TO_FILE));
        let first = child().unwrap();
        wait_until("a batch arrives", || !exported().is_empty());
        // Late in the interval, where a crash loses most.
        std::thread::sleep(INTERVAL / 2);
        let killed = now();
        shell(&format!("kill -KILL {first}"));
        wait_until("it samples again", || collector.output().matches("sampling at").count() == 2);
        let resumed = now();

        let times = || {
            Vec::from_iter(exported().of("spin").iter().map(|sample| Duration::from_nanos(sample.unix_nanos)))
        };
        wait_until("the new child's batch arrives", || times().iter().any(|&time| time > killed));
        let (before, after): (Vec<_>, Vec<_>) = times().into_iter().partition(|&time| time < killed);
        let (last, next) = (*before.iter().max().unwrap(), *after.iter().min().unwrap());
        let lost = (killed - last) + next.saturating_sub(resumed);
        assert!(lost <= INTERVAL, "{lost:?} are lost, beside {:?} for the start", resumed - killed);
        let log = collector.output();
        assert!(log.contains("signal: killed") && log.contains(r#""after": 0}"#), "{log}");
        assert_eq!(metric("otelcol_receiver_stacktap_restarts"), 1.0);
        assert!(metric("otelcol_receiver_accepted_profile_samples") > 0.0);

        // Stopped, it cannot notice anything by itself.
        shell(&format!("kill -STOP {}", child().unwrap()));
        collector.signal(Signal::KILL);
        wait_until("the child is gone", || child().is_none());
    });
}

#[test]
fn what_the_pipeline_refuses_waits_in_stacktap() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        let exporter = format!(
            "otlp_grpc: {{ {}, sending_queue: {{ enabled: false }}, retry_on_failure: {{ enabled: false }} }}",
            Agent::TO_COLLECTOR
        );
        let collector = start(&mut distribution("frequency: 199, collection_interval: 300ms", &exporter));
        run(&mut command(&["./spin", "500"]));
        wait_until("the pipeline refuses", || metric("otelcol_receiver_refused_profile_samples") > 0.0);
        let backend = Collector::start();
        wait_until("the backend is reached", || !backend.samples().is_empty());

        let recording = finish(collector);
        let samples = backend.finish();
        assert_eq!(recording.figure("taken"), samples.len() as u64, "{}", recording.log);
        samples.of("spin").assert_calls("main;a;b;c");
    });
}
