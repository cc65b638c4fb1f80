//! What it costs to follow many tasks and many sleeping threads, and to dump them.

use std::thread::sleep;
use std::time::{Duration, Instant};

use stacktap_integration::workloads::{compile, script};
use stacktap_integration::{Agent, Collector, Recorder, Running, built, run, stacktap};

use crate::report::{header, median};
use crate::usage::{count_ebpf_time, ebpf_seconds, process_seconds};

/// The end of the first interval reads the stack of every thread, which later ones need not.
const WARM_UP: Duration = Duration::from_secs(11);
/// One interval of `run`, with its export.
const WINDOW: Duration = Duration::from_secs(10);

pub fn costs(runs: u32) -> String {
    let (_collector, _counting) = (Collector::start(), count_ebpf_time());
    compile("waits/crowd.c", "crowd", &["-pthread"]);
    let (source, go) = (script("waits/tasks.py"), built("rig/gowaits"));
    let [older, newer] = ["3.12", "3.15"].map(|release| built(&format!("rig/python-{release}/bin/python")));
    let programs: [(&str, &str, &[&str]); 5] = [
        ("10,000 goroutines", "await", &[&go, "orders", "9999", "10000"]),
        ("10,000 tasks, Python 3.12", "await", &[&older, &source, "plain", "9999", "10000"]),
        ("10,000 tasks, Python 3.15", "await", &[&newer, &source, "plain", "9999", "10000"]),
        ("200 threads that sleep", "off_cpu", &["./crowd", "200"]),
        ("2,000 threads that sleep", "off_cpu", &["./crowd", "2000"]),
    ];
    let mut table = header(["Program", "Event", "`run`, % of a core", "`record`, % of a core", "`dump`"]);
    for (name, event, words) in programs {
        let program = Running::ready(words);
        let pid = program.pid().to_string();
        let of_runs = |measure: &dyn Fn() -> f64| median((0..runs).map(|_| measure()).collect());
        let in_run = of_runs(&|| {
            let targets = "{ exclude: [{ process.executable.name: 'otelcol*' }] }";
            percent_of_core(Agent::start(&format!("events: [{event}], targets: {targets}")).0)
        });
        let in_record =
            of_runs(&|| percent_of_core(Recorder::start(&["-e", event, "--no-dwarf", "-p", &pid]).0));
        let dump = of_runs(&|| {
            let start = Instant::now();
            run(&mut stacktap(&["dump", &pid]));
            start.elapsed().as_secs_f64()
        });
        table += &format!("\n| {name} | `{event}` | {in_run:.2} | {in_record:.2} | {dump:.2} s |");
    }
    table
}

/// Of the process and its eBPF programs.
fn percent_of_core(profiler: Running) -> f64 {
    let used = || process_seconds(profiler.pid()) + ebpf_seconds(profiler.pid());
    sleep(WARM_UP);
    let before = used();
    sleep(WINDOW);
    100.0 * (used() - before) / WINDOW.as_secs_f64()
}
