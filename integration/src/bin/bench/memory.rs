//! What the memory events take from programs that allocate much.

use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use stacktap_integration::workloads::{compile, script};
use stacktap_integration::{Agent, Collector, Running, built, command, run};

use crate::report::{header, median};

const CALLS: &str = "500000";
const TURN: Duration = Duration::from_millis(500);
const TURNS_PER_RUN: u32 = 8;

pub fn costs(runs: u32) -> String {
    compile("memory/busy.c", "busy", &[]);
    format!("{}\n\n{}", in_run(runs), in_record(runs))
}

fn seconds_of(words: &[&str]) -> f64 {
    let start = Instant::now();
    run(&mut command(words));
    start.elapsed().as_secs_f64()
}

/// The whole time of each command, with the start and the end of its profiler.
fn in_record(runs: u32) -> String {
    let (stacktap, python, source) =
        (built("release/stacktap"), built("rig/memory-peers/bin/python"), script("memory/busy.py"));
    let heaptrack = built("rig/memory-peers/bin/heaptrack");
    let record = |event| vec![&*stacktap, "record", "-o", "recording.otlp", "-e", event, "--"];
    let (in_c, in_python) = (vec!["./busy", "blocks", CALLS], vec![&*python, &*source]);
    let memray = vec![
        &*python,
        "-m",
        "memray",
        "run",
        "-fq",
        "--native",
        "--trace-python-allocators",
        "-o",
        "memray.bin",
        &*source,
    ];
    let heaptrack = [&["env", "PATH=/usr/bin:/bin", &*heaptrack, "-o", "heaptrack"], &in_c[..]].concat();
    let mut table = header(["Program", "Alone", "`heap`", "`resident`", "Peer"]);
    for (name, alone, peer_name, peer) in
        [("C", &in_c, "heaptrack", heaptrack), ("Python", &in_python, "memray", memray)]
    {
        let commands = [
            alone.clone(),
            [&record("heap"), &alone[..]].concat(),
            [&record("resident"), &alone[..]].concat(),
            peer,
        ];
        let [alone, heap, resident, peer] =
            commands.map(|words| median((0..runs).map(|_| seconds_of(&words)).collect()));
        let [heap, resident, peer] =
            [heap, resident, peer].map(|seconds| format!("{seconds:.2} s, {:.0} ×", seconds / alone));
        table += &format!("\n| {name} | {alone:.2} s | {heap} | {resident} | {peer_name}: {peer} |");
    }
    table
}

fn in_run(runs: u32) -> String {
    let _collector = Collector::start();
    let [java, javac] = ["java", "javac"].map(|name| built(&format!("rig/openjdk-21/bin/{name}")));
    run(&mut command(&[&javac, "-J-XX:-UsePerfData", "-d", ".", &script("memory/Allocates.java")]));
    let programs: [(&str, &[&str]); 4] = [
        ("C, blocks of many sizes", &["./busy", "mixed"]),
        ("C, only page faults", &["./busy", "pages"]),
        ("Go", &[&built("rig/goleaks"), "busy"]),
        ("Java", &[&java, "-XX:-UsePerfData", "Allocates", "busy"]),
    ];
    let mut table = header(["Program", "Throughput lost", "With no agent"]);
    for (name, words) in programs {
        let mut program = Running::start(command(&["taskset", "1"]).args(words));
        program.wait_for_output(&".".repeat(200));
        let (mut losses, mut noise, mut before) = (Vec::new(), Vec::new(), speed(&program));
        for _ in 0..runs * TURNS_PER_RUN {
            let agent = Agent::start("events: [alloc, heap, resident], collection_interval: 1s");
            // By then it has its probes and its unwind rules, and has used up the burst of the rate limit.
            sleep(4 * TURN);
            let profiled = speed(&program);
            agent.stop();
            let [after, later] = [(); 2].map(|()| speed(&program));
            losses.push(100.0 * (1.0 - 2.0 * profiled / (before + after)));
            noise.push(100.0 * (1.0 - 2.0 * after / (before + later)));
            before = later;
        }
        program.signal(Signal::KILL);
        table += &format!("\n| {name} | {:.1}% | {:.1}% |", median(losses), median(noise));
    }
    table
}

/// In rounds a second.
fn speed(program: &Running) -> f64 {
    let next_round = || {
        let rounds = program.output().len();
        while program.output().len() == rounds {}
        (rounds, Instant::now())
    };
    let (first, start) = next_round();
    sleep(TURN);
    let (last, end) = next_round();
    (last - first) as f64 / (end - start).as_secs_f64()
}
