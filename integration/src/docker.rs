//! A private Docker daemon, with an imported image that holds busybox and `spin`.

use std::process::Command;

use rustix::process::Signal;

use crate::process::{Running, command, run, shell, wait_until};
use crate::workloads::spin_with_leaf;

pub struct Docker {
    daemon: Option<Running>,
}

impl Docker {
    /// The usual socket: `/run` is the test's own.
    pub const SOCKET: &str = "/var/run/docker.sock";
    /// Its `/spin` exists nowhere else, and burns CPU in `inside`.
    pub const IMAGE: &str = "example.invalid/shop/spin:1.2";

    pub fn start() -> Self {
        // The daemon writes to /opt, and by default to /etc/docker.
        shell(
            "mount -t tmpfs none /opt; mkdir image; cp /bin/busybox image; echo \"{\\\"deprecated-key-path\\\": \\\"$PWD/key.json\\\"}\" >daemon.json",
        );
        spin_with_leaf("inside", "image/spin", &["-static"]);
        shell("tar -C image -cf image.tar .; rm -r image");
        let mut docker = Self { daemon: None };
        docker.resume();
        docker.cli(&["import", "image.tar", Self::IMAGE]);
        docker
    }

    /// A command that finds Docker's programs and Compose.
    pub fn tool(words: &[&str]) -> Command {
        let (rig, mut tool) = (crate::built("rig"), command(words));
        let folders = format!("{rig}/docker/usr/sbin:{rig}/docker/usr/bin:{rig}/compose/bin");
        tool.env("PATH", folders + ":/usr/sbin:/usr/bin:/sbin:/bin")
            .env("HOME", std::env::current_dir().unwrap());
        tool
    }

    /// Starts the daemon, whose containers may have outlived the last one.
    pub fn resume(&mut self) {
        self.daemon = Some(Self::start_daemon(&format!("unix://{}", Self::SOCKET), "docker", &[]));
    }

    /// A second daemon, which has no containers.
    pub fn start_idle(endpoint: &str) -> Running {
        Self::start_daemon(
            endpoint,
            "idle",
            &["--tls=false", "--exec-root=/run/idle", "--pidfile=/run/idle.pid"],
        )
    }

    fn start_daemon(endpoint: &str, folder: &str, flags: &[&str]) -> Running {
        let here = std::env::current_dir().unwrap();
        let mut daemon = Running::start(
            Self::tool(&["dockerd", "--config-file=daemon.json", "--live-restore", "--oom-score-adjust=0"])
                .args(["--bridge=none", "--iptables=false", "--ip-forward=false", "--ip-masq=false"])
                .args(["--host", endpoint, &format!("--data-root={}/{folder}", here.display())])
                .args(flags),
        );
        wait_until("Docker answers", || {
            assert!(daemon.is_alive(), "{}", daemon.output());
            Self::tool(&["docker", "--host", endpoint, "version"]).output().unwrap().status.success()
        });
        daemon
    }

    /// Stops the daemon, and leaves its containers running.
    pub fn stop(&mut self) {
        if let Some(mut daemon) = self.daemon.take() {
            daemon.signal(Signal::CONT);
            daemon.signal(Signal::TERM);
            daemon.wait();
        }
    }

    pub fn signal(&self, signal: Signal) {
        self.daemon.as_ref().unwrap().signal(signal);
    }

    pub fn cli(&self, arguments: &[&str]) -> String {
        run(Self::tool(&["docker"]).args(arguments)).trim().into()
    }

    /// `docker run` of the image. Both `flags` and `command` are split at spaces.
    pub fn run(&self, flags: &str, command: &str) -> String {
        let words = ["run", "--network=none"]
            .into_iter()
            .chain(flags.split(' '))
            .chain([Self::IMAGE])
            .chain(command.split(' '));
        self.cli(&words.collect::<Vec<_>>())
    }
}

impl Drop for Docker {
    /// Removing the containers removes their cgroups, which would outlast the test.
    fn drop(&mut self) {
        match &self.daemon {
            Some(daemon) => daemon.signal(Signal::CONT),
            None => self.resume(),
        }
        let _ = Self::tool(&["sh", "-c", "docker ps -aq | xargs -r docker rm -f"]).output();
        self.stop();
    }
}
