//! Replays the events of a host with 128 busy cores, 5,000 processes and 250 pods, and prints what share of a
//! core the sampler's two threads take. `make bench-large-host` runs it.

use std::time::{Duration, Instant};

use stacktap_replay::{Fixture, World};

const TICKS_PER_SECOND: u32 = 128 * 19;
const PODS: u32 = 250;
const PROCESSES: u32 = 5000;
/// As many end.
const STARTS_PER_SECOND: u32 = 100;
const DRAINS_PER_SECOND: u32 = 4;
const INTERVAL_SECONDS: u32 = 10;
const INTERVALS: u32 = 7;
const PROGRAMS: [&str; 5] = ["program-first", "python-3.12", "ruby-3.4", "openjdk-21", "nodejs-24"];
/// Leaves room for the ids of each one's threads.
const PID_STEP: u32 = 100;

struct Host {
    world: World,
    programs: Vec<std::sync::Arc<Fixture>>,
    /// Each with the count of its threads.
    running: Vec<(u32, u32)>,
    last_pid: u32,
    random: fastrand::Rng,
}

impl Host {
    fn start(&mut self, slot: u32) -> (u32, u32) {
        let (pod, pid) = (slot % PODS, self.last_pid + PID_STEP);
        let program = &self.programs[pod as usize % self.programs.len()];
        self.last_pid = pid;
        self.world.spawn(pid, program);
        self.world.move_to_cgroup(pid, &format!("/kubepods/pod00000000-0000-0000-0000-{pod:012}/{pod:064}"));
        (pid, program.manifest.threads.len() as u32)
    }

    /// What happens between two drains.
    fn run(&mut self) {
        for _ in 0..STARTS_PER_SECOND / DRAINS_PER_SECOND {
            let slot = self.random.u32(..PROCESSES);
            self.world.exit(self.running[slot as usize].0);
            self.running[slot as usize] = self.start(slot);
        }
        let mut ticks = 0;
        while ticks < TICKS_PER_SECOND / DRAINS_PER_SECOND {
            let (pid, threads) = self.running[self.random.usize(..self.running.len())];
            self.world.tick(pid);
            ticks += threads;
        }
        self.world.pass(Duration::from_secs(1) / DRAINS_PER_SECOND);
    }
}

fn timed<T>(total: &mut Duration, work: impl FnOnce() -> T) -> (T, Duration) {
    let start = Instant::now();
    let (value, time) = (work(), start.elapsed());
    *total += time;
    (value, time)
}

fn main() {
    let programs = PROGRAMS.map(Fixture::load).into();
    let random = fastrand::Rng::with_seed(1);
    let mut host = Host { world: World::with_agent(), programs, running: Vec::new(), last_pid: 0, random };
    for slot in 0..PROCESSES {
        let process = host.start(slot);
        host.running.push(process);
        host.world.wake();
    }
    println!(
        "\n| Interval | Samples | Whole | Sampling thread, % of a core | Its longest drain, ms | Naming thread |"
    );
    println!("|---|---|---|---|---|---|");
    for interval in 1..=INTERVALS {
        let (mut sampling, mut naming, mut longest) = Default::default();
        for _ in 0..INTERVAL_SECONDS * DRAINS_PER_SECOND {
            host.run();
            longest = timed(&mut sampling, || host.world.wake()).1.max(longest);
            timed(&mut naming, || host.world.name());
        }
        let (profile, _) = timed(&mut naming, || host.world.end_interval());
        let whole =
            profile.samples.iter().filter(|sample| profile.truncation(sample.stack).is_none()).count();
        let share = |time: Duration| 100.0 * time.as_secs_f64() / f64::from(INTERVAL_SECONDS);
        println!(
            "| {interval} | {} | {:.1}% | {:.1} | {} | {:.1} |",
            profile.samples.len(),
            100.0 * whole as f64 / profile.samples.len() as f64,
            share(sampling),
            longest.as_millis(),
            share(naming),
        );
    }
}
