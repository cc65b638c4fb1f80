//! A file as one process has mapped it.

use std::cell::RefCell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;

use stacktap_ebpf::Mmap;
use stacktap_host::WeakRoot;

use super::code::Code;
use crate::common::procfs;

pub const VDSO: &[u8] = b"[vdso]";

/// A mapping of a file, which is opened when a sample first hits it.
pub struct MappedFile {
    pub mmap: Mmap,
    /// When it was mapped, if the agent saw that.
    pub mapped_at: Option<u64>,
    /// The process's root at the time, as far as it was known.
    pub root: WeakRoot,
    pub opened: RefCell<Option<Opened>>,
}

#[derive(Clone)]
pub struct Opened {
    pub code: Rc<Code>,
    /// From a run-time address to a frame's address, wrapping.
    pub bias: u64,
    /// For a file that could not be opened: when to try again.
    pub retry_at: Option<u64>,
    /// For a file that has been closed: when it may next be tried.
    pub next_reopening: u64,
    /// When it took the place of an earlier version of the file; else 0.
    pub replaced_at: u64,
}

impl Opened {
    pub fn at(code: Rc<Code>, bias: u64) -> Self {
        Self { code, bias, retry_at: None, next_reopening: 0, replaced_at: 0 }
    }

    /// `None` if the mapping has none of the file's code.
    pub fn new(code: Rc<Code>, mmap: &Mmap) -> Option<Self> {
        let bias = match code.executable() {
            Some(executable) => executable.bias(mmap.start..mmap.end, mmap.file_offset)?,
            None => mmap.file_offset.wrapping_sub(mmap.start),
        };
        Some(Self::at(code, bias))
    }
}

impl MappedFile {
    /// For a mapping that is not in the process table.
    pub fn unopened(mmap: Mmap) -> Self {
        Self { mmap, mapped_at: None, root: WeakRoot::default(), opened: RefCell::default() }
    }

    pub fn path(&self) -> &Path {
        Path::new(OsStr::from_bytes(procfs::without_deleted(&self.mmap.path)))
    }
}
