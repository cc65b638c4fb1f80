//! `stacktap record` beside other tools that record one process into a file.

use std::fs;

use rustix::process::{Pid, WaitOptions, waitpgid};
use stacktap_integration::{Running, built, command, wait_until};

use crate::report::{header, median};
use crate::steady::{self, Language};
use crate::usage::{self, Peak};

const RATE: u32 = 499;
const SECONDS: u32 = 5;
const STACKS: &str = "stacks.txt";

#[derive(Clone, Copy)]
enum Tool {
    Stacktap,
    Perf,
    PySpy,
    NativePySpy,
    Rbspy,
}

/// CPU seconds, peak MiB, KiB written and samples.
type Figures = [f64; 4];

pub fn costs(runs: u32) -> String {
    let _run_times = usage::count_ebpf_time();
    let mut table = header(["Workload", "Tool", "CPU, ms", "Peak MiB", "Output, KiB", "Samples"]);
    for language in Language::ALL {
        let mut workload = steady::start(&language.prepare());
        workload.wait_for_output("..");
        let tools: &[Tool] = match language {
            Language::C => &[Tool::Stacktap, Tool::Perf],
            Language::Python => &[Tool::Stacktap, Tool::Perf, Tool::PySpy, Tool::NativePySpy],
            Language::Ruby => &[Tool::Stacktap, Tool::Perf, Tool::Rbspy],
        };
        let turn = |_| Vec::from_iter(tools.iter().map(|tool| tool.record(workload.pid())));
        let turns: Vec<_> = (0..runs).map(turn).collect();
        for (index, tool) in tools.iter().enumerate() {
            let [cpu, memory, output, samples]: Figures =
                std::array::from_fn(|figure| median(turns.iter().map(|turn| turn[index][figure]).collect()));
            table += &format!(
                "\n| {language:?} | {} | {:.0} | {memory:.1} | {output:.1} | {samples:.0} |",
                tool.name(),
                cpu * 1e3
            );
        }
    }
    table
}

impl Tool {
    fn name(self) -> &'static str {
        match self {
            Self::Stacktap => "stacktap record",
            Self::Perf => "perf record, perf script",
            Self::PySpy => "py-spy",
            Self::NativePySpy => "py-spy --native",
            Self::Rbspy => "rbspy",
        }
    }

    /// The executable, under `target`, and the arguments of each step.
    fn steps(self, pid: u32) -> (&'static str, Vec<String>) {
        let spy = format!("record --pid {pid} --rate {RATE} --duration {SECONDS}");
        let py_spy = format!("{spy} --format raw --output {STACKS}");
        match self {
            Self::Stacktap => (
                "release/stacktap",
                vec![format!("record -p {pid} -F {RATE} -d {SECONDS} --format folded -o {STACKS}")],
            ),
            Self::Perf => (
                "rig/perf/usr/bin/perf",
                vec![
                    format!(
                        "record -p {pid} -F {RATE} -e cpu-clock --call-graph dwarf --no-buildid-cache \
                         --no-bpf-event -- sleep {SECONDS}"
                    ),
                    "script -i perf.data".into(),
                ],
            ),
            Self::PySpy => ("rig/spies/bin/py-spy", vec![py_spy]),
            Self::NativePySpy => ("rig/spies/bin/py-spy", vec![py_spy + " --native"]),
            Self::Rbspy => (
                "rig/spies/bin/rbspy",
                vec![format!("{spy} --silent --format collapsed --file {STACKS} --raw-file rbspy.gz")],
            ),
        }
    }

    fn record(self, pid: u32) -> Figures {
        let (executable, steps) = self.steps(pid);
        let (mut cpu, mut memory, mut printed) = (0.0, 0.0_f64, String::new());
        for arguments in steps {
            let step = self.measure(&built(executable), &arguments);
            (cpu, memory, printed) = (cpu + step.0, memory.max(step.1), step.2);
        }
        let (file, samples) = match self {
            Self::Perf => ("perf.data", printed.matches(" cpu-clock:").count()),
            _ => {
                let stacks = fs::read_to_string(STACKS).unwrap();
                (
                    STACKS,
                    stacks.lines().filter_map(|line| line.rsplit(' ').next()?.parse::<usize>().ok()).sum(),
                )
            }
        };
        assert!(samples > 0, "{} recorded nothing:\n{printed:.2000}", self.name());
        let bytes = fs::metadata(file).unwrap().len();
        fs::remove_file(file).unwrap();
        [cpu, memory, bytes as f64 / 1024.0, samples as f64]
    }

    /// CPU seconds, peak MiB and what it printed.
    fn measure(self, executable: &str, arguments: &str) -> (f64, f64, String) {
        // The peak of a child of this process would start from this process's own. `time` is small.
        let mut timed = command(&[&built("rig/perf/usr/bin/time"), "-f", "%M", "-o", "peak.txt", executable]);
        timed.args(arguments.split(' ')).env("HOME", std::env::current_dir().unwrap());
        if let Self::Perf = self {
            timed.env("LD_LIBRARY_PATH", built("rig/perf/usr/lib/x86_64-linux-gnu"));
        }
        let before = usage::children_seconds();
        let mut time = Running::start(&mut timed);
        let (mut peak, mut ebpf) = (Peak::default(), 0.0_f64);
        wait_until(&format!("{} has ended", self.name()), || {
            let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", time.pid()));
            if let Ok(pid) = children.unwrap().trim().parse() {
                peak.read(pid);
                ebpf = ebpf.max(usage::ebpf_seconds(pid));
            }
            !time.is_alive()
        });
        let group = Pid::from_raw(time.pid() as i32).unwrap();
        let printed = time.finish();
        // perf does not wait for its addr2line processes. They fall to this one, the namespace's first.
        while waitpgid(group, WaitOptions::empty()).is_ok() {}
        peak.note_high_water(fs::read_to_string("peak.txt").unwrap().trim().parse().unwrap());
        (usage::children_seconds() - before + ebpf, peak.mib(), printed)
    }
}
