//! The throughput that a workload loses to a profiler.

use std::thread::sleep;
use std::time::Instant;

use stacktap_integration::{Collector, Running};

use crate::contender::{Contender, EXPORT_INTERVAL, stop, wait_for_samples};
use crate::report::{header, median};
use crate::steady::{self, Language};

pub fn losses(contenders: &[Contender], rates: &[u32], runs: u32) -> String {
    let mut programs = Vec::new();
    for language in Language::ALL {
        programs.extend(steady::start_on_each_cpu(&language.prepare()));
    }
    programs.iter_mut().for_each(|program| program.wait_for_output(".."));

    let columns = contenders.iter().map(|contender| format!("{}: throughput lost", contender.name()));
    let mut table = header(["Rate".into()].into_iter().chain(columns).chain(["No profiler".into()]));
    let mut before = speeds(&programs);
    for &rate in rates {
        let (mut losses, mut noise) = (vec![Vec::new(); contenders.len()], Vec::new());
        for _ in 0..runs {
            for (contender, losses) in contenders.iter().zip(&mut losses) {
                let profiled = speeds_under(contender, rate, &programs);
                let after = speeds(&programs);
                // Against the turns on both sides, which cancels a drift in the machine's speed.
                losses.push((loss(&before, &profiled) + loss(&after, &profiled)) / 2.0);
                noise.push(loss(&before, &after));
                before = after;
            }
        }
        let cells: String = losses.into_iter().chain([noise]).map(cell).collect();
        table += &format!("\n| {rate} Hz |{cells}");
    }
    table
}

fn cell(mut losses: Vec<f64>) -> String {
    losses.sort_by(f64::total_cmp);
    let (least, most) = (losses[0], losses[losses.len() - 1]);
    format!(" {:.1}% ({least:.1} to {most:.1}) |", median(losses))
}

/// The mean over the programs, in percent.
fn loss(from: &[f64], to: &[f64]) -> f64 {
    from.iter().zip(to).map(|(from, to)| 100.0 * (1.0 - to / from)).sum::<f64>() / from.len() as f64
}

fn speeds_under(contender: &Contender, rate: u32, programs: &[Running]) -> Vec<f64> {
    let collector = Collector::start();
    contender.install();
    let mut profiler = contender.start(rate);
    profiler.wait_for_output(contender.ready_line());
    // What a profiler spends on first meeting a program is not its steady cost.
    wait_for_samples(&collector, "every program has a whole stack", |samples| {
        programs.iter().all(|program| {
            let mut own = samples.iter().filter(|sample| steady::is_of(sample, program));
            own.any(|sample| sample.is_whole() && steady::user_frames(sample) > 3)
        })
    });
    let speeds = speeds(programs);
    stop(profiler);
    speeds
}

/// Each program's rounds a second, over a time that holds one export.
fn speeds(programs: &[Running]) -> Vec<f64> {
    let rounds = || Vec::from_iter(programs.iter().map(|program| program.output().len()));
    let (before, start) = (rounds(), Instant::now());
    sleep(EXPORT_INTERVAL);
    let (after, seconds) = (rounds(), start.elapsed().as_secs_f64());
    assert!(before.iter().zip(&after).all(|(before, after)| after > before), "a program has stopped");
    before.iter().zip(after).map(|(before, after)| (after - before) as f64 / seconds).collect()
}
