//! Files, lines and inlined calls from DWARF.

use std::sync::{Arc, Mutex, PoisonError};

use addr2line::{LookupContinuation, LookupResult};
use gimli::{EndianReader, LittleEndian, Reader};
use stacktap_memory::Share;

use super::split_dwarf::{RawSplitUnits, SplitUnits};
use crate::elf::{Elf, StoredSection};
use crate::error::{Error, Result};
use crate::executable::Executable;

/// The sections that line look-ups read.
const SECTIONS: [&str; 10] = [
    ".debug_abbrev",
    ".debug_addr",
    ".debug_aranges",
    ".debug_info",
    ".debug_line",
    ".debug_line_str",
    ".debug_ranges",
    ".debug_rnglists",
    ".debug_str",
    ".debug_str_offsets",
];
const MAX_NESTING: isize = 1000;
const MAX_INLINE_DEPTH: usize = 64;
const MAX_TEXT_BYTES: usize = 8 << 10;

pub(super) type Bytes = EndianReader<LittleEndian, Arc<[u8]>>;

pub(super) struct Dwarf {
    context: Mutex<addr2line::Context<Bytes>>,
    split: SplitUnits,
    pub size_bytes: usize,
}

/// A function and a place in it.
pub(super) struct SourceLine<'a> {
    pub symbol: &'a [u8],
    pub file: &'a [u8],
    pub number: u32,
}

/// All that a [`Dwarf`] is made from, as it was read.
#[derive(Hash)]
pub(super) struct RawDwarf {
    /// Of the file, and of its supplement if it has one. In the order of `SECTIONS`.
    files: Vec<Vec<StoredSection>>,
    split: RawSplitUnits,
    size_bytes: usize,
}

impl RawDwarf {
    /// The sections are held in memory, and what is parsed from them is reckoned to take as much again.
    pub fn read(file: &Elf, executable: &Executable, limit_bytes: u64) -> Result<Self> {
        let (files, mut size_bytes) = (|| [file].into_iter().chain(executable.supplement()), 0u64);
        for file in files() {
            for section in SECTIONS.iter().filter_map(|name| file.section(name)) {
                size_bytes = size_bytes.saturating_add(file.size_of(section)?.saturating_mul(2));
            }
        }
        check_size(size_bytes, limit_bytes)?;
        let sections = |file: &Elf| {
            let load = |section| file.load_stored_section(section, limit_bytes);
            SECTIONS
                .iter()
                .map(|name| file.section(name).map_or(Ok(StoredSection::default()), load))
                .collect()
        };
        let mut files: Vec<Vec<_>> = files().map(sections).collect::<Result<_>>()?;
        let mut split = RawSplitUnits::default();
        // Split units have their addresses in this section. Without them there are still lines.
        if file.section(".debug_addr").is_some() {
            let contents = files[0].iter_mut().map(StoredSection::content).collect::<Result<Vec<_>>>()?;
            let content =
                |id: gimli::SectionId| SECTIONS.iter().zip(&contents).find(|(name, _)| **name == id.name());
            let skeletons = gimli::Dwarf::load(|id| {
                Ok::<_, Error>(gimli::EndianSlice::new(
                    content(id).map_or(&[], |(_, bytes)| bytes),
                    LittleEndian,
                ))
            })?;
            executable.tolerate(split.read(&skeletons, executable, &mut size_bytes, limit_bytes))?;
        }
        Ok(Self { files, split, size_bytes: size_bytes as usize })
    }

    pub fn parse(mut self) -> Result<Dwarf> {
        let load = |file: &mut [StoredSection], id: gimli::SectionId| {
            let index = SECTIONS.iter().position(|name| *name == id.name());
            let bytes = index.map(|index| std::mem::take(&mut file[index]).unpack()).transpose()?;
            Ok::<_, Error>(Bytes::new(Arc::from(bytes.unwrap_or_default()), LittleEndian))
        };
        let mut sections = gimli::Dwarf::load(|id| load(&mut self.files[0], id))?;
        if let Some(supplement) = self.files.get_mut(1) {
            sections.load_sup(|id| load(supplement, id))?;
        }
        check_nesting(&sections)?;
        Ok(Dwarf {
            context: Mutex::new(addr2line::Context::from_dwarf(sections)?),
            split: self.split.parse(),
            size_bytes: self.size_bytes,
        })
    }
}

impl Dwarf {
    pub fn is_in(file: &Elf) -> bool {
        file.section(".debug_info").is_some() && file.section(".debug_line").is_some()
    }

    pub fn reads(section: &str) -> bool {
        SECTIONS.contains(&section)
    }

    /// Visits the functions at `address`, the innermost first.
    pub fn lines(&self, address: u64, mut visit: impl FnMut(SourceLine<'_>)) -> Result<()> {
        let context = self.context.lock().unwrap_or_else(PoisonError::into_inner);
        let mut lookup = context.find_frames(address);
        let mut frames = loop {
            match lookup {
                LookupResult::Output(frames) => break frames?,
                LookupResult::Load { load, continuation } => {
                    let unit =
                        self.split.unit(load.dwo_id, &load.parent).filter(|unit| check_nesting(unit).is_ok());
                    lookup = continuation.resume(unit.map(Arc::new));
                }
            }
        };
        for _ in 0..MAX_INLINE_DEPTH {
            let Some(frame) = frames.next()? else { break };
            let symbol = frame
                .function
                .as_ref()
                .map(|function| function.name.to_slice())
                .transpose()?
                .unwrap_or_default();
            let file =
                frame.location.as_ref().and_then(|location| location.file).unwrap_or_default().as_bytes();
            let number = frame.location.as_ref().and_then(|location| location.line).unwrap_or(0);
            visit(SourceLine {
                symbol: &symbol[..symbol.len().min(MAX_TEXT_BYTES)],
                file: &file[..file.len().min(MAX_TEXT_BYTES)],
                number,
            });
        }
        Ok(())
    }
}

pub(super) fn check_size(size_bytes: u64, limit_bytes: u64) -> Result<()> {
    match size_bytes > limit_bytes || Share::Symbols.is_exceeded_by(size_bytes as usize) {
        true => Err(Error::TooLarge("for the symbol cache, its DWARF is")),
        false => Ok(()),
    }
}

/// addr2line recurses once for each level, and a stack overflow cannot be caught.
fn check_nesting(dwarf: &gimli::Dwarf<Bytes>) -> Result<()> {
    let mut units = dwarf.units();
    while let Some(unit) = units.next()? {
        let abbreviations = dwarf.abbreviations(&unit)?;
        let mut entries = unit.entries_raw(&abbreviations, None)?;
        // Zig leaves room in a unit, as zeros. Each reads as the end of one more level.
        let mut outermost = 0;
        while !entries.is_empty() {
            outermost = entries.next_depth().min(outermost);
            if entries.next_depth() - outermost > MAX_NESTING {
                return Err(Error::Malformed("DWARF: its entries nest too deeply"));
            }
            if let Some(abbreviation) = entries.read_abbreviation()? {
                entries.skip_attributes(abbreviation.attributes())?;
            }
        }
    }
    Ok(())
}
