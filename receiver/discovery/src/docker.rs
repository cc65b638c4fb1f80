//! Follows the containers of a Docker daemon, or of Podman's compatible service.

use std::collections::HashMap;
use std::convert::Infallible;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bollard::errors::Error;
use bollard::models::EventMessage;
use bollard::query_parameters::{EventsOptionsBuilder, ListContainersOptionsBuilder};
use bollard::{API_DEFAULT_VERSION, Docker as Client};
use futures_util::StreamExt;
use tokio::sync::mpsc;

use crate::health::{Health, explain};
use crate::image::Image;
use crate::registry::Registry;
use crate::selection::{Pairs, Selection, bounded};

const USUAL_SOCKETS: [&str; 2] = ["/var/run/docker.sock", "/run/podman/podman.sock"];
const TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_QUESTIONS: usize = 256;

pub(crate) mod label {
    pub const COMPOSE_PROJECT: &str = "com.docker.compose.project";
    pub const COMPOSE_SERVICE: &str = "com.docker.compose.service";
    pub const SWARM_SERVICE: &str = "com.docker.swarm.service.name";
    pub const BUILT_IN: [&str; 4] = [COMPOSE_PROJECT, COMPOSE_SERVICE, SWARM_SERVICE, crate::OPT_OUT_KEY];
}

#[derive(Clone, Debug, Default)]
pub struct DockerOptions {
    /// `unix://…` or `tcp://…`. Without one, the usual sockets are tried, and may be absent.
    pub endpoint: Option<String>,
    /// Globs for the labels to export.
    pub labels: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Container {
    pub name: Box<str>,
    pub image: Image,
    pub labels: Pairs,
}

pub(crate) struct Docker {
    /// `None` for an id that the daemon says is not one of its own.
    pub containers: Registry<Option<Container>>,
    pub labels: Selection,
    pub health: Health,
    endpoint: Option<String>,
    questions: mpsc::Sender<String>,
}

impl Docker {
    pub fn start(
        endpoint: Option<String>,
        labels: Selection,
        containers: Registry<Option<Container>>,
    ) -> Arc<Self> {
        let (questions, asked) = mpsc::channel(MAX_QUESTIONS);
        let docker =
            Arc::new(Self { containers, labels, health: Health::new("Docker"), endpoint, questions });
        tokio::spawn(Arc::clone(&docker).follow(asked));
        docker
    }

    /// Has the daemon asked about a container that no event has told of.
    pub fn ask(&self, id: &str) {
        let _ = self.questions.try_send(id.into());
    }

    async fn follow(self: Arc<Self>, mut asked: mpsc::Receiver<String>) {
        // Events are replayed from here, which names a container that came and went in an outage.
        let mut since = unix_seconds() - 1;
        loop {
            let socket = USUAL_SOCKETS.into_iter().find(|path| Path::new(path).exists());
            match self.endpoint.clone().or(socket.map(|path| format!("unix://{path}"))) {
                Some(endpoint) => {
                    let Err(error) = self.session(&endpoint, &mut since, &mut asked).await;
                    self.health.back_off(&format!("{endpoint}: {}", explain(&error))).await;
                }
                // A host without Docker costs nothing until one of its containers is sampled.
                None => {
                    let cause = format!("{} does not exist", USUAL_SOCKETS[0]);
                    self.health.down(&cause, false);
                    if tokio::time::timeout(5 * RETRY_DELAY, asked.recv()).await.is_ok()
                        && !Path::new(USUAL_SOCKETS[0]).exists()
                    {
                        self.health.down(&cause, true);
                        tokio::time::sleep(RETRY_DELAY).await;
                        while asked.try_recv().is_ok() {}
                    }
                }
            }
        }
    }

    async fn session(
        &self,
        endpoint: &str,
        since: &mut i64,
        asked: &mut mpsc::Receiver<String>,
    ) -> Result<Infallible, Error> {
        let connect = if endpoint.starts_with("unix://") {
            Client::connect_with_unix
        } else {
            Client::connect_with_http
        };
        let client =
            in_time(connect(endpoint, TIMEOUT.as_secs(), API_DEFAULT_VERSION)?.negotiate_version()).await?;
        let listed_at = unix_seconds();
        self.list(&client).await?;
        self.health.up();

        let actions = vec!["create", "start", "rename", "die", "destroy"];
        let filters = HashMap::from([("type", vec!["container"]), ("event", actions)]);
        let options =
            EventsOptionsBuilder::new().since(&(*since).min(listed_at - 1).to_string()).filters(&filters);
        let mut events = std::pin::pin!(client.events(Some(options.build())));
        loop {
            tokio::select! {
                biased;
                event = events.next() => {
                    let event = event.ok_or_else(|| std::io::Error::other("it closed the stream of events"))??;
                    *since = event.time.unwrap_or(*since);
                    self.apply(event);
                }
                Some(id) = asked.recv() => self.inspect(&client, &id).await?,
            }
        }
    }

    async fn list(&self, client: &Client) -> Result<(), Error> {
        let mut listed = hashbrown::HashSet::new();
        for summary in
            in_time(client.list_containers(Some(ListContainersOptionsBuilder::new().build()))).await?
        {
            // Links add names with more slashes.
            let name = summary.names.iter().flatten().min_by_key(|name| name.matches('/').count());
            // Once its tag has moved on, the list shows an image's id; inspecting gives the reference.
            if let (Some(id), Some(name), Some(image)) = (summary.id, name, summary.image) {
                if !image.starts_with("sha256:") {
                    self.add(&id, name, &image, summary.labels.unwrap_or_default(), true);
                }
                listed.insert(id);
            }
        }
        self.containers.mark_gone_except(&listed);
        Ok(())
    }

    /// An event has all that is needed, also of a container that has already been removed.
    fn apply(&self, event: EventMessage) {
        let Some((Some(id), Some(mut labels))) = event.actor.map(|actor| (actor.id, actor.attributes)) else {
            return;
        };
        let action = event.action.unwrap_or_default();
        let (Some(name), Some(image)) = (labels.remove("name"), labels.remove("image")) else { return };
        labels.retain(|key, _| !["exitCode", "execDuration", "oldName"].contains(&key.as_str()));
        self.add(&id, &name, &image, labels, action == "start" || action == "rename");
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
                self.containers.insert(id, None, false)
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
        self.containers.insert(id, Some(container), is_running);
    }
}

/// bollard's own limit ends with the reply's headers.
async fn in_time<T>(call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
    tokio::time::timeout(TIMEOUT, call).await.unwrap_or(Err(Error::RequestTimeoutError))
}

fn unix_seconds() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs() as i64
}
