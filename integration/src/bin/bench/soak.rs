//! Processes and containers come and go for a long time, and so does the backend. Nothing may pile up.

use std::collections::BTreeSet;
use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::sleep;
use std::time::Duration;

use aya::maps::{Array, Map, MapData, MapType};
use stacktap_integration::telemetry::Metrics;
use stacktap_integration::workloads::DistinctPrograms;
use stacktap_integration::*;

use crate::report::median;
use crate::usage;

const OUTAGE: Duration = Duration::from_secs(30);
/// The rest of a minute.
const SERVICE: Duration = Duration::from_secs(30);
const RECEIVER: &str = "frequency: 99, collection_interval: 5s, group_by: thread, memory_limit: 128MiB, \
    events: [cpu, { event: off_cpu, rate_limit: 20 }], targets: { exclude: [{ process.executable.name: unwanted }] }";
/// An outage overflows this queue.
const EXPORTER: &str = "sending_queue: { queue_size: 100000, sizer: bytes }, retry_on_failure: { initial_interval: 1s, max_interval: 2s }";

/// Each with how much its median may rise from the middle third of the run to the last.
const MEASURES: [(&str, f64); 4] =
    [("heap, KiB", 256.0), ("maps, KiB", 512.0), ("descriptors", 8.0), ("map entries", 64.0)];

pub fn soak(minutes: usize) -> String {
    // A build during the run must not change what is measured.
    fs::copy(built("release/stacktap"), "stacktap").unwrap();
    let docker = Docker::start();
    Agent::configure_with(RECEIVER, &[("otlp_grpc", format!("{}, {EXPORTER}", Agent::TO_COLLECTOR))], "");
    let agent = Agent::launch(&mut command(&["./stacktap", "run", "--config", "stacktap.yaml"]));
    let is_over = AtomicBool::new(false);
    let (readings, programs, containers) = std::thread::scope(|scope| {
        let programs = scope.spawn(|| churn_processes(&is_over));
        let containers = scope.spawn(|| repeat(&is_over, 2, |_| drop(docker.run("--rm", "/spin 30"))));
        let readings =
            scope.spawn(|| (1..=minutes).map(|minute| live_through_outage(&agent, minute)).collect());
        let readings: Result<Vec<_>, _> = readings.join();
        is_over.store(true, Ordering::Relaxed);
        (readings.unwrap(), programs.join().unwrap(), containers.join().unwrap())
    });
    let collector = Collector::start();
    let recording = agent.figures();
    drop(collector);
    let [exported, dropped, queued] =
        ["exported", "dropped", "queued"].map(|name| recording.figure_of("otlp_grpc", name));
    assert_eq!(recording.figure("reported"), exported + dropped + queued, "{}", recording.log);

    let mut report = format!(
        "{minutes} minutes and outages, {programs} new programs, {containers} containers; \
         {exported} samples exported, {dropped} dropped\n\n| | Middle third | Last third |\n|---|---|---|\n"
    );
    let mut growing = Vec::new();
    for (index, (name, margin)) in MEASURES.into_iter().enumerate() {
        let third = |number: usize| {
            median(
                readings[minutes * number / 3..minutes * (number + 1) / 3]
                    .iter()
                    .map(|all| all[index])
                    .collect(),
            )
        };
        report += &format!("| {name} | {:.0} | {:.0} |\n", third(1), third(2));
        growing.extend((third(2) > third(1) + margin).then_some(name));
    }
    assert!(growing.is_empty(), "not flat: {growing:?}\n{report}");
    report
}

/// Returns the number of rounds.
fn repeat(is_over: &AtomicBool, pause_seconds: u64, round: impl Fn(usize)) -> usize {
    let rounds = (0..).take_while(|_| !is_over.load(Ordering::Relaxed));
    rounds.map(round).map(|()| sleep(Duration::from_secs(pause_seconds))).count()
}

/// Each round has a binary that was never seen before, an excluded process and an interpreter.
fn churn_processes(is_over: &AtomicBool) -> usize {
    let programs = DistinctPrograms::new();
    programs.write(0, "unwanted");
    repeat(is_over, 1, |number| {
        // Only the copy is run: a child of another thread may still hold the original open for writing.
        programs.write(number + 1, "new");
        let code = format!("def new_{number}(): return sum(n for n in range(300000))\nnew_{number}()");
        shell(&format!(
            "cp new passing; ./passing 15; rm new passing; ./unwanted 15; python3 -S -c '{code}'"
        ));
    })
}

fn live_through_outage(agent: &Agent, minute: usize) -> [f64; 4] {
    sleep(OUTAGE);
    let (collector, exported) =
        (Collector::start(), || Metrics::scrape().of("otlp_grpc", "samples_exported_total"));
    let before = exported();
    sleep(SERVICE / 2);
    // The least of several, since a batch may be in the making.
    let pause_and_read = |_| {
        sleep(SERVICE / 14);
        read(agent.0.pid())
    };
    let least = |a: [f64; 4], b: [f64; 4]| std::array::from_fn(|index| a[index].min(b[index]));
    let reading = (0..7).map(pause_and_read).reduce(least).unwrap();
    assert!(exported() > before, "export has not resumed:\n{}", agent.0.output());
    drop(collector);
    eprintln!(
        "minute {minute}: {:.0?}",
        MEASURES.map(|(name, _)| name).iter().zip(reading).collect::<Vec<_>>()
    );
    reading
}

fn read(pid: u32) -> [f64; 4] {
    let infos = fs::read_dir(format!("/proc/{pid}/fdinfo")).unwrap().flatten();
    let infos: Vec<_> = infos.flat_map(|entry| fs::read_to_string(entry.path())).collect();
    let maps: BTreeSet<_> = infos.iter().filter_map(|info| usage::field(info, "map_id")).collect();
    let entries: usize = maps.into_iter().map(|id| entries_in(MapData::from_id(id as u32).unwrap())).sum();
    assert!(entries > 0, "no table of the agent was found");
    [usage::heap_mib(pid) * 1024.0, usage::memory_mib(pid).1 * 1024.0, infos.len() as f64, entries as f64]
}

/// The keys of a hash map, or the entries in use in one of the agent's arrays of buckets.
fn entries_in(map: MapData) -> usize {
    let info = map.info().unwrap();
    match (info.map_type().unwrap(), info.value_size()) {
        (MapType::Array, 64) => {
            let buckets = Array::<_, [u64; 8]>::try_from(Map::Array(map)).unwrap();
            buckets.iter().flatten().flatten().filter(|&entry| entry != 0).count()
        }
        (MapType::Hash | MapType::LruHash, _) => count_keys(&map, info.key_size()),
        _ => 0,
    }
}

/// aya only goes through a map whose types are known.
fn count_keys(map: &MapData, key_bytes: u32) -> usize {
    use std::os::fd::{AsFd, AsRawFd};
    const GET_NEXT_KEY: libc::c_long = 4;
    let mut key = vec![0u8; key_bytes as usize];
    let (fd, key) = (map.fd().as_fd().as_raw_fd() as u64, key.as_mut_ptr() as u64);
    let has_next = |&index: &usize| {
        let request = [fd, if index == 0 { 0 } else { key }, key];
        // SAFETY: the request is a descriptor and two pointers to a buffer of the key's size, which outlives the call.
        unsafe { libc::syscall(libc::SYS_bpf, GET_NEXT_KEY, &request, size_of_val(&request)) == 0 }
    };
    (0..).take_while(has_next).count()
}
