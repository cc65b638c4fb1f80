//! File systems that are unmounted, or that hang.

use std::time::{Duration, Instant};

use rustix::process::Signal;
use stacktap_integration::workloads::{compile, library_with_leaf, script, spin_with_leaf};
use stacktap_integration::*;

/// No interval ends during a test, so that is not what lets go.
const LONG_INTERVAL: &str = "frequency: 199, collection_interval: 60s";

/// The manual promises this bound.
#[track_caller]
fn assert_within_two_seconds(script: &str) {
    let deadline = Instant::now() + Duration::from_secs(2);
    loop {
        let is_last = Instant::now() > deadline;
        let output = command(&["bash", "-c", script]).output().unwrap();
        if output.status.success() {
            return;
        }
        assert!(!is_last, "{script}: {}", String::from_utf8_lossy(&output.stderr));
        std::thread::sleep(Duration::from_millis(50));
    }
}

const IS_EMPTY: &str = "test $(df --output=used volume | tail -1) = 0";

#[test]
fn a_mount_and_a_deleted_files_space_are_free_once_their_last_process_has_ended() {
    alone(|| {
        compile("spin.c", "elsewhere", &["-static"]);
        shell("mkdir volume bound");
        let samples = Agent::profile(LONG_INTERVAL, || {
            let _copy = Running::start(&mut command(&["./elsewhere", "600000"]));
            for (name, run, release) in [
                ("plain", "volume/plain 300", "umount volume"),
                ("rooted", "chroot volume /rooted 300", "umount volume"),
                ("deleted", "volume/deleted 300; rm volume/deleted", &format!("{IS_EMPTY} && umount volume")),
            ] {
                shell(&format!("mount -t tmpfs none volume; cp elsewhere volume/{name}; {run}"));
                assert_within_two_seconds(release);
            }
            // The very file that still runs, through another mount.
            shell("mount --bind . bound; bound/elsewhere 300");
            assert_within_two_seconds("umount bound");
        })
        .samples;
        for name in ["plain", "rooted", "deleted", "elsewhere"] {
            samples.of(name).assert_calls("main;a;b;c");
        }
    });
}

#[test]
fn a_mount_is_free_once_an_interpreter_or_an_unloaded_library_is_done_with_it() {
    alone(|| {
        compile("plugins.c", "plugins", &[]);
        library_with_leaf("stays", "libstays.so", &[]);
        shell("mkdir volume; mount -t tmpfs none volume");
        library_with_leaf("goes", "volume/libgoes.so", &[]);
        let samples = Agent::profile(LONG_INTERVAL, || {
            let words = [&["stdbuf", "-oL", "./plugins", "300", "volume/libgoes.so", "goes"][..], &["./libstays.so", "stays"].repeat(99)];
            let plugins = Running::start(&mut command(&words.concat()));
            wait_until("the first library is unloaded", || plugins.output().lines().count() > 1);
            assert_within_two_seconds("umount volume");
            drop(plugins);

            shell("mount -t tmpfs none volume; cp /usr/bin/python3 volume; volume/python3 -c 'for _ in range(10**7): pass'");
            assert_within_two_seconds("umount volume");
        })
        .samples;
        let in_library =
            samples.filter(|sample| sample.frames.iter().any(|frame| frame.mapping == "libgoes.so"));
        in_library.assert_share(1.0, "named", |sample| sample.frame("goes").is_some());
        assert!(samples.of("python3").within("<module>").len() > 10);
    });
}

#[test]
fn a_library_that_was_closed_while_idle_is_opened_again() {
    isolated(|| {
        shell("mkdir volume; mount -t tmpfs none volume");
        library_with_leaf("early", "volume/early.o", &["-c"]);
        library_with_leaf("late", "volume/libboth.so", &["volume/early.o"]);
        let python = "import ctypes, sys; both = ctypes.CDLL('volume/libboth.so'); both.early(200); \
                      print('ready', flush=True); sys.stdin.readline(); both.late(300)";
        let collector = Collector::start();
        let agent = Agent::start("frequency: 199, collection_interval: 200ms");
        let mut python = Running::ready(&["python3", "-c", python]);
        let is_open = || shell(&format!("ls -l /proc/{}/fd || true", agent.0.pid())).contains("libboth.so");
        wait_until("the library is sampled", || !collector.samples().within("early").is_empty());
        wait_until("the library is closed", || !is_open());
        shell("rm volume/libboth.so");
        python.release();
        python.finish();
        agent.finish(collector).samples.within("late").assert_share(0.95, "whole", Sample::is_whole);
    });
}

fn assert_hung_mounts_cost_only_their_own_files(mount_count: usize, agent_starts_first: bool) {
    compile("spin.c", "served", &[]);
    spin_with_leaf("healthy", "newcomer", &[]);
    let mounts: Vec<_> = (0..mount_count).map(|number| format!("mount{number}")).collect();
    shell(&format!("mkdir -p {}", mounts.join(" ")));
    let mut server = Running::start(command(&["python3", &script("fuse_server.py"), "served"]).args(&mounts));
    server.wait_for_output("\n");

    let collector = Collector::start();
    let start = || Agent::start("frequency: 199, collection_interval: 500ms");
    let agent = agent_starts_first.then(start);
    // Their names make the agent look at them ahead of any sample.
    let program = |number: usize| format!("{}/python{number}", mounts[number % mount_count]);
    let mut stuck: Vec<_> = (0..40).map(|number| Running::ready(&[&program(number), "50", "wait"])).collect();
    server.signal(Signal::STOP);
    stuck.iter_mut().for_each(Running::release);
    let agent = agent.unwrap_or_else(start);

    // The ring holds only a few seconds of a program that the agent has not got round to.
    let newcomer = Running::start(&mut command(&["./newcomer", "600000"]));
    wait_until("the new program is named", || collector.samples().within("healthy").len() > 100);
    drop((newcomer, server));
    let recording = agent.finish(collector);
    recording.samples.of("newcomer").assert_calls("main;a;b;healthy");
    assert_eq!(recording.figure("dropped_ring_full"), 0);
    drop(stuck);
    shell(&format!("umount --lazy {}", mounts.join(" ")));
}

#[test]
fn mounts_that_hang_cost_only_their_own_files() {
    alone(|| {
        assert_hung_mounts_cost_only_their_own_files(1, false);
        assert_hung_mounts_cost_only_their_own_files(40, true);
    });
}

#[test]
#[ignore = "make test-all"]
fn many_mounts_that_hang_before_the_start_cost_only_their_own_files() {
    alone(|| assert_hung_mounts_cost_only_their_own_files(40, false));
}
