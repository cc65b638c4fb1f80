//! Opens, reads and closes files so that no file system can hold the caller.

use std::fs;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, Mode, OFlags, ResolveFlags, StatxFlags, StatxTimestamp};
use rustix::io::ReadWriteFlags;

use super::deadline::{change_lane, drop_within_deadline, note_layered, within_deadline};
use crate::file::LAYERED_FILE_SYSTEMS;
use crate::{File, Folder, Result, Stamp, Status};

/// procfs, sysfs, debugfs and tracefs: their files look regular, but reading one can have effects.
const KERNEL_FILE_SYSTEMS: [i64; 4] = [0x9fa0, 0x6265_6572, 0x6462_6720, 0x7472_6163];
/// A handle that opens nothing: opening a device or a FIFO has effects.
const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

pub struct LiveFile {
    /// Only `None` while being dropped.
    file: Option<Arc<fs::File>>,
    device: u64,
    file_system: i64,
}

pub struct LiveFolder {
    /// Only `None` while being dropped.
    folder: Option<Arc<OwnedFd>>,
    status: Status,
}

/// Cannot block.
pub fn status_of(folder: impl AsFd, path: &str) -> io::Result<Status> {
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
    Ok(Status { stamp, mount: status.stx_mnt_id, owner, group, mode, links })
}

impl LiveFile {
    pub fn open(path: PathBuf, lane: u64) -> Result<Box<dyn File>> {
        within_deadline(lane, move || Self::from_handle(&rustix::fs::open(path, HANDLE, Mode::empty())?))
    }

    fn from_handle(handle: &OwnedFd) -> Result<Box<dyn File>> {
        let status = status_of(handle, "")?;
        change_lane(status.stamp.device)?;
        let file_system = rustix::fs::fstatfs(handle)?.f_type;
        note_layered(LAYERED_FILE_SYSTEMS.contains(&file_system));
        if !status.is_regular() || KERNEL_FILE_SYSTEMS.contains(&file_system) {
            return Err(io::Error::other("not a regular file").into());
        }
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let file = rustix::fs::open(format!("/proc/self/fd/{}", handle.as_raw_fd()), flags, Mode::empty())?;
        Ok(Box::new(Self { file: Some(Arc::new(file.into())), device: status.stamp.device, file_system }))
    }

    fn file(&self) -> &Arc<fs::File> {
        self.file.as_ref().expect("the file is open until it is dropped")
    }
}

impl File for LiveFile {
    fn status(&self) -> io::Result<Status> {
        status_of(self.file(), "")
    }

    fn file_system(&self) -> i64 {
        self.file_system
    }

    fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let length = out.len();
        if rustix::io::preadv2(self.file(), &mut [IoSliceMut::new(out)], offset, ReadWriteFlags::NOWAIT)
            == Ok(length)
        {
            return Ok(());
        }
        // In pieces, so that the deadline bounds a stall and not the size of a read.
        for (index, piece) in out.chunks_mut(1 << 20).enumerate() {
            let (file, mut bytes) = (Arc::clone(self.file()), vec![0; piece.len()]);
            let is_layered = LAYERED_FILE_SYSTEMS.contains(&self.file_system);
            let read = move || {
                note_layered(is_layered);
                Ok(file.read_exact_at(&mut bytes, offset + ((index as u64) << 20)).map(|()| bytes)?)
            };
            piece.copy_from_slice(&within_deadline(self.device, read)?);
        }
        Ok(())
    }

    fn duplicate(&self) -> io::Result<OwnedFd> {
        self.file().try_clone().map(OwnedFd::from)
    }
}

impl Drop for LiveFile {
    fn drop(&mut self) {
        drop_within_deadline(self.device, self.file.take());
    }
}

impl LiveFolder {
    pub fn open(path: &str) -> io::Result<Self> {
        let folder = rustix::fs::open(path, HANDLE | OFlags::DIRECTORY, Mode::empty())?;
        Ok(Self { status: status_of(&folder, "")?, folder: Some(Arc::new(folder)) })
    }
}

impl Folder for LiveFolder {
    fn status(&self) -> Status {
        self.status
    }

    fn open_file(&self, path: &Path, lane: u64) -> Result<Box<dyn File>> {
        let (folder, path) = (self.folder.clone().expect("it is open until it is dropped"), path.to_owned());
        within_deadline(lane, move || {
            let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
            LiveFile::from_handle(&rustix::fs::openat2(folder, path, HANDLE, Mode::empty(), confined)?)
        })
    }
}

impl Drop for LiveFolder {
    fn drop(&mut self) {
        drop_within_deadline(self.status.stamp.device, self.folder.take());
    }
}
