//! Every CPython, against its own tracebacks.

use std::process::Command;
use std::time::UNIX_EPOCH;

use stacktap_integration::workloads::{compile, script};
use stacktap_integration::*;

const DEBIAN: &str = "/usr/bin/python3";

fn from_rig(name: &str) -> String {
    built(&format!("rig/{name}/bin/python"))
}

fn setting(python: &str, expression: &str) -> String {
    run(&mut command(&[python, "-c", &format!("from sysconfig import *; print({expression})")])).trim().into()
}

fn record_scenes(python: &str) -> Recording {
    record_held(&["env", "PYTHONUTF8=1", python, &script("python/scenes.py")])
}

/// Under `run`, which must find the interpreter by itself. The command has `python/held` on its PYTHONPATH.
fn profile_scenes(executable: &str, python: &mut Command) -> Recording {
    let (collector, agent) = (Collector::start(), Agent::start("frequency: 499, collection_interval: 200ms"));
    let mut python = Running::start(python);
    python.wait_for_output("ready");
    wait_until("the agent has attached", || {
        python.say("burn");
        collector.samples().of(executable).iter().any(Sample::has_scripts)
    });
    let released = UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
    python.release();
    let printed = python.finish();
    let Recording { samples, log } = agent.finish(collector);
    let samples = samples.of(executable).filter(|sample| sample.unix_nanos >= released);
    Recording { samples, log: log + &printed }
}

fn assert_scenes(recording: Recording) -> Samples {
    assert_agrees_with_oracle(&recording, true);
    assert!(!recording.log.contains("WARN"), "{}", recording.log);
    for name in [
        "Ledger.__init__",
        "Ledger.rank",
        "Ledger.audit",
        "Ledger.open",
        "größe",
        "计算",
        "𠮷",
        "without_gil",
    ] {
        assert!(recording.samples.within(name).len() >= 10, "too few samples in {name}");
    }
    recording.samples.within("count").assert_share(0.99, "the line being run", |sample| {
        (29..=30).contains(&sample.frame("count").unwrap().line)
    });
    recording.samples
}

fn assert_works(python: &str) {
    assert_scenes(record_scenes(python)).within("Ledger.rank").assert_share(
        0.99,
        "no eval loop in `record`",
        |sample| !sample.path().contains("_PyEval_EvalFrameDefault"),
    );

    compile(
        "python/extension.c",
        "relay.so",
        &["-shared", "-fPIC", "-isystem", &setting(python, "get_path('include')")],
    );
    let recording =
        Recorder::start(&["--interpreter-frames", "--", python, &script("python/mixed.py")]).finish();
    let in_kernel = recording
        .samples
        .within("callback")
        .filter(|sample| sample.frames.last().unwrap().kind() == "kernel");
    assert!(in_kernel.len() * 2 > recording.samples.len());
    let eval = "_PyEval_EvalFrameDefault";
    let order = [
        "_start",
        eval,
        "<module>",
        "probe",
        "spin",
        "<lambda>",
        "relay_call",
        eval,
        "callback",
        "entry_SYSCALL_64",
    ];
    let calls = in_kernel.filter(|sample| sample.frame("do_syscall_64").is_some());
    calls.assert_share(0.99, "the order of calls", |sample| {
        sample.is_whole() && sample.passes_through(&order)
    });
}

versions! {
    |name| assert_works(&from_rig(name));
    v3_8: "python-3.8",
    #[ignore = "make test-all"] v3_9: "python-3.9",
    #[ignore = "make test-all"] v3_10: "python-3.10",
    #[ignore = "make test-all"] v3_11: "python-3.11",
    #[ignore = "make test-all"] v3_12: "python-3.12",
    #[ignore = "make test-all"] v3_13: "python-3.13",
    #[ignore = "make test-all"] v3_13_free_threaded: "python-3.13t",
    #[ignore = "make test-all"] v3_14: "python-3.14",
    v3_14_free_threaded: "python-3.14t",
    v3_15: "python-3.15",
}

#[test]
fn debians_stripped_one() {
    isolated(|| assert_works(DEBIAN));
}

#[test]
#[ignore = "make test-all"]
fn with_musl() {
    isolated(|| {
        let recording = record_scenes(&from_rig("musl-python"));
        assert!(recording.samples.within("without_gil").len() >= 10);
        assert_agrees_with_oracle(&recording, true);
    });
}

#[test]
fn embedded_and_renamed_it_is_found_by_its_symbols() {
    isolated(|| {
        let library = setting(DEBIAN, "get_config_var('LIBDIR') + '/' + get_config_var('INSTSONAME')");
        compile("python/embed.c", "linked", &[&library]);
        shell(&format!("cp {library} engine.so"));
        compile("python/embed.c", "loader", &["-DLIBRARY=\"./engine.so\""]);
        for name in ["linked", "loader"] {
            let mut python = command(&[&format!("./{name}"), &script("python/scenes.py")]);
            python.env("PYTHONUTF8", "1").env("PYTHONPATH", script("python/held"));
            assert_scenes(profile_scenes(name, &mut python));
        }
    });
}

#[test]
fn a_container_has_its_own_python_at_the_hosts_path() {
    isolated(|| {
        let _docker = Docker::start();
        let (own, scripts) = (built("rig/python-3.8"), script("python"));
        let line = format!(
            "docker run --rm -i --network=none -v {own}:/usr:ro -v /lib:/lib:ro -v /lib64:/lib64:ro -v {scripts}:/app:ro \
             -e PYTHONUTF8=1 -e PYTHONPATH=/app/held {} /usr/bin/python3 /app/scenes.py",
            Docker::IMAGE
        );
        let mut python = Docker::tool(&Vec::from_iter(line.split(' ')));
        assert_agrees_with_oracle(&profile_scenes("python3.8", &mut python), true);
    });
}

#[test]
fn record_hides_the_frames_that_only_resume_coroutines() {
    isolated(|| {
        for python in ["python-3.8", "python-3.12", "python-3.15"] {
            let python: String = interpreter!(python);
            let folded = run(stacktap(&["record", "-o", "-", &python]).arg(script("python/coroutines.py")));
            let stacks: Vec<_> = folded.lines().filter(|stack| stack.contains(";price")).collect();
            assert!(!stacks.is_empty(), "{folded}");
            assert!(stacks.iter().all(|stack| stack.contains("._run;serve;pages;price")), "{stacks:#?}");
        }
    });
}
