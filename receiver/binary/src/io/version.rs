//! One version of a file's content, which can be closed and opened again.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use stacktap_host::{OpenFile, Status};

use crate::error::{Error, Result};

/// Reads fail while the file is closed, and for good once it is seen to have changed.
pub(crate) struct FileVersion {
    state: Mutex<State>,
    has_changed: AtomicBool,
    has_stalled: AtomicBool,
}

struct State {
    /// The latest at which the content was still this version.
    status: Status,
    own: Option<Arc<OpenFile>>,
    /// A file that this has let go of can be read for as long as someone else holds it.
    held: Weak<OpenFile>,
}

impl FileVersion {
    pub fn new(file: OpenFile) -> Self {
        let (status, file) = (file.status(), Arc::new(file));
        let state = State { status, held: Arc::downgrade(&file), own: Some(file) };
        Self { state: Mutex::new(state), has_changed: false.into(), has_stalled: false.into() }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps the file open. `None` if it is closed.
    pub fn hold(&self) -> Option<Arc<OpenFile>> {
        self.state().held.upgrade()
    }

    pub fn release(&self) {
        // Closing may take long, so not under the lock.
        let file = self.state().own.take();
        drop(file);
    }

    /// Returns false if `file` is another one, or has other content by now.
    pub fn reopen(&self, file: OpenFile) -> bool {
        let (known, status) = (self.state().status.stamp, file.status());
        let is_same =
            (known.device, known.inode) == (status.stamp.device, status.stamp.inode) && self.accepts(status);
        if is_same {
            let (file, mut state) = (Arc::new(file), self.state());
            state.held = Arc::downgrade(&file);
            let former = state.own.replace(file);
            drop((state, former));
        }
        is_same
    }

    /// Looks at the file. False if it is closed.
    pub fn is_unchanged(&self) -> bool {
        self.hold().and_then(|file| file.present_status()).is_some_and(|status| self.accepts(status))
    }

    /// As far as anyone has looked.
    pub fn has_changed(&self) -> bool {
        self.has_changed.load(Ordering::Relaxed)
    }

    fn accepts(&self, status: Status) -> bool {
        let known = &mut self.state().status;
        if known.stamp == status.stamp || known.differs_harmlessly_from(&status) {
            *known = status;
        } else {
            self.has_changed.store(true, Ordering::Relaxed);
        }
        !self.has_changed()
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        let file = self.hold().filter(|_| !self.has_changed()).ok_or(Error::Stalled)?;
        file.read_at(offset, out).map_err(Error::from).inspect_err(|error| {
            self.has_stalled.fetch_or(matches!(error, Error::Stalled), Ordering::Relaxed);
        })
    }

    /// Whether a read has ever been given up.
    pub fn has_stalled(&self) -> bool {
        self.has_stalled.load(Ordering::Relaxed)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::os::unix::fs::FileExt;

    use super::*;

    fn written() -> (tempfile::NamedTempFile, FileVersion) {
        let temporary = tempfile::NamedTempFile::new().unwrap();
        fs::write(&temporary, [7; 9000]).unwrap();
        let version = FileVersion::new(OpenFile::open(stacktap_host::live(), temporary.path(), 0).unwrap());
        (temporary, version)
    }

    fn is_readable(version: &FileVersion) -> bool {
        version.read_at(8000, &mut [0; 1000]).is_ok()
    }

    #[test]
    fn a_file_is_open_while_anyone_holds_it_and_only_itself_reopens_it() {
        let ((temporary, version), (other, _)) = (written(), written());
        let hold = version.hold();
        version.release();
        assert!(is_readable(&version));
        drop(hold);
        assert!(
            !is_readable(&version)
                && !version.reopen(OpenFile::open(stacktap_host::live(), other.path(), 0).unwrap())
        );
        assert!(version.reopen(OpenFile::open(stacktap_host::live(), temporary.path(), 0).unwrap()));
        drop(temporary);
        assert!(version.is_unchanged() && is_readable(&version));
    }

    #[test]
    fn a_file_that_shrinks_gives_an_error() {
        let (temporary, version) = written();
        temporary.as_file().set_len(100).unwrap();
        assert!(!is_readable(&version) && !version.is_unchanged());
    }

    #[test]
    fn a_write_that_keeps_size_and_time_is_seen() {
        let (temporary, version) = written();
        let (file, opened) = (temporary.as_file(), version.hold().unwrap());
        let modified = file.metadata().unwrap().modified().unwrap();
        // The clock of files may take a tick to move.
        while opened.is_unchanged() {
            file.write_all_at(&[8], 4500).unwrap();
            file.set_modified(modified).unwrap();
        }
        assert!(!version.is_unchanged() && !is_readable(&version));
    }
}
