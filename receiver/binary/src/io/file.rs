//! Opens and reads the files of profiled processes.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use rustix::fs::{Mode, OFlags};
use rustix::io::ReadWriteFlags;

use super::deadline::{change_lane, drop_within_deadline, note_layered};
use super::status::Status;
use super::{Root, Stamp, within_deadline};
use crate::error::Result;

/// procfs, sysfs, debugfs and tracefs: their files look regular, but reading one can have effects.
const KERNEL_FILE_SYSTEMS: [i64; 4] = [0x9fa0, 0x6265_6572, 0x6462_6720, 0x7472_6163];

/// overlayfs and btrfs: a file's status and its mappings may name different devices.
const LAYERED_FILE_SYSTEMS: [i64; 2] = [OVERLAYFS, 0x9123_683e];
const OVERLAYFS: i64 = 0x794c_7630;
const FUSE: i64 = 0x6573_5546;

static OPEN_FILES: AtomicUsize = AtomicUsize::new(0);

/// A regular file, open for reading.
pub struct OpenFile {
    /// Only `None` while being dropped.
    file: Option<Arc<File>>,
    status: Status,
    file_system: i64,
}

impl OpenFile {
    /// For paths that the agent chose itself, such as `/proc/PID/map_files/…`. `lane` is what the path waits for.
    pub fn open(path: impl Into<PathBuf>, lane: u64) -> Result<Self> {
        let path = path.into();
        within_deadline(lane, move || {
            Self::reopen(&rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
        })
    }

    /// The type is checked on a handle that opens nothing: opening a device or a FIFO has effects.
    pub(super) fn reopen(handle: &OwnedFd) -> Result<Self> {
        let status = Status::of(handle, "")?;
        change_lane(status.stamp.device)?;
        let file_system = rustix::fs::fstatfs(handle)?.f_type;
        note_layered(LAYERED_FILE_SYSTEMS.contains(&file_system));
        if !status.is_regular() || KERNEL_FILE_SYSTEMS.contains(&file_system) {
            return Err(io::Error::other("not a regular file").into());
        }
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let file = rustix::fs::open(format!("/proc/self/fd/{}", handle.as_raw_fd()), flags, Mode::empty())?;
        let status = Status::of(&file, "")?;
        OPEN_FILES.fetch_add(1, Ordering::Relaxed);
        Ok(Self { file: Some(Arc::new(file.into())), status, file_system })
    }

    /// How many the process has.
    pub fn count() -> usize {
        OPEN_FILES.load(Ordering::Relaxed)
    }

    fn file(&self) -> &Arc<File> {
        self.file.as_ref().expect("the file is open until it is dropped")
    }

    /// Another descriptor of the same file.
    pub fn duplicate(&self) -> io::Result<OwnedFd> {
        self.file().try_clone().map(OwnedFd::from)
    }

    /// As it was when the file was opened.
    pub fn stamp(&self) -> Stamp {
        self.status.stamp
    }

    pub(super) fn status(&self) -> Status {
        self.status
    }

    pub(crate) fn present_status(&self) -> Option<Status> {
        Status::of(self.file(), "").ok()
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
        let length = out.len();
        if rustix::io::preadv2(self.file(), &mut [IoSliceMut::new(out)], offset, ReadWriteFlags::NOWAIT)
            == Ok(length)
        {
            return Ok(());
        }
        // In pieces, so that the deadline bounds a stall and not the size of a read.
        for (index, piece) in out.chunks_mut(1 << 20).enumerate() {
            let (file, mut bytes) = (Arc::clone(self.file()), vec![0; piece.len()]);
            let is_layered = self.is_layered();
            let read = move || {
                note_layered(is_layered);
                Ok(file.read_exact_at(&mut bytes, offset + ((index as u64) << 20)).map(|()| bytes)?)
            };
            piece.copy_from_slice(&within_deadline(self.stamp().device, read)?);
        }
        Ok(())
    }
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        OPEN_FILES.fetch_sub(1, Ordering::Relaxed);
        drop_within_deadline(self.stamp().device, self.file.take());
    }
}
