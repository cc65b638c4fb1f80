//! Follows the containers of Docker's daemons, and of Podman's compatible services.

mod daemon;
mod rootless;
mod socket;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use tokio::runtime::Handle;

use self::daemon::{Answer, Daemon};
pub(crate) use self::socket::Engine;
use self::socket::{Origin, Socket};
use crate::image::Image;
use crate::registry::Registries;
use crate::selection::{Pairs, Selection};

/// The containers of further users wait until one of these daemons is idle.
const MAX_ROOTLESS_DAEMONS: usize = 128;

pub(crate) mod label {
    pub const COMPOSE_PROJECT: &str = "com.docker.compose.project";
    pub const COMPOSE_SERVICE: &str = "com.docker.compose.service";
    pub const SWARM_SERVICE: &str = "com.docker.swarm.service.name";
    pub const BUILT_IN: [&str; 4] = [COMPOSE_PROJECT, COMPOSE_SERVICE, SWARM_SERVICE, crate::OPT_OUT_KEY];
}

#[derive(Clone, Debug, Default)]
pub struct DockerOptions {
    /// Each `unix://…` or `tcp://…`. Without any, the usual sockets are tried, and may be absent.
    pub endpoints: Vec<String>,
    /// Globs for the labels to export.
    pub labels: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Container {
    pub name: Box<str>,
    pub image: Image,
    pub labels: Pairs,
}

/// What the daemons have said about a container that may be theirs. If `container` is set, the other fields
/// do not matter.
#[derive(Default)]
pub(crate) struct Finding {
    pub container: Option<Arc<Container>>,
    /// A daemon that may have started it has not answered.
    pub is_awaited: bool,
    /// The daemon that has not answered is not known to be down.
    pub expects_answer: bool,
    /// A daemon has answered that the container is not its own.
    pub is_foreign: bool,
    /// That answer came from a daemon that should have known the container.
    pub is_disowned: bool,
}

pub(crate) struct Docker {
    pub labels: Arc<Selection>,
    system: Vec<Arc<Daemon>>,
    /// Each is followed only while its user's containers are sampled.
    rootless: Mutex<Vec<Arc<Daemon>>>,
    registries: Registries,
    runtime: Handle,
    has_warned: AtomicBool,
}

impl Docker {
    /// Starts with everything that `earlier` knows.
    pub fn start(
        endpoints: &[String],
        labels: Selection,
        registries: Registries,
        earlier: Option<&Self>,
    ) -> Self {
        let (labels, runtime) = (Arc::new(labels), Handle::current());
        let start = |socket: Socket| {
            let same = earlier.and_then(|earlier| earlier.daemon_at(&socket));
            Daemon::start(socket, &labels, &registries, same.as_deref(), &runtime)
        };
        let system = Socket::of_system(endpoints).into_iter().map(start).collect();
        let rootless = earlier.map(|earlier| earlier.rootless().clone()).unwrap_or_default();
        let rootless = Mutex::new(rootless.iter().map(|daemon| start(daemon.socket.clone())).collect());
        Self { labels, system, rootless, registries, runtime, has_warned: AtomicBool::new(false) }
    }

    fn rootless(&self) -> MutexGuard<'_, Vec<Arc<Daemon>>> {
        self.rootless.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn daemon_at(&self, socket: &Socket) -> Option<Arc<Daemon>> {
        self.system.iter().chain(&*self.rootless()).find(|daemon| daemon.socket == *socket).cloned()
    }

    /// Returns the container if it is known already, without asking any daemon.
    pub fn known(&self, id: &str) -> Option<Arc<Container>> {
        self.system.iter().find_map(|daemon| daemon.containers.get(id)?.container())
    }

    /// Also asks the daemons that have yet to answer. `engine` and `user` come from the cgroup's path.
    pub fn find(&self, id: &str, engine: Option<Engine>, user: Option<u32>) -> Finding {
        let mut finding = Finding { container: self.known(id), ..Finding::default() };
        if finding.container.is_some() {
            return finding;
        }
        let own = user.zip(engine).map(|(user, engine)| self.rootless_daemon(Socket::of_user(user, engine)));
        finding.is_awaited = matches!(own, Some(None));
        // A socket from the configuration may belong to a rootless daemon too.
        let system =
            self.system.iter().filter(|daemon| own.is_none() || daemon.socket.origin == Origin::Named);
        for daemon in own.iter().flatten().chain(system) {
            if !daemon.may_run(engine) {
                finding.is_foreign = true;
                continue;
            }
            match daemon.containers.get(id).as_deref() {
                Some(Answer::Known(container)) => finding.container = Some(Arc::clone(container)),
                Some(Answer::Stranger) => {
                    finding.is_foreign = true;
                    finding.is_disowned |= own.is_none() || daemon.socket.origin != Origin::Named;
                }
                Some(Answer::NoDaemon) => {}
                Some(Answer::Owed) => finding.is_awaited = true,
                None => {
                    daemon.ask(id, engine);
                    (finding.is_awaited, finding.expects_answer) = (true, true);
                }
            }
            if let Some(container) = finding.container {
                return Finding { container: Some(container), ..Finding::default() };
            }
        }
        if let Some(engine) = engine.filter(|_| !finding.is_awaited && !finding.is_disowned)
            && !self.has_warned.swap(true, Ordering::Relaxed)
        {
            tracing::warn!(
                "{engine:?} has no socket here, so its containers have only their ids, and cannot opt out"
            );
        }
        finding
    }

    fn rootless_daemon(&self, socket: Socket) -> Option<Arc<Daemon>> {
        let mut daemons = self.rootless();
        if daemons.len() < MAX_ROOTLESS_DAEMONS && daemons.iter().all(|daemon| daemon.socket != socket) {
            daemons.push(Daemon::start(socket.clone(), &self.labels, &self.registries, None, &self.runtime));
        }
        daemons.iter().find(|daemon| daemon.socket == socket).cloned()
    }

    pub fn sweep(&self, backlog: Duration) {
        let mut rootless = self.rootless();
        self.system.iter().chain(&*rootless).for_each(|daemon| daemon.containers.sweep(backlog));
        rootless.extract_if(.., |daemon| daemon.is_idle()).for_each(|daemon| daemon.stop());
    }
}
