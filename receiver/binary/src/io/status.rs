//! What the kernel knows of a file without asking its file system's server.

use std::os::fd::AsFd;

use rustix::fs::{AtFlags, FileType, StatxFlags, StatxTimestamp};

/// Which file this is, and which version of its content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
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

#[derive(Clone, Copy)]
pub(crate) struct Status {
    pub stamp: Stamp,
    pub mount: u64,
    pub owner: u32,
    group: u32,
    mode: u16,
    pub links: u32,
}

impl Status {
    /// Cannot block.
    pub fn of(folder: impl AsFd, path: &str) -> rustix::io::Result<Self> {
        let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
        let fields = StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::MNT_ID;
        let status = rustix::fs::statx(folder, path, flags, fields)?;
        let nanos = |time: StatxTimestamp| i128::from(time.tv_sec) * 1_000_000_000 + i128::from(time.tv_nsec);
        let stamp = Stamp {
            device: rustix::fs::makedev(status.stx_dev_major, status.stx_dev_minor),
            inode: status.stx_ino,
            size: status.stx_size,
            modified_unix_nanos: nanos(status.stx_mtime),
            changed_unix_nanos: nanos(status.stx_ctime),
            created_unix_nanos: nanos(status.stx_btime),
        };
        let (owner, group, mode, links) = (status.stx_uid, status.stx_gid, status.stx_mode, status.stx_nlink);
        Ok(Self { stamp, mount: status.stx_mnt_id, owner, group, mode, links })
    }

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
