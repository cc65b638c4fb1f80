//! The files that hold an executable's DWARF, and the units that are open in them.

use std::rc::Rc;
use std::sync::Arc;

use gimli::{AttributeValue, DebugInfoOffset, SectionId, UnitOffset, constants};
use hashbrown::HashMap;

use super::TOO_LARGE;
use super::bytes::{Bytes, Meter};
use super::split::SplitFiles;
use super::units::Index;
use crate::elf::Elf;
use crate::error::{Error, Result};
use crate::executable::Executable;
use crate::io::Region;

/// The sections that line look-ups read.
pub(super) const SECTIONS: [SectionId; 10] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];
/// Of the DWARF of a file that has just been written.
const MAX_COPIED_BYTES: u64 = 8 << 20;
const MAX_OPEN_UNITS: usize = 32;
/// From an inlined call to its function, and from there to a declaration.
const MAX_REFERENCES: usize = 16;

/// The sections that cannot be read where they lie: those that are compressed, and those of a fresh file.
pub(super) struct Sections {
    /// By whether they are the supplement's.
    copies: HashMap<(bool, SectionId), Region>,
    pub is_copied: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Home {
    Own,
    Supplement,
    Split,
}

pub(super) struct Unit {
    pub dwarf: Arc<gimli::Dwarf<Bytes>>,
    pub unit: gimli::Unit<Bytes>,
    pub home: Home,
}

pub(super) struct Objects<'a> {
    dwarf: Arc<gimli::Dwarf<Bytes>>,
    pub index: &'a Index,
    pub meter: Rc<Meter>,
    split: SplitFiles<'a>,
    /// A split unit is under the offset of its skeleton.
    open: HashMap<(Home, usize), Option<Rc<Unit>>>,
}

impl Sections {
    pub fn read(file: &Elf, executable: &Executable, is_fresh: bool, limit_bytes: usize) -> Result<Self> {
        let files = [(false, file)].into_iter().chain(executable.supplement().map(|file| (true, file)));
        let (mut sections, mut total_bytes) = (Vec::new(), 0u64);
        for ((is_supplement, file), id) in files.flat_map(|file| SECTIONS.map(|id| (file, id))) {
            if let Some(section) = file.section(id.name()) {
                total_bytes = total_bytes.saturating_add(file.size_of(section)?);
                sections.push(((is_supplement, id), file, section));
            }
        }
        let is_copied = is_fresh && total_bytes <= MAX_COPIED_BYTES.min(limit_bytes as u64 / 4);
        let mut copied = Self { copies: HashMap::new(), is_copied };
        for (key, file, section) in sections {
            if is_copied || section.is_compressed {
                let room = limit_bytes.saturating_sub(copied.size_bytes()) as u64;
                if file.size_of(section)? > room / 2 {
                    return Err(TOO_LARGE);
                }
                copied.copies.insert(key, Region::packed(&file.load_counted_section(section, room)?)?);
            }
        }
        Ok(copied)
    }

    pub fn size_bytes(&self) -> usize {
        self.copies.values().map(Region::resident_bytes).sum()
    }
}

impl<'a> Objects<'a> {
    pub fn new(
        file: &Elf,
        executable: &'a Executable,
        sections: &Sections,
        index: &'a Index,
    ) -> Result<Self> {
        let meter = Rc::<Meter>::default();
        let load = |file: &Elf, key: (bool, SectionId)| {
            let section = file.section(key.1.name()).filter(|_| SECTIONS.contains(&key.1));
            let in_file = || section.map(|section| file.raw_data(section));
            let region = sections.copies.get(&key).cloned().map(Ok).or_else(in_file);
            Ok::<_, Error>(meter.section(region.transpose()?))
        };
        let mut dwarf = gimli::Dwarf::load(|id| load(file, (false, id)))?;
        if let Some(supplement) = executable.supplement() {
            dwarf.load_sup(|id| load(supplement, (true, id)))?;
        }
        let split = SplitFiles::new(executable, Rc::clone(&meter));
        Ok(Self { dwarf: dwarf.into(), index, meter, split, open: HashMap::new() })
    }

    pub fn index(mut self, limit_bytes: usize) -> Result<Index> {
        // Many units may share one list of abbreviations.
        if let Some(dwarf) = Arc::get_mut(&mut self.dwarf) {
            dwarf.populate_abbreviations_cache(gimli::AbbreviationsCacheStrategy::Duplicates);
        }
        Index::read(&self.dwarf, limit_bytes).map_err(|error| self.meter.cause_of(error))
    }

    fn keep_open(
        &mut self,
        key: (Home, usize),
        open: impl FnOnce(&mut Self) -> Result<Option<Unit>>,
    ) -> Result<Option<Rc<Unit>>> {
        if let Some(unit) = self.open.get(&key) {
            return Ok(unit.clone());
        }
        if self.open.len() == MAX_OPEN_UNITS {
            self.open.clear();
        }
        let unit = open(self)?.map(Rc::new);
        self.open.insert(key, unit.clone());
        Ok(unit)
    }

    fn unit(&mut self, home: Home, offset: usize) -> Result<Rc<Unit>> {
        let unit = self.keep_open((home, offset), |Self { dwarf, .. }| {
            let dwarf = if home == Home::Supplement { dwarf.sup.clone() } else { Some(Arc::clone(dwarf)) };
            let Some(dwarf) = dwarf else { return Ok(None) };
            Ok(Some(Unit { unit: dwarf.unit(dwarf.unit_header(DebugInfoOffset(offset))?)?, dwarf, home }))
        });
        unit?.ok_or(Error::Malformed("DWARF: its supplement is missing"))
    }

    pub fn unit_and_its_split_part(&mut self, offset: usize) -> Result<(Rc<Unit>, Option<Rc<Unit>>)> {
        let skeleton = self.unit(Home::Own, offset)?;
        if skeleton.unit.dwo_id.is_none() {
            return Ok((skeleton, None));
        }
        let split = self.keep_open((Home::Split, offset), |objects| objects.split.unit(&skeleton))?;
        Ok((skeleton, split))
    }

    /// The unit and the offset in it that an attribute of an entry in `from` refers to.
    fn follow(&mut self, from: Rc<Unit>, value: AttributeValue<Bytes>) -> Result<Option<(Rc<Unit>, usize)>> {
        let (home, offset) = match value {
            AttributeValue::UnitRef(offset) => return Ok(Some((from, offset.0))),
            AttributeValue::DebugInfoRef(offset) => (from.home, offset),
            AttributeValue::DebugInfoRefSup(offset) => (Home::Supplement, offset),
            _ => return Ok(None),
        };
        let unit = match self.index.offsets.get(home as usize) {
            Some(starts) => match starts[..starts.partition_point(|&start| start <= offset.0)].last() {
                Some(&start) => self.unit(home, start)?,
                None => return Ok(None),
            },
            None => from,
        };
        Ok(offset.to_unit_offset(&unit.unit.header).map(|offset| (unit, offset.0)))
    }

    /// Of the function or the inlined call at this offset. A mangled name is preferred, since it is complete.
    pub fn name(&mut self, unit: &Rc<Unit>, entry: usize) -> Result<Vec<u8>> {
        let mut next = Some((Rc::clone(unit), entry));
        for _ in 0..MAX_REFERENCES {
            let Some((unit, offset)) = next else { break };
            let entry = unit.unit.entry(UnitOffset(offset))?;
            let first_of = |names: &[gimli::DwAt]| names.iter().find_map(|&name| entry.attr_value(name));
            let names =
                [constants::DW_AT_linkage_name, constants::DW_AT_MIPS_linkage_name, constants::DW_AT_name];
            if let Some(name) = first_of(&names) {
                // Without its supplement, a file still has its lines.
                let is_lost = matches!(name, AttributeValue::DebugStrRefSup(_)) && unit.dwarf.sup.is_none();
                return if is_lost {
                    Ok(Vec::new())
                } else {
                    unit.dwarf.attr_string(&unit.unit, name)?.text()
                };
            }
            next = match first_of(&[constants::DW_AT_abstract_origin, constants::DW_AT_specification]) {
                Some(reference) => self.follow(unit, reference)?,
                None => None,
            };
        }
        Ok(Vec::new())
    }
}
