//! OpenTelemetry's standard variables, and what the host says of itself.

use std::time::Duration;

use stacktap_discovery::{DockerOptions, KubernetesOptions, key_value_list};
use stacktap_export::{
    Backend, ClientOptions, Compression, ExporterOptions, Pem, Protocol, SetupError, TlsOptions,
};
use stacktap_model::{Attribute, Resource, clean_text};
use stacktap_sampler::GroupBy;

use super::exporters::without_resolver;
use super::quantity::Limit;
use super::substitution::Variables;
use super::value::FromText;
use super::{Config, Direct, ExporterConfig, Pipeline, SHUTDOWN_TIMEOUT, Telemetry, default_sampler};
use crate::UsageError;

const PREFIX: &str = "OTEL_EXPORTER_OTLP_";

pub fn variable(name: &str) -> Option<String> {
    tidy(std::env::var(name).ok())
}

/// An empty variable counts as unset.
fn tidy(value: Option<String>) -> Option<String> {
    value.map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl Config {
    pub fn from_environment() -> Result<Self, UsageError> {
        let (mut sampler, mut exporters) = (default_sampler(), Vec::new());
        match client_options(&variable)? {
            Some(client) => {
                let id = if client.protocol == Protocol::Grpc { "otlp_grpc" } else { "otlp_http" };
                let options = ExporterOptions::new(backend(client, &variable));
                let options = ExporterOptions { interval: sampler.interval, ..options };
                exporters.push((id.to_owned(), ExporterConfig::Queued(Box::new(options))));
            }
            None => sampler.group_by = GroupBy::Thread,
        }
        if !has_endpoint(&variable) {
            exporters.push(("viewer".into(), ExporterConfig::Direct(Direct::Viewer(Default::default()))));
        }
        let ids = exporters.iter().map(|(id, _)| id.clone()).collect();
        Ok(Self {
            sampler,
            exporters,
            pipelines: vec![Pipeline { processors: Vec::new(), exporters: ids }],
            telemetry: Telemetry::default(),
            shutdown_timeout: SHUTDOWN_TIMEOUT,
            notes: Vec::new(),
        })
    }
}

/// For the `otlp_env` exporter, which has no default endpoint.
pub fn named_backend(variables: Variables<'_>) -> Result<Backend, UsageError> {
    let variable = |name: &str| tidy(variables(name));
    let client = client_options(&variable)?.filter(|_| has_endpoint(&variable));
    let client = client.ok_or_else(|| {
        UsageError(format!("expected a destination in {PREFIX}ENDPOINT, such as `http://localhost:4317`"))
    })?;
    Ok(backend(client, &variable))
}

fn has_endpoint(variable: Variables<'_>) -> bool {
    ["", "PROFILES_"].iter().any(|signal| variable(&format!("{PREFIX}{signal}ENDPOINT")).is_some())
}

fn backend(client: ClientOptions, variable: Variables<'_>) -> Backend {
    Backend::Otlp { client, is_whole_url: variable(&format!("{PREFIX}PROFILES_ENDPOINT")).is_some() }
}

/// Guesses the protocol. SDKs differ in their default, so settings that are shared with them often name none.
/// The usual ports show which is meant, and so does a path, which gRPC does not use.
fn likely_protocol(endpoint: &str) -> Protocol {
    let url = ["http://", "https://"].iter().find_map(|scheme| endpoint.strip_prefix(scheme));
    let (host, path) = url.map(|rest| rest.split_once('/').unwrap_or((rest, ""))).unwrap_or_default();
    let is_http = host.ends_with(":4318") || !(path.is_empty() || host.ends_with(":4317"));
    if is_http { Protocol::Http } else { Protocol::Grpc }
}

/// `None` if none of the variables is set.
fn client_options(variable: Variables<'_>) -> Result<Option<ClientOptions>, UsageError> {
    let is_any_set = std::cell::Cell::new(false);
    // The variable for profiles wins over the one for all signals.
    let get = |key: &str| {
        let found = [format!("{PREFIX}PROFILES_{key}"), format!("{PREFIX}{key}")]
            .into_iter()
            .find_map(|name| Some((variable(&name)?, name)));
        is_any_set.set(is_any_set.get() || found.is_some());
        found
    };
    let text = |key| get(key).map(|(value, _)| value);
    let path = |key| text(key).map(|path| Pem::File(path.into()));

    let protocol =
        parse(get("PROTOCOL"), "`grpc` or `http/protobuf`", |value| match &*value.to_lowercase() {
            "grpc" => Some(Protocol::Grpc),
            "http/protobuf" => Some(Protocol::Http),
            _ => None,
        })?
        .unwrap_or_else(|| likely_protocol(&text("ENDPOINT").unwrap_or_default()));
    let endpoint = match (text("ENDPOINT"), protocol) {
        (Some(endpoint), Protocol::Grpc) => without_resolver(&endpoint)
            .map_err(|problem| UsageError(format!("{PREFIX}ENDPOINT: {problem}")))?,
        (Some(url), Protocol::Http) => url,
        (None, Protocol::Grpc) => "http://localhost:4317".into(),
        (None, Protocol::Http) => "http://localhost:4318".into(),
    };
    let milliseconds = |value: &str| {
        let time = value.parse::<u32>().ok()?;
        Some(Limit((time > 0).then(|| Duration::from_millis(time.into()))).timeout())
    };
    let options = ClientOptions {
        tls: TlsOptions {
            insecure: text("INSECURE").is_some_and(|value| value.eq_ignore_ascii_case("true")),
            ca: path("CERTIFICATE"),
            cert: path("CLIENT_CERTIFICATE"),
            key: path("CLIENT_KEY"),
            ..TlsOptions::default()
        },
        headers: parse(get("HEADERS"), "`name=value,name=value`", key_value_list)?.unwrap_or_default(),
        compression: parse(get("COMPRESSION"), Compression::EXPECTED, |value| {
            Compression::from_text(&value.to_lowercase())
        })?
        .unwrap_or_default(),
        timeout: parse(get("TIMEOUT"), "a whole number of milliseconds, or 0 for no limit", milliseconds)?
            .unwrap_or(Duration::from_secs(10)),
        ..ClientOptions::new(protocol, endpoint)
    };
    options.check().map_err(|error| {
        // With a separator missing, a header's name holds its secret value.
        let error = if let SetupError::Header(_) = error { SetupError::Header("…".into()) } else { error };
        UsageError(format!("{PREFIX}*: {error}"))
    })?;
    Ok(is_any_set.get().then_some(options))
}

/// The message leaves out the value, which may be a secret.
fn parse<T>(
    variable: Option<(String, String)>,
    expected: &str,
    parse: impl Fn(&str) -> Option<T>,
) -> Result<Option<T>, UsageError> {
    variable
        .map(|(value, name)| parse(&value).ok_or_else(|| UsageError(format!("{name}: expected {expected}"))))
        .transpose()
}

/// Docker and Kubernetes are both on by default, and log nothing on a host that lacks them.
pub fn default_discovery() -> stacktap_discovery::Options {
    let endpoint = variable("DOCKER_HOST").filter(|host| host.starts_with("unix://"));
    let node_name = variable("NODE_NAME").or_else(|| variable("K8S_NODE_NAME"));
    stacktap_discovery::Options {
        docker: Some(DockerOptions { endpoints: Vec::from_iter(endpoint), labels: Vec::new() }),
        kubernetes: Some(KubernetesOptions {
            node_name,
            host_name: host_name(),
            ..KubernetesOptions::default()
        }),
        host_attributes: host_attributes(),
        ..Default::default()
    }
}

fn host_name() -> String {
    clean_text(rustix::system::uname().nodename().to_bytes())
}

/// In a container, the agent's own root has no machine id, or has the image's. The host's process 1 has the
/// host's root.
fn machine_id() -> Option<String> {
    let roots = crate::process::is_in_host_pid_namespace().then_some("/proc/1/root").into_iter().chain([""]);
    roots
        .flat_map(|root| ["etc", "var/lib/dbus"].map(|folder| format!("{root}/{folder}/machine-id")))
        .flat_map(std::fs::read)
        .map(|id| clean_text(id.trim_ascii()))
        .find(|id| !id.is_empty())
}

/// `OTEL_RESOURCE_ATTRIBUTES` wins over what is detected.
fn host_attributes() -> Vec<Attribute> {
    let given = variable("OTEL_RESOURCE_ATTRIBUTES")
        .map_or(Some(Vec::new()), |text| key_value_list(&text))
        .unwrap_or_else(|| {
            tracing::warn!("OTEL_RESOURCE_ATTRIBUTES is ignored: expected `key=value,key=value`");
            Vec::new()
        });
    let detected = [
        Some(Attribute::text("host.name", host_name())),
        machine_id().map(|id| Attribute::text("host.id", id)),
        Some(Attribute::text("host.arch", if cfg!(target_arch = "aarch64") { "arm64" } else { "amd64" })),
        Some(Attribute::text("os.type", "linux")),
    ];
    // These would describe the agent, and every profiled process has its own.
    let is_service = |key: &str| key.starts_with("service.");
    if variable("OTEL_SERVICE_NAME").is_some() || given.iter().any(|(key, _)| is_service(key)) {
        tracing::warn!(
            "the service in stacktap's own OTEL_* variables names only stacktap: set them in each profiled process"
        );
    }
    let mut host = Resource::default();
    let given = given
        .into_iter()
        .rev()
        .filter(|(key, _)| !is_service(key))
        .map(|(key, value)| Attribute::text(key, value));
    given.chain(detected.into_iter().flatten()).for_each(|attribute| host.insert(attribute));
    host.attributes
}

#[cfg(test)]
mod tests {
    use super::*;

    fn options(variables: &[(&str, &str)]) -> Result<Option<ClientOptions>, UsageError> {
        client_options(&|name| {
            variables
                .iter()
                .find(|(key, _)| name == format!("{PREFIX}{key}"))
                .map(|(_, value)| value.to_string())
        })
    }

    #[test]
    fn the_variables_are_read_as_the_specification_says() {
        assert!(options(&[]).unwrap().is_none());
        assert_eq!(options(&[("PROTOCOL", "grpc")]).unwrap().unwrap().endpoint, "http://localhost:4317");
        let http = options(&[("PROTOCOL", "http/protobuf")]).unwrap().unwrap();
        assert_eq!((http.protocol, &*http.endpoint), (Protocol::Http, "http://localhost:4318"));

        let all = [
            ("ENDPOINT", "a:1"),
            ("PROFILES_ENDPOINT", "b:2"),
            ("INSECURE", "TRUE"),
            ("TIMEOUT", "250"),
            ("HEADERS", "k=a%20b=, x = y"),
            ("COMPRESSION", "none"),
        ];
        let options = options(&all).unwrap().unwrap();
        assert_eq!(
            (&*options.endpoint, options.tls.insecure, options.timeout.as_millis(), options.compression),
            ("b:2", true, 250, Compression::None)
        );
        assert_eq!(options.headers, [("k".into(), "a b=".into()), ("x".into(), "y".into())]);
    }

    #[test]
    fn settings_that_are_shared_with_an_sdk_work() {
        let protocol = |variables: &[_]| options(variables).unwrap().unwrap().protocol;
        assert_eq!(protocol(&[("PROTOCOL", "HTTP/Protobuf")]), Protocol::Http);
        assert_eq!(protocol(&[("PROTOCOL", "GRPC"), ("ENDPOINT", "http://a:4318")]), Protocol::Grpc);
        for endpoint in ["http://a:4318", "https://a:4318/", "https://gateway.example/otlp"] {
            assert_eq!(protocol(&[("ENDPOINT", endpoint)]), Protocol::Http, "{endpoint}");
        }
        for endpoint in ["http://a:4317", "http://a:4317/x", "https://a/", "a:1", "unix:///a/b", "dns:///a:1"]
        {
            assert_eq!(protocol(&[("ENDPOINT", endpoint)]), Protocol::Grpc, "{endpoint}");
        }
        assert_eq!(options(&[("TIMEOUT", "0")]).unwrap().unwrap().timeout, Limit(None).timeout());
    }

    #[test]
    fn a_bad_variable_is_named_but_not_quoted() {
        for (key, value) in [("PROTOCOL", "http/json"), ("TIMEOUT", "10s"), ("HEADERS", "hunter2")] {
            let message = options(&[(key, value)]).err().unwrap().0;
            assert!(
                message.starts_with(&format!("{PREFIX}{key}: expected")) && !message.contains(value),
                "{message}"
            );
        }
        let message = options(&[("HEADERS", "authorization Basic hunter2==")]).err().unwrap().0;
        assert!(message.contains("the header") && !message.contains("hunter2"), "{message}");
    }
}
