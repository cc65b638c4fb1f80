//! Events in a guest, which has the kprobes that the development machine may lack.

use stacktap_integration::*;

pub fn assert_every_kind_is_counted(guest: &mut Guest) {
    let system_call = if guest.machine.is_arm64() { "__arm64_sys_getppid" } else { "__x64_sys_getppid" };
    let samples = guest
        .record(&format!(
            "--no-dwarf -e off_cpu -e kprobe:{system_call} -e tracepoint:syscalls:sys_enter_getppid -e uprobe:./calls:counted \
             -e usdt:./calls:shop:order -e perf:page-faults -- sh -c './calls 200; sleep 1; true'"
        ))
        .samples;
    let calls = samples.of("calls");
    for event in ["kprobe", "tracepoint", "uprobe", "usdt"] {
        let path = ";_start;__libc_start_main;__libc_start_call_main;main;often;counted;";
        assert_eq!(
            calls.of_event(event).filter(|sample| sample.path().starts_with(path)).total(),
            120,
            "{event}"
        );
    }
    calls.of_event("kprobe").assert_share(1.0, "the probed function and its caller", |sample| {
        let caller = if guest.machine.is_arm64() { "invoke_syscall" } else { "do_syscall_64" };
        sample.passes_through(&[caller, system_call])
            || sample.passes_through(&["el0_svc_common", system_call])
    });
    assert!(!calls.of_event("perf_page_faults").within("_start").is_empty());
    assert!(
        samples.of_event("off_cpu").filter(|sample| sample.passes_through(&["nanosleep"])).seconds() > 0.9
    );

    // Only the second process is a target.
    let recording = guest.record_during(
        "--no-dwarf -e usdt:./calls:shop:order --target service.name=wanted",
        "for name in other wanted; do (sleep 1; echo) | OTEL_SERVICE_NAME=$name ./calls 5 wait >>/said; done",
    );
    let said = guest.shell("cat /said");
    let raised: Vec<_> = said.lines().filter_map(|line| line.trim().strip_prefix("semaphore=")).collect();
    assert_eq!((raised, recording.samples.total()), (vec!["0", "2"], 5), "{}", recording.log);

    let refusal = guest.shell("! ./stacktap record -e kprobe:vfs_raed -d 1");
    assert!(refusal.contains("no such function: the nearest are vfs_read"), "{refusal}");
}

pub fn assert_blocked_threads_are_read(guest: &mut Guest) {
    let samples = guest
        .record("--no-dwarf -e off_cpu -d 2 -- ruby3.1 --disable-gems -e 'def rest; sleep; end; rest'")
        .samples;
    let resting = samples
        .filter(|sample| sample.is_whole() && sample.path().contains(";<main>;Object#rest;Kernel#sleep;"));
    assert!(resting.seconds() > 0.1, "{:?}", samples.iter().map(Sample::path).collect::<Vec<_>>());
}

pub fn assert_throttling_is_told_from_waiting(guest: &mut Guest) {
    guest.shell(
        "(cd /sys/fs/cgroup; echo +cpu >cgroup.subtree_control; mkdir slow; echo 20000 200000 >slow/cpu.max)",
    );
    // Three threads use up the quota, so the sleeps end in a queue that is throttled, with two waiting in it.
    // The agent shares the CPU, so it gets time to read the programs first.
    let work = "for busy in 1 2 3; do ./recurse 1 1000000 & all=\"$all $!\"; done; sleep 2; \
                for pid in $all 0; do echo $pid >/sys/fs/cgroup/slow/cgroup.procs; done; \
                for turn in 1 2 3 4 5; do sleep 0.05; done; kill $all; wait";
    let samples = guest.record(&format!("--no-dwarf -e off_cpu -- sh -c '{work}'")).samples;
    let account = guest.shell("awk '/throttled_usec/ { print $2 / 1e6 }' /sys/fs/cgroup/slow/cpu.stat");
    let account: f64 = account.trim().parse().unwrap();
    let throttled = samples.within("[throttled]");
    let (busy, woken) = (throttled.of("recurse").seconds(), throttled.within("do_nanosleep").seconds());
    assert!((2.0..4.0).contains(&(busy / account)), "three threads have {busy} s of {account} s each");
    assert!(woken > 0.1, "the sleeper has {woken} s of {account} s");
}

pub fn assert_python_probes_give_stacks(guest: &mut Guest) {
    let samples = guest
        .record("--no-dwarf -F 99 --no-python --python-probes /usr/bin/python3.11 -- python3.11 -S python/guest.py")
        .samples;
    samples.assert_share(0.5, "a stack from the probes", |sample| sample.path().contains(";<module>;rank;"));
}
