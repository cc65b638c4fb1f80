//! Looks a cgroup up in Docker and Kubernetes, and works out which of them has yet to answer.

use std::sync::Arc;
use std::time::Duration;

use crate::docker::{self, Container, Docker, Engine, Finding};
use crate::kubernetes::{Kubernetes, Pod, PodContainer};
use crate::own::is_own;
use crate::registry::Registries;
use crate::rules::prefix;
use crate::selection::Selection;
use crate::{Membership, Options};

#[derive(Clone, Default)]
pub(crate) struct Sources {
    chooses_own_pod: bool,
    pub docker: Option<Arc<Docker>>,
    pub kubernetes: Option<Arc<Kubernetes>>,
}

/// Why it is not known whether a container has opted out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Doubt {
    SilentDocker,
    UnknownContainer,
    SilentKubernetes,
    UnknownPod,
}

impl Doubt {
    pub fn cause_and_remedy(self) -> &'static str {
        match self {
            Self::SilentDocker => {
                "Docker has not answered. Mend that, name its socket in `docker.endpoint`, or set \
                 `docker.enabled: false`"
            }
            Self::UnknownContainer => {
                "no daemon knows it. If there is another, list all their sockets in `docker.endpoint`"
            }
            Self::SilentKubernetes => {
                "Kubernetes has not answered. Mend that, or set `kubernetes.enabled: false`"
            }
            Self::UnknownPod => "Kubernetes does not list its pod on this node. Check `kubernetes.node_name`",
        }
    }
}

/// What Docker and Kubernetes have said of a cgroup.
#[derive(Default)]
pub(crate) struct Answers {
    pub container: Option<Arc<Container>>,
    pub pod: Option<Arc<Pod>>,
    pub pod_container: Option<Arc<PodContainer>>,
    pub awaits_docker: bool,
    /// The container has, or may have, a name that no daemon will report.
    pub is_nameless: bool,
    pub awaits_pod: bool,
    pub awaits_pod_container: bool,
    /// The answers were stored under a configuration that kept other labels or annotations.
    pub is_stale: bool,
    /// An answer is missing from a source that is not known to be down.
    pub expects_answer: bool,
    docker_doubt: Option<Doubt>,
    pod_doubt: Option<Doubt>,
}

impl Answers {
    pub fn opts_out(&self) -> bool {
        self.container.as_ref().is_some_and(|container| container.labels.opts_out())
            || self.pod.as_ref().is_some_and(|pod| pod.annotations.opts_out())
    }
}

/// The answers for a container, and for each one around it.
pub(crate) struct Nest<'a> {
    pub inner: Answers,
    pub outer: Vec<(&'a Membership, Answers)>,
}

impl Nest<'_> {
    pub fn all(&self) -> impl Iterator<Item = &Answers> {
        [&self.inner].into_iter().chain(self.outer.iter().map(|(_, answers)| answers))
    }

    /// A source that knows one of the nested containers runs at that container's level, and will never know
    /// the others.
    pub fn doubt(&self) -> Option<Doubt> {
        let has_container = self.all().any(|answers| answers.container.is_some());
        let has_pod = self.all().any(|answers| answers.pod.is_some());
        self.all().find_map(|answers| {
            let of_docker =
                answers.docker_doubt.filter(|&doubt| doubt == Doubt::SilentDocker || !has_container);
            of_docker.or(answers.pod_doubt.filter(|_| !has_pod))
        })
    }
}

impl Sources {
    /// The sources start with everything that `earlier` knows.
    pub fn start(options: &Options, registries: &Registries, earlier: &Self) -> Self {
        let keys = options.rule_keys();
        let docker = options.docker.as_ref().map(|docker| {
            let labels =
                Selection::new(prefix::CONTAINER_LABEL, &docker.labels, &docker::label::BUILT_IN, &keys);
            Arc::new(Docker::start(&docker.endpoints, labels, registries.clone(), earlier.docker.as_deref()))
        });
        let kubernetes = options
            .kubernetes
            .as_ref()
            .map(|options| Kubernetes::start(options, &keys, registries, earlier.kubernetes.as_deref()));
        Self { docker, kubernetes, chooses_own_pod: options.chooses_own_pod }
    }

    pub fn sweep(&self, backlog: Duration) {
        self.docker.iter().for_each(|docker| docker.sweep(backlog));
        if let Some(kubernetes) = &self.kubernetes {
            kubernetes.pods.sweep(backlog);
            kubernetes.containers.sweep(backlog);
        }
    }

    pub fn nest<'a>(&self, membership: &'a Membership) -> Nest<'a> {
        let outer = std::iter::successors(membership.outer.as_deref(), |inner| inner.outer.as_deref());
        Nest {
            inner: self.answers(membership),
            outer: outer.map(|outer| (outer, self.answers(outer))).collect(),
        }
    }

    /// Also asks any source that has yet to answer.
    pub fn answers(&self, membership: &Membership) -> Answers {
        let mut answers = Answers::default();
        self.add_pod(membership, &mut answers);
        self.add_container(membership, &mut answers);
        answers
    }

    fn add_pod(&self, membership: &Membership, answers: &mut Answers) {
        let Some(kubernetes) = &self.kubernetes else { return };
        let id = membership.container_id.as_deref();
        // A static pod's cgroups have another uid than its mirror in the API, so the id comes first.
        answers.pod_container = id.and_then(|id| kubernetes.containers.get(id));
        let of_container = answers.pod_container.as_ref().map(|container| &*container.pod_uid);
        let Some(uid) = of_container.or(membership.pod_uid.as_deref()) else { return };
        answers.pod = kubernetes.pods.get(uid);
        answers.awaits_pod = answers.pod.is_none();
        answers.awaits_pod_container = id.is_some() && answers.pod_container.is_none();
        answers.is_stale = answers.pod.as_ref().is_some_and(|pod| {
            !kubernetes.labels.has_kept(&pod.labels) || !kubernetes.annotations.has_kept(&pod.annotations)
        });
        let health = &kubernetes.health;
        answers.expects_answer = (answers.awaits_pod || answers.awaits_pod_container) && !health.is_down();
        if answers.awaits_pod {
            kubernetes.note_unknown_pod();
            let can_object =
                kubernetes.has_credentials && !(self.chooses_own_pod && !health.is_up() && is_own(uid));
            let doubt = if health.is_up() { Doubt::UnknownPod } else { Doubt::SilentKubernetes };
            answers.pod_doubt = can_object.then_some(doubt);
        }
    }

    fn add_container(&self, membership: &Membership, answers: &mut Answers) {
        let (Some(docker), Some(id)) = (&self.docker, &membership.container_id) else { return };
        let is_in_pod = membership.pod_uid.is_some() || answers.pod.is_some();
        // Until the kubelet reports a container, it is assumed to have the same runtime as the node's other
        // containers.
        let of_node = self.kubernetes.as_ref().filter(|_| is_in_pod).and_then(|node| node.runtime.get());
        let of_status = answers.pod_container.as_ref().map(|container| &*container.runtime);
        let runtime = membership.runtime.or(of_status);
        let engine = runtime.or(of_node.map(|runtime| &**runtime)).and_then(Engine::of);
        let may_be_theirs = engine.is_some() || (runtime.is_none() && !is_in_pod);
        let finding = match may_be_theirs {
            true => docker.find(id, engine, membership.user),
            false => Finding { container: docker.known(id), is_foreign: true, ..Finding::default() },
        };
        if let Some(container) = finding.container {
            answers.is_stale |= !docker.labels.has_kept(&container.labels);
            answers.container = Some(container);
            return;
        }
        // The container has ended, or belongs to another daemon. The latter is expected of a nested
        // container.
        let should_be_known = engine.is_some() && membership.outer.is_none();
        answers.awaits_docker = finding.is_awaited;
        answers.expects_answer |= finding.expects_answer;
        answers.is_nameless =
            should_be_known || !finding.is_foreign || (runtime.is_none() && answers.awaits_pod_container);
        answers.docker_doubt = if finding.is_awaited {
            Some(Doubt::SilentDocker)
        } else {
            // A daemon that runs in the agent's own container cannot know that container.
            (finding.is_disowned && should_be_known && !is_own(id)).then_some(Doubt::UnknownContainer)
        };
    }
}
