//! The CPU time that a profiler's ticks add to a fixed amount of work.
//!
//! A virtual machine's speed drifts by several percent within seconds. So the profiler's clocks are switched off
//! and on from outside, in turns that are too short for that.

use std::fs;
use std::os::fd::{AsRawFd, OwnedFd};
use std::thread::sleep;
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use stacktap_integration::{Collector, Running};

use crate::contender::{Contender, stop, wait_for_samples};
use crate::report::header;
use crate::steady::{self, Language};
use crate::usage;

const TURN: Duration = Duration::from_millis(40);
/// Each has four turns: off, on, on and off, which cancels a steady drift.
const CYCLES_PER_RUN: u32 = 80;
const PERF_EVENT_IOC_ENABLE: libc::Ioctl = 0x2400;
const PERF_EVENT_IOC_DISABLE: libc::Ioctl = 0x2401;

pub fn losses(contenders: &[Contender], rates: &[u32], runs: u32) -> String {
    let mut programs = Vec::new();
    for language in Language::ALL {
        programs.extend(steady::start_on_each_cpu(&language.prepare()));
    }
    programs.iter_mut().for_each(|program| program.wait_for_output(".."));

    let cycles = runs * CYCLES_PER_RUN;
    let columns = contenders.iter().map(|contender| format!("{}: CPU time added", contender.name()));
    let mut table = header(["Rate".into()].into_iter().chain(columns).chain(["No profiler".into()]));
    for &rate in rates {
        table += &format!("\n| {rate} Hz |");
        for contender in contenders {
            table += &under(contender, rate, &programs, cycles);
        }
        table += &added_time(&programs, &[], cycles);
    }
    table
}

fn under(contender: &Contender, rate: u32, programs: &[Running], cycles: u32) -> String {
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
    let cell = added_time(programs, &perf_events_of(&profiler), cycles);
    stop(profiler);
    cell
}

fn perf_events_of(profiler: &Running) -> Vec<OwnedFd> {
    let process = pidfd_open(Pid::from_raw(profiler.pid() as i32).unwrap(), PidfdFlags::empty()).unwrap();
    let entries = fs::read_dir(format!("/proc/{}/fd", profiler.pid())).unwrap().flatten();
    let events: Vec<_> = entries
        .filter(|entry| {
            fs::read_link(entry.path()).is_ok_and(|link| link.as_os_str() == "anon_inode:[perf_event]")
        })
        .map(|entry| entry.file_name().to_str().unwrap().parse().unwrap())
        .map(|number| pidfd_getfd(&process, number, PidfdGetfdFlags::empty()).unwrap())
        .collect();
    assert!(!events.is_empty(), "the profiler has no perf event");
    events
}

fn switch(events: &[OwnedFd], is_on: bool) {
    for event in events {
        let request = if is_on { PERF_EVENT_IOC_ENABLE } else { PERF_EVENT_IOC_DISABLE };
        // SAFETY: the descriptor is an open perf event, and these requests take no pointer.
        assert_eq!(unsafe { libc::ioctl(event.as_raw_fd(), request, 0) }, 0);
    }
}

/// The mean over the programs and the cycles, with its 95% confidence interval.
fn added_time(programs: &[Running], events: &[OwnedFd], cycles: u32) -> String {
    let progress = || {
        let of = |program: &Running| [usage::process_seconds(program.pid()), program.output_bytes() as f64];
        Vec::from_iter(programs.iter().map(of))
    };
    let cycle = |_| {
        // For each program, with the clocks off and on: its CPU time and its rounds.
        let mut sums = vec![[[0.0; 2]; 2]; programs.len()];
        for is_on in [false, true, true, false] {
            switch(events, is_on);
            let before = progress();
            sleep(TURN);
            for ((sums, before), after) in sums.iter_mut().zip(before).zip(progress()) {
                (0..2).for_each(|part| sums[usize::from(is_on)][part] += after[part] - before[part]);
            }
        }
        let added = |[off, on]: &[[f64; 2]; 2]| ((on[0] / on[1]) / (off[0] / off[1])).ln();
        100.0 * sums.iter().map(added).sum::<f64>() / programs.len() as f64
    };
    // A program may get no turn on its CPU while the machine stands still.
    let figures: Vec<f64> = (0..cycles).map(cycle).filter(|figure| figure.is_finite()).collect();
    switch(events, true);
    assert!(figures.len() * 10 > cycles as usize * 9, "a program has stopped");
    let count = figures.len() as f64;
    let mean = figures.iter().sum::<f64>() / count;
    let variance = figures.iter().map(|figure| (figure - mean).powi(2)).sum::<f64>() / (count - 1.0);
    format!(" {mean:.2}% ± {:.2} |", 1.96 * (variance / count).sqrt())
}
