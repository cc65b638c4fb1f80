//! The `targets`, `docker`, `kubernetes` and `process` blocks.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use stacktap_discovery::{Condition, DockerOptions, KubernetesOptions, Options, Rule};

use super::mistake::Mistake;
use super::reader::Located;
use super::value::{DockerEndpoints, Value, Wait, or};

type Globs = Option<Vec<Value<String>>>;
type Rules = Option<Vec<Located<BTreeMap<String, Located<Value<String>>>>>>;

#[derive(Default, Deserialize)]
pub struct Targets {
    include: Rules,
    exclude: Rules,
    containers_only: Option<Value<bool>>,
    min_process_age: Option<Value<Wait>>,
    metadata_wait: Option<Value<Wait>>,
}

#[derive(Default, Deserialize)]
pub struct Docker {
    enabled: Option<Value<bool>>,
    endpoint: Option<Value<DockerEndpoints>>,
    labels: Globs,
}

#[derive(Default, Deserialize)]
pub struct Kubernetes {
    enabled: Option<Value<bool>>,
    node_name: Option<Value<String>>,
    kubeconfig: Option<Value<PathBuf>>,
    labels: Globs,
    annotations: Globs,
    service_from_labels: Option<Value<bool>>,
}

#[derive(Default, Deserialize)]
pub struct Process {
    environment_variables: Globs,
    labels: Globs,
    command_line: Option<Value<bool>>,
}

fn texts(globs: Globs) -> Vec<String> {
    globs.into_iter().flatten().map(|glob| glob.0).collect()
}

impl Docker {
    pub fn apply(self, options: &mut Options) {
        options.docker =
            options.docker.take().filter(|_| or(self.enabled, true)).map(|defaults| DockerOptions {
                endpoints: self.endpoint.map_or(defaults.endpoints, |Value(DockerEndpoints(named))| named),
                labels: texts(self.labels),
            });
    }
}

impl Kubernetes {
    pub fn apply(self, options: &mut Options) {
        options.kubernetes =
            options.kubernetes.take().filter(|_| or(self.enabled, true)).map(|defaults| KubernetesOptions {
                node_name: self
                    .node_name
                    .map(|name| name.0)
                    .filter(|name| !name.is_empty())
                    .or(defaults.node_name),
                host_name: defaults.host_name,
                kubeconfig: self.kubeconfig.map(|path| path.0),
                labels: texts(self.labels),
                annotations: texts(self.annotations),
                service_from_labels: or(self.service_from_labels, false),
            });
    }
}

impl Process {
    pub fn apply(self, options: &mut stacktap_sampler::Options) {
        options.discovery.environment_variables = texts(self.environment_variables);
        options.discovery.command_line = or(self.command_line, false);
        options.labels = texts(self.labels);
    }
}

impl Targets {
    /// Call this after the `docker` and `kubernetes` blocks have been applied.
    pub fn apply(self, options: &mut Options) -> Result<(), Mistake> {
        let (include, exclude) = (rules(self.include, options)?, rules(self.exclude, options)?);
        let targets = &mut options.targets;
        (targets.include, targets.exclude) = (include, exclude);
        targets.containers_only = or(self.containers_only, false);
        if let Some(Value(Wait(wait))) = self.metadata_wait {
            (targets.metadata_wait, targets.decision_wait) = (wait, wait);
        }
        Ok(())
    }

    pub fn take_min_process_age(&mut self) -> Duration {
        or(self.min_process_age.take(), Wait(Duration::ZERO)).0
    }
}

/// The rules of one event.
#[derive(Deserialize)]
pub struct EventTargets {
    include: Rules,
    exclude: Rules,
    containers_only: Option<Value<bool>>,
}

impl EventTargets {
    /// Call this after the `docker` and `kubernetes` blocks have been applied.
    pub fn into_targets(self, options: &Options) -> Result<stacktap_discovery::Targets, Mistake> {
        let (include, exclude) = (rules(self.include, options)?, rules(self.exclude, options)?);
        Ok(stacktap_discovery::Targets {
            include,
            exclude,
            containers_only: or(self.containers_only, false),
            ..Default::default()
        })
    }
}

fn rules(rules: Rules, options: &Options) -> Result<Vec<Rule>, Mistake> {
    let condition = |(key, glob): (String, Located<Value<String>>)| {
        let mistake = |message: String| Mistake::at(glob.location, message);
        let condition = Condition::new(&key, &[&glob.value.0]).map_err(|problem| {
            mistake(problem.replacen(&format!("`{key}`"), &glob.location.quote(&key), 1))
        })?;
        // Such a rule would match nothing, and so exclude nothing.
        if glob.value.0.is_empty() {
            Err(mistake(format!("expected a glob for `{key}`, found nothing")))
        } else if condition.needs_docker() && options.docker.is_none() {
            Err(mistake(format!("`{key}` comes from Docker, expected `docker.enabled` to be true")))
        } else if condition.needs_kubernetes() && options.kubernetes.is_none() {
            Err(mistake(format!("`{key}` comes from Kubernetes, expected `kubernetes.enabled` to be true")))
        } else {
            Ok(condition)
        }
    };
    let rule = |rule: Located<BTreeMap<_, _>>| match rule.value.is_empty() {
        true => Err(Mistake::at(rule.location, "expected at least one `attribute: glob` pair")),
        false => rule.value.into_iter().map(condition).collect(),
    };
    rules.into_iter().flatten().map(rule).collect()
}
