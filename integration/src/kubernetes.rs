//! A real API server with etcd and RBAC. Unless it has a [`Node`](crate::Node), the test plays the
//! kubelet's part, by running processes in a pod's cgroups and reporting their ids.

use std::fs;
use std::process::Command;

use rustix::process::Signal;

use crate::built;
use crate::process::{Running, command, run, shell, wait_until};

pub struct Kubernetes {
    server: Option<Running>,
    flags: &'static str,
    _etcd: Running,
}

impl Kubernetes {
    pub const NODE: &str = "node-1";
    /// A file with the credentials of stacktap's service account, which has only the documented role.
    pub const KUBECONFIG: &str = "stacktap.kubeconfig";

    pub fn start() -> Self {
        Self::start_with(6443, "--bind-address=127.0.0.1 --disable-admission-plugins=ServiceAccount")
    }

    /// Behaves as the releases that read a list from etcd, unless it asks for version 0.
    pub fn start_without_consistent_cache() -> Self {
        Self::start_with(
            6443,
            "--bind-address=127.0.0.1 --disable-admission-plugins=ServiceAccount \
             --emulated-version=1.31 --feature-gates=ConsistentListFromCache=false",
        )
    }

    /// Listens where pods look for it, at 192.0.2.1:443, so that they need no kube-proxy.
    pub fn start_for_pods() -> Self {
        Self::start_with(443, "--secure-port=443 --kubelet-preferred-address-types=InternalIP")
    }

    fn start_with(port: u16, flags: &'static str) -> Self {
        shell(
            "openssl req -x509 -newkey rsa:2048 -nodes -keyout server.key -out server.crt -subj /CN=api \
             -addext subjectAltName=IP:127.0.0.1,IP:192.0.2.1 -addext basicConstraints=CA:FALSE 2>/dev/null; \
             echo 'admin-token,admin,admin,system:masters' >tokens.csv; mkdir etcd; mount -t tmpfs none etcd",
        );
        let server = format!("127.0.0.1:{port}");
        write_kubeconfig("admin.kubeconfig", &server, "admin-token");
        let etcd = Running::start(&mut command(&[&built("rig/etcd/usr/bin/etcd"), "--data-dir=etcd"]));
        let mut cluster = Self { server: None, flags, _etcd: etcd };
        cluster.resume();
        cluster.kubectl(&["apply", "-f", &Self::manifest("rbac.yaml")]);
        let token = cluster.kubectl(&["create", "token", "-n", "kube-system", "stacktap"]);
        write_kubeconfig(Self::KUBECONFIG, &server, &token);
        fs::write("stacktap.token", token).unwrap();
        cluster.kubectl(&["create", "namespace", "shop"]);
        cluster
    }

    pub fn resume(&mut self) {
        let flags = "--etcd-servers=http://127.0.0.1:2379 --advertise-address=127.0.0.1 \
            --endpoint-reconciler-type=none --tls-cert-file=server.crt --tls-private-key-file=server.key \
            --authorization-mode=RBAC --token-auth-file=tokens.csv --service-cluster-ip-range=192.0.2.0/24 \
            --service-account-issuer=https://127.0.0.1 --service-account-key-file=server.key \
            --service-account-signing-key-file=server.key";
        let mut server = Running::start(
            command(&[&built("rig/kubernetes/bin/kube-apiserver")])
                .args(flags.split_whitespace())
                .args(self.flags.split(' ')),
        );
        wait_until("the API server is ready", || {
            assert!(server.is_alive(), "{}", server.output());
            let ask = |path| kubectl().args(["get", "--raw", path]).output().unwrap().status.success();
            ask("/readyz") && ask("/api/v1/namespaces/kube-system")
        });
        self.server = Some(server);
    }

    pub fn kill(&mut self) {
        self.server = None;
    }

    pub fn signal(&self, signal: Signal) {
        self.server.as_ref().unwrap().signal(signal);
    }

    /// Turns Deployments, DaemonSets and Jobs into pods.
    pub fn start_controllers(&self) -> Running {
        let flags = [
            "--kubeconfig=admin.kubeconfig",
            "--controllers=deployment,replicaset,job,daemonset",
            "--leader-elect=false",
            "--secure-port=0",
        ];
        Running::start(command(&[&built("rig/kubernetes/bin/kube-controller-manager")]).args(flags))
    }

    /// The rest of a control plane: the scheduler and every controller.
    pub fn start_control_plane(&self) -> [Running; 2] {
        let start = |program: &str, flags: &[&str]| {
            Running::start(
                command(&[&built(&format!("rig/kubernetes/bin/{program}"))])
                    .args(["--kubeconfig=admin.kubeconfig", "--leader-elect=false", "--secure-port=0"])
                    .args(flags),
            )
        };
        // An emulated node may be late with its heartbeat.
        let flags = ["--root-ca-file=server.crt", "--node-monitor-grace-period=10m"];
        [start("kube-scheduler", &[]), start("kube-controller-manager", &flags)]
    }

    /// Helm, for the release `fleet` of the chart in the namespace `agents`.
    pub fn helm(verb: &str, flags: &[&str]) -> Command {
        let mut helm = command(&[&built("rig/compose/bin/helm"), verb, "fleet", &Self::manifest("chart")]);
        helm.arg("--namespace=agents").args(flags);
        helm.env("KUBECONFIG", "admin.kubeconfig").env("HOME", std::env::current_dir().unwrap());
        helm
    }

    /// The path of a file of `docker/kubernetes`.
    pub fn manifest(name: &str) -> String {
        crate::repository().join("docker/kubernetes").join(name).to_str().unwrap().into()
    }

    pub fn kubectl(&self, arguments: &[&str]) -> String {
        run(kubectl().args(arguments)).trim().into()
    }

    pub fn apply(&self, manifest: &str) {
        fs::write("manifest.yaml", manifest).unwrap();
        self.kubectl(&["apply", "-n", "shop", "-f", "manifest.yaml"]);
    }

    /// Creates a pod with one container, `app`, and returns its uid. `metadata` holds further keys.
    pub fn create_pod(&self, name: &str, metadata: &str) -> String {
        self.apply(&format!(
            "{{ apiVersion: v1, kind: Pod, metadata: {{ name: {name}, {metadata} }}, \
             spec: {{ nodeName: {}, containers: [{{ name: app, image: 'shop/app:3' }}] }} }}",
            Self::NODE
        ));
        self.uid_of(name)
    }

    pub fn uid_of(&self, pod: &str) -> String {
        self.kubectl(&["get", "pod", "-n", "shop", pod, "-o=jsonpath={.metadata.uid}"])
    }

    /// Reports a container as a kubelet would. `list` is `containerStatuses` or one of its kin.
    pub fn report_container(&self, pod: &str, list: &str, name: &str, id: &str) {
        let status = format!(
            r#"{{"name":"{name}","containerID":"{id}","image":"","imageID":"","ready":true,"restartCount":0}}"#
        );
        self.kubectl(&[
            "patch",
            "pod",
            "-n",
            "shop",
            pod,
            "--subresource=status",
            "--type=merge",
            "-p",
            &format!(r#"{{"status":{{"{list}":[{status}]}}}}"#),
        ]);
    }
}

fn kubectl() -> Command {
    command(&[
        &built("rig/kubernetes/bin/kubectl"),
        "--kubeconfig=admin.kubeconfig",
        "--cache-dir=kubectl-cache",
    ])
}

pub(crate) fn write_kubeconfig(path: &str, server: &str, token: &str) {
    let config = format!(
        "apiVersion: v1\nkind: Config\ncurrent-context: test\n\
         clusters: [{{ name: test, cluster: {{ server: 'https://{server}', certificate-authority: server.crt }} }}]\n\
         users: [{{ name: test, user: {{ token: '{token}' }} }}]\n\
         contexts: [{{ name: test, context: {{ cluster: test, user: test }} }}]\n"
    );
    fs::write(path, config).unwrap();
}
