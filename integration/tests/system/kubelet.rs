//! The chart, the sidecar and `kubectl debug` on a real node, in one boot.

use std::fs;

use serde_json::Value;
use stacktap_integration::workloads::{compile, spin_with_leaf};
use stacktap_integration::*;

const IMAGE: &str = "example.invalid/shop/app:3";

/// Each program of the image burns CPU in a function of its own name.
fn import_programs(docker: &Docker) {
    shell("mkdir app; cp /bin/busybox app");
    for program in ["web", "cache", "secret", "orders"] {
        compile("bursts.c", &format!("app/{program}"), &["-static", &format!("-DWORK={program}")]);
    }
    spin_with_leaf("report", "app/report", &["-static"]);
    shell("tar -C app -cf app.tar .");
    docker.cli(&["import", "--change=USER 65534", "app.tar", IMAGE]);
}

fn container(name: &str, command: &str, keys: &str) -> String {
    format!("{{ name: {name}, image: '{IMAGE}', command: [{command}], {keys} }}")
}

/// The first pod with this label, or null.
fn pod(node: &Node, label: &str) -> Value {
    let pods = node.cluster.kubectl(&["get", "pods", "--all-namespaces", "--selector", label, "-o=json"]);
    serde_json::from_str::<Value>(&pods).unwrap()["items"][0].clone()
}

fn agent(node: &Node) -> Value {
    pod(node, "app.kubernetes.io/name=stacktap")
}

fn text<'a>(object: &'a Value, path: &str) -> &'a str {
    object.pointer(path).and_then(Value::as_str).unwrap_or_default()
}

fn wait_for_phase(node: &mut Node, label: &str, phase: &str) -> Value {
    node.wait_until(&format!("{label} is {phase}"), |node| text(&pod(node, label), "/status/phase") == phase);
    pod(node, label)
}

/// Waits for a program's samples, and checks their stacks.
fn samples_of(node: &mut Node, collector: &Collector, program: &str) -> Samples {
    let samples = || collector.samples().of(program);
    node.wait_until(&format!("{program} has samples"), |_| samples().within(program).len() >= 10);
    samples().within(program).assert_share(0.9, program, |sample| {
        sample.is_whole() && sample.passes_through(&["_start", "main", program])
    });
    samples()
}

/// Every sample has the names that Kubernetes has for this container, and those in `more`.
fn assert_named(samples: &Samples, pod: &Value, container: &str, more: &[(&str, &str)]) {
    let statuses = pod["status"]["containerStatuses"].as_array().unwrap();
    let status = statuses.iter().find(|status| status["name"] == container).unwrap();
    let name = text(pod, "/metadata/name");
    for sample in samples.iter() {
        sample.assert_attributes(&[
            ("host.name", Kubernetes::NODE),
            ("k8s.node.name", Kubernetes::NODE),
            ("k8s.namespace.name", "shop"),
            ("k8s.pod.name", name),
            ("k8s.pod.uid", text(pod, "/metadata/uid")),
            ("k8s.container.name", container),
            ("container.id", text(status, "/containerID").strip_prefix("containerd://").unwrap()),
            ("container.runtime.name", "containerd"),
            ("container.image.name", "example.invalid/shop/app"),
            ("container.image.tags", "[3]"),
            ("service.namespace", "shop"),
            ("service.instance.id", &format!("shop.{name}.{container}")),
        ]);
        sample.assert_attributes(more);
    }
}

fn start_opted_out(node: &mut Node, name: &str) -> Value {
    node.cluster.apply(&format!(
        "{{ apiVersion: v1, kind: Pod, spec: {{ terminationGracePeriodSeconds: 1, containers: [{}] }}, \
         metadata: {{ name: {name}, labels: {{ app: {name} }}, annotations: {{ stacktap/profile: 'false' }} }} }}",
        container("secret", "/secret", "")
    ));
    wait_for_phase(node, &format!("app={name}"), "Running")
}

/// Debian's kernel refuses the default capabilities until it has the setting of other kernels.
fn install_chart(node: &mut Node) {
    node.cluster.kubectl(&["create", "namespace", "agents"]);
    node.cluster.kubectl(&["label", "namespace", "agents", "pod-security.kubernetes.io/enforce=privileged"]);
    // An emulated kubelet can be slower to report a container than the default wait allows.
    let values = format!("--set=endpoint=http://{}:4317,receiver.targets.metadata_wait=2m", Node::GATEWAY);
    // Batches this short are not gathered, so a request tells when its samples were taken.
    run(&mut Kubernetes::helm("install", &[&values, "--set=receiver.collection_interval=9s"]));
    node.wait_until("the status of the agent has the remedy", |node| {
        agent(node)["status"].to_string().contains("perf_event_paranoid is 3, so grant CAP_SYS_ADMIN")
    });
    node.guest.shell("sysctl kernel.perf_event_paranoid=2");
    node.wait_until("the agent is ready", |node| {
        agent(node)["status"]["containerStatuses"][0]["ready"] == true
    });
}

fn assert_both_containers_are_named(node: &mut Node, collector: &Collector) {
    let from_volume = "/busybox, sh, -c, '/busybox cp /cache /scratch && exec /scratch/cache'";
    node.cluster.apply(&format!(
        "{{ apiVersion: apps/v1, kind: Deployment, metadata: {{ name: cart }}, spec: {{ \
         selector: {{ matchLabels: {{ app: cart }} }}, template: {{ metadata: {{ labels: {{ app: cart }} }}, spec: {{ \
         terminationGracePeriodSeconds: 1, volumes: [{{ name: scratch, emptyDir: {{ medium: Memory }} }}], \
         containers: [{}, {}] }} }} }} }}",
        container("web", "/web", ""),
        container("cache", from_volume, "volumeMounts: [{ name: scratch, mountPath: /scratch }]")
    ));
    let cart = wait_for_phase(node, "app=cart", "Running");
    let names = [
        ("service.name", "cart"),
        ("k8s.deployment.name", "cart"),
        ("k8s.replicaset.name", text(&cart, "/metadata/ownerReferences/0/name")),
    ];
    for name in ["web", "cache"] {
        assert_named(&samples_of(node, collector, name), &cart, name, &names);
    }
}

fn assert_a_short_job_is_named(node: &mut Node, collector: &Collector) {
    node.cluster.apply(&format!(
        "{{ apiVersion: batch/v1, kind: Job, metadata: {{ name: nightly }}, spec: {{ template: {{ spec: {{ \
         restartPolicy: Never, containers: [{{ name: report, image: '{IMAGE}', command: [/report, '1500'] }}] }} }} }} }}"
    ));
    let job = wait_for_phase(node, "job-name=nightly", "Succeeded");
    node.cluster.kubectl(&["delete", "-n", "shop", "job/nightly"]);
    let names = [("service.name", "nightly"), ("k8s.job.name", "nightly"), ("k8s.cronjob.name", "")];
    assert_named(&samples_of(node, collector, "report"), &job, "report", &names);
}

/// A stopped agent lets go of nothing. So a deletion that ends meanwhile never waits for the agent.
fn assert_deletion_does_not_wait(node: &mut Node) {
    let cart = pod(node, "app=cart");
    let open_files = "ls -l /proc/$(pidof stacktap)/fd";
    let holds_programs = |files: String| ["/web\n", "/cache"].map(|name| files.contains(name));
    assert_eq!(holds_programs(node.guest.shell(&format!("killall -STOP stacktap; {open_files}"))), [true; 2]);
    node.cluster.kubectl(&["delete", "-n", "shop", "deployment/cart"]);
    node.wait_until("the pod is gone", |node| pod(node, "app=cart").is_null());
    let mounts = node.guest.shell("cat /proc/mounts; killall -CONT stacktap");
    assert!(!mounts.contains(text(&cart, "/metadata/uid")), "{mounts}");
    assert_eq!(node.guest.shell("sed -n '/ busy/p' /var/log/kubelet /var/log/containerd"), "");
    node.wait_until("the agent has closed the programs of the pod", |node| {
        holds_programs(node.guest.shell(open_files)) == [false; 2]
    });
}

/// Ends the agent, so that all that it would ever send has arrived.
fn stop_agent(node: &mut Node, restarts: &Value) {
    assert_eq!(&agent(node)["status"]["containerStatuses"][0]["restartCount"], restarts);
    let log = node.guest.shell(&format!("cat /var/log/pods/agents_*/stacktap/{restarts}.log"));
    assert!(!log.contains(r#""level":"error""#), "{log}");
    node.cluster.kubectl(&["delete", "-n", "agents", "daemonset/fleet-stacktap"]);
    node.wait_until("the agent is gone", |node| agent(node).is_null());
}

fn assert_the_sidecar_profiles_its_pod(node: &mut Node, collector: &Collector) {
    let manifest = fs::read_to_string(Kubernetes::manifest("sidecar.yaml")).unwrap();
    let program = format!("{IMAGE}\n      command: [/orders]");
    node.cluster.apply(
        &manifest.replace("gateway.observability", Node::GATEWAY).replace("stacktap-demo-orders", &program),
    );
    for sample in samples_of(node, collector, "orders").iter() {
        sample.assert_attributes(&[
            ("service.name", "orders"),
            ("k8s.pod.name", "orders"),
            ("k8s.namespace.name", "shop"),
        ]);
    }
}

fn assert_kubectl_debug_records(node: &Node) {
    let debug = format!(
        "debug -n shop orders --target=orders --image=stacktap --attach --quiet --profile=general --custom={} \
         -- stacktap record -d 10s --format folded -o -",
        Kubernetes::manifest("debug.yaml")
    );
    let stacks = node.cluster.kubectl(&Vec::from_iter(debug.split(' ')));
    assert!(stacks.contains(";main;orders"), "{stacks}");
}

#[test]
#[ignore = "make test-all"]
fn pods_of_a_real_node_are_profiled() {
    alone(|| {
        let docker = Docker::start();
        let agent_images = ["stacktap:latest", concat!("stacktap:", env!("CARGO_PKG_VERSION"))];
        docker.build_agent(&agent_images);
        import_programs(&docker);
        let node = &mut Node::start(docker, &[&agent_images[..], &[IMAGE]].concat());
        let collector = Collector::start_as(
            &format!("otlp: {{ protocols: {{ grpc: {{ endpoint: '{}:4317' }} }} }}", Node::GATEWAY),
            "profiles: { receivers: [otlp], exporters: [file] }",
        );

        let older = start_opted_out(node, "older");
        install_chart(node);
        let restarts = agent(node)["status"]["containerStatuses"][0]["restartCount"].clone();
        let newer = start_opted_out(node, "newer");
        assert_both_containers_are_named(node, &collector);
        assert_a_short_job_is_named(node, &collector);
        assert_deletion_does_not_wait(node);

        // Only the annotation has kept this pod out.
        assert!(collector.samples().of("secret").is_empty());
        let allowed = collector.requests().len();
        node.cluster.kubectl(&["annotate", "-n", "shop", "pod/older", "stacktap/profile-"]);
        assert_named(&samples_of(node, &collector, "secret"), &older, "secret", &[("service.name", "older")]);
        stop_agent(node, &restarts);
        for (index, request) in collector.requests().iter().enumerate() {
            let has = |pod| !request.with("k8s.pod.uid", text(pod, "/metadata/uid")).is_empty();
            assert!(!has(&newer) && (index >= allowed || !has(&older)), "request {index}");
        }
        assert_named(&collector.samples().of("secret"), &older, "secret", &[]);

        node.cluster.kubectl(&["delete", "-n", "shop", "pod/older", "pod/newer"]);
        assert_the_sidecar_profiles_its_pod(node, &collector);
        assert_kubectl_debug_records(node);
    });
}
