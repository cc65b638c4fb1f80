//! The `service` block: which components are used.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::components::{Defined, Id, look_up};
use super::exporters::ExporterConfig;
use super::extensions::Extensions;
use super::mistake::{Mistake, Notes};
use super::processors::Processor;
use super::reader::Located;
use super::telemetry::TelemetryKeys;
use super::value::{Interval, Value, or};
use super::{Config, Pipeline};

#[derive(Deserialize)]
pub struct Service {
    pipelines: Located<BTreeMap<String, Located<PipelineKeys>>>,
    extensions: Option<Vec<Id>>,
    telemetry: Option<TelemetryKeys>,
    shutdown_timeout: Option<Value<Interval>>,
}

#[derive(Deserialize)]
struct PipelineKeys {
    receivers: Located<Vec<Value<String>>>,
    #[serde(default)]
    processors: Vec<Id>,
    exporters: Located<Vec<Id>>,
}

impl Service {
    pub fn extensions(&self) -> &[Id] {
        self.extensions.as_deref().unwrap_or_default()
    }

    /// The processors that are in a pipeline.
    pub fn used<'a>(&self, processors: &'a [Defined<Processor>]) -> Result<Vec<&'a Processor>, Mistake> {
        let mut used = Vec::new();
        for keys in self.pipelines.value.values() {
            let named = look_up(&keys.value.processors, "processor", processors)?;
            used.extend(named.into_iter().map(|defined| &defined.component));
        }
        Ok(used)
    }

    pub fn into_config(
        self,
        receiver: Defined<stacktap_sampler::Options>,
        processors: &[Defined<Processor>],
        exporters: Vec<Defined<ExporterConfig>>,
        extensions: &Extensions<'_>,
        notes: &Notes,
    ) -> Result<Config, Mistake> {
        if self.pipelines.value.is_empty() {
            return Err(Mistake::at(self.pipelines.location, "expected a `profiles` pipeline"));
        }
        let build = |(id, keys): (&String, &Located<PipelineKeys>)| match id.split('/').next() {
            Some("profiles") => keys.value.build(&receiver, processors, &exporters),
            _ => Err(Mistake::at(
                keys.location,
                format!(
                    "unknown pipeline {}, expected `profiles` or `profiles/NAME`; other signals need a Collector",
                    keys.location.quote(id)
                ),
            )),
        };
        let pipelines: Vec<_> = self.pipelines.value.iter().map(build).collect::<Result<_, _>>()?;
        let mut telemetry = self.telemetry.unwrap_or_default().build(&exporters, notes)?;
        telemetry.health_check = extensions.health_check()?;
        let if_used = |Defined { id, component: mut exporter, .. }| {
            let users = pipelines.iter().filter(|pipeline| pipeline.exporters.contains(&id)).count();
            if let ExporterConfig::Queued(options) = &mut exporter {
                options.budget.iter_mut().for_each(|budget| budget.users = users);
            }
            (users > 0).then_some((id, exporter))
        };
        Ok(Config {
            sampler: receiver.component,
            exporters: exporters.into_iter().filter_map(if_used).collect(),
            pipelines,
            telemetry,
            shutdown_timeout: or(self.shutdown_timeout, Interval(super::SHUTDOWN_TIMEOUT)).0,
            notes: Vec::new(),
        })
    }
}

impl PipelineKeys {
    fn build(
        &self,
        receiver: &Defined<stacktap_sampler::Options>,
        processors: &[Defined<Processor>],
        exporters: &[Defined<ExporterConfig>],
    ) -> Result<Pipeline, Mistake> {
        if !matches!(&self.receivers.value[..], [Value(only)] if *only == receiver.id) {
            let list = receiver.location.quote(&format!("[{}]", receiver.id));
            return Err(Mistake::at(self.receivers.location, format!("expected {list}, the only receiver")));
        }
        if self.exporters.value.is_empty() {
            return Err(Mistake::at(self.exporters.location, "expected at least one exporter"));
        }
        let processors = look_up(&self.processors, "processor", processors)?;
        let exporters = look_up(&self.exporters.value, "exporter", exporters)?;
        Ok(Pipeline {
            processors: processors.into_iter().filter_map(|defined| defined.component.step()).collect(),
            exporters: exporters.into_iter().map(|defined| defined.id.clone()).collect(),
        })
    }
}
