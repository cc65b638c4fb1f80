//! Why the kernel may refuse a process that has `CAP_BPF` and `CAP_PERFMON`.

use rustix::process::{Resource, getrlimit};
use rustix::thread::CapabilitySet;

use crate::host::{KernelVersion, has_capability};

pub(crate) fn remedy() -> String {
    let paranoia = std::fs::read_to_string("/proc/sys/kernel/perf_event_paranoid").unwrap_or_default();
    let paranoia = paranoia.trim().parse().unwrap_or(0);
    let locks_maps = KernelVersion::running().is_some_and(|version| version < KernelVersion(5, 11, 0));
    let mut remedies = Vec::new();
    if locks_maps && getrlimit(Resource::Memlock).current.is_some() {
        remedies.push(
            "Linux before 5.11 counts maps as locked memory, so grant CAP_SYS_RESOURCE or lift that limit"
                .into(),
        );
    }
    // Levels above 2 are an addition of Debian and Ubuntu.
    if paranoia > 2 && !has_capability(CapabilitySet::SYS_ADMIN) {
        remedies
            .push(format!("kernel.perf_event_paranoid is {paranoia}, so grant CAP_SYS_ADMIN or set it to 2"));
    }
    if remedies.is_empty() {
        return "run as root in the host's user namespace, and check that seccomp, a security module or \
                lockdown does not block bpf() and perf_event_open()"
            .into();
    }
    remedies.join("; ")
}
