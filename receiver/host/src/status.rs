//! What the kernel knows of a file without asking its file system's server.

use rustix::fs::FileType;

/// Which file this is, and which version of its content.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stamp {
    pub device: u64,
    pub inode: u64,
    pub size: u64,
    pub modified_unix_nanos: i128,
    /// Every write moves it, and no process can set it.
    pub changed_unix_nanos: i128,
    /// 0 where the file system does not record it.
    pub created_unix_nanos: i128,
}

#[derive(Clone, Copy, Default)]
pub struct Status {
    pub stamp: Stamp,
    pub mount: u64,
    pub owner: u32,
    pub group: u32,
    pub mode: u16,
    pub links: u32,
}

impl Status {
    pub fn is_regular(&self) -> bool {
        FileType::from_raw_mode(self.mode.into()) == FileType::RegularFile
    }

    /// Whether `rm`, `ln`, `chmod` or `chown` explains how `later` differs. `cp -p` of a reproducible
    /// build also moves only the time of change, but has no such explanation.
    pub fn differs_harmlessly_from(&self, later: &Self) -> bool {
        let inode = |status: &Self| (status.links, status.mode, status.owner, status.group);
        Stamp { changed_unix_nanos: self.stamp.changed_unix_nanos, ..later.stamp } == self.stamp
            && inode(self) != inode(later)
    }
}
