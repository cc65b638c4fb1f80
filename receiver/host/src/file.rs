//! An open file of a profiled process.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::{File, Host, Result, Root, Stamp, Status};

/// overlayfs and btrfs: a file's status and its mappings may name different devices.
pub(crate) const LAYERED_FILE_SYSTEMS: [i64; 2] = [OVERLAYFS, 0x9123_683e];
const OVERLAYFS: i64 = 0x794c_7630;
const FUSE: i64 = 0x6573_5546;

static OPEN_FILES: AtomicUsize = AtomicUsize::new(0);

/// A regular file, open for reading.
pub struct OpenFile {
    file: Box<dyn File>,
    status: Status,
    file_system: i64,
}

impl OpenFile {
    /// For paths that the agent chose itself, such as `/proc/PID/map_files/…`. `lane` is what the path waits for.
    pub fn open(host: Host, path: impl AsRef<Path>, lane: u64) -> Result<Self> {
        Self::new(host.open_file(path.as_ref(), lane)?)
    }

    pub(crate) fn new(file: Box<dyn File>) -> Result<Self> {
        let (status, file_system) = (file.status()?, file.file_system());
        OPEN_FILES.fetch_add(1, Ordering::Relaxed);
        Ok(Self { file, status, file_system })
    }

    /// How many the process has.
    pub fn count() -> usize {
        OPEN_FILES.load(Ordering::Relaxed)
    }

    /// Another descriptor of the same file.
    pub fn duplicate(&self) -> io::Result<OwnedFd> {
        self.file.duplicate()
    }

    /// As it was when the file was opened.
    pub fn stamp(&self) -> Stamp {
        self.status.stamp
    }

    pub fn status(&self) -> Status {
        self.status
    }

    pub fn present_status(&self) -> Option<Status> {
        self.file.status().ok()
    }

    pub fn owner(&self) -> u32 {
        self.status.owner
    }

    /// 0 where the file system does not record it.
    pub fn created_unix_nanos(&self) -> i128 {
        self.stamp().created_unix_nanos
    }

    /// Whether the stamp's device may differ from the one that the file's mappings show.
    pub fn is_layered(&self) -> bool {
        LAYERED_FILE_SYSTEMS.contains(&self.file_system)
    }

    /// Whether closing it waits for a server, which it does even as the agent exits.
    pub fn is_served(&self) -> bool {
        self.file_system == FUSE
    }

    /// Stands for the inode that holds the content, which overlayfs shows under another device
    /// number in each of its mounts.
    pub fn content_identity(&self) -> (u64, i128) {
        let stamp = self.stamp();
        match self.file_system {
            OVERLAYFS => (u64::from(stamp.inode as u32), -1 - stamp.created_unix_nanos),
            _ => (stamp.inode, stamp.device.into()),
        }
    }

    /// A stamp that is equal for the containers that have this file from one layer of an image. Its times of
    /// birth and change stand in for the device, so they must be the kernel's, and no process's choice.
    pub fn shared_stamp(&self, root: Option<&Root>) -> Stamp {
        let stamp = self.stamp();
        let is_of_image = self.file_system == OVERLAYFS
            && stamp.created_unix_nanos != 0
            && root.is_some_and(|root| root.is_privileged() && root.shares_mount_with(self));
        if is_of_image { Stamp { device: 0, inode: (stamp.inode as u32).into(), ..stamp } } else { stamp }
    }

    /// Whether nothing at all has been done to the file since it was opened.
    pub fn is_unchanged(&self) -> bool {
        self.present_status().is_some_and(|now| now.stamp == self.stamp())
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.file.read_at(offset, out)
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        OPEN_FILES.fetch_sub(1, Ordering::Relaxed);
    }
}
