//! What this process's eBPF maps and programs cost, as the kernel tells it in /proc.

use std::collections::BTreeMap;
use std::fs;

pub struct Usage {
    pub map_bytes: u64,
    /// These two grow only while the kernel is asked to count.
    pub run_nanos: u64,
    pub runs: u64,
}

/// Remembers each program's time and runs by its id, so that totals do not fall when one is unloaded.
#[derive(Default)]
pub struct KernelObjects(BTreeMap<u64, (u64, u64)>);

impl KernelObjects {
    pub fn usage(&mut self) -> Usage {
        // Most descriptors are of sampled files. An object may have several.
        let is_ebpf = |entry: &fs::DirEntry| {
            fs::read_link(entry.path()).is_ok_and(|to| to.to_string_lossy().starts_with("anon_inode:bpf-"))
        };
        let mut maps = BTreeMap::new();
        for entry in fs::read_dir("/proc/self/fd").into_iter().flatten().flatten().filter(is_ebpf) {
            let path = format!("/proc/self/fdinfo/{}", entry.file_name().display());
            let info = fs::read_to_string(path).unwrap_or_default();
            let field =
                |name| info.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u64>().ok());
            maps.extend(field("map_id:").zip(field("memlock:")));
            self.0.extend(field("prog_id:").zip(field("run_time_ns:").zip(field("run_cnt:"))));
        }
        Usage {
            map_bytes: maps.into_values().sum(),
            run_nanos: self.0.values().map(|(nanos, _)| nanos).sum(),
            runs: self.0.values().map(|(_, runs)| runs).sum(),
        }
    }
}
