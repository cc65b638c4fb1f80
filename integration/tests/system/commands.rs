//! The command line: `record`'s files, statuses and users; `validate`; `doctor`; refusals.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use rustix::process::Signal;
use stacktap_integration::workloads::compile;
use stacktap_integration::*;

/// The exit status, standard output and standard error.
fn outcome(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    (output.status.code().expect("no signal"), text(&output.stdout), text(&output.stderr))
}

#[track_caller]
fn assert_refused(command: &mut Command, status: i32, message: &str) {
    let (found, _, error) = outcome(command);
    assert!(found == status && error.contains(message) && error.lines().count() == 1, "{found}: {error}");
}

/// A copy, since the checkout may be in a folder that others cannot enter.
fn as_nobody(arguments: &[&str]) -> Command {
    fs::copy(built("release/stacktap"), "stacktap").unwrap();
    command(
        &[&["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups", "./stacktap"], arguments].concat(),
    )
}

#[test]
fn folded_stacks_start_with_the_process_and_a_summary_follows() {
    alone(|| {
        compile("spin.c", "spin", &[]);
        let (status, folded, summary) =
            outcome(&mut stacktap(&["record", "-o", "-", "--", "sh", "-c", "echo chatter; ./spin 400"]));
        assert_eq!(status, 0);
        let count = folded.lines().find_map(|line| {
            line.strip_prefix("spin;_start;__libc_start_main;__libc_start_call_main;main;a;b;c ")
        });
        // At the default rate.
        assert!((150..250).contains(&count.unwrap().parse::<u32>().unwrap()), "{folded}");
        assert!(!folded.contains("chatter") && summary.contains("chatter"));
        assert!(
            summary.contains("% whole stacks")
                && summary.lines().any(|line| line.split_whitespace().skip(1).eq(["spin", "c"])),
            "{summary}"
        );

        run(&mut stacktap(&["record", "--format=folded", "./spin", "50"]));
        assert!(fs::read_to_string("profile.folded").unwrap().contains(";main;a;b;c"));
    });
}

#[test]
fn pprof_opens_the_file() {
    alone(|| {
        compile("spin.c", "spin", &["-g"]);
        run(&mut stacktap(&["record", "-o", "spin.pb.gz", "./spin", "500"]));
        let pprof = |option| run(&mut command(&[&built("rig/pprof"), "-unit=ms", option, "spin.pb.gz"]));
        let top = pprof("-top");
        let row: Vec<_> = top
            .lines()
            .skip_while(|line| !line.contains("flat%"))
            .nth(1)
            .unwrap()
            .split_whitespace()
            .collect();
        assert!(
            top.contains("File: spin") && top.contains("Type: cpu") && row[5..] == ["burn", "(inline)"],
            "{top}"
        );
        assert!((400.0..600.0).contains(&row[0].trim_end_matches("ms").parse::<f64>().unwrap()), "{top}");
        assert!(pprof("-raw").contains("workloads/spin.c:") && pprof("-tags").contains("thread.name"));
    });
}

#[test]
fn record_exits_as_its_command_did() {
    isolated(|| {
        for (script, status) in [("exit 0", 0), ("exit 7", 7), ("kill -KILL $$", 137)] {
            let _ = fs::remove_file("profile.html");
            assert_eq!(outcome(&mut stacktap(&["record", "--", "sh", "-c", script])).0, status);
            assert!(fs::exists("profile.html").unwrap());
        }
        fs::write("profile.html", "kept").unwrap();
        assert_refused(&mut stacktap(&["record", "./missing"]), 127, "cannot run ./missing");
        assert_refused(&mut stacktap(&["record", "./profile.html"]), 126, "cannot run");
        assert_eq!(fs::read_to_string("profile.html").unwrap(), "kept");
    });
}

#[test]
fn a_duration_or_a_signal_ends_a_recording() {
    alone(|| {
        compile("spin.c", "spin", &[]);
        Recorder::start(&["-d", "400ms", "./spin", "600000"]).finish().samples.assert_calls("main;a;b;c");
        assert_eq!(shell("cat /proc/[0-9]*/comm").matches("spin").count(), 0, "the command was left running");

        let mut recorder = Recorder::start(&["sh", "-c", "./spin 200; echo halfway; exec ./spin 600000"]);
        recorder.0.wait_for_output("halfway");
        recorder.0.signal(Signal::TERM);
        assert_eq!(recorder.0.wait().code(), Some(143));
        decode_request(&fs::read("recording.otlp").unwrap()).assert_calls("main;a;b;c");

        let everything = Recorder::start(&[]);
        shell("./spin 200");
        everything.0.signal(Signal::HUP);
        everything.finish().samples.of("spin").assert_calls("main;a;b;c");
    });
}

#[test]
fn under_sudo_the_caller_runs_the_command_and_owns_the_file() {
    isolated(|| {
        let sudo = [("SUDO_UID", "65534"), ("SUDO_GID", "65533")];
        for (flags, ids) in
            [(&[][..], (65534, 65533)), (&["--user", "daemon"], (1, 1)), (&["--user", "root"], (0, 0))]
        {
            let printed = run(stacktap(&["record"])
                .args(flags)
                .args(["sh", "-c", "echo $(id -u) $(id -G)"])
                .envs(sudo));
            assert_eq!(printed.trim(), format!("{} {}", ids.0, ids.1));
            let file = fs::metadata("profile.html").unwrap();
            assert_eq!((file.uid(), file.gid()), ids);
        }
    });
}

#[test]
fn progress_shows_only_on_a_terminal() {
    isolated(|| {
        let line = format!("{} record sleep 0.5", built("release/stacktap"));
        let on_terminal =
            run(command(&["script", "-qec", &format!("stty cols 100 rows 30; {line}"), "/dev/null"])
                .env("TERM", "xterm"));
        assert!(on_terminal.contains("recording: "), "{on_terminal}");
        assert!(!shell(&format!("{line} 2>&1")).contains("recording: "));
    });
}

#[test]
fn bad_arguments_are_refused_before_anything_runs() {
    isolated(|| {
        shell(
            "mkdir folder.folded readonly full; mount -t tmpfs -o ro none readonly; mount -t tmpfs -o size=4k none full; echo >full/filler",
        );
        for (flags, message) in [
            (["-o", "missing/out.folded"], "cannot write missing/out.folded: its folder does not exist"),
            (["-o", "folder.folded"], "cannot write folder.folded"),
            (["-o", "readonly/out.otlp"], "read-only"),
            (["-o", "full/out.otlp"], "No space left"),
            (["-o", "out.svg"], "end it in .html, .folded, .pb.gz or .otlp"),
            (["-p", "4000000"], "there is no process 4000000"),
            (["--user", "no-such-user"], "there is no user"),
        ] {
            assert_refused(stacktap(&["record"]).args(flags).args(["touch", "ran"]), 2, message);
        }
        for (flags, message) in [
            (["-F", "0"], "from 1 to 10000"),
            (["-d", "soon"], "expected a duration"),
            (["-e", "disk"], "expected one of cpu, off_cpu"),
            (["--target", "k8s.pod=a"], "k8s.pod.name"),
            (["--target", "web"], "KEY=GLOB"),
        ] {
            let (status, _, error) = outcome(stacktap(&["record"]).args(flags).args(["touch", "ran"]));
            assert!(status == 2 && error.contains(message), "{error}");
        }
        assert!(!fs::exists("ran").unwrap());
    });
}

#[test]
fn a_profile_is_rescued_when_its_folder_disappears() {
    isolated(|| {
        shell("mkdir doomed rescue");
        let (status, _, error) = outcome(
            stacktap(&["record", "-o", "doomed/out.folded", "rmdir", "doomed"]).env("TMPDIR", "rescue"),
        );
        assert!(status == 1 && error.contains("so the profile is in"), "{error}");
        assert_eq!(fs::read_dir("rescue").unwrap().count(), 1);
    });
}

#[test]
fn validate_needs_no_privileges_and_a_bad_file_gets_one_line() {
    isolated(|| {
        let examples = repository().join("otel-config");
        fs::copy(examples.join("stacktap.yaml"), "good.yaml").unwrap();
        assert_eq!(
            outcome(&mut as_nobody(&["validate", "--config", "good.yaml"])),
            (0, "good.yaml is valid\n".into(), String::new())
        );
        run(stacktap(&["validate", "--config"]).arg(examples.join("stacktap-targets.yaml")));
        run(command(&[
            &built("rig/otelcol"),
            "validate",
            "--feature-gates=+service.profilesSupport",
            "--config",
        ])
        .arg(examples.join("collector.yaml")));

        fs::write("bad.yaml", "receivers:\n  stacktap:\n    frequenzy: 19\n").unwrap();
        assert_refused(
            &mut as_nobody(&["validate", "--config", "bad.yaml"]),
            2,
            "bad.yaml:3:5: unknown key `frequenzy`, expected one of `frequency`",
        );
        assert_refused(&mut stacktap(&["run", "--config", "bad.yaml"]), 2, "bad.yaml:3:5:");
        assert_refused(&mut stacktap(&["run", "--config", "absent.yaml"]), 2, "cannot read absent.yaml");
    });
}

#[test]
fn missing_privileges_give_one_line_with_the_remedy() {
    isolated(|| {
        assert_refused(&mut as_nobody(&["run"]), 1, "missing CAP_BPF and CAP_PERFMON: run stacktap as root");
        assert_refused(&mut as_nobody(&["record", "-o", "-", "true"]), 1, "run stacktap as root");
        assert_refused(
            &mut command(&["unshare", "--user", "--map-root-user", "./stacktap", "run"]),
            1,
            "the host's user namespace",
        );
        let (status, report, _) = outcome(&mut as_nobody(&["doctor"]));
        assert!(status == 1 && report.contains("FAIL  missing CAP_BPF"), "{report}");

        let (status, report, _) = outcome(&mut stacktap(&["doctor"]));
        assert!(
            status == 0
                && report.contains("ok    a trial recording")
                && report.contains("warn  only this PID namespace"),
            "{report}"
        );
    });
}

#[test]
fn an_unfit_kernel_is_refused_with_the_remedy() {
    isolated(|| {
        let record = |flags: &[&str]| stacktap(&[&["record", "-o", "-"], flags, &["true"]].concat());
        // These mounts are private to the test.
        shell("touch release; mount --bind release /proc/sys/kernel/osrelease");
        // As in RHEL 8, the version is old and the features are there.
        fs::write("release", "4.18.0-553.el8_10.x86_64\n").unwrap();
        run(&mut record(&[]));
        shell("touch no-types; mount --bind no-types /sys/kernel/btf/vmlinux");
        assert_refused(&mut record(&[]), 1, "Linux 4.18.0 is too old");
        shell("mount -t tmpfs none /sys/kernel/btf");
        assert_refused(
            &mut record(&[]),
            1,
            "Linux 4.18.0 is too old (it has no BTF): stacktap needs 5.10 or later",
        );
        shell("umount /sys/kernel/btf; echo 6.12.0 >release");
        assert_refused(&mut record(&[]), 1, "would not load the eBPF sampler");
        shell("umount /sys/kernel/btf/vmlinux");
        fs::write("release", "6.2.16\n").unwrap();
        assert_refused(&mut record(&[]), 1, "Linux 6.2.16 can deadlock");
        assert_refused(&mut stacktap(&["run"]), 1, "allow_unsafe_kernel");
        assert!(outcome(&mut stacktap(&["doctor"])).1.contains("FAIL  Linux 6.2.16 can deadlock"));
        run(&mut record(&["--allow-unsafe-kernel"]));
        Agent::start("allow_unsafe_kernel: true").stop();

        shell("umount /proc/sys/kernel/osrelease");
        assert_refused(
            &mut command(&["unshare", "--pid", "--fork", &built("release/stacktap"), "run"]),
            1,
            "/proc does not show this PID namespace",
        );
        shell("mount -t tmpfs none /sys/kernel/btf");
        assert_refused(&mut record(&[]), 1, "CONFIG_DEBUG_INFO_BTF");
    });
}

#[test]
fn an_existing_output_keeps_its_mode_its_mount_or_its_content() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        let record = format!("{} record --format=folded", built("release/stacktap"));
        shell(&format!(
            "echo earlier >log; {record} -o /dev/stdout ./spin 50 >>log; touch private real mounted; chmod 600 private; \
             {record} -o private ./spin 50; mount --bind real mounted; {record} -o mounted ./spin 50"
        ));
        assert!(
            ["log", "private", "real"]
                .iter()
                .all(|file| fs::read_to_string(file).unwrap().contains(";main;a;b;c"))
        );
        assert!(fs::read_to_string("log").unwrap().starts_with("earlier\n"));
        assert_eq!(fs::metadata("private").unwrap().mode() & 0o777, 0o600);
    });
}
