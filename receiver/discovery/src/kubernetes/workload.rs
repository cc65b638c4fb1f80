//! What owns a pod, worked out from the pod alone, so that no right beyond pods is needed.

use std::collections::BTreeMap;

/// A CronJob numbers its Jobs by the minute since 1970; these are the years 2017 to 2084.
const CRON_MINUTES: std::ops::Range<u32> = 25_000_000..60_000_000;

#[derive(Debug, PartialEq)]
pub(crate) struct Workload {
    /// The name of the outermost owner.
    pub name: Box<str>,
    /// An attribute for each owner that has one in the semantic conventions.
    pub owners: Vec<(&'static str, Box<str>)>,
}

impl Workload {
    /// `kind` and `name` are those of the pod's controller, and `labels` are the pod's.
    pub fn of(kind: &str, name: &str, labels: &BTreeMap<String, String>) -> Option<Self> {
        let without_hash = |label: &str| name.strip_suffix(labels.get(label)?.as_str())?.strip_suffix('-');
        let (key, parent) = match kind {
            "ReplicaSet" => {
                // A Deployment and an Argo Rollout each give their pods a hash. A bare ReplicaSet gives none.
                let deployment =
                    without_hash("pod-template-hash").map(|name| (Some("k8s.deployment.name"), name));
                let rollout = without_hash("rollouts-pod-template-hash").map(|name| (None, name));
                ("k8s.replicaset.name", rollout.or(deployment))
            }
            "Job" => {
                let cron_job = name
                    .rsplit_once('-')
                    .filter(|(_, minute)| minute.parse().is_ok_and(|minute| CRON_MINUTES.contains(&minute)));
                ("k8s.job.name", cron_job.map(|(name, _)| (Some("k8s.cronjob.name"), name)))
            }
            "StatefulSet" => ("k8s.statefulset.name", None),
            "DaemonSet" => ("k8s.daemonset.name", None),
            "ReplicationController" => ("k8s.replicationcontroller.name", None),
            _ => return None,
        };
        let owners = parent.into_iter().chain([(Some(key), name)]);
        Some(Self {
            name: parent.map_or(name, |(_, name)| name).into(),
            owners: owners.filter_map(|(key, name)| Some((key?, name.into()))).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Workload;

    #[test]
    fn the_outermost_owner_gives_the_name() {
        for (kind, name, hash_label, expected) in [
            (
                "ReplicaSet",
                "cart-5d8f7c",
                "pod-template-hash",
                "cart k8s.deployment.name=cart k8s.replicaset.name=cart-5d8f7c",
            ),
            (
                "ReplicaSet",
                "cart-5d8f7c",
                "rollouts-pod-template-hash",
                "cart k8s.replicaset.name=cart-5d8f7c",
            ),
            ("ReplicaSet", "cart-v2", "", "cart-v2 k8s.replicaset.name=cart-v2"),
            ("Job", "report-29970000", "", "report k8s.cronjob.name=report k8s.job.name=report-29970000"),
            ("Job", "backup-20261225", "", "backup-20261225 k8s.job.name=backup-20261225"),
            ("StatefulSet", "db", "", "db k8s.statefulset.name=db"),
            ("Node", "node-1", "", ""),
        ] {
            let workload = Workload::of(kind, name, &[(hash_label.into(), "5d8f7c".into())].into());
            let found = workload.map(|Workload { name, owners }| {
                owners.iter().fold(name.into_string(), |text, (key, name)| format!("{text} {key}={name}"))
            });
            assert_eq!(found.unwrap_or_default(), expected);
        }
    }
}
