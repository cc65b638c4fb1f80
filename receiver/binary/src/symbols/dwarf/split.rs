//! The units that `-gsplit-dwarf` leaves outside a program: each in a `.dwo` file, or all in one `.dwp`.
//!
//! The program keeps its lines, and a skeleton of each unit. The rest says which calls were inlined.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use gimli::{DwarfFileType, DwarfPackage, DwoId, EndianSlice, LittleEndian, SectionId};

use super::dwarf::{Bytes, check_size};
use crate::elf::{Elf, StoredSection};
use crate::error::{Error, Result};
use crate::executable::Executable;

const SECTIONS: [SectionId; 11] = [
    SectionId::DebugAbbrev,
    SectionId::DebugCuIndex,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
    SectionId::DebugLoc,
    SectionId::DebugLocLists,
    SectionId::DebugMacinfo,
    SectionId::DebugMacro,
];
/// Look-ups read only the first of those. A package needs the rest too, since its index points into them.
const READ_SECTIONS: usize = 7;
const MAX_UNITS: usize = 16 << 10;

type Skeletons<'a> = gimli::Dwarf<EndianSlice<'a, LittleEndian>>;

/// The sections of each file that was found, in the order of `SECTIONS`.
#[derive(Default, Hash)]
pub(super) struct RawSplitUnits {
    package: Option<Vec<StoredSection>>,
    objects: Vec<Vec<StoredSection>>,
}

/// A unit is found by its id, which is a hash of its content. So a file from another build is never used.
pub(super) struct SplitUnits {
    package: Option<DwarfPackage<Bytes>>,
    objects: HashMap<DwoId, gimli::DwarfSections<Bytes>>,
}

/// For each skeleton: where the compiler has written its unit, and the same name beside the program.
fn paths_of_units(skeletons: &Skeletons<'_>, program: &Path) -> Result<Vec<[PathBuf; 2]>> {
    let as_path = |bytes: EndianSlice<'_, _>| PathBuf::from(OsStr::from_bytes(bytes.slice()));
    let (mut headers, mut paths) = (skeletons.units(), Vec::new());
    while let Some(header) = headers.next()? {
        let unit = skeletons.unit(header)?;
        let Some(name) = unit.dwo_name()? else { continue };
        if paths.len() == MAX_UNITS {
            return Err(Error::TooLarge("its list of split units is"));
        }
        let name = as_path(skeletons.attr_string(&unit, name)?);
        let written = program.with_file_name(unit.comp_dir.map(as_path).unwrap_or_default().join(&name));
        paths.push([written, program.with_file_name(name.file_name().unwrap_or_default())]);
    }
    Ok(paths)
}

impl RawSplitUnits {
    /// Adds to `size_bytes`. After an error it keeps what it has read.
    pub fn read(
        &mut self,
        skeletons: &Skeletons<'_>,
        executable: &Executable,
        size_bytes: &mut u64,
        limit_bytes: u64,
    ) -> Result<()> {
        let mut read = |file: &Elf, wanted: &[SectionId]| {
            let sections = SECTIONS.map(|id| file.section(id.dwo_name().filter(|_| wanted.contains(&id))?));
            let mut sizes = sections.iter().flatten().map(|section| file.size_of(section));
            let total = sizes.try_fold(*size_bytes, |sum, size| {
                Ok::<_, Error>(sum.saturating_add(size?.saturating_mul(2)))
            })?;
            check_size(total, limit_bytes)?;
            *size_bytes = total;
            let load = |section| file.load_stored_section(section, limit_bytes);
            sections
                .into_iter()
                .map(|section| section.map_or(Ok(StoredSection::default()), load))
                .collect::<Result<_>>()
        };
        let paths = paths_of_units(skeletons, Path::new(executable.path()))?;
        if paths.is_empty() {
            return Ok(());
        }
        if let Some(package) = executable.neighbour(&[format!("{}.dwp", executable.path()).into()]) {
            self.package = Some(read(&package, &SECTIONS)?);
            return Ok(());
        }
        for object in paths.iter().filter_map(|paths| executable.neighbour(paths)) {
            self.objects.push(read(&object, &SECTIONS[..READ_SECTIONS])?);
        }
        Ok(())
    }

    /// A damaged file costs only its own units.
    pub fn parse(self) -> SplitUnits {
        let loader = |mut file: Vec<StoredSection>| {
            move |wanted| {
                let index = SECTIONS.iter().position(|&id| id == wanted);
                let bytes = index.map(|index| std::mem::take(&mut file[index]).unpack()).transpose()?;
                Ok::<_, Error>(Bytes::new(Arc::from(bytes.unwrap_or_default()), LittleEndian))
            }
        };
        let package = |file| DwarfPackage::load(loader(file), Bytes::new(Arc::default(), LittleEndian)).ok();
        let object = |file| {
            let sections = gimli::DwarfSections::load(loader(file)).ok()?;
            let mut dwarf = sections.borrow(Bytes::clone);
            dwarf.file_type = DwarfFileType::Dwo;
            Some((dwarf.unit(dwarf.units().next().ok()??).ok()?.dwo_id?, sections))
        };
        SplitUnits {
            package: self.package.and_then(package),
            objects: self.objects.into_iter().filter_map(object).collect(),
        }
    }
}

impl SplitUnits {
    pub fn unit(&self, id: DwoId, skeletons: &gimli::Dwarf<Bytes>) -> Option<gimli::Dwarf<Bytes>> {
        let Some(sections) = self.objects.get(&id) else {
            return self.package.as_ref()?.find_cu(id, skeletons).ok()?;
        };
        let mut unit = sections.borrow(Bytes::clone);
        unit.make_dwo(skeletons);
        Some(unit)
    }
}
