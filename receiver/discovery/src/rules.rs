//! Which processes are profiled. A rule may need an attribute that is not known yet.

use std::time::Duration;

use wildmatch::WildMatch;

const KEYS: [&str; 30] = [
    "service.name",
    "service.namespace",
    "service.version",
    "service.instance.id",
    "deployment.environment.name",
    "process.pid",
    "process.executable.name",
    "process.executable.path",
    "process.command_line",
    "systemd.unit.name",
    "systemd.slice.name",
    "container.id",
    "container.name",
    "container.runtime.name",
    "container.image.name",
    "container.image.tags",
    "docker.compose.project",
    "docker.compose.service",
    "k8s.pod.uid",
    "k8s.pod.name",
    "k8s.namespace.name",
    "k8s.node.name",
    "k8s.container.name",
    "k8s.deployment.name",
    "k8s.replicaset.name",
    "k8s.statefulset.name",
    "k8s.daemonset.name",
    "k8s.cronjob.name",
    "k8s.job.name",
    "k8s.replicationcontroller.name",
];

pub(crate) mod prefix {
    pub const CONTAINER_LABEL: &str = "container.label.";
    pub const POD_LABEL: &str = "k8s.pod.label.";
    pub const POD_ANNOTATION: &str = "k8s.pod.annotation.";
    pub const VARIABLE: &str = "process.environment_variable.";
    pub const ALL: [&str; 4] = [CONTAINER_LABEL, POD_LABEL, POD_ANNOTATION, VARIABLE];
}

#[derive(Clone, Debug)]
pub struct Targets {
    /// With none, everything is included.
    pub include: Vec<Rule>,
    /// Wins over `include`.
    pub exclude: Vec<Rule>,
    pub containers_only: bool,
    pub honours_opt_out: bool,
    /// How long a container's samples wait for its names.
    pub metadata_wait: Duration,
    /// How long a sample waits for the metadata that decides whether it may be exported at all.
    pub decision_wait: Duration,
}

/// All must match.
pub type Rule = Vec<Condition>;

/// An attribute, and globs of which one must match it.
#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    key: String,
    globs: Vec<WildMatch>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Included,
    Excluded,
    /// A rule needs an attribute that is not known, or a source has yet to say whether it has opted out.
    Undecided,
}

/// What is known of one attribute.
pub(crate) enum Lookup {
    Is(String),
    Absent,
    Unknown,
}

/// Ordered so that "and" is the minimum, and "or" the maximum.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Match {
    No,
    Maybe,
    Yes,
}

impl Condition {
    /// A misspelt key would match nothing, and so exclude nothing: it is refused.
    pub fn new(key: &str, globs: &[impl AsRef<str>]) -> Result<Self, String> {
        if !KEYS.contains(&key)
            && !prefix::ALL.iter().any(|prefix| key.strip_prefix(prefix).is_some_and(|rest| !rest.is_empty()))
        {
            let all =
                KEYS.map(String::from).into_iter().chain(prefix::ALL.map(|prefix| format!("{prefix}KEY")));
            let family = key.split('.').next().unwrap_or_default();
            let (related, others): (Vec<_>, Vec<_>) = all.partition(|known| known.starts_with(family));
            return Err(format!(
                "unknown attribute `{key}`, expected one of {}",
                if related.is_empty() { others } else { related }.join(", ")
            ));
        }
        Ok(Self { key: key.into(), globs: globs.iter().map(|glob| WildMatch::new(glob.as_ref())).collect() })
    }

    pub fn needs_docker(&self) -> bool {
        self.key == "container.name"
            || self.key.starts_with("docker.")
            || self.key.starts_with(prefix::CONTAINER_LABEL)
    }

    pub fn needs_kubernetes(&self) -> bool {
        self.key.starts_with("k8s.") && self.key != "k8s.pod.uid"
    }

    fn matches(&self, lookup: &impl Fn(&str) -> Lookup) -> Match {
        match lookup(&self.key) {
            Lookup::Is(value) if self.globs.iter().any(|glob| glob.matches(&value)) => Match::Yes,
            Lookup::Is(_) | Lookup::Absent => Match::No,
            Lookup::Unknown => Match::Maybe,
        }
    }
}

impl Decision {
    /// Combines the decisions of two sets of rules that must both allow a process.
    pub fn and(self, other: Self) -> Self {
        if self == Self::Included || other == Self::Excluded { other } else { self }
    }
}

impl Default for Targets {
    fn default() -> Self {
        Self {
            include: Vec::new(),
            exclude: Vec::new(),
            containers_only: false,
            honours_opt_out: true,
            metadata_wait: Duration::from_secs(10),
            decision_wait: Duration::from_secs(60),
        }
    }
}

impl Targets {
    pub(crate) fn keys(&self) -> Vec<&str> {
        self.include.iter().chain(&self.exclude).flatten().map(|condition| &*condition.key).collect()
    }

    /// Decides by the `exclude` rules alone.
    pub(crate) fn decide_by_exclusions(&self, lookup: impl Fn(&str) -> Lookup) -> Decision {
        match any_matches(&self.exclude, &lookup) {
            Some(Match::Yes) => Decision::Excluded,
            Some(Match::Maybe) => Decision::Undecided,
            Some(Match::No) | None => Decision::Included,
        }
    }

    pub(crate) fn decide(&self, lookup: impl Fn(&str) -> Lookup) -> Decision {
        let any = |rules| any_matches(rules, &lookup);
        match (any(&self.include).unwrap_or(Match::Yes), any(&self.exclude).unwrap_or(Match::No)) {
            (Match::No, _) | (_, Match::Yes) => Decision::Excluded,
            (Match::Yes, Match::No) => Decision::Included,
            _ => Decision::Undecided,
        }
    }
}

/// `None` if there are no rules.
fn any_matches(rules: &[Rule], lookup: &impl Fn(&str) -> Lookup) -> Option<Match> {
    rules.iter().filter_map(|rule| rule.iter().map(|condition| condition.matches(lookup)).min()).max()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The process is `sshd`, its container's name is not known yet, and it is in no pod.
    fn decide(include: &[&[(&str, &str)]], exclude: &[&[(&str, &str)]]) -> Decision {
        let rules = |rules: &[&[(&str, &str)]]| {
            rules
                .iter()
                .map(|rule| rule.iter().map(|(key, glob)| Condition::new(key, &[glob]).unwrap()).collect())
                .collect()
        };
        Targets { include: rules(include), exclude: rules(exclude), ..Targets::default() }.decide(|key| {
            match key {
                "process.executable.name" => Lookup::Is("sshd".into()),
                "container.name" => Lookup::Unknown,
                _ => Lookup::Absent,
            }
        })
    }

    #[test]
    fn a_decision_waits_only_for_what_could_change_it() {
        let (yes, maybe, no) =
            (("process.executable.name", "ss?d*"), ("container.name", "web"), ("k8s.pod.name", "*"));
        assert_eq!(decide(&[], &[]), Decision::Included);
        assert_eq!(decide(&[&[maybe], &[yes]], &[&[maybe, no]]), Decision::Included);
        assert_eq!(decide(&[&[yes]], &[&[yes]]), Decision::Excluded);
        assert_eq!(decide(&[&[maybe]], &[&[yes]]), Decision::Excluded);
        assert_eq!(decide(&[&[maybe, no]], &[]), Decision::Excluded);
        assert_eq!(decide(&[&[maybe, yes]], &[]), Decision::Undecided);
        assert_eq!(decide(&[], &[&[maybe]]), Decision::Undecided);
    }
}
