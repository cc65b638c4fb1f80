//! The `file` exporter's file. A full or old one is renamed to `NAME-000001.ENDING`, counting up.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use stacktap_model::Profile;

use crate::SetupError;
use stacktap_formats::{folded, otlp, pprof};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FileFormat {
    /// Requests, each after its length as 4 bytes, big endian, as the Collector's exporter writes them.
    Otlp,
    /// The format holds one profile, so each has a file of its own.
    Pprof,
    Folded,
}

#[derive(Clone, Debug, PartialEq)]
pub struct FileOptions {
    pub path: PathBuf,
    pub format: FileFormat,
    pub max_bytes: u64,
    /// A file is written to for this long.
    pub max_age: Option<Duration>,
    pub max_backups: usize,
    /// A renamed file is kept for this long after its last write.
    pub max_backup_age: Option<Duration>,
}

impl FileFormat {
    pub(crate) fn encode(self, profile: &Profile) -> Vec<u8> {
        let mut bytes = Vec::new();
        // Writing to memory does not fail.
        let _ = match self {
            Self::Pprof => pprof::write(profile, &mut bytes),
            Self::Folded => folded::write(profile, &mut bytes),
            Self::Otlp => {
                let request = otlp::encode(profile);
                return [&(request.len() as u32).to_be_bytes(), &request[..]].concat();
            }
        };
        bytes
    }
}

pub(crate) struct RotatingFile {
    options: FileOptions,
    current: Option<Current>,
}

struct Current {
    file: File,
    bytes: u64,
    created: Instant,
}

impl RotatingFile {
    /// Changes nothing until the first write.
    pub fn new(options: &FileOptions) -> Result<Self, SetupError> {
        let file = Self { options: options.clone(), current: None };
        let checked =
            rustix::fs::access(file.folder(), rustix::fs::Access::WRITE_OK).map_err(io::Error::from);
        checked
            .and(file.length_on_disk())
            .map_err(|source| SetupError::File { path: options.path.clone(), source })?;
        Ok(file)
    }

    fn folder(&self) -> &Path {
        self.options.path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
    }

    /// A device, a pipe or a link must never be renamed or written to.
    fn length_on_disk(&self) -> io::Result<Option<u64>> {
        match fs::symlink_metadata(&self.options.path) {
            Ok(found) if found.is_file() => Ok(Some(found.len())),
            Ok(_) => Err(io::Error::other("expected a regular file")),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Writes all of a batch or none of it.
    pub fn write(&mut self, batch: &[u8]) -> io::Result<()> {
        let written = self.append(batch);
        written.map_err(|error| {
            io::Error::other(format!("cannot write {}: {error}", self.options.path.display()))
        })
    }

    fn append(&mut self, batch: &[u8]) -> io::Result<()> {
        let (FileOptions { format, max_bytes, max_age, .. }, length) =
            (self.options.clone(), self.length_on_disk()?);
        let has_room = |current: &Current| {
            format != FileFormat::Pprof
                && current.bytes + batch.len() as u64 <= max_bytes
                && max_age.is_none_or(|age| current.created.elapsed() < age)
        };
        // If the length has changed, someone has moved, deleted or truncated the file.
        let kept = self.current.take().filter(|current| length == Some(current.bytes) && has_room(current));
        let current = match kept {
            Some(current) => current,
            None => self.rotate(length)?,
        };
        let current = self.current.insert(current);
        current
            .file
            .write_all_at(batch, current.bytes)
            .inspect_err(|_| drop(current.file.set_len(current.bytes)))?;
        current.bytes += batch.len() as u64;
        Ok(())
    }

    /// A file from an earlier run is renamed too, since that run may have been killed in the middle of a
    /// write.
    fn rotate(&self, length: Option<u64>) -> io::Result<Current> {
        let FileOptions { path, max_backups, max_backup_age, .. } = &self.options;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let (stem, ending) = name.split_at(name.find('.').unwrap_or(name.len()));
        let name_of = |number: u64| format!("{stem}-{number:06}{ending}");
        let path_of = |number| self.folder().join(name_of(number));
        let number_of = |entry: fs::DirEntry| {
            let found = entry.file_name().into_string().ok()?;
            let number = found.strip_prefix(stem)?.strip_prefix('-')?.strip_suffix(ending)?.parse().ok()?;
            (found == name_of(number) && number < u64::MAX).then_some(number)
        };
        let mut backups: Vec<_> = fs::read_dir(self.folder())?.flatten().filter_map(number_of).collect();
        backups.sort_unstable();
        match length {
            Some(0) => fs::remove_file(path)?,
            Some(_) => {
                let next = backups.last().map_or(1, |last| last + 1);
                fs::rename(path, path_of(next))?;
                backups.push(next);
            }
            None => {}
        }
        for (newer, backup) in backups.into_iter().rev().map(path_of).enumerate() {
            let age = || fs::symlink_metadata(&backup).ok()?.modified().ok()?.elapsed().ok();
            if newer >= *max_backups || max_backup_age.is_some_and(|limit| age() > Some(limit)) {
                let _ = fs::remove_file(&backup);
            }
        }
        let file = File::options().write(true).create_new(true).mode(0o640).open(path)?;
        Ok(Current { file, bytes: 0, created: Instant::now() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The folder's files after one write of each batch, as `name=content`.
    fn after(batches: &[&str], change: impl FnOnce(&mut FileOptions)) -> String {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("p.pb.gz");
        fs::write(&path, "old").unwrap();
        let mut options = FileOptions {
            path,
            format: FileFormat::Folded,
            max_bytes: 4,
            max_age: None,
            max_backups: 2,
            max_backup_age: None,
        };
        change(&mut options);
        let mut file = RotatingFile::new(&options).unwrap();
        batches.iter().for_each(|batch| file.write(batch.as_bytes()).unwrap());
        let show = |entry: fs::DirEntry| {
            format!("{}={}", entry.file_name().display(), fs::read_to_string(entry.path()).unwrap())
        };
        let mut files: Vec<_> = fs::read_dir(folder.path()).unwrap().flatten().map(show).collect();
        files.sort();
        files.join(" ")
    }

    #[test]
    fn files_rotate_by_size_and_age_and_the_oldest_go() {
        assert_eq!(after(&["aa", "bb", "c"], |_| ()), "p-000001.pb.gz=old p-000002.pb.gz=aabb p.pb.gz=c");
        let one_each = "p-000002.pb.gz=a p-000003.pb.gz=b p.pb.gz=c";
        assert_eq!(after(&["a", "b", "c"], |options| options.max_age = Some(Duration::ZERO)), one_each);
        assert_eq!(after(&["a", "b", "c"], |options| options.format = FileFormat::Pprof), one_each);
        let long_ago = |options: &mut FileOptions| {
            File::open(&options.path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
            options.max_backup_age = Some(Duration::from_secs(86_400));
        };
        assert_eq!(after(&["aaaa", "b"], long_ago), "p-000001.pb.gz=aaaa p.pb.gz=b");
    }
}
