//! The least set of capabilities: it is enough, each one is missed, and `doctor` names it.

use std::fs;

use stacktap_integration::workloads::{library_with_leaf, script, spin_with_leaf};
use stacktap_integration::*;

pub const LEAST: [&str; 6] =
    ["bpf", "perfmon", "sys_ptrace", "dac_read_search", "checkpoint_restore", "syslog"];

/// setpriv's flag for a root that has only these, as in a container.
pub fn bounding_set(capabilities: &[&str]) -> String {
    format!("--bounding-set=-all,+{}", capabilities.join(",+"))
}

fn with_only(capabilities: &[&str], arguments: &[&str]) -> std::process::Command {
    command(&[&["setpriv", &bounding_set(capabilities), &built("release/stacktap")], arguments].concat())
}

/// What is not seen of another user's processes, which were running before the agent.
fn losses(capabilities: &[&str]) -> Vec<&'static str> {
    let as_nobody = |words: &[&str]| {
        let mut nobody = command(&["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]);
        Running::start(nobody.args(words).env("OTEL_SERVICE_NAME", "shop"))
    };
    shell("cp whole.so libleaf.so");
    let mut spin = as_nobody(&["./spin", "600000", "wait"]);
    spin.wait_for_output("ready");
    shell("rm libleaf.so");
    spin.release();
    let _python = as_nobody(&["/usr/bin/python3", "-c", "while True: exec(open('guest.py').read())"]);
    let _dd = as_nobody(&["./dd", "if=/dev/zero", "of=/dev/null", "bs=1M"]);

    let collector = Collector::start();
    Agent::configure("frequency: 99, collection_interval: 300ms");
    let agent = Agent::launch(&mut with_only(capabilities, &["run", "--config=stacktap.yaml"]));
    let of = |samples: &Samples, name: &str| {
        samples.filter(|sample| sample.attribute("process.executable.name").starts_with(name))
    };
    wait_until("all three are sampled", || {
        ["spin", "python3", "dd"].iter().all(|name| of(&collector.samples(), name).len() >= 40)
    });
    let samples = agent.finish(collector).samples;
    let mostly = |name, holds: &dyn Fn(&Sample) -> bool| of(&samples, name).share(holds) > 0.5;
    let abilities = [
        ("native stacks", mostly("python3", &|sample| sample.frame("Py_BytesMain").is_some())),
        ("script frames", mostly("python3", &|sample| sample.frame("Ledger.rank").is_some())),
        ("services", mostly("dd", &|sample| sample.attribute("service.name") == "shop")),
        ("private files", mostly("dd", &|sample| sample.frame("__libc_start_main").is_some())),
        ("deleted files", mostly("spin", &|sample| sample.path().ends_with(";main;a;b;c;"))),
        ("kernel names", mostly("dd", &|sample| sample.frame("vfs_read").is_some())),
    ];
    abilities.into_iter().filter(|(_, is_there)| !is_there).map(|(ability, _)| ability).collect()
}

fn prepare_workloads() {
    shell("install -o 65534 -m 700 /bin/dd .");
    library_with_leaf("c", "whole.so", &[]);
    shell("cp whole.so libleaf.so");
    spin_with_leaf("c", "spin", &["-DLEAF_IN_LIBRARY", "./libleaf.so"]);
    fs::copy(script("python/guest.py"), "guest.py").unwrap();
}

fn without(missing: &str) -> Vec<&'static str> {
    LEAST.into_iter().filter(|&capability| capability != missing).collect()
}

#[test]
fn the_least_set_is_enough_and_doctor_names_each_that_is_missing() {
    isolated(|| {
        prepare_workloads();
        assert_eq!(losses(&LEAST), [""; 0], "see docs/privileges.md for the settings that demand more");
        for missing in LEAST.into_iter().chain(["none"]) {
            let report = with_only(&without(missing), &["doctor"]).output().unwrap();
            let text = String::from_utf8_lossy(&report.stdout);
            let complaints = text.lines().filter(|line| line.starts_with(['F', 'w'])).collect::<String>();
            let named =
                LEAST.into_iter().filter(|name| complaints.contains(&format!("CAP_{}", name.to_uppercase())));
            assert_eq!(named.collect::<String>(), missing.replace("none", ""), "{text}");
            assert_eq!(report.status.success(), !LEAST[..2].contains(&missing), "{text}");
        }
    });
}

#[test]
#[ignore = "make test-all"]
fn each_capability_is_missed() {
    isolated(|| {
        prepare_workloads();
        let found = Vec::from_iter(LEAST[2..].iter().map(|missing| losses(&without(missing)).join(", ")));
        assert_eq!(
            found,
            ["script frames, deleted files", "private files, deleted files", "deleted files", "kernel names"]
        );
    });
}
