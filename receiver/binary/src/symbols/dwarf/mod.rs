//! Files, lines and inlined calls from DWARF.
//!
//! Samples hit a small part of a program. So its DWARF stays in its file, and only the units and the functions
//! that are hit get tables. A table holds offsets in place of names.

mod bytes;
mod functions;
mod lines;
mod objects;
mod spans;
mod split;
mod units;

use hashbrown::HashMap;
use stacktap_memory::Share;

use self::functions::{Calls, Functions};
use self::lines::{Lines, Place};
use self::objects::{Objects, Sections};
use self::units::Index;
use crate::elf::Elf;
use crate::error::{Error, Result};
use crate::executable::Executable;

const MAX_INLINE_DEPTH: usize = 64;

/// What is known of the DWARF of one executable. It keeps no file open.
pub(super) struct Dwarf {
    sections: Sections,
    index: Index,
    tables: Tables,
}

/// By the offset of a unit, and whether its split part was at hand. `None` remembers that it cannot be read.
struct Tables {
    units: HashMap<(usize, bool), Option<UnitTables>>,
    size_bytes: usize,
    limit_bytes: usize,
}

struct UnitTables {
    lines: Lines,
    functions: Functions,
    /// By the offset of their function.
    calls: HashMap<usize, Calls>,
}

/// A function and a place in it.
pub(super) struct SourceLine {
    pub symbol: Vec<u8>,
    pub file: Vec<u8>,
    pub number: u32,
}

/// For some look-ups in a row, while the files are open.
pub(super) struct DwarfReader<'a> {
    objects: Objects<'a>,
    tables: &'a mut Tables,
}

impl Dwarf {
    pub fn is_in(file: &Elf) -> bool {
        file.section(".debug_info").is_some() && file.section(".debug_line").is_some()
    }

    pub fn reads(section: &str) -> bool {
        objects::SECTIONS.iter().any(|id| id.name() == section)
    }

    /// `file` has the DWARF of `executable`. A fresh one may be overwritten before its last samples are named.
    pub fn open(file: &Elf, executable: &Executable, is_fresh: bool, limit_bytes: u64) -> Result<Self> {
        let limit_bytes = Share::Symbols.bytes().min(limit_bytes as usize);
        let sections = Sections::read(file, executable, is_fresh, limit_bytes)?;
        let index = Objects::new(file, executable, &sections, &Index::default())?.index(limit_bytes)?;
        let tables = Tables { units: HashMap::new(), size_bytes: 0, limit_bytes };
        Ok(Self { sections, index, tables })
    }

    /// Whether it reads a copy, to which a later write makes no difference.
    pub fn is_copied(&self) -> bool {
        self.sections.is_copied
    }

    pub fn size_bytes(&self) -> usize {
        self.sections.size_bytes() + self.index.size_bytes() + self.tables.size_bytes
    }

    pub fn reader<'a>(&'a mut self, file: &Elf, executable: &'a Executable) -> Result<DwarfReader<'a>> {
        let objects = Objects::new(file, executable, &self.sections, &self.index)?;
        Ok(DwarfReader { objects, tables: &mut self.tables })
    }
}

impl DwarfReader<'_> {
    /// The functions at `address`, the innermost first. Where only a line is known, its symbol is empty.
    pub fn lines(&mut self, address: u64) -> Result<Vec<SourceLine>> {
        self.objects.meter.begin_look_up();
        let Some(offset) = self.objects.index.unit_of_code(address) else { return Ok(Vec::new()) };
        if self.tables.size_bytes > self.tables.limit_bytes / 2 {
            (self.tables.units, self.tables.size_bytes) = Default::default();
        }
        if self.tables.units.get(&(offset, false)).is_some_and(Option::is_none) {
            return Ok(Vec::new());
        }
        let outcome = self.lines_in(offset, address).map_err(|error| self.objects.meter.cause_of(error));
        if outcome.as_ref().is_err_and(|error| !matches!(error, Error::Stalled)) {
            self.tables.units.insert((offset, false), None);
        }
        outcome
    }

    fn lines_in(&mut self, offset: usize, address: u64) -> Result<Vec<SourceLine>> {
        let (Self { objects, tables }, mut found) = (self, Vec::new());
        let (skeleton, split) = objects.unit_and_its_split_part(offset)?;
        let (key, unit) = ((offset, split.is_some()), split.as_ref().unwrap_or(&skeleton));
        if !tables.units.contains_key(&key) {
            let lines = Lines::read(&skeleton.unit, tables.limit_bytes)?;
            let functions = Functions::read(unit, tables.limit_bytes)?;
            tables.size_bytes += lines.size_bytes() + functions.size_bytes();
            tables.units.insert(key, Some(UnitTables { lines, functions, calls: HashMap::new() }));
        }
        let Some(Some(known)) = tables.units.get_mut(&key) else { return Ok(found) };
        let (row, function) = (known.lines.at(address), known.functions.at(address));
        let mut add = |entry: Option<usize>, place: Place| {
            let symbol = entry.map(|entry| objects.name(unit, entry)).transpose()?.unwrap_or_default();
            found.push(SourceLine { symbol, file: lines::path(&skeleton, place.file)?, number: place.line });
            Ok::<_, Error>(())
        };
        let mut place = row.unwrap_or(Place::UNKNOWN);
        if let Some(function) = function {
            if !known.calls.contains_key(&function) {
                let calls = Calls::read(unit, function)?;
                tables.size_bytes += calls.size_bytes();
                known.calls.insert(function, calls);
            }
            for (depth, call) in known.calls[&function].at(address).into_iter().enumerate().rev() {
                if depth + 1 < MAX_INLINE_DEPTH {
                    add(Some(call.entry), place)?;
                }
                place = call.site;
            }
        }
        if row.is_some() || function.is_some() {
            add(function, place)?;
        }
        Ok(found)
    }
}

/// For a table that a file could make grow without bound.
fn check_size<T>(table: &[T], limit_bytes: usize) -> Result<()> {
    (size_of_val(table) <= limit_bytes / 4).then_some(()).ok_or(TOO_LARGE)
}

const TOO_LARGE: Error = Error::TooLarge("for the symbol cache, its DWARF is");
