//! A process's attributes, from all that is known of it so far.

use std::sync::Arc;

use stacktap_model::{Attribute, Value};

use crate::docker::label;
use crate::environment::{Environment, SERVICE_KEYS};
use crate::kubernetes::key;
use crate::rules::{Lookup, prefix};
use crate::selection::{Pairs, Selection, bounded};
use crate::sources::Answers;
use crate::{Membership, Published};

/// A sampled process.
#[derive(Clone, Debug, Default)]
pub struct Subject {
    pub pid: u32,
    /// The kernel's short name for it.
    pub name: String,
    pub is_kernel_thread: bool,
    /// These three are `None` if the process was gone before they could be read.
    pub executable: Option<String>,
    pub environment: Option<Arc<Environment>>,
    pub command_line: Option<Arc<[u8]>>,
    /// `environment` has only the variables that name a service. That is enough for a service name, but not
    /// to evaluate a rule.
    pub is_environment_partial: bool,
    /// The attributes that the process has published about itself. They override every other source.
    pub published: Option<Arc<Published>>,
    pub membership: Arc<Membership>,
    /// The user named the process, so no rule applies to it.
    pub is_target: bool,
    /// The kernel has killed it for lack of memory.
    pub is_oom_killed: bool,
}

impl Subject {
    pub(crate) fn own_environment(&self) -> Option<&Environment> {
        self.environment.as_deref().filter(|_| !self.is_environment_partial)
    }

    fn published(&self, key: &str) -> Option<&str> {
        self.published.as_ref()?.get(key)
    }

    pub fn program(&self) -> &str {
        let name = match &self.executable {
            Some(path) => path.rsplit('/').next(),
            // Without the suffix, or each kernel thread such as `kworker/u8:2` would be a service of its own.
            None => self.name.split('/').next(),
        };
        name.unwrap_or_default()
    }
}

pub(crate) struct Attributes<'a> {
    /// Each attribute with whether it is exported. Those that are not are only there for the rules.
    list: Vec<(Attribute, bool)>,
    answers: &'a Answers,
    /// `None` when the decision is about a whole cgroup.
    subject: Option<&'a Subject>,
}

impl<'a> Attributes<'a> {
    pub fn new(membership: &Membership, subject: Option<&'a Subject>, answers: &'a Answers) -> Self {
        let mut attributes = Self { list: Vec::new(), answers, subject };
        if let Some(subject) = subject {
            attributes.add_service(subject);
            attributes.add("process.executable.name", Some(subject.program()));
            attributes.add("process.executable.path", subject.executable.as_deref());
        }
        attributes.add_container(membership);
        attributes.add_pod(membership);
        attributes.add("systemd.unit.name", membership.unit.as_deref());
        attributes.add("systemd.slice.name", membership.slice.as_deref());
        attributes
    }

    fn add(&mut self, key: &str, value: Option<&str>) {
        self.list.extend(value.map(|value| (Attribute::text(key, bounded(value)), true)));
    }

    pub fn push(&mut self, attribute: Attribute, is_exported: bool) {
        self.list.push((attribute, is_exported));
    }

    pub fn add_pairs(&mut self, selection: &Selection, pairs: &Pairs) {
        self.list.extend(
            selection
                .attributes(pairs)
                .map(|(key, value, is_exported)| (Attribute::text(key, value), is_exported)),
        );
    }

    fn image(&self) -> Option<&'a crate::image::Image> {
        let from_pod = self.answers.pod_container.as_ref().map(|container| &container.image);
        from_pod.or(self.answers.container.as_deref().map(|container| &container.image))
    }

    /// For each of the service's attributes, the first match wins.
    fn add_service(&mut self, subject: &Subject) {
        let (pod, container) = (self.answers.pod.as_deref(), self.answers.container.as_deref());
        let own = |index: usize| {
            subject
                .published(SERVICE_KEYS[index])
                .or_else(|| subject.environment.as_ref()?.service[index].as_deref())
        };
        let annotation = |key| pod?.annotations.get(key);
        let pod_label = |key| pod?.service_labels.get(key);
        let docker_label = |key| container?.labels.get(key);
        let membership = &subject.membership;

        let unknown = format!("unknown_service:{}", subject.program());
        let name = own(0)
            .or(annotation(key::SERVICE_NAME))
            .or(pod_label(key::INSTANCE))
            .or(pod_label(key::NAME))
            .or(pod.map(|pod| pod.workload.as_ref().map_or(&*pod.name, |workload| &workload.name)))
            .or(docker_label(label::COMPOSE_SERVICE))
            .or(docker_label(label::SWARM_SERVICE))
            .or(container.map(|container| &*container.name))
            // An LXC container's id is its name.
            .or(membership.container_id.as_deref().filter(|_| membership.runtime == Some("lxc")))
            // Some units have an instance for each connection.
            .or(membership
                .unit
                .as_deref()
                .and_then(|unit| unit.trim_end_matches(".service").split('@').next()));
        self.add("service.name", name.or(Some(&unknown)));

        let namespace = own(1)
            .or(annotation(key::SERVICE_NAMESPACE))
            .or(pod.map(|pod| &*pod.namespace))
            .or(docker_label(label::COMPOSE_PROJECT));
        self.add("service.namespace", namespace);

        let image_version = self.image().and_then(|image| image.version());
        self.add(
            "service.version",
            own(2)
                .or(annotation(key::SERVICE_VERSION))
                .or(pod_label(key::VERSION))
                .or(image_version.as_deref()),
        );

        let instance = pod
            .zip(self.answers.pod_container.as_deref())
            .map(|(pod, container)| format!("{}.{}.{}", pod.namespace, pod.name, container.name));
        let own_instance = subject.published("service.instance.id");
        self.add(
            "service.instance.id",
            own_instance.or(annotation(key::SERVICE_INSTANCE)).or(instance.as_deref()),
        );
        self.add("deployment.environment.name", subject.published("deployment.environment.name"));
    }

    fn add_container(&mut self, membership: &Membership) {
        let (container, image) = (self.answers.container.as_deref(), self.image());
        self.add("container.id", membership.container_id.as_deref());
        self.add("container.name", container.map(|container| &*container.name));
        let runtime = self.answers.pod_container.as_ref().map(|container| &*container.runtime);
        self.add("container.runtime.name", runtime.or(membership.runtime).or(container.map(|_| "docker")));
        self.add("container.image.name", image.and_then(|image| image.name()));
        if let Some(tag) = image.and_then(|image| image.tag()) {
            self.push(Attribute::new("container.image.tags", Value::List(vec![tag.into()])), true);
        }
        self.add(
            "docker.compose.project",
            container.and_then(|container| container.labels.get(label::COMPOSE_PROJECT)),
        );
        self.add(
            "docker.compose.service",
            container.and_then(|container| container.labels.get(label::COMPOSE_SERVICE)),
        );
    }

    fn add_pod(&mut self, membership: &Membership) {
        let pod = self.answers.pod.as_deref();
        self.add("k8s.pod.uid", pod.map(|pod| &*pod.uid).or(membership.pod_uid.as_deref()));
        self.add("k8s.container.name", self.answers.pod_container.as_ref().map(|container| &*container.name));
        if let Some(pod) = pod {
            let own = [
                ("k8s.pod.name", &pod.name),
                ("k8s.namespace.name", &pod.namespace),
                ("k8s.node.name", &pod.node),
            ];
            own.into_iter()
                .chain(
                    pod.workload.iter().flat_map(|workload| &workload.owners).map(|(key, name)| (*key, name)),
                )
                .for_each(|(key, value)| self.add(key, Some(value)));
        }
    }

    pub fn exported(self) -> Vec<Attribute> {
        self.list
            .into_iter()
            .filter_map(|(attribute, is_exported)| is_exported.then_some(attribute))
            .collect()
    }

    pub fn lookup(&self, key: &str) -> Lookup {
        let value = self
            .list
            .iter()
            .find(|(attribute, _)| attribute.key == key)
            .map(|(attribute, _)| attribute.value.to_string());
        if self.may_change(key, value.is_some()) {
            Lookup::Unknown
        } else {
            value.map_or(Lookup::Absent, Lookup::Is)
        }
    }

    /// Whether metadata that is still missing could give this attribute a value, or change its value.
    fn may_change(&self, key: &str, has_value: bool) -> bool {
        let Answers { awaits_docker, awaits_pod, awaits_pod_container, .. } = *self.answers;
        let awaits_docker = awaits_docker || self.answers.is_nameless;
        if self.subject.is_some_and(|subject| subject.published(key).is_some()) {
            return false;
        }
        let selected = [prefix::CONTAINER_LABEL, prefix::POD_LABEL, prefix::POD_ANNOTATION];
        if self.answers.is_stale && !has_value && selected.iter().any(|prefix| key.starts_with(prefix)) {
            return true;
        }
        let lacks = |is_known: fn(&Subject) -> bool| {
            self.subject.is_none_or(|subject| !subject.is_kernel_thread && !is_known(subject))
        };
        let lacks_environment = lacks(|subject| subject.own_environment().is_some());
        if let Some(index) = SERVICE_KEYS.iter().position(|known| *known == key) {
            let is_own =
                self.subject.and_then(|subject| subject.own_environment()?.service[index].as_ref()).is_some();
            let awaits_image = key == "service.version" && awaits_pod_container;
            return !is_own
                && (lacks_environment
                    || awaits_pod
                    || awaits_image
                    || (awaits_docker && self.answers.pod.is_none()));
        }
        // Until the executable is known, the kernel's short name stands in for it.
        if key.starts_with("process.executable.") {
            return lacks(|subject| subject.executable.is_some());
        }
        !has_value
            && match key {
                "container.id" | "k8s.pod.uid" | "systemd.unit.name" | "systemd.slice.name" => false,
                "process.command_line" => lacks(|subject| subject.command_line.is_some()),
                "service.instance.id" => self.subject.is_none() || awaits_pod || awaits_pod_container,
                "k8s.container.name" => awaits_pod_container,
                "container.image.name" | "container.image.tags" | "container.runtime.name" => {
                    awaits_docker || awaits_pod_container
                }
                _ if key.starts_with(prefix::VARIABLE) => lacks_environment,
                "deployment.environment.name" => self.subject.is_none(),
                _ if key.starts_with("process.") => self.subject.is_none(),
                _ if key.starts_with("k8s.") => awaits_pod,
                _ => awaits_docker,
            }
    }
}
