//! Generated code that its process names in `/tmp/perf-PID.map`.

use stacktap_integration::workloads::compile;
use stacktap_integration::*;

/// They cover all addresses that a mapping can get.
const WRONG_LINES: &str =
    r#"perl -e 'printf "%x 10000000 wrong\n", 0x7e0000000000 + ($_ << 28) for 0..8191'"#;

/// Runs the workload as process 1, with a /tmp of its own in which `prepare` has run.
fn record_generated(prepare: &str, arguments: &str) -> Recording {
    record_after(prepare, "true", arguments)
}

/// `earlier` runs in the same process, before the exec.
fn record_after(prepare: &str, earlier: &str, arguments: &str) -> Recording {
    compile("generated.c", "generated", &["-fno-omit-frame-pointer"]);
    shell(&format!("mkdir -p own-tmp && cd own-tmp && rm -f * && {prepare}"));
    let inner = format!("mount --bind own-tmp /tmp && {earlier} && exec ./generated {arguments}");
    record(&["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", &inner])
}

fn in_loop(recording: &Recording) -> Samples {
    recording
        .samples
        .filter(|sample| sample.frames.iter().rev().nth(1).is_some_and(|caller| caller.name == "run"))
}

fn leaf(sample: &Sample) -> &str {
    &sample.frames.last().unwrap().name
}

#[test]
fn good_lines_name_the_code_as_they_are_written() {
    alone(|| {
        let recording = record_generated("true", "");
        for (thread, name) in
            [("first", "first rule"), ("half-written", "[anon]+0x"), ("second", "second"), ("third", "third")]
        {
            let samples = in_loop(&recording).with("thread.name", thread);
            samples.assert_share(0.95, name, |sample| sample.is_whole() && leaf(sample).starts_with(name));
        }
        assert_eq!(recording.log.matches("WARN").count(), 1, "{}", recording.log);
        assert!(recording.log.contains("a perf map has lines that are not `START SIZE NAME`"));
    });
}

#[test]
fn a_map_that_is_not_the_process_s_own_names_nothing() {
    alone(|| {
        let (lines, future) = (WRONG_LINES, "touch -d tomorrow perf-1.map");
        // The same lines are believed once they are written while the program runs.
        // Files are dated by the last tick, so one that is made at once can seem older than the program.
        let once_started = "until [ $(cat /proc/1/comm) = unnamed ]; do :; done; sleep 0.05";
        let writer = format!("{{ ({once_started}; {lines} >/tmp/perf-1.map; touch /tmp/written) & }}");
        let control = record_after("true", &writer, "silent /tmp/written");
        in_loop(&control)
            .with("thread.name", "late")
            .assert_share(0.5, "named", |sample| leaf(sample) == "wrong");

        shell(&format!("{lines} >outside.map && touch -d tomorrow outside.map"));
        let outside = std::fs::canonicalize("outside.map").unwrap();
        for (prepare, warning) in [
            (format!("{lines} >perf-1.map && touch -d yesterday perf-1.map"), ""),
            (
                format!("{lines} >perf-1.map && {future} && chown nobody perf-1.map"),
                "belongs to another user",
            ),
            (
                format!("ln -s /proc/{}/root{} perf-1.map", std::process::id(), outside.display()),
                "symbolic links",
            ),
            (format!("{lines} >perf-1.map && truncate -s 100G perf-1.map && {future}"), "too large"),
            ("mkfifo perf-1.map".into(), "not a regular file"),
        ] {
            let recording = record_generated(&prepare, "silent");
            in_loop(&recording).assert_share(1.0, &prepare, |sample| leaf(sample) != "wrong");
            assert!(
                recording.log.contains(warning)
                    && recording.log.matches("WARN").count() == usize::from(!warning.is_empty()),
                "{}",
                recording.log
            );
        }
    });
}

#[test]
fn what_an_earlier_process_or_program_left_in_the_map_names_nothing() {
    alone(|| {
        let (by_process, by_program) =
            (format!("{WRONG_LINES} >perf-1.map"), format!("{WRONG_LINES} >/tmp/perf-1.map"));
        for (prepare, earlier, mode, named) in [
            (&*by_process, "true", "a", &["late"][..]),
            ("true", &*by_program, "a", &["late"]),
            (&*by_process, "true", "w", &["early", "late"]),
            ("true", "true", "a", &["early", "late"]),
        ] {
            let (samples, case) =
                (in_loop(&record_after(prepare, earlier, mode)), format!("{prepare}; {earlier}; {mode}"));
            samples.assert_share(1.0, &case, is_right_or_absent);
            for name in named {
                samples.with("thread.name", name).assert_share(0.9, &case, |sample| leaf(sample) == *name);
            }
        }
    });
}

fn is_right_or_absent(sample: &Sample) -> bool {
    leaf(sample) == sample.attribute("thread.name") || !is_named(sample)
}

/// The caller also runs the C library, which has names of its own.
fn is_named(sample: &Sample) -> bool {
    ["wrong", "early", "late", "turn"].iter().any(|name| leaf(sample).starts_with(name))
}

#[test]
fn code_that_is_replaced_never_gets_its_successor_s_name() {
    alone(|| {
        let samples = in_loop(&record_generated("true", "replace"));
        samples.assert_share(1.0, "right or absent", is_right_or_absent);
        for name in ["turn0", "turn20", "turn40"] {
            samples.with("thread.name", name).assert_share(0.5, name, |sample| leaf(sample) == name);
        }
    });
}

#[test]
fn a_map_is_not_held_open() {
    isolated(|| {
        compile("generated.c", "generated", &["-fno-omit-frame-pointer"]);
        let collector = Collector::start();
        let agent = Agent::start("frequency: 199, collection_interval: 200ms");
        shell("mkdir own-tmp");
        let inner = "mount --bind own-tmp /tmp && exec ./generated";
        let workload = Running::start(&mut command(&["unshare", "--mount", "sh", "-c", inner]));
        wait_until("its code is named", || !collector.samples().within("first rule").is_empty());
        workload.signal(rustix::process::Signal::STOP);
        wait_until("the map is closed", || {
            !shell(&format!("ls -l /proc/{}/fd || true", agent.0.pid())).contains(".map")
        });
        agent.stop();
    });
}
