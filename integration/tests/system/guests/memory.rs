//! Memory on other kernels, whose pages, tracepoints and kills differ in their details.

use stacktap_integration::*;

use crate::memory::allocators::assert_calls_are_followed;
use crate::memory::pages::assert_pages_are_followed;
use crate::memory::{assert_near, total_in};

const MIB: f64 = 1_048_576.0;

/// It moves pages to the end of memory, and frees those that were sampled.
const COMPACTION: &str = "./pages stay & sleep 4; echo 1 >/proc/sys/vm/compact_memory; sleep 2
    awk '/^pgmigrate_success/ { print \"moved=\" $2 }' /proc/vmstat";

pub fn build(machine: Machine) {
    machine.compile("memory/leaks.c", "leaks", &[]);
    machine.compile("memory/pages.c", "pages", &[]);
}

pub fn assert_kill_is_marked(guest: &mut Guest) {
    guest.shell(
        "(cd /sys/fs/cgroup; echo +memory >cgroup.subtree_control; mkdir small; echo 48M >small/memory.max)",
    );
    let work = "(echo 0 >/sys/fs/cgroup/small/cgroup.procs; exec ./pages grow); ./leaks exec";
    let Recording { samples, log } =
        guest.record(&format!("--no-dwarf -e resident -e heap -- sh -c '{work}'"));
    assert_near(
        total_in(&samples.with("stacktap.oom_killed", "true"), "resident", "leak"),
        47.0 * MIB,
        0.3,
        &log,
    );
    assert_near(total_in(&samples, "inuse_space", "after_exec"), 1e7, 0.03, &log);
}

pub fn assert_all(machine: Machine) {
    build(machine);
    std::fs::copy(
        built(if machine.is_arm64() { "rig/goleaks-arm64" } else { "rig/goleaks" }),
        "guest/app/goleaks",
    )
    .unwrap();
    std::fs::write("guest/app/compact", COMPACTION).unwrap();
    let guest = &mut machine.boot();
    assert_kill_is_marked(guest);
    assert_calls_are_followed(&guest.record("--no-dwarf -e heap -e alloc -- ./leaks calls"));
    assert_pages_are_followed(&guest.record("--no-dwarf -e resident -- ./pages"), 0.35);

    let Recording { samples, log } =
        guest.record("--no-dwarf -e heap -- sh -c './goleaks grow & sleep 5; kill -9 $!; wait'");
    assert!(total_in(&samples, "inuse_space", "main.piece") > MIB, "{log}");

    let recording = guest.record("--no-dwarf -e resident -- sh compact");
    assert!(recording.figure("moved") > 500, "{}", recording.log);
    assert_near(total_in(&recording.samples, "resident", "stay"), 32.0 * MIB, 0.35, &recording.log);
}
