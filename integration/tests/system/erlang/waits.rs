//! The events other than `cpu`, and `dump`.

use rustix::process::Signal;
use serde_json::Value;
use stacktap_integration::*;

use super::{USUAL, build_workloads, scripts, start, tool};

#[test]
fn a_nif_that_allocates_or_blocks_has_its_callers_and_an_idle_scheduler_has_none() {
    isolated(|| {
        build_workloads(USUAL);
        let mut service = start(&[&tool(USUAL, "erl")], "orders", "serve");
        let pid = service.pid().to_string();
        let recorder = Recorder::start(&["-e", "cpu", "-e", "off_cpu", "-e", "alloc", "-p", &pid]);
        service.release();
        service.wait_for_output("waiting");

        let mut threads = Vec::new();
        wait_until("every thread sleeps", || {
            let dump: Value =
                serde_json::from_str(&run(&mut stacktap(&["dump", "--format=json", &pid]))).unwrap();
            threads = dump["processes"][0]["threads"].as_array().unwrap().clone();
            let is_asleep =
                |group: &Value| group["wait"].as_str().is_some_and(|wait| !["cpu", "lock"].contains(&wait));
            threads.iter().all(is_asleep) && Value::from(threads.clone()).to_string().contains("nanosleep")
        });
        let functions = |group: &Value, is_wanted: fn(&Value) -> bool| -> Vec<String> {
            let frames = group["stack"].as_array().unwrap().iter().filter(|frame| is_wanted(frame));
            frames.map(|frame| frame["function"].as_str().unwrap().into()).collect()
        };
        let (idle, busy): (Vec<_>, Vec<_>) = threads.iter().partition(|group| group["wait"] == "idle");
        let of_erlang = |group: &&Value| functions(group, |frame| frame["kind"] == "beam");
        assert!(
            busy.len() == 1 && of_erlang(&busy[0])[..2] == ["orders:await/0", "orders:serve/0"],
            "{busy:?}"
        );
        assert!(idle.iter().all(|group| of_erlang(group).is_empty()), "{idle:?}");
        assert!(
            idle.iter().any(|group| functions(group, |_| true).contains(&"process_main".into())),
            "{idle:?}"
        );

        recorder.0.signal(Signal::INT);
        let samples = recorder.finish().samples;
        for (event, order) in [
            ("alloc_space", ["orders:serve/0", "orders:stock/0", "relay_leak"]),
            ("off_cpu", ["orders:serve/0", "orders:await/0", "relay_wait"]),
        ] {
            let is_it = |sample: &Sample| sample.is_whole() && sample.passes_through(&order);
            assert!(samples.of_event(event).iter().any(is_it), "{event}");
        }
        let resting = samples.of_event("off_cpu").within("erts_schedule");
        resting
            .assert_share(1.0, "no Erlang frames", |sample| sample.is_whole() && scripts(sample).is_empty());
    });
}

#[test]
#[ignore = "make test-all"]
fn with_its_switch_the_beam_has_its_heaps_among_the_allocations() {
    isolated(|| {
        build_workloads(USUAL);
        let mut workload = start(&["env", "ERL_FLAGS=+Mea min", &tool(USUAL, "erl")], "scenes", "main");
        let recorder = Recorder::start(&["-e", "alloc", "-p", &workload.pid().to_string()]);
        workload.release();
        workload.finish();
        let Recording { samples, log } = recorder.finish();
        assert!(!log.contains("ERL_FLAGS"), "{log}");
        let allocated = samples.of_event("alloc_space");
        assert!(allocated.within("scenes:collect/1").total() > 10 << 20, "{log}");
        // The collector resizes a heap with its stack in it, so that stack is gone when `realloc` returns.
        let others = allocated.filter(|sample| sample.frame("erts_sys_realloc").is_none());
        others.assert_share(0.99, "whole", Sample::is_whole);
    });
}
