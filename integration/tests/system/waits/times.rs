//! Each wait is booked in the intervals that it spans.

use std::collections::BTreeMap;

use stacktap_integration::*;

use super::{assert_within_a_tenth, compile_waiter};

#[test]
fn a_deadlock_from_before_the_agent_is_in_every_interval() {
    alone(|| {
        compile_waiter("blocked");
        compile_waiter("kinds");
        let _processes =
            [Running::start(&mut command(&["./blocked"])), Running::ready(&["./kinds", "waking"])];
        let collector = Collector::start();
        let agent = Agent::start("events: [off_cpu], collection_interval: 500ms, group_by: thread");
        wait_until("there are several intervals", || collector.requests().len() >= 2);
        // The stacks have their names by now.
        std::fs::remove_file("blocked").unwrap();
        wait_until("there are further intervals", || collector.requests().len() >= 6);
        let requests = collector.requests();
        agent.finish(collector);

        for request in &requests[..6] {
            let length = request.iter().map(|sample| sample.interval_nanos).min().unwrap();
            for function in ["a_then_b", "b_then_a", "long_wait"] {
                let own = request.filter(Sample::is_whole).within(function).within("[sleeping]");
                assert_within_a_tenth(own.total() as f64, length as f64, function);
            }
            let mut threads = BTreeMap::<_, u64>::new();
            request.iter().for_each(|sample| {
                *threads.entry(sample.attribute("thread.id")).or_default() += sample.value
            });
            assert!(
                threads.len() > 16 && threads.values().all(|&sum| sum <= length),
                "{threads:?} in {length}"
            );
        }
    });
}

#[test]
fn a_range_of_a_recording_has_the_waits_of_that_range() {
    alone(|| {
        let program = "import time\ndef first(): time.sleep(1)\ndef second(): time.sleep(1)\ntime.sleep(0.2); print('from', time.time()); first(); second()";
        let Recording { samples, log } =
            Recorder::start(&["-e", "off_cpu", "--", "/usr/bin/python3", "-c", program]).finish();
        let start: f64 = log.lines().find_map(|line| line.strip_prefix("from ")?.parse().ok()).unwrap();
        let range = (start + 0.5) * 1e9..(start + 1.3) * 1e9;
        let chosen = samples.filter(|sample| range.contains(&(sample.unix_nanos as f64)));
        for (function, expected) in [("first", 0.5), ("second", 0.3)] {
            let found = chosen.within(function).seconds();
            assert!((found - expected).abs() < 0.08, "{function}: {found}, not {expected}");
        }
    });
}

#[test]
#[ignore = "make test-all"]
fn more_threads_than_the_ring_holds_keep_their_stacks() {
    isolated(|| {
        compile_waiter("crowd");
        let crowd = Running::ready(&["sh", "-c", "ulimit -s 128; exec ./crowd 12000"]);
        let recording = Agent::profile("events: [off_cpu], memory_limit: 96MiB", || ());
        let [rest, main] =
            ["rest", "main"].map(|function| recording.samples.of("crowd").within(function).total());
        assert_eq!(rest, 12_000 * main);
        assert!(main > 0 && recording.samples.of("crowd").len() < 20, "equal threads share their samples");
        drop(crowd);
    });
}
