//! Measures stacktap, and the reference profiler if one is given, under the same loads in one run.
//! `docs/performance.md` and `docs/measurements.md` have the methods.

mod code_order;
mod contender;
mod depth;
mod events;
mod gate;
mod history;
mod idle;
mod memory;
mod metadata;
mod mix;
mod record;
mod report;
mod scale;
mod slowdown;
mod soak;
mod start;
mod steady;
mod traffic;
mod trial;
mod usage;
mod viewer;
mod waits;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::Parser;
use stacktap_integration::enter_own_host;

use crate::contender::Contender;
use crate::mix::Mix;
use crate::report::Row;
use crate::trial::Trial;

#[derive(Parser)]
struct Arguments {
    /// A Collector that was built with the `profiling` receiver of opentelemetry-ebpf-profiler
    #[arg(long, value_name = "FILE")]
    reference: Option<PathBuf>,
    /// Another build of stacktap, such as the last release, in the place of the reference
    #[arg(long, value_name = "FILE", conflicts_with = "reference")]
    baseline: Option<PathBuf>,
    /// Each figure is the median of this many trials
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,
    /// Seconds before the window
    #[arg(long, default_value_t = 30)]
    warm_up: u64,
    /// Seconds that are measured; a multiple of the export interval
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u64).range(5..))]
    window: u64,
    #[arg(long, value_delimiter = ',', default_value = "services,build")]
    mixes: Vec<Mix>,
    #[arg(long, value_delimiter = ',', default_value = "19,997")]
    rates: Vec<u32>,
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "cost,idle,start,slowdown,depth,record,pods,churn,scale,events,memory,waits,traffic,viewer,history,gate"
    )]
    parts: Vec<Part>,
    /// The length of the soak
    #[arg(long, default_value_t = 30, value_parser = clap::value_parser!(u16).range(3..))]
    minutes: u16,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Part {
    /// CPU, memory and whole stacks, for each mix and rate
    Cost,
    /// The agent's wake-ups on a host where nothing runs
    Idle,
    /// The time from a profiler's start to its first whole stack, for each rate
    Start,
    /// The CPU time that the ticks add to a workload's, for each rate
    Slowdown,
    /// The time that a sample takes in the kernel, by the depth of the stack
    Depth,
    /// `stacktap record` beside perf, py-spy and rbspy
    Record,
    /// The memory that 250 pods add
    Pods,
    /// Memory while 3,000 containers come and go
    Churn,
    /// CPU and memory with few and with many processes and binaries, and with Chromium
    Scale,
    /// Fails unless memory, descriptors and map entries stay flat through churn and outages
    Soak,
    /// The cost of one event, and what `off_cpu` and Python's probes take from a workload
    Events,
    /// What the memory events take from a workload, and `record` beside heaptrack and memray
    Memory,
    /// The cost of 10,000 tasks and of 2,000 sleeping threads, and the time of a dump
    Waits,
    /// The bytes that a node sends in an hour, for each mix and rate
    Traffic,
    /// The first draw and a zoom, for a profile of 100,000 distinct stacks
    Viewer,
    /// The size of a day's history, and the time and memory of a report on an hour of a week
    History,
    /// How often `diff --fail-above` fails equal runs, and passes slower ones
    Gate,
    /// Writes the order of the agent's functions anew
    CodeOrder,
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    if let Some(path) = arguments.reference.as_ref().or(arguments.baseline.as_ref()) {
        assert!(
            path.is_absolute() && path.is_file(),
            "the other profiler must be built, and named by its absolute path"
        );
    }
    if let Some(status) = enter_own_host(std::env::args_os().skip(1)) {
        return ExitCode::from(u8::from(!status.success()));
    }
    let contenders = Contender::all(arguments.reference.clone(), arguments.baseline.clone());
    for part in &arguments.parts {
        match part {
            Part::Cost => compare_costs(&arguments, &contenders),
            Part::Idle => println!("\n{}", idle::wake_ups()),
            Part::Start => println!("\n{}", start::times(&contenders, &arguments.rates, arguments.runs)),
            Part::Slowdown => {
                println!("\n{}", slowdown::losses(&contenders, &arguments.rates, arguments.runs))
            }
            Part::Depth => println!("\n{}", depth::costs(&contenders, arguments.runs)),
            Part::Record => println!("\n{}", record::costs(arguments.runs)),
            Part::Pods => println!("\n{}", metadata::pods()),
            Part::Churn => println!("\n{}", metadata::churn()),
            Part::Scale => println!("\n{}", scale::costs(arguments.runs)),
            Part::Soak => println!("\n{}", soak::soak(arguments.minutes.into())),
            Part::Events => println!("\n{}", events::costs(arguments.runs)),
            Part::Memory => println!("\n{}", memory::costs(arguments.runs)),
            Part::Waits => println!("\n{}", waits::costs(arguments.runs)),
            Part::Traffic => println!("\n{}", traffic::per_hour(&arguments.mixes, &arguments.rates)),
            Part::History => println!("\n{}", history::costs()),
            Part::CodeOrder => println!("\n{}", code_order::write(&arguments.mixes)),
            Part::Gate => println!("\n{}", gate::verdicts()),
            Part::Viewer => println!("\n{}", viewer::drawing(arguments.runs)),
        }
    }
    ExitCode::SUCCESS
}

fn compare_costs(arguments: &Arguments, contenders: &[Contender]) {
    let _run_times = usage::count_ebpf_time();
    let (warm_up, window) = (Duration::from_secs(arguments.warm_up), Duration::from_secs(arguments.window));
    let mut rows = Vec::new();
    for &mix in &arguments.mixes {
        for &rate in &arguments.rates {
            let mut results = vec![Vec::new(); contenders.len()];
            // In turns, so that a change in the machine's speed meets both alike.
            for _ in 0..arguments.runs {
                for (contender, results) in contenders.iter().zip(&mut results) {
                    let figures = Trial { contender, mix, rate, warm_up, window }.run();
                    eprintln!("{mix:?} at {rate} Hz, {}: {figures:.3?}", contender.name());
                    results.push(figures);
                }
            }
            rows.push(Row {
                mix,
                rate,
                results: contenders.iter().map(Contender::name).zip(results).collect(),
            });
        }
    }
    report::print(&rows);
}
