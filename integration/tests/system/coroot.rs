//! Whether Coroot finds a profile under its application.

use stacktap_export::{Backend, ClientOptions, Compression, Protocol};
use stacktap_integration::mock::coroot::Coroot;
use stacktap_integration::*;

fn upload_to(coroot: &Coroot, api_key: &str) -> Backend {
    let client = ClientOptions::new(Protocol::Http, &coroot.server.endpoint);
    let headers = vec![("x-api-key".into(), api_key.into())];
    Backend::Coroot(ClientOptions { compression: Compression::None, headers, ..client })
}

/// The ids are those that coroot-node-agent v1.35.6 gives, in containers/registry.go for pods and
/// containers, and in cgroup/cgroup.go for units.
#[test]
fn each_kind_of_workload_is_found_under_its_application() {
    isolated(|| {
        let mut batch = Batch::with_functions(1);
        let minute = batch.0.start_unix_nanos / 60_000_000_000;
        let mut ids = Vec::new();
        let mut add = |attributes: &[(&str, &str)], id: String| {
            batch.process(attributes);
            batch.samples([0], &[1]);
            ids.push(id);
        };
        let (long_ago, cut_short) = (minute - 8 * 24 * 60, minute / 1000);
        for (pod, owner, cron_job) in [
            ("cart-5d8f7c-x2x2x", ("k8s.deployment.name", "cart"), None),
            ("rollout-5d8f7c-x2x2x", ("k8s.replicaset.name", "rollout-5d8f7c"), None),
            ("bare-x2x2x", ("k8s.replicaset.name", "bare"), None),
            ("kafka-12", ("service.name", "made-by-an-operator"), None),
            ("redis-0", ("k8s.statefulset.name", "redis"), None),
            ("shop.v2-5d8f7c-x2x2x", ("k8s.deployment.name", "shop.v2"), None),
            ("agent-db-x2x2x", ("k8s.daemonset.name", "agent-db"), None),
            ("db-x2x2x", ("k8s.job.name", "db"), None),
            ("long-0123456789a-x2x2x", ("k8s.job.name", "long-0123456789a"), None),
            ("alone-today", ("service.name", "alone-today"), None),
            (&format!("sum-up-{minute}-x2x2x"), ("k8s.cronjob.name", "sum-up"), Some("sum-up")),
            (&format!("eu.mail-{minute}-x2x2x"), ("k8s.cronjob.name", "eu.mail"), Some("mail")),
            (&format!("slow-{long_ago}-x2x2x"), ("k8s.cronjob.name", "slow"), None),
            (&format!("indexed-{minute}-0-x2x2x"), ("k8s.cronjob.name", "indexed"), None),
            (&format!("lengthy-{cut_short}x2x2x"), ("k8s.cronjob.name", "lengthy"), None),
        ] {
            let id = cron_job
                .map_or(format!("/k8s/shop/{pod}/app"), |name| format!("/k8s-cronjob/shop/{name}/app"));
            add(
                &[
                    ("k8s.namespace.name", "shop"),
                    ("k8s.pod.name", pod),
                    ("k8s.container.name", "app"),
                    owner,
                ],
                id,
            );
        }
        add(&[("container.name", "db-1"), ("container.id", "ab12")], "/docker/db-1".into());
        add(&[("systemd.unit.name", "nginx.service")], "/system.slice/nginx.service".into());
        for (unit, slice, id) in [
            (
                "postgresql@15-main.service",
                "system-postgresql.slice",
                "/system.slice/system-postgresql.slice",
            ),
            ("vpn-server@.service", r"system-vpn\x2dserver.slice", "/system.slice/system-vpn-server.slice"),
            ("redis.service", "system-shop-db.slice", "/system.slice/system-shop.slice"),
            ("kubelet.service", "runtime.slice", "/runtime.slice/kubelet.service"),
        ] {
            add(&[("systemd.unit.name", unit), ("systemd.slice.name", slice)], id.into());
        }

        let coroot = Coroot::start("key");
        deliver(upload_to(&coroot, "key"), &[&batch.0]);
        let window = batch.0.start_unix_nanos..batch.0.start_unix_nanos + batch.0.duration_nanos;
        ids.retain(|id| match &coroot.cpu_of(id)[..] {
            [row] => {
                assert_eq!((&*row.stack, row.value, &row.unix_nanos), ("f0", Batch::PERIOD_NANOS, &window));
                row.labels["container.id"] != *id
            }
            _ => true,
        });
        assert!(ids.is_empty(), "no profiles found for {ids:#?}");

        let refused = deliver(upload_to(&coroot, "wrong"), &[&batch.0]);
        assert_eq!((refused.exported, refused.dropped()), (0, batch.0.samples.len() as u64));
    });
}
