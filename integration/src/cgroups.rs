//! Real cgroups, under a folder of the test's own.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use crate::process::{command, shell};

/// Declare it before the processes that run in it, so that they end first.
pub struct Cgroups(PathBuf);

impl Cgroups {
    /// In the v2 tree where there is one.
    pub fn new() -> Self {
        Self::in_hierarchy("cgroup2")
            .or_else(|| Self::in_hierarchy("cgroup"))
            .expect("a mounted cgroup hierarchy")
    }

    /// `kind` is `cgroup2`, or `cgroup` for v1's `pids` hierarchy. `None` if the host has none.
    pub fn in_hierarchy(kind: &str) -> Option<Self> {
        Self::with_controller(kind, "pids")
    }

    /// Its own folder has the quota.
    pub fn with_cpu_percent(percent: u32) -> Self {
        let (own, file, quota) = match Self::with_controller("cgroup", "cpu") {
            Some(own) => (own, "cpu.cfs_quota_us", format!("{percent}000")),
            None => (Self::new(), "cpu.max", format!("{percent}000 100000")),
        };
        fs::create_dir_all(&own.0).unwrap();
        fs::write(own.0.join(file), quota).expect("the cpu controller is enabled below the root cgroup");
        own
    }

    /// Its own folder has the limit, and may not swap.
    pub fn with_memory(bytes: u64) -> Self {
        let (own, file, swap) = match Self::with_controller("cgroup", "memory") {
            Some(own) => (own, "memory.limit_in_bytes", "memory.swappiness"),
            None => (Self::new(), "memory.max", "memory.swap.max"),
        };
        fs::create_dir_all(&own.0).unwrap();
        fs::write(own.0.join(file), bytes.to_string())
            .expect("the memory controller is enabled below the root cgroup");
        // A kernel without swap has no such file.
        let _ = fs::write(own.0.join(swap), "0");
        own
    }

    /// Changes the limit of [`Self::with_memory`].
    pub fn limit_memory(&self, bytes: u64) {
        shell(&format!("cd {}; echo {bytes} >$(ls memory.max memory.limit_in_bytes || true)", self.folder()));
    }

    pub fn folder(&self) -> &str {
        self.0.to_str().unwrap()
    }

    fn with_controller(kind: &str, controller: &str) -> Option<Self> {
        let mounts = fs::read_to_string("/proc/mounts").unwrap();
        let mut mounts = mounts.lines().map(|line| line.split(' ').collect::<Vec<_>>());
        let mount = mounts.find(|fields| {
            fields[2] == kind
                && (kind == "cgroup2" || fields[3].split(',').any(|option| option == controller))
        })?;
        Some(Self(PathBuf::from(mount[1]).join(std::env::current_dir().unwrap().file_name().unwrap())))
    }

    /// A command that moves into the cgroup at `path` before it runs.
    pub fn command(&self, path: &str, words: &[&str]) -> Command {
        let folder = self.0.join(path);
        fs::create_dir_all(&folder).unwrap();
        command(
            &[&["sh", "-c", "echo 0 >\"$0/cgroup.procs\" && exec \"$@\"", folder.to_str().unwrap()], words]
                .concat(),
        )
    }
}

impl Default for Cgroups {
    fn default() -> Self {
        Self::new()
    }
}

impl Drop for Cgroups {
    fn drop(&mut self) {
        // A killed process leaves its cgroup a moment later.
        let remove = format!("find {} -depth -type d -delete", self.0.display());
        shell(&format!(
            "for try in $(seq 50); do [ -d {} ] || break; {remove} 2>/dev/null || sleep 0.1; done",
            self.0.display()
        ));
    }
}

/// A container id that ends in `number`.
pub fn container_id(number: u32) -> String {
    format!("c{number:063x}")
}
