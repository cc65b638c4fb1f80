//! `stacktap run`: the agent.

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::bail;
use stacktap_discovery::Handover;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use crate::config::{Config, ExporterConfig};
use crate::health::{Health, Question};
use crate::pipelines::Pipelines;
use crate::process::{self, StopSignals};
use crate::sampling::{Sampling, Started};
use crate::{UsageError, logging};

/// The agent counts as stuck when it has made no batch for three intervals plus this time. Naming can be slow
/// on a starved host.
const STALL_MARGIN: Duration = Duration::from_secs(120);
/// The memory that a sampler takes while it reads the kernel's types and has its programs verified.
const LOADING_BYTES: usize = 26 << 20;

/// Where the configuration comes from.
#[derive(Clone)]
pub enum Source {
    User { path: Option<PathBuf>, allow_unsafe_kernel: bool },
    Collector { block: String, socket: String },
}

impl Source {
    fn read(&self) -> Result<Config, UsageError> {
        match self {
            Self::User { path, allow_unsafe_kernel } => {
                let mut config = path.as_deref().map_or_else(Config::from_environment, Config::from_file)?;
                config.sampler.kernel.allow_unsafe_kernel |= allow_unsafe_kernel;
                Ok(config)
            }
            Self::Collector { block, socket } => Config::from_block(block, socket),
        }
    }
}

/// A configuration that has been read again, with its sampler if it needs a new one.
type Reread = anyhow::Result<(Config, Option<Started>)>;

struct Agent {
    sampling: Sampling,
    pipelines: Pipelines,
    health: Health,
    shutdown_timeout: Duration,
    last_profile: Instant,
    /// Set by the stop signal.
    deadline: Option<Instant>,
}

pub async fn run(source: Source) -> anyhow::Result<ExitCode> {
    let (mut stop, mut hang_up) = (StopSignals::new()?, signal(SignalKind::hangup())?);
    stacktap_sampler::raise_priority(stacktap_sampler::Urgency::Delivering);
    let mut agent = Agent::start(source.read()?).await?;
    if let Source::Collector { .. } = source {
        crate::collector::report_ready()?;
    }
    let mut rereading = JoinSet::new();
    loop {
        let is_running = agent.deadline.is_none();
        let may_reload = is_running && rereading.is_empty() && !agent.sampling.is_handing_over();
        tokio::select! {
            profile = agent.sampling.next() => {
                let Some(profile) = profile else { break };
                agent.take(profile);
            }
            question = agent.health.next_question() => agent.answer(question),
            _ = hang_up.recv(), if may_reload => {
                let sampling = &agent.sampling;
                rereading.spawn(reread(source.clone(), sampling.same_options(), sampling.next_handover()));
            }
            Some(reread) = rereading.join_next(), if is_running => {
                agent.reload(reread.unwrap_or_else(|error| Err(error.into())));
            }
            _ = stop.next(), if is_running => {
                agent.health.note_run_time();
                agent.sampling.stop();
                agent.deadline = Some(Instant::now() + agent.shutdown_timeout);
            }
            // The exporters keep a quarter of the time, however long the last batch takes to name.
            () = sleep_until(agent.deadline.map_or_else(Instant::now, |end| end - agent.shutdown_timeout / 4)), if !is_running => {
                let totals = agent.sampling.statistics();
                let settled = totals.reported + totals.excluded + totals.dropped_undecided + totals.dropped_behind();
                let dropped = totals.taken.saturating_sub(settled + agent.sampling.overlapping);
                tracing::warn!("the last samples were not named within `shutdown_timeout`: dropped_shutdown={dropped}");
                break;
            }
        }
    }
    agent.finish().await
}

/// Runs beside the agent, which goes on with the configuration that it has.
async fn reread(
    source: Source,
    is_in_force: impl Fn(&stacktap_sampler::Options) -> bool,
    handover: Handover,
) -> Reread {
    let mut config = tokio::task::spawn_blocking(move || source.read()).await??;
    if is_in_force(&config.sampler) {
        return Ok((config, None));
    }
    if stacktap_memory::free_bytes() < LOADING_BYTES {
        bail!("`memory_limit` leaves no room to load a second sampler: restart stacktap instead");
    }
    config.sampler.discovery.handover = handover;
    let sampler = Started::new(config.sampler.clone()).await?;
    Ok((config, Some(sampler)))
}

fn announce(config: &Config) {
    process::release_free_memory();
    config.log_notes();
    let gathering = config.exporters.iter().filter_map(|(id, exporter)| match exporter {
        ExporterConfig::Queued(options) => {
            Some(format!("; {id} gathers them for up to {:?}", options.gathering_time()?))
        }
        ExporterConfig::Direct(_) => None,
    });
    tracing::info!(
        "sampling at {} Hz; a profile goes to {} every {:?}{}",
        config.sampler.kernel.frequency,
        config.exporters.iter().map(destination).collect::<Vec<_>>().join(" and "),
        config.sampler.interval,
        String::from_iter(gathering),
    );
}

fn destination((id, exporter): &(String, ExporterConfig)) -> String {
    match exporter {
        ExporterConfig::Queued(options) => format!("{id} ({})", options.backend.location_for_log()),
        _ => id.clone(),
    }
}

impl Agent {
    async fn start(config: Config) -> anyhow::Result<Self> {
        logging::configure(&config.telemetry);
        process::raise_descriptor_limit();
        let (mut pipelines, mut health) = (Pipelines::default(), Health::new());
        let plan = pipelines.plan(&config)?;
        let sampling = Sampling::new(Started::new(config.sampler.clone()).await?, config.sampler.interval);
        health.configure(&config)?;
        pipelines.apply(plan, &config);
        announce(&config);
        Ok(Self {
            sampling,
            pipelines,
            health,
            shutdown_timeout: config.shutdown_timeout,
            last_profile: Instant::now(),
            deadline: None,
        })
    }

    fn take(&mut self, profile: stacktap_model::Profile) {
        self.last_profile = Instant::now();
        if profile.duration_nanos > 0 {
            self.pipelines.submit(&profile);
        }
        drop(profile);
        tracing::debug!("{}", self.sampling.statistics());
        process::release_free_memory();
    }

    fn reload(&mut self, reread: Reread) {
        let reloaded = reread.and_then(|(config, sampler)| {
            let plan = self.pipelines.plan(&config)?;
            self.health.configure(&config)?;
            logging::configure(&config.telemetry);
            self.pipelines.apply(plan, &config);
            self.shutdown_timeout = config.shutdown_timeout;
            let sampler_is = if sampler.is_some() { "restarted" } else { "unchanged" };
            if let Some(sampler) = sampler {
                self.health.note_run_time();
                self.sampling.replace(sampler, config.sampler.interval);
                self.last_profile = Instant::now();
            }
            tracing::info!("reloaded the configuration; the sampler is {sampler_is}");
            announce(&config);
            Ok(())
        });
        match reloaded {
            Ok(()) => self.health.reloads.succeeded += 1,
            Err(error) => {
                self.health.reloads.failed += 1;
                tracing::error!("cannot reload, so the running configuration stays in force: {error:#}");
            }
        }
    }

    fn answer(&mut self, question: Question) {
        let is_alive = self.last_profile.elapsed() < 3 * self.sampling.interval + STALL_MARGIN;
        match question {
            Question::IsAlive(answer) => drop(answer.send(is_alive)),
            Question::IsReady(answer) => drop(answer.send(is_alive && self.deadline.is_none())),
            Question::Scrape(answer) => {
                drop(answer.send(self.health.metrics(&self.sampling, &self.pipelines)))
            }
            Question::Push => self.health.push(&self.sampling, &self.pipelines),
        }
    }

    async fn finish(mut self) -> anyhow::Result<ExitCode> {
        let deadline = self.deadline.unwrap_or(Instant::now() + self.shutdown_timeout);
        self.health.stop_answering();
        tracing::info!(
            "stopped sampling: {} dropped_overlap={}",
            self.sampling.statistics(),
            self.sampling.overlapping
        );
        self.pipelines.finish(deadline).await;
        self.health.push(&self.sampling, &self.pipelines);
        self.health.finish(deadline).await;
        if self.deadline.is_none() {
            bail!("the sampler stopped by itself");
        }
        Ok(ExitCode::SUCCESS)
    }
}
