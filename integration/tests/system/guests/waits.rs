//! Waits on other kernels, and with the system calls and the goroutines of arm64.

use stacktap_integration::*;

use crate::waits::kinds::assert_kinds_of_calls;

pub fn assert_all(machine: Machine) {
    machine.compile("waits/kinds.c", "kinds", &["-pthread"]);
    std::fs::copy(
        built(if machine.is_arm64() { "rig/gowaits-arm64" } else { "rig/gowaits" }),
        "guest/app/gowaits",
    )
    .unwrap();
    let guest = &mut machine.boot_exact();
    guest.shell("ip link set lo up");
    for (argument, output) in [("", "asleep"), ("waking", "waking")] {
        let pid = guest.shell(&format!(
            "./kinds {argument} >{output} 2>&1 & until grep -qs ready {output}; do sleep 0.1; done; echo $!"
        ));
        assert_kinds_of_calls(
            &guest.record(&format!("--no-dwarf -e off_cpu -d 1 -p {}", pid.trim())).samples,
        );
        guest.shell(&format!("kill {}", pid.trim()));
    }

    let Recording { samples, log } = guest.record("--no-dwarf -e await -- ./gowaits orders 10 100");
    // Emulated readings are too rare to tell the two calls apart, but each stands for all of its time.
    let own = samples.filter(Sample::is_whole).with("route", "/order");
    let seconds = own.within("main.fetchRow").seconds() + own.within("main.callBank").seconds();
    assert!((seconds - 4.0).abs() < 0.6, "{seconds}: {log}");

    let dump = guest.shell(
        "./gowaits deadlock >stuck 2>&1 & until grep -qs ready stuck; do sleep 0.1; done; ./stacktap dump $!",
    );
    assert!(dump.matches("1 task: suspended (lock)").count() == 2 && !dump.contains("[truncated"), "{dump}");
}
