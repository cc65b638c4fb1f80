//! The same binary on other kernels, under QEMU.

use std::fs;

use stacktap_integration::workloads::{compile, script};
use stacktap_integration::*;

const INIT: &str = "#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
uname -r
export TERM=dumb
/stacktap doctor
/stacktap record --log-level=debug -F 99 -o /deep.folded -- /recurse 500 3000
/stacktap record -F 99 -o /module.folded -- sh -c 'insmod /brd.ko; timeout 3 sh -c \"while :; do /dd if=/dev/zero of=/dev/ram0 bs=1M count=8 oflag=direct; done\" 2>/dev/null'
/stacktap record -F 99 -o /python.folded -- /usr/bin/python3 -S /app/guest.py
/stacktap record -F 99 -o /ruby.folded -- /usr/bin/ruby --disable-gems -r /app/oracle.rb -e '[1].each { probe(3000) }'
/stacktap record -o /events.folded -e off_cpu -e kprobe:__x64_sys_getppid -e tracepoint:syscalls:sys_enter_getppid -e uprobe:/calls:counted -e usdt:/calls:shop:order -e perf:page-faults -- sh -c '/calls 200; sleep 1; true'
/stacktap record -o /blocked.folded -e off_cpu -d 2 -- /usr/bin/ruby --disable-gems -e 'def rest; sleep; end; rest'
/stacktap record -F 99 -o /probed.folded --python-probes /usr/bin/python3 -- /usr/bin/python3 -S /app/guest.py
/publisher shop </dev/null >/c.out & c=$!; /gospans 1000000 </dev/null >/go.out & go=$!
until [ -s /c.out -a -s /go.out ]; do sleep 0.1; done
/stacktap record -F 99 -o /links.pb.gz -d 2 -p $c -p $go; kill $c $go; wait
zcat /links.pb.gz | strings | grep -e 0100000000000000 -e a2a2a2a2
/stacktap record -e kprobe:vfs_raed -d 1
mount -t cgroup2 none /sys/fs/cgroup; mkdir /sys/fs/cgroup/db.service
/stacktap record -F 99 -o /unit.folded --target service.name=db & sleep 3
echo 0 >/sys/devices/system/cpu/cpu1/online; echo 1 >/sys/devices/system/cpu/cpu1/online
cp /recurse /in-unit; taskset 2 sh -c 'echo 0 >/sys/fs/cgroup/db.service/cgroup.procs; exec /in-unit 1 6000'; /recurse 1 500
kill $!; wait
sed 's/^/folded: /' /deep.folded /module.folded /unit.folded /python.folded /ruby.folded /events.folded /blocked.folded /probed.folded
echo guest finished
poweroff -f
";

fn assert_unwinds_on(series: &str) {
    let (kernel, stacktap) = (built(&format!("rig/linux-{series}")), built("release/stacktap"));
    let (python, ruby) = (script("python/guest.py"), script("ruby/oracle.rb"));
    shell("mkdir -p guest/{bin,proc,sys,dev}");
    compile("recurse.c", "guest/recurse", &["-static"]);
    compile("calls.c", "guest/calls", &["-static"]);
    compile("publisher.c", "guest/publisher", &["-static"]);
    fs::copy(built("rig/gospans-plain"), "guest/gospans").unwrap();
    fs::write("guest/init", INIT).unwrap();
    shell(&format!(
        "cd guest; chmod +x init; cp {stacktap} {kernel}/brd.ko /bin/dd .; cp /bin/busybox bin; \
         cp --parents -L /usr/bin/{{python3,ruby}} $(ldd stacktap /usr/bin/{{python3,ruby}} | grep -o '\t.*' | grep -o '/[^ ]*' | sort -u) .; \
         cp --parents -r $(/usr/bin/python3 -c 'import encodings, os; print(*encodings.__path__, os.__file__)') .; \
         mkdir app; cp {ruby} {python} app; find . | cpio --quiet -o -H newc >../initramfs"
    ));
    let qemu = format!(
        "exec qemu-system-x86_64 -accel tcg -nic none -m 768 -smp 2 -display none -no-reboot -serial stdio \
         -kernel {kernel}/vmlinuz -initrd initramfs -append 'console=ttyS0 quiet loglevel=1 panic=-1'"
    );
    let mut guest = Running::start(&mut command(&["sh", "-c", &qemu]));
    guest.wait_for_output("guest finished");
    let console = guest.output();
    let (stacks, log): (Vec<_>, Vec<_>) = console.lines().partition(|line| line.starts_with("folded: "));
    let recording = Recording { samples: Samples::default(), log: log.join("\n") };
    println!("{}", recording.log);
    assert!(recording.log.contains(&format!("ok    Linux {series}.")) && !recording.log.contains("FAIL"));

    let count = |part: &str| -> u64 {
        let matching = stacks.iter().filter(|line| line.contains(part));
        matching.map(|line| line.trim_end().rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    };
    let whole = format!(
        "recurse;_start;__libc_start_main;__libc_start_call_main;main;{}bottom",
        "descend;".repeat(500)
    );
    assert!(
        count(&whole) > 100 && count(&whole) == count(";descend;descend;bottom"),
        "{} of {}",
        count(&whole),
        count(";bottom")
    );
    assert!(recording.figure("missed") * 4 < recording.figure("taken"), "the kernel must do the walking");
    // On a pure cgroup v2 tree, and on a CPU that has been offline for a moment.
    assert!(
        count("in-unit;_start;") > 100
            && count("recurse;_start;__libc_start_main;__libc_start_call_main;main;descend;bottom") == 0
    );
    assert!(count(";<module>;Ledger.rank") > 100 && count("python3;_start;") > 100);
    assert!(count(";<main>;Array#each;") > 100 && count(";block in <main>;Object#probe;Object#spin;") > 100);
    for event in [
        "kprobe:__x64_sys_getppid",
        "tracepoint:syscalls:sys_enter_getppid",
        "uprobe:/calls:counted",
        "usdt:/calls:shop:order",
    ] {
        assert_eq!(
            count(&format!("calls;[{event}];_start;__libc_start_main;__libc_start_call_main;main;often;")),
            120,
            "{event}"
        );
    }
    assert!(count("calls;[perf:page-faults];_start;") > 0 && count("sleep;[off_cpu];") > 900_000_000);
    assert!(count(";<main>;Object#rest;Kernel#sleep;") > 100_000_000, "a thread that is still blocked");
    assert!(count(";<module>;rank") > 100, "Python's stack from its probes");
    assert!(recording.log.contains("0100000000000000"), "a link from a thread context");
    assert!(recording.log.contains(&"a2".repeat(16)), "a link from Go's labels");
    assert!(recording.log.contains("no such function: the nearest are vfs_read"));
    // A module that was loaded after the start, below user frames that were read from a system call.
    let in_module: Vec<_> = stacks
        .iter()
        .filter(|line| line.starts_with("folded: dd;") && line.contains(";brd_submit_bio"))
        .collect();
    assert!(!in_module.is_empty());
    assert_eq!(
        in_module
            .iter()
            .find(|line| !line.contains(";__libc_start_main;") || !line.contains(";write;entry_SYSCALL_64")),
        None
    );
}

#[test]
fn linux_5_10() {
    isolated(|| assert_unwinds_on("5.10"));
}

#[test]
#[ignore = "make test-all"]
fn linux_6_1() {
    isolated(|| assert_unwinds_on("6.1"));
}

#[test]
#[ignore = "make test-all"]
fn linux_6_12() {
    isolated(|| assert_unwinds_on("6.12"));
}
