//! A Kubernetes node in a guest: a real kubelet, containerd and runc. A kubelet changes settings of
//! its whole machine, so it must never run outside one. The control plane stays outside, where it is fast.

use std::time::{Duration, Instant};

use crate::kubernetes::write_kubeconfig;
use crate::process::{Running, shell};
use crate::{Docker, Guest, Kubernetes, Machine, built, workloads};

/// Only a failure waits this long. Under emulation a pod can take minutes to start.
const TIMEOUT: Duration = Duration::from_secs(600);
const PAUSE_IMAGE: &str = "example.invalid/pause:1";

pub struct Node {
    pub guest: Guest,
    pub cluster: Kubernetes,
    _control_plane: [Running; 2],
}

impl Node {
    /// Where pods reach the test's servers.
    pub const GATEWAY: &str = "192.0.2.1";

    /// Returns once the node is ready, with these images of the daemon's.
    pub fn start(docker: Docker, images: &[&str]) -> Self {
        let rig = built("rig");
        shell(&format!(
            "cp -r {} guest; cp -r {} guest; mkdir guest/usr/bin; \
             cp {rig}/docker/usr/bin/{{containerd,containerd-shim-runc-v2,ctr,runc}} {rig}/kubernetes/bin/kubelet guest/usr/bin; \
             mke2fs -q -t ext4 disk 2G; \
             ip tuntap add mode tap name node; ip address add {}/24 dev node; ip link set node up; \
             ip route add 198.51.100.0/24 via 192.0.2.2; \
             mkdir pause; cp /bin/busybox pause/sleep; tar -C pause -cf pause.tar .",
            built("rig/node/root"),
            workloads::script("node"),
            Self::GATEWAY
        ));
        docker.cli(&["import", r#"--change=ENTRYPOINT ["/sleep", "1d"]"#, "pause.tar", PAUSE_IMAGE]);
        docker.cli(&[&["save", "--output=guest/node/images.tar", PAUSE_IMAGE], images].concat());
        drop(docker);

        let cluster = Kubernetes::start_for_pods();
        let control_plane = cluster.start_control_plane();
        write_kubeconfig("guest/node/kubeconfig", Self::GATEWAY, "admin-token");
        shell("cp server.crt guest/node");
        // Its clock counts instructions. Otherwise, on a busy host, periodic work would leave no time for any other.
        let hardware = "-m 3072 -smp 1 -icount shift=1 -drive file=disk,format=raw,if=virtio,cache=unsafe \
                        -nic tap,ifname=node,script=no,downscript=no,model=virtio-net-pci";
        let mut guest =
            Machine { kernel: "node", arm64_cpu: None }.launch(hardware, "rdinit=/node/boot mitigations=off");
        guest.shell("mkdir -p /var/log; (/node/start >/var/log/start 2>&1 &)");
        let mut node = Self { guest, cluster, _control_plane: control_plane };
        let ready = r#"-o=jsonpath={.items[*].status.conditions[?(@.type=="Ready")].status}"#;
        node.wait_until("the node is ready", |node| node.cluster.kubectl(&["get", "nodes", ready]) == "True");
        node
    }

    /// On a failure it shows the cluster's events and the node's logs.
    #[track_caller]
    pub fn wait_until(&mut self, what: &str, mut condition: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + TIMEOUT;
        while !condition(self) {
            self.guest.assert_running();
            assert!(
                Instant::now() < deadline,
                "gave up waiting until {what}\n{}\n{}",
                self.cluster.kubectl(&["get", "pods,events", "--all-namespaces"]),
                self.guest.shell("find /var/log -type f | xargs tail -n 30")
            );
            std::thread::sleep(Duration::from_secs(1));
        }
    }
}
