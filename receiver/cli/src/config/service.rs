//! The `service` block: which components are used, and the agent's own telemetry.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use serde::Deserialize;
use serde_saphyr::Spanned;
use stacktap_export::{Backend, ClientOptions, Processor};
use tracing::level_filters::LevelFilter;

use super::exporters::ExporterConfig;
use super::file::Mistake;
use super::quantity::Listen;
use super::value::{Interval, Value, choice, or};
use super::{Config, Pipeline};

type Ids = Vec<Spanned<Value<String>>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Service {
    pipelines: Spanned<BTreeMap<String, Spanned<PipelineKeys>>>,
    telemetry: Option<TelemetryKeys>,
    shutdown_timeout: Option<Value<Interval>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct PipelineKeys {
    receivers: Spanned<Vec<Value<String>>>,
    processors: Option<Ids>,
    exporters: Spanned<Ids>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct TelemetryKeys {
    endpoint: Option<Value<Listen>>,
    logs: Option<Logs>,
    metrics: Option<Metrics>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Logs {
    level: Option<Value<LevelFilter>>,
    encoding: Option<Value<LogEncoding>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Metrics {
    exporters: Option<Ids>,
    interval: Option<Value<Interval>>,
    ebpf_run_time: Option<Value<bool>>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LogEncoding {
    Text,
    Json,
}

choice!(LogEncoding, "`text` or `json`", "text" | "console" => Self::Text, "json" => Self::Json);
choice!(
    LevelFilter,
    "`error`, `warn`, `info` or `debug`",
    "error" | "ERROR" => Self::ERROR,
    "warn" | "WARN" => Self::WARN,
    "info" | "INFO" => Self::INFO,
    "debug" | "DEBUG" => Self::DEBUG
);

#[derive(Clone)]
pub struct Telemetry {
    pub endpoint: Option<SocketAddr>,
    /// The user chose it, so the agent does not start without it.
    pub is_endpoint_required: bool,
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
            log_level: None,
            log_encoding: None,
            metric_servers: Vec::new(),
            metric_interval: Duration::from_secs(60),
            ebpf_run_time: false,
        }
    }
}

/// The components that these ids name, in their order.
fn look_up<'a, T>(
    ids: &Ids,
    block: &str,
    defined: &'a [(String, T)],
) -> Result<Vec<&'a (String, T)>, Mistake> {
    let find = |(index, Spanned { value: Value(id), referenced, .. }): (usize, &Spanned<Value<String>>)| {
        if ids[..index].iter().any(|earlier| earlier.value.0 == *id) {
            return Err(Mistake::at(*referenced, format!("expected `{id}` only once in this list")));
        }
        defined.iter().find(|(known, _)| known == id).ok_or_else(|| {
            let known = defined.iter().map(|(id, _)| &**id).collect::<Vec<_>>().join(", ");
            Mistake::at(
                *referenced,
                format!("unknown {block} `{id}`, expected one under `{block}s`: {known}"),
            )
        })
    };
    ids.iter().enumerate().map(find).collect()
}

impl Service {
    pub fn into_config(
        self,
        sampler: stacktap_sampler::Options,
        processors: &[(String, Processor)],
        mut exporters: Vec<(String, ExporterConfig)>,
    ) -> Result<Config, Mistake> {
        if self.pipelines.value.is_empty() {
            return Err(Mistake::at(self.pipelines.referenced, "expected a `profiles` pipeline"));
        }
        let build = |(id, keys): (&String, &Spanned<PipelineKeys>)| match id.split('/').next() {
            Some("profiles") => keys.value.build(processors, &exporters),
            _ => Err(Mistake::at(
                keys.referenced,
                format!("unknown pipeline `{id}`, expected `profiles` or `profiles/NAME`"),
            )),
        };
        let pipelines: Vec<_> = self.pipelines.value.iter().map(build).collect::<Result<_, _>>()?;
        let telemetry = self.telemetry.unwrap_or_default().build(&exporters)?;
        exporters.retain_mut(|(id, exporter)| {
            let users = pipelines.iter().filter(|pipeline| pipeline.exporters.contains(id)).count();
            if let ExporterConfig::Queued(options) = exporter {
                options.budget.iter_mut().for_each(|budget| budget.users = users);
            }
            users > 0
        });
        let shutdown_timeout = or(self.shutdown_timeout, Interval(super::SHUTDOWN_TIMEOUT)).0;
        Ok(Config { sampler, exporters, pipelines, telemetry, shutdown_timeout })
    }
}

impl PipelineKeys {
    fn build(
        &self,
        processors: &[(String, Processor)],
        exporters: &[(String, ExporterConfig)],
    ) -> Result<Pipeline, Mistake> {
        if !matches!(&self.receivers.value[..], [Value(only)] if only == "stacktap") {
            return Err(Mistake::at(self.receivers.referenced, "expected `[stacktap]`, the only receiver"));
        }
        if self.exporters.value.is_empty() {
            return Err(Mistake::at(self.exporters.referenced, "expected at least one exporter"));
        }
        let processors = look_up(self.processors.as_ref().unwrap_or(&Vec::new()), "processor", processors)?;
        let exporters = look_up(&self.exporters.value, "exporter", exporters)?;
        Ok(Pipeline {
            processors: processors.into_iter().map(|(_, processor)| processor.clone()).collect(),
            exporters: exporters.into_iter().map(|(id, _)| id.clone()).collect(),
        })
    }
}

impl TelemetryKeys {
    fn build(self, exporters: &[(String, ExporterConfig)]) -> Result<Telemetry, Mistake> {
        let (logs, metrics) = (self.logs.unwrap_or_default(), self.metrics.unwrap_or_default());
        let (ids, default) = (metrics.exporters.unwrap_or_default(), Telemetry::default());
        let server = |((id, exporter), given): (&(String, _), &Spanned<_>)| {
            if let ExporterConfig::Queued(options) = exporter
                && let Backend::Otlp { client, is_whole_url: false } = &options.backend
            {
                return Ok((id.clone(), client.clone()));
            }
            Err(Mistake::at(
                given.referenced,
                "expected an `otlp_grpc` exporter, or `otlp_http` without `profiles_endpoint`",
            ))
        };
        Ok(Telemetry {
            is_endpoint_required: self.endpoint.is_some(),
            endpoint: or(self.endpoint, Listen(default.endpoint)).0,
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
