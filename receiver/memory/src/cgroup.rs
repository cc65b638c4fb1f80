//! The memory limit of this process's own cgroup, in either version of the hierarchy.

use std::fs;
use std::path::{Path, PathBuf};

const LIMIT_FILES: [&str; 3] = ["memory.max", "memory.high", "memory.limit_in_bytes"];
/// Version 1 has no word for "none", only a huge number.
const UNLIMITED: usize = 1 << 60;

/// The least limit of the cgroup and of those above it, as far as they can be seen.
pub fn cgroup_limit() -> Option<usize> {
    let read = |path| fs::read(path).map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).ok();
    let folders = folders(&read("/proc/self/cgroup")?, &read("/proc/self/mountinfo")?);
    let files = folders.iter().flat_map(|folder| LIMIT_FILES.map(|name| folder.join(name)));
    let limits = files.filter_map(|file| fs::read_to_string(file).ok()?.trim().parse().ok());
    limits.filter(|&bytes| bytes < UNLIMITED).min()
}

fn folders(memberships: &str, mounts: &str) -> Vec<PathBuf> {
    let has_memory = |list: &str| list.split(',').any(|word| word == "memory");
    let own_path = |is_wanted: &dyn Fn(&str) -> bool| {
        let mut entries = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
        entries.find(|(controllers, _)| is_wanted(controllers)).map(|(_, path)| Path::new(path))
    };
    let of_mount = |line: &str| {
        let (mount, source) = line.split_once(" - ")?;
        let path = match source.split(' ').collect::<Vec<_>>()[..] {
            ["cgroup2", ..] => own_path(&str::is_empty)?,
            ["cgroup", _, options] if has_memory(options) => own_path(&has_memory)?,
            _ => return None,
        };
        // A container sees only its own part of the tree.
        let [_, _, _, root, point, ..] = mount.split(' ').collect::<Vec<_>>()[..] else { return None };
        let below = path.strip_prefix(root).ok()?;
        Some(below.ancestors().map(|part| Path::new(point).join(part)).collect::<Vec<_>>())
    };
    mounts.lines().filter_map(of_mount).flatten().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cgroup_and_its_visible_ancestors_are_found() {
        let v2 = "30 20 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw";
        let v1 = "40 36 0:36 /docker/a /m ro - cgroup cgroup rw,memory\n41 36 0:37 / /p rw - cgroup cgroup rw,pids";
        let cases: [(_, _, &[&str]); 4] = [
            ("0::/a/b:c", v2, &["/sys/fs/cgroup/a/b:c", "/sys/fs/cgroup/a", "/sys/fs/cgroup"]),
            ("0::/", v2, &["/sys/fs/cgroup"]),
            ("5:pids:/x\n4:memory:/docker/a\n0::/", v1, &["/m"]),
            ("4:memory:/elsewhere", v1, &[]),
        ];
        for (memberships, mounts, expected) in cases {
            assert_eq!(folders(memberships, mounts), expected.iter().map(Path::new).collect::<Vec<_>>());
        }
    }
}
