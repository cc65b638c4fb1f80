//! The memory limit of this process's own cgroup, in either version of the hierarchy.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use crate::MIB;

const LIMIT_FILES: [&str; 3] = ["memory.max", "memory.high", "memory.limit_in_bytes"];
/// cgroup v1 reports "no limit" as a huge number.
const UNLIMITED: usize = 1 << 60;
/// Other processes that use less than this, such as a shell, an init or a pod's pause process, do not make a
/// cgroup count as shared.
const NEGLIGIBLE_BYTES: usize = 8 * MIB;
/// A tree with more cgroups than this is assumed to be shared.
const MAX_FOLDERS: usize = 64;

/// The folders of this process's cgroup and of its ancestors, as far as they are visible.
static FOLDERS: LazyLock<Vec<PathBuf>> = LazyLock::new(|| {
    let read = |path| String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned();
    folders(&read("/proc/self/cgroup"), &read("/proc/self/mountinfo"))
});

/// Each cgroup that limits this process, from its own upwards, with its limit.
pub fn limits() -> impl Iterator<Item = (&'static Path, usize)> {
    FOLDERS.iter().filter_map(|folder| {
        let read = |name| fs::read_to_string(folder.join(name)).ok()?.trim().parse().ok();
        let least = LIMIT_FILES.into_iter().filter_map(read).filter(|&bytes| bytes < UNLIMITED).min()?;
        Some((&**folder, least))
    })
}

/// Whether other processes, in this cgroup or below it, use its memory too.
pub fn is_shared(folder: &Path) -> bool {
    let (mut folders, mut others_bytes) = (vec![folder.to_owned()], 0);
    for _ in 0..MAX_FOLDERS {
        let Some(folder) = folders.pop() else { return false };
        let members = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
        for pid in
            members.lines().filter_map(|pid| pid.parse::<u32>().ok()).filter(|&pid| pid != std::process::id())
        {
            let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
            others_bytes += anonymous_bytes(&status);
            // 0 stands for a process of another PID namespace, whose size cannot be seen.
            if pid == 0 || others_bytes > NEGLIGIBLE_BYTES {
                return true;
            }
        }
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        let below = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
        folders.extend(below.map(|entry| entry.path()).take(MAX_FOLDERS));
    }
    true
}

/// From the text of a process's `status`.
pub fn anonymous_bytes(status: &[u8]) -> usize {
    let kibibytes = String::from_utf8_lossy(status)
        .lines()
        .find_map(|line| line.strip_prefix("RssAnon:")?.split_whitespace().next()?.parse::<usize>().ok());
    kibibytes.unwrap_or(0) << 10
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
