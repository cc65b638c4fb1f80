//! Opens the file behind a mapping, and never another one that has the same path or inode number.

use std::cell::Cell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;

use hashbrown::HashMap;
use stacktap_binary::{Error, Executable, Faults, OpenFile, Root, Stamp};
use stacktap_ebpf::{Clock, FileId};
use stacktap_model::clean_text;
use stacktap_runtimes::Interpreter;

use crate::address_space::{MappedFile, Opened, VDSO};
use crate::attachment::warn_once;
use crate::chunks::Chunks;
use crate::code::{Code, Source};
use crate::{SECOND, procfs};

/// A file that no process maps stays open this long, for the next run of the same program.
const KEEP_UNUSED: u64 = 30 * SECOND;
const MAX_UNUSED: usize = 256;
const RETRY_DELAY: u64 = 5 * SECOND;

struct Entry {
    code: Rc<Code>,
    last_used: Cell<u64>,
}

pub struct Files {
    by_stamp: HashMap<Stamp, Entry>,
    /// Spares each new process of a program the search. The open file keeps its inode number taken.
    by_mapping: HashMap<(FileId, Box<[u8]>), Stamp>,
    vdso: Option<Rc<Code>>,
    own_root: Option<Root>,
    clock: Clock,
    faults: Faults,
    runtimes: stacktap_runtimes::Options,
}

/// The process in which a mapping was hit.
pub struct Mapper<'a> {
    pub tid: u32,
    pub root: &'a mut dyn FnMut() -> Option<Root>,
}

impl Files {
    pub fn new(
        faults: Faults,
        clock: Clock,
        runtimes: stacktap_runtimes::Options,
        chunks: &mut Chunks,
    ) -> Self {
        let vdso = Executable::vdso(&faults).inspect_err(|error| faults.report("[vdso]", error)).ok();
        Self {
            by_stamp: HashMap::new(),
            by_mapping: HashMap::new(),
            vdso: vdso.map(|vdso| chunks.register(Arc::new(vdso), None)),
            own_root: Root::open("/").ok(),
            clock,
            faults,
            runtimes,
        }
    }

    pub fn open(&mut self, mapped: &MappedFile, mapper: Mapper<'_>, chunks: &mut Chunks, now: u64) -> Opened {
        let mmap = &mapped.mmap;
        let file_bias = mmap.file_offset.wrapping_sub(mmap.start);
        let code =
            if &*mmap.path == VDSO { self.vdso.clone() } else { self.find(mapped, mapper, chunks, now) };
        let opened = code.and_then(|code| {
            let bias = match &code.source {
                Source::Executable(executable) => executable.bias(mmap.start..mmap.end, mmap.file_offset)?,
                _ => file_bias,
            };
            Some(Opened { code, bias, retry_at: None })
        });
        opened.unwrap_or_else(|| Opened {
            code: opaque(path_of(mapped)),
            bias: file_bias,
            retry_at: Some(now + RETRY_DELAY),
        })
    }

    fn find(
        &mut self,
        mapped: &MappedFile,
        mapper: Mapper<'_>,
        chunks: &mut Chunks,
        now: u64,
    ) -> Option<Rc<Code>> {
        let key = (mapped.mmap.file, mapped.mmap.path.clone());
        if let Some(entry) = self.by_mapping.get(&key).and_then(|stamp| self.by_stamp.get(stamp))
            && matches!(&entry.code.source, Source::Executable(executable) if executable.is_unchanged())
        {
            entry.last_used.set(now);
            return Some(Rc::clone(&entry.code));
        }

        let root = (mapper.root)();
        let mut roots: Vec<_> = [&root, &mapped.root, &self.own_root].into_iter().flatten().collect();
        roots.dedup_by_key(|root| root.identity());
        let file = self.open_file(mapped, mapper.tid, &roots)?;
        let stamp = file.stamp();
        if !self.by_stamp.contains_key(&stamp) {
            let path = path_of(mapped);
            let code = match Executable::open(file, path, &roots, &self.faults) {
                Ok(executable) => {
                    let executable = Arc::new(executable);
                    let interpreter = Interpreter::recognise(&executable, &self.runtimes);
                    chunks.register(executable, interpreter.inspect_err(warn_once).ok().flatten())
                }
                Err(Error::Stalled) => return None,
                // A JIT may keep its code in a file.
                Err(Error::NotElf) => opaque(path),
                Err(error) => {
                    self.faults.report(&clean_text(path.as_os_str().as_bytes()), &error);
                    opaque(path)
                }
            };
            self.by_stamp.insert(stamp, Entry { code, last_used: Cell::new(now) });
        }
        if key.0.generation.is_some() {
            self.by_mapping.insert(key, stamp);
        }
        Some(Rc::clone(&self.by_stamp[&stamp].code))
    }

    /// The mapping itself is the surest way in, and also leads to a deleted file. It ends with the
    /// process; the path may outlast that, but may by then be another file's.
    fn open_file(&self, mapped: &MappedFile, tid: u32, roots: &[&Root]) -> Option<OpenFile> {
        let mmap = &mapped.mmap;
        let device = rustix::fs::makedev(mmap.file.device.0, mmap.file.device.1);
        let unix_offset = self.clock.unix_offset();
        let unix = |time: u64| i128::from(time.wrapping_add(unix_offset));
        // A time in the future says only that some clock is wrong.
        let is_later =
            |time| mapped.mapped_at.is_some_and(|at| unix(at) < time && time <= unix(self.clock.now()));
        let is_same = |file: &OpenFile| {
            let stamp = file.stamp();
            // overlayfs may put the number of the layer in the inode's high bits.
            let is_same_inode = match file.is_layered() {
                true => stamp.inode as u32 == mmap.file.inode as u32,
                false => (stamp.device, stamp.inode) == (device, mmap.file.inode),
            };
            is_same_inode && !is_later(file.created_unix_nanos())
        };

        let links =
            [format!("/proc/{tid}/map_files/{:x}-{:x}", mmap.start, mmap.end), format!("/proc/{tid}/exe")];
        let is_live = |link: &String| rustix::fs::readlink(link, Vec::new()).is_ok();
        let mut through_mapping =
            links.into_iter().filter(is_live).flat_map(|link| OpenFile::open(link, device));
        let mut through_path = roots.iter().flat_map(|root| root.open_file(path_of(mapped), device));
        through_mapping.find(is_same).or_else(|| {
            through_path.find(|file| is_same(file) && !is_later(file.stamp().modified_unix_nanos))
        })
    }

    /// Closes the files that have been out of use for a while, or the oldest if there are many.
    pub fn sweep(&mut self, now: u64) {
        let is_unused = |entry: &Entry| Rc::strong_count(&entry.code) == 1;
        self.by_stamp.values().filter(|entry| !is_unused(entry)).for_each(|entry| entry.last_used.set(now));
        let mut unused_since: Vec<_> = self
            .by_stamp
            .values()
            .filter(|entry| is_unused(entry))
            .map(|entry| entry.last_used.get())
            .collect();
        unused_since.sort_unstable_by(|a, b| b.cmp(a));
        let cutoff = now.saturating_sub(KEEP_UNUSED).max(unused_since.get(MAX_UNUSED).copied().unwrap_or(0));
        self.by_stamp.retain(|_, entry| !is_unused(entry) || entry.last_used.get() > cutoff);
        self.by_mapping.retain(|_, stamp| self.by_stamp.contains_key(stamp));
    }
}

fn path_of(mapped: &MappedFile) -> &Path {
    Path::new(OsStr::from_bytes(procfs::without_deleted(&mapped.mmap.path)))
}

fn opaque(path: &Path) -> Rc<Code> {
    Code::new(Source::Opaque(Arc::from(clean_text(path.file_name().unwrap_or_default().as_bytes()))))
}
