//! Look-ups of single symbols and addresses in a file, which need no table to be built.

use std::ops::Range;

use memchr::memmem::Finder;
use object::LittleEndian as LE;
use object::elf::{self, Rela64, Sym64};

use crate::error::Result;
use crate::executable::Executable;
use crate::io::{Reader, Region};

/// Larger string tables are not searched.
const MAX_STRING_BYTES: u64 = 64 << 20;
const MAX_RELOCATION_BYTES: u64 = 256 << 20;
const BLOCK_BYTES: u64 = 48 << 10;
/// A name can also match the end of longer names. This bounds the number of matches.
const MAX_PLACES: usize = 256;
const MAX_PREFIXED: usize = 4096;
const MAX_REST_BYTES: usize = 256;

/// In the file's own numbering.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Symbol {
    pub address: u64,
    pub size: u64,
}

impl Symbol {
    pub fn addresses(self) -> Range<u64> {
        self.address..self.address.saturating_add(self.size)
    }
}

impl Executable {
    /// The definitions of these names, exported or not.
    pub fn symbols<const N: usize>(&self, names: [&str; N]) -> [Option<Symbol>; N] {
        let found = self.symbols_among(&names);
        std::array::from_fn(|index| found[index])
    }

    pub fn symbols_among(&self, names: &[&str]) -> Vec<Option<Symbol>> {
        let mut found = vec![None; names.len()];
        for tables in [[".dynsym", ".dynstr"], [".symtab", ".strtab"]] {
            if found.contains(&None) {
                let _ = self.tolerate(self.search(tables, names, &mut found));
            }
        }
        found
    }

    fn search(&self, tables: [&str; 2], names: &[&str], found: &mut [Option<Symbol>]) -> Result<()> {
        self.each_entry(tables, names, |name, _, definition| found[name] = found[name].or(definition))
    }

    /// The name's index among the dynamic symbols, and its value if this file defines it.
    pub(crate) fn dynamic_symbol(&self, name: &str) -> Result<Option<(u32, Option<u64>)>> {
        let mut found = None;
        self.each_entry([".dynsym", ".dynstr"], &[name], |_, index, definition| {
            found.get_or_insert((index, definition.map(|symbol| symbol.address)));
        })?;
        Ok(found)
    }

    /// Visits the entries with these names: which name, the entry's index, and what it defines.
    fn each_entry(
        &self,
        tables: [&str; 2],
        names: &[&str],
        mut visit: impl FnMut(usize, u32, Option<Symbol>),
    ) -> Result<()> {
        let Some((symbols, strings)) = self.symbol_table(tables)? else { return Ok(()) };
        let needles: Vec<_> = names.iter().map(|name| format!("{name}\0")).collect();
        let places = places_of(&needles, &strings, MAX_PLACES)?;
        for_each_at(&symbols, &places, |(_, name), index, definition| visit(name, index, definition))
    }

    pub(crate) fn for_each_relocation(&self, mut visit: impl FnMut(Rela64<LE>)) -> Result<()> {
        for section in [".rela.dyn", ".rela.plt"].into_iter().filter_map(|name| self.elf.section(name)) {
            let data = self.elf.raw_data(section)?;
            data.slice(0, data.len().min(MAX_RELOCATION_BYTES))?.for_each(&mut visit)?;
        }
        Ok(())
    }

    /// The symbols and their names.
    fn symbol_table(&self, tables: [&str; 2]) -> Result<Option<(Region, Region)>> {
        let [Some(symbols), Some(strings)] = tables.map(|name| self.elf.section(name)) else {
            return Ok(None);
        };
        let (symbols, strings) = (self.elf.raw_data(symbols)?, self.elf.raw_data(strings)?);
        Ok((strings.len().max(symbols.len()) <= MAX_STRING_BYTES).then_some((symbols, strings)))
    }

    /// The exported symbols whose names start like this, with the rest of their names.
    pub fn exported_with_prefix(&self, prefix: &str) -> Vec<(String, Symbol)> {
        let mut found = Vec::new();
        let _ = self.tolerate(self.search_exported(prefix, &mut found));
        found
    }

    fn search_exported(&self, prefix: &str, found: &mut Vec<(String, Symbol)>) -> Result<()> {
        let Some((symbols, strings)) = self.symbol_table([".dynsym", ".dynstr"])? else { return Ok(()) };
        let (places, mut entries) = (places_of(&[prefix.into()], &strings, MAX_PREFIXED)?, Vec::new());
        for_each_at(&symbols, &places, |(place, _), _, definition| {
            entries.extend(definition.filter(|_| entries.len() < MAX_PREFIXED).map(|symbol| (place, symbol)));
        })?;
        entries.sort_unstable_by_key(|&(place, _)| place);
        let mut reader = Reader::new(&strings);
        for (place, symbol) in entries {
            let rest = reader.string(u64::from(place) + prefix.len() as u64)?;
            found.push((String::from_utf8_lossy(&rest[..rest.len().min(MAX_REST_BYTES)]).into(), symbol));
        }
        Ok(())
    }

    /// The bytes that the file puts at these addresses, as far as one segment has them.
    pub fn bytes_at(&self, address: u64, length: usize) -> Option<Vec<u8>> {
        let data = self.elf.data_at(address).ok()?;
        let mut bytes = vec![0; data.len().min(length as u64) as usize];
        data.read_at(0, &mut bytes).ok().map(|()| bytes)
    }

    /// The address of a constant that begins with these bytes. It is sought from the last constant backwards.
    pub fn find_constant(&self, start: &[u8]) -> Option<u64> {
        let finder = Finder::new(start);
        let segments = self.elf.segments.iter().filter(|segment| segment.kind == elf::PT_LOAD);
        let blocks = segments.rev().filter(|segment| !segment.is_writable).flat_map(|segment| {
            let Range { start, end } = segment.addresses;
            (0..end.saturating_sub(start).div_ceil(BLOCK_BYTES))
                .rev()
                .map(move |index| start + index * BLOCK_BYTES)
        });
        blocks.take((MAX_STRING_BYTES / BLOCK_BYTES) as usize).find_map(|address| {
            let block = self.bytes_at(address, BLOCK_BYTES as usize + start.len())?;
            address.checked_add(finder.find(&block)? as u64)
        })
    }

    /// The address ranges of the variables that have an initial value.
    pub fn initialised_data(&self) -> impl Iterator<Item = Range<u64>> {
        self.elf
            .segments
            .iter()
            .filter(|segment| segment.is_writable)
            .map(|segment| segment.addresses.clone())
    }

    /// The function, or separately placed part of one, that each address is in. Needs no symbols.
    pub fn functions_at(&self, addresses: impl IntoIterator<Item = u64>) -> Vec<Option<Range<u64>>> {
        let mut functions = self.eh_frame().ok().flatten().map(|frames| frames.functions());
        addresses.into_iter().map(|address| functions.as_mut()?.containing(address)).collect()
    }

    /// For a program that ships with generated code. Finds the longest range that has no unwind information,
    /// and from then on unwinds through it by frame pointers alone.
    pub fn trust_frame_pointers_in_widest_gap(&self) -> Option<Range<u64>> {
        let gap = self.eh_frame().ok()??.functions().widest_gap()?;
        Some(self.framed_code.get_or_init(|| gap).clone())
    }

    /// For the code with which the stack of a coroutine begins. From then on a walk ends there.
    pub fn end_walks_in(&self, code: Range<u64>) {
        self.root_code.get_or_init(|| code);
    }

    pub fn is_go(&self) -> bool {
        self.go.is_some()
    }

    pub fn path(&self) -> &str {
        &self.mapping().path
    }
}

/// Visits the entries whose names are at these places: the place, the entry's index, and what it defines.
fn for_each_at(
    symbols: &Region,
    places: &[(u32, usize)],
    mut visit: impl FnMut((u32, usize), u32, Option<Symbol>),
) -> Result<()> {
    if places.is_empty() {
        return Ok(());
    }
    let mut index = 0;
    symbols.for_each(|entry: Sym64<LE>| {
        if let Ok(place) = places.binary_search_by_key(&entry.st_name.get(LE), |&(place, _)| place) {
            let symbol = Symbol { address: entry.st_value.get(LE), size: entry.st_size.get(LE) };
            let is_defined = (1..elf::SHN_LORESERVE).contains(&entry.st_shndx.get(LE));
            visit(places[place], index, is_defined.then_some(symbol));
        }
        index += 1;
    })
}

/// Where each text stands in a string table, with its index in `needles`, in order.
fn places_of(needles: &[String], strings: &Region, limit: usize) -> Result<Vec<(u32, usize)>> {
    let finders: Vec<_> = needles.iter().map(Finder::new).collect();
    let overlap = needles.iter().map(String::len).max().unwrap_or(0) as u64;
    let (mut places, mut block) = (Vec::new(), Vec::new());
    for start in (0..strings.len()).step_by(BLOCK_BYTES as usize) {
        block.resize((BLOCK_BYTES + overlap).min(strings.len() - start) as usize, 0);
        strings.read_at(start, &mut block)?;
        for (index, finder) in finders.iter().enumerate() {
            let found = finder.find_iter(&block).map(|at| (start as u32 + at as u32, index));
            places.extend(found.take(limit.saturating_sub(places.len())));
        }
    }
    places.sort_unstable();
    Ok(places)
}
