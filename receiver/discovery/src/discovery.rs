use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use stacktap_model::Attribute;

use crate::attributes::{Answers, Attributes, Subject};
use crate::docker::{self, Docker, DockerOptions};
use crate::health::Health;
use crate::kubernetes::{self, Kubernetes, KubernetesOptions};
use crate::registry::Registry;
use crate::rules::{Targets, Verdict, prefix};
use crate::selection::{Selection, bounded};
use crate::{Environment, Membership};

#[derive(Clone, Debug, Default)]
pub struct Options {
    /// `None` switches the source off.
    pub docker: Option<DockerOptions>,
    pub kubernetes: Option<KubernetesOptions>,
    pub targets: Targets,
    /// By the index of an event: rules that narrow `targets` for it alone.
    pub event_targets: Vec<Option<Targets>>,
    /// Globs for the environment variables to export.
    pub environment_variables: Vec<String>,
    pub command_line: bool,
    /// Added to every process's attributes, where their keys are free.
    pub host_attributes: Vec<Attribute>,
}

impl Options {
    fn rule_keys(&self) -> Vec<&str> {
        self.event_targets.iter().flatten().chain([&self.targets]).flat_map(Targets::keys).collect()
    }
}

pub struct Description {
    pub verdict: Verdict,
    pub attributes: Vec<Attribute>,
    /// Docker or Kubernetes may still have names for it, or an opt-out.
    pub is_incomplete: bool,
    /// And that source is not known to be down.
    pub expects_answer: bool,
}

pub struct Discovery {
    options: Options,
    docker: Option<Arc<Docker>>,
    kubernetes: Option<Arc<Kubernetes>>,
    variables: Selection,
    version: Arc<AtomicU64>,
}

impl Discovery {
    /// Must be called inside a tokio runtime. `interval` is how long a sample may wait to be described.
    pub fn start(options: Options, interval: Duration) -> Self {
        let version = Arc::default();
        let retention = 2 * interval + options.targets.metadata_wait + Duration::from_secs(5);
        let keys = options.rule_keys();
        let docker = options.docker.as_ref().map(|docker| {
            let labels =
                Selection::new(prefix::CONTAINER_LABEL, &docker.labels, &docker::label::BUILT_IN, &keys);
            Docker::start(docker.endpoint.clone(), labels, Registry::new(retention, &version))
        });
        let kubernetes = options.kubernetes.as_ref().map(|options| {
            let service_labels =
                if options.service_from_labels { &kubernetes::key::SERVICE_LABELS[..] } else { &[] };
            let kubernetes = Kubernetes {
                pods: Registry::new(retention, &version),
                containers: Registry::new(retention, &version),
                labels: Selection::new(prefix::POD_LABEL, &options.labels, &[], &keys),
                service_labels: Selection::new("", &[], service_labels, &[]),
                annotations: Selection::new(
                    prefix::POD_ANNOTATION,
                    &options.annotations,
                    &kubernetes::key::ANNOTATIONS,
                    &keys,
                ),
                health: Health::new("Kubernetes"),
                host_name: Default::default(),
                is_needed: Default::default(),
                options: options.clone(),
            };
            kubernetes.start()
        });
        let variables = Selection::new(prefix::VARIABLE, &options.environment_variables, &[], &keys);
        Self { options, docker, kubernetes, variables, version }
    }

    /// Changes whenever a verdict may have.
    pub fn version(&self) -> u64 {
        self.version.load(Ordering::Relaxed)
    }

    pub fn metadata_wait(&self) -> Duration {
        self.options.targets.metadata_wait
    }

    pub fn wants_command_line(&self) -> bool {
        self.options.command_line || self.options.rule_keys().contains(&"process.command_line")
    }

    /// Keeps the service's attributes and the variables that were asked for, from a block of `NAME=value\0`.
    pub fn environment(&self, block: &[u8]) -> Environment {
        Environment::parse(block, &self.variables)
    }

    /// Forgets the containers and pods that have been gone for long enough. Call it now and then.
    /// `backlog` is how far the samples being described lag behind the present.
    pub fn sweep(&self, backlog: Duration) {
        self.docker.iter().for_each(|docker| docker.containers.sweep(backlog));
        if let Some(kubernetes) = &self.kubernetes {
            kubernetes.pods.sweep(backlog);
            kubernetes.containers.sweep(backlog);
        }
    }

    /// The verdict on one process or, without a subject, on all that a cgroup could ever hold.
    pub fn judge(&self, membership: &Membership, subject: Option<&Subject>) -> Verdict {
        self.verdict(membership, subject, &self.answers(membership))
    }

    /// The same by an event's own rules, which hold for named processes too.
    pub fn judge_for_event(
        &self,
        event: usize,
        membership: &Membership,
        subject: Option<&Subject>,
    ) -> Verdict {
        let Some(Some(targets)) = self.options.event_targets.get(event) else { return Verdict::Included };
        if targets.containers_only && membership.container_id.is_none() {
            return Verdict::Excluded;
        }
        let answers = self.answers(membership);
        let attributes = self.attributes(membership, subject, &answers);
        targets.judge(|key| attributes.lookup(key))
    }

    pub fn has_rules_for(&self, event: usize) -> bool {
        matches!(self.options.event_targets.get(event), Some(Some(_)))
    }

    pub fn describe(&self, subject: &Subject) -> Description {
        let answers = self.answers(&subject.membership);
        let awaits_kubernetes = answers.awaits_pod || answers.awaits_pod_container;
        let is_docker_up = self.docker.as_ref().is_some_and(|docker| !docker.health.is_down());
        let is_kubernetes_up =
            self.kubernetes.as_ref().is_some_and(|kubernetes| !kubernetes.health.is_down());
        Description {
            verdict: self.verdict(&subject.membership, Some(subject), &answers),
            attributes: self.attributes(&subject.membership, Some(subject), &answers).exported(),
            is_incomplete: answers.awaits_docker || awaits_kubernetes,
            expects_answer: (answers.awaits_docker && is_docker_up)
                || (awaits_kubernetes && is_kubernetes_up),
        }
    }

    fn verdict(&self, membership: &Membership, subject: Option<&Subject>, answers: &Answers) -> Verdict {
        let targets = &self.options.targets;
        if subject.is_some_and(|subject| subject.is_target) {
            Verdict::Included
        } else if (targets.containers_only && membership.container_id.is_none())
            || (targets.honours_opt_out && answers.opts_out())
            || self.is_inside_excluded(membership)
        {
            Verdict::Excluded
        } else if targets.include.is_empty() && targets.exclude.is_empty() {
            Verdict::Included
        } else {
            let attributes = self.attributes(membership, subject, answers);
            targets.judge(|key| attributes.lookup(key))
        }
    }

    /// What an enclosing container or pod has ruled out holds for all inside it. It is not waited
    /// for: often no source of ours will ever know it.
    fn is_inside_excluded(&self, membership: &Membership) -> bool {
        let targets = &self.options.targets;
        std::iter::successors(membership.outer.as_deref(), |inner| inner.outer.as_deref()).any(|outer| {
            let answers = self.known_answers(outer);
            let attributes = self.attributes(outer, None, &answers);
            (targets.honours_opt_out && answers.opts_out()) || targets.excludes(|key| attributes.lookup(key))
        })
    }

    /// Also prods the source that owes an answer.
    fn answers(&self, membership: &Membership) -> Answers {
        let answers = self.known_answers(membership);
        if let (true, Some(kubernetes)) = (answers.awaits_pod, &self.kubernetes) {
            kubernetes.note_unknown_pod();
        }
        if let (true, Some(docker), Some(id)) =
            (answers.awaits_docker, &self.docker, &membership.container_id)
        {
            docker.ask(id);
        }
        answers
    }

    fn known_answers(&self, membership: &Membership) -> Answers {
        let (id, mut answers) = (membership.container_id.as_deref(), Answers::default());
        if let Some(kubernetes) = &self.kubernetes {
            // A static pod's cgroups have another uid than its mirror in the API, so the id comes first.
            answers.pod_container = id.and_then(|id| kubernetes.containers.get(id));
            let uid = answers
                .pod_container
                .as_ref()
                .map(|container| &*container.pod_uid)
                .or(membership.pod_uid.as_deref());
            answers.pod = uid.and_then(|uid| kubernetes.pods.get(uid));
            answers.awaits_pod = uid.is_some() && answers.pod.is_none();
            answers.awaits_pod_container = uid.is_some() && id.is_some() && answers.pod_container.is_none();
        }
        if let (Some(docker), Some(id)) = (&self.docker, id) {
            answers.docker = docker.containers.get(id);
            let is_in_pod = membership.pod_uid.is_some() || answers.pod.is_some();
            let runtime =
                membership.runtime.or(answers.pod_container.as_ref().map(|container| &*container.runtime));
            let is_dockers = runtime.map(|runtime| ["docker", "podman"].contains(&runtime));
            answers.awaits_docker = answers.docker.is_none() && is_dockers.unwrap_or(!is_in_pod);
            // It is gone, or is another daemon's. A daemon inside a container is expected to be that.
            let is_disowned = is_dockers == Some(true) && membership.outer.is_none();
            answers.is_nameless = answers.container().is_none()
                && (is_disowned || (runtime.is_none() && answers.awaits_pod_container));
        }
        answers
    }

    fn attributes<'a>(
        &self,
        membership: &Membership,
        subject: Option<&'a Subject>,
        answers: &'a Answers,
    ) -> Attributes<'a> {
        let mut attributes = Attributes::new(membership, subject, answers);
        if let (Some(docker), Some(container)) = (&self.docker, answers.container()) {
            attributes.add_pairs(&docker.labels, &container.labels);
        }
        if let (Some(kubernetes), Some(pod)) = (&self.kubernetes, &answers.pod) {
            attributes.add_pairs(&kubernetes.labels, &pod.labels);
            attributes.add_pairs(&kubernetes.annotations, &pod.annotations);
        }
        if let Some(subject) = subject {
            attributes.push(Attribute::integer("process.pid", subject.pid), false);
            if let Some(environment) = subject.own_environment() {
                attributes.add_pairs(&self.variables, &environment.variables);
            }
            if let Some(words) = &subject.command_line {
                let line = String::from_utf8_lossy(words).replace('\0', " ");
                // The rules see all of it.
                attributes.push(Attribute::text("process.command_line", line.trim_end()), false);
                attributes.push(
                    Attribute::text("process.command_line", bounded(line.trim_end())),
                    self.options.command_line,
                );
            }
        }
        // In a pod the agent's own host name is the pod's, which would change with every restart.
        if let Some(node) = self.kubernetes.as_ref().and_then(|kubernetes| kubernetes.host_name.get()) {
            attributes.push(Attribute::text("host.name", node), true);
        }
        self.options.host_attributes.iter().for_each(|attribute| attributes.push(attribute.clone(), true));
        attributes
    }
}
