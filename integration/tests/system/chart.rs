//! The Helm chart and the other manifests, on a real API server. The test plays the kubelet.

use std::collections::BTreeSet;
use std::fs;

use serde_json::{Value, json};
use stacktap_integration::workloads::compile;
use stacktap_integration::*;

use crate::privileges::{LEAST, bounding_set};

const ENDPOINT: &str = "--set=endpoint=http://127.0.0.1:4317";

fn texts(list: &Value) -> Vec<&str> {
    list.as_array().unwrap().iter().map(|item| item.as_str().unwrap()).collect()
}

#[test]
fn it_demands_a_destination_and_refuses_a_typo() {
    isolated(|| {
        for (flags, message) in
            [(&[][..], "needs a destination"), (&[ENDPOINT, "--set=resorces=1"], "resorces")]
        {
            let output = Kubernetes::helm("template", flags).output().unwrap();
            let error = String::from_utf8_lossy(&output.stderr);
            assert!(!output.status.success() && error.contains(message), "{error}");
        }
        let flags =
            ["--set=exporters.pyroscope.endpoint=http://pyroscope:4040,receiver.kubernetes.enabled=false"];
        let rendered = run(&mut Kubernetes::helm("template", &flags));
        assert!(
            rendered.contains(r#"exporters: ["pyroscope"]"#) && !rendered.contains("ClusterRole"),
            "{rendered}"
        );
    });
}

#[test]
fn the_api_server_takes_it_and_its_account_can_do_what_the_agent_needs_and_no_more() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        let (cgroups, cluster) = (Cgroups::new(), Kubernetes::start());
        let _controllers = cluster.start_controllers();
        let get = |what: &str| -> Value {
            serde_json::from_str(&cluster.kubectl(&["get", "-n", "agents", what, "-o=json"])).unwrap()
        };
        let enforce = |level: &str| {
            let label = format!("pod-security.kubernetes.io/enforce={level}");
            cluster.kubectl(&["label", "--overwrite", "namespace", "agents", &label]);
        };
        cluster.apply(&format!(
            "{{ apiVersion: v1, kind: Node, metadata: {{ name: {}, labels: {{ kubernetes.io/os: linux }} }}, \
             spec: {{ taints: [{{ key: dedicated, effect: NoSchedule }}] }} }}",
            Kubernetes::NODE
        ));
        cluster.kubectl(&["create", "namespace", "agents"]);
        enforce("baseline");
        run(&mut Kubernetes::helm("install", &[ENDPOINT]));
        wait_until("Pod Security refuses the pod", || {
            get("events").to_string().contains("violates PodSecurity")
        });
        enforce("privileged");
        let pod = || get("pods")["items"][0].clone();
        wait_until("the tainted node has its pod", || pod().is_object());
        let first = pod();
        assert_eq!((&first["spec"]["priority"], &first["spec"]["hostPID"]), (&json!(1000), &json!(true)));

        run(&mut Kubernetes::helm("upgrade", &[ENDPOINT, "--set=receiver.frequency=199"]));
        let checksum = |pod: &Value| pod["metadata"]["annotations"]["checksum/config"].clone();
        wait_until("the pod is replaced", || ![Value::Null, checksum(&first)].contains(&checksum(&pod())));

        let spec = pod()["spec"].clone();
        let account = spec["serviceAccountName"].as_str().unwrap();
        for namespace in ["agents", "shop", "kube-system"] {
            let rights = |account: &str| {
                let user = format!("--as=system:serviceaccount:agents:{account}");
                let table = cluster.kubectl(&["auth", "can-i", "--list", "-n", namespace, &user]);
                BTreeSet::from_iter(
                    table.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")),
                )
            };
            assert_eq!(Vec::from_iter(&rights(account) - &rights("anyone")), ["pods [] [] [list watch]"]);
        }

        // The container, with the chart's file, arguments, token, capabilities and read-only root.
        let container = &spec["containers"][0];
        fs::write(
            "stacktap.yaml",
            get("configmap/fleet-stacktap")["data"]["stacktap.yaml"].as_str().unwrap(),
        )
        .unwrap();
        fs::write("token", cluster.kubectl(&["create", "token", "-n", "agents", account])).unwrap();
        let security = &container["securityContext"];
        assert_eq!(security["readOnlyRootFilesystem"], true);
        assert_eq!(texts(&security["capabilities"]["add"]).join(",").to_lowercase(), LEAST.join(","));
        shell(&format!(
            "account=root/var/run/secrets/kubernetes.io/serviceaccount; mkdir -p $account root/{{proc,sys,etc/stacktap}}; \
             cp token $account; cp server.crt $account/ca.crt; printf agents >$account/namespace; \
             cp stacktap.yaml root/etc/stacktap; cp {} root; \
             cp --parents -L /usr/bin/setpriv $(ldd /usr/bin/setpriv | grep -o '/[^ ]*') root; mount --bind root root; mount -o remount,bind,ro root; \
             mount -t proc proc root/proc; mount -t sysfs -o ro sysfs root/sys; ip address add 192.0.2.7/32 dev lo",
            built("release/stacktap")
        ));
        let mut agent = command(&["chroot", "root", "/usr/bin/setpriv", &bounding_set(&LEAST), "/stacktap"]);
        agent.args(texts(&container["args"])).env("NODE_NAME", Kubernetes::NODE);
        let (uid, id) = (cluster.create_pod("cart", ""), container_id(1));
        let collector = Collector::start();
        let agent = Agent::launch(
            agent.env("KUBERNETES_SERVICE_HOST", "127.0.0.1").env("KUBERNETES_SERVICE_PORT", "6443"),
        );
        for probe in
            ["startupProbe", "livenessProbe", "readinessProbe"].map(|name| &container[name]["httpGet"])
        {
            assert_eq!(probe["port"], container["ports"][0]["name"]);
            let (port, path) = (&container["ports"][0]["containerPort"], probe["path"].as_str().unwrap());
            shell(&format!("busybox wget -qO- http://192.0.2.7:{port}{path}"));
        }
        cluster.report_container("cart", "containerStatuses", "app", &format!("containerd://{id}"));
        run(&mut cgroups.command(&format!("kubepods/pod{uid}/{id}"), &["./spin", "700"]));

        agent.0.signal(rustix::process::Signal::TERM);
        let log = agent.0.finish();
        collector.finish().with("k8s.pod.name", "cart").of("spin").assert_calls("main;a;b;c");
        assert!(!log.contains(r#""level":"warn""#) && !log.contains(r#""level":"error""#), "{log}");
        run(&mut Kubernetes::helm("upgrade", &[ENDPOINT, "--set=extraCapabilities={SYS_ADMIN}"]));

        cluster.kubectl(&["apply", "-n", "shop", "-f", &Kubernetes::manifest("sidecar.yaml")]);
        let file = cluster.kubectl(&[
            "get",
            "-n",
            "shop",
            "cm/stacktap-sidecar",
            r"-o=jsonpath={.data.stacktap\.yaml}",
        ]);
        fs::write("sidecar.yaml", file).unwrap();
        run(&mut stacktap(&["validate", "--config=sidecar.yaml"]));
        let debug = format!(
            "debug -n shop cart --image=stacktap --target=app --profile=general --custom={} -- stacktap record",
            Kubernetes::manifest("debug.yaml")
        );
        cluster.kubectl(&Vec::from_iter(debug.split(' ')));
        let added = "-o=jsonpath={.spec.ephemeralContainers[0].securityContext.capabilities.add}";
        let added: Value =
            serde_json::from_str(&cluster.kubectl(&["get", "-n", "shop", "pod/cart", added])).unwrap();
        assert_eq!(added, security["capabilities"]["add"]);
    });
}
