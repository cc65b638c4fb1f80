//! Where a profile or a report goes.

use std::fs::{self, File, Permissions};
use std::io::{self, IsTerminal, Write};
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use anyhow::Context;
use stacktap_query::{Answer, Format};
use stacktap_viewer::Page;
use tempfile::NamedTempFile;

use crate::{process, usage};

/// Writes the whole file. It is called a second time, for a temporary file, if the first write fails.
type Content<'a> = &'a dyn Fn(&mut dyn Write) -> io::Result<()>;

pub struct Output {
    path: PathBuf,
    format: Format,
    destination: Destination,
    owner: Option<(u32, u32)>,
}

enum Destination {
    Stdout,
    /// A device or a pipe.
    Stream(File),
    /// Replaced in one step, so that a failure leaves the old file whole.
    Regular(PathBuf),
}

impl Output {
    /// The format that was given, or else that of the path's ending, or else that for standard output.
    pub fn format_of(path: &Path, given: Option<Format>, for_stdout: Format) -> anyhow::Result<Format> {
        given.or(Format::of(path)).or((path == Path::new("-")).then_some(for_stdout)).ok_or_else(|| {
            usage(format!(
                "cannot tell the format of {}: end it in .html, .folded, .pb.gz or .otlp, or give --format",
                path.display()
            ))
        })
    }

    /// Refuses now what could not be written later. `owner` is a user and a group.
    pub fn prepare(path: &Path, format: Format, owner: Option<(u32, u32)>) -> anyhow::Result<Self> {
        let (path, is_stdout) = (path.to_owned(), path == Path::new("-"));
        if is_stdout && format != Format::Folded && !format.is_table() && io::stdout().is_terminal() {
            return Err(usage(
                "this format is not for a terminal: redirect standard output, or give -o FILE".into(),
            ));
        }
        let destination = if is_stdout { Ok(Destination::Stdout) } else { Destination::open(&path, owner) };
        let destination =
            destination.map_err(|error| usage(format!("cannot write {}: {error}", path.display())))?;
        Ok(Self { path, format, destination, owner })
    }

    pub fn is_stdout(&self) -> bool {
        matches!(self.destination, Destination::Stdout)
    }

    pub fn write(self, answer: &Answer) -> anyhow::Result<()> {
        let format = self.format;
        self.write_with(&|out| answer.write(format, Page::html_of, out))
    }

    pub fn write_with(self, content: Content<'_>) -> anyhow::Result<()> {
        let written = match &self.destination {
            Destination::Stdout => {
                // Standard output and standard error may be the same stream.
                crate::standard_error::flush();
                content(&mut io::stdout().lock())
            }
            Destination::Stream(stream) => content(&mut &*stream),
            Destination::Regular(path) => self
                .replace(path, content)
                .inspect(|()| process::say(format_args!("wrote {}", self.path.display()))),
        };
        let Err(error) = written else { return Ok(()) };
        if error.kind() == io::ErrorKind::BrokenPipe {
            return Ok(());
        }
        // A recording may be hard to repeat, so it is saved in the temporary folder instead.
        let rescue =
            tempfile::Builder::new().prefix("stacktap-").suffix(self.format.ending()).tempfile().and_then(
                |file| {
                    content(&mut &file)?;
                    give(&file, self.owner)?;
                    Ok(file.keep()?.1)
                },
            );
        let instead =
            rescue.map(|path| format!(", so the profile is in {}", path.display())).unwrap_or_default();
        Err(error).with_context(|| format!("cannot write {}{instead}", self.path.display()))
    }

    fn replace(&self, path: &Path, content: Content<'_>) -> io::Result<()> {
        let file = sibling_of(path, self.owner)?;
        content(&mut &file)?;
        if let Ok(old) = fs::metadata(path) {
            file.as_file().set_permissions(old.permissions())?;
        }
        match file.persist(path) {
            // A file that is mounted on its own, as in a container, cannot be renamed over.
            Err(failure) if failure.error.kind() == io::ErrorKind::ResourceBusy => {
                content(&mut File::create(path)?)
            }
            outcome => outcome.map(drop).map_err(|failure| failure.error),
        }
    }
}

impl Destination {
    fn open(path: &Path, owner: Option<(u32, u32)>) -> io::Result<Self> {
        if path.as_os_str().as_encoded_bytes().ends_with(b"/") {
            return Err(io::ErrorKind::IsADirectory.into());
        }
        let path = match File::options().append(true).open(path) {
            // `/dev/stdout` may lead to a log file, which is not ours to replace.
            Ok(file)
                if !file.metadata()?.is_file()
                    || ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc"]
                        .iter()
                        .any(|special| path.starts_with(special)) =>
            {
                return Ok(Self::Stream(file));
            }
            Ok(_) => fs::canonicalize(path)?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => path.to_owned(),
            Err(error) => return Err(error),
        };
        // Writing one byte detects a disk that is already full.
        sibling_of(&path, owner)?.as_file().write_all(b"\n")?;
        Ok(Self::Regular(path))
    }
}

fn sibling_of(path: &Path, owner: Option<(u32, u32)>) -> io::Result<NamedTempFile> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let file = tempfile::Builder::new()
        .prefix(".stacktap-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(folder);
    // The library's message names the temporary file, which means nothing to the user.
    let file = file.map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => io::Error::other("its folder does not exist"),
        kind => kind.into(),
    })?;
    give(&file, owner)?;
    Ok(file)
}

fn give(file: &NamedTempFile, owner: Option<(u32, u32)>) -> io::Result<()> {
    owner.map_or(Ok(()), |(uid, gid)| fchown(file, Some(uid), Some(gid)))
}
