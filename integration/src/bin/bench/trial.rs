//! One profiler under one load.

use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use stacktap_integration::survey::RealProgram;
use stacktap_integration::{Collector, Sample, shell, wait_until};

use crate::contender::{Contender, EXPORT_INTERVAL, stop, unix_nanos};
use crate::mix::Mix;
use crate::report::median;
use crate::usage::{self, Peak};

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
    /// Of both together, since the start of the process.
    pub peak_mib: f64,
    /// In percent of the ticks that the namespace's CPU time calls for.
    pub reported: f64,
    /// In percent of the samples that were reported.
    pub whole: f64,
    /// For a real program: in percent of its samples, those that are whole and have named script frames.
    pub scripted: Option<f64>,
}

impl Trial<'_> {
    pub fn run(&self) -> Figures {
        self.contender.install();
        let collector = Collector::start();
        let mut load = self.mix.start();
        let mut profiler = self.contender.start(self.rate);
        let (pid, mut peak) = (profiler.pid(), Peak::default());
        wait_until("the profiler is sampling", || {
            assert!(profiler.is_alive(), "{}", profiler.output());
            peak.read(pid);
            profiler.output().contains(self.contender.ready_line())
        });
        // Half an interval more keeps the window's edges away from an export.
        watch(&mut peak, pid, self.warm_up + EXPORT_INTERVAL / 2);

        let times = || [usage::process_seconds(pid), usage::ebpf_seconds(pid), usage::namespace_seconds()];
        let (before, start, start_nanos) = (times(), Instant::now(), unix_nanos());
        let read_memory = |reading| {
            sleep(
                (start + self.window * reading / MEMORY_READINGS).saturating_duration_since(Instant::now()),
            );
            peak.read(pid);
            usage::memory_mib(pid)
        };
        let (resident, maps): (Vec<_>, Vec<_>) = (1..=MEMORY_READINGS).map(read_memory).unzip();
        let (after, elapsed, window) = (times(), start.elapsed().as_secs_f64(), start_nanos..unix_nanos());
        assert!(load.iter_mut().all(|program| program.is_alive()), "a program of the load has ended");

        // A profiler that lags gets the CPUs, and time for one more export, before it is judged.
        load.iter().for_each(|program| program.signal_group(Signal::STOP));
        watch(&mut peak, pid, EXPORT_INTERVAL * 3 / 2);
        stop(profiler);
        let samples = collector.finish().filter(|sample| window.contains(&sample.unix_nanos));
        end_daemons();

        let is_scripted = |sample: &Sample| {
            let mut scripts = sample.frames.iter().filter(|frame| frame.is_script());
            sample.is_whole() && sample.has_scripts() && scripts.all(|frame| !frame.name.is_empty())
        };
        let scripted =
            |program: RealProgram| 100.0 * samples.filter(|sample| program.counts(sample)).share(is_scripted);
        let [process, ebpf, namespace] = [0, 1, 2].map(|index| after[index] - before[index]);
        Figures {
            process_cpu: 100.0 * process / elapsed,
            ebpf_cpu: 100.0 * ebpf / elapsed,
            resident_mib: median(resident),
            maps_mib: median(maps),
            peak_mib: peak.mib(),
            reported: 100.0 * samples.seconds() / namespace,
            whole: 100.0 * samples.share(Sample::is_whole),
            scripted: self.mix.real_program().map(scripted),
        }
    }
}

/// A server may have left the process group of its load.
fn end_daemons() {
    assert_eq!(std::process::id(), 1, "the benchmark has a PID namespace of its own");
    shell("kill -KILL -1 || true");
}

fn watch(peak: &mut Peak, pid: u32, time: Duration) {
    let end = Instant::now() + time;
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        sleep(left.min(Duration::from_millis(250)));
        peak.read(pid);
    }
}
