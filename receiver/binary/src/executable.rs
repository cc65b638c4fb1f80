use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use stacktap_host::{Host, OpenFile, Root, Stamp, WeakRoot};
use stacktap_memory::Share;
use stacktap_model::{BuildIds, Mapping, clean_text};

use crate::debug_file::{self, DebugFile};
use crate::elf::Elf;
use crate::error::{Error, Faults, Result};
use crate::go::GoTable;
use crate::identity;
use crate::io::{Allowance, FileVersion, Region};
use crate::symbols::TableKey;
use crate::unwind::CallFrames;

/// Offsets within the code are kept in 32 bits.
const MAX_CODE_BYTES: u64 = 2 << 30;

/// Stands for one version of one file's content, and is never used again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct FileId(u64);

/// Keeps an executable's files open, and those of its split DWARF within reach.
pub struct Hold {
    _files: [Option<Arc<OpenFile>>; 3],
    _roots: Vec<Root>,
}

/// One version of an executable or a shared library. Holds its headers and little else. Its files
/// are open from the start, and can be released and opened again.
pub struct Executable {
    id: FileId,
    pub(crate) elf: Elf,
    /// The separate debug file.
    debug: Option<DebugFile>,
    /// The DWARF that `dwz` has moved out, to share it with other files.
    supplement: Option<DebugFile>,
    /// Where the files of split DWARF are sought, for as long as a process has that root.
    roots: Vec<WeakRoot>,
    /// The symbols of another copy of this file that is not stripped.
    pub(crate) borrowed: OnceLock<(Elf, Allowance)>,
    pub(crate) table_key: Mutex<TableKey>,
    /// The file's metadata when it was opened. `None` for the vDSO.
    stamp: Option<Stamp>,
    pub(crate) go: Option<GoTable>,
    /// Code that no table describes, and that is known to keep frame pointers.
    pub(crate) framed_code: OnceLock<Range<u64>>,
    /// Code that no table describes, and that is known to have no caller.
    pub(crate) root_code: OnceLock<Range<u64>>,
    mapping: Arc<Mapping>,
    eh_frame: OnceLock<Option<CallFrames>>,
    debug_frame: OnceLock<Option<CallFrames>>,
    faults: Faults,
    has_reported: AtomicBool,
}

impl Executable {
    /// `path` is the file's path in the first of `roots`. A debug file is sought in each.
    pub fn open(file: OpenFile, path: &Path, roots: &[&Root], faults: &Faults) -> Result<Self> {
        let stamp = file.stamp();
        let data = Region::from(file);
        // A stalled read is reported as a stall, since it would otherwise look like a damaged file.
        let stall = || data.file().is_some_and(FileVersion::has_stalled).then_some(Error::Stalled);
        let parsed = Self::parse(data.clone(), path, faults).map_err(|error| stall().unwrap_or(error))?;
        let mut executable =
            Self { stamp: Some(stamp), roots: roots.iter().map(|root| root.downgrade()).collect(), ..parsed };
        if executable.elf.section(".symtab").is_none() || executable.elf.section(".debug_info").is_none() {
            let gnu_id = executable.build_ids().gnu.as_deref();
            executable.debug =
                debug_file::find(&executable.elf, path, gnu_id, roots, stamp.modified_unix_nanos);
        }
        executable.supplement =
            debug_file::supplement(executable.debug().unwrap_or(&executable.elf), path, roots);
        Ok(executable)
    }

    pub fn vdso(host: Host, faults: &Faults) -> Result<Self> {
        Self::parse(host.vdso()?.into(), Path::new("[vdso]"), faults)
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
        let path = clean_text(path.as_os_str().as_bytes());
        static IDS: AtomicU64 = AtomicU64::new(0);
        let mut executable = Self {
            id: FileId(IDS.fetch_add(1, Ordering::Relaxed)),
            borrowed: OnceLock::new(),
            table_key: Mutex::default(),
            stamp: None,
            elf,
            debug: None,
            supplement: None,
            roots: Vec::new(),
            go: None,
            mapping: Arc::new(Mapping { file_name, path, start, limit, file_offset, build_ids }),
            framed_code: OnceLock::new(),
            root_code: OnceLock::new(),
            eh_frame: OnceLock::new(),
            debug_frame: OnceLock::new(),
            faults: faults.clone(),
            has_reported: AtomicBool::new(false),
        };
        executable.tolerate(sections.and(notes))?;
        executable.go = executable.tolerate(go)?.flatten();
        Ok(executable)
    }

    pub fn id(&self) -> FileId {
        self.id
    }

    pub fn stamp(&self) -> Option<Stamp> {
        self.stamp
    }

    pub(crate) fn debug(&self) -> Option<&Elf> {
        self.debug.as_ref().map(|debug| &debug.elf)
    }

    pub(crate) fn supplement(&self) -> Option<&Elf> {
        self.supplement.as_ref().map(|supplement| &supplement.elf)
    }

    /// The first ELF file with one of these paths in its roots.
    pub(crate) fn neighbour(&self, paths: &[PathBuf]) -> Option<Elf> {
        let roots: Vec<_> = self.roots.iter().filter_map(WeakRoot::upgrade).collect();
        let roots: Vec<_> = roots.iter().collect();
        debug_file::open_each(paths, &roots).find_map(|(file, _)| Elf::parse_with_sections(file.into()).ok())
    }

    /// Whether it or its debug file has a `.symtab`.
    pub fn has_all_symbols(&self) -> bool {
        [&self.elf].into_iter().chain(self.debug()).any(|file| file.section(".symtab").is_some())
    }

    /// Whether its unwind rows may come from another file than itself.
    pub fn has_rows_in_debug_file(&self) -> bool {
        self.debug().is_some_and(|debug| debug.section(".debug_frame").is_some())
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

    fn versions(&self) -> [Option<&FileVersion>; 3] {
        [Some(&self.elf), self.debug(), self.supplement()].map(|elf| elf?.data.file())
    }

    /// Checks that none of its files has been written to. Once one has, nothing more is read from it. Also
    /// returns false while the executable is closed.
    pub fn is_unchanged(&self) -> bool {
        let [own, others @ ..] = self.versions();
        others.into_iter().flatten().for_each(|other| _ = other.is_unchanged());
        own.is_none_or(FileVersion::is_unchanged) && !self.has_changed()
    }

    /// Whether it is open, and not even its mode or its links have changed since it was first read.
    pub fn is_untouched(&self) -> bool {
        self.elf
            .data
            .file()
            .and_then(|version| version.hold()?.present_status())
            .is_some_and(|status| Some(status.stamp) == self.stamp)
            && !self.has_changed()
    }

    /// Whether each of its files is still linked on the mount of one of these roots. With `debug_files_only`,
    /// the executable itself is not checked.
    pub fn lies_in(&self, roots: &[&Root], debug_files_only: bool) -> bool {
        let files =
            self.versions().into_iter().skip(debug_files_only.into()).flatten().filter_map(FileVersion::hold);
        files.into_iter().all(|file| {
            roots.iter().any(|root| root.shares_mount_with(&file))
                && file.present_status().is_some_and(|status| status.links > 0)
        })
    }

    /// Whether a read has stalled, so that what is known about the file may be incomplete.
    pub fn has_stalled(&self) -> bool {
        self.elf.data.file().is_some_and(FileVersion::has_stalled)
    }

    /// Whether an earlier check found a change. This does not look at the files again.
    pub fn has_changed(&self) -> bool {
        self.versions().into_iter().flatten().any(FileVersion::has_changed)
    }

    pub fn hold(&self) -> Hold {
        // The skeletons of split units have their addresses in this section.
        let may_be_split = self.debug().unwrap_or(&self.elf).section(".debug_addr").is_some();
        let roots = self.roots.iter().filter(|_| may_be_split).filter_map(WeakRoot::upgrade);
        Hold { _files: self.versions().map(|version| version?.hold()), _roots: roots.collect() }
    }

    /// Closes its files, as soon as nothing holds them.
    pub fn release(&self) {
        self.versions().into_iter().flatten().for_each(FileVersion::release);
    }

    /// Returns false if `file` is not this version, or a debug file is no longer in `roots`.
    pub fn reopen(&self, file: OpenFile, roots: &[&Root]) -> bool {
        let is_open = self.elf.data.file().is_some_and(|version| version.reopen(file))
            && self.debug.iter().chain(&self.supplement).all(|debug| debug.reopen(roots));
        if !is_open {
            self.release();
        }
        is_open
    }

    /// Returns the number that turns a run-time address in this mapping into the file's own address, by
    /// wrapping addition.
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

    /// Whether this offset lies after all its segments, where a program may carry other files.
    pub fn is_appended(&self, file_offset: u64) -> bool {
        let ends_before = |segment: &crate::elf::Segment| {
            segment.offset.saturating_add(segment.addresses.end - segment.addresses.start) <= file_offset
        };
        self.elf.segments.iter().all(ends_before) && file_offset < self.elf.data.len()
    }

    pub(crate) fn eh_frame(&self) -> Result<Option<&CallFrames>> {
        self.load_once(&self.eh_frame, || CallFrames::eh_frame(&self.elf))
    }

    pub(crate) fn debug_frame(&self) -> Result<Option<&CallFrames>> {
        // A Go program is skipped: its linker writes a large section that adds nothing to the Go table.
        let mut files = [&self.elf].into_iter().chain(self.debug()).filter(|_| self.go.is_none());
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
            let (before, loaded) = (Share::FileContents.sheddings(), self.tolerate(load())?.flatten());
            // If it failed for lack of memory, the result is not stored, so that it is tried again.
            if loaded.is_none() && Share::FileContents.sheddings() != before {
                return Ok(None);
            }
            let _ = cell.set(loaded);
        }
        Ok(cell.get().and_then(Option::as_ref))
    }

    /// Counts the file's first error and carries on. Only a stall is returned as an error, since a later try
    /// may succeed.
    pub(crate) fn tolerate<T>(&self, result: Result<T>) -> Result<Option<T>> {
        match result {
            Ok(value) => Ok(Some(value)),
            Err(Error::Stalled) => Err(Error::Stalled),
            Err(error) => {
                if !self.has_reported.swap(true, Ordering::Relaxed) {
                    self.faults.report(self.path(), &error);
                }
                Ok(None)
            }
        }
    }
}
