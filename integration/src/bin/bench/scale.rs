//! The same samples on hosts of different sizes.

use std::thread::sleep;
use std::time::{Duration, Instant};

use stacktap_integration::telemetry::Metrics;
use stacktap_integration::workloads::{DistinctPrograms, compile};
use stacktap_integration::*;

use crate::report::median;
use crate::usage;

const INTERVAL: Duration = Duration::from_secs(2);
const WARM_UP: Duration = Duration::from_secs(7);
const WINDOW: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
enum Host {
    /// One process is busy, and the others sleep. They start after the agent, which so follows them all.
    Sleeping {
        processes: usize,
        binaries: usize,
    },
    /// All take turns.
    Busy {
        processes: usize,
        binaries: usize,
    },
    Chromium,
}

const HOSTS: [Host; 9] = [
    Host::Sleeping { processes: 200, binaries: 1 },
    Host::Sleeping { processes: 2000, binaries: 1 },
    Host::Sleeping { processes: 500, binaries: 50 },
    Host::Sleeping { processes: 500, binaries: 500 },
    Host::Busy { processes: 200, binaries: 1 },
    Host::Busy { processes: 2000, binaries: 1 },
    Host::Busy { processes: 500, binaries: 50 },
    Host::Busy { processes: 500, binaries: 500 },
    Host::Chromium,
];

pub fn costs(runs: u32) -> String {
    let programs = DistinctPrograms::new();
    (0..500).for_each(|number| programs.write(number, &format!("spin-{number}")));
    compile("spin.c", "busy", &[]);
    let mut table = String::from(
        "| Host | Samples a second | CPU, % of a core | µs a sample | MiB (resident + maps) | Whole |\n|---|---|---|---|---|---|\n",
    );
    for host in HOSTS {
        let trials: Vec<_> = (0..runs).map(|_| host.trial()).collect();
        let [rate, cores, memory, whole] =
            std::array::from_fn(|index| median(trials.iter().map(|trial| trial[index]).collect()));
        let row = format!(
            "| {} | {rate:.0} | {:.2} | {:.0} | {memory:.1} | {:.1}% |\n",
            host.name(),
            100.0 * cores,
            1e6 * cores / rate,
            100.0 * whole
        );
        eprint!("{row}");
        table += &row;
    }
    table
}

impl Host {
    fn name(self) -> String {
        match self {
            Self::Sleeping { processes, binaries } => {
                format!("{processes} sleeping processes of {binaries} binaries")
            }
            Self::Busy { processes, binaries } => {
                format!("{processes} busy processes of {binaries} binaries")
            }
            Self::Chromium => "Chromium".into(),
        }
        .replace("of 1 binaries", "of one binary")
    }

    /// One shell starts them all, and dropping it ends them.
    fn start(self, cgroup: &Cgroups) -> Running {
        let each = |processes: usize, binaries: usize, arguments: &str| {
            format!("for ((n = 0; n < {processes}; n++)); do ./spin-$((n % {binaries})) {arguments} & done")
        };
        let script = match self {
            Self::Sleeping { processes, binaries } => {
                format!("{}; ./busy 1000000000 &", each(processes, binaries, "0 wait <&0 >/dev/null"))
            }
            // They wait for the end of their input, or the first would starve the shell.
            Self::Busy { processes, binaries } => format!(
                "mkfifo gate; exec 3<>gate 4<gate; rm gate; {}; exec 3>&-;",
                each(processes, binaries, "1000000000 wait <&4 3>&- >/dev/null")
            ),
            Self::Chromium => {
                std::fs::write("page.html", RESTLESS_PAGE).unwrap();
                "HOME=$PWD chromium --headless --no-sandbox --disable-gpu --disable-background-networking \
                 --user-data-dir=$(mktemp -d -p .) --remote-debugging-port=0 file://$PWD/page.html &"
                    .into()
            }
        };
        let mut shell =
            Running::start(&mut cgroup.command("", &["bash", "-c", &format!("{script} echo ready; wait")]));
        shell.wait_for_output("ready");
        shell
    }

    /// Samples a second, cores, MiB, and the share of whole stacks.
    fn trial(self) -> [f64; 4] {
        // Every host has the same CPU time, and thousands of processes cannot crowd the agent out.
        let (cgroup, collector) = (Cgroups::with_cpu_percent(100), Collector::start());
        // A limit that is never reached makes the agent time its eBPF programs.
        let agent = Agent::start(&format!(
            "frequency: 99, collection_interval: {}s, cpu_limit: 1000%",
            INTERVAL.as_secs()
        ));
        let (load, pid) = (self.start(&cgroup), agent.0.pid());
        sleep(WARM_UP);
        let read = || {
            let metrics = Metrics::scrape();
            [metrics.sum("samples_taken_total", ""), metrics.sum("cpu_limit_ebpf_seconds_total", "")]
        };
        // A scrape is no part of the cost.
        let (before, process_before, start) = (read(), usage::process_seconds(pid), Instant::now());
        let read_memory = |_| {
            sleep(WINDOW / 7);
            let (resident, maps) = usage::memory_mib(pid);
            resident + maps
        };
        let memory = median((0..7).map(read_memory).collect());
        let (elapsed, process) =
            (start.elapsed().as_secs_f64(), usage::process_seconds(pid) - process_before);
        let after = read();
        drop(load);
        agent.stop();
        let whole = collector.finish().share(Sample::is_whole);
        [(after[0] - before[0]) / elapsed, (process + after[1] - before[1]) / elapsed, memory, whole]
    }
}

/// Keeps parsing, style, layout and painting busy.
const RESTLESS_PAGE: &str = "<body><script>setInterval(() => { \
    document.body.innerHTML = `<table>${`<tr><td>${Math.random()}<td><b>cell</b>`.repeat(500)}</table>`; \
    document.body.offsetHeight; })</script>";
