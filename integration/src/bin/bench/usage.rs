//! What a process uses, read from /proc.

use std::collections::HashMap;
use std::fs;

const MIB: f64 = (1 << 20) as f64;

/// The CPU time of a process, its ended threads included.
pub fn process_seconds(pid: u32) -> f64 {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call only writes to the local that it is given.
    let status =
        unsafe { libc::clock_getcpuclockid(pid as i32, &mut clock) | libc::clock_gettime(clock, &mut time) };
    assert_eq!(status, 0, "the profiler has ended");
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// The CPU time of every process in this PID namespace, and of all that they have waited for.
pub fn namespace_seconds() -> f64 {
    let stats = fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter(|entry| entry.file_name().to_str().is_some_and(|name| name.parse::<u32>().is_ok()));
    let ticks = |stat: String| {
        stat.rsplit_once(") ")
            .unwrap()
            .1
            .split(' ')
            .skip(11)
            .take(4)
            .map(|field| field.parse::<u64>().unwrap())
            .sum::<u64>()
    };
    stats.flat_map(|entry| fs::read_to_string(entry.path().join("stat"))).map(ticks).sum::<u64>() as f64
        / rustix::param::clock_ticks_per_second() as f64
}

pub fn field(text: &str, name: &str) -> Option<u64> {
    text.lines()
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.split_whitespace().next()?.parse().ok())
}

/// Sums a field over the distinct eBPF objects that a process holds.
fn sum_over_objects(pid: u32, id: &str, name: &str) -> u64 {
    let infos = fs::read_dir(format!("/proc/{pid}/fdinfo"))
        .unwrap()
        .flatten()
        .flat_map(|entry| fs::read_to_string(entry.path()));
    infos
        .filter_map(|info| field(&info, id).zip(field(&info, name)))
        .collect::<HashMap<_, _>>()
        .values()
        .sum()
}

pub fn ebpf_seconds(pid: u32) -> f64 {
    sum_over_objects(pid, "prog_id", "run_time_ns") as f64 / 1e9
}

/// The resident set without what is shared with the kernel, then eBPF maps and perf rings in full.
pub fn memory_mib(pid: u32) -> (f64, f64) {
    let (mut resident, mut kernel) = (0, sum_over_objects(pid, "map_id", "memlock"));
    let mut mapping = "";
    let smaps = fs::read_to_string(format!("/proc/{pid}/smaps")).unwrap();
    for line in smaps.lines() {
        let is_perf_ring = mapping.ends_with("[perf_event]");
        if !line.starts_with(|first: char| first.is_ascii_uppercase()) {
            mapping = line;
        } else if is_perf_ring {
            kernel += field(line, "Size").unwrap_or(0) << 10;
        } else if !mapping.ends_with("bpf-map") {
            resident += field(line, "Rss").unwrap_or(0) << 10;
        }
    }
    (resident as f64 / MIB, kernel as f64 / MIB)
}

/// The anonymous part of the resident set. The rest is code, which is read in as it is first run.
pub fn heap_mib(pid: u32) -> f64 {
    (field(&fs::read_to_string(format!("/proc/{pid}/status")).unwrap(), "RssAnon").unwrap() << 10) as f64
        / MIB
}
