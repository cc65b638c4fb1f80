//! The attribute `stacktap.wait`, and what `report` and the page make of it.

use std::collections::BTreeMap;

use stacktap_integration::workloads::script;
use stacktap_integration::*;

use super::{assert_within_a_tenth, compile_waiter, java_threads, record_for};

const WAIT: &str = "stacktap.wait";

/// Each function is named after what it waits for.
#[track_caller]
fn assert_kinds(samples: &Samples, functions: &[&str]) {
    for function in functions {
        let mut sums = BTreeMap::<_, u64>::new();
        let is_asleep = |sample: &&Sample| sample.passes_through(&[function, "[sleeping]"]);
        for sample in samples.iter().filter(is_asleep) {
            *sums.entry(sample.attribute(WAIT)).or_default() += sample.value;
        }
        let (kind, total) = (function.split('_').next().unwrap(), sums.values().sum::<u64>());
        assert!(sums.get(kind).is_some_and(|&sum| sum >= total / 10 * 9), "{function}: {sums:?}");
    }
}

/// For a recording of `kinds.c`.
pub fn assert_kinds_of_calls(samples: &Samples) {
    assert_kinds(samples, &["lock_mutex", "lock_file", "lock_in_a_pool", "other_pipe"]);
    assert_kinds(samples, &["network_read", "network_poll", "network_select", "timer_sleep", "timer_poll"]);
    assert_kinds(
        samples,
        &["child_process", "child_thread", "idle_accept", "idle_poll", "idle_epoll", "idle_queue"],
    );
    assert!(samples.within("[waiting for cpu]").iter().all(|sample| sample.attribute(WAIT) == "cpu"));
}

#[test]
fn each_system_call_has_its_kind_whether_it_ends_or_not() {
    isolated(|| {
        compile_waiter("kinds");
        for words in [&["./kinds"][..], &["./kinds", "waking"]] {
            assert_kinds_of_calls(&record_for(&Running::ready(words), "0.5", &["off_cpu"]));
        }
    });
}

#[test]
fn a_write_that_reaches_the_disk_waits_for_it() {
    isolated(|| {
        // The test's own folder may be in memory.
        let folder = tempfile::tempdir_in(built("")).unwrap();
        let file = format!("of={}/written", folder.path().display());
        let samples = Recorder::start(&[
            "-e",
            "off_cpu",
            "--",
            "dd",
            "if=/dev/zero",
            &file,
            "bs=1M",
            "count=32",
            "oflag=sync",
        ])
        .finish()
        .samples;
        let asleep = samples.within("[sleeping]");
        assert!(asleep.with(WAIT, "disk").total() > asleep.total() / 10 * 9, "{} s", asleep.seconds());
    });
}

const OF_SCRIPTS: [&str; 6] =
    ["lock_forwards", "gil_spin", "network_read", "timer_sleep", "child_process", "idle_queue"];

fn assert_kinds_of_interpreters(interpreters: &[&str]) {
    for interpreter in interpreters {
        let (name, source) = if interpreter.contains("ruby") { ("ruby", "rb") } else { ("python", "py") };
        let path = if interpreter.starts_with('/') {
            interpreter.to_string()
        } else {
            built(&format!("rig/{interpreter}/bin/{name}"))
        };
        println!("{interpreter}");
        let process = Running::ready(&[&path, &script(&format!("waits/threads.{source}"))]);
        assert_kinds(&record_for(&process, "0.5", &["off_cpu"]), &OF_SCRIPTS);
    }
}

#[test]
fn interpreters_have_their_global_locks_told_from_others() {
    isolated(|| {
        assert_kinds_of_interpreters(&[
            "/usr/bin/python3",
            "python-3.8",
            "python-3.15",
            "/usr/bin/ruby",
            "ruby-4.0",
        ])
    });
}

#[test]
#[ignore = "make test-all"]
fn further_interpreters_have_their_global_locks_told_from_others() {
    let pythons = ["python-3.9", "python-3.10", "python-3.12", "python-3.13", "python-3.14"];
    isolated(|| {
        assert_kinds_of_interpreters(
            &[pythons, ["ruby-2.6", "ruby-2.7", "ruby-3.2", "ruby-3.3", "ruby-3.4"]].concat(),
        )
    });
}

#[test]
fn the_threads_of_pools_and_of_runtimes_are_idle() {
    isolated(|| {
        let samples = record_for(&java_threads(), "0.5", &["off_cpu"]).within("[sleeping]");
        assert_kinds(&samples, &["lock_forwards", "network_read", "timer_sleep"]);
        let others = samples.filter(|sample| {
            !sample.passes_through(&["Threads."]) && !sample.passes_through(&["JLI_Launch"])
        });
        others.assert_share(1.0, "idle in Java", |sample| sample.attribute(WAIT) == "idle");
        assert!(others.iter().any(|sample| sample.passes_through(&["ThreadPoolExecutor.getTask"])));

        let go = record_for(&Running::ready(&[&built("rig/gowaits"), "deadlock"]), "0.5", &["off_cpu"]);
        go.within("[sleeping]").assert_share(1.0, "idle in Go", |sample| sample.attribute(WAIT) == "idle");
    });
}

#[test]
fn report_and_the_page_leave_idle_out_and_add_up_wall_time() {
    isolated(|| {
        compile_waiter("crowd");
        // One thread spins, and three sleep. In the other process one pauses.
        let processes = [Running::ready(&["./crowd", "3", "spin"]), Running::ready(&["./crowd", "0"])];
        let pids = processes.each_ref().map(|process| process.pid().to_string()).join(",");
        let samples =
            Recorder::start(&["-e", "cpu", "-e", "off_cpu", "-p", &pids, "-d", "1"]).finish().samples;
        let idle = samples.with(WAIT, "idle").seconds();
        assert_within_a_tenth(samples.seconds(), 5.0 * idle, "five threads");

        let seconds = |more: &[&str]| {
            let table = report(&[&["recording.otlp"], more].concat());
            ["total", "idle_left_out"].map(|key| (table[key].as_f64().unwrap() / 1e6).round() / 1e3)
        };
        let off_cpu = samples.of_event("off_cpu").seconds();
        for (more, expected) in [
            (&["--type=off_cpu"][..], [off_cpu - idle, idle]),
            (&["--type=off_cpu", "--idle"], [off_cpu, 0.0]),
            (&["--type=off_cpu", "--where=stacktap.wait=idle"], [idle, 0.0]),
            (&["--type=wall"], [samples.seconds() - idle, idle]),
        ] {
            let found = seconds(more);
            assert!(
                (0..2).all(|index| (found[index] - expected[index]).abs() < 0.002),
                "{more:?}: {found:?}, not {expected:?}"
            );
        }
        let heading = run(&mut stacktap(&["report", "recording.otlp", "--type=wall"]));
        let words: Vec<_> = heading.split_whitespace().collect();
        let (total, left_out) =
            (words[1], words[words.iter().position(|&word| word == "without").unwrap() + 1]);

        run(&mut stacktap(&["report", "recording.otlp", "-o", "page.html"]));
        let mut page = Browser::start();
        page.open("page.html");
        page.select("#type", "wall");
        let summary = page.text("#summary");
        assert!(
            summary.starts_with(&format!("{total} s wall"))
                && summary.contains(&format!("without {left_out} ")),
            "{summary}"
        );
        assert!(page.has_frame("spin") && page.has_frame("rest") && !page.has_frame("pause"));
        page.select("#filter-idle", "shown");
        assert!(page.has_frame("pause") && !page.text("#summary").contains("idle"));
        page.select("#filter-wait", "timer");
        assert!(page.has_frame("rest") && !page.has_frame("spin") && !page.has_frame("pause"));
    });
}
