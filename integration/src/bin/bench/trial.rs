//! One profiler under one load.

use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use rustix::process::Signal;
use stacktap_integration::{Collector, Sample};

use crate::contender::{Contender, EXPORT_INTERVAL};
use crate::mix::Mix;
use crate::report::median;
use crate::usage;

const MEMORY_READINGS: u32 = 23;

pub struct Trial<'a> {
    pub contender: &'a Contender,
    pub mix: Mix,
    pub rate: u32,
    pub warm_up: Duration,
    pub window: Duration,
}

#[derive(Clone, Copy, Debug)]
pub struct Figures {
    /// In percent of one core.
    pub process_cpu: f64,
    pub ebpf_cpu: f64,
    pub resident_mib: f64,
    pub maps_mib: f64,
    /// In percent of the ticks that the namespace's CPU time calls for.
    pub reported: f64,
    /// In percent of the samples that were reported.
    pub whole: f64,
}

impl Trial<'_> {
    pub fn run(&self) -> Figures {
        let collector = Collector::start();
        let mut load = self.mix.start();
        let profiler = self.contender.start(self.rate);
        let pid = profiler.pid();
        // Half an interval more keeps the window's edges away from an export.
        sleep(self.warm_up + EXPORT_INTERVAL / 2);

        let unix_nanos = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_nanos() as u64;
        let times = || [usage::process_seconds(pid), usage::ebpf_seconds(pid), usage::namespace_seconds()];
        let (before, start, start_nanos) = (times(), Instant::now(), unix_nanos());
        let read_memory = |reading| {
            sleep(
                (start + self.window * reading / MEMORY_READINGS).saturating_duration_since(Instant::now()),
            );
            usage::memory_mib(pid)
        };
        let (resident, maps): (Vec<_>, Vec<_>) = (1..=MEMORY_READINGS).map(read_memory).unzip();
        let (after, elapsed, window) = (times(), start.elapsed().as_secs_f64(), start_nanos..unix_nanos());
        assert!(load.iter_mut().all(|program| program.is_alive()), "a program of the load has ended");

        // A profiler that lags gets the CPUs, and time for one more export, before it is judged.
        load.iter().for_each(|program| program.signal_group(Signal::STOP));
        sleep(EXPORT_INTERVAL * 3 / 2);
        profiler.signal(Signal::TERM);
        profiler.finish();
        let samples = collector.finish().filter(|sample| window.contains(&sample.unix_nanos));

        let [process, ebpf, namespace] = [0, 1, 2].map(|index| after[index] - before[index]);
        Figures {
            process_cpu: 100.0 * process / elapsed,
            ebpf_cpu: 100.0 * ebpf / elapsed,
            resident_mib: median(resident),
            maps_mib: median(maps),
            reported: 100.0 * samples.seconds() / namespace,
            whole: 100.0 * samples.share(Sample::is_whole),
        }
    }
}
