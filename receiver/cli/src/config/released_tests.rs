//! The example configurations of a release. In every later release they must mean what they meant.

use std::borrow::Cow;
use std::path::Path;

use stacktap_ebpf::EventSource;
use stacktap_export::{Backend, ClientOptions, Compression, ExporterOptions, FileFormat, Protocol};
use stacktap_model::{Attribute, Event, Profile, Resource, Sample};

use super::*;

fn load(name: &str, variables: &[(&str, &str)]) -> Config {
    let path = format!("{}/tests/released/f78c4e9/{name}.yaml", env!("CARGO_MANIFEST_DIR"));
    let variable = |name: &str| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
    let config = Config::from_bytes(&std::fs::read(path).unwrap(), &variable);
    let config = config.unwrap_or_else(|mistake| panic!("{name}: {mistake}"));
    assert_eq!(config.notes, [""; 0], "no key is ignored");
    config
}

fn exporter<'a>(config: &'a Config, id: &str) -> &'a ExporterOptions {
    assert!(config.pipelines.iter().any(|pipeline| pipeline.exporters == [id]));
    match config.exporters.iter().find(|(known, _)| known == id) {
        Some((_, ExporterConfig::Queued(options))) => options,
        _ => panic!("no exporter is named {id}"),
    }
}

fn client<'a>(config: &'a Config, id: &str) -> &'a ClientOptions {
    exporter(config, id).backend.client().unwrap()
}

#[test]
fn the_plain_example_sends_to_a_local_collector() {
    let config = load("stacktap", &[]);
    let sampler = &config.sampler;
    assert_eq!(
        (sampler.kernel.frequency, sampler.interval.as_secs(), sampler.group_by),
        (19, 10, GroupBy::Service)
    );
    assert_eq!(Vec::from_iter(sampler.kernel.events.iter().map(|event| &event.source)), [&EventSource::Cpu]);
    let grpc = client(&config, "otlp_grpc");
    assert_eq!((grpc.protocol, &*grpc.endpoint, grpc.tls.insecure), (Protocol::Grpc, "localhost:4317", true));

    let config = load("stacktap", &[("OTEL_EXPORTER_OTLP_ENDPOINT", "gateway:4317")]);
    assert_eq!(client(&config, "otlp_grpc").endpoint, "gateway:4317");
}

#[test]
fn the_backend_examples_reach_their_backends() {
    let config = load("stacktap-pyroscope", &[]);
    let Backend::Pyroscope(pyroscope) = &exporter(&config, "pyroscope").backend else {
        panic!("not Pyroscope")
    };
    assert_eq!((&*pyroscope.endpoint, pyroscope.headers.len()), ("http://localhost:4040", 0));

    assert_eq!(client(&load("stacktap-coroot", &[]), "coroot").headers, []);
    let config = load("stacktap-coroot", &[("COROOT_API_KEY", "key")]);
    let Backend::Coroot(coroot) = &exporter(&config, "coroot").backend else { panic!("not Coroot") };
    assert_eq!(coroot.endpoint, "http://localhost:8080");
    assert_eq!(coroot.headers, [("x-api-key".into(), "key".into())]);
}

#[test]
fn the_targets_example_keeps_its_rules_and_labels() {
    let sampler = load("stacktap-targets", &[("NODE_NAME", "node-1")]).sampler;
    let rule = |key, glob| vec![stacktap_discovery::Condition::new(key, &[glob]).unwrap()];
    let targets = &sampler.discovery.targets;
    assert_eq!(targets.include, [rule("k8s.namespace.name", "shop"), rule("container.name", "web-*")]);
    assert_eq!(targets.exclude, [rule("k8s.container.name", "istio-proxy")]);
    assert_eq!(sampler.kernel.min_process_age, Duration::from_secs(1));
    assert_eq!(sampler.discovery.docker.unwrap().labels, ["team"]);
    let kubernetes = sampler.discovery.kubernetes.unwrap();
    assert_eq!(kubernetes.node_name.unwrap(), "node-1");
    assert_eq!(kubernetes.labels, ["team", "app.kubernetes.io/*"]);
}

#[test]
fn the_pipelines_example_keeps_its_exporters() {
    let config = load("stacktap-pipelines", &[]);
    let (http, options) = (client(&config, "otlp_http"), exporter(&config, "otlp_http"));
    assert_eq!(
        (http.protocol, &*http.endpoint, http.compression),
        (Protocol::Http, "http://localhost:4318", Compression::Zstd)
    );
    assert_eq!(options.budget.unwrap().bytes, 1_000_000);
    assert_eq!(options.queue.storage.as_ref().unwrap().directory, Path::new("/var/lib/stacktap/queue"));

    let Backend::File(file) = &exporter(&config, "file").backend else { panic!("not a file") };
    assert_eq!((&*file.path, file.format), (Path::new("/var/log/shop.folded"), FileFormat::Folded));
    assert_eq!((file.max_age, file.max_backups), (Some(Duration::from_secs(3600)), 24));

    assert!(config.telemetry.log_encoding == Some(LogEncoding::Json));
    assert_eq!(Vec::from_iter(config.telemetry.metric_servers.iter().map(|(id, _)| id)), ["otlp_http"]);
}

#[test]
fn the_pipelines_example_keeps_its_processors() {
    let (path, namespace) = (Attribute::text("process.executable.path", "/srv/app"), |name| {
        Attribute::text("k8s.namespace.name", name)
    });
    let resource = |name| Resource { name: "app".into(), attributes: vec![namespace(name), path.clone()] };
    let sample =
        |resource| Sample { event: 0, resource, thread: None, stack: 0, link: 0, unix_nanos: 0, value: 1 };
    let mut profile = Profile {
        events: vec![Event::cpu(1)],
        resources: vec![resource("billing"), resource("shop")],
        samples: vec![sample(0), sample(1)],
        ..Profile::default()
    };
    profile.stacks.push([]);

    let config = load("stacktap-pipelines", &[]);
    let attributes_sent_to = |id: &str| {
        let pipeline = config.pipelines.iter().find(|pipeline| pipeline.exporters == [id]).unwrap();
        let mut profile = Cow::Borrowed(&profile);
        pipeline.processors.iter().for_each(|processor| processor.apply(&mut profile));
        Vec::from_iter(profile.resources.iter().map(|resource| resource.attributes.clone()))
    };
    let production = Attribute::text("deployment.environment.name", "production");
    assert_eq!(
        attributes_sent_to("otlp_http"),
        ["billing", "shop"].map(|name| [namespace(name), production.clone()])
    );
    assert_eq!(attributes_sent_to("file"), [resource("shop").attributes]);
}
