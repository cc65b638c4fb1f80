//! What events take from the programs that cause them.

use std::time::Instant;

use stacktap_integration::workloads::compile;
use stacktap_integration::{Agent, Collector, command, run, shell};

use crate::report::median;

const CALLS: f64 = 300_000.0;
const SWITCHES_PER_SECOND: f64 = 50_000.0;
const ROUNDS: f64 = 100_000.0;
const PYTHON_CALLS: &str = "def leaf(): pass\nfor _ in range(1000000): leaf()";

/// On one CPU, which leaves the agent the others.
fn seconds_of(words: &[&str]) -> f64 {
    let start = Instant::now();
    run(command(&["taskset", "1"]).args(words));
    start.elapsed().as_secs_f64()
}

/// The median seconds without the agent and with it, measured in turns.
fn without_and_with(runs: u32, settings: &str, words: &[&str]) -> (f64, f64) {
    let trial = |_| {
        let (alone, agent) = (seconds_of(words), Agent::start(settings));
        let profiled = seconds_of(words);
        agent.stop();
        (alone, profiled)
    };
    let (alone, profiled) = (0..runs).map(trial).unzip();
    (median(alone), median(profiled))
}

pub fn costs(runs: u32) -> String {
    let _collector = Collector::start();
    compile("calls.c", "calls", &[]);
    let mut report =
        "| Event | µs for one that is sampled | µs for one that is skipped |\n|---|---|---|\n".to_owned();
    for event in
        ["tracepoint:syscalls:sys_enter_getppid", "uprobe:./calls:counted", "usdt:./calls:shop:order"]
    {
        let [sampled, skipped] = ["rate_limit: 1000000", "every: 1000000"].map(|setting| {
            let settings = format!("events: [{{ event: '{event}', {setting} }}]");
            let (alone, profiled) = without_and_with(runs, &settings, &["./calls", &CALLS.to_string()]);
            (profiled - alone) * 1e6 / CALLS
        });
        report += &format!("| {} | {sampled:.2} | {skipped:.2} |\n", event.split(':').next().unwrap());
    }

    // The work between two switches is scaled until they come at the wanted rate.
    compile("blocks.c", "blocks", &["-pthread"]);
    let switches = 2.0 * ROUNDS;
    let [idle, busy] = ["0", "20000"].map(|turns| seconds_of(&["./blocks", &ROUNDS.to_string(), turns]));
    let turns = (20_000.0 * (switches / SWITCHES_PER_SECOND - idle) / (busy - idle)).round().to_string();
    let (alone, profiled) =
        without_and_with(runs.max(5), "events: [off_cpu]", &["./blocks", &ROUNDS.to_string(), &turns]);
    report += &format!(
        "\noff_cpu slows a program that makes {:.0} switches a second by {:.1}%, or {:.2} µs a switch.\n",
        switches / alone,
        100.0 * (profiled / alone - 1.0),
        (profiled - alone) * 1e6 / switches
    );

    shell("cp /usr/bin/python3 .");
    let (alone, profiled) = without_and_with(
        runs,
        "runtimes: { python_probes: [./python3] }",
        &["./python3", "-c", PYTHON_CALLS],
    );
    report
        + &format!(
            "Python's probes add {:.2} µs to a call, which takes {alone:.2} µs without them.",
            profiled - alone
        )
}
