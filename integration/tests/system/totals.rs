//! A profile's total is the CPU time, also when samples are lost.

use rustix::process::Signal;
use stacktap_integration::workloads::compile;
use stacktap_integration::*;

/// The CPU time that the kernel charges to a script.
fn timed(script: &str) -> f64 {
    let report = shell(&format!("TIMEFORMAT='%U %S'; {{ time {{ {script}; }} 2>/dev/null; }} 2>&1"));
    report.split_whitespace().map(|seconds| seconds.parse::<f64>().unwrap()).sum()
}

#[track_caller]
fn assert_total(samples: &Samples, accounted: f64, lost_frame: &str) {
    let (total, lost) = (samples.seconds(), samples.within(lost_frame).seconds());
    println!("{total:.3} s, of which {lost:.3} s are {lost_frame}; the kernel says {accounted:.3} s");
    assert!((total / accounted - 1.0).abs() < 0.03, "{total} s, but the kernel says {accounted} s");
}

#[test]
fn what_a_full_ring_loses_is_booked_to_its_process() {
    alone(|| {
        compile("recurse.c", "kept", &[]);
        shell("cp kept brief; cp kept secret");
        let collector = Collector::start();
        let agent =
            Agent::start("frequency: 997, targets: { exclude: [{ process.executable.name: secret }] }");
        agent.0.signal(Signal::STOP);
        // All but the first begin and end while the ring is full.
        let accounted = ["./kept 1000 2300", "./brief 1 1000", "./secret 1 300"].map(timed);
        agent.0.signal(Signal::CONT);

        let recording = Recording { log: agent.stop(), samples: collector.finish() };
        for (name, accounted) in ["kept", "brief"].into_iter().zip(accounted) {
            let samples = recording.samples.of(name);
            assert_total(&samples, accounted, "[lost: ring full]");
            assert!(samples.within("[lost: ring full]").seconds() > 0.5, "{name}");
        }
        assert!(recording.samples.of("secret").is_empty());
        assert!(recording.samples.seconds() < accounted[0] + accounted[1] + 0.25);
        let left_out = recording.figure("excluded") + recording.figure("dropped_ring_full");
        assert_eq!(recording.figure("taken"), recording.samples.len() as u64 + left_out, "{}", recording.log);
    });
}

/// Records a script, and gives the samples of all that it runs, with their CPU time.
fn record_timed(options: &[&str], script: &str) -> (Samples, f64) {
    let script = format!("TIMEFORMAT='%U %S'; {{ time {script} 2>/dev/null; }} 2>accounted");
    let samples = Recorder::start(&[options, &["--", "bash", "-c", &script]].concat()).finish().samples;
    let accounted = std::fs::read_to_string("accounted").unwrap();
    (
        samples.of_event("cpu"),
        accounted.split_whitespace().map(|seconds| seconds.parse::<f64>().unwrap()).sum(),
    )
}

#[test]
fn ticks_that_a_late_timer_skips_are_in_the_total() {
    alone(|| {
        compile("recurse.c", "recurse", &[]);
        for depth in [3000, 1] {
            let script = format!("./recurse {depth} 1500");
            let (samples, accounted) = record_timed(&["-F", "10000", "--no-dwarf"], &script);
            assert_total(&samples, accounted, "[lost: throttled]");
        }
    });
}

#[test]
fn ticks_that_interrupt_a_probe_are_in_the_total() {
    alone(|| {
        let events = ["-e", "cpu", "-e", "tracepoint:raw_syscalls:sys_enter", "--no-dwarf"];
        let (samples, accounted) = record_timed(&events, "dd if=/dev/zero of=/dev/null bs=1 count=300000");
        assert_total(&samples, accounted, "[lost: collision]");
    });
}

#[test]
fn the_agent_keeps_up_on_a_saturated_host_and_leaves_its_command_as_it_was() {
    alone(|| {
        compile("recurse.c", "recurse", &[]);
        let crowd = "for worker in $(seq 100); do ./recurse 200 40 & done; wait";
        let mut accounted = 0.0;
        let recording =
            Agent::profile("frequency: 997, collection_interval: 1s", || accounted = timed(crowd));
        assert_eq!(recording.figure("dropped_ring_full") + recording.figure("dropped_backlog"), 0);
        assert!(recording.samples.of("recurse").seconds() > 0.9 * accounted);
        assert_eq!(record(&["sh", "-c", "nice >niceness"]).figure("dropped_ring_full"), 0);
        assert_eq!(shell("cat niceness"), shell("nice"));
    });
}
