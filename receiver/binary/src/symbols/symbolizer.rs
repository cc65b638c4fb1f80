//! Names the addresses of one file from everything that is known of it.

use std::cell::Cell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use stacktap_memory::Share;
use stacktap_model::{Frame, FrameKind, Function, Line, Lines, clean_text};

use super::cache::Cache;
use super::debuginfod::Debuginfod;
use super::dwarf::Dwarf;
use super::table::{Richness, SymbolReader};
use super::{DebuginfodOptions, Demangle};
use crate::error::{Error, Result};
use crate::executable::Executable;
use crate::go::GoLines;
use crate::unwind::Functions;

/// The names of one batch. Each may be 8 KiB, twice.
const MAX_NAME_BYTES: usize = 256 << 20;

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
    /// Of the names that were made since the last call of `evict`.
    name_bytes: Cell<usize>,
}

impl Symbolizer {
    pub fn new(options: SymbolizerOptions) -> std::io::Result<Self> {
        Ok(Self {
            demangle: options.demangle,
            wants_dwarf: options.dwarf,
            cache: Cache::new(options.cache_bytes),
            debuginfod: options.debuginfod.map(Debuginfod::start).transpose()?,
            name_bytes: Cell::new(0),
        })
    }

    /// Sorts first the files that can lend their names to stripped copies.
    pub fn priority(executable: &Executable) -> impl Ord + use<> {
        let debug = executable.debug.as_ref();
        std::cmp::Reverse((
            Richness::of(executable, debug),
            [&executable.elf].into_iter().chain(debug).any(Dwarf::is_in),
        ))
    }

    /// One frame for each address, in the file's own numbering. It is fastest if they ascend.
    pub fn frames(&mut self, executable: &Executable, addresses: &[u64]) -> Vec<Frame> {
        // The parsers of DWARF and of mangled names are not ours, and their input is hostile.
        let named = catch_unwind(AssertUnwindSafe(|| self.name(executable, addresses)));
        executable
            .tolerate(named.or(Err(Error::Malformed("symbols"))))
            .ok()
            .flatten()
            .unwrap_or_else(|| Lookup::blank(executable, self.demangle).frames(addresses, &self.name_bytes))
    }

    fn name(&mut self, executable: &Executable, addresses: &[u64]) -> Vec<Frame> {
        let mut lookup = Lookup::blank(executable, self.demangle);
        // What is in the file now says nothing of the code that was sampled.
        if !executable.is_unchanged() {
            return lookup.frames(addresses, &self.name_bytes);
        }
        let downloaded = self.download_debug_file(executable);
        let debug = downloaded.as_ref().or(executable.debug.as_ref());

        lookup.go = executable.go.as_ref().map(GoLines::new);
        // A Go program has no need of a symbol table, unless its C code was sampled.
        let is_all_go =
            executable.go.as_ref().is_some_and(|go| addresses.iter().all(|&address| go.covers(address)));
        let table = (!is_all_go).then(|| self.cache.symbols(executable, debug)).flatten();
        lookup.dwarf =
            (self.wants_dwarf && !is_all_go).then(|| self.cache.dwarf(executable, debug)).flatten();
        lookup.symbols = table.as_ref().map(|table| table.reader());
        lookup.bounds = (!is_all_go)
            .then(|| executable.eh_frame().ok().flatten())
            .flatten()
            .map(|frames| frames.functions());
        lookup.frames(addresses, &self.name_bytes)
    }

    fn download_debug_file(&self, executable: &Executable) -> Option<crate::elf::Elf> {
        let files = || [&executable.elf].into_iter().chain(&executable.debug);
        let is_complete = Richness::of(executable, executable.debug.as_ref()) == Richness::Full
            && (!self.wants_dwarf || files().any(Dwarf::is_in));
        self.debuginfod.as_ref().filter(|_| !is_complete)?.debug_file(executable.build_ids().gnu.as_deref()?)
    }

    /// Frees the tables that have been idle. Call it after each batch.
    pub fn evict(&self) {
        self.name_bytes.set(0);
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

struct Lookup<'a> {
    executable: &'a Executable,
    demangle: Demangle,
    go: Option<GoLines<'a>>,
    symbols: Option<SymbolReader<'a>>,
    dwarf: Option<Arc<Dwarf>>,
    bounds: Option<Functions<'a>>,
    /// The function of the address before.
    last: Option<Enclosing>,
    /// The functions that DWARF has named, by symbol and file.
    sourced: HashMap<(Vec<u8>, Vec<u8>), Arc<Function>>,
}

#[derive(Clone)]
struct Enclosing {
    code: Range<u64>,
    kind: FrameKind,
    function: Arc<Function>,
    /// Empty if the function's name is made up.
    symbol: Arc<[u8]>,
}

impl<'a> Lookup<'a> {
    fn blank(executable: &'a Executable, demangle: Demangle) -> Self {
        Self {
            executable,
            demangle,
            go: None,
            symbols: None,
            dwarf: None,
            bounds: None,
            last: None,
            sourced: HashMap::new(),
        }
    }

    fn frames(mut self, addresses: &[u64], name_bytes: &Cell<usize>) -> Vec<Frame> {
        let (mapping, mut made) = (self.executable.mapping(), HashSet::new());
        // The encoder copies each name.
        let is_too_much = |bytes| bytes > MAX_NAME_BYTES || Share::Names.is_exceeded_by(2 * bytes);
        let mut has_names = true;
        let frame = |&address| {
            if has_names && is_too_much(name_bytes.get()) {
                (self.go, self.symbols, self.dwarf, has_names) = (None, None, None, false);
            }
            let (kind, lines) = self.lines(address);
            for Line { function, .. } in lines.iter().filter(|line| made.insert(Arc::as_ptr(&line.function)))
            {
                let bytes = function.name.len() + function.system_name.len() + function.file.len();
                name_bytes.update(|sum| sum + size_of::<Function>() + bytes);
            }
            Frame { kind, mapping: Some(Arc::clone(mapping)), address, lines }
        };
        addresses.iter().map(frame).collect()
    }

    fn tolerate<T>(&self, result: Option<Result<Option<T>>>) -> Option<T> {
        self.executable.tolerate(result?).ok()??
    }

    fn lines(&mut self, address: u64) -> (FrameKind, Lines) {
        let go_lines = self.go.as_mut().map(|go| go.lines(address));
        if let Some(lines) = self.tolerate(go_lines) {
            return (FrameKind::Go, lines);
        }
        let enclosing = match self.last.take() {
            Some(last) if last.code.contains(&address) => last,
            _ => self.enclosing(address),
        };
        let source_lines = self.dwarf.clone().map(|dwarf| self.source_lines(&dwarf, address, &enclosing));
        let lines =
            self.tolerate(source_lines).unwrap_or_else(|| Line::only(Arc::clone(&enclosing.function)));
        (self.last.insert(enclosing).kind, lines)
    }

    fn enclosing(&mut self, address: u64) -> Enclosing {
        let found = self.symbols.as_mut().map(|symbols| symbols.find(address));
        let found = self.tolerate(found).filter(|found| {
            // The next function that the unwind tables know ends a symbol that has no size.
            !found.is_guessed
                || self.bounds.as_mut().and_then(|bounds| bounds.last_start(address))
                    <= Some(found.code.start)
        });
        if let Some(found) = found {
            let (function, kind) = self.demangle.function(&found.name, found.suffix);
            return Enclosing {
                code: if found.is_guessed { address..address + 1 } else { found.code },
                kind,
                function: Arc::new(function),
                symbol: found.name.into(),
            };
        }
        // Naming it after its start keeps a nameless function in one piece in a flame graph.
        let code = self
            .bounds
            .as_mut()
            .and_then(|bounds| bounds.containing(address))
            .unwrap_or(address..address + 1);
        let function = Function::named(format!("{}+{:#x}", self.executable.mapping().file_name, code.start));
        Enclosing { code, kind: FrameKind::Native, function, symbol: Arc::default() }
    }

    fn source_lines(&mut self, dwarf: &Dwarf, address: u64, enclosing: &Enclosing) -> Result<Option<Lines>> {
        let mut found = Vec::new();
        dwarf.lines(address, |line| found.push(((line.symbol.to_vec(), line.file.to_vec()), line.number)))?;
        // The symbol table has the public name, and the same one as without DWARF.
        if let Some(((outermost, _), _)) = found.last_mut().filter(|_| !enclosing.symbol.is_empty()) {
            *outermost = enclosing.symbol.to_vec();
        }
        let is_named = found.last().is_some_and(|((outermost, _), _)| !outermost.is_empty());
        found.retain(|((symbol, _), _)| !symbol.is_empty());
        let line = |(key, number)| {
            let function = self.sourced.entry(key).or_insert_with_key(|(symbol, file)| {
                Arc::new(Function { file: clean_text(file).into(), ..self.demangle.function(symbol, "").0 })
            });
            Line { function: Arc::clone(function), number }
        };
        Ok(is_named.then(|| found.into_iter().map(line).collect()))
    }
}
