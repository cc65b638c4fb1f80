//! Gives a test a host of its own: private PID, mount and network namespaces and an empty folder.
//! The agent sees only what the test started, and all of that ends with the test.

use std::ffi::OsString;
use std::path::Path;
use std::process::{Command, ExitStatus};

use tokio::sync::RwLock;

use crate::process::shell;

const MARKER: &str = "STACKTAP_ISOLATED";

/// Runs this executable again, as root, in new namespaces, and returns how that ended.
/// In that second run it sets the namespaces up and returns `None`.
pub fn enter_own_host(arguments: impl IntoIterator<Item = OsString>) -> Option<ExitStatus> {
    enter_prepared_host(arguments, |_| {})
}

fn enter_prepared_host(
    arguments: impl IntoIterator<Item = OsString>,
    prepare: impl FnOnce(&Path),
) -> Option<ExitStatus> {
    if let Some(folder) = std::env::var_os(MARKER) {
        // Disk-backed, as most executables are. The outer run cannot delete what root leaves in it.
        std::env::set_current_dir(folder).unwrap();
        // A /run of its own hides the machine's Docker socket and service account.
        shell("ip link set lo up && chmod 755 . && mount -t tmpfs none /run");
        // What the agent keeps by default must stay out of the machine's own folders.
        shell(
            "for name in lib cache; do mkdir -p /run/var/$name/upper /run/var/$name/work; mount -t overlay none \
             -o lowerdir=/var/$name,upperdir=/run/var/$name/upper,workdir=/run/var/$name/work /var/$name; \
             rm -rf /var/$name/stacktap; done",
        );
        return None;
    }
    let folder = tempfile::Builder::new().prefix("stacktap-test-").tempdir().unwrap();
    prepare(folder.path());
    let as_root = || if rustix::process::geteuid().is_root() { Command::new("env") } else { sudo_env() };
    let status = as_root()
        // Under nohup, or in the background, some signals would be ignored.
        .args(["--default-signal", "-i", "LC_ALL=C", "HOME=/nonexistent", "PYTHONDONTWRITEBYTECODE=1"])
        .arg(format!("PATH={}:/usr/sbin:/usr/bin:/sbin:/bin", crate::built("rig")))
        .arg(format!("{MARKER}={}", folder.path().display()))
        .args(["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--net"])
        .arg(std::env::current_exe().unwrap())
        .args(arguments)
        .status()
        .expect("these tests need root or sudo, and util-linux's unshare");
    as_root().args(["rm", "-rf", "--one-file-system"]).arg(folder.path()).status().unwrap();
    Some(status)
}

fn sudo_env() -> Command {
    let mut sudo = Command::new("sudo");
    sudo.arg("env");
    sudo
}

/// Two tests may run side by side. Each agent interrupts every CPU, so more CPUs make no room for more.
static MACHINE: RwLock<()> = RwLock::const_with_max_readers((), 2);

/// Runs the calling test's body on a host of its own. Another test may use the same CPUs meanwhile.
pub fn isolated(body: impl FnOnce()) {
    run_test(MACHINE.blocking_read(), |_| {}, body);
}

/// The same, with no other test beside it. This is for a test that
/// - checks an amount of time: a neighbour can stall a virtual CPU, which shows as `[lost: throttled]`;
/// - needs the agent to act before a deadline, or before a short program ends;
/// - disturbs other agents, by events in the kernel, a high frequency, or a flood of processes or mappings.
pub fn alone(body: impl FnOnce()) {
    alone_after(|_| {}, body);
}

/// `prepare` fills the test's folder beforehand, as the user who runs the tests and with their tools.
pub fn alone_after(prepare: impl FnOnce(&Path), body: impl FnOnce()) {
    run_test(MACHINE.blocking_write(), prepare, body);
}

fn run_test<Turn>(turn: Turn, prepare: impl FnOnce(&Path), body: impl FnOnce()) {
    let name = std::thread::current().name().expect("the harness names a test's thread").to_owned();
    // No test has that name, so the second run would pass without running any.
    assert_ne!(name, "main", "the harness must give each test a thread: pass --test-threads=2");
    let arguments = ["--exact", &name, "--include-ignored", "--test-threads=2", "--format=terse"];
    let status = enter_prepared_host(arguments.map(OsString::from), prepare);
    drop(turn);
    match status {
        Some(status) => assert!(status.success(), "{name} failed; its output is above"),
        None => body(),
    }
}
