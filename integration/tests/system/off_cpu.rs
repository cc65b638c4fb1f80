//! Time off a CPU.

use std::time::Instant;

use stacktap_integration::workloads::compile;
use stacktap_integration::*;

fn record_blocks(arguments: &[&str]) -> Samples {
    Recorder::start(&[&["-e", "off_cpu"], arguments].concat()).finish().samples
}

#[track_caller]
fn assert_seconds(samples: &Samples, expected: f64, what: &str) {
    assert!(
        (samples.seconds() / expected - 1.0).abs() < 0.1,
        "{what}: {} s, not {expected}",
        samples.seconds()
    );
}

#[test]
fn short_sleeps_a_lock_and_one_long_sleep_each_have_their_time() {
    alone(|| {
        compile("blocks.c", "blocks", &["-pthread"]);
        let recording = Agent::profile("events: [cpu, off_cpu]", || drop(run(&mut command(&["./blocks"]))));
        let samples = recording.samples.of_event("off_cpu").of("blocks").filter(Sample::is_whole);
        for (function, seconds) in [("short_sleeps", 3.0), ("on_a_lock", 2.0), ("long_sleep", 5.0)] {
            assert_seconds(&samples.within(function), seconds, function);
        }
        assert_seconds(
            &samples.within("long_sleep").within("[sleeping]").within("do_nanosleep"),
            5.0,
            "asleep",
        );
        assert!(samples.within("short_sleeps").len() < 400, "most of 2,500 blocks are not unwound");
        assert!(samples.iter().all(|sample| sample.frames.iter().all(|frame| !frame.name.contains("bpf_"))));
    });
}

#[test]
fn waiting_for_a_cpu_is_told_from_throttling() {
    alone(|| {
        compile("spin.c", "spin", &[]);
        let samples =
            record_blocks(&["--", "taskset", "1", "sh", "-c", "./spin 1000 & ./spin 1000; wait"]).of("spin");
        assert!(samples.within("[waiting for cpu]").within("c").seconds() > 1.8);
        assert!(samples.within("[throttled]").is_empty());

        let quota = Cgroups::with_cpu_percent(20);
        let samples = record_blocks(&[
            "--",
            "sh",
            "-c",
            &format!("echo 0 >{}/cgroup.procs; exec ./spin 400", quota.folder()),
        ])
        .of("spin");
        assert!(
            samples.within("[throttled]").within("c").seconds() > 0.5
                && samples.within("[sleeping]").seconds() < 0.1
        );
    });
}

#[test]
fn threads_that_are_blocked_throughout_have_their_time_and_their_stacks() {
    alone(|| {
        let python = "import threading, time\ndef rest(): print('ready', flush=True); time.sleep(600)\ndef guard(): thread.join()\nthread = threading.Thread(target=rest)\nthread.start()\nguard()";
        let ruby = "def rest; puts 'ready'; $stdout.flush; sleep; end; def guard(thread); thread.join; end; guard(Thread.new { rest })";
        for words in [["/usr/bin/python3", "-c", python], ["/usr/bin/ruby", "-e", ruby]] {
            let process = Running::ready(&words);
            let samples = record_blocks(&["-p", &process.pid().to_string(), "-d", "1"])
                .filter(Sample::is_whole)
                .within("[sleeping]");
            for function in ["rest", "guard"] {
                let seconds =
                    samples.filter(|sample| sample.passes_through(&[function, "entry_SYSCALL_64"])).seconds();
                assert!((0.95..2.0).contains(&seconds), "{function} of {}: {seconds}", words[0]);
            }
        }
        // A child that has ended and was never waited for is not blocked.
        assert!(
            record_blocks(&["-d", "1", "--", "sh", "-c", "/bin/true & exec sleep 600"]).of("true").seconds()
                < 0.5
        );
        // The command is ended only after it has been read.
        assert_seconds(
            &record_blocks(&["-d", "1", "--", "sleep", "600"]).within("__libc_start_main"),
            1.0,
            "sleep",
        );
    });
}

#[test]
fn a_thread_that_changes_cpu_is_never_off_for_longer_than_it_lives() {
    alone(|| {
        let roam = "import os, time\nfor turn in range(300):\n os.sched_setaffinity(0, [turn % 2]); time.sleep(0.004)";
        let recorder = Recorder::start(&["-e", "off_cpu", "--target", "process.executable.name=python*"]);
        let start = Instant::now();
        run(&mut command(&["/usr/bin/python3", "-c", roam]));
        let elapsed = start.elapsed().as_secs_f64();
        recorder.0.signal(rustix::process::Signal::INT);
        assert!((1.1..elapsed + 0.005).contains(&recorder.finish().samples.seconds()));
    });
}
