//! The size of a history of the services mix, and what it takes to merge it and to read it.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant, SystemTime};

use stacktap_formats::chunk::{Chunk, decode};
use stacktap_history::{Limits, Snapshot, Store};
use stacktap_integration::{Agent, built, command, run, shell, wait_until};
use stacktap_model::Event;

use crate::mix::Mix;

const HOUR: u64 = 3_600_000_000_000;
const BATCHES: u64 = 360;
/// Sampling is this many times as fast as by default, and its time is then stretched as much.
const SPEED: u64 = 50;
const DEFAULT_FREQUENCY: u64 = 19;
const MIB: f64 = (1 << 20) as f64;

fn chunks_in(folder: &str, range: &Range<u64>) -> Vec<Chunk> {
    let mut chunks = Vec::new();
    let collect = |span, bytes: &[u8]| {
        chunks.push(Chunk { span, samples: 0, bytes: bytes.into() });
        Ok::<_, stacktap_history::Error>(())
    };
    Snapshot::open(Path::new(folder)).unwrap().each(range, collect).unwrap();
    chunks
}

fn store(folder: &str, chunks: impl IntoIterator<Item = Chunk>) -> Store {
    let mut store = Store::open(Path::new(folder)).unwrap();
    chunks.into_iter().for_each(|chunk| store.add(&chunk, &Limits::default()).unwrap());
    store
}

fn start_agent(receiver: &str, folder: &str) -> Agent {
    Agent::configure_with(receiver, &[("viewer", format!("storage: {{ directory: {folder} }}"))], "");
    Agent::from_file()
}

/// As many samples and batches as an hour has at the default rate and interval.
fn record_hour(hour: &Range<u64>) -> Vec<Chunk> {
    let load = Mix::Services.start();
    let interval = Duration::from_nanos(HOUR / BATCHES / SPEED);
    let agent = start_agent(
        &format!("frequency: {}, collection_interval: {interval:?}", DEFAULT_FREQUENCY * SPEED),
        "fast",
    );
    sleep(Duration::from_secs(5) + interval * BATCHES as u32);
    agent.stop();
    drop(load);
    let chunks = chunks_in("fast", &(0..u64::MAX));
    let first = chunks.last().unwrap().span.start - HOUR / SPEED;
    let stretch = |time: u64| hour.start + (time - first) * SPEED;
    let batches =
        chunks.iter().filter(|chunk| chunk.span.start >= first && stretch(chunk.span.end) < hour.end);
    let stretched = batches.map(|chunk| {
        let mut batch = decode(&chunk.bytes).unwrap();
        // Times that are all multiples of the speed would compress better than real ones.
        for (sample, number) in batch.samples.iter_mut().zip(0u64..) {
            sample.unix_nanos = stretch(sample.unix_nanos)
                + (number.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) % (SPEED * 1_000_000);
        }
        batch.events = vec![Event::cpu(1_000_000_000 / DEFAULT_FREQUENCY)];
        batch.set_span(stretch(chunk.span.start)..stretch(chunk.span.end));
        Chunk::of(&batch)
    });
    stretched.collect()
}

/// Has an agent with nothing else to do merge the hour. Returns the CPU seconds and the further MiB that it took.
fn merge(hour: &Range<u64>) -> (f64, f64) {
    let usage = |folder: &str| {
        let agent = start_agent("collection_interval: 2s", folder);
        let read = |file: &str| fs::read_to_string(format!("/proc/{}/{file}", agent.0.pid())).unwrap();
        fs::write(format!("/proc/{}/clear_refs", agent.0.pid()), "5").unwrap();
        let mut counts = [usize::MAX, 0];
        wait_until("the merging has ended", || {
            sleep(Duration::from_secs(4));
            counts = [chunks_in(folder, hour).len(), counts[0]];
            counts[0] == counts[1]
        });
        let peak = read("status")
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.trim_end_matches("kB").trim().parse::<f64>().ok());
        let thread = format!("$(dirname $(grep -l stacktap-hist /proc/{}/task/*/comm))", agent.0.pid());
        let nanos: f64 = shell(&format!("cut -d' ' -f1 {thread}/schedstat")).trim().parse().unwrap();
        agent.stop();
        (nanos / 1e9, peak.unwrap() / 1024.0)
    };
    let (idle, merging) = (usage("empty"), usage("merged"));
    (merging.0, merging.1 - idle.1)
}

/// The slowest of three, and its peak.
fn report(folder: &str, hour: &Range<u64>) -> String {
    let [from, to] =
        [hour.start, hour.end].map(|time| shell(&format!("date -u -d @{} +%FT%TZ", time / 1_000_000_000)));
    let trial = |_| {
        let mut report = command(&[
            &built("rig/perf/usr/bin/time"),
            "-f",
            "%M",
            "-o",
            "peak.txt",
            &built("release/stacktap"),
        ]);
        let start = Instant::now();
        let text = run(report.args(["report", folder, "--from", from.trim(), "--to", to.trim()]));
        assert!(text.starts_with("cpu: "), "{text}");
        (start.elapsed(), fs::read_to_string("peak.txt").unwrap().trim().parse::<u32>().unwrap())
    };
    let (time, peak) = (0..3).map(trial).max().unwrap();
    format!("{:.2} s, {:.0} MiB", time.as_secs_f64(), f64::from(peak) / 1024.0)
}

pub fn costs() -> String {
    let start = (SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64 / HOUR - 84) * HOUR;
    let hour = start..start + HOUR;
    let batches = record_hour(&hour);
    let samples: u64 = batches.iter().map(|chunk| chunk.samples).sum();
    drop(store("merged", batches));
    // The last hour is largest just before it is merged.
    let mut newest = store("newest", chunks_in("merged", &hour));
    while newest.compact(hour.end, &Limits::default()).unwrap() {}
    let (merge_seconds, merge_mib) = merge(&hour);

    // The copies are never read, so only their rows are moved to other hours.
    let copies = |hours: Range<i64>| {
        hours.flat_map(|hours| {
            let shift = move |time: u64| time.saturating_add_signed(hours * HOUR as i64);
            chunks_in("merged", &hour)
                .into_iter()
                .map(move |chunk| Chunk { span: shift(chunk.span.start)..shift(chunk.span.end), ..chunk })
        })
    };
    drop([store("day", copies(-23..0).chain(chunks_in("newest", &hour))), store("week", copies(-84..84))]);
    let size = |folder: &str| {
        fs::read_dir(folder).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum::<u64>() as f64
            / MIB
    };
    format!(
        "| Samples in an hour | A day | A week | Merging an hour | Report on an hour of the week | On the newest hour |\n|---|---|---|---|---|---|\n\
         | {samples} | {:.1} MiB | {:.0} MiB | {merge_seconds:.2} s of CPU, {merge_mib:.0} MiB | {} | {} |",
        size("day"),
        size("week"),
        report("week", &hour),
        report("newest", &hour),
    )
}
