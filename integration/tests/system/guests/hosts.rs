//! What can only be done to a whole machine.

use stacktap_integration::*;

const CPU_1: &str = "/sys/devices/system/cpu/cpu1/online";
const DAY_SECONDS: u64 = 86_400;

/// An emulated program spends much of its short life in starting.
#[track_caller]
fn assert_spins(samples: &Samples) {
    samples.within("bottom").assert_calls("main;descend;bottom");
}

/// An emulated agent that also sampled itself would fall behind.
fn record_as_unit(guest: &mut Guest, work: &str) -> Samples {
    let work = format!("(echo 0 >/sys/fs/cgroup/db.service/cgroup.procs; {work})");
    guest.record_during("-F 99 --target service.name=db", &work).samples
}

pub fn assert_all(machine: Machine) {
    machine.compile("recurse.c", "recurse", &["-static"]);
    machine.compile("filter.c", "filter", &[]);
    let guest = &mut machine.boot();
    guest.shell("for name in late-cpu in-unit before ahead back; do cp recurse $name; done");
    // Linux 5.10 charges the agent's maps and the filter to one account.
    guest.shell("ulimit -l unlimited");
    assert_cpus_and_code_that_come_later_are_seen(guest);
    assert_timestamps_follow_the_wall_clock(guest);
    assert_hidden_kernel_addresses_cost_one_warning(guest);
    assert_throttled_time_is_in_the_total(guest);
}

fn assert_cpus_and_code_that_come_later_are_seen(guest: &mut Guest) {
    guest.shell(&format!("echo 0 >{CPU_1}; mkdir /sys/fs/cgroup/db.service"));
    // The agent takes up to 2 s to notice.
    let work = format!(
        "echo 1 >{CPU_1}; taskset 2 ./late-cpu 1 6000; insmod brd.ko; ./filter 1000; \
         echo 0 >{CPU_1}; echo 1 >{CPU_1}; \
         taskset 2 ./in-unit 1 7000; \
         for turn in $(seq 96); do dd if=/dev/zero of=/dev/ram0 bs=1M count=16 oflag=direct; done"
    );
    let samples = record_as_unit(guest, &work);
    assert_spins(&samples.of("late-cpu"));
    // On a pure cgroup v2 tree, and on a CPU that has been offline for a moment.
    assert_spins(&samples.with("service.name", "db").of("in-unit"));

    let running = samples.of("filter").filter(|sample| sample.passes_through(&["test_run"]));
    running.assert_share(1.0, "named", |sample| sample.frame("[kernel]").is_none());
    running.assert_share(0.8, "in an eBPF program", |sample| {
        sample.is_whole() && sample.frames.last().unwrap().name.ends_with("_late_filter")
    });
    samples.within("brd_submit_bio").assert_share(1.0, "in a module, under a system call", |sample| {
        sample.passes_through(&["busybox", "vfs_write", "brd_submit_bio"])
    });
}

fn assert_timestamps_follow_the_wall_clock(guest: &mut Guest) {
    let start: u64 = guest.shell("date +%s").trim().parse().unwrap();
    let (ahead, back) = (start + DAY_SECONDS, start - DAY_SECONDS);
    let work = format!(
        "./before 1 1000; sleep 1; date -s @{ahead}; ./ahead 1 1000; sleep 1; date -s @{back}; ./back 1 1000"
    );
    let samples = record_as_unit(guest, &work);
    for (name, time) in [("before", start), ("ahead", ahead), ("back", back)] {
        assert_spins(&samples.of(name));
        samples.of(name).assert_share(1.0, name, |sample| {
            (time..time + 600).contains(&(sample.unix_nanos / 1_000_000_000))
        });
    }
}

/// The guest has no tracefs mounted either.
fn assert_hidden_kernel_addresses_cost_one_warning(guest: &mut Guest) {
    guest.shell("echo 2 >/proc/sys/kernel/kptr_restrict; ! grep tracefs /proc/mounts");
    let recording = guest.record("-F 199 sh -c './recurse 1 1000; ./filter 1000'");
    assert_spins(&recording.samples.of("recurse"));
    recording.samples.of("filter").assert_share(0.5, "nameless", |sample| sample.frame("[kernel]").is_some());
    assert_eq!(recording.log.matches("WARN").count(), 1, "{}", recording.log);
    assert!(recording.log.contains("kernel addresses are hidden"));
}

fn assert_throttled_time_is_in_the_total(guest: &mut Guest) {
    // The kernel still lets a tick or two through in each jiffy, so the rate is far above that.
    guest.shell("echo 1 >/proc/sys/kernel/perf_event_max_sample_rate");
    let recording = guest.record("-F 999 ./recurse 1 4000");
    let samples = recording
        .samples
        .filter(|sample| ["bottom", "[lost: throttled]"].iter().any(|name| sample.frame(name).is_some()));
    assert!(samples.within("[lost: throttled]").seconds() > 1.0, "{}", recording.log);
    assert!((samples.seconds() / 4.0 - 1.0).abs() < 0.03, "{} s", samples.seconds());
}
