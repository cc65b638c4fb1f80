//! `service.telemetry`: the agent's own log, probes and metrics.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use serde::Deserialize;
use stacktap_export::{Backend, ClientOptions};
use tracing::level_filters::LevelFilter;

use super::components::{Defined, Id, look_up};
use super::exporters::ExporterConfig;
use super::extensions::HealthCheckOptions;
use super::mistake::{Mistake, Notes};
use super::quantity::{Listen, Port};
use super::reader::Located;
use super::value::{Interval, Value, choice, or};

#[derive(Default, Deserialize)]
pub struct TelemetryKeys {
    endpoint: Option<Value<Listen>>,
    logs: Option<Logs>,
    metrics: Option<Metrics>,
}

#[derive(Default, Deserialize)]
struct Logs {
    level: Option<Value<LevelFilter>>,
    encoding: Option<Value<LogEncoding>>,
}

#[derive(Default, Deserialize)]
struct Metrics {
    exporters: Option<Vec<Id>>,
    interval: Option<Value<Interval>>,
    ebpf_run_time: Option<Value<bool>>,
    level: Option<Located<Value<MetricLevel>>>,
    readers: Option<Vec<Located<MetricReader>>>,
}

/// The Collector's way to say where its metrics are served.
#[derive(Deserialize)]
struct MetricReader {
    pull: Pull,
}

#[derive(Deserialize)]
struct Pull {
    exporter: PullExporter,
}

#[derive(Deserialize)]
struct PullExporter {
    prometheus: Prometheus,
}

#[derive(Deserialize)]
struct Prometheus {
    host: Value<IpAddr>,
    port: Value<Port>,
}

enum MetricLevel {
    None,
    Any,
}

choice!(
    MetricLevel,
    in any case,
    "`none`, `basic`, `normal` or `detailed`",
    "none" => Self::None,
    "basic" | "normal" | "detailed" => Self::Any
);

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LogEncoding {
    Text,
    Json,
}

choice!(LogEncoding, "`text` or `json`", "text" | "console" => Self::Text, "json" => Self::Json);
choice!(
    LevelFilter,
    in any case,
    "`error`, `warn`, `info` or `debug`",
    "error" => Self::ERROR,
    "warn" | "warning" => Self::WARN,
    "info" => Self::INFO,
    "debug" => Self::DEBUG
);

#[derive(Clone)]
pub struct Telemetry {
    pub endpoint: Option<SocketAddr>,
    /// The user chose it, so the agent does not start without it.
    pub is_endpoint_required: bool,
    pub health_check: Option<HealthCheckOptions>,
    pub log_level: Option<LevelFilter>,
    pub log_encoding: Option<LogEncoding>,
    /// Each with the id of its exporter.
    pub metric_servers: Vec<(String, ClientOptions)>,
    pub metric_interval: Duration,
    pub ebpf_run_time: bool,
}

impl Default for Telemetry {
    fn default() -> Self {
        Self {
            endpoint: Some((Ipv4Addr::LOCALHOST, 13190).into()),
            is_endpoint_required: false,
            health_check: None,
            log_level: None,
            log_encoding: None,
            metric_servers: Vec::new(),
            metric_interval: Duration::from_secs(60),
            ebpf_run_time: false,
        }
    }
}

impl TelemetryKeys {
    pub fn build(self, exporters: &[Defined<ExporterConfig>], notes: &Notes) -> Result<Telemetry, Mistake> {
        let (logs, metrics) = (self.logs.unwrap_or_default(), self.metrics.unwrap_or_default());
        let endpoint = metrics.endpoint(self.endpoint.map(|endpoint| endpoint.0), notes)?;
        let (ids, default) = (metrics.exporters.unwrap_or_default(), Telemetry::default());
        let server = |(exporter, given): (&Defined<_>, &Id)| {
            if let ExporterConfig::Queued(options) = &exporter.component
                && let Backend::Otlp { client, is_whole_url: false } = &options.backend
            {
                return Ok((exporter.id.clone(), client.clone()));
            }
            Err(Mistake::at(
                given.location,
                "expected an `otlp_grpc` exporter, or `otlp_http` without `profiles_endpoint`",
            ))
        };
        Ok(Telemetry {
            is_endpoint_required: endpoint.is_some(),
            endpoint: endpoint.map_or(default.endpoint, |endpoint| endpoint.0),
            health_check: None,
            log_level: logs.level.map(|level| level.0),
            log_encoding: logs.encoding.map(|encoding| encoding.0),
            metric_servers: look_up(&ids, "exporter", exporters)?
                .into_iter()
                .zip(&ids)
                .map(server)
                .collect::<Result<_, _>>()?,
            metric_interval: or(metrics.interval, Interval(default.metric_interval)).0,
            ebpf_run_time: or(metrics.ebpf_run_time, false),
        })
    }
}

impl Metrics {
    /// `own` is `telemetry.endpoint`. `None` if the file does not say.
    fn endpoint(&self, own: Option<Listen>, notes: &Notes) -> Result<Option<Listen>, Mistake> {
        match &self.level {
            Some(Located { value: Value(MetricLevel::None), .. }) => return Ok(own.or(Some(Listen(None)))),
            Some(level) => notes.ignore(level.location, "level", "stacktap has one set of metrics"),
            None => {}
        }
        self.readers.iter().flatten().try_fold(own, |earlier, reader| {
            let Prometheus { host: Value(host), port: Value(port) } = &reader.value.pull.exporter.prometheus;
            match earlier {
                None => Ok(Some(Listen(Some((*host, port.0).into())))),
                Some(_) => Err(Mistake::at(
                    reader.location,
                    "expected one address for the metrics: `telemetry.endpoint`, or one reader",
                )),
            }
        })
    }
}
