use std::sync::atomic::Ordering;
use std::time::Duration;

use stacktap_model::Attribute;

use crate::attributes::{Attributes, Subject};
use crate::registry::Registries;
use crate::rules::{Decision, Lookup, Targets, prefix};
use crate::selection::{Selection, bounded};
use crate::sources::{Answers, Doubt, Nest, Sources};
use crate::{DockerOptions, Environment, Handover, KubernetesOptions, Membership};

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
    /// Set by `record`. A user who records from inside a pod has chosen that pod, so Kubernetes need not
    /// confirm that it has not opted out.
    pub chooses_own_pod: bool,
    /// Added to every process's attributes, unless the process already has the key.
    pub host_attributes: Vec<Attribute>,
    pub handover: Handover,
}

impl Options {
    pub(crate) fn rule_keys(&self) -> Vec<&str> {
        self.event_targets.iter().flatten().chain([&self.targets]).flat_map(Targets::keys).collect()
    }
}

pub struct Description {
    pub decision: Decision,
    pub attributes: Vec<Attribute>,
    /// Docker or Kubernetes may still supply names for the process, or facts that decide whether it is
    /// profiled.
    pub is_incomplete: bool,
    /// The source that has yet to answer is not known to be down.
    pub expects_answer: bool,
    /// Set if the process is undecided because it may have opted out.
    pub doubt: Option<Doubt>,
}

pub struct Discovery {
    options: Options,
    sources: Sources,
    variables: Selection,
    registries: Registries,
}

impl Discovery {
    /// Must be called inside a tokio runtime. `interval` is how long a sample may wait to be described.
    pub fn start(options: Options, interval: Duration) -> Self {
        let retention = 2 * interval + options.targets.metadata_wait + Duration::from_secs(5);
        let registries = Registries { retention, ..Registries::default() };
        let sources =
            options.handover.renew_sources(|earlier| Sources::start(&options, &registries, earlier));
        let variables =
            Selection::new(prefix::VARIABLE, &options.environment_variables, &[], &options.rule_keys());
        Self { options, sources, variables, registries }
    }

    /// A number that changes whenever a decision may have changed.
    pub fn version(&self) -> u64 {
        self.registries.version.load(Ordering::Relaxed)
    }

    pub fn targets(&self) -> &Targets {
        &self.options.targets
    }

    pub fn handover(&self) -> &Handover {
        &self.options.handover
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
        self.sources.sweep(backlog);
    }

    /// Decides whether a process is profiled. Without a subject, the decision covers every process that the
    /// cgroup could ever hold.
    pub fn decide(&self, membership: &Membership, subject: Option<&Subject>) -> Decision {
        self.decide_within(membership, subject, &self.sources.nest(membership))
    }

    /// The same decision by an event's own rules, which also apply to processes that the user named.
    pub fn decide_for_event(
        &self,
        event: usize,
        membership: &Membership,
        subject: Option<&Subject>,
    ) -> Decision {
        let Some(Some(targets)) = self.options.event_targets.get(event) else { return Decision::Included };
        if targets.containers_only && membership.container_id.is_none() {
            return Decision::Excluded;
        }
        let answers = self.sources.answers(membership);
        let attributes = self.attributes(membership, subject, &answers);
        targets.decide(|key| attributes.lookup(key))
    }

    pub fn has_rules_for(&self, event: usize) -> bool {
        matches!(self.options.event_targets.get(event), Some(Some(_)))
    }

    pub fn describe(&self, subject: &Subject) -> Description {
        let nest = self.sources.nest(&subject.membership);
        let (decision, inner) = (self.decide_within(&subject.membership, Some(subject), &nest), &nest.inner);
        let is_undecided = decision == Decision::Undecided;
        let doubt = nest.doubt().filter(|_| is_undecided && self.options.targets.honours_opt_out);
        let lacks_names =
            inner.awaits_docker || inner.awaits_pod || inner.awaits_pod_container || inner.is_stale;
        Description {
            decision,
            attributes: self.attributes(&subject.membership, Some(subject), inner).exported(),
            is_incomplete: lacks_names || doubt.is_some() || (is_undecided && !nest.outer.is_empty()),
            expects_answer: inner.expects_answer
                || (is_undecided && nest.all().any(|answers| answers.expects_answer)),
            doubt,
        }
    }

    fn decide_within(&self, membership: &Membership, subject: Option<&Subject>, nest: &Nest) -> Decision {
        let targets = &self.options.targets;
        if subject.is_some_and(|subject| subject.is_target) {
            return Decision::Included;
        }
        if (targets.containers_only && membership.container_id.is_none())
            || (targets.honours_opt_out && nest.all().any(Answers::opts_out))
        {
            return Decision::Excluded;
        }
        let may_opt_out = targets.honours_opt_out && nest.doubt().is_some();
        let by_opt_out = if may_opt_out { Decision::Undecided } else { Decision::Included };
        if targets.include.is_empty() && targets.exclude.is_empty() {
            return by_opt_out;
        }
        let attributes = self.attributes(membership, subject, &nest.inner);
        let by_outer = nest.outer.iter().map(|(outer, answers)| self.decide_inside(outer, answers));
        by_outer.fold(by_opt_out.and(targets.decide(|key| attributes.lookup(key))), Decision::and)
    }

    /// If an enclosing container or pod is excluded, so is everything inside it.
    fn decide_inside(&self, outer: &Membership, answers: &Answers) -> Decision {
        let attributes = self.attributes(outer, None, answers);
        // If no source knows the container at all, nothing more will be learnt about it.
        let is_partly_known = answers.is_stale || (answers.pod.is_some() && answers.awaits_pod_container);
        let may_be_learnt =
            |key: &str| is_partly_known && (key.starts_with("k8s.") || key.starts_with("container."));
        self.options.targets.decide_by_exclusions(|key| match attributes.lookup(key) {
            Lookup::Unknown if !may_be_learnt(key) => Lookup::Absent,
            found => found,
        })
    }

    fn attributes<'a>(
        &self,
        membership: &Membership,
        subject: Option<&'a Subject>,
        answers: &'a Answers,
    ) -> Attributes<'a> {
        let mut attributes = Attributes::new(membership, subject, answers);
        if let (Some(docker), Some(container)) = (&self.sources.docker, &answers.container) {
            attributes.add_pairs(&docker.labels, &container.labels);
        }
        if let (Some(kubernetes), Some(pod)) = (&self.sources.kubernetes, &answers.pod) {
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
                // The rules match against the whole command line, not the truncated one that is exported.
                attributes.push(Attribute::text("process.command_line", line.trim_end()), false);
                attributes.push(
                    Attribute::text("process.command_line", bounded(line.trim_end())),
                    self.options.command_line,
                );
            }
        }
        // In a pod the agent's own host name is the pod's, which would change with every restart.
        if let Some(node) = self.sources.kubernetes.as_ref().and_then(|kubernetes| kubernetes.host_name.get())
        {
            attributes.push(Attribute::text("host.name", node), true);
        }
        self.options.host_attributes.iter().for_each(|attribute| attributes.push(attribute.clone(), true));
        attributes
    }
}
