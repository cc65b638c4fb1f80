//! Hands each profile through every pipeline's processors to its exporters.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::Context;
use stacktap_export::{Delivery, DropReason, Exporter, Prepared};
use stacktap_model::Profile;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::config::{Config, Direct, ExporterConfig, Pipeline};
use crate::direct::DirectExporter;

enum Output {
    Queued(Box<Exporter>),
    Direct(Direct, DirectExporter, Delivery),
}

/// What a configuration does to the exporter of one id.
enum Change {
    Keep,
    Reconfigure(Prepared),
    Start(Prepared),
    StartDirect(Direct, DirectExporter),
}

pub struct Plan(Vec<(String, Change)>);

#[derive(Default)]
pub struct Pipelines {
    pipelines: Vec<Pipeline>,
    outputs: BTreeMap<String, Output>,
    /// Exporters that are sending what they still hold.
    ending: JoinSet<()>,
}

impl Pipelines {
    /// Does all that can fail, and leaves what is running alone.
    pub fn plan(&self, config: &Config) -> anyhow::Result<Plan> {
        // A viewer under a new id succeeds one that is removed, which still holds its port and its history.
        let is_removed = |id: &String| config.exporters.iter().all(|(kept, _)| kept != id);
        let mut removed_viewers = self.outputs.iter().filter_map(|(id, output)| match output {
            Output::Direct(Direct::Viewer(_), viewer, _) if is_removed(id) => Some(viewer),
            _ => None,
        });
        let mut change = |id: &str, exporter: &ExporterConfig| {
            anyhow::Ok(match (exporter, self.outputs.get(id)) {
                (ExporterConfig::Queued(options), Some(Output::Queued(running))) => {
                    let prepared = Prepared::new(id, options, Some(running))?;
                    if prepared.continues(running) {
                        Change::Reconfigure(prepared)
                    } else {
                        Change::Start(prepared)
                    }
                }
                (ExporterConfig::Queued(options), _) => Change::Start(Prepared::new(id, options, None)?),
                (ExporterConfig::Direct(new), Some(Output::Direct(old, ..))) if new == old => Change::Keep,
                (ExporterConfig::Direct(new), Some(Output::Direct(_, running, _))) => {
                    Change::StartDirect(new.clone(), DirectExporter::start(new, Some(running))?)
                }
                (ExporterConfig::Direct(new @ Direct::Viewer(_)), _) => {
                    Change::StartDirect(new.clone(), DirectExporter::start(new, removed_viewers.next())?)
                }
                (ExporterConfig::Direct(new), _) => {
                    Change::StartDirect(new.clone(), DirectExporter::start(new, None)?)
                }
            })
        };
        let changes = config.exporters.iter();
        let changes =
            changes.map(|(id, exporter)| Ok((id.clone(), change(id, exporter).with_context(|| id.clone())?)));
        changes.collect::<anyhow::Result<_>>().map(Plan)
    }

    pub fn apply(&mut self, Plan(changes): Plan, config: &Config) {
        let mut old = std::mem::take(&mut self.outputs);
        for (id, change) in changes {
            let output = match change {
                Change::Keep => old.remove(&id),
                Change::Reconfigure(prepared) => {
                    if let Some(Output::Queued(exporter)) = old.get_mut(&id) {
                        exporter.reconfigure(prepared);
                    }
                    old.remove(&id)
                }
                Change::Start(prepared) => Some(Output::Queued(Exporter::start(prepared).into())),
                Change::StartDirect(config, exporter) => {
                    exporter.announce(&id);
                    let kept = match old.get(&id) {
                        Some(&Output::Direct(.., delivery)) => old.remove(&id).map(|_| delivery),
                        _ => None,
                    };
                    Some(Output::Direct(config, exporter, kept.unwrap_or_default()))
                }
            };
            self.outputs.extend(output.map(|output| (id, output)));
        }
        self.pipelines = config.pipelines.clone();
        while self.ending.try_join_next().is_some() {}
        self.end(old, Instant::now() + config.shutdown_timeout);
    }

    pub fn submit(&mut self, whole: &Profile) {
        for pipeline in &self.pipelines {
            let mut profile = Cow::Borrowed(whole);
            pipeline.processors.iter().for_each(|processor| processor.apply(&mut profile));
            let filtered = (whole.samples.len() - profile.samples.len()) as u64;
            for id in &pipeline.exporters {
                match self.outputs.get_mut(id) {
                    Some(Output::Queued(exporter)) => exporter.submit(&profile, filtered),
                    Some(Output::Direct(_, exporter, delivery)) => {
                        exporter.submit(&profile, delivery);
                        delivery.received += whole.samples.len() as u64;
                        delivery.count_drop(DropReason::Filtered, filtered);
                    }
                    None => {}
                }
            }
        }
    }

    pub fn deliveries(&self) -> Vec<(&str, Delivery)> {
        let delivery = |output: &Output| match output {
            Output::Queued(exporter) => exporter.delivery(),
            Output::Direct(.., delivery) => *delivery,
        };
        self.outputs.iter().map(|(id, output)| (&**id, delivery(output))).collect()
    }

    fn end(&mut self, outputs: BTreeMap<String, Output>, deadline: Instant) {
        for (id, output) in outputs {
            match output {
                Output::Queued(mut exporter) => {
                    self.ending.spawn(async move { report(&id, exporter.finish(deadline).await) });
                }
                Output::Direct(.., delivery) => report(&id, delivery),
            }
        }
    }

    /// Flushes every exporter, all at the same time.
    pub async fn finish(&mut self, deadline: Instant) {
        let flushes = self.outputs.values_mut().map(async |output| match output {
            Output::Queued(exporter) => _ = exporter.finish(deadline).await,
            Output::Direct(_, exporter, _) => _ = tokio::time::timeout_at(deadline, exporter.flush()).await,
        });
        futures_util::future::join_all(flushes).await;
        while let Ok(Some(_)) = tokio::time::timeout_at(deadline, self.ending.join_next()).await {}
        self.deliveries().into_iter().for_each(|(id, delivery)| report(id, delivery));
    }
}

fn report(id: &str, delivery: Delivery) {
    tracing::info!("{id}: {delivery}");
}
