//! The profile's numbers agree with the kernel's own accounts.

use std::time::{SystemTime, UNIX_EPOCH};

use stacktap_integration::workloads::{compile, small_c_project};
use stacktap_integration::*;

#[test]
fn a_known_split_and_its_total_arrive_in_the_collector() {
    alone(|| {
        compile("split.c", "split", &["-pthread"]);
        let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_nanos() as u64;
        let (mut accounted, mut span) = (0.0, 0..0);
        let recording = Agent::profile("frequency: 997, collection_interval: 1s, group_by: thread", || {
            span.start = now();
            accounted = shell("./split 4000").trim().parse::<f64>().unwrap() / 1e6;
            span.end = now();
        });

        let samples = recording.samples.of("split");
        assert!(
            (samples.seconds() / accounted - 1.0).abs() < 0.05,
            "{} s, but the kernel says {accounted}",
            samples.seconds()
        );
        for (function, expected) in [("sixty", 0.6), ("thirty", 0.3), ("ten", 0.1)] {
            let found = samples.share(|sample| sample.frame(function).is_some());
            let standard_error = f64::sqrt(expected * (1.0 - expected) / samples.len() as f64);
            assert!((found - expected).abs() < 4.0 * standard_error, "{function}: {found}");
        }
        assert!(samples.iter().all(|sample| span.contains(&sample.unix_nanos)));
        samples.within("ten").assert_share(0.99, "the second thread", |sample| {
            sample.path().starts_with(";clone3;start_thread;ten;")
                && sample.attribute("thread.name") == "w\u{fffd}é\u{fffd}"
                && sample.attribute("thread.id") != sample.attribute("process.pid")
        });
        // Idle time would be most of the rest.
        assert!(recording.samples.seconds() < accounted * 1.25);
    });
}

/// Runs `script` over and over on each CPU, at the default rate and at a high one. With the CPUs
/// full, which process a tick hits is chance, but the number of ticks is not.
fn assert_short_processes_are_there(script: impl Fn(usize) -> String) {
    let cpus = rustix::thread::sched_getaffinity(None).unwrap();
    let cpus: Vec<_> = (0..rustix::thread::CpuSet::MAX_CPU).filter(|&cpu| cpus.is_set(cpu)).take(2).collect();
    for (frequency, seconds) in [(19, 12), (997, 3)] {
        let each = |&cpu| {
            format!("taskset -c {cpu} bash -c 'while ((SECONDS < {seconds})); do {}; done' &", script(cpu))
        };
        let loops: String = cpus.iter().map(each).collect();
        let (mut accounted, mut first_pid) = (0.0, 0);
        let recording = Agent::profile(&format!("frequency: {frequency}, group_by: process"), || {
            let report = shell(&format!("echo $$; TIMEFORMAT='%U %S'; {{ time {{ {loops} wait; }}; }} 2>&1"));
            let numbers: Vec<f64> = report.split_whitespace().map(|number| number.parse().unwrap()).collect();
            (first_pid, accounted) = (numbers[0] as u32, numbers[1] + numbers[2]);
        });
        let samples = recording
            .samples
            .filter(|sample| sample.attribute("process.pid").parse::<u32>().unwrap() >= first_pid);
        let there = samples.seconds() / accounted;
        println!(
            "{frequency} Hz: {there:.3} of the samples are there, {:.4} of them whole",
            samples.share(Sample::is_whole)
        );
        assert!((0.95..1.05).contains(&there), "{frequency} Hz: {there}");
        samples.assert_share(0.95, "whole", Sample::is_whole);
    }
}

#[test]
fn processes_that_live_30_ms_are_all_there() {
    alone(|| {
        compile("spin.c", "spin", &[]);
        assert_short_processes_are_there(|_| "./spin 30".into());
    });
}

#[test]
#[ignore = "make test-all"]
fn a_parallel_build_is_all_there() {
    alone(|| {
        let build = small_c_project(2);
        assert_short_processes_are_there(|cpu| {
            shell(&format!("cp -rT project project{cpu}"));
            build.replace("project", &format!("project{cpu}"))
        });
    });
}
