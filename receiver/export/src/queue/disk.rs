//! The queue's folder. It has one file for each request, which is deleted once the request is exported or
//! dropped.
//!
//! A file is named `<id>-<samples>.request`, so that its samples can be counted even if it is incomplete. It
//! holds `stacktap`, the version, a CRC-32 of the rest and the route's length (each 4 bytes, little endian),
//! then the route and the body.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use rustix::fs::OFlags;

use super::Request;

const MAGIC: &[u8; 8] = b"stacktap";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 20;
/// A file's size on disk is rounded up to a multiple of this.
const BLOCK_BYTES: u64 = 4096;
/// This is larger than any request that the configuration allows.
const MAX_FILE_BYTES: u64 = 65 << 20;

pub struct Disk {
    folder: PathBuf,
    /// Locked, so that no two exporters send the same files.
    _lock: File,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Name {
    pub id: u64,
    pub samples: u32,
}

/// What an earlier run left.
#[derive(Default)]
pub struct Found {
    /// Each with its size on disk.
    pub records: Vec<(Name, u64)>,
    /// Greater than every id in the folder, including those of files that a newer version wrote.
    pub next_id: u64,
}

impl Name {
    fn parse(file_name: &str) -> Option<Self> {
        let (id, samples) = file_name.strip_suffix(".request")?.split_once('-')?;
        let name = Self { id: id.parse().ok()?, samples: samples.parse().ok()? };
        (name.id < u64::MAX / 2 && name.file_name() == file_name).then_some(name)
    }

    fn file_name(self) -> String {
        format!("{:016}-{}.request", self.id, self.samples)
    }
}

/// The agent is privileged, so it must not follow a symbolic link or block on a pipe.
fn careful() -> fs::OpenOptions {
    let mut options = File::options();
    options.mode(0o600).custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32);
    options
}

pub fn size_of(request: &Request) -> u64 {
    ((HEADER_BYTES + request.route.len() + request.body.len()) as u64).next_multiple_of(BLOCK_BYTES)
}

impl Disk {
    pub fn open(folder: &Path) -> io::Result<(Self, Found)> {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let lock = careful().write(true).create(true).open(folder.join("lock"))?;
        lock.try_lock().map_err(|error| match error {
            fs::TryLockError::WouldBlock => io::Error::other("another exporter or agent is using it"),
            fs::TryLockError::Error(error) => error,
        })?;
        let disk = Self { folder: folder.into(), _lock: lock };
        let (mut found, mut newer) = (Found::default(), 0);
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let Some(name) = entry.file_name().to_str().and_then(Name::parse) else { continue };
            found.next_id = found.next_id.max(name.id + 1);
            let Some(file) = entry.metadata().ok().filter(fs::Metadata::is_file) else { continue };
            if disk.bytes(name, HEADER_BYTES as u64).is_ok_and(|start| version(&start) > Some(VERSION)) {
                newer += 1;
            } else {
                found.records.push((name, file.len().max(1).next_multiple_of(BLOCK_BYTES)));
            }
        }
        if newer > 0 {
            tracing::warn!("{}: {newer} files of a newer stacktap are left alone", folder.display());
        }
        Ok((disk, found))
    }

    fn bytes(&self, name: Name, limit: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        careful().read(true).open(self.folder.join(name.file_name()))?.take(limit).read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    /// Does not sync, which would stall the host's other writers. The kernel keeps what a killed
    /// process wrote, and the checksum finds what a power cut tore.
    pub fn write(&self, name: Name, request: &Request) -> io::Result<()> {
        let mut file = careful().write(true).create_new(true).open(self.folder.join(name.file_name()))?;
        file.write_all(&header(request))
            .and_then(|()| file.write_all(&request.body))
            .inspect_err(|_| self.remove(name))
    }

    /// `None` if the record is torn or gone.
    pub fn read(&self, name: Name) -> io::Result<Option<Request>> {
        match self.bytes(name, MAX_FILE_BYTES) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            bytes => Ok(decode(bytes?.into(), name.samples)),
        }
    }

    pub fn remove(&self, name: Name) {
        let path = self.folder.join(name.file_name());
        if let Some(error) =
            fs::remove_file(&path).err().filter(|error| error.kind() != io::ErrorKind::NotFound)
        {
            tracing::warn!("cannot delete {}: {error}", path.display());
        }
    }
}

/// All that comes before the body.
fn header(request: &Request) -> Vec<u8> {
    let route = [&(request.route.len() as u32).to_le_bytes(), request.route.as_bytes()].concat();
    let mut checksum = crc32fast::Hasher::new();
    checksum.update(&route);
    checksum.update(&request.body);
    [&MAGIC[..], &VERSION.to_le_bytes(), &checksum.finalize().to_le_bytes(), &route].concat()
}

fn number_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn version(bytes: &[u8]) -> Option<u32> {
    number_at(bytes.strip_prefix(MAGIC)?, 0)
}

fn decode(bytes: Bytes, samples: u32) -> Option<Request> {
    let route = bytes.get(HEADER_BYTES..)?.get(..number_at(&bytes, 16)? as usize)?;
    let is_whole = version(&bytes)? == VERSION && number_at(&bytes, 12)? == crc32fast::hash(&bytes[16..]);
    let route = str::from_utf8(route).ok().filter(|_| is_whole)?;
    Some(Request { route: route.into(), body: bytes.slice(HEADER_BYTES + route.len()..), samples })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::Index;

    use super::*;

    proptest! {
        #![proptest_config(stacktap_formats::testing::seeded())]

        #[test]
        fn a_record_comes_back_whole_or_not_at_all(route in ".{0,9}", body: Vec<u8>, at: Index, flip in 1..=255u8) {
            let request = Request { route, body: body.into(), samples: 3 };
            let mut bytes = [&header(&request)[..], &request.body].concat();
            prop_assert_eq!(decode(bytes.clone().into(), 3), Some(request));
            let at = at.index(bytes.len());
            prop_assert_eq!(decode(bytes[..at].to_vec().into(), 3), None);
            bytes[at] ^= flip;
            prop_assert_eq!(decode(bytes.into(), 3), None);
        }
    }

    #[test]
    fn a_folder_has_one_user_who_leaves_other_files_alone() {
        let folder = tempfile::tempdir().unwrap();
        let name = |id| Name { id, samples: 1 };
        let path = |id| folder.path().join(name(id).file_name());
        fs::write(path(1), "stack").unwrap();
        fs::write(path(7), b"stacktap\x02\0\0\0").unwrap();
        std::os::unix::fs::symlink(path(1), path(3)).unwrap();
        fs::write(folder.path().join("notes.txt"), "").unwrap();
        let (disk, found) = Disk::open(folder.path()).unwrap();
        assert_eq!((found.records, found.next_id), (vec![(name(1), BLOCK_BYTES)], 8));
        assert_eq!(disk.read(name(1)).unwrap(), None);
        assert!(Disk::open(folder.path()).is_err_and(|error| error.to_string().contains("is using it")));
    }

    #[test]
    fn fuzz_disk_queue() {
        let seed = Request { route: "?name=a".into(), body: "0000000000000007-3.request".into(), samples: 0 };
        stacktap_fuzz::run("disk_queue", &[[&header(&seed)[..], &seed.body].concat()], |input| {
            // Whoever can write the file can also get its checksum right.
            let mut file = input.to_vec();
            if let Some((start, rest)) = file.split_first_chunk_mut::<16>() {
                start[12..].copy_from_slice(&crc32fast::hash(rest).to_le_bytes());
            }
            let Some(request) = decode(file.clone().into(), 0) else { return false };
            assert_eq!([&header(&request)[..], &request.body].concat(), file);
            // The body stands in for a file's name.
            Name::parse(&String::from_utf8_lossy(&request.body)).is_some()
        });
    }
}
