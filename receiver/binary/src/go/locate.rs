//! Finds the Go table, and the runtime's `moduledata`, which says what its offsets count from.

use object::LittleEndian as LE;
use object::elf::Rela64;
use object::{U32, U64};

use super::{BAD, GoTable, Layout};
use crate::elf::Elf;
use crate::error::{Error, Result};
use crate::io::{Reader, Region, SortedTable};
use crate::machine::{INSTRUCTION_UNIT, RELATIVE};

const MAX_SEARCHED_BYTES: u64 = 256 << 20;

/// Word indices in the table's header.
const FUNCTION_COUNT: u64 = 1;
const TEXT_START: u64 = 3;
const NAMES: u64 = 4;
const UNITS: u64 = 5;
const FILES: u64 = 6;
const STEPS: u64 = 7;
const RECORDS: u64 = 8;

/// Word indices in `moduledata`.
const MODULE_NAMES: u64 = 1;
const MODULE_TEXT: u64 = 22;
const MODULE_TYPES: u64 = 37;

impl Layout {
    fn of(header: u64) -> Option<Self> {
        // The magic number, two bytes of padding, the instruction size and the pointer size.
        match header ^ INSTRUCTION_UNIT << 48 {
            0x0800_0000_ffff_fff0 => Some(Self::Go118),
            0x0800_0000_ffff_fff1 => Some(Self::Go120),
            _ => None,
        }
    }

    fn module_function_data(self, has_length_of_types: bool) -> u64 {
        match self {
            Self::Go118 => 38,
            Self::Go120 if has_length_of_types => 43,
            Self::Go120 => 40,
        }
    }
}

impl GoTable {
    /// `None` for other languages, and for Go before 1.18.
    pub fn find(elf: &Elf) -> Result<Option<Self>> {
        let Some(address) = table_address(elf)? else { return Ok(None) };
        let table = elf.data_at(address)?;
        let word = |index: u64| Ok::<_, Error>(table.read::<U64<LE>>(index * 8)?.get(LE));
        let Some(layout) = Layout::of(word(0)?) else { return Ok(None) };
        let part = |index| table.tail(word(index)?);

        let module = find_module(elf, address, address.wrapping_add(word(NAMES)?))?;
        let module_pointer =
            |index: u64| module.map(|module| pointer_at(elf, module + index * 8)).transpose();
        // From Go 1.26 the header no longer holds the start of the code.
        let text = match module_pointer(MODULE_TEXT)? {
            Some(text) => text,
            None => pointer_at(elf, address + TEXT_START * 8)?,
        };
        if !elf.code_segments().any(|segment| segment.addresses.contains(&text)) {
            return Err(BAD);
        }
        let index_bytes = (u64::from(table.read::<U32<LE>>(FUNCTION_COUNT * 8)?.get(LE)) + 1) * 8;
        let index = SortedTable::new(part(RECORDS)?.slice(0, index_bytes)?, text)?;
        let (end, _) = index.get(&mut Reader::new(&index.entries), index.len() - 1)?;
        // From Go 1.27 a length follows the start of the types, in place of their end.
        let has_length_of_types = module_pointer(MODULE_TYPES + 1)? < module_pointer(MODULE_TYPES)?;
        Ok(Some(Self {
            layout,
            code: text..end,
            index,
            records: part(RECORDS)?,
            names: part(NAMES)?,
            units: part(UNITS)?,
            files: part(FILES)?,
            steps: part(STEPS)?,
            function_data: module_pointer(layout.module_function_data(has_length_of_types))?
                .and_then(|address| elf.data_at(address).ok()),
        }))
    }
}

fn table_address(elf: &Elf) -> Result<Option<u64>> {
    if let Some(section) = elf.sections().find(|section| section.name.ends_with(".gopclntab")) {
        return Ok(Some(section.addresses.start));
    }
    // An external linker may merge the table of a PIE into this section.
    match (elf.section(".go.buildinfo"), elf.section(".data.rel.ro")) {
        (Some(_), Some(section)) => {
            Ok(find_words(&elf.raw_data(section)?, |word| Layout::of(word).is_some())?
                .first()
                .map(|at| section.addresses.start + at))
        }
        _ => Ok(None),
    }
}

/// `moduledata` starts with a pointer to the table, then one to its names.
fn find_module(elf: &Elf, table: u64, names: u64) -> Result<Option<u64>> {
    let is_module =
        |&address: &u64| pointer_at(elf, address + MODULE_NAMES * 8).is_ok_and(|pointer| pointer == names);
    if let Some(section) = elf.section(".go.module") {
        return Ok(Some(section.addresses.start).filter(is_module));
    }
    let Some(section) = elf.section(".noptrdata") else { return Ok(None) };
    let stored = find_words(&elf.raw_data(section)?, |word| word == table)?;
    match stored.iter().map(|at| section.addresses.start + at).find(is_module) {
        Some(module) => Ok(Some(module)),
        None => {
            Ok(find_relocation(elf, |_, value| value == table)?.map(|(address, _)| address).filter(is_module))
        }
    }
}

/// The offsets of the first few words that match.
fn find_words(data: &Region, matches: impl Fn(u64) -> bool) -> Result<Vec<u64>> {
    let (mut found, mut offset) = (Vec::new(), 0);
    data.slice(0, data.len().min(MAX_SEARCHED_BYTES))?.for_each(|word: U64<LE>| {
        if matches(word.get(LE)) && found.len() < 8 {
            found.push(offset);
        }
        offset += 8;
    })?;
    Ok(found)
}

/// Some linkers leave a PIE's pointers blank, for the loader to fill in.
fn pointer_at(elf: &Elf, address: u64) -> Result<u64> {
    match elf.data_at(address)?.read::<U64<LE>>(0)?.get(LE) {
        0 => Ok(find_relocation(elf, |place, _| place == address)?.map_or(0, |(_, value)| value)),
        pointer => Ok(pointer),
    }
}

fn find_relocation(elf: &Elf, matches: impl Fn(u64, u64) -> bool) -> Result<Option<(u64, u64)>> {
    let Some(section) = elf.section(".rela.dyn") else { return Ok(None) };
    let relocations = elf.raw_data(section)?;
    let mut found = None;
    relocations.slice(0, relocations.len().min(MAX_SEARCHED_BYTES))?.for_each(|relocation: Rela64<LE>| {
        let (place, value) = (relocation.r_offset.get(LE), relocation.r_addend.get(LE) as u64);
        if relocation.r_type(LE, false) == RELATIVE && place >> 56 == 0 && matches(place, value) {
            found.get_or_insert((place, value));
        }
    })?;
    Ok(found)
}
