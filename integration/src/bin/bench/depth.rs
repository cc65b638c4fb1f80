//! The time that one sample takes in the kernel, by the depth of a native stack.

use std::ops::Range;
use std::thread::sleep;
use std::time::Duration;

use rustix::process::Signal;
use stacktap_integration::{Collector, Running, Sample};

use crate::contender::{Contender, EXPORT_INTERVAL, stop, unix_nanos, wait_for_samples};
use crate::report::{header, median, ratio_cell};
use crate::{steady, usage};

const DEPTHS: [usize; 5] = [5, 30, 100, 500, 2000];
const RATE: u32 = 997;
const WINDOW: Duration = Duration::from_secs(1);

struct Turn {
    window: Range<u64>,
    ticks: f64,
    microseconds: f64,
}

pub fn costs(contenders: &[Contender], runs: u32) -> String {
    let _run_times = usage::count_ebpf_time();
    let columns = contenders.iter().flat_map(|contender| {
        [format!("{}: µs a sample", contender.name()), "Frames".into(), "Ticks whole".into()]
    });
    let mut table = header(["Depth".into()].into_iter().chain(columns).chain(["Ratio".into()]));
    let results: Vec<_> = contenders.iter().map(|contender| by_depth(contender, runs)).collect();
    for (index, depth) in DEPTHS.iter().enumerate() {
        table += &format!("\n| {depth} |");
        for [time, frames, whole] in results.iter().map(|result| result[index]) {
            table += &format!(" {time:.1} | {frames:.0} | {whole:.0}% |");
        }
        let times: Vec<_> = results.iter().map(|result| result[index][0]).collect();
        table += &format!(" {} |", ratio_cell(&times));
    }
    table
}

/// For each depth: the microseconds, the frames reported, and the percentage of ticks that arrived whole.
fn by_depth(contender: &Contender, runs: u32) -> Vec<[f64; 3]> {
    let groups = DEPTHS.map(|depth| steady::start_on_each_cpu(&steady::recursion(depth)));
    let collector = Collector::start();
    contender.install();
    let mut profiler = contender.start(RATE);
    profiler.wait_for_output(contender.ready_line());
    wait_for_samples(&collector, "every program is being walked", |samples| {
        groups.iter().flatten().all(|program| {
            samples.iter().any(|sample| steady::is_of(sample, program) && steady::user_frames(sample) > 5)
        })
    });
    groups.iter().flatten().for_each(|program| program.signal(Signal::STOP));
    let mut turns = DEPTHS.map(|_| Vec::new());
    for _ in 0..runs {
        for (group, turns) in groups.iter().zip(&mut turns) {
            turns.push(take_turn(group, profiler.pid()));
        }
    }
    sleep(EXPORT_INTERVAL * 3 / 2);
    stop(profiler);
    let samples = collector.finish();

    let figures = |(group, turns): (&Vec<Running>, &Vec<Turn>)| {
        let own = samples.filter(|sample| {
            turns.iter().any(|turn| turn.window.contains(&sample.unix_nanos))
                && group.iter().any(|program| steady::is_of(sample, program))
        });
        assert!(!own.is_empty(), "{} reported nothing at one of the depths", contender.name());
        [
            median(turns.iter().map(|turn| turn.microseconds).collect()),
            median(own.iter().map(|sample| steady::user_frames(sample) as f64).collect()),
            100.0 * own.filter(Sample::is_whole).len() as f64
                / turns.iter().map(|turn| turn.ticks).sum::<f64>(),
        ]
    };
    groups.iter().zip(&turns).map(figures).collect()
}

/// Lets one group run alone.
fn take_turn(group: &[Running], profiler: u32) -> Turn {
    let read = || {
        let busy: f64 = group.iter().map(|program| usage::process_seconds(program.pid())).sum();
        (unix_nanos(), busy, usage::ebpf_seconds(profiler))
    };
    group.iter().for_each(|program| program.signal(Signal::CONT));
    let before = read();
    sleep(WINDOW);
    let after = read();
    group.iter().for_each(|program| program.signal(Signal::STOP));
    let ticks = (after.1 - before.1) * f64::from(RATE);
    Turn { window: before.0..after.0, ticks, microseconds: (after.2 - before.2) * 1e6 / ticks }
}
