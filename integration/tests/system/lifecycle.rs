//! fork, exec, exit, dlopen, PID reuse and PID namespaces.

use stacktap_integration::workloads::{compile, library_with_leaf, spin_with_leaf};
use stacktap_integration::*;

#[test]
fn a_library_never_gets_the_names_of_the_one_before_it() {
    alone(|| {
        compile("plugins.c", "plugins", &[]);
        library_with_leaf("even", "./even.so", &[]);
        // Another frame size, so that the other's rules would go astray.
        library_with_leaf("odd", "./odd.so", &["-fno-omit-frame-pointer", "-fstack-protector-all"]);
        let turns = ["./even.so", "even", "./odd.so", "odd"].repeat(2);
        let mut addresses = String::new();
        let recording =
            Agent::profile("frequency: 499", || addresses = run(command(&["./plugins", "800"]).args(&turns)));
        let page = |address: &str| address[..address.len() - 3].to_owned();
        assert!(
            addresses.lines().all(|address| addresses.starts_with(&page(address))),
            "not one page: {addresses}"
        );

        let samples = recording.samples.of("plugins");
        for (leaf, other) in [("even", "odd"), ("odd", "even")] {
            let whole = format!(";main;{leaf}_turn;{leaf};");
            samples
                .within(leaf)
                .assert_share(0.7, "whole", |sample| sample.is_whole() && sample.path().contains(&whole));
            samples.within(leaf).assert_share(1.0, "whole or marked", |sample| {
                sample.path().contains(&whole)
                    || sample.path().starts_with(&format!(";[truncated: code replaced];{leaf};"))
            });
            assert!(samples.within(&format!("{other}_turn")).within(leaf).is_empty());
            assert!((samples.within(leaf).seconds() - 1.6).abs() < 0.25);
        }
    });
}

#[test]
fn exec_changes_the_name_the_path_and_the_mappings_at_that_moment() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        let script =
            "echo ready; read word; n=0; while [ $n -lt 600000 ]; do n=$((n + 1)); done; exec ./spin 400";
        let mut shell = Running::ready(&["dash", "-c", script]);
        let samples = Recorder::attach(&mut shell).finish().samples;

        samples.assert_share(1.0, "one PID", |sample| {
            sample.attribute("process.pid") == shell.pid().to_string()
        });
        let (before, after) = (samples.of("dash"), samples.of("spin"));
        before.assert_share(0.99, "the shell", |sample| {
            sample.is_whole() && sample.attribute("thread.name") == "dash"
        });
        assert!(before.iter().all(|sample| sample.frames.iter().all(|frame| frame.mapping != "spin")));
        after.assert_calls("main;a;b;c");
        after.assert_share(1.0, "spin", |sample| {
            sample.attribute("process.executable.path").ends_with("/spin")
                && sample.attribute("thread.name") == "spin"
        });
        assert!(
            before.iter().map(|sample| sample.unix_nanos).max()
                < after.iter().map(|sample| sample.unix_nanos).min()
        );
    });
}

#[test]
fn children_that_never_exec_have_all_their_time_and_whole_stacks() {
    alone(|| {
        compile("forks.c", "forks", &[]);
        let samples = Agent::profile("frequency: 997", || drop(shell("./forks 60 30"))).samples.of("forks");
        samples.assert_calls("main;child");
        assert!((samples.within("child").seconds() / 1.8 - 1.0).abs() < 0.05, "{}", samples.seconds());
    });
}

#[test]
fn a_reused_pid_starts_afresh() {
    isolated(|| {
        // The same addresses, but other frames.
        spin_with_leaf("first", "first", &["-static"]);
        spin_with_leaf("second", "second", &["-static", "-O0"]);
        // That file holds the next PID of the writer's own namespace.
        let reuse =
            "for program in first second; do echo 4999 >/proc/sys/kernel/ns_last_pid; ./$program 600; done";
        let samples = Agent::profile("frequency: 499, group_by: process", || drop(shell(reuse))).samples;
        for program in ["first", "second"] {
            samples.of(program).assert_calls(&format!("main;a;b;{program}"));
            samples
                .of(program)
                .assert_share(1.0, "PID 5000", |sample| sample.attribute("process.pid") == "5000");
        }
    });
}

#[test]
fn record_follows_only_its_targets_even_when_their_pid_is_reused() {
    isolated(|| {
        compile("spin.c", "target", &[]);
        shell("cp target stranger");
        let _busy = Running::start(&mut command(&["./stranger", "600000"]));
        let mut parent = Running::ready(&[
            "sh",
            "-c",
            "echo ready; read word; echo 4999 >/proc/sys/kernel/ns_last_pid; ./target 300; echo done; read word",
        ]);
        let recorder = Recorder::attach(&mut parent);
        parent.wait_for_output("done");
        shell("echo 4999 >/proc/sys/kernel/ns_last_pid; ./stranger 300; true");
        parent.release();

        let samples = recorder.finish().samples;
        samples.of("target").assert_calls("main;a;b;c");
        assert!(samples.of("stranger").is_empty());
    });
}

#[test]
fn the_agent_sees_its_own_pid_namespace_and_those_below() {
    isolated(|| {
        compile("spin.c", "below", &[]);
        shell("cp below above");
        let _above = Running::start(&mut command(&["./above", "600000"]));
        let nested = ["unshare", "--pid", "--fork", "--mount-proc", &built("release/stacktap")];
        let mut agent =
            Running::start(command(&nested).args(["record", "--log-level=debug", "-o", "seen.otlp"]));
        agent.wait_for_output("DEBUG recording");
        let agent_pid = shell(&format!("cat /proc/{0}/task/{0}/children", agent.pid()));
        // The target is PID 1 in a namespace of its own, and 700 in the agent's.
        let target = "unshare --pid sh -c 'echo 699 >/proc/sys/kernel/ns_last_pid; ./below 600; true'";
        shell(&format!("nsenter --pid --target {agent_pid} {target}; kill -TERM {agent_pid}"));
        agent.finish();

        let samples = decode_request(&std::fs::read("seen.otlp").unwrap());
        samples.of("below").assert_calls("main;a;b;c");
        samples.of("below").assert_share(1.0, "PID 700", |sample| sample.attribute("process.pid") == "700");
        assert!(samples.of("above").is_empty());
    });
}

#[test]
fn lost_records_never_leave_an_old_librarys_names() {
    alone(|| {
        compile("plugins.c", "plugins", &[]);
        compile("crowd.c", "crowd", &[]);
        library_with_leaf("even", "./even.so", &[]);
        library_with_leaf("odd", "./odd.so", &[]);
        let collector = Collector::start();
        let agent = Agent::start("frequency: 99, collection_interval: 200ms");
        let mut plugins = Running::start(&mut command(&[
            "taskset",
            "1",
            "stdbuf",
            "-oL",
            "./plugins",
            "2500",
            "./even.so",
            "even",
            "./odd.so",
            "odd",
        ]));
        wait_until("the first library is known", || !collector.samples().within("even").is_empty());

        // While the agent stands still, that CPU's ring overflows and the libraries are swapped.
        agent.0.signal(rustix::process::Signal::STOP);
        Running::ready(&["taskset", "1", "./crowd", "20000", "anonymous", "wait"]);
        wait_until("the second library is loaded", || plugins.output().lines().count() == 2);
        agent.0.signal(rustix::process::Signal::CONT);
        plugins.wait();

        let samples = agent.finish(collector).samples.of("plugins");
        assert!(
            samples.within("odd_turn").within("even").is_empty()
                && samples.within("even_turn").within("odd").is_empty()
        );
        assert!(
            samples.within("odd_turn").within("odd").len() > 100
                && !samples.within("[truncated: lost records]").is_empty()
        );
    });
}
