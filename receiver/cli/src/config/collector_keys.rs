//! The Collector's keys that stacktap has no setting for, in the blocks that both have.
//! They are those of the Collector v0.165, with some that earlier releases had.

use Treatment::{Ignored, Refused, RefusedUnless, Silent};

use super::mistake::Mistake;
use super::reader::Reader;
use super::yaml::Entry;

#[derive(Clone, Copy)]
enum Treatment {
    /// The key is ignored without a message: it changes nothing that a user would miss, or its whole block is
    /// already logged.
    Silent,
    /// The key is ignored, and this reason is logged.
    Ignored(&'static str),
    /// The key is refused with this reason and alternative, unless its value is empty or off.
    Refused(&'static str),
    /// The same, unless its value is a list of only these words.
    RefusedUnless(&'static [&'static str], &'static str),
}

const TO_STANDARD_ERROR: Treatment = RefusedUnless(
    &["stderr", "stdout"],
    "stacktap logs to standard error: redirect that, or use the `file` exporter for profiles",
);
const OWN_LOG: Treatment =
    Ignored("stacktap's log has a fixed form, and holds back repeated warnings by itself");

/// Each row has a block, named after its struct or its type of component, then keys in that block, then their
/// treatment. Dots lead to nested keys, and `*` is any key.
#[rustfmt::skip]
const KEYS: &[(&str, &str, Treatment)] = &[
    ("document", "connectors", Refused("stacktap has no connectors: send the profiles to a Collector that has them")),

    ("Server", "auth.authenticator",
        Refused("stacktap runs no authentication extensions: put the credentials in `headers` or `basic_auth`, \
                 with `${env:NAME}` or `${file:PATH}`, or send through a Collector that has the extension")),
    ("Server", "middlewares dialer_middleware cookies.enabled",
        Refused("stacktap has no middleware and keeps no cookies: use `headers`, or send through a Collector")),
    ("Server", "authority",
        Refused("the authority is always the endpoint's: for the certificate's name use `tls.server_name_override`")),
    ("Server", "balancer_name read_buffer_size write_buffer_size wait_for_ready keepalive.time keepalive.timeout \
                keepalive.permit_without_stream keepalive.enabled keepalive.idle_conn_timeout keepalive.max_idle_conns \
                keepalive.max_idle_conns_per_host idle_conn_timeout max_idle_conns max_idle_conns_per_host \
                max_conns_per_host disable_keep_alives force_attempt_http2 http2_read_idle_timeout http2_ping_timeout",
        Ignored("stacktap opens, keeps and renews its connections by itself")),
    ("Server", "compression_params.level", Ignored("stacktap compresses at a fixed level")),
    ("Server", "user_agent", Ignored("the user agent is always stacktap's")),
    ("Server", "traces_endpoint logs_endpoint metrics_endpoint",
        Ignored("stacktap sends no traces or logs, and its own metrics go to `endpoint`")),

    ("Tls", "reload_interval", Refused("certificates are read at the start and on SIGHUP: send that when they change")),
    ("Tls", "cipher_suites include_insecure_cipher_suites curve_preferences",
        Refused("stacktap offers a fixed set of modern ciphers and curves: restrict them on the server")),
    ("Tls", "tpm.enabled", Refused("stacktap cannot use a key in a TPM: give `key_file`, or send through a Collector")),
    ("Tls", "tpm.path tpm.auth tpm.owner_auth", Silent),

    ("BatchKeys", "min_size max_size sizer partition",
        Ignored("a request is bounded by `flush_timeout` and by `max_request_bytes`")),
    ("SendingQueue", "block_on_overflow blocking wait_for_result",
        Refused("sampling cannot wait for a server, so a full queue drops its oldest: use `storage` to keep more")),

    ("File", "append flush_interval",
        Ignored("stacktap writes each batch at once, and rotates a file that it finds at the start")),
    ("File", "compression compression_params.level encoding",
        Refused("stacktap writes each format in one way: `format: pprof` is compressed")),
    ("File", "group_by.enabled", Refused("an exporter writes one file: give each its own pipeline, with a `filter`")),
    ("File", "create_directory", Refused("stacktap makes no folder for this file: make it beforehand")),
    ("File", "group_by.resource_attribute group_by.max_open_files directory_permissions", Silent),
    ("Rotation", "localtime", Ignored("rotated files are numbered, not dated")),

    ("Debug", "sampling_initial sampling_thereafter use_internal_logger sending_queue",
        Ignored("the `debug` exporter logs every batch at once")),
    ("Debug", "output_paths", TO_STANDARD_ERROR),

    ("batch", "timeout send_batch_size send_batch_max_size metadata_keys metadata_cardinality_limit", Silent),
    ("MemoryLimiter", "check_interval spike_limit_mib spike_limit_percentage garbage_collector \
                       min_gc_interval_when_soft_limited min_gc_interval_when_hard_limited \
                       max_gc_interval_when_soft_limited max_gc_interval_when_hard_limited",
        Ignored("stacktap counts its memory as it takes it, and keeps a reserve by itself")),
    ("k8s_attributes", "auth_type passthrough filter.node filter.node_from_env_var pod_association exclude \
                        extract.metadata extract.deployment_name_from_replicaset extract.otel_annotations \
                        wait_for_metadata wait_for_metadata_timeout filter.namespace filter.fields filter.labels", Silent),
    ("k8s_attributes", "extract.labels extract.annotations",
        Refused("stacktap's receiver adds those: list them in its `kubernetes.labels` or `kubernetes.annotations`")),
    ("resource_detection", "timeout override system docker refresh_interval", Silent),
    ("resource_detection", "detectors", RefusedUnless(&["env", "system", "docker"],
        "stacktap detects only `env`, `system` and `docker`: put the rest in OTEL_RESOURCE_ATTRIBUTES")),
    ("Change", "from_attribute from_context pattern converted_type default_value",
        Refused("stacktap sets fixed values only: give a `value`, or make this change in a Collector")),
    ("FilterKeys", "error_mode", Ignored("a glob cannot fail")),
    ("FilterKeys", "profiles profile_conditions traces trace_conditions metrics metric_conditions logs log_conditions spans",
        Refused("stacktap has no OTTL: write `attribute: glob` pairs under `include` or `exclude`")),

    ("HealthCheck", "tls auth cors",
        Refused("the health check is plain HTTP, and tells nothing else: remove this, or put a proxy before it")),
    ("HealthCheck", "response_body.healthy response_body.unhealthy",
        Refused("the answer's text is fixed: go by its status, 200 or 503")),
    ("HealthCheck", "check_collector_pipeline.enabled",
        Refused("stacktap's health does not depend on a backend: alert on its metrics instead")),
    ("HealthCheck", "check_collector_pipeline.interval check_collector_pipeline.exporter_failure_threshold", Silent),
    ("FileStorage", "timeout compaction fsync create_directory directory_permissions recreate",
        Ignored("the disk queue makes its own folder, and has a file for each request")),
    ("pprof", "endpoint block_profile_fraction mutex_profile_fraction save_to_file", Silent),
    ("zpages", "endpoint expvar.enabled", Silent),
    ("memory_ballast", "size_mib size_in_percentage", Silent),
    ("authenticator", "*", Silent),

    ("TelemetryKeys", "traces.level traces.propagators", Ignored("stacktap makes no traces of its own")),
    ("TelemetryKeys", "traces.processors", Refused("stacktap makes no traces of its own: remove this")),
    ("TelemetryKeys", "resource",
        Ignored("stacktap's metrics have the host's attributes, and those of OTEL_RESOURCE_ATTRIBUTES")),
    ("Logs", "development disable_caller disable_stacktrace disable_zap_resource initial_fields sampling.enabled \
              sampling.tick sampling.initial sampling.thereafter", OWN_LOG),
    ("Logs", "output_paths error_output_paths", TO_STANDARD_ERROR),
    ("Logs", "processors", Refused("stacktap does not export its log: collect it from standard error")),
    ("Metrics", "address", Refused("the Collector has dropped it too: use `telemetry.endpoint`")),
    ("Metrics", "views", Refused("stacktap's metrics are fixed: drop those that you do not want where they are collected")),
    ("MetricReader", "periodic", Refused("stacktap pushes its metrics through exporters: name them in `metrics.exporters`")),
    ("Prometheus", "without_scope_info without_type_suffix without_units with_resource_constant_labels translation_strategy",
        Ignored("stacktap's metrics have fixed names and labels")),
];

/// Accepts or refuses an entry of `block` that has none of stacktap's `own` keys.
pub fn check(block: &str, own: &[&str], entry: &Entry, reader: Reader<'_>) -> Result<(), Mistake> {
    let rows = KEYS.iter().filter(|(name, ..)| *name == block);
    let known =
        rows.flat_map(|&(_, keys, treatment)| keys.split_whitespace().map(move |key| (key, treatment)));
    check_among(&known.collect::<Vec<_>>(), own, &entry.key, entry, reader)
}

/// `top` is the block's own key that `entry` is, or is nested in.
fn check_among(
    known: &[(&'static str, Treatment)],
    own: &[&str],
    top: &str,
    entry: &Entry,
    reader: Reader<'_>,
) -> Result<(), Mistake> {
    let value = reader.inside(&entry.value);
    let refuse = |reason| Err(Mistake::at(entry.location, format!("cannot honour `{top}`: {reason}")));
    let is_one_of =
        |words: &[&str], value: Reader<'_>| value.text().is_some_and(|text| words.contains(&text));
    if let Some(&(_, treatment)) = known.iter().find(|(key, _)| *key == entry.key || *key == "*") {
        return match treatment {
            Silent => Ok(()),
            Ignored(reason) => {
                reader.notes.ignore(entry.location, top, reason);
                Ok(())
            }
            Refused(_) if is_one_of(&["", "false", "False", "FALSE", "0", "0s"], value) => Ok(()),
            Refused(_) if value.items().is_ok_and(<[_]>::is_empty) => Ok(()),
            Refused(_) if value.entries().is_ok_and(<[_]>::is_empty) => Ok(()),
            RefusedUnless(words, _)
                if value.items()?.iter().all(|item| is_one_of(words, value.inside(item))) =>
            {
                Ok(())
            }
            Refused(reason) | RefusedUnless(_, reason) => refuse(reason),
        };
    }
    let below = |&(path, treatment): &(&'static str, Treatment)| {
        path.split_once('.').filter(|(first, _)| *first == entry.key).map(|(_, rest)| (rest, treatment))
    };
    let inner: Vec<_> = known.iter().filter_map(below).collect();
    if inner.is_empty() {
        let mut theirs: Vec<_> = known.iter().filter_map(|(path, _)| path.split('.').next()).collect();
        theirs.dedup();
        return Err(Mistake::unknown(
            "key",
            &entry.key,
            entry.location,
            if own.is_empty() { &theirs } else { own },
        ));
    }
    value.entries()?.iter().try_for_each(|entry| check_among(&inner, &[], top, entry, reader))
}
