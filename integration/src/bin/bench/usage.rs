//! What a process uses, read from /proc.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::fd::OwnedFd;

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

/// The CPU time of the children that this process has waited for, and of theirs.
pub fn children_seconds() -> f64 {
    // SAFETY: `rusage` is plain integers, and the call only writes to it.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    [usage.ru_utime, usage.ru_stime].iter().map(|time| time.tv_sec as f64 + time.tv_usec as f64 / 1e6).sum()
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

/// What /proc says of each descriptor of a process.
fn descriptors(pid: u32) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(format!("/proc/{pid}/fdinfo")).into_iter().flatten().flatten();
    entries.flat_map(|entry| fs::read_to_string(entry.path()))
}

fn map_bytes(pid: u32) -> u64 {
    let sizes = descriptors(pid).filter_map(|info| field(&info, "map_id").zip(field(&info, "memlock")));
    sizes.collect::<HashMap<_, _>>().values().sum()
}

/// The kernel counts the run time of eBPF programs for as long as this is open.
pub fn count_ebpf_time() -> OwnedFd {
    aya::sys::enable_stats(aya::sys::Stats::RunTime).expect("eBPF run times can be counted")
}

/// Also of the programs that the process holds only by a link, whose descriptor gives no time.
pub fn ebpf_seconds(pid: u32) -> f64 {
    let ids: HashSet<_> = descriptors(pid).filter_map(|info| field(&info, "prog_id")).collect();
    let own = aya::programs::loaded_programs().flatten().filter(|program| ids.contains(&program.id().into()));
    own.map(|program| program.run_time().as_secs_f64()).sum()
}

/// In bytes.
#[derive(Clone, Copy, Default)]
struct Memory {
    /// The resident set without what is shared with the kernel.
    resident: u64,
    /// The rest of the resident set.
    shared: u64,
    /// eBPF maps and perf rings, in full.
    kernel: u64,
}

impl Memory {
    /// `None` once the process has ended.
    fn of(pid: u32) -> Option<Self> {
        let mut memory = Self { kernel: map_bytes(pid), ..Self::default() };
        let mut mapping = "";
        let smaps = fs::read_to_string(format!("/proc/{pid}/smaps")).ok()?;
        for line in smaps.lines() {
            let bytes = |name| field(line, name).unwrap_or(0) << 10;
            if !line.starts_with(|first: char| first.is_ascii_uppercase()) {
                mapping = line;
            } else if mapping.ends_with("[perf_event]") {
                memory.kernel += bytes("Size");
                memory.shared += bytes("Rss");
            } else if mapping.ends_with("bpf-map") {
                memory.shared += bytes("Rss");
            } else {
                memory.resident += bytes("Rss");
            }
        }
        (memory.resident > 0).then_some(memory)
    }
}

/// The resident set without what is shared with the kernel, then eBPF maps and perf rings in full.
pub fn memory_mib(pid: u32) -> (f64, f64) {
    let memory = Memory::of(pid).expect("the profiler has ended");
    (memory.resident as f64 / MIB, memory.kernel as f64 / MIB)
}

/// The most that the two parts of [`memory_mib`] have come to together.
#[derive(Default)]
pub struct Peak {
    bytes: u64,
    last: Memory,
    high_water_kib: u64,
}

impl Peak {
    pub fn read(&mut self, pid: u32) {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
        if let Some((high_water, memory)) = field(&status, "VmHWM").zip(Memory::of(pid)) {
            self.last = memory;
            self.bytes = self.bytes.max(memory.resident + memory.kernel);
            self.note_high_water(high_water);
        }
    }

    /// A mark that has risen shows a peak between two readings, which gets the maps of the last.
    pub fn note_high_water(&mut self, kib: u64) {
        if kib > self.high_water_kib {
            self.high_water_kib = kib;
            self.bytes = self.bytes.max((kib << 10).saturating_sub(self.last.shared) + self.last.kernel);
        }
    }

    pub fn mib(&self) -> f64 {
        self.bytes as f64 / MIB
    }
}

/// The anonymous part of the resident set. The rest is code, which is read in as it is first run.
pub fn heap_mib(pid: u32) -> f64 {
    (field(&fs::read_to_string(format!("/proc/{pid}/status")).unwrap(), "RssAnon").unwrap() << 10) as f64
        / MIB
}
