//! Opens the files of profiled processes.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{AtFlags, FileType, Mode, OFlags, ResolveFlags, StatxFlags};
use rustix::io::ReadWriteFlags;

use super::within_deadline;
use crate::error::{Error, Result};

/// procfs, sysfs, debugfs and tracefs: their files look regular, but reading one can have effects.
const KERNEL_FILE_SYSTEMS: [i64; 4] = [0x9fa0, 0x6265_6572, 0x6462_6720, 0x7472_6163];

/// overlayfs and btrfs: a file's status and its mappings may name different devices.
const LAYERED_FILE_SYSTEMS: [i64; 2] = [OVERLAYFS, 0x9123_683e];
const OVERLAYFS: i64 = 0x794c_7630;

/// Which file this is, and which version of its content.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stamp {
    pub device: u64,
    pub inode: u64,
    pub size: u64,
    pub modified_unix_nanos: i128,
    changed_unix_nanos: i128,
}

/// A regular file, open for reading.
pub struct OpenFile {
    /// Only `None` while being dropped.
    file: Option<Arc<File>>,
    stamp: Stamp,
    created_unix_nanos: i128,
    file_system: i64,
    owner: u32,
    /// A checksum of the first and the last page.
    ends: Option<u32>,
}

/// The root folder of a process. Paths opened through it cannot lead out of it.
#[derive(Clone)]
pub struct Root {
    fd: Arc<OwnedFd>,
    identity: (u64, u64, u64),
}

/// Never asks a server, so it cannot block.
fn cached_status(fd: impl std::os::fd::AsFd, path: &str) -> rustix::io::Result<rustix::fs::Statx> {
    let flags = AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC;
    rustix::fs::statx(fd, path, flags, StatxFlags::BASIC_STATS | StatxFlags::BTIME | StatxFlags::MNT_ID)
}

fn nanos(time: rustix::fs::StatxTimestamp) -> i128 {
    i128::from(time.tv_sec) * 1_000_000_000 + i128::from(time.tv_nsec)
}

impl From<&rustix::fs::Statx> for Stamp {
    fn from(status: &rustix::fs::Statx) -> Self {
        let device = rustix::fs::makedev(status.stx_dev_major, status.stx_dev_minor);
        Self {
            device,
            inode: status.stx_ino,
            size: status.stx_size,
            modified_unix_nanos: nanos(status.stx_mtime),
            changed_unix_nanos: nanos(status.stx_ctime),
        }
    }
}

impl Root {
    /// `link` is a folder, or a link to one such as `/proc/PID/root`.
    pub fn open(link: &str) -> Result<Self> {
        let fd = rustix::fs::open(link, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?;
        Ok(Self { identity: Self::identity_of(&cached_status(&fd, "")?), fd: Arc::new(fd) })
    }

    /// Whether `link` leads to this root. `None` if it leads nowhere.
    pub fn is_behind(&self, link: &str) -> Option<bool> {
        cached_status(rustix::fs::CWD, link).ok().map(|status| Self::identity_of(&status) == self.identity)
    }

    pub fn identity(&self) -> (u64, u64, u64) {
        self.identity
    }

    /// Whether another clone of this root exists.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.fd) > 1
    }

    /// The mount id tells apart the views that two mount namespaces have of one folder.
    fn identity_of(status: &rustix::fs::Statx) -> (u64, u64, u64) {
        (status.stx_mnt_id, Stamp::from(status).device, status.stx_ino)
    }

    /// `device` is where the file is expected; a device that hangs is not asked twice.
    pub fn open_file(&self, path: &Path, device: u64) -> Result<OpenFile> {
        let (root, path) = (Arc::clone(&self.fd), path.to_owned());
        within_deadline(device, move || {
            let confined = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
            let flags = OFlags::PATH | OFlags::CLOEXEC;
            OpenFile::reopen(&rustix::fs::openat2(&root, path, flags, Mode::empty(), confined)?)
        })
    }
}

impl OpenFile {
    /// For paths that the agent chose itself, such as `/proc/PID/map_files/…`.
    pub fn open(path: impl Into<PathBuf>, device: u64) -> Result<Self> {
        let path = path.into();
        within_deadline(device, move || {
            Self::reopen(&rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
        })
    }

    /// The type is checked on a handle that opens nothing: opening a device or a FIFO has effects.
    fn reopen(handle: &OwnedFd) -> Result<Self> {
        let is_regular =
            FileType::from_raw_mode(cached_status(handle, "")?.stx_mode.into()) == FileType::RegularFile;
        let file_system = rustix::fs::fstatfs(handle)?.f_type;
        if !is_regular || KERNEL_FILE_SYSTEMS.contains(&file_system) {
            return Err(io::Error::other("not a regular file").into());
        }
        let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let file = File::from(rustix::fs::open(
            format!("/proc/self/fd/{}", handle.as_raw_fd()),
            flags,
            Mode::empty(),
        )?);
        let status = cached_status(&file, "")?;
        let ends = checksum_of_ends(status.stx_size, |offset, page| Ok(file.read_exact_at(page, offset)?));
        Ok(Self {
            file: Some(Arc::new(file)),
            stamp: (&status).into(),
            created_unix_nanos: nanos(status.stx_btime),
            file_system,
            owner: status.stx_uid,
            ends,
        })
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
        self.stamp
    }

    pub fn owner(&self) -> u32 {
        self.owner
    }

    /// 0 where the file system does not record it.
    pub fn created_unix_nanos(&self) -> i128 {
        self.created_unix_nanos
    }

    /// Whether the stamp's device may differ from the one that the file's mappings show.
    pub fn is_layered(&self) -> bool {
        LAYERED_FILE_SYSTEMS.contains(&self.file_system)
    }

    /// Stands for the inode that holds the content, which overlayfs shows under another device
    /// number in each of its mounts.
    pub fn content_identity(&self) -> (u64, i128) {
        match self.file_system {
            OVERLAYFS => (u64::from(self.stamp.inode as u32), -1 - self.created_unix_nanos),
            _ => (self.stamp.inode, self.stamp.device.into()),
        }
    }

    pub fn is_unchanged(&self) -> bool {
        let Ok(now) = cached_status(self.file(), "").map(|status| Stamp::from(&status)) else { return false };
        // `rm` and `chmod` move only the time of change. So does `cp -p` of a reproducible build.
        let may_be_same = Stamp { changed_unix_nanos: self.stamp.changed_unix_nanos, ..now } == self.stamp;
        now == self.stamp
            || (may_be_same
                && checksum_of_ends(now.size, |offset, page| self.read_at(offset, page)) == self.ends)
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
            let read = move || {
                Ok(file.read_exact_at(&mut bytes, offset + ((index as u64) << 20)).map(|()| bytes)?)
            };
            piece.copy_from_slice(&within_deadline(self.stamp.device, read)?);
        }
        Ok(())
    }
}

fn checksum_of_ends(size: u64, read: impl Fn(u64, &mut [u8]) -> Result<()>) -> Option<u32> {
    let (mut page, mut checksum) = (vec![0; size.min(4096) as usize], flate2::Crc::new());
    for offset in [0, size - page.len() as u64] {
        read(offset, &mut page).ok()?;
        checksum.update(&page);
    }
    Some(checksum.sum())
}

impl Drop for OpenFile {
    fn drop(&mut self) {
        // Closing a file waits for its FUSE server. Only devices of major number 0 have servers.
        // On a device that has stalled the descriptor is left open, which is the lesser harm.
        if rustix::fs::major(self.stamp.device) == 0 {
            let file = std::mem::ManuallyDrop::new(self.file.take());
            let _: Result<(), Error> = within_deadline(self.stamp.device, move || {
                drop(std::mem::ManuallyDrop::into_inner(file));
                Ok(())
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn only_regular_files_inside_the_root_open() {
        let outer = tempfile::tempdir().unwrap();
        let inner = outer.path().join("root");
        fs::create_dir(&inner).unwrap();
        fs::write(outer.path().join("secret"), "outside").unwrap();
        fs::write(inner.join("plain"), "inside").unwrap();
        std::os::unix::fs::symlink(outer.path().join("secret"), inner.join("link")).unwrap();
        rustix::fs::mknodat(rustix::fs::CWD, inner.join("fifo"), FileType::Fifo, Mode::RUSR, 0).unwrap();

        let root = Root::open(inner.to_str().unwrap()).unwrap();
        assert_eq!(root.open_file(Path::new("/../plain"), 0).unwrap().stamp().size, 6);
        for path in ["/link", "/../secret", "/fifo", "/"] {
            assert!(root.open_file(Path::new(path), 0).is_err(), "{path}");
        }
    }

    #[test]
    fn a_file_that_shrinks_gives_an_error() {
        let temporary = tempfile::NamedTempFile::new().unwrap();
        fs::write(&temporary, [7; 9000]).unwrap();
        let file = OpenFile::open(temporary.path(), 0).unwrap();
        assert!(file.is_unchanged() && file.read_at(8000, &mut [0; 1000]).is_ok());
        temporary.as_file().set_len(100).unwrap();
        assert!(!file.is_unchanged() && file.read_at(8000, &mut [0; 1000]).is_err());
    }
}
