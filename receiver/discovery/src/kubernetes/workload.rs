//! What owns a pod, worked out from the pod alone, so that no right beyond pods is needed.

/// A CronJob numbers its Jobs by the minute since 1970; these are the years 2017 to 2084.
const CRON_MINUTES: std::ops::Range<u32> = 25_000_000..60_000_000;

/// Attributes for a pod's controller and for that one's, in the order in which they name a service.
pub fn owners(kind: &str, name: &str, template_hash: Option<&str>) -> Vec<(&'static str, Box<str>)> {
    let (key, parent) = match kind {
        "ReplicaSet" => {
            // A ReplicaSet that no Deployment made gives its pods no hash.
            let deployment = template_hash.and_then(|hash| name.strip_suffix(hash)?.strip_suffix('-'));
            ("k8s.replicaset.name", deployment.map(|name| ("k8s.deployment.name", name)))
        }
        "Job" => {
            let cron_job = name
                .rsplit_once('-')
                .filter(|(_, minute)| minute.parse().is_ok_and(|minute| CRON_MINUTES.contains(&minute)));
            ("k8s.job.name", cron_job.map(|(name, _)| ("k8s.cronjob.name", name)))
        }
        "StatefulSet" => ("k8s.statefulset.name", None),
        "DaemonSet" => ("k8s.daemonset.name", None),
        "ReplicationController" => ("k8s.replicationcontroller.name", None),
        _ => return Vec::new(),
    };
    parent.into_iter().chain([(key, name)]).map(|(key, name)| (key, name.into())).collect()
}

#[cfg(test)]
mod tests {
    use super::owners;

    #[test]
    fn the_outermost_owner_comes_first() {
        for (kind, name, hash, expected) in [
            (
                "ReplicaSet",
                "cart-5d8f7c",
                Some("5d8f7c"),
                "k8s.deployment.name=cart k8s.replicaset.name=cart-5d8f7c",
            ),
            ("ReplicaSet", "cart-v2", None, "k8s.replicaset.name=cart-v2"),
            ("Job", "report-29970000", None, "k8s.cronjob.name=report k8s.job.name=report-29970000"),
            ("Job", "backup-20261225", None, "k8s.job.name=backup-20261225"),
            ("StatefulSet", "db", None, "k8s.statefulset.name=db"),
            ("Node", "node-1", None, ""),
        ] {
            let found: Vec<_> =
                owners(kind, name, hash).iter().map(|(key, name)| format!("{key}={name}")).collect();
            assert_eq!(found.join(" "), expected);
        }
    }
}
