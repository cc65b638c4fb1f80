//! Waits, allocations and `dump`.

use std::collections::BTreeSet;

use stacktap_integration::*;

use super::{ready, shop};

fn assert_events(series: &str) {
    let mut service = ready(&shop(series, "", "waits"));
    service.wait_until_reading();
    let pid = service.pid().to_string();
    let dump = run(&mut stacktap(&["dump", &pid]));
    for frame in ["Program.Nap", "Program.TakeStock", "Program.MeetTest", "Program.cs:20"] {
        assert!(dump.contains(frame), "{frame}: {dump}");
    }

    let recorder = Recorder::start(&["-e", "off_cpu", "-e", "alloc", "-p", &pid]);
    service.release();
    service.wait_for_output("done");
    service.wait_until_reading();
    recorder.0.signal(rustix::process::Signal::INT);
    let Recording { samples, log } = recorder.finish();
    let asleep = samples.of_event("off_cpu").within("[sleeping]");
    let paths = BTreeSet::from_iter(asleep.iter().map(Sample::path));
    for (function, kind) in [
        ("Program.Nap", "timer"),
        ("Program.TakeStock", "lock"),
        ("<Waits>b__", "child"),
        ("PortableThreadPool.WorkerThread.WorkerThreadStart", "idle"),
    ] {
        let waits = asleep.filter(|sample| sample.is_whole() && sample.path().contains(function));
        let longest = waits.iter().max_by_key(|sample| sample.value);
        assert_eq!(
            longest.map(|sample| sample.attribute("stacktap.wait")),
            Some(kind),
            "{function}: {paths:#?} {log}"
        );
    }
    let reads = asleep.filter(|sample| {
        sample.is_whole() && sample.passes_through(&["Program.Waits", "Program.MeetTest", "read"])
    });
    let lines: BTreeSet<_> = reads.iter().map(|sample| sample.frame("Program.Waits").unwrap().line).collect();
    assert_eq!(lines.len(), 2, "one wait has ended, and one has not: {lines:?}");

    let calls = ["Program.Main", "Program.Leak"];
    let leaked =
        samples.of_event("alloc_space").filter(|sample| sample.is_whole() && sample.passes_through(&calls));
    crate::memory::assert_near(leaked.total() as f64, f64::from(200 << 20), 0.2, "allocated by `Leak`");
}

// Its probes are in the C library, where they may meet those of another test.
versions! {
    alone: assert_events;
    #[ignore = "make test-all"] v8: "8",
    #[ignore = "make test-all"] v9: "9",
    v10: "10",
}
