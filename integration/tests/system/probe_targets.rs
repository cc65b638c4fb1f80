//! A probe traps only its targets, corrupts no program and holds no file system.

use std::fs;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use stacktap_integration::workloads::compile;
use stacktap_integration::*;

const FUNCTION: &str = "uprobe:./probed:counted";
const SEMAPHORE: &str = "usdt:./probed:shop:order";

fn memory<const N: usize>(task: u64, address: u64) -> [u8; N] {
    let mut bytes = [0; N];
    fs::File::open(format!("/proc/{task}/mem")).unwrap().read_exact_at(&mut bytes, address).unwrap();
    bytes
}

pub fn has_breakpoint(task: u64, address: u64) -> bool {
    memory(task, address) == [0xcc]
}

/// A breakpoint is there a moment before the program that counts its hits.
pub fn wait_until_attached(stacktap: &Running) {
    let call = format!(
        "cat $(grep -lsx stacktap-probes /proc/{}/task/*/comm | sed 's/comm$/syscall/')",
        stacktap.pid()
    );
    wait_until("the agent has nothing left to attach", || {
        shell(&call).starts_with(&format!("{} ", libc::SYS_ppoll))
    });
}

/// The workload `probed.c`.
struct Probed(Running);

impl Probed {
    fn start(words: &[&str]) -> Self {
        Self(Running::ready(words))
    }

    fn figure(&self, name: &str) -> u64 {
        Recording { log: self.0.output(), samples: Samples::default() }.figure(name)
    }

    fn obey(&mut self, line: &str) {
        let done = format!("did {}\n", line.split(' ').next().unwrap());
        let before = self.0.output().matches(&done).count();
        self.0.say(line);
        wait_until(line, || {
            assert!(self.0.is_alive(), "it died at `{line}`:\n{}", self.0.output());
            self.0.output().matches(&done).count() > before
        });
    }

    /// Whether it has the function's breakpoint, and whether its semaphore is raised.
    fn traps(&self) -> [bool; 2] {
        let pid = self.figure("pid");
        [has_breakpoint(pid, self.figure("counted_at")), memory(pid, self.figure("semaphore_at")) != [0, 0]]
    }

    fn wait_for_traps(&self, traps: [bool; 2]) {
        wait_until(&format!("its traps are {traps:?}"), || self.traps() == traps);
    }
}

fn build() {
    compile("probed.c", "probed", &["-pthread"]);
}

#[test]
fn only_what_the_rules_include_is_trapped() {
    isolated(|| {
        build();
        shell("ln probed barred; ln probed partly");
        let cgroups = Cgroups::new();
        let start = || {
            // No source knows this container, so the rule on its name stays undecided.
            let scope = format!("docker-{}.scope", container_id(1));
            let mut undecided = Running::start(&mut cgroups.command(&scope, &["./probed"]));
            undecided.wait_for_output("ready");
            let secret = Probed::start(&["env", "OTEL_SERVICE_NAME=secret", "./probed"]);
            [
                Probed(undecided),
                secret,
                Probed::start(&["./barred"]),
                Probed::start(&["./partly"]),
                Probed::start(&["./probed"]),
            ]
        };
        let older = start();
        let settings = format!(
            "targets: {{ exclude: [{{ process.executable.name: barred }}, {{ service.name: secret }}] }}, \
             events: ['{FUNCTION}', {{ event: '{SEMAPHORE}', targets: {{ exclude: [{{ process.executable.name: partly }}] }} }}]"
        );
        let (collector, agent) = (Collector::start(), Agent::start(&settings));
        for mut processes in [older, start()] {
            processes[4].wait_for_traps([true, true]);
            processes[3].wait_for_traps([true, false]);
            assert_eq!([0, 1, 2].map(|index| processes[index].traps()), [[false; 2]; 3]);
            wait_until_attached(&agent.0);
            processes[..4].iter_mut().for_each(|process| process.obey("call"));
        }
        let recording = agent.finish(collector);
        assert_eq!((recording.samples.of("partly").total(), recording.figure("taken")), (200, 200));
    });
}

#[test]
fn record_traps_nothing_beside_its_command_its_selection_or_its_namespace() {
    isolated(|| {
        build();
        let bystander = Probed::start(&["./probed"]);
        let record = |prefix: &[&str], rest: &[&str]| {
            let (binary, own) =
                (built("release/stacktap"), ["record", "--log-level=debug", "-o", "x.folded"]);
            let words = [prefix, &[&binary], &own, &["-e", FUNCTION, "-e", SEMAPHORE], rest].concat();
            let mut recorder = Running::start(&mut command(&words));
            recorder.wait_for_output("DEBUG recording");
            recorder
        };
        let mut launched = Probed(record(&[], &["--", "./probed"]));
        launched.0.wait_for_output("ready");
        let selected = Probed::start(&["env", "OTEL_SERVICE_NAME=wanted", "./probed"]);
        let _others = [
            record(&[], &["--target", "service.name=wanted"]),
            record(&["unshare", "--pid", "--fork", "--mount-proc"], &[]),
        ];
        assert_eq!([&launched, &selected, &bystander].map(Probed::traps), [[true; 2], [true; 2], [false; 2]]);
    });
}

#[test]
fn every_call_of_a_command_s_threads_and_workers_is_counted_once() {
    isolated(|| {
        build();
        let work = "echo call thread worker vfork worker fork call thread | ./probed; echo worker | ./probed";
        let samples =
            Recorder::start(&["-e", FUNCTION, "-e", SEMAPHORE, "--", "sh", "-c", work]).finish().samples;
        for event in ["uprobe", "usdt"] {
            let totals = ["in_process", "in_thread", "in_child"]
                .map(|name| samples.of_event(event).within(name).total());
            assert_eq!(totals, [200, 200, 400], "{event}");
        }
    });
}

#[test]
fn a_traced_command_stops_goes_on_and_ends_as_it_would_alone() {
    isolated(|| {
        build();
        let record = |rest: &[&str]| {
            Running::start(
                stacktap(&["record", "-o", "x.folded", "-e", FUNCTION, "-e", SEMAPHORE, "--"]).args(rest),
            )
        };
        assert_eq!(record(&["sh", "-c", "trap 'exit 7' USR1; kill -USR1 $$"]).wait().code(), Some(7));
        assert_eq!(record(&["./missing"]).wait().code(), Some(127));

        let mut process = Probed(record(&["./probed"]));
        process.0.wait_for_output("ready");
        let pid = process.figure("pid");
        shell(&format!("kill -STOP {pid}"));
        wait_until("it has stopped", || {
            shell(&format!("ps -o state= -p {pid}")).trim().eq_ignore_ascii_case("t")
        });
        process.0.say("call");
        // Time for it to answer, if its tracer has let it go on.
        std::thread::sleep(Duration::from_millis(200));
        assert!(!process.0.output().contains("did call"));
        shell(&format!("kill -CONT {pid}"));
        process.0.wait_for_output("did call");

        process.0.signal(Signal::KILL);
        process.wait_for_traps([false; 2]);
        process.0.say("worker");
        wait_until("it has outlived its tracer", || process.0.output().contains("did worker"));
    });
}

#[test]
fn probes_follow_a_process_through_a_fork_the_end_of_its_first_thread_and_a_move() {
    isolated(|| {
        build();
        let (collector, cgroups) = (Collector::start(), Cgroups::new());
        let agent = Agent::start(&format!(
            "collection_interval: 200ms, group_by: process, events: ['{FUNCTION}', '{SEMAPHORE}'], \
             targets: {{ exclude: [{{ systemd.unit.name: barred.service }}] }}"
        ));
        let mut process = Probed::start(&["./probed"]);
        process.obey("fork");
        let pid = process.figure("pid");
        let wait_for_samples = |process: &mut Probed, word: &str, caller: &str| {
            wait_until(caller, || {
                process.obey(word);
                !collector.samples().with("process.pid", &pid.to_string()).within(caller).is_empty()
            })
        };
        wait_for_samples(&mut process, "call", "in_process");
        process.0.say("retire");
        wait_for_samples(&mut process, "thread", "in_thread");

        let thread = shell(&format!("ls /proc/{pid}/task | grep -vx {pid}")).trim().parse().unwrap();
        wait_until("it is trapped", || has_breakpoint(thread, process.figure("counted_at")));
        run(&mut cgroups.command("barred.service", &["true"]));
        fs::write(format!("{}/barred.service/cgroup.procs", cgroups.folder()), pid.to_string()).unwrap();
        let moved = Instant::now();
        wait_until("it is not", || !has_breakpoint(thread, process.figure("counted_at")));
        assert!(moved.elapsed() < LONG_BEFORE_A_SWEEP);
        assert!(!agent.stop().contains("WARN"));
    });
}

/// Every process is looked at each 30 s, which would hide that nothing has told of a change.
const LONG_BEFORE_A_SWEEP: Duration = Duration::from_secs(10);

#[test]
fn a_child_that_is_no_target_loses_the_breakpoints_that_it_was_born_with() {
    isolated(|| {
        build();
        let mut process = Probed::start(&["./probed"]);
        let target = format!("process.pid={}", process.0.pid());
        let _recorder = Recorder::start(&["-e", FUNCTION, "-e", SEMAPHORE, "--target", &target]);
        assert_eq!(process.traps(), [true; 2]);
        process.obey("fork");
        process.wait_for_traps([false; 2]);
        assert!(has_breakpoint(process.0.pid().into(), process.figure("counted_at")));
    });
}

#[test]
fn a_library_that_is_rewritten_in_place_is_not_corrupted_and_is_probed_again() {
    isolated(|| {
        build();
        // The first one's function begins in the middle of the second one's constant.
        let (answer, body) =
            (".globl answer; .type answer, @function; answer:", "movabs $0x1111111111111111, %rax; ret");
        fs::write("first.s", format!(".fill 4, 1, 0x90; {answer} {body}\n")).unwrap();
        fs::write("second.s", format!("1: {body}; {answer} jmp 1b\n")).unwrap();
        shell(
            "for name in first second; do gcc -shared -nostdlib -o $name.so $name.s; done; cp first.so plugin.so",
        );

        let mut process = Probed::start(&["./probed"]);
        let recorder =
            Recorder::start(&["-e", "uprobe:./plugin.so:answer", "-p", &process.0.pid().to_string()]);
        process.obey("load ./plugin.so");
        for next in ["second", "first", "second"] {
            wait_until("it is probed", || has_breakpoint(process.figure("pid"), process.figure("answer_at")));
            wait_until_attached(&recorder.0);
            // All at once, so that the profiler gets no time to catch up.
            process.0.say(&format!("ask unload shell cp {next}.so plugin.so\nload ./plugin.so ask"));
            process.obey("call");
        }
        process.0.say("end");
        assert_eq!(process.0.finish().matches("answer=1111111111111111\n").count(), 6);
        // The first call of each turn is probed. The second races with the profiler.
        assert!((3..=6).contains(&recorder.finish().samples.total()));
    });
}

#[test]
fn a_file_system_is_let_go_when_its_last_probed_process_ends() {
    isolated(|| {
        build();
        shell("mkdir volume; mount -t tmpfs none volume; cp probed volume");
        let agent =
            Agent::start("events: ['uprobe:./volume/probed:counted', 'usdt:./volume/probed:shop:order']");
        let count_probes =
            || shell(&format!("ls -l /proc/{}/fd || true", agent.0.pid())).matches("perf_event").count();
        let workers: Vec<_> = (0..20).map(|_| Probed::start(&["volume/probed"])).collect();
        workers.iter().for_each(|worker| worker.wait_for_traps([true; 2]));
        let with_workers = count_probes();
        drop(workers);
        let ended = Instant::now();
        wait_until("it can be unmounted", || {
            command(&["umount", "volume"]).output().unwrap().status.success()
        });
        println!("unmounted after {:?}", ended.elapsed());
        assert!(ended.elapsed() < LONG_BEFORE_A_SWEEP && count_probes() + 40 < with_workers);
        agent.stop();
    });
}
