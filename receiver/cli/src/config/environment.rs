//! OpenTelemetry's standard variables, and what the host says of itself.

use std::time::Duration;

use stacktap_discovery::{DockerOptions, KubernetesOptions, key_value_list};
use stacktap_export::{Backend, ClientOptions, Compression, ExporterOptions, Pem, Protocol, TlsOptions};
use stacktap_model::{Attribute, Resource, clean_text};
use stacktap_sampler::GroupBy;

use super::value::FromText;
use super::{Config, Direct, ExporterConfig, Pipeline, SHUTDOWN_TIMEOUT, Telemetry, default_sampler};
use crate::UsageError;

const PREFIX: &str = "OTEL_EXPORTER_OTLP_";

/// An empty variable counts as unset.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl Config {
    pub fn from_environment() -> Result<Self, UsageError> {
        let mut sampler = default_sampler();
        let exporters: Vec<(String, _)> = match client_options(&variable)? {
            Some(client) => {
                let id = if client.protocol == Protocol::Grpc { "otlp_grpc" } else { "otlp_http" };
                let is_whole_url = variable(&format!("{PREFIX}PROFILES_ENDPOINT")).is_some();
                let options = ExporterOptions::new(Backend::Otlp { client, is_whole_url });
                let options = ExporterOptions { spread: sampler.interval, ..options };
                let has_endpoint = ["", "PROFILES_"]
                    .iter()
                    .any(|signal| variable(&format!("{PREFIX}{signal}ENDPOINT")).is_some());
                let viewer = (!has_endpoint)
                    .then(|| ("viewer".into(), ExporterConfig::Direct(Direct::Viewer(Default::default()))));
                [(id.into(), ExporterConfig::Queued(Box::new(options)))].into_iter().chain(viewer).collect()
            }
            None => {
                sampler.group_by = GroupBy::Thread;
                let both = [("debug", Direct::Debug), ("viewer", Direct::Viewer(Default::default()))];
                both.map(|(id, direct)| (id.into(), ExporterConfig::Direct(direct))).into()
            }
        };
        let ids = exporters.iter().map(|(id, _)| id.clone()).collect();
        Ok(Self {
            sampler,
            exporters,
            pipelines: vec![Pipeline { processors: Vec::new(), exporters: ids }],
            telemetry: Telemetry::default(),
            shutdown_timeout: SHUTDOWN_TIMEOUT,
        })
    }
}

/// `None` if none of the variables is set.
fn client_options(variable: &impl Fn(&str) -> Option<String>) -> Result<Option<ClientOptions>, UsageError> {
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

    let protocol = parse(get("PROTOCOL"), "`grpc` or `http/protobuf`", |value| match value {
        "grpc" => Some(Protocol::Grpc),
        "http/protobuf" => Some(Protocol::Http),
        _ => None,
    })?
    .unwrap_or(Protocol::Grpc);
    let port = if protocol == Protocol::Grpc { 4317 } else { 4318 };
    let milliseconds = |value: &str| {
        value.parse::<u32>().ok().filter(|&time| time > 0).map(|time| Duration::from_millis(time.into()))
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
        timeout: parse(get("TIMEOUT"), "a whole number of milliseconds, above zero", milliseconds)?
            .unwrap_or(Duration::from_secs(10)),
        ..ClientOptions::new(protocol, text("ENDPOINT").unwrap_or(format!("http://localhost:{port}")))
    };
    options.check().map_err(|error| UsageError(format!("{PREFIX}*: {error}")))?;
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

/// Both sources are on, and stay silent where they do not exist.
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

/// `OTEL_RESOURCE_ATTRIBUTES` wins over what is detected.
fn host_attributes() -> Vec<Attribute> {
    let given = variable("OTEL_RESOURCE_ATTRIBUTES")
        .map_or(Some(Vec::new()), |text| key_value_list(&text))
        .unwrap_or_else(|| {
            tracing::warn!("OTEL_RESOURCE_ATTRIBUTES is ignored: expected `key=value,key=value`");
            Vec::new()
        });
    let machine_id = ["/etc/machine-id", "/var/lib/dbus/machine-id"]
        .into_iter()
        .flat_map(std::fs::read)
        .find(|id| !id.trim_ascii().is_empty());
    let detected = [
        Some(Attribute::text("host.name", host_name())),
        machine_id.map(|id| Attribute::text("host.id", clean_text(id.trim_ascii()))),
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
    fn a_bad_variable_is_named_but_not_quoted() {
        for (key, value) in [("PROTOCOL", "http/json"), ("TIMEOUT", "10s"), ("HEADERS", "hunter2")] {
            let message = options(&[(key, value)]).err().unwrap().0;
            assert!(
                message.starts_with(&format!("{PREFIX}{key}: expected")) && !message.contains(value),
                "{message}"
            );
        }
    }
}
