//! Files, lines and inlined calls from DWARF.

use std::sync::{Arc, Mutex, PoisonError};

use gimli::{EndianReader, LittleEndian, Reader};
use stacktap_memory::Share;

use crate::elf::Elf;
use crate::error::{Error, Result};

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

type Bytes = EndianReader<LittleEndian, Arc<[u8]>>;

pub(super) struct Dwarf {
    context: Mutex<addr2line::Context<Bytes>>,
    pub size_bytes: usize,
}

/// A function and a place in it.
pub(super) struct SourceLine<'a> {
    pub symbol: &'a [u8],
    pub file: &'a [u8],
    pub number: u32,
}

impl Dwarf {
    pub fn is_in(file: &Elf) -> bool {
        file.section(".debug_info").is_some() && file.section(".debug_line").is_some()
    }

    /// The sections are held in memory, and what is parsed from them is reckoned to take as much again.
    pub fn load(file: &Elf, supplement: Option<&Elf>, limit_bytes: u64) -> Result<Self> {
        let mut size_bytes = 0u64;
        for file in [file].into_iter().chain(supplement) {
            for section in SECTIONS.iter().filter_map(|name| file.section(name)) {
                size_bytes = size_bytes.saturating_add(file.size_of(section)?.saturating_mul(2));
            }
        }
        if size_bytes > limit_bytes || Share::Symbols.is_exceeded_by(size_bytes as usize) {
            return Err(Error::TooLarge("for the symbol cache, its DWARF is"));
        }
        let load = |file: &Elf, id: gimli::SectionId| {
            let section = file.section(id.name()).filter(|_| SECTIONS.contains(&id.name()));
            let bytes = section.map(|section| file.load_counted_section(section, limit_bytes)).transpose()?;
            Ok::<_, Error>(Bytes::new(Arc::from(bytes.unwrap_or_default()), LittleEndian))
        };
        let mut sections = gimli::Dwarf::load(|id| load(file, id))?;
        if let Some(supplement) = supplement {
            sections.load_sup(|id| load(supplement, id))?;
        }
        check_nesting(&sections)?;
        Ok(Self {
            context: Mutex::new(addr2line::Context::from_dwarf(sections)?),
            size_bytes: size_bytes as usize,
        })
    }

    /// Visits the functions at `address`, the innermost first.
    pub fn lines(&self, address: u64, mut visit: impl FnMut(SourceLine<'_>)) -> Result<()> {
        let context = self.context.lock().unwrap_or_else(PoisonError::into_inner);
        let mut frames = context.find_frames(address).skip_all_loads()?;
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

/// addr2line recurses once for each level, and a stack overflow cannot be caught.
fn check_nesting(dwarf: &gimli::Dwarf<Bytes>) -> Result<()> {
    let mut units = dwarf.units();
    while let Some(unit) = units.next()? {
        let abbreviations = dwarf.abbreviations(&unit)?;
        let mut entries = unit.entries_raw(&abbreviations, None)?;
        while !entries.is_empty() {
            if entries.next_depth().abs() > MAX_NESTING {
                return Err(Error::Malformed("DWARF: its entries nest too deeply"));
            }
            if let Some(abbreviation) = entries.read_abbreviation()? {
                entries.skip_attributes(abbreviation.attributes())?;
            }
        }
    }
    Ok(())
}
