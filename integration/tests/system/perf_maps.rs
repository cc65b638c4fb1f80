//! Generated code that its process names in `/tmp/perf-PID.map`.

use stacktap_integration::workloads::compile;
use stacktap_integration::*;

/// Runs the workload as process 1, with a /tmp of its own in which `prepare` has run.
fn record_generated(prepare: &str, arguments: &str) -> Recording {
    compile("generated.c", "generated", &["-fno-omit-frame-pointer"]);
    shell(&format!("mkdir -p own-tmp && cd own-tmp && rm -f * && {prepare}"));
    let inner = format!("mount --bind own-tmp /tmp && exec ./generated {arguments}");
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
    isolated(|| {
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
    isolated(|| {
        // Its lines cover all addresses that a mapping can get.
        let lines = r#"perl -e 'printf "%x 10000000 wrong\n", 0x7e0000000000 + ($_ << 28) for 0..8191'"#;
        let future = "touch -d tomorrow perf-1.map";
        let control = record_generated(&format!("{lines} >perf-1.map && {future}"), "silent");
        in_loop(&control).assert_share(0.9, "named", |sample| leaf(sample) == "wrong");

        shell(&format!("{lines} >outside.map && touch -d tomorrow outside.map"));
        let outside = std::fs::canonicalize("outside.map").unwrap();
        for (prepare, warning) in [
            (format!("{lines} >perf-1.map && touch -d yesterday perf-1.map"), ""),
            (
                format!("{lines} >perf-1.map && {future} && chown nobody perf-1.map"),
                "belongs to another user",
            ),
            (format!("ln -s /proc/{}/root{} perf-1.map", std::process::id(), outside.display()), ""),
            (format!("{lines} >perf-1.map && truncate -s 100G perf-1.map && {future}"), "too large"),
            ("mkfifo perf-1.map".into(), "not a regular file"),
        ] {
            let recording = record_generated(&prepare, "silent");
            in_loop(&recording).assert_share(1.0, &prepare, |sample| leaf(sample) != "wrong");
            assert!(
                recording.log.contains(warning) && recording.log.matches("WARN").count() <= 1,
                "{}",
                recording.log
            );
        }
    });
}
