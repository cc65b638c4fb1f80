//! Pods of a real API server, read under a service account that has only the documented role.

use std::process::Command;

use rustix::process::Signal;
use stacktap_integration::workloads::compile;
use stacktap_integration::*;

/// Pyroscope allows 30, and adds 4.
const MAX_ATTRIBUTES: usize = 26;

fn start_agent(receiver: &str, kubernetes: &str) -> Agent {
    let kubernetes =
        format!("kubeconfig: {}, node_name: {}, {kubernetes}", Kubernetes::KUBECONFIG, Kubernetes::NODE);
    Agent::start(&format!(
        "frequency: 199, collection_interval: 200ms, kubernetes: {{ {kubernetes} }}, {receiver}"
    ))
}

/// `spin`, where a kubelet with containerd would put container number `number` of this pod.
fn spin_in(cgroups: &Cgroups, uid: &str, number: u32, milliseconds: &str) -> Command {
    let path = format!(
        "kubepods.slice/kubepods-pod{}.slice/cri-containerd-{}.scope",
        uid.replace('-', "_"),
        container_id(number)
    );
    cgroups.command(&path, &["./spin", milliseconds])
}

fn reported_id(number: u32) -> String {
    format!("containerd://{}", container_id(number))
}

fn of_container(samples: &Samples, number: u32) -> Samples {
    samples.of("spin").with("container.id", &container_id(number))
}

#[test]
fn a_deployments_containers_are_fully_named_in_their_first_export() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        let (cgroups, cluster) = (Cgroups::new(), Kubernetes::start());
        let _controllers = cluster.start_controllers();
        let collector = Collector::start();
        let agent = start_agent("group_by: thread", "");
        cluster.apply(&format!(
            "{{ apiVersion: apps/v1, kind: Deployment, metadata: {{ name: checkout }}, spec: {{ selector: {{ matchLabels: {{ app: a }} }}, \
             template: {{ metadata: {{ labels: {{ app: a, app.kubernetes.io/name: by-label }} }}, spec: {{ nodeName: {}, \
             initContainers: [{{ name: migrate, image: 'shop/migrate:1' }}], containers: [{{ name: server, image: 'shop/checkout:2.1' }}] }} }} }} }}",
            Kubernetes::NODE
        ));
        let first_pod =
            || cluster.kubectl(&["get", "pods", "-n", "shop", "-o=jsonpath={.items[*].metadata.name}"]);
        wait_until("the controllers have made a pod", || !first_pod().is_empty());
        let (pod, uid) = (first_pod(), cluster.uid_of(&first_pod()));
        let debugger = r#"{"spec":{"ephemeralContainers":[{"name":"debugger","image":"tools"}]}}"#;
        cluster.kubectl(&[
            "patch",
            "pod",
            "-n",
            "shop",
            &pod,
            "--subresource=ephemeralcontainers",
            "-p",
            debugger,
        ]);

        let containers = [
            (1, "initContainerStatuses", "migrate"),
            (2, "containerStatuses", "server"),
            (3, "ephemeralContainerStatuses", "debugger"),
        ];
        for (number, list, name) in containers {
            // As with a kubelet, the process runs for some intervals before its id is reported.
            run(&mut spin_in(&cgroups, &uid, number, "600"));
            cluster.report_container(&pod, list, name, &reported_id(number));
        }
        cluster.kubectl(&["delete", "pod", "-n", "shop", &pod, "--force"]);

        let recording = agent.finish(collector);
        for (number, _, name) in containers {
            let samples = of_container(&recording.samples, number);
            samples.assert_calls("main;a;b;c");
            samples.iter().for_each(|sample| sample.assert_attributes(&[("k8s.container.name", name)]));
        }
        for sample in of_container(&recording.samples, 2).iter() {
            sample.assert_attributes(&[
                ("service.name", "checkout"),
                ("service.namespace", "shop"),
                ("service.version", "2.1"),
                ("service.instance.id", &format!("shop.{pod}.server")),
                ("k8s.pod.name", &pod),
                ("k8s.pod.uid", &uid),
                ("k8s.namespace.name", "shop"),
                ("k8s.node.name", Kubernetes::NODE),
                ("k8s.deployment.name", "checkout"),
                ("k8s.replicaset.name", pod.rsplit_once('-').unwrap().0),
                ("k8s.pod.label.app", ""),
                ("container.image.name", "shop/checkout"),
                ("container.runtime.name", "containerd"),
            ]);
            assert!(sample.attributes.len() <= MAX_ATTRIBUTES, "{:?}", sample.attributes);
        }
        assert!(!recording.log.contains("not answering"), "{}", recording.log);
    });
}

#[test]
fn a_full_node_is_listed_without_etcd_and_a_rollout_names_its_service() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        let (cgroups, cluster) = (Cgroups::new(), Kubernetes::start_without_consistent_cache());
        let pod = |number| {
            format!(
                "{{ apiVersion: v1, kind: Pod, metadata: {{ name: cart-5d8f7c-{number}, annotations: {{ padding: {} }}, \
                 labels: {{ rollouts-pod-template-hash: 5d8f7c }}, ownerReferences: [{{ apiVersion: apps/v1, \
                 kind: ReplicaSet, name: cart-5d8f7c, uid: a, controller: true }}] }}, \
                 spec: {{ nodeName: {}, containers: [{{ name: app, image: app }}] }} }}\n---\n",
                "x".repeat(20_000),
                Kubernetes::NODE
            )
        };
        cluster.apply(&String::from_iter((10..40).map(pod)));
        cluster.report_container("cart-5d8f7c-39", "containerStatuses", "app", &reported_id(1));
        let uid = cluster.uid_of("cart-5d8f7c-39");
        let lists_of_etcd = || {
            let metrics = cluster.kubectl(&["get", "--raw=/metrics"]);
            let is_count =
                |line: &&str| line.starts_with("apiserver_storage_list_total") && line.contains("pods\"");
            metrics.lines().find(is_count).expect("the cache was filled from etcd").to_owned()
        };

        let before = lists_of_etcd();
        let (collector, agent) = (Collector::start(), start_agent("", ""));
        run(&mut spin_in(&cgroups, &uid, 1, "300"));
        let samples = of_container(&agent.finish(collector).samples, 1);
        assert_eq!(lists_of_etcd(), before);
        samples.assert_share(1.0, "named", |sample| {
            ["service.name", "k8s.replicaset.name", "k8s.deployment.name"].map(|key| sample.attribute(key))
                == ["cart", "cart-5d8f7c", ""]
        });
    });
}

#[test]
fn services_rules_and_opt_outs_go_by_labels_and_annotations() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        let (cgroups, cluster) = (Cgroups::new(), Kubernetes::start());
        let labels =
            "labels: { app.kubernetes.io/name: by-label, app.kubernetes.io/version: v9, team: payments }";
        let annotations = "annotations: { resource.opentelemetry.io/service.name: by-annotation, owner: ops, private: hunter2 }";
        let pods = [
            ("plain", String::new()),
            ("labelled", labels.into()),
            ("annotated", format!("{labels}, {annotations}")),
            ("secret", "labels: { tier: secret }".into()),
            ("shy", "annotations: { stacktap/profile: 'false' }".into()),
        ];
        let mut uids = Vec::new();
        for ((name, metadata), number) in pods.iter().zip(0..) {
            uids.push(cluster.create_pod(name, metadata));
            cluster.report_container(name, "containerStatuses", "app", &reported_id(number));
        }

        let collector = Collector::start();
        let rules =
            "targets: { include: [{ k8s.namespace.name: shop }], exclude: [{ k8s.pod.label.tier: secret }] }";
        let agent = start_agent(rules, "labels: [team], annotations: [owner], service_from_labels: true");
        for (uid, number) in uids.iter().zip(0..5).rev() {
            run(&mut spin_in(&cgroups, uid, number, "400"));
        }
        wait_until("the last to run has arrived", || !of_container(&collector.samples(), 0).is_empty());
        assert!(of_container(&collector.samples(), 4).is_empty());
        // An opt-out can be withdrawn while its process runs.
        let mut shy = Running::start(&mut spin_in(&cgroups, &uids[4], 4, "600000"));
        cluster.kubectl(&["annotate", "pod", "-n", "shop", "shy", "stacktap/profile-"]);
        wait_until("it is profiled", || shy.is_alive() && of_container(&collector.samples(), 4).len() > 10);

        let samples = agent.finish(collector).samples;
        assert!(samples.iter().all(|sample| sample.attribute("k8s.namespace.name") == "shop"
            && sample.attribute("k8s.pod.name") != "secret"));
        for (number, expected) in [
            (0, ["plain", "3", "", ""]),
            (1, ["by-label", "v9", "payments", ""]),
            (2, ["by-annotation", "v9", "payments", "ops"]),
        ] {
            let keys = ["service.name", "service.version", "k8s.pod.label.team", "k8s.pod.annotation.owner"];
            of_container(&samples, number).assert_share(1.0, expected[0], |sample| {
                keys.map(|key| sample.attribute(key)) == expected
                    && sample.attribute("k8s.pod.annotation.private").is_empty()
            });
        }
    });
}

#[test]
fn in_a_pod_it_needs_no_configuration() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        let (cgroups, cluster) = (Cgroups::new(), Kubernetes::start());
        cluster.create_pod("stacktap-x7k2p", "");
        let uid = cluster.create_pod("cart", "");
        // CRI-O, under the kubelet's other cgroup driver.
        cluster.report_container("cart", "containerStatuses", "app", &format!("cri-o://{}", container_id(1)));
        shell(
            "account=/var/run/secrets/kubernetes.io/serviceaccount; mkdir -p $account; \
             cp stacktap.token $account/token; cp server.crt $account/ca.crt; printf shop >$account/namespace",
        );
        let variables = [
            ("KUBERNETES_SERVICE_HOST", "127.0.0.1"),
            ("KUBERNETES_SERVICE_PORT", "6443"),
            ("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:4317"),
        ];
        let in_pod = [
            "unshare",
            "--uts",
            "sh",
            "-c",
            "busybox hostname stacktap-x7k2p; exec \"$0\" run",
            &built("release/stacktap"),
        ];
        let collector = Collector::start();
        let agent = Agent::launch(command(&in_pod).envs(variables));
        run(&mut cgroups
            .command(&format!("kubepods/burstable/pod{uid}/crio-{}", container_id(1)), &["./spin", "2000"]));

        let recording = agent.finish(collector);
        of_container(&recording.samples, 1).assert_share(1.0, "named", |sample| {
            ["service.name", "k8s.container.name", "container.runtime.name", "host.name"]
                .map(|key| sample.attribute(key))
                == ["cart", "app", "cri-o", Kubernetes::NODE]
        });
        assert!(!recording.log.contains("WARN"), "{}", recording.log);
    });
}

#[test]
#[ignore = "make test-all"]
fn a_hanging_or_restarting_api_server_only_delays_samples() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        let (cgroups, mut cluster) = (Cgroups::new(), Kubernetes::start());
        let uid = cluster.create_pod("patient", "");
        cluster.report_container("patient", "containerStatuses", "app", &reported_id(1));
        let _patient = Running::start(&mut spin_in(&cgroups, &uid, 1, "600000"));

        cluster.signal(Signal::STOP);
        let collector = Collector::start();
        let mut agent = start_agent("", "");
        let named = |name| collector.samples().with("k8s.pod.uid", &uid).with("k8s.pod.name", name).len();
        agent.0.wait_for_output("Kubernetes is not answering");
        assert!(collector.samples().with("k8s.pod.uid", &uid).is_empty());
        cluster.signal(Signal::CONT);
        wait_until("the samples arrive, with the name", || named("patient") > 500);
        assert_eq!(agent.0.output().matches("WARN").count(), 1, "{}", agent.0.output());

        // In mid-watch too: a pod that is not known shows that the server hangs.
        cluster.signal(Signal::STOP);
        let so_far = named("patient");
        wait_until("the first outage is well over", || named("patient") > so_far + 1500);
        let _stranger =
            Running::start(&mut spin_in(&cgroups, &uid.replace(|_| true, "0")[..32], 3, "600000"));
        wait_until("a second warning", || agent.0.output().matches("WARN").count() == 2);

        cluster.kill();
        let so_far = named("patient");
        wait_until("the name outlasts the server", || named("patient") > so_far + 200);
        cluster.resume();
        let later = cluster.create_pod("later", "");
        cluster.report_container("later", "containerStatuses", "app", &reported_id(2));
        let _later = Running::start(&mut spin_in(&cgroups, &later, 2, "600000"));
        wait_until("the watch has resumed", || !collector.samples().with("k8s.pod.name", "later").is_empty());

        let recording = agent.finish(collector);
        assert!(of_container(&recording.samples, 3).is_empty() && recording.figure("dropped_undecided") > 0);
        assert!(recording.log.contains("Check `kubernetes.node_name`"), "{}", recording.log);
        assert!(recording.log.matches("WARN").count() <= 2, "{}", recording.log);
    });
}

#[test]
fn without_credentials_one_warning_says_so_and_switched_off_none_does() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        let cgroups = Cgroups::new();
        let uid = "11111111-2222-3333-4444-555555555555";
        for (enabled, warnings) in [(true, 1), (false, 0)] {
            let recording =
                Agent::profile(&format!("frequency: 199, kubernetes: {{ enabled: {enabled} }}"), || {
                    drop(run(&mut spin_in(&cgroups, uid, 1, "400")))
                });
            of_container(&recording.samples, 1)
                .assert_share(1.0, "the uid", |sample| sample.attribute("k8s.pod.uid") == uid);
            assert_eq!(
                (recording.log.matches("WARN").count(), recording.log.matches("no credentials").count()),
                (warnings, warnings)
            );
        }
    });
}

#[test]
fn a_pods_opt_out_covers_the_containers_nested_in_it() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        let (cgroups, cluster) = (Cgroups::new(), Kubernetes::start());
        let pods = [("open", "", 1), ("shy", "annotations: { stacktap/profile: 'false' }", 2)];
        let uids = pods.map(|(name, metadata, _)| cluster.create_pod(name, metadata));
        let collector = Collector::start();
        let agent = start_agent("docker: { enabled: false }", "");
        for (uid, (name, _, number)) in uids.iter().zip(pods) {
            cluster.report_container(name, "containerStatuses", "app", &reported_id(10 + number));
            let nested =
                format!("kubepods/pod{uid}/{}/docker/{}", container_id(10 + number), container_id(number));
            run(&mut cgroups.command(&nested, &["./spin", "500"]));
        }
        let samples = agent.finish(collector).samples;
        assert!(of_container(&samples, 1).len() > 50 && of_container(&samples, 2).is_empty());
    });
}
