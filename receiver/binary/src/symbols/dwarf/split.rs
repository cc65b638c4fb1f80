//! The units that `-gsplit-dwarf` leaves outside a program: each in a `.dwo` file, or all in one `.dwp`.
//!
//! The program keeps its lines, and a skeleton of each unit. The rest says which calls were inlined.

use std::cell::OnceCell;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use gimli::{DwarfPackage, SectionId};

use super::bytes::{Bytes, Meter};
use super::objects::{Home, Unit};
use crate::elf::Elf;
use crate::error::{Error, Result};
use crate::executable::Executable;

/// For a section that is compressed, and so has to be loaded.
const MAX_SECTION_BYTES: u64 = 64 << 20;

pub(super) struct SplitFiles<'a> {
    executable: &'a Executable,
    meter: Rc<Meter>,
    package: OnceCell<Option<Result<DwarfPackage<Bytes>>>>,
}

impl<'a> SplitFiles<'a> {
    pub fn new(executable: &'a Executable, meter: Rc<Meter>) -> Self {
        Self { executable, meter, package: OnceCell::new() }
    }

    /// A file that is missing or damaged costs only the inlined calls of its own units.
    pub fn unit(&self, skeleton: &Unit) -> Result<Option<Unit>> {
        let unit = self.find(skeleton).map_err(|error| self.meter.cause_of(error));
        Ok(self.executable.tolerate(unit)?.flatten())
    }

    fn find(&self, skeleton: &Unit) -> Result<Option<Unit>> {
        let Some(id) = skeleton.unit.dwo_id else { return Ok(None) };
        let load_package = || {
            let file = self.executable.neighbour(&[format!("{}.dwp", self.executable.path()).into()])?;
            Some(DwarfPackage::load(|id| self.section(&file, id), self.meter.section(None)))
        };
        let dwarf = match self.package.get_or_init(load_package) {
            Some(Ok(package)) => package.find_cu(id, &skeleton.dwarf)?,
            Some(Err(_)) => return Err(Error::Malformed("package of split DWARF")),
            None => self.object(skeleton)?,
        };
        let Some(dwarf) = dwarf else { return Ok(None) };
        let Some(header) = dwarf.units().next()? else { return Ok(None) };
        let mut unit = dwarf.unit(header)?;
        unit.copy_relocated_attributes(&skeleton.unit);
        // The id is a hash of the unit's content, so a file from another build is never used.
        Ok((unit.dwo_id == Some(id)).then(|| Unit { dwarf: dwarf.into(), unit, home: Home::Split }))
    }

    /// It is sought where the compiler has written it, and under the same name beside the program.
    fn object(&self, Unit { dwarf, unit, .. }: &Unit) -> Result<Option<gimli::Dwarf<Bytes>>> {
        let as_path = |bytes: Bytes| bytes.text().map(|text| PathBuf::from(OsStr::from_bytes(&text)));
        let Some(name) = unit.dwo_name()? else { return Ok(None) };
        let (name, program) = (as_path(dwarf.attr_string(unit, name)?)?, Path::new(self.executable.path()));
        let folder = unit.comp_dir.clone().map(as_path).transpose()?.unwrap_or_default();
        let paths = [folder.join(&name), name.file_name().unwrap_or_default().into()];
        let Some(file) = self.executable.neighbour(&paths.map(|path| program.with_file_name(path))) else {
            return Ok(None);
        };
        let mut object = gimli::Dwarf::load(|id| self.section(&file, id))?;
        object.make_dwo(dwarf);
        Ok(Some(object))
    }

    fn section(&self, file: &Elf, id: SectionId) -> Result<Bytes> {
        let section = id.dwo_name().and_then(|name| file.section(name));
        Ok(self
            .meter
            .section(section.map(|section| file.section_data(section, MAX_SECTION_BYTES)).transpose()?))
    }
}
