//! Files as the Collector's users write them.

use std::path::Path;
use std::time::Duration;

use stacktap_export::{Backend, ClientOptions, ExporterOptions};
use stacktap_sampler::MemoryLimit;

use super::*;

const CASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/collector-yaml");

fn case(name: &str) -> String {
    let text = std::fs::read_to_string(format!("{CASES}/{name}.yaml")).unwrap();
    text.replace("${file:", &format!("${{file:{CASES}/"))
}

fn load_with(text: &str, variables: &[(&str, &str)]) -> Result<Config, String> {
    let variable =
        |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string());
    Config::from_bytes(text.as_bytes(), &variable)
        .map_err(|mistake| format!("{}: {mistake}", mistake.location().line))
}

#[track_caller]
fn load(text: &str) -> Config {
    load_with(text, &[]).unwrap()
}

/// The plain case with one more line in its exporter, at the top, or in `service`.
fn with_key(key: &str) -> String {
    case("plain").replace("    tls:\n      insecure: true\n", &format!("    {key}\n"))
}

fn with_blocks(top: &str, service: &str) -> String {
    case("plain").replace("service:\n", &format!("{top}\nservice:\n  {service}\n"))
}

fn block(top: &str) -> String {
    with_blocks(top, "")
}

fn exporter(config: &Config) -> &ExporterOptions {
    let [(_, ExporterConfig::Queued(options))] = &config.exporters[..] else { panic!("it has one exporter") };
    options
}

fn client(config: &Config) -> &ClientOptions {
    let Backend::Otlp { client, .. } = &exporter(config).backend else { panic!("it is an OTLP exporter") };
    client
}

#[test]
fn each_case_has_its_meaning() {
    for name in
        ["plain", "dns-endpoint", "env-list", "sending-queue-enabled", "trailing-separator", "x-anchors"]
    {
        let config = load_with(&case(name), &[("EXPORTERS", "[otlp]")]).unwrap();
        let ClientOptions { endpoint, tls, .. } = client(&config);
        assert_eq!((&**endpoint, tls.insecure, config.notes.len()), ("localhost:4317", true, 0), "{name}");
    }
    let batch = load(&case("batch"));
    assert!(batch.pipelines[0].processors.is_empty() && batch.sampler.interval.as_secs() == 10);
    assert_eq!(
        batch.notes,
        ["4:3: ignoring `batch`: stacktap sends one batch in each `collection_interval` by itself"]
    );
    let memory = |text: &str| load(text).sampler.limits.memory;
    assert_eq!(memory(&case("decimal-size")), MemoryLimit::Bytes(128_000_000));
    let limiter = case("memory-limiter");
    assert_eq!((memory(&limiter), load(&limiter).notes.len()), (MemoryLimit::Bytes(400 << 20), 1));
    assert_eq!(memory(&limiter.replace("[memory_limiter]", "[]")), MemoryLimit::OfCgroup);
    assert_eq!(memory(&limiter.replace(" limit_mib: 400", " limit_percentage: 80")), MemoryLimit::OfCgroup);
    assert_eq!(memory(&limiter.replace("stacktap:", "stacktap: { memory_limit: none }")), MemoryLimit::None);

    let debug = load(&case("debug-verbosity")).exporters;
    assert!(matches!(debug[..], [(_, ExporterConfig::Direct(Direct::Debug(Verbosity::Detailed)))]));
    let check = HealthCheckOptions { address: ([127, 0, 0, 1], 13133).into(), path: "/".into() };
    assert_eq!(load(&case("extensions")).telemetry.health_check, Some(check));
    assert_eq!(load(&case("extensions").replace("[health_check]", "[]")).telemetry.health_check, None);
    assert_eq!(client(&load(&case("file-provider"))).headers, [("x-scope-orgid".into(), "shop".into())]);
    assert!(load_with(&case("mistake"), &[]).err().unwrap().starts_with("4: unknown key `frequncy`"));
}

#[test]
fn the_collectors_settings_take_effect() {
    let queue =
        "sending_queue: { sizer: bytes, queue_size: 2_000_000, num_consumers: 100, storage: file_storage/q }";
    let extension =
        "extensions: { file_storage/q: { directory: /q } }\nservice:\n  extensions: [file_storage/q]";
    let config = load(&with_key(queue).replace("service:", extension));
    let ExporterOptions { queue, consumers, .. } = exporter(&config);
    assert_eq!((queue.memory_bytes, *consumers), (2_000_000, 64));
    assert_eq!(queue.storage.as_ref().unwrap().directory, Path::new("/q"));
    assert!(client(&load(&with_key("timeout: 0s"))).timeout > Duration::from_secs(86_400));
    for endpoint in ["dns://localhost:4317", "passthrough:///localhost:4317", ":4317"] {
        assert_eq!(
            client(&load(&case("plain").replace("localhost:4317", endpoint))).endpoint,
            "localhost:4317"
        );
    }

    let address = |metrics: &str| {
        let telemetry = load(&with_blocks("", &format!("telemetry: {{ metrics: {metrics} }}"))).telemetry;
        telemetry.endpoint.map(|address| address.to_string())
    };
    let reader = "{ readers: [{ pull: { exporter: { prometheus: { host: '::', port: 8888, without_units: true } } } }] }";
    assert_eq!([reader, "{ level: None }"].map(address), [Some("[::]:8888".into()), None]);

    let merged = "x-base: &base { endpoint: 'a:1', timeout: 7s }\n".to_owned() + &with_key("<<: *base");
    let config = load(&merged.replace("stacktap", "stacktap/node"));
    assert_eq!((&*client(&config).endpoint, client(&config).timeout.as_secs()), ("localhost:4317", 7));
}

#[test]
fn what_stacktap_does_by_itself_gets_one_line() {
    for (text, line_count) in [
        (with_key("keepalive: { time: 10s }\n    balancer_name: round_robin\n    write_buffer_size: 1"), 1),
        (block("  file: { path: a.otlp, append: true, rotation: { localtime: true, max_days: 0 } }"), 2),
        (block("  debug: { sampling_initial: 5, sampling_thereafter: 200 }"), 1),
        (block("extensions: { file_storage: { fsync: true } }"), 1),
        (with_blocks("", "telemetry: { resource: { a: b }, logs: { sampling: { enabled: false } } }"), 2),
        (with_key("sending_queue: { enabled: false, queue_size: 0 }"), 1),
        (with_key("sending_queue: { sizer: requests, block_on_overflow: false, batch: { min_size: 1 } }"), 1),
        (
            with_key(
                "auth:\n    tls: { ca_file: '', min_version: '1.0', cipher_suites: [], reload_interval: 0s }",
            ),
            0,
        ),
        (with_blocks("processors: { k8sattributes: { extract: { metadata: [k8s.pod.name] } } }", ""), 1),
        (with_blocks("processors: { resourcedetection: { detectors: [env, system] } }", ""), 1),
        (
            with_blocks("extensions: { pprof: , zpages: { endpoint: ':1' } }", "extensions: [pprof, zpages]"),
            1,
        ),
        (
            with_blocks(
                "processors:\nconnectors: {}",
                "telemetry: { logs: { level: Warn, output_paths: [stdout] } }",
            ),
            0,
        ),
    ] {
        let notes = load(&text).notes;
        assert_eq!(notes.len(), line_count, "{text}{notes:?}");
    }
}

#[test]
fn what_it_cannot_honour_is_refused_with_the_way_round_and_a_misspelt_key_is_an_error() {
    let authenticated = with_key("auth: { authenticator: basicauth }")
        .replace("service:", "extensions: { basicauth: { client_auth: { password: hunter2 } } }\nservice:");
    let mut failures = Vec::new();
    for (text, expected) in [
        (authenticated, "6: cannot honour `auth`: stacktap runs no authentication extensions: put the"),
        (with_key("sending_queue: { queue_size: 100 }"), "`sizer: bytes`"),
        (with_key("sending_queue: { queue_size: 5000, sizer: requests }"), "`sizer: bytes`"),
        (with_key("sending_queue: { queue_size: 100, sizer: bytes }"), "`sizer: bytes`, expected a size"),
        (with_key("sending_queue: { storage: file_storage }"), "in `service.extensions`"),
        (with_key("sending_queue: { block_on_overflow: true }"), "use `storage`"),
        (with_key("tls: { reload_interval: 1h }"), "SIGHUP"),
        (with_key("tls: { cipher_suites: [TLS_AES_128_GCM_SHA256] }"), "on the server"),
        (with_key("headers: { a: ${env:A} }"), "needs quotes"),
        (case("plain").replace("localhost", "dns://10.0.0.1/a"), "the system's DNS servers"),
        (case("plain") + "---\nexporters:\n", "13: expected one document"),
        (case("plain").replace("  stacktap:", "  stacktap:\n  otlp:"), "other receivers need a Collector"),
        (block("processors: { transform: }"), "through a Collector"),
        (block("processors: { filter: { profiles: { profile: [a] } } }"), "no OTTL"),
        (block("processors: { resourcedetection: { detectors: [ec2] } }"), "OTEL_RESOURCE_ATTRIBUTES"),
        (
            block("processors: { k8s_attributes: { extract: { labels: [{ key: a }] } } }"),
            "`kubernetes.labels`",
        ),
        (block("processors: { memory_limiter: { limit_mib: 20 } }"), "at least 48 MiB"),
        (case("plain").replace("endpoint: ", "endpoint:\u{a0}"), "line 5 has a no-break space"),
        (block("processors: { resource: { attributes: [{ from_attribute: a }] } }"), "fixed values only"),
        (block("extensions: { health_check: { tls: { cert_file: a } } }"), "plain HTTP"),
        (with_blocks("", "telemetry: { metrics: { address: ':8888' } }"), "`telemetry.endpoint`"),
        (
            with_blocks("", "telemetry: { metrics: { readers: [{ periodic: { interval: 1 } }] } }"),
            "`metrics.exporters`",
        ),
        (block("connectors: { forward: }"), "no connectors"),
        (with_blocks("", "telemetry: { logs: { output_paths: [/var/log/a] } }"), "redirect"),
        (with_blocks("", "extensions: [health_check]"), "unknown extension `health_check`"),
        (with_key("keepalive: { tiem: 1s }"), "unknown key `tiem`, expected one of `time`"),
        (with_key("x-scope-orgid: shop"), "unknown key `x-scope-orgid`"),
        (block("processors: { batch: { timeuot: 1s } }"), "unknown key `timeuot`, expected one of `timeout`"),
        (block("processors: { memory_limiter: { limit_mb: 400 } }"), "unknown key `limit_mb`"),
        (block("extensions: { helth_check: }"), "unknown extension type `helth_check`"),
        (block("extension:"), "unknown key `extension`"),
    ] {
        let message = load_with(&text, &[]).err().unwrap_or_default();
        if !message.contains(expected) || message.contains("hunter2") {
            failures.push(format!("{expected}: {message}"));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn a_file_gives_the_same_value_or_block_however_it_was_saved() {
    let folder = tempfile::tempdir().unwrap();
    let text =
        with_key("headers: ${file:${env:FOLDER}/headers.yaml}\n    timeout: ${file:${FOLDER}/timeout}");
    let utf16 = |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let savers: [fn(&str) -> Vec<u8>; 4] = [
        |text| text.into(),
        |text| text.trim_end().into(),
        |text| format!("\u{feff}{} \n", text.replace('\n', "\r\n")).into(),
        utf16,
    ];
    for save in savers {
        let headers = "# Not a ${reference\nid: 007\nkey: Bearer ${file:${FOLDER}/token}\n";
        for (name, content) in [("headers.yaml", headers), ("timeout", "7s\n"), ("token", "a$$b: [c\n")] {
            std::fs::write(folder.path().join(name), save(content)).unwrap();
        }
        let config = load_with(&text, &[("FOLDER", folder.path().to_str().unwrap())]).unwrap();
        let ClientOptions { headers, timeout, .. } = client(&config);
        assert_eq!(headers, &[("id".into(), "007".into()), ("key".into(), "Bearer a$$b: [c".into())]);
        assert_eq!(timeout.as_secs(), 7);
    }
}

#[test]
fn an_unset_variable_or_an_empty_file_is_no_empty_list() {
    let text = case("plain").replace("stacktap:", "stacktap: { targets: { exclude: '${env:RULES}' } }");
    assert_eq!(load_with(&text, &[]).err().unwrap(), "2: expected this variable to be set");
    let empty = tempfile::NamedTempFile::new().unwrap();
    let from_file = text.replace("env:RULES", &format!("file:{}", empty.path().display()));
    assert!(load_with(&from_file, &[]).err().unwrap().contains("that file is empty"));
    let rules =
        |value| load_with(&text, &[("RULES", value)]).unwrap().sampler.discovery.targets.exclude.len();
    assert_eq!(["", "- container.name: db"].map(rules), [0, 1]);
}

#[test]
fn no_message_repeats_what_a_variable_holds() {
    let receiver = |keys: &str| case("plain").replace("stacktap:", &format!("stacktap: {{ {keys} }}"));
    let mut places = ["timeout", "tls", "headers", "sending_queue", "keepalive", "auth", "proxy_url"]
        .map(|key| with_key(&format!("{key}: ${{S}}")))
        .to_vec();
    places.extend(["events: ['${S}']", "events: '${S}'", "targets: { include: ['${S}'] }"].map(receiver));
    places.extend([with_blocks("processors: ${S}", ""), with_key("timeout: 1${S}s")]);
    places.extend(["['${S}']", "${S}"].map(|list| case("plain").replace("[otlp]", list)));
    let mut refusals = 0;
    for text in places {
        for secret in [
            "hunter2",
            "a hunter2: b",
            "[hunter2]",
            "[{ hunter2: b }]",
            "{ hunter2: 1, hunter2: 2 }",
            "*hunter2",
            "a${-hunter2}",
            "${file:hunter2}",
            "uprobe:hunter2",
        ] {
            let lines = load_with(&text, &[("S", secret)]).inspect_err(|_| refusals += 1);
            let lines = lines.map_or_else(|message| message, |config| config.notes.concat());
            assert!(!lines.contains("hunter2"), "{text}{lines}");
        }
    }
    assert!(refusals > 100, "{refusals}");
}

#[test]
fn aliases_cannot_grow_a_file_without_bound() {
    let level = |n: usize, copies| format!("x-{}: &a{0} [{}]\n", n + 1, format!("*a{n}, ").repeat(copies));
    for (copies, expected) in [(10, "at most 8 MiB"), (1, "at most 32 levels")] {
        let text = (0..100).fold("x-0: &a0 []\n".to_owned(), |text, n| text + &level(n, copies));
        assert!(load_with(&text, &[]).err().unwrap().contains(expected));
    }
    assert!(load_with(&"- ".repeat(100_000), &[]).is_err());
}

#[test]
fn the_debian_packages_file_follows_the_standard_variables() {
    let text = include_str!("../../../../packaging/deb/stacktap.yaml");
    let variables = [
        ("OTEL_EXPORTER_OTLP_HEADERS", "Authorization=Basic%20a=="),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "https://gateway.example/otlp"),
    ];
    let config = load_with(text, &variables).unwrap();
    assert_eq!(client(&config).protocol, stacktap_export::Protocol::Http);
    assert_eq!(client(&config).headers, [("Authorization".into(), "Basic a==".into())]);
    assert!(load_with(text, &variables[..1]).err().unwrap().contains("OTEL_EXPORTER_OTLP_ENDPOINT"));
    let with = |key| load_with(&text.replace("  otlp_env:", &format!("  otlp_env: {{ {key} }}")), &variables);
    assert!(
        exporter(&with("sending_queue: { storage: { directory: /q } }").unwrap()).queue.storage.is_some()
    );
    assert!(with("endpoint: 'a:1'").err().unwrap().contains("unknown key `endpoint`"));
}

#[test]
fn batches_are_gathered_unless_they_are_wanted_soon_or_on_disk() {
    let seconds = |receiver: &str, keys: &str| {
        let config = load(&format!(
            "receivers: {{ stacktap: {{ {receiver} }} }}\nexporters: {{ otlp_grpc: {{ endpoint: 'a:1', {keys} }} }}\n\
             service: {{ pipelines: {{ profiles: {{ receivers: [stacktap], exporters: [otlp_grpc] }} }} }}"
        ));
        let ExporterConfig::Queued(options) = &config.exporters[0].1 else { panic!("it has a queue") };
        options.gathering_time().map(|time| time.as_secs())
    };
    assert_eq!(seconds("", ""), Some(60));
    assert_eq!(seconds("collection_interval: 5s", ""), None);
    assert_eq!(
        seconds("collection_interval: 5s", "sending_queue: { batch: { flush_timeout: 20s } }"),
        Some(20)
    );
    assert_eq!(seconds("", "sending_queue: { batch: { flush_timeout: 0 } }"), None);
    assert_eq!(seconds("", "sending_queue: { batch: { flush_timeout: 200ms } }"), None);
    assert_eq!(seconds("", "sending_queue: { storage: { directory: /queue } }"), None);
    assert_eq!(seconds("", "max_bytes_per_interval: 100000"), None);
}
