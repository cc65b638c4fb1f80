use std::time::Duration;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use stacktap_export::Backend;

use super::*;

pub fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() }
}

const VALID: &str = "\
receivers:
  stacktap:
    frequency: ${env:STACKTAP_TEST_UNSET:-97}
    collection_interval: 1m30s
    events: [cpu]
    group_by: thread
    stacks: { kernel: false }
    symbols: { demangle: off, dwarf: true }
exporters:
  otlp_grpc/main:
    endpoint: localhost:4317
    headers: { x-tenant: 007, x-secret: hunter2 }
  debug:
service:
  pipelines:
    profiles: { receivers: [stacktap], exporters: [otlp_grpc/main] }
";

fn load(bytes: impl AsRef<[u8]>) -> Result<Config, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("stacktap.yaml");
    std::fs::write(&path, bytes).unwrap();
    Config::from_file(&path).map_err(|error| error.0.replace(&format!("{}/", folder.path().display()), ""))
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let windows = format!("\u{feff}{}", VALID.replace('\n', "\r\n"));
    let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [VALID.as_bytes(), windows.as_bytes(), &utf16] {
        let Config { sampler, exporters, .. } = load(bytes).unwrap();
        assert_eq!(
            (sampler.kernel.frequency, sampler.interval, sampler.group_by),
            (97, Duration::from_secs(90), GroupBy::Thread)
        );
        assert_eq!((sampler.kernel.kernel_stacks, sampler.kernel.user_stacks), (false, true));
        assert_eq!((sampler.symbols.demangle, sampler.symbols.dwarf), (Demangle::Off, true));
        let [(_, ExporterConfig::Queued(options))] = &exporters[..] else {
            panic!("only the pipeline's exporter is used")
        };
        let Backend::Otlp { client: grpc, .. } = &options.backend else { panic!("it is an OTLP exporter") };
        assert_eq!((&*grpc.endpoint, &*grpc.headers[0].1), ("localhost:4317", "007"));
    }
}

#[test]
fn an_empty_block_takes_the_defaults() {
    let text = "receivers:\n  stacktap:\nexporters:\n  debug:\nservice: { pipelines: { profiles: { receivers: [stacktap], exporters: [debug] } } }";
    let sampler = load(text).unwrap().sampler;
    assert_eq!(
        (sampler.kernel.frequency, sampler.interval.as_secs(), sampler.group_by),
        (19, 10, GroupBy::Service)
    );
}

#[test]
fn a_mistake_is_reported_with_its_line_and_what_was_expected() {
    let mut failures = Vec::new();
    for (from, to, line, expected) in [
        ("frequency:", "frequenzy:", 3, "unknown key `frequenzy`, expected one of `frequency`,"),
        (":-97}", ":-0}", 3, "from 1 to 10000, found `0`"),
        (":-97}", ":-fast}", 3, "expected a whole number"),
        ("1m30s", "90", 4, "expected a duration"),
        ("1m30s", "[1s]", 4, "expected a duration"),
        ("1m30s", "{ a: 1 }", 4, "expected a duration"),
        ("[cpu]", "[disk]", 5, "expected one of cpu, off_cpu"),
        ("[cpu]", "[]", 5, "from 1 to 16 events"),
        ("[cpu]", "cpu", 5, "expected a list"),
        ("thread", "pod", 6, "expected `service`, `process` or `thread`"),
        ("kernel: false", "kernel: false, user: false", 7, "at least one of"),
        ("{ kernel: false }", "yes", 7, "expected a mapping"),
        ("dwarf: true", "dwarf: maybe", 8, "expected `true` or `false`"),
        ("  otlp_grpc/main:", "  kafka:", 10, "expected one of `otlp_grpc`, `otlp_http`"),
        ("    endpoint: localhost:4317\n", "", 10, "expected an `endpoint`"),
        ("localhost:4317", "localhost", 11, "expected an endpoint such as"),
        ("localhost:4317", "localhost:99999", 11, "expected an endpoint such as"),
        ("localhost:4317", "'https://me:hunter2@host'", 11, "expected an endpoint such as"),
        ("otlp_grpc/main:", "coroot:", 11, "`http://host:port`"),
        ("    headers:", "    api_key: hunter2\n    headers:", 12, "only in `coroot`"),
        ("    headers:", "    proxy_url: socks5://me:hunter2@host\n    headers:", 12, "expected a proxy"),
        ("    headers:", "    sending_queue: { queue_size: 5000 }\n    headers:", 12, "`sizer: bytes`"),
        ("    headers:", "    retry_on_failure: { multiplier: NaN }\n    headers:", 12, "from 1 to 10"),
        ("    headers:", "    tls: { key_pem: hunter2 }\n    headers:", 10, "given together"),
        ("  debug:", "  file: { path: out.txt }", 13, "expected a `format`"),
        ("  debug:", "  file: { path: a.otlp }\n  file/b: { path: a.otlp }", 14, "no other exporter"),
        ("service:", "processors: { bacth: }\nservice:", 14, "one of `resource`, `filter`"),
        ("service:", "processors: { filter: { include: [{}] } }\nservice:", 14, "`attribute: glob`"),
        (
            "service:",
            "processors: { resource: { attributes: [{ key: a, action: insert }] } }\nservice:",
            14,
            "a `value`",
        ),
        ("service:", "service:\n  telemetry: { endpoint: 13190 }", 15, "expected an address"),
        (
            "service:",
            "service:\n  telemetry: { metrics: { exporters: [debug] } }",
            15,
            "an `otlp_grpc` exporter",
        ),
        ("[stacktap],", "[stacktap], processors: [filter],", 16, "unknown processor `filter`"),
        ("[otlp_grpc/main]", "[debug, debug]", 16, "only once"),
        ("x-tenant", "'Authorization: hunter2'", 12, "the header `Authorization`"),
        ("007", "'${env:TOKEN:hunter2}'", 12, "`TOKEN:…` is no name"),
        ("    headers:", "    tls: { ca_file: -----BEGIN hunter2 }\n    headers:", 10, "use `ca_pem`"),
        ("x-tenant", "x tenant", 12, "the header `x tenant`"),
        ("[otlp_grpc/main]", "[otlp_grpc]", 16, "unknown exporter `otlp_grpc`"),
        ("[stacktap]", "[otlp]", 16, "expected `[stacktap]`"),
        ("profiles:", "traces:", 16, "unknown pipeline `traces`"),
        (
            "group_by: thread",
            "targets: { exclude: [{ container.nmae: db }] }",
            6,
            "expected one of container.id, container.name",
        ),
        ("group_by: thread", "targets: { include: [{}] }", 6, "at least one `attribute: glob`"),
        ("group_by: thread", "targets: { include: [web] }", 6, "expected a mapping"),
        ("group_by: thread", "docker: { endpoint: /run/docker.sock }", 6, "expected `unix:///"),
        (
            "group_by: thread",
            "docker: { enabled: false }\n    targets: { exclude: [{ container.name: db }] }",
            7,
            "comes from Docker",
        ),
        ("    group_by: thread\n", "    events: [cpu]\n", 6, "duplicate"),
        ("    events: [cpu]\n", "    events: [cpu, cpu]\n", 5, "twice"),
        ("    events: [cpu]\n", "    events: ['uprobe:/bin/sh']\n", 5, "uprobe:FILE:SYMBOL"),
        ("    events: [cpu]\n", "    events: [{ event: off_cpu, every: 0 }]\n", 5, "a whole number from 1"),
        (
            "    events: [cpu]\n",
            "    events: [{ event: cpu, targets: { include: [{ name: a }] } }]\n",
            5,
            "unknown attribute",
        ),
    ] {
        for text in
            [VALID.replace(from, to), format!("\u{feff}{}", VALID.replace(from, to).replace('\n', "\r\n"))]
        {
            let message = load(text).err().unwrap_or_default();
            if !message.starts_with(&format!("stacktap.yaml:{line}:"))
                || !message.contains(expected)
                || message.contains("hunter2")
            {
                failures.push(format!("{to}: {message}"));
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(load("# nothing\n").err().unwrap().contains("the file is empty"));
    assert!(load(b"a: 1\nb: \xff\n").err().unwrap().starts_with("stacktap.yaml:2:1: expected UTF-8"));
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_damage_gives_a_configuration_or_a_place(at in 0..VALID.len(), cut in 0..20usize, insert in "[ -~\n\t]{0,6}") {
        let text = [&VALID[..at], &insert, &VALID[(at + cut).min(VALID.len())..]].concat();
        prop_assert!(load(text).err().is_none_or(|message| message.starts_with("stacktap.yaml:")));
    }
}
