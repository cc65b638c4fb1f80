//! Follows one daemon.

use std::collections::HashMap;
use std::convert::Infallible;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use bollard::errors::Error;
use bollard::models::EventMessage;
use bollard::query_parameters::{EventsOptionsBuilder, ListContainersOptionsBuilder};
use bollard::{API_DEFAULT_VERSION, Docker as Client};
use futures_util::{Stream, StreamExt, TryStreamExt};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::Container;
use super::rootless::Transport;
use super::socket::{Engine, Origin, Socket, Trouble};
use crate::health::{Health, explain};
use crate::image::Image;
use crate::registry::{self, Registries, Registry};
use crate::selection::{Selection, bounded};

const TIMEOUT: Duration = Duration::from_secs(5);
/// The shortest pause between two connection attempts that new containers have triggered.
const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const PAUSE_WHILE_ABSENT: Duration = Duration::from_secs(60);
const MAX_QUESTIONS: usize = 256;
const MAX_ROOTLESS_CONTAINERS: usize = 256;
/// How far back a rootless daemon's events are read, and how long it is followed at least.
const ROOTLESS_MARGIN: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq)]
pub(super) enum Answer {
    Known(Arc<Container>),
    /// The daemon says that the container is not one of its own.
    Stranger,
    /// The daemon cannot be reached, and may have started the container.
    Owed,
    /// The daemon is absent, and has not started the container.
    NoDaemon,
}

impl Answer {
    pub fn container(&self) -> Option<Arc<Container>> {
        if let Self::Known(container) = self { Some(Arc::clone(container)) } else { None }
    }
}

impl registry::Value for Answer {
    fn opts_out(&self) -> bool {
        matches!(self, Self::Known(container) if container.labels.opts_out())
    }
}

/// A container's id, and its engine if its cgroup names that.
type Question = (String, Option<Engine>);

pub(super) struct Daemon {
    pub socket: Socket,
    pub containers: Registry<Answer>,
    labels: Arc<Selection>,
    health: Health,
    /// Set once the daemon has answered, since Podman may be listening at Docker's path.
    engine: OnceLock<Engine>,
    /// Events are replayed from this Unix time, so that a container that started and ended during an outage
    /// still gets its name.
    since: AtomicI64,
    questions: mpsc::Sender<Question>,
    rootless: Option<Transport>,
    started: Instant,
    task: OnceLock<AbortHandle>,
}

impl Daemon {
    pub fn start(
        socket: Socket,
        labels: &Arc<Selection>,
        registries: &Registries,
        earlier: Option<&Self>,
        runtime: &Handle,
    ) -> Arc<Self> {
        let (questions, asked) = mpsc::channel(MAX_QUESTIONS);
        let containers = registries.create(earlier.map(|earlier| &earlier.containers));
        let (rootless, containers, margin) = match socket.origin {
            Origin::Rootless(user) => (
                Some(Transport::new(&socket.endpoint, user)),
                containers.with_room_for(MAX_ROOTLESS_CONTAINERS),
                ROOTLESS_MARGIN.as_secs() as i64,
            ),
            _ => (None, containers, 1),
        };
        let since = earlier.map(|earlier| earlier.since.load(Ordering::Relaxed));
        let daemon = Arc::new(Self {
            socket,
            containers,
            labels: Arc::clone(labels),
            health: Health::new("Docker"),
            engine: earlier.map(|earlier| earlier.engine.clone()).unwrap_or_default(),
            since: since.unwrap_or(unix_time().as_secs() as i64 - margin).into(),
            questions,
            rootless,
            started: Instant::now(),
            task: OnceLock::new(),
        });
        daemon.task.get_or_init(|| runtime.spawn(Arc::clone(&daemon).follow(asked)).abort_handle());
        daemon
    }

    pub fn is_idle(&self) -> bool {
        self.containers.is_empty() && self.started.elapsed() > ROOTLESS_MARGIN
    }

    pub fn stop(&self) {
        self.task.get().inspect(|task| task.abort());
    }

    /// Whether a container of that engine could be this daemon's. Podman always names itself in a cgroup.
    pub fn may_run(&self, engine: Option<Engine>) -> bool {
        let is_usual = matches!(self.socket.origin, Origin::Usual(_));
        !is_usual || self.engine.get().is_none_or(|&own| own == engine.unwrap_or(Engine::Docker))
    }

    /// Queues a request about a container that no event has mentioned.
    pub fn ask(&self, id: &str, engine: Option<Engine>) {
        let _ = self.questions.try_send((id.into(), engine));
    }

    async fn follow(self: Arc<Self>, mut asked: mpsc::Receiver<Question>) {
        let (mut open, mut last_trouble, mut is_owing) = (Vec::new(), None, false);
        loop {
            // The questions are taken first: a failed attempt proves that there is no daemon only for
            // containers that were seen before it.
            open.extend(std::iter::from_fn(|| asked.try_recv().ok()).take(MAX_QUESTIONS));
            let Err(error) = self.session(&mut open, &mut asked).await;
            let (trouble, answered_as) = (Trouble::of(&error), self.engine.get().copied());
            if last_trouble.replace(trouble) != Some(trouble) {
                self.containers.forget_if(|answer| *answer == Answer::Owed);
            }
            if trouble == Trouble::Silent {
                open.extend(std::iter::from_fn(|| asked.try_recv().ok()).take(MAX_QUESTIONS));
            }
            for (id, engine) in open.drain(..).filter(|(id, _)| self.containers.get(id).is_none()) {
                let is_owed = self.socket.owes_answer(trouble, answered_as, &id, engine);
                is_owing |= is_owed;
                self.containers.insert(&id, if is_owed { Answer::Owed } else { Answer::NoDaemon }, false);
            }

            let is_needed = is_owing || answered_as.is_some() || self.socket.origin == Origin::Named;
            let cause = format!("{}: {}", self.socket.endpoint, explain(&error));
            if trouble == Trouble::Forbidden && is_needed {
                self.health.refused(&cause, self.socket.remedy());
            } else {
                self.health.down(&cause, is_needed);
            }
            // A host without Docker costs next to nothing until one of its containers is sampled.
            let pause = if trouble == Trouble::Absent && !is_needed {
                PAUSE_WHILE_ABSENT
            } else {
                self.health.next_pause()
            };
            if let Ok(question) = timeout(pause, asked.recv()).await {
                open.extend(question);
                sleep(SHORTEST_PAUSE).await;
            }
        }
    }

    fn connect(&self) -> Result<Client, Error> {
        let (endpoint, seconds) = (&*self.socket.endpoint, TIMEOUT.as_secs());
        match self.rootless.clone() {
            Some(transport) => Client::connect_with_custom_transport(
                move |request| transport.clone().send(request),
                Some("http://docker"),
                seconds,
                API_DEFAULT_VERSION,
            ),
            None if endpoint.starts_with("unix://") => {
                Client::connect_with_unix(endpoint, seconds, API_DEFAULT_VERSION)
            }
            None => Client::connect_with_http(endpoint, seconds, API_DEFAULT_VERSION),
        }
    }

    async fn session(
        &self,
        open: &mut Vec<Question>,
        asked: &mut mpsc::Receiver<Question>,
    ) -> Result<Infallible, Error> {
        // bollard puts no version into its paths, so each daemon answers in its newest.
        let client = self.connect()?;
        let components = in_time(client.version()).await?.components.unwrap_or_default();
        let is_podman = components.iter().any(|component| component.name.starts_with("Podman"));
        self.engine.get_or_init(|| if is_podman { Engine::Podman } else { Engine::Docker });
        self.since.fetch_min(unix_time().as_secs() as i64 - 1, Ordering::Relaxed);
        // A rootless daemon's list could be of any size.
        if self.rootless.is_none() {
            self.list(&client).await?;
        }
        // The missed events come before any question. Otherwise a container that was removed during the
        // outage would seem to belong to another daemon.
        let missed = self.events(&client, Some(unix_time())).try_for_each(async |event| {
            self.apply(event);
            Ok(())
        });
        timeout(TIMEOUT, missed).await.unwrap_or(Ok(()))?;
        self.containers.forget_if(|answer| matches!(answer, Answer::Owed | Answer::NoDaemon));
        for (id, _) in std::mem::take(open) {
            self.inspect(&client, &id).await?;
        }
        self.health.up();

        let mut events = std::pin::pin!(self.events(&client, None));
        loop {
            tokio::select! {
                biased;
                event = events.next() => {
                    self.apply(event.ok_or_else(|| std::io::Error::other("it closed the stream of events"))??);
                }
                Some((id, _)) = asked.recv() => self.inspect(&client, &id).await?,
            }
        }
    }

    fn events(
        &self,
        client: &Client,
        until: Option<Duration>,
    ) -> impl Stream<Item = Result<EventMessage, Error>> {
        let actions = vec!["create", "start", "rename", "die", "destroy"];
        let filters = HashMap::from([("type", vec!["container"]), ("event", actions)]);
        let mut options = EventsOptionsBuilder::new()
            .since(&self.since.load(Ordering::Relaxed).to_string())
            .filters(&filters);
        if let Some(until) = until {
            options = options.until(&format!("{}.{:09}", until.as_secs(), until.subsec_nanos()));
        }
        client.events(Some(options.build()))
    }

    async fn list(&self, client: &Client) -> Result<(), Error> {
        let mut listed = hashbrown::HashSet::new();
        for summary in
            in_time(client.list_containers(Some(ListContainersOptionsBuilder::new().build()))).await?
        {
            // Links add names with more slashes.
            let name = summary.names.iter().flatten().min_by_key(|name| name.matches('/').count());
            // If an image's tag has moved to another image, the list shows only its id. Inspecting the
            // container gives the original reference.
            if let (Some(id), Some(name), Some(image)) = (summary.id, name, summary.image) {
                let known = self.containers.get(&id).and_then(|answer| answer.container());
                let reference = Some(&*image).filter(|image| !image.starts_with("sha256:"));
                if let Some(image) = reference.or(known.as_ref().map(|known| &*known.image.0)) {
                    self.add(&id, name, image, summary.labels.unwrap_or_default(), true);
                }
                listed.insert(id);
            }
        }
        self.containers.mark_gone_except(&listed);
        Ok(())
    }

    /// An event has all that is needed, also of a container that has already been removed.
    fn apply(&self, event: EventMessage) {
        event.time.inspect(|&time| self.since.store(time, Ordering::Relaxed));
        let Some((Some(id), Some(mut labels))) = event.actor.map(|actor| (actor.id, actor.attributes)) else {
            return;
        };
        let action = event.action.unwrap_or_default();
        let (Some(name), Some(image)) = (labels.remove("name"), labels.remove("image")) else { return };
        labels.retain(|key, _| !["exitCode", "execDuration", "oldName"].contains(&key.as_str()));
        self.add(&bounded(id), &name, &image, labels, action == "start" || action == "rename");
    }

    async fn inspect(&self, client: &Client, id: &str) -> Result<(), Error> {
        if self.containers.get(id).is_some() {
            return Ok(());
        }
        match in_time(client.inspect_container(id, None)).await {
            Ok(details) => {
                let (config, is_running) =
                    (details.config.unwrap_or_default(), details.state.and_then(|state| state.running));
                let (name, image) = (details.name.unwrap_or_default(), config.image.unwrap_or_default());
                self.add(id, &name, &image, config.labels.unwrap_or_default(), is_running == Some(true));
            }
            Err(Error::DockerResponseServerError { status_code: 404, .. }) => {
                self.containers.insert(id, Answer::Stranger, false)
            }
            Err(error @ Error::DockerResponseServerError { status_code: 401 | 403, .. }) => {
                return Err(error);
            }
            Err(error @ Error::DockerResponseServerError { .. }) => {
                tracing::debug!("Docker cannot inspect {id}: {error}")
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }

    fn add(&self, id: &str, name: &str, image: &str, labels: HashMap<String, String>, is_running: bool) {
        let container = Container {
            name: bounded(name.trim_start_matches('/')),
            image: Image(bounded(image)),
            labels: self.labels.keep(labels),
        };
        // A rootless daemon's containers are never listed, so if the event of a container's end were missed,
        // it would be kept for ever.
        self.containers.insert(id, Answer::Known(container.into()), is_running && self.rootless.is_none());
    }
}

/// Adds a timeout for the whole reply. bollard's own timeout covers only the headers.
async fn in_time<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    timeout(TIMEOUT, call).await.unwrap_or(Err(Error::RequestTimeoutError))
}

fn unix_time() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}
