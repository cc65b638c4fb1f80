//! What this process's eBPF maps and programs cost, as the kernel tells it in /proc.

use std::collections::BTreeMap;
use std::fs;

pub struct Usage {
    pub map_bytes: u64,
    /// These two grow only while the kernel is asked to count.
    pub run_nanos: u64,
    pub runs: u64,
}

pub fn usage() -> Usage {
    // Most descriptors are of sampled files. An object may have several, so each is counted by its id.
    let is_ebpf = |entry: &fs::DirEntry| {
        fs::read_link(entry.path())
            .is_ok_and(|target| target.to_string_lossy().starts_with("anon_inode:bpf-"))
    };
    let descriptors = fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().filter(is_ebpf);
    let read = |entry: fs::DirEntry| {
        fs::read_to_string(format!("/proc/self/fdinfo/{}", entry.file_name().display()))
    };
    let infos: Vec<_> = descriptors.flat_map(read).collect();
    let sum = |id, name| {
        let values = infos.iter().filter_map(|info| field(info, id).zip(field(info, name)));
        values.collect::<BTreeMap<_, _>>().into_values().sum()
    };
    Usage {
        map_bytes: sum("map_id:", "memlock:"),
        run_nanos: sum("prog_id:", "run_time_ns:"),
        runs: sum("prog_id:", "run_cnt:"),
    }
}

fn field(info: &str, name: &str) -> Option<u64> {
    info.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok())
}
