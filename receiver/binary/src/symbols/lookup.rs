//! Finds the function and the lines at an address, in the tables of one file.

use std::sync::Arc;

use hashbrown::HashMap;
use stacktap_model::{FrameKind, Function, Line, Lines, clean_text};

use super::Demangle;
use super::dwarf::{DwarfReader, SourceLine};
use super::known::{Enclosing, KnownNames};
use super::table::SymbolReader;
use crate::error::Result;
use crate::executable::Executable;
use crate::go::GoLines;
use crate::unwind::Functions;

/// The functions that DWARF has named, by symbol and file.
pub(super) type SourceFunctions = HashMap<(Vec<u8>, Vec<u8>), Arc<Function>>;

pub(super) struct Lookup<'a, 'd> {
    pub executable: &'a Executable,
    pub demangle: Demangle,
    pub go: Option<GoLines<'a>>,
    pub symbols: Option<SymbolReader<'a>>,
    pub dwarf: Option<DwarfReader<'d>>,
    /// `None` if the file has no unwind tables, or cannot be read.
    pub bounds: Option<Functions<'a>>,
    pub is_readable: bool,
    pub source_functions: &'a mut SourceFunctions,
}

impl Lookup<'_, '_> {
    /// Adds to `found` what `known` lacks. The only error is a file that cannot be read for now.
    pub fn learn(&mut self, address: u64, known: &KnownNames, found: &mut KnownNames) -> Result<()> {
        let enclosing = known.function_at(address).or(found.function_at(address)).cloned();
        let go_lines = self.go.as_mut().map(|go| go.lines(address));
        if let Some((lines, code)) = self.tolerate(go_lines)? {
            if let (None, Some(outermost)) = (enclosing, lines.last()) {
                let function = Arc::clone(&outermost.function);
                found.add_function(Enclosing { code, kind: FrameKind::Go, function, has_symbol: true });
            }
            found.add_lines(address, lines);
            return Ok(());
        }
        let enclosing = match enclosing {
            Some(enclosing) => enclosing,
            None => self.enclosing(address).inspect(|enclosing| found.add_function(enclosing.clone()))?,
        };
        if let Some(lines) = self.dwarf.as_mut().map(|dwarf| dwarf.lines(address)) {
            let lines = lines.map(|lines| self.source_lines(lines, &enclosing));
            found.add_lines(address, self.tolerate(Some(lines))?.unwrap_or(Line::only(enclosing.function)));
        }
        Ok(())
    }

    fn tolerate<T>(&self, result: Option<Result<Option<T>>>) -> Result<Option<T>> {
        Ok(self.executable.tolerate(result.unwrap_or(Ok(None)))?.flatten())
    }

    fn enclosing(&mut self, address: u64) -> Result<Enclosing> {
        let found = self.symbols.as_mut().map(|symbols| symbols.find(address));
        let found = self.tolerate(found)?.filter(|found| {
            // A symbol that has no size ends where the unwind tables say that the next function starts.
            let last_start = |bounds: &mut Functions<'_>| bounds.last_start(address);
            !found.is_guessed
                || (self.is_readable && self.bounds.as_mut().and_then(last_start) <= Some(found.code.start))
        });
        let Some(found) = found else {
            let code = self.bounds.as_mut().and_then(|bounds| bounds.containing(address));
            return Ok(Enclosing::nameless(self.executable.mapping(), code.unwrap_or(address..address + 1)));
        };
        let (function, kind) = self.demangle.function(&found.name, found.suffix);
        let code = if found.is_guessed { address..address + 1 } else { found.code };
        Ok(Enclosing { code, kind, function: Arc::new(function), has_symbol: true })
    }

    fn source_lines(&mut self, lines: Vec<SourceLine>, enclosing: &Enclosing) -> Option<Lines> {
        let mut found = Vec::from_iter(lines.into_iter().map(|line| ((line.symbol, line.file), line.number)));
        // The symbol table's name is preferred: it is the public one, and the same as when DWARF is off.
        if let Some(((outermost, _), _)) = found.last_mut().filter(|_| enclosing.has_symbol) {
            let Function { name, system_name, .. } = &*enclosing.function;
            *outermost = if system_name.is_empty() { name } else { system_name }.as_bytes().into();
        }
        let is_named = found.last().is_some_and(|((outermost, _), _)| !outermost.is_empty());
        found.retain(|((symbol, _), _)| !symbol.is_empty());
        let line = |(key, number)| {
            let function = self.source_functions.entry(key).or_insert_with_key(|(symbol, file)| {
                Arc::new(Function { file: clean_text(file).into(), ..self.demangle.function(symbol, "").0 })
            });
            Line { function: Arc::clone(function), number }
        };
        is_named.then(|| found.into_iter().map(line).collect())
    }
}
