//! What the agent says of itself: probes and metrics. Nothing is measured until someone asks.

mod kernel_objects;
mod readings;
mod server;

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::Context;
use stacktap_export::metrics::{Metric, Pusher, Server};
use stacktap_model::Attribute;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, MissedTickBehavior};

use self::kernel_objects::KernelObjects;
use self::readings::Reloads;
use self::server::Routes;
use crate::config::{Config, HealthCheckOptions};
use crate::pipelines::Pipelines;
use crate::sampling::Sampling;

/// A request to the agent's main loop. An answer therefore also shows that the loop is running.
pub enum Question {
    IsAlive(oneshot::Sender<bool>),
    IsReady(oneshot::Sender<bool>),
    Scrape(oneshot::Sender<Vec<Metric>>),
    /// It is time to send the metrics.
    Push,
}

pub struct Health {
    ask: mpsc::Sender<Question>,
    questions: mpsc::Receiver<Question>,
    /// Dropping the task closes the socket.
    server: Option<(SocketAddr, JoinSet<()>)>,
    health_check: Option<HealthCheck>,
    /// By the id of their exporter.
    pushers: BTreeMap<String, Pusher>,
    timer: JoinSet<()>,
    /// While it is open, the kernel times every eBPF program on the host.
    run_time: Option<OwnedFd>,
    kernel_objects: KernelObjects,
    pub reloads: Reloads,
}

struct HealthCheck {
    address: SocketAddr,
    path: watch::Sender<String>,
    _server: JoinSet<()>,
}

impl HealthCheck {
    fn start(options: &HealthCheckOptions, ask: mpsc::Sender<Question>) -> anyhow::Result<Self> {
        let (address, (path, paths)) = (options.address, watch::channel(options.path.clone()));
        let task = server::listen(address, Routes::HealthCheck(paths), ask)
            .with_context(|| format!("cannot serve `health_check` on {address}"))?;
        Ok(Self { address, path, _server: JoinSet::from_iter([task]) })
    }
}

impl Health {
    pub fn new() -> Self {
        let (ask, questions) = mpsc::channel(1);
        Self {
            ask,
            questions,
            server: None,
            health_check: None,
            pushers: BTreeMap::new(),
            timer: JoinSet::new(),
            run_time: None,
            kernel_objects: KernelObjects::default(),
            reloads: Reloads::default(),
        }
    }

    /// Changes nothing if it fails.
    pub fn configure(&mut self, config: &Config) -> anyhow::Result<()> {
        let telemetry = &config.telemetry;
        let own = [
            Attribute::text("service.name", "stacktap"),
            Attribute::text("service.version", env!("CARGO_PKG_VERSION")),
        ];
        let attributes = [&config.sampler.discovery.host_attributes[..], &own].concat();
        let (mut pushers, mut kept) = (BTreeMap::new(), Vec::new());
        for (id, client) in &telemetry.metric_servers {
            let server = Server::new(id, client).with_context(|| id.clone())?;
            if self.pushers.contains_key(id) {
                kept.push((id, server));
            } else {
                pushers.insert(id.clone(), Pusher::start(server, &attributes)?);
            }
        }
        let run_time = telemetry.ebpf_run_time.then(|| aya::sys::enable_stats(aya::sys::Stats::RunTime));
        let run_time = run_time.transpose().context("`ebpf_run_time` needs CAP_SYS_ADMIN")?;

        let (check, running) = (telemetry.health_check.as_ref(), self.health_check.as_ref());
        let moved = check.filter(|check| running.is_none_or(|running| running.address != check.address));
        let started = moved.map(|check| HealthCheck::start(check, self.ask.clone())).transpose()?;
        if telemetry.endpoint != self.server.as_ref().map(|(address, _)| *address) {
            let listen = |address| {
                let task = server::listen(address, Routes::Own, self.ask.clone());
                let task = task
                    .with_context(|| format!("cannot serve /healthz, /readyz and /metrics on {address}"))?;
                anyhow::Ok((address, JoinSet::from_iter([task])))
            };
            self.server = match telemetry.endpoint.map(listen).transpose() {
                // A taken default port is only a warning, since a host may run a second agent.
                Err(error) if !telemetry.is_endpoint_required => {
                    tracing::warn!("{error:#}");
                    None
                }
                server => server?,
            };
        }
        self.health_check = started.or(self.health_check.take()).zip(check).map(|(server, check)| {
            server.path.send_replace(check.path.clone());
            server
        });
        for (id, server) in kept {
            pushers.extend(self.pushers.remove_entry(id).inspect(|(_, pusher)| pusher.redirect(server)));
        }
        let timer = (!pushers.is_empty()).then(|| tick(telemetry.metric_interval, self.ask.clone()));
        (self.pushers, self.timer, self.run_time) = (pushers, timer.into_iter().collect(), run_time);
        Ok(())
    }

    pub fn metrics(&mut self, sampling: &Sampling, pipelines: &Pipelines) -> Vec<Metric> {
        readings::metrics(
            sampling,
            pipelines,
            self.reloads,
            &self.kernel_objects.usage(),
            self.run_time.is_some(),
        )
    }

    /// Call this before a sampler stops, since the run time of its programs is lost when they are unloaded.
    pub fn note_run_time(&mut self) {
        if self.run_time.is_some() {
            self.kernel_objects.usage();
        }
    }

    pub async fn next_question(&mut self) -> Question {
        // The channel never closes, since `self` holds a sender.
        self.questions.recv().await.unwrap_or(Question::Push)
    }

    /// From now on the server says that the agent is alive and not ready.
    pub fn stop_answering(&mut self) {
        (self.ask, self.questions) = mpsc::channel(1);
    }

    pub fn push(&mut self, sampling: &Sampling, pipelines: &Pipelines) {
        if !self.pushers.is_empty() {
            let metrics = self.metrics(sampling, pipelines);
            self.pushers.values().for_each(|pusher| pusher.push(metrics.clone()));
        }
    }

    pub async fn finish(self, deadline: Instant) {
        for pusher in self.pushers.into_values() {
            let _ = tokio::time::timeout_at(deadline, pusher.finish()).await;
        }
    }
}

async fn tick(period: Duration, ask: mpsc::Sender<Question>) {
    // The first push comes at a random time, so that the agents of a fleet do not all send together.
    let mut timer = tokio::time::interval_at(Instant::now() + period.mul_f64(fastrand::f64()), period);
    timer.set_missed_tick_behavior(MissedTickBehavior::Skip);
    loop {
        timer.tick().await;
        let _ = ask.send(Question::Push).await;
    }
}
