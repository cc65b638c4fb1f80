//! Why something was slow when it was not busy: kinds of waits, their times, tasks, labels and dumps.

mod dump;
pub mod kinds;
mod labels;
mod tasks;
mod times;

use stacktap_integration::workloads::{compile, script};
use stacktap_integration::*;

fn compile_waiter(name: &str) {
    compile(&format!("waits/{name}.c"), name, &["-pthread"]);
}

/// A process that runs `Threads.java`.
fn java_threads() -> Running {
    let [java, javac] = ["java", "javac"].map(|name| built(&format!("rig/openjdk-21/bin/{name}")));
    run(&mut command(&[&javac, "-J-XX:-UsePerfData", "-d", ".", &script("waits/Threads.java")]));
    Running::ready(&[&java, "-XX:-UsePerfData", "Threads"])
}

fn record_for(process: &Running, seconds: &str, events: &[&str]) -> Samples {
    let pid = process.pid().to_string();
    let events = events.iter().flat_map(|event| ["-e", event]);
    Recorder::start(&Vec::from_iter(["-p", &pid, "-d", seconds].into_iter().chain(events))).finish().samples
}

#[track_caller]
fn assert_within_a_tenth(found: f64, expected: f64, what: &str) {
    assert!((found / expected - 1.0).abs() < 0.1, "{what}: {found}, not {expected}");
}
