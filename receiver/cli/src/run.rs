//! `stacktap run`: the agent.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, bail};
use stacktap_export::Exporter;
use stacktap_sampler::Sampler;
use stacktap_viewer::LiveViewer;
use tokio::time::{Instant, sleep_until};

use crate::config::Config;
use crate::process::{self, StopSignals};

/// From the stop signal to the exit, at most. Kubernetes and systemd allow longer.
const SHUTDOWN_TIME: Duration = Duration::from_secs(20);

pub async fn run(config: Config) -> anyhow::Result<ExitCode> {
    let mut signals = StopSignals::new()?;
    let start = |(name, options): &(String, _)| Exporter::start(name, options).with_context(|| name.clone());
    let mut exporters = config.exporters.iter().map(start).collect::<anyhow::Result<Vec<_>>>()?;
    let serve = |(name, options): &(String, _)| LiveViewer::start(options).with_context(|| name.clone());
    let viewers = config.viewers.iter().map(serve).collect::<anyhow::Result<Vec<_>>>()?;
    let viewers = || config.viewers.iter().map(|(name, _)| &**name).zip(&viewers);
    process::raise_descriptor_limit();
    let mut sampler = Sampler::start(config.sampler.clone())?;
    process::release_free_memory();
    tracing::info!(
        "sampling at {} Hz; a profile goes to {} every {:?}",
        config.sampler.kernel.frequency,
        exporters
            .iter()
            .map(Exporter::name)
            .chain(viewers().map(|(name, _)| name))
            .collect::<Vec<_>>()
            .join(" and "),
        config.sampler.interval,
    );
    viewers().for_each(|(name, viewer)| tracing::info!("{name}: the flame graph is at {}", viewer.url()));

    let mut deadline = None;
    loop {
        tokio::select! {
            profile = sampler.next() => {
                let Some(profile) = profile else { break };
                exporters.iter().for_each(|exporter| exporter.submit(&profile));
                viewers().for_each(|(_, viewer)| viewer.submit(&profile));
                drop(profile);
                tracing::debug!("{}", sampler.statistics());
                process::release_free_memory();
            }
            _ = signals.next(), if deadline.is_none() => {
                sampler.stop();
                deadline = Some(Instant::now() + SHUTDOWN_TIME);
            }
            () = sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => break,
        }
    }

    exporters.iter().for_each(Exporter::close);
    tracing::info!("stopped sampling: {}", sampler.statistics());
    for exporter in &mut exporters {
        let delivery = exporter.finish(deadline.unwrap_or(Instant::now() + SHUTDOWN_TIME)).await;
        tracing::info!("{}: exported={} dropped={}", exporter.name(), delivery.exported, delivery.dropped);
    }
    for (name, viewer) in viewers() {
        tracing::info!("{name}: exported={} dropped={}", viewer.exported(), viewer.dropped());
    }
    if deadline.is_none() {
        bail!("the sampler stopped by itself");
    }
    Ok(ExitCode::SUCCESS)
}
