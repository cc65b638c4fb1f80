//! Opt-outs by the annotations of pods.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::{TcpListener, TcpStream};

use rustix::process::Signal;

use super::*;

const SHY_POD: &str = "annotations: { stacktap/profile: 'false' }";

fn in_pod(uid: &str, number: u32) -> String {
    format!("kubepods/pod{uid}/cri-containerd-{}", container_id(number))
}

/// Lets the agent find the cluster through this file. Containers are never reported, so names are not waited for.
fn configure_cluster(kubeconfig: &str, frequency: u32, wait: &str) {
    Agent::configure(&format!(
        "frequency: {frequency}, collection_interval: 200ms, targets: {{ metadata_wait: {wait} }}, \
         kubernetes: {{ kubeconfig: {kubeconfig}, node_name: {} }}",
        Kubernetes::NODE
    ));
}

#[test]
fn a_silent_or_refusing_api_server_lets_no_pod_out() {
    isolated(|| {
        let (cgroups, cluster, _plain) = (Cgroups::new(), Kubernetes::start(), start_plain());
        let [shy_pod, open_pod] =
            [("shy", SHY_POD), ("open", "")].map(|(name, keys)| cluster.create_pod(name, keys));
        let [shy, open, nested] = [1, 2, 3].map(container_id);
        let _busy =
            [in_pod(&shy_pod, 1), in_pod(&open_pod, 2), format!("{}/docker/{nested}", in_pod(&shy_pod, 1))]
                .map(|path| spin_in(&cgroups, &path));

        cluster.signal(Signal::STOP);
        configure_cluster(Kubernetes::KUBECONFIG, 199, "0s");
        let (collector, mut agent) = (Collector::start(), Agent::from_file());
        agent.0.wait_for_output("may have opted out: Kubernetes has not answered");
        wait_for_more(&collector, "");
        assert_none_of(&collector.samples(), &[&shy, &open, &nested]);
        cluster.signal(Signal::CONT);
        wait_for_more(&collector, &open);

        cluster.signal(Signal::STOP);
        configure_cluster(Kubernetes::KUBECONFIG, 97, "0s");
        agent.reload("the sampler is restarted");
        wait_until("the known pod goes on", || {
            let samples = collector.samples().with("k8s.pod.name", "open");
            samples.filter(|sample| sample.period_nanos == 1_000_000_000 / 97).len() > 10
        });
        assert_none_of(&finish(agent, collector).samples, &[&shy, &nested]);
        cluster.signal(Signal::CONT);

        // With no role, the agent's own pod may have opted out too. Only a recording from inside chooses it.
        cluster.kubectl(&["delete", "clusterrolebinding", "stacktap"]);
        let may_list = || {
            shell(&format!(
                "{} --kubeconfig={} auth can-i list pods || true",
                built("rig/kubernetes/bin/kubectl"),
                Kubernetes::KUBECONFIG
            ))
        };
        wait_until("the role is gone", || may_list().starts_with("no"));
        let collector = Collector::start();
        let words = [&built("release/stacktap"), "run", "--config=stacktap.yaml"];
        let mut agent = Agent::launch(&mut cgroups.command(&in_pod(&open_pod, 4), &words));
        agent.0.wait_for_output("ERROR Kubernetes cannot be used");
        wait_for_more(&collector, "");
        let recording = finish(agent, collector);
        assert_none_of(&recording.samples, &[&shy, &open, &nested]);
        assert!(
            recording.log.contains("`list` and `watch` pods") && recording.figure("dropped_undecided") > 0
        );
        let words = [&built("release/stacktap"), "record", "-d", "1s", "-o", "recording.otlp"];
        let mut inside = cgroups.command(&in_pod(&open_pod, 4), &words);
        let samples =
            Recorder(Running::start(inside.env("KUBECONFIG", Kubernetes::KUBECONFIG))).finish().samples;
        assert!(samples.with("container.id", &open).len() > 10);
        assert_none_of(&samples, &[&shy, &nested]);
    });
}

#[test]
fn a_kubeconfig_works_beside_a_proxy() {
    isolated(|| {
        let (cgroups, cluster, _plain) = (Cgroups::new(), Kubernetes::start(), start_plain());
        let _busy = [("shy", SHY_POD, 1), ("open", "", 2)]
            .map(|(name, keys, number)| spin_in(&cgroups, &in_pod(&cluster.create_pod(name, keys), number)));
        let proxy = TcpListener::bind("127.0.0.1:3128").unwrap();
        thread::spawn(move || {
            for mut client in proxy.incoming().flatten() {
                let mut reader = BufReader::new(client.try_clone().unwrap());
                let head: Vec<_> =
                    (&mut reader).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
                assert_eq!(head[0], "CONNECT api.invalid:6443 HTTP/1.1");
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n").unwrap();
                let server = TcpStream::connect("127.0.0.1:6443").unwrap();
                relay((reader, client), (server.try_clone().unwrap(), server));
            }
        });

        // Nothing listens on port 1. 0.0.0.0 leads to this host, and is not loopback.
        for (server, proxy, exempt) in [
            ("127.0.0.1", "http://127.0.0.1:1", ""),
            ("0.0.0.0", "http://127.0.0.1:1", "0.0.0.0/8"),
            ("api.invalid", "127.0.0.1:3128", "other.invalid"),
        ] {
            let text = fs::read_to_string(Kubernetes::KUBECONFIG).unwrap();
            let moved =
                text.replace("127.0.0.1:6443'", &format!("{server}:6443', tls-server-name: 127.0.0.1"));
            fs::write("moved.kubeconfig", moved).unwrap();
            configure_cluster("moved.kubeconfig", 199, "0s");
            let collector = Collector::start();
            let variables = [("HTTPS_PROXY", proxy), ("NO_PROXY", exempt)];
            let agent = Agent::launch(stacktap(&["run", "--config=stacktap.yaml"]).envs(variables));
            wait_until(server, || collector.samples().with("k8s.pod.name", "open").len() > 10);
            assert_none_of(&finish(agent, collector).samples, &[&container_id(1)]);
        }
    });
}
