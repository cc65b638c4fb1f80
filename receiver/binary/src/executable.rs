use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use stacktap_model::{BuildIds, Mapping, clean_text};

use crate::elf::Elf;
use crate::error::{Error, Faults, Result};
use crate::go::GoTable;
use crate::io::{OpenFile, Region, Root};
use crate::unwind::CallFrames;
use crate::{debug_file, identity};

/// Offsets within the code are kept in 32 bits.
const MAX_CODE_BYTES: u64 = 2 << 30;
const MAX_HASHED_BYTES: u64 = 2 << 30;

/// An executable or a shared library. Holds its headers and its open file, and little else.
pub struct Executable {
    pub(crate) elf: Elf,
    /// The separate debug file.
    pub(crate) debug: Option<Elf>,
    /// The DWARF that `dwz` has moved out, to share it with other files.
    pub(crate) supplement: Option<Elf>,
    pub(crate) go: Option<GoTable>,
    pub(crate) path: String,
    /// Code that no table describes, and that is known to keep frame pointers.
    pub(crate) framed_code: OnceLock<Range<u64>>,
    mapping: Arc<Mapping>,
    eh_frame: OnceLock<Option<CallFrames>>,
    debug_frame: OnceLock<Option<CallFrames>>,
    cache_key: OnceLock<Option<String>>,
    faults: Faults,
    has_reported: AtomicBool,
}

impl Executable {
    /// `path` is the file's path in the first of `roots`. A debug file is sought in each.
    pub fn open(file: OpenFile, path: &Path, roots: &[&Root], faults: &Faults) -> Result<Self> {
        let device = file.stamp().device;
        let mut executable = Self::parse(file.into(), path, faults)?;
        if executable.elf.section(".symtab").is_none() || executable.elf.section(".debug_info").is_none() {
            let gnu_id = executable.build_ids().gnu.as_deref();
            executable.debug = debug_file::find(&executable.elf, path, gnu_id, roots, device);
        }
        executable.supplement =
            debug_file::supplement(executable.debug.as_ref().unwrap_or(&executable.elf), path, roots, device);
        Ok(executable)
    }

    /// The vDSO, which is the same in every 64-bit process, from the agent's own memory.
    pub fn vdso(faults: &Faults) -> Result<Self> {
        let maps = std::fs::read("/proc/self/maps")?;
        let maps = String::from_utf8_lossy(&maps);
        let range = maps.lines().find(|line| line.ends_with("[vdso]")).and_then(|line| {
            let (start, end) = line.split_once(' ')?.0.split_once('-')?;
            Some(u64::from_str_radix(start, 16).ok()?..u64::from_str_radix(end, 16).ok()?)
        });
        let range = range.ok_or(Error::Malformed("vDSO: the kernel maps none"))?;
        let mut image = vec![0; (range.end - range.start) as usize];
        std::fs::File::open("/proc/self/mem")?.read_exact_at(&mut image, range.start)?;
        Self::parse(image.into(), Path::new("[vdso]"), faults)
    }

    pub(crate) fn parse(data: Region, path: &Path, faults: &Faults) -> Result<Self> {
        let mut elf = Elf::parse(data)?;
        let first = elf.code_segments().min_by_key(|segment| segment.addresses.start);
        let (start, file_offset) = first.map_or((0, 0), |segment| (segment.addresses.start, segment.offset));
        let limit = elf.code_segments().map(|segment| segment.addresses.end).max().unwrap_or(0);
        if !(1..=MAX_CODE_BYTES).contains(&(limit - start)) {
            return Err(Error::Malformed("code segments"));
        }

        let sections = elf.load_sections();
        let mut build_ids =
            BuildIds { htlhash: Some(identity::head_tail_hash(&elf.data)?), ..BuildIds::default() };
        let notes = identity::read_notes(&elf, &mut build_ids);
        let go = GoTable::find(&elf);
        let file_name = clean_text(path.file_name().unwrap_or(path.as_os_str()).as_bytes());
        let mut executable = Self {
            elf,
            debug: None,
            supplement: None,
            go: None,
            path: clean_text(path.as_os_str().as_bytes()),
            mapping: Arc::new(Mapping { file_name, start, limit, file_offset, build_ids }),
            framed_code: OnceLock::new(),
            eh_frame: OnceLock::new(),
            debug_frame: OnceLock::new(),
            cache_key: OnceLock::new(),
            faults: faults.clone(),
            has_reported: AtomicBool::new(false),
        };
        executable.tolerate(sections.and(notes))?;
        executable.go = executable.tolerate(go)?.flatten();
        Ok(executable)
    }

    pub fn mapping(&self) -> &Arc<Mapping> {
        &self.mapping
    }

    pub fn build_ids(&self) -> &BuildIds {
        &self.mapping.build_ids
    }

    /// The addresses, in the file's own numbering, that hold all its code.
    pub fn code(&self) -> Range<u64> {
        self.mapping.start..self.mapping.limit
    }

    /// False once the file has been written to or truncated.
    pub fn is_unchanged(&self) -> bool {
        // `touch` changes nothing, and the first page, which is hashed, holds the build id.
        let ids = self.build_ids();
        let is_same_build =
            || ids.gnu.is_some() && identity::head_tail_hash(&self.elf.data).ok() == ids.htlhash;
        self.elf.data.is_unchanged() || is_same_build()
    }

    /// What to add (wrapping) to a run-time address in this mapping for the file's own address.
    pub fn bias(&self, mapped: Range<u64>, file_offset: u64) -> Option<u64> {
        let mapped_end = file_offset.checked_add(mapped.end - mapped.start)?;
        let overlap = |segment: &&crate::elf::Segment| {
            let end = segment.offset + (segment.addresses.end - segment.addresses.start);
            end.min(mapped_end).saturating_sub(segment.offset.max(file_offset))
        };
        let segment = self.elf.code_segments().filter(|segment| overlap(segment) > 0).max_by_key(overlap)?;
        Some(
            segment
                .addresses
                .start
                .wrapping_sub(segment.offset)
                .wrapping_add(file_offset)
                .wrapping_sub(mapped.start),
        )
    }

    /// What symbol tables are cached by. A stripped copy has the same key as its original.
    pub(crate) fn cache_key(&self) -> Option<&str> {
        let key = || match &self.build_ids().gnu {
            // Some build systems give every file the same id.
            Some(id) => Some(format!("{id} {}", identity::code_hash(&self.elf).ok()?)),
            None => (self.elf.data.len() <= MAX_HASHED_BYTES)
                .then(|| identity::content_hash(&self.elf.data).ok())?,
        };
        self.cache_key.get_or_init(key).as_deref()
    }

    pub(crate) fn eh_frame(&self) -> Result<Option<&CallFrames>> {
        self.load_once(&self.eh_frame, || CallFrames::eh_frame(&self.elf))
    }

    pub(crate) fn debug_frame(&self) -> Result<Option<&CallFrames>> {
        // Go's linker writes a large one, which says nothing that the Go table does not.
        let mut files = [&self.elf].into_iter().chain(&self.debug).filter(|_| self.go.is_none());
        let file = files.find(|file| file.section(".debug_frame").is_some());
        self.load_once(&self.debug_frame, || {
            file.map_or(Ok(None), |file| CallFrames::debug_frame(file, self.code()))
        })
    }

    fn load_once<'a, T>(
        &self,
        cell: &'a OnceLock<Option<T>>,
        load: impl FnOnce() -> Result<Option<T>>,
    ) -> Result<Option<&'a T>> {
        if cell.get().is_none() {
            let _ = cell.set(self.tolerate(load())?.flatten());
        }
        Ok(cell.get().and_then(Option::as_ref))
    }

    /// Counts the file's first error and carries on. Only a stall is passed up: it may pass.
    pub(crate) fn tolerate<T>(&self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Ok(value) => Ok(Some(value)),
            Err(Error::Stalled) => Err(Error::Stalled),
            Err(error) => {
                if !self.has_reported.swap(true, Ordering::Relaxed) {
                    self.faults.report(&self.path, &error);
                }
                Ok(None)
            }
        }
    }
}
