//! Writes chunks, and keeps the history within its limits.

use std::fs::{DirBuilder, File, Permissions, TryLockError};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rusqlite::{Connection, OpenFlags};
use stacktap_formats::chunk::Chunk;

use crate::database::{self, FILE, pragma, signed};
use crate::{Error, Limits, Result};

/// The index of the log, and the pages that lead to a new chunk.
const SLACK_BYTES: u64 = 64 << 10;
/// On a full disk, only what is older than this makes way for new profiles.
const SPARED_AGE: Duration = Duration::from_secs(24 * 3600);

/// The one writer of a history.
pub struct Store {
    pub(crate) connection: Connection,
    directory: PathBuf,
    page_bytes: u64,
    inode: u64,
    /// Also holds the lock.
    folder: File,
}

impl Limits {
    /// The part of the size that is kept for the write-ahead log.
    pub(crate) fn log_bytes(&self) -> u64 {
        (self.bytes / 4).min(32 << 20)
    }
}

impl Store {
    pub fn open(directory: &Path) -> Result<Self> {
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let folder = File::open(directory)?;
        folder.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => Error::InUse,
            TryLockError::Error(error) => error.into(),
        })?;
        make_private(directory)?;
        let connection = database::connect(directory, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        match database::check(&connection) {
            Err(Error::Missing) => database::create(&connection),
            outcome => outcome,
        }?;
        // With a log, a crash of the machine can lose the last profiles, but cannot damage the rest.
        connection.pragma_update(None, "journal_mode", "WAL")?;
        connection.pragma_update(None, "synchronous", "NORMAL")?;
        // A reader is never waited for.
        connection.busy_timeout(Duration::ZERO)?;
        let page_bytes = pragma(&connection, "page_size")? as u64;
        let inode = directory.join(FILE).metadata()?.ino();
        Ok(Self { connection, directory: directory.into(), page_bytes, inode, folder })
    }

    /// Someone who needs the room may remove the files. Writing on would fill the disk unseen.
    pub(crate) fn is_deleted(&self) -> bool {
        !self.directory.join(FILE).metadata().is_ok_and(|status| status.ino() == self.inode)
    }

    /// The chunk's end is taken for the present time.
    pub fn add(&mut self, chunk: &Chunk, limits: &Limits) -> Result {
        if chunk.bytes.len() as u64 > limits.log_bytes() / 2 {
            return Err(Error::TooLarge(chunk.bytes.len()));
        }
        self.bound_log(limits)?;
        while self.delete_oldest(chunk.span.end, limits.retention)? {}
        self.make_room(chunk, limits)?;
        insert(&self.connection, chunk, 0)
    }

    /// The log starts again only when no reader needs it.
    pub(crate) fn bound_log(&self, limits: &Limits) -> Result {
        let usual_bytes = (limits.log_bytes() / 4).min(1 << 20);
        self.connection.pragma_update(None, "wal_autocheckpoint", signed(usual_bytes / self.page_bytes))?;
        self.connection.pragma_update(None, "journal_size_limit", signed(usual_bytes))?;
        let log = self.directory.join(format!("{FILE}-wal"));
        let is_too_long = || log.metadata().is_ok_and(|status| status.len() > limits.log_bytes() / 2);
        if is_too_long() {
            self.connection.pragma(None, "wal_checkpoint", "TRUNCATE", |_| Ok(()))?;
        }
        if is_too_long() { Err(Error::HeldOpen) } else { Ok(()) }
    }

    fn make_room(&self, chunk: &Chunk, limits: &Limits) -> Result {
        let wanted = chunk.bytes.len() as u64 + SLACK_BYTES;
        let allowed = limits.bytes - limits.log_bytes();
        let bytes_of = |name| pragma(&self.connection, name).map(|pages| pages as u64 * self.page_bytes);
        loop {
            let (file, free) = (bytes_of("page_count")?, bytes_of("freelist_count")?);
            if file - free + wanted > allowed {
                self.delete_oldest(u64::MAX, Duration::ZERO)?
                    .then_some(())
                    .ok_or(Error::TooLarge(chunk.bytes.len()))?;
            } else if free > 0 && (file > allowed || free > wanted + limits.log_bytes()) {
                let pages = signed(limits.log_bytes() / 4 / self.page_bytes);
                self.connection.pragma(None, "incremental_vacuum", pages, |_| Ok(()))?;
                if bytes_of("page_count")? == file {
                    return Ok(());
                }
            } else if free < wanted && !self.disk_has_room_for(wanted)? {
                self.delete_oldest(chunk.span.end, SPARED_AGE)?.then_some(()).ok_or(Error::DiskFull)?;
            } else {
                return Ok(());
            }
            self.bound_log(limits)?;
        }
    }

    /// The last twentieth of a disk, up to 1 GiB, is left to the host.
    pub(crate) fn disk_has_room_for(&self, bytes: u64) -> Result<bool> {
        let disk = rustix::fs::fstatvfs(&self.folder).map_err(std::io::Error::from)?;
        let [size, free] = [disk.f_blocks, disk.f_bavail].map(|blocks| blocks.saturating_mul(disk.f_frsize));
        Ok(size == 0 || free >= (size / 20).min(1 << 30) + bytes)
    }

    /// Deletes the oldest chunk if it is at least that old. One at a time keeps the log short.
    fn delete_oldest(&self, now: u64, age: Duration) -> Result<bool> {
        let sql =
            "DELETE FROM chunks WHERE id = (SELECT id FROM chunks ORDER BY start LIMIT 1) AND end <= ?1";
        let latest_end = now.saturating_sub(age.as_nanos().try_into().unwrap_or(u64::MAX));
        Ok(self.connection.prepare(sql)?.execute([signed(latest_end)])? > 0)
    }
}

pub(crate) fn insert(connection: &Connection, chunk: &Chunk, level: u8) -> Result {
    let sql = "INSERT INTO chunks (start, end, level, samples, bytes) VALUES (?1, ?2, ?3, ?4, ?5)";
    let [start, end, samples] = [chunk.span.start, chunk.span.end, chunk.samples].map(signed);
    connection.execute(sql, (start, end, level, samples, &chunk.bytes))?;
    Ok(())
}

/// SQLite gives the files that it makes the mode of the database. The folder may be shared, so it stays as it is.
fn make_private(directory: &Path) -> Result {
    let no_link = rustix::fs::OFlags::NOFOLLOW.union(rustix::fs::OFlags::NONBLOCK).bits() as i32;
    for suffix in ["", "-wal", "-shm"] {
        let path = directory.join(format!("{FILE}{suffix}"));
        let file = File::options().create(true).append(true).mode(0o600).custom_flags(no_link).open(path)?;
        if file.metadata()?.uid() != rustix::process::geteuid().as_raw() {
            return Err(Error::NotOurs);
        }
        file.set_permissions(Permissions::from_mode(0o600))?;
    }
    Ok(())
}
