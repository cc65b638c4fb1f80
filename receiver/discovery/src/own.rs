//! The containers and the pod that the agent itself runs in.

use std::sync::LazyLock;

/// A cgroup namespace hides their ids, but the paths of the files that the runtime has mounted still hold
/// them.
static TRACES: LazyLock<String> = LazyLock::new(|| {
    let read = |path| String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into_owned();
    let mut traces = read("/proc/self/cgroup").replace('_', "-");
    let is_runtimes = |line: &&str| matches!(line.split(' ').nth(4), Some("/etc/hosts" | "/etc/hostname"));
    traces.extend(read("/proc/self/mountinfo").lines().filter(is_runtimes));
    traces
});

/// For a container's id of 64 digits, or a pod's uid.
pub(crate) fn is_own(id: &str) -> bool {
    TRACES.contains(id)
}
