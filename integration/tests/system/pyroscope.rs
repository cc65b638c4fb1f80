//! What Pyroscope keeps of what it is sent: by its own API, over OTLP, and through the real Collector.

use std::collections::{BTreeMap, BTreeSet};
use std::{fs, iter};

use stacktap_export::{Backend, ClientOptions, Compression, Protocol};
use stacktap_integration::mock::pyroscope::{Pyroscope, Refusal, Stacks};
use stacktap_integration::*;
use stacktap_model::{Attribute, Function, Link, Measure, Profile, Sample, Thread, Value};

use crate::delivery::{BRISK, wait_for_metric};

fn push_to(pyroscope: &Pyroscope) -> Backend {
    let client = ClientOptions::new(Protocol::Http, &pyroscope.http.endpoint);
    Backend::Pyroscope(ClientOptions { compression: Compression::None, ..client })
}

fn otlp_to(protocol: Protocol, endpoint: &str) -> Backend {
    Backend::Otlp { client: ClientOptions::new(protocol, endpoint), is_whole_url: false }
}

/// With the attributes that a Deployment's container has by default, and a chosen label.
fn add_pod(batch: &mut Batch, service: &str, replica: u32, path: &str) {
    let (set, id) = (format!("{service}-5d8f7c"), format!("{replica:064}"));
    let pod = format!("{set}-{replica}");
    batch.process(&[
        ("service.name", service),
        ("service.namespace", "shop"),
        ("service.version", "1.4"),
        ("service.instance.id", &format!("shop.{pod}.main")),
        ("process.executable.name", "app"),
        ("process.executable.path", path),
        ("container.id", &id),
        ("container.runtime.name", "containerd"),
        ("container.image.name", service),
        ("k8s.pod.uid", &id[28..]),
        ("k8s.container.name", "main"),
        ("k8s.pod.name", &pod),
        ("k8s.namespace.name", "shop"),
        ("k8s.node.name", "node-1"),
        ("k8s.deployment.name", service),
        ("k8s.replicaset.name", &set),
        ("k8s.pod.label.team", "blue"),
        ("host.name", "node-1"),
        ("host.id", &id[..32]),
        ("host.arch", "amd64"),
        ("os.type", "linux"),
    ]);
    let tags = Attribute::new("container.image.tags", Value::List(vec!["1.4".into()]));
    batch.0.resources.last_mut().unwrap().insert(tags);
}

/// Two services of two replicas, each with two programs that differ only in their path.
fn quiet_node() -> Batch {
    let mut batch = Batch::with_functions(200);
    for (service, replica) in [("cart", 1), ("cart", 2), ("search", 1), ("search", 2)] {
        for (path, leaf) in [("/bin/app", replica), ("/opt/app", 7)] {
            add_pod(&mut batch, service, replica, path);
            batch.samples([leaf, 0], &[1, 1, 1, 40]);
            batch.samples([9, 0], &[500, 700]).iter_mut().for_each(|sample| sample.event = 1);
        }
    }
    batch
}

/// One more replica has more stacks than a profile may, and more bytes than a burst.
fn busy_node() -> Batch {
    let mut batch = quiet_node();
    add_pod(&mut batch, "cart", 3, "/bin/app");
    for number in 0..17_000 {
        batch.samples([number % 200, number / 200, 0, 1, 2], &[1]);
    }
    batch
}

/// By the profile's type, the service, the namespace, the pod, the container and the team.
type Filed = BTreeMap<Vec<String>, Stacks>;
const KEYS: [&str; 5] =
    ["service.name", "k8s.namespace.name", "k8s.pod.name", "k8s.container.name", "k8s.pod.label.team"];

fn sent(profile: &Profile) -> Filed {
    let mut filed = Filed::new();
    for sample in &profile.samples {
        let event = &profile.events[sample.event as usize];
        let attributes = &profile.resources[sample.resource as usize].attributes;
        let values =
            KEYS.map(|key| match attributes.iter().find(|pair| pair.key == key).map(|pair| &pair.value) {
                Some(Value::Text(text)) => text.clone(),
                _ => String::new(),
            });
        let name = if event.measure == Measure::Blocked { "off_cpu" } else { "process_cpu" };
        let names: Vec<_> = profile.lines(sample.stack).map(|(_, line)| &*line.function.name).collect();
        let stacks = filed.entry(iter::once(name.into()).chain(values).collect()).or_default();
        *stacks.entry(names.join(";")).or_default() += event.nanos(sample.value).unwrap() as i64;
    }
    filed
}

/// `dot` is what stands for a dot in the names of labels.
#[track_caller]
fn assert_kept(pyroscope: &Pyroscope, profile: &Profile, dot: &str) {
    let mut kept = Filed::new();
    for (labels, stacks) in pyroscope.series() {
        let names = ["__name__", "service_name"].iter().chain(&KEYS[1..]);
        let values = names.map(|name| labels.get(&name.replace('.', dot)).cloned().unwrap_or_default());
        let sums = kept.entry(values.collect()).or_default();
        stacks.into_iter().for_each(|(stack, value)| *sums.entry(stack).or_default() += value);
    }
    let totals = |filed: &Filed| -> Vec<(String, i64)> {
        filed.iter().map(|(key, stacks)| (key.join(" "), stacks.values().sum())).collect()
    };
    let sent = sent(profile);
    assert_eq!(totals(&kept), totals(&sent), "refused: {:?}", pyroscope.refusals());
    assert!(kept == sent, "the stacks differ");
}

/// Runs one of our configurations, with these settings merged into it.
fn collector(files: &[&str], settings: &[&str], backend: &str) -> Running {
    let mut collector = command(&[&built("rig/otelcol"), "--feature-gates=+service.profilesSupport"]);
    collector.args(files.iter().map(|file| format!("--config={}", repository().join(file).display())));
    collector.args(settings.iter().map(|setting| format!("--config=yaml:{setting}")));
    let mut collector = Running::start(collector.env("BACKEND_ENDPOINT", backend));
    collector.wait_for_output("Everything is ready");
    collector
}

/// Sends a batch to a Collector, and waits until Pyroscope has it or the Collector gives up.
fn relay(collector: &Running, pyroscope: &Pyroscope, profile: &Profile) {
    deliver(otlp_to(Protocol::Grpc, &format!("http://{}", Collector::ENDPOINT)), &[profile]);
    let total: i64 = sent(profile).values().flat_map(|stacks| stacks.values()).sum();
    wait_until("Pyroscope has the batch", || {
        assert!(!collector.output().contains("Dropping data"), "{}", collector.output());
        let is_nameless = |labels: &BTreeMap<_, String>| labels["service_name"] == "unknown_service";
        pyroscope.total() >= total || pyroscope.series().keys().any(is_nameless)
    });
}

#[test]
fn the_gateway_loses_no_service_replica_or_part_though_the_rate_is_limited() {
    isolated(|| {
        let (pyroscope, Batch(profile)) = (Pyroscope::start(&[]), busy_node());
        pyroscope.plan([Refusal::RateLimit]);
        let eager = "exporters::otlp_http::retry_on_failure::initial_interval: 100ms";
        let gateway = collector(&["otel-config/collector-gateway.yaml"], &[eager], &pyroscope.http.endpoint);
        relay(&gateway, &pyroscope, &profile);
        assert_kept(&pyroscope, &profile, ".");
    });
}

#[test]
fn the_demo_has_labels_that_its_grafana_offers_and_a_file_that_reads_right() {
    isolated(|| {
        let mut compose = Docker::tool(&["docker-compose", "config", "--format=json"]);
        let model = run(compose.current_dir(repository().join("docker")).env("COMPOSE_PROFILES", "grafana"));
        let model: serde_json::Value = serde_json::from_str(&model).unwrap();
        let flags = model["services"]["pyroscope"]["command"].as_array().into_iter().flatten();
        let pyroscope = Pyroscope::start(&Vec::from_iter(flags.map(|flag| flag.as_str().unwrap())));
        let endpoint = format!("exporters::otlp_http/pyroscope::endpoint: {}", pyroscope.http.endpoint);
        let files = ["docker/demo/collector.yaml", "docker/demo/collector-grafana.yaml"];
        let demo = collector(&files, &[&endpoint, "exporters::file::path: demo.otlp"], "");
        let Batch(profile) = quiet_node();
        relay(&demo, &pyroscope, &profile);
        // Pyroscope hides names with a dot from Grafana 12.2, in
        // pkg/frontend/readpath/queryfrontend/query_label_names.go of v2.2.1.
        assert_kept(&pyroscope, &profile, "_");

        demo.signal(rustix::process::Signal::TERM);
        demo.finish();
        let read = stacktap_formats::Recording::decode("demo.otlp", &fs::read("demo.otlp").unwrap()).unwrap();
        assert_eq!(sent(&read.profile), sent(&profile));
        let sizes = read.profile.resources.iter().map(|resource| resource.attributes.len());
        assert_eq!(Vec::from_iter(sizes), [22; 8]);
    });
}

#[test]
fn the_agents_services_and_replicas_pass_a_collector_over_either_protocol() {
    isolated(|| {
        workloads::compile("spin.c", "spin", &[]);
        let serve = |name| Running::start(command(&["./spin", "600000"]).env("OTEL_SERVICE_NAME", name));
        let processes = ["cart", "cart", "search"].map(|name| (name, serve(name)));
        let backends = [(); 2].map(|()| Pyroscope::start(&[]));
        let grpc = format!(
            "exporters::otlp_grpc: {{ endpoint: '{}', tls: {{ insecure: true }} }}",
            backends[1].grpc.endpoint
        );
        let both = "service::pipelines::profiles::exporters: [otlp_http, otlp_grpc]";
        let gateway =
            collector(&["otel-config/collector-gateway.yaml"], &[&grpc, both], &backends[0].http.endpoint);
        let agent = Agent::start(&format!("{BRISK}, group_by: thread"));
        wait_for_metric("otlp_grpc", "samples_exported_total", 200);
        let least = agent.figures().figure("taken") as i64 * (1_000_000_000 / 199);
        let expected =
            BTreeSet::from(processes.each_ref().map(|(name, spin)| format!("{name} {}", spin.pid())));
        for pyroscope in backends {
            wait_until("every sample is kept", || {
                assert!(!gateway.output().contains("Exporting failed"), "{}", gateway.output());
                pyroscope.total() >= least
            });
            assert_eq!(pyroscope.refusals(), []);
            let series = pyroscope.series().into_keys().filter(|labels| labels["thread.name"] == "spin");
            let found = series.map(|labels| format!("{} {}", labels["service_name"], labels["process.pid"]));
            assert_eq!(BTreeSet::from_iter(found), expected);
        }
    });
}

#[test]
fn otlp_without_a_collector_loses_no_part() {
    isolated(|| {
        let (pyroscope, Batch(profile)) = (Pyroscope::start(&[]), busy_node());
        deliver(otlp_to(Protocol::Http, &pyroscope.http.endpoint), &[&profile]);
        assert_kept(&pyroscope, &profile, ".");
        let shares = pyroscope.shares_of_burst();
        assert!(shares.iter().sum::<f64>() > 1.0 && shares.iter().all(|&share| share <= 1.0), "{shares:?}");
    });
}

#[test]
fn a_small_request_that_unpacks_to_more_than_a_burst_is_split() {
    isolated(|| {
        let (pyroscope, mut batch) = (Pyroscope::start(&[]), Batch::with_functions(100));
        for (frame, number) in batch.0.frames.iter_mut().zip(0..) {
            frame.lines[0].function = Function::named(format!("{number:0500}"));
        }
        batch.0.threads = vec![Thread { id: 4_000_000, name: "worker".into() }];
        batch.0.links = vec![Link { trace_id: [1; 16], span_id: [2; 8] }];
        // Its dictionary has the names once, and each replica's pprof has them again.
        for replica in 0..50 {
            add_pod(&mut batch, "cart", replica, "/bin/app");
            let sample = &mut batch.samples(0..100, &[1])[0];
            (sample.thread, sample.link) = (Some(0), 1);
        }
        deliver(otlp_to(Protocol::Http, &pyroscope.http.endpoint), &[&batch.0]);
        assert_kept(&pyroscope, &batch.0, ".");
        let shares = pyroscope.shares_of_burst();
        assert!(shares[0] > 0.8 && shares.iter().all(|&share| share <= 1.0), "{shares:?}");
    });
}

#[test]
fn weighted_samples_stay_within_the_count_that_a_profile_may_have() {
    isolated(|| {
        let (pyroscope, mut batch) = (Pyroscope::start(&[]), Batch::with_functions(1));
        batch.process(&[("service.name", "cart")]);
        batch.samples([0], &[2; 16_001]);
        deliver(otlp_to(Protocol::Http, &pyroscope.http.endpoint), &[&batch.0]);
        assert_kept(&pyroscope, &batch.0, ".");
    });
}

#[test]
fn pushed_parts_all_outlast_compaction() {
    isolated(|| {
        let (pyroscope, Batch(profile)) = (Pyroscope::start(&[]), busy_node());
        deliver(push_to(&pyroscope), &[&profile]);
        assert_kept(&pyroscope, &profile, "_");
    });
}

#[test]
fn equal_stacks_are_merged_before_they_are_counted() {
    isolated(|| {
        let (pyroscope, mut batch) = (Pyroscope::start(&[]), Batch::with_functions(2));
        batch.process(&[("service.name", "cart")]);
        batch.0.threads = (0..17_000).map(|id| Thread { id, name: "worker".into() }).collect();
        let samples = batch.samples([1, 0], &[1; 17_000]).iter_mut();
        samples.zip(0..).for_each(|(sample, thread)| sample.thread = Some(thread));
        deliver(push_to(&pyroscope), &[&batch.0]);
        assert_kept(&pyroscope, &batch.0, "_");
        assert_eq!(pyroscope.http.received().len(), 1);
    });
}

#[test]
fn long_names_are_pushed_in_parts_that_fit_a_burst() {
    isolated(|| {
        let (pyroscope, mut batch) = (Pyroscope::start(&[]), Batch::with_functions(300));
        batch.process(&[("service.name", "cart")]);
        for number in 0..300 {
            let name = format!("{number}{}", "_".repeat(10_000));
            batch.0.frames[number as usize].lines[0].function = Function::named(name);
            batch.samples([number], &[1]);
        }
        deliver(push_to(&pyroscope), &[&batch.0]);
        assert_kept(&pyroscope, &batch.0, "_");
    });
}

#[test]
fn two_pipelines_that_share_an_exporter_and_a_service_both_count() {
    isolated(|| {
        let Batch(profile) = quiet_node();
        let (early, late): (Vec<Sample>, _) =
            profile.samples.iter().partition(|sample| sample.unix_nanos % 2 == 0);
        let [early, late] = [early, late].map(|samples| profile.subset(&samples).0);
        let backends = [(); 2].map(|()| Pyroscope::start(&[]));
        deliver(push_to(&backends[0]), &[&early, &late]);
        deliver(otlp_to(Protocol::Grpc, &backends[1].grpc.endpoint), &[&early, &late]);
        assert_kept(&backends[0], &profile, "_");
        assert_kept(&backends[1], &profile, ".");
    });
}

fn one_stack(depth: u32) -> Profile {
    let mut batch = Batch::with_functions(depth);
    batch.process(&[("service.name", "cart")]);
    batch.samples(0..depth, &[1]);
    batch.0
}

#[test]
fn a_deep_stack_keeps_both_ends_and_says_what_is_missing() {
    isolated(|| {
        let names = |numbers: std::ops::Range<u32>| {
            Vec::from_iter(numbers.map(|number| format!("f{number}"))).join(";")
        };
        let cut =
            |depth| format!("{};[truncated: middle frames];{}", names(0..500), names(depth - 499..depth));
        for (depth, expected) in [(1000, names(0..1000)), (1001, cut(1001)), (3072, cut(3072))] {
            let pyroscope = Pyroscope::start(&[]);
            deliver(push_to(&pyroscope), &[&one_stack(depth)]);
            let stacks = Vec::from_iter(pyroscope.series().into_values());
            assert!(stacks == [Stacks::from([(expected, Batch::PERIOD_NANOS)])], "at a depth of {depth}");
        }
    });
}

#[test]
fn a_fault_of_the_server_is_tried_again_ten_times_but_never_over_otlp() {
    isolated(|| {
        let outcome = |backend: fn(&Pyroscope) -> Backend, throttles, faults| {
            let pyroscope = Pyroscope::start(&[]);
            pyroscope.plan(iter::repeat_n(Refusal::RateLimit, throttles).chain(vec![Refusal::Fault; faults]));
            let delivery = deliver(backend(&pyroscope), &[&one_stack(1)]);
            let reason = delivery.dropped_by_reason().find(|&(_, samples)| samples > 0);
            (reason.map(|(reason, _)| reason), pyroscope.refusals().len(), pyroscope.total())
        };
        // Failures of another kind use up none of the ten.
        assert_eq!(outcome(push_to, 3, 10), (None, 13, Batch::PERIOD_NANOS));
        assert_eq!(outcome(push_to, 0, 99), (Some("retries_exhausted"), 11, 0));
        let over_http = |pyroscope: &Pyroscope| otlp_to(Protocol::Http, &pyroscope.http.endpoint);
        let over_grpc = |pyroscope: &Pyroscope| otlp_to(Protocol::Grpc, &pyroscope.grpc.endpoint);
        assert_eq!([outcome(over_http, 0, 1), outcome(over_grpc, 0, 1)], [(Some("rejected"), 1, 0); 2]);
    });
}

#[test]
fn a_backlog_that_is_too_old_is_counted_and_the_log_names_the_flag() {
    isolated(|| {
        let (pyroscope, Batch(mut profile)) = (Pyroscope::start(&[]), quiet_node());
        profile.samples.truncate(1);
        profile.start_unix_nanos -= 3_600_000_000_000;
        let delivery = deliver(push_to(&pyroscope), &[&profile]);
        assert!(delivery.to_string().ends_with(" dropped_rejected=1"), "{delivery}");

        // The agent's own profiles are never old, so the answer is planned.
        pyroscope.plan(pyroscope.refusals());
        let _spin = crate::export::spinner();
        Agent::configure_with(
            BRISK,
            &[("pyroscope", format!("endpoint: '{}'", pyroscope.http.endpoint))],
            "",
        );
        let mut agent = Agent::from_file();
        agent.0.wait_for_output("outside of ingestion window");
        assert!(agent.stop().contains("`-validation.reject-older-than`"));
    });
}
