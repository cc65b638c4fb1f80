//! Where daemons listen, and what it means when one does not.

use std::error::Error as _;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use bollard::errors::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Engine {
    Docker,
    Podman,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Socket {
    pub endpoint: String,
    pub origin: Origin,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Origin {
    /// The configuration names the socket, so it is expected to exist.
    Named,
    Usual(Engine),
    /// Of the user with this id.
    Rootless(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Trouble {
    Absent,
    /// Nothing listens on the socket.
    Dead,
    Forbidden,
    /// The daemon does not answer, but may still be starting containers.
    Silent,
}

const DOCKER_SOCKET: &str = "/var/run/docker.sock";
const PODMAN_SOCKET: &str = "/run/podman/podman.sock";
/// Has a folder for each running container, which stays when the daemon ends before it.
const DOCKER_STATE: &str = "/var/run/docker/containerd";

impl Engine {
    pub fn of(runtime: &str) -> Option<Self> {
        match runtime {
            "docker" => Some(Self::Docker),
            "podman" => Some(Self::Podman),
            _ => None,
        }
    }
}

impl Socket {
    pub fn of_system(endpoints: &[String]) -> Vec<Self> {
        if !endpoints.is_empty() {
            return endpoints
                .iter()
                .map(|named| Self { endpoint: named.clone(), origin: Origin::Named })
                .collect();
        }
        let usual =
            |(path, engine)| Self { endpoint: format!("unix://{path}"), origin: Origin::Usual(engine) };
        [(DOCKER_SOCKET, Engine::Docker), (PODMAN_SOCKET, Engine::Podman)].map(usual).into()
    }

    pub fn of_user(user: u32, engine: Engine) -> Self {
        let name = if engine == Engine::Docker { "docker.sock" } else { "podman/podman.sock" };
        Self { endpoint: format!("unix:///run/user/{user}/{name}"), origin: Origin::Rootless(user) }
    }

    /// Whether a daemon that cannot be asked may have started this container.
    pub fn owes_answer(
        &self,
        trouble: Trouble,
        answered_as: Option<Engine>,
        id: &str,
        engine: Option<Engine>,
    ) -> bool {
        let has_answered = answered_as.is_some();
        let (was_there, state) = (has_answered || trouble != Trouble::Absent, Path::new(DOCKER_STATE));
        match (self.origin, trouble, engine) {
            (Origin::Named, ..) | (_, Trouble::Silent | Trouble::Forbidden, _) => true,
            (Origin::Rootless(_), ..) => was_there,
            // Docker takes its socket away when it stops, and may leave its containers running.
            (Origin::Usual(own), _, Some(engine)) => {
                answered_as.unwrap_or(own) == engine
                    && (was_there || (own == Engine::Docker && state.exists()))
            }
            // Docker is the only engine whose cgroup paths may not name the engine.
            (Origin::Usual(Engine::Docker), _, None) if state.exists() => state.join(id).exists(),
            (Origin::Usual(own), _, None) => own == Engine::Docker && (has_answered || self.is_mounted()),
        }
    }

    /// If the socket is a mount, the agent is in a container that was given it, and cannot see the daemon's
    /// state folder.
    fn is_mounted(&self) -> bool {
        let path = Path::new(self.endpoint.trim_start_matches("unix://"));
        let device = |path: &Path| path.metadata().ok().map(|status| status.dev());
        device(path).zip(path.parent().and_then(device)).is_some_and(|(own, folder)| own != folder)
    }

    pub fn remedy(&self) -> &'static str {
        match self.origin {
            Origin::Rootless(_) => "grant CAP_DAC_OVERRIDE, or set `docker.enabled: false`",
            _ => {
                "run stacktap as root or in the socket's group, have a proxy allow GET on /version, /events and \
                 /containers, or set `docker.enabled: false`"
            }
        }
    }
}

impl Trouble {
    pub fn of(error: &Error) -> Self {
        let cause = match error {
            Error::SocketNotFoundError(path) => Path::new(path).metadata().err().map(|error| error.kind()),
            Error::DockerResponseServerError { status_code: 401 | 403, .. } => return Self::Forbidden,
            Error::IOError { err } => Some(err.kind()),
            _ => std::iter::successors(error.source(), |&error| error.source())
                .find_map(|error| error.downcast_ref().map(io::Error::kind)),
        };
        match cause {
            Some(io::ErrorKind::NotFound) => Self::Absent,
            Some(io::ErrorKind::ConnectionRefused) => Self::Dead,
            Some(io::ErrorKind::PermissionDenied) => Self::Forbidden,
            _ => Self::Silent,
        }
    }
}
