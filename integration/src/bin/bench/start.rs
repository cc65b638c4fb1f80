//! The time from starting a profiler to its first good stack.

use stacktap_integration::{Collector, Sample};

use crate::contender::{Contender, stop, unix_nanos, wait_for_samples};
use crate::report::{header, median, ratio_cell};
use crate::steady;

const DEPTH: usize = 30;

pub fn times(contenders: &[Contender], rates: &[u32], runs: u32) -> String {
    let columns = contenders.iter().map(|contender| match contender {
        Contender::Stacktap => "stacktap: ms to a whole, named stack",
        Contender::Baseline(_) => "baseline: ms to a whole, named stack",
        Contender::Reference(_) => "reference: ms to a whole stack",
    });
    let mut table = header(["Rate"].into_iter().chain(columns).chain(["Ratio"]));
    for &rate in rates {
        let mut times = vec![Vec::new(); contenders.len()];
        for _ in 0..runs {
            for (contender, times) in contenders.iter().zip(&mut times) {
                times.push(milliseconds(contender, rate));
            }
        }
        eprintln!("start at {rate} Hz: {times:.0?}");
        let medians: Vec<_> = times.into_iter().map(median).collect();
        let cells: String = medians.iter().map(|time| format!(" {time:.0} |")).collect();
        table += &format!("\n| {rate} Hz |{cells} {} |", ratio_cell(&medians));
    }
    table
}

fn milliseconds(contender: &Contender, rate: u32) -> f64 {
    let workload = steady::start(&steady::recursion(DEPTH));
    let collector = Collector::start();
    let is_good = |sample: &Sample| {
        let is_named = sample.passes_through(&["_start", "main", "descend", "bottom"]);
        // The reference does not name native frames.
        (is_named || matches!(contender, Contender::Reference(_)))
            && steady::is_of(sample, &workload)
            && sample.is_whole()
            && steady::user_frames(sample) > DEPTH
    };
    contender.install();
    let started = unix_nanos();
    let mut profiler = contender.start(rate);
    profiler.wait_for_output(contender.ready_line());
    wait_for_samples(&collector, "a whole stack has arrived", |samples| samples.iter().any(is_good));
    stop(profiler);
    let first = collector.finish().filter(is_good).iter().map(|sample| sample.unix_nanos).min().unwrap();
    first.checked_sub(started).expect("a sample is older than its profiler") as f64 / 1e6
}
