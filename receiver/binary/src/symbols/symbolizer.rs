//! Names the addresses of files while those are open, and remembers the names from batch to batch.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use hashbrown::HashMap;
use stacktap_memory::Share;
use stacktap_model::{Frame, Mapping};

use super::cache::{Cache, Origin, RETRY_DELAY};
use super::debuginfod::Debuginfod;
use super::dwarf::Dwarf;
use super::known::KnownNames;
use super::lookup::{Lookup, SourceFunctions};
use super::table::Strings;
use super::{DebuginfodOptions, Demangle};
use crate::debug_file;
use crate::elf::Elf;
use crate::error::{Error, Result};
use crate::executable::{Executable, FileId};
use crate::go::{GoFunctions, GoLines};

/// The bound on the names of all files together. A function may take 8 KiB for its name, and as much for its
/// mangled name.
const MAX_NAME_BYTES: usize = 256 << 20;
/// A file that was written this recently may be rewritten as soon as its process ends, before the last
/// samples are read. Its string tables are therefore copied to memory, up to this size.
const FRESH_TIME: Duration = Duration::from_secs(600);
const MAX_COPIED_STRING_BYTES: u64 = 256 << 10;

#[derive(Clone, Debug)]
pub struct SymbolizerOptions {
    pub demangle: Demangle,
    /// Files, lines and inlined frames from DWARF.
    pub dwarf: bool,
    pub cache_bytes: u64,
    pub debuginfod: Option<DebuginfodOptions>,
}

pub struct Symbolizer {
    demangle: Demangle,
    wants_dwarf: bool,
    cache: Cache,
    debuginfod: Option<Debuginfod>,
    files: HashMap<FileId, FileNames>,
    /// The sum over `files`.
    name_bytes: usize,
}

struct FileNames {
    /// The executable's. Once that is gone, nobody can ask for these names again.
    mapping: Weak<Mapping>,
    known: KnownNames,
    origin: Origin,
    downloaded: Option<Elf>,
    strings: Option<Strings>,
    go_functions: GoFunctions,
    source_functions: SourceFunctions,
    /// Addresses that could not be named for lack of memory are tried again when this entry expires.
    since: Instant,
}

impl FileNames {
    fn new(executable: &Executable, origin: Origin, downloaded: Option<Elf>) -> Self {
        let (known, strings, go_functions, source_functions) = Default::default();
        let (mapping, since) = (Arc::downgrade(executable.mapping()), Instant::now());
        Self { mapping, known, origin, downloaded, strings, go_functions, source_functions, since }
    }

    fn size_bytes(&self) -> usize {
        size_of::<Self>() + self.known.size_bytes + self.strings.as_ref().map_or(0, Strings::resident_bytes)
    }
}

fn debug_file_of<'a>(executable: &'a Executable, downloaded: Option<&'a Elf>) -> Option<&'a Elf> {
    downloaded.or(executable.borrowed.get().map(|(file, _)| file)).or(executable.debug())
}

fn file_with_dwarf<'a>(executable: &'a Executable, debug: Option<&'a Elf>) -> Option<&'a Elf> {
    [&executable.elf].into_iter().chain(debug).find(|file| Dwarf::is_in(file))
}

fn is_fresh(executable: &Executable) -> bool {
    let since = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().saturating_sub(FRESH_TIME);
    executable.stamp().is_some_and(|stamp| stamp.changed_unix_nanos > since.as_nanos() as i128)
}

/// The encoder copies each name.
fn is_too_much(name_bytes: usize) -> bool {
    name_bytes > MAX_NAME_BYTES || Share::Names.is_exceeded_by(2 * name_bytes)
}

impl Symbolizer {
    pub fn new(options: SymbolizerOptions) -> std::io::Result<Self> {
        Ok(Self {
            demangle: options.demangle,
            wants_dwarf: options.dwarf,
            cache: Cache::new(options.cache_bytes),
            debuginfod: options.debuginfod.map(Debuginfod::start).transpose()?,
            files: HashMap::new(),
            name_bytes: 0,
        })
    }

    /// Names addresses, in the file's own numbering, for a later call of [`Self::frames`]. It is
    /// fastest if they ascend.
    pub fn learn(&mut self, executable: &Executable, addresses: &[u64]) {
        let mut file = self.take(executable).unwrap_or_else(|| self.begin(executable));
        // The parsers of DWARF and of mangled names are not ours, and their input is hostile.
        let outcome = catch_unwind(AssertUnwindSafe(|| self.look_up(executable, addresses, &mut file)));
        let _ = executable.tolerate(outcome.unwrap_or(Err(Error::Malformed("symbols"))));
        self.put(executable, file);
    }

    /// One frame for each address. What has not been learnt is looked up now, if the file can still be read.
    pub fn frames(&mut self, executable: &Executable, addresses: &[u64]) -> Vec<Frame> {
        if self.files.get(&executable.id()).is_none_or(|file| file.downloaded.is_none())
            && let Some(downloaded) = self
                .download_debug_file(executable, Debuginfod::awaited_debug_file)
                .filter(|_| executable.is_unchanged())
        {
            self.take(executable);
            self.put(executable, FileNames::new(executable, Origin::Downloaded, Some(downloaded)));
        }
        self.learn(executable, addresses);
        let known = &mut self.files.get_mut(&executable.id()).expect("it has just been put back").known;
        addresses.iter().map(|&address| known.frame(address, executable.mapping())).collect()
    }

    /// Gives a stripped file the symbols of a copy that is identical apart from its symbols. Both must be
    /// open.
    pub fn lend(&mut self, lender: &Executable, stripped: &Executable) {
        let wants_dwarf = self.wants_dwarf && lender.supplement().is_none();
        let is_wanted =
            |name: &str| [".symtab", ".strtab"].contains(&name) || (wants_dwarf && Dwarf::reads(name));
        let source =
            lender.debug().filter(|_| lender.elf.section(".symtab").is_none()).unwrap_or(&lender.elf);
        if stripped.borrowed.get().is_none()
            && stripped.elf.loads_the_same_as(&lender.elf).unwrap_or(false)
            && let Ok(symbols) = source.copy_sections(is_wanted)
            && lender.is_unchanged()
            && stripped.is_unchanged()
        {
            let _ = stripped.borrowed.set(symbols);
            // The file may be closed by the time that its frames are asked for.
            let addresses = self.take(stripped).map(|file| file.known.addresses());
            self.learn(stripped, &addresses.unwrap_or_default());
        }
    }

    fn take(&mut self, executable: &Executable) -> Option<FileNames> {
        self.files.remove(&executable.id()).inspect(|file| self.name_bytes -= file.size_bytes())
    }

    fn put(&mut self, executable: &Executable, file: FileNames) {
        self.name_bytes += file.size_bytes();
        self.files.insert(executable.id(), file);
    }

    fn begin(&self, executable: &Executable) -> FileNames {
        let downloaded = self.download_debug_file(executable, Debuginfod::debug_file);
        let origin = match (&downloaded, executable.borrowed.get()) {
            (Some(_), _) => Origin::Downloaded,
            (None, Some(_)) => Origin::Borrowed,
            (None, None) => Origin::OwnDebugFile,
        };
        FileNames::new(executable, origin, downloaded)
    }

    fn look_up(&mut self, executable: &Executable, addresses: &[u64], file: &mut FileNames) -> Result<()> {
        let debug = debug_file_of(executable, file.downloaded.as_ref());
        let is_go = |address: u64| executable.go.as_ref().is_some_and(|go| go.covers(address));
        let with_dwarf = file_with_dwarf(executable, debug).filter(|_| self.wants_dwarf);
        let is_known = |address: u64| match with_dwarf.is_some() || is_go(address) {
            true => file.known.has_lines_at(address),
            false => file.known.function_at(address).is_some(),
        };
        let new: Vec<_> = addresses.iter().copied().filter(|&address| !is_known(address)).collect();
        let used_bytes = self.name_bytes + file.size_bytes();
        if new.is_empty() || is_too_much(used_bytes) {
            return Ok(());
        }

        // Once the file has changed, its content says nothing about the code that was sampled. From then on
        // reads fail, and only the tables in memory give names.
        let is_readable = executable.is_unchanged();
        // A Go program has no need of a symbol table, unless its C code was sampled.
        let is_all_go = new.iter().all(|&address| is_go(address));
        let table = (!is_all_go).then(|| self.cache.symbols(executable, debug, file.origin)).transpose()?;
        let has_room = used_bytes < MAX_NAME_BYTES.min(Share::Names.bytes()) / 16;
        let kept_bytes = if has_room && is_fresh(executable) { MAX_COPIED_STRING_BYTES } else { 0 };
        let had_strings = file.strings.is_some();
        let strings = (!is_all_go)
            .then(|| &*file.strings.get_or_insert_with(|| Strings::of(executable, debug, kept_bytes)));

        let frames = (is_readable && !is_all_go).then(|| executable.eh_frame()).transpose()?.flatten();
        let source = (with_dwarf.filter(|_| !is_all_go), executable, file.origin);
        let found = self.cache.with_dwarf(source, is_fresh(executable), |dwarf| {
            let mut lookup = Lookup {
                executable,
                demangle: self.demangle,
                go: executable.go.as_ref().map(|table| GoLines::new(table, &mut file.go_functions)),
                symbols: table.as_ref().zip(strings).map(|(table, strings)| table.reader(strings)),
                dwarf,
                bounds: frames.map(|frames| frames.functions()),
                is_readable,
                source_functions: &mut file.source_functions,
            };
            let mut found = KnownNames::default();
            for address in new {
                if !is_too_much(used_bytes + found.size_bytes) {
                    let _ = lookup.learn(address, &file.known, &mut found);
                }
            }
            found
        });
        if is_readable && !executable.is_unchanged() && executable.has_changed() {
            file.strings.take_if(|_| !had_strings);
            return self.look_up(executable, addresses, file);
        }
        file.known.absorb(found);
        Ok(())
    }

    fn download_debug_file(
        &self,
        executable: &Executable,
        get: fn(&Debuginfod, &str) -> Option<Elf>,
    ) -> Option<Elf> {
        let debuginfod = self.debuginfod.as_ref()?;
        let is_complete = executable.has_all_symbols()
            && (!self.wants_dwarf || file_with_dwarf(executable, executable.debug()).is_some());
        let file = get(debuginfod, executable.build_ids().gnu.as_deref().filter(|_| !is_complete)?)?;
        debug_file::has_layout_of(&file, &executable.elf).then_some(file)
    }

    /// Forgets the names that no frame has had for some calls, and frees the tables that have
    /// been idle. Call it after each batch.
    pub fn evict(&mut self) {
        self.files.retain(|_, file| {
            let is_in_use =
                file.mapping.strong_count() > 0 && file.known.sweep() && file.since.elapsed() < RETRY_DELAY;
            file.go_functions.retain(|_, function| Arc::strong_count(function) > 1);
            file.source_functions.retain(|_, function| Arc::strong_count(function) > 1);
            is_in_use
        });
        self.name_bytes = self.files.values().map(FileNames::size_bytes).sum();
        // The next batch needs room for its own names.
        if self.name_bytes > MAX_NAME_BYTES.min(Share::Names.bytes()) / 4 {
            (self.files, self.name_bytes) = Default::default();
        }
        self.files.shrink_to(2 * self.files.len());
        self.cache.evict();
    }

    pub fn cached_bytes(&self) -> u64 {
        self.cache.size_bytes()
    }

    pub fn table_hits(&self) -> u64 {
        self.cache.table_hits
    }

    pub fn tables_built(&self) -> u64 {
        self.cache.tables_built
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Faults;

    #[test]
    fn names_are_forgotten_with_their_executable() {
        let (demangle, cache_bytes) = (Demangle::Off, 1 << 20);
        let options = SymbolizerOptions { demangle, dwarf: false, cache_bytes, debuginfod: None };
        let mut symbolizer = Symbolizer::new(options).unwrap();
        let vdso = Executable::vdso(stacktap_host::live(), &Faults::default()).unwrap();
        let [x86, arm64] = vdso.symbols(["__vdso_clock_gettime", "__kernel_clock_gettime"]);
        symbolizer.frames(&vdso, &[x86.or(arm64).unwrap().address]);
        symbolizer.evict();
        assert_eq!(symbolizer.files.len(), 1);
        drop(vdso);
        symbolizer.evict();
        assert_eq!(symbolizer.files.len(), 0);
    }
}
