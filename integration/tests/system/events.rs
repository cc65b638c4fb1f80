//! Tracepoints, probes and counters. Only copies of files are probed, so no other process is touched.

use rustix::process::Signal;
use stacktap_integration::workloads::{compile, script};
use stacktap_integration::*;

use crate::probe_targets::{has_breakpoint, wait_until_attached};

const TRACEPOINT: &str = "tracepoint:syscalls:sys_enter_getppid";

fn events_in(file: &str) -> [String; 3] {
    [TRACEPOINT.into(), format!("uprobe:{file}:counted"), format!("usdt:{file}:shop:order")]
}

fn record_events(events: &[String], rest: &[&str]) -> Recorder {
    Recorder::start(
        &events.iter().flat_map(|event| ["-e", event]).chain(rest.iter().copied()).collect::<Vec<_>>(),
    )
}

/// The totals under `often` and under `seldom`, of whole stacks.
fn by_caller(samples: &Samples, event: &str) -> [u64; 2] {
    let whole = samples.of_event(event.split(':').next().unwrap()).filter(Sample::is_whole);
    ["often", "seldom"]
        .map(|caller| whole.filter(|sample| sample.passes_through(&["_start", caller, "counted"])).total())
}

#[test]
fn every_call_is_under_its_caller_from_c_python_and_ruby() {
    alone(|| {
        compile("calls.c", "calls", &[]);
        compile("calls.c", "libcalls.so", &["-DLIBRARY", "-shared", "-fPIC"]);
        let (python, ruby) = (script("python/calls.py"), script("ruby/calls.rb"));
        let programs: [(_, &[&str]); 4] = [
            ("./calls", &["./calls", "10000"]),
            ("./calls", &["sh", "-c", "./calls 10000; true"]),
            ("./libcalls.so", &["/usr/bin/python3", &python]),
            ("./libcalls.so", &["/usr/bin/ruby", &ruby]),
        ];
        for (file, words) in programs {
            let events = events_in(file);
            for chosen in events.chunks(1).chain([&events[..]]) {
                let recording = record_events(chosen, &[&["--"], words].concat()).finish();
                for event in chosen {
                    assert_eq!(
                        by_caller(&recording.samples, event),
                        [6000, 4000],
                        "{event} of {words:?}: {}",
                        recording.log
                    );
                }
            }
        }
    });
}

/// No sample comes before it to tell the agent of the interpreter. The pause is what preparing may take.
#[test]
fn the_first_call_of_a_script_has_its_frames() {
    alone(|| {
        let programs = [
            ["/usr/bin/python3", "-c", "import os, time\ndef first(): os.getppid()\ntime.sleep(1)\nfirst()"],
            ["/usr/bin/ruby", "-e", "def first; Process.ppid; end; sleep 1; first; sleep 0.3"],
        ];
        for words in programs {
            let samples =
                record_events(&[TRACEPOINT.into()], &[&["--"], &words[..]].concat()).finish().samples;
            assert_eq!(
                samples
                    .filter(|sample| sample.is_whole() && sample.passes_through(&["first", "getppid"]))
                    .total(),
                1,
                "{words:?}"
            );
        }
    });
}

#[test]
fn every_and_the_rate_limit_keep_totals_true_and_count_what_they_skip() {
    alone(|| {
        compile("calls.c", "calls", &[]);
        let calls = || drop(run(&mut command(&["taskset", "1", "./calls", "2000000"])));
        let assert_near = |recording: &Recording, tolerance: f64| {
            let found = by_caller(&recording.samples, TRACEPOINT);
            let is_near = |found: u64, expected: f64| (found as f64 / expected - 1.0).abs() < tolerance;
            assert!(is_near(found[0], 1.2e6) && is_near(found[1], 0.8e6), "{found:?}: {}", recording.log);
        };

        // A stride of 500 would see only one of the callers.
        let recording =
            Agent::profile(&format!("events: [cpu, {{ event: '{TRACEPOINT}', every: 500 }}]"), calls);
        assert_eq!(
            (recording.samples.of_event("tracepoint").total(), recording.figure("skipped_by_every")),
            (2_000_000, 2_000_000 - 4000)
        );
        assert_near(&recording, 0.1);

        let recording =
            Agent::profile(&format!("events: [{{ event: '{TRACEPOINT}', rate_limit: 2000 }}]"), calls);
        assert_near(&recording, 0.25);
        assert_eq!(recording.figure("skipped_by_rate_limit") + recording.figure("taken"), 2_000_000);
        assert!(recording.samples.len() < 200_000);
    });
}

#[test]
#[ignore = "make test-all"]
fn each_event_has_targets_of_its_own() {
    alone(|| {
        compile("calls.c", "calls", &[]);
        shell("cp calls wanted; cp calls barred");
        let settings = format!(
            "frequency: 499, targets: {{ exclude: [{{ process.executable.name: barred }}] }}, \
             events: [cpu, {{ event: '{TRACEPOINT}', every: 100, targets: {{ exclude: [{{ process.executable.name: calls }}] }} }}]"
        );
        let recording = Agent::profile(&settings, || {
            drop(shell("for name in calls wanted barred; do taskset 1 ./$name 5000000; done"))
        });
        let has = |event, executable| !recording.samples.of_event(event).of(executable).is_empty();
        assert_eq!([has("cpu", "calls"), has("cpu", "wanted"), has("cpu", "barred")], [true, true, false]);
        assert_eq!(
            [has("tracepoint", "calls"), has("tracepoint", "wanted"), has("tracepoint", "barred")],
            [false, true, false]
        );
        assert!(recording.figure("excluded_in_kernel") > 1_000_000);
    });
}

#[test]
fn probes_follow_containers_that_start_later_count_a_shared_file_once_and_spare_an_opt_out() {
    isolated(|| {
        let docker = Docker::start();
        let (collector, agent) = (Collector::start(), Agent::start("events: ['uprobe:/spin:clock_gettime']"));
        let start = |name: &str, label: &str| {
            docker.run(&format!("-d -i --name {name} --label {label}"), "/spin 0 wait");
            wait_until("it is ready", || docker.cli(&["logs", name]).contains("ready"));
            docker.cli(&["inspect", "-f", "{{.State.Pid}}", name]).parse::<u64>().unwrap()
        };
        let private = start("private", "stacktap/profile=false");
        let symbol = shell(&format!("nm /proc/{private}/exe | grep ' clock_gettime$'"));
        let address = u64::from_str_radix(&symbol[..16], 16).unwrap();
        for name in ["first", "second"] {
            let pid = start(name, "tier=web");
            wait_until("it is probed", || has_breakpoint(pid, address));
            wait_until_attached(&agent.0);
            assert!(!has_breakpoint(private, address));
            // It calls once for the end of its time, and once for its look at the clock.
            std::fs::write(format!("/proc/{pid}/fd/0"), "\n").unwrap();
            docker.cli(&["wait", name]);
        }
        let recording = agent.finish(collector);
        for name in ["first", "second"] {
            assert_eq!(
                recording.samples.with("container.name", name).within("inside").total(),
                2,
                "{}",
                recording.log
            );
        }
        assert!(recording.log.contains("no target has the file /spin yet"));
    });
}

#[test]
fn a_file_whose_status_changes_is_still_probed_once() {
    isolated(|| {
        compile("calls.c", "calls", &[]);
        let work = "for turn in 1 2 3; do chmod 755 calls; ln calls link$turn; sleep 0.2; ./calls 1000; done";
        let samples = record_events(&events_in("./calls")[1..2], &["--", "sh", "-c", work]).finish().samples;
        assert_eq!(samples.total(), 3000);
    });
}

#[test]
fn demangled_names_and_counters_work_and_the_agent_does_not_sample_itself() {
    alone(|| {
        std::fs::write("box.cc", "namespace shop { [[gnu::noipa]] int put(int n) { return n; } [[gnu::noipa]] int put(char n) { return n + 1; } }\nint main() { shop::put(1); shop::put('a'); shop::put('b'); }").unwrap();
        shell("g++ -O2 -o box box.cc");
        for (symbol, calls) in [("shop::put", 3), ("shop::put(char)", 2), ("_ZN4shop3putEi", 1)] {
            assert_eq!(
                record_events(&[format!("uprobe:box:{symbol}")], &["--", "./box"])
                    .finish()
                    .samples
                    .within("main")
                    .total(),
                calls
            );
        }

        let touch = "import mmap\ndef touch(pages):\n for page in range(5000): pages[page << 12] = 1\npages = mmap.mmap(-1, 5000 << 12)\ntouch(pages)";
        let samples = record_events(&["perf:page-faults".into()], &["--", "/usr/bin/python3", "-c", touch])
            .finish()
            .samples;
        assert!((5000..5050).contains(&samples.within("touch").total()));

        let recording = Agent::profile("events: [off_cpu, 'tracepoint:raw_syscalls:sys_enter']", || {
            drop(shell("sleep 1"))
        });
        assert!(recording.samples.of("stacktap").is_empty() && !recording.samples.of("sleep").is_empty());
    });
}

#[test]
fn a_semaphore_is_raised_only_for_named_processes_and_falls_when_the_agent_is_killed() {
    isolated(|| {
        compile("calls.c", "calls", &[]);
        let [mut named, mut other] = [0, 1].map(|_| Running::ready(&["./calls", "1000", "wait"]));
        let mut recorder = record_events(&events_in("./calls")[2..], &["-p", &named.pid().to_string()]);
        for (process, semaphore) in [(&mut named, "semaphore=2"), (&mut other, "semaphore=0")] {
            process.release();
            process.wait_for_output("semaphore=");
            assert!(process.output().contains(semaphore));
        }
        recorder.0.signal(Signal::KILL);
        recorder.0.wait();
        wait_until("the semaphore has fallen", || {
            named.release();
            named.output().contains("semaphore=0")
        });
    });
}

#[test]
fn what_does_not_exist_is_refused_with_the_nearest_names() {
    alone(|| {
        compile("calls.c", "calls", &[]);
        shell("cp /lib/x86_64-linux-gnu/libc.so.6 libc-copy.so; echo text >notes");
        let cases = [
            ("offcpu", "off_cpu"),
            ("perf:pagefaults", "page-faults"),
            ("tracepoint:sched:sched_swich", "the nearest are sched:sched_switch"),
            ("uprobe:./calls:conted", "the nearest are counted"),
            ("uprobe:./missing:counted", "no target has the file ./missing"),
            ("uprobe:./notes:counted", "ELF"),
            ("uprobe:./libc-copy.so:strlen", "indirect function"),
            ("usdt:./calls:shop:orders", "the nearest are shop:order"),
            ("kprobe:no_such_function", "this kernel has no"),
        ];
        for (event, answer) in cases {
            let output =
                stacktap(&["record", "-o", "x.folded", "-e", event, "--", "touch", "ran"]).output().unwrap();
            let message = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.code() == Some(2) && message.contains(answer), "{event}: {message}");
        }
        assert!(!std::fs::exists("ran").unwrap());

        let process = Running::ready(&["./calls", "1", "wait"]);
        let here = std::env::current_dir().unwrap();
        for target in ["calls".into(), process.pid().to_string()] {
            let listed = run(&mut stacktap(&["probes", &target]));
            for event in &events_in(&format!("{}/calls", here.display()))[1..] {
                assert_eq!(listed.lines().filter(|line| line == event).count(), 1, "{event}");
            }
            assert_eq!(listed.contains("libc.so.6:getppid"), target != "calls");
        }
    });
}
