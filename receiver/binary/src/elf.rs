//! The headers of a 64-bit ELF file.

use std::io::Read;
use std::ops::Range;

use object::LittleEndian as LE;
use object::elf::{self, CompressionHeader64, FileHeader64, ProgramHeader64, SectionHeader64};

use crate::error::{Error, Result};
use crate::io::{Allowance, Reader, Region};

const MAX_SEGMENTS: u16 = 256;
const MAX_SECTION_NAME_BYTES: u64 = 1 << 20;
/// Only sections with these prefixes are remembered, whatever else a file has.
const WANTED_SECTIONS: [&str; 13] = [
    ".debug_",
    ".dyn",
    ".eh_frame",
    ".gnu_debug",
    ".go",
    ".noptrdata",
    ".note.",
    ".plt",
    ".rela.",
    ".stapsdt.base",
    ".strtab",
    ".symtab",
    ".data.rel.ro",
];
const MAX_KEPT_SECTIONS: usize = 128;

pub(crate) struct Elf {
    pub data: Region,
    pub entry: u64,
    pub segments: Vec<Segment>,
    /// The addresses of `.text`.
    pub text: Option<Range<u64>>,
    sections: Vec<Section>,
}

pub(crate) struct Segment {
    pub kind: u32,
    pub is_code: bool,
    pub is_writable: bool,
    pub offset: u64,
    /// The addresses of the part of the segment that is stored in the file.
    pub addresses: Range<u64>,
    pub align: u64,
}

#[derive(Clone)]
pub(crate) struct Section {
    pub name: Box<str>,
    pub addresses: Range<u64>,
    offset: u64,
    pub is_compressed: bool,
}

impl Elf {
    /// Reads the program headers, which are all that a program needs to run.
    pub fn parse(data: Region) -> Result<Self> {
        if data.len() < size_of::<FileHeader64<LE>>() as u64 {
            return Err(Error::NotElf);
        }
        let header: FileHeader64<LE> = data.read(0)?;
        if header.e_ident.magic != elf::ELFMAG
            || header.e_ident.class != elf::ELFCLASS64
            || header.e_machine.get(LE) != crate::machine::ELF_MACHINE
        {
            return Err(Error::NotElf);
        }
        let count = header.e_phnum.get(LE).min(MAX_SEGMENTS);
        let table =
            data.slice(header.e_phoff.get(LE), u64::from(count) * size_of::<ProgramHeader64<LE>>() as u64)?;
        let mut segments = Vec::new();
        table.for_each(|segment: ProgramHeader64<LE>| {
            let (kind, start) = (segment.p_type.get(LE), segment.p_vaddr.get(LE));
            let (offset, size) = (segment.p_offset.get(LE), segment.p_filesz.get(LE));
            // The bound keeps later arithmetic on the file's addresses and offsets from overflowing.
            if [elf::PT_LOAD, elf::PT_INTERP, elf::PT_NOTE, elf::PT_GNU_EH_FRAME].contains(&kind)
                && (start | offset | size) >> 56 == 0
            {
                let is_code = kind == elf::PT_LOAD && segment.p_flags.get(LE) & elf::PF_X != 0;
                segments.push(Segment {
                    kind,
                    is_code,
                    is_writable: kind == elf::PT_LOAD && segment.p_flags.get(LE) & elf::PF_W != 0,
                    offset,
                    addresses: start..start + size,
                    align: segment.p_align.get(LE),
                });
            }
        })?;
        Ok(Self { data, entry: header.e_entry.get(LE), segments, text: None, sections: Vec::new() })
    }

    pub fn parse_with_sections(data: Region) -> Result<Self> {
        let mut elf = Self::parse(data)?;
        elf.load_sections()?;
        Ok(elf)
    }

    pub fn load_sections(&mut self) -> Result<()> {
        const BAD: Error = Error::Malformed("section headers");
        let header: FileHeader64<LE> = self.data.read(0)?;
        let entry_bytes = size_of::<SectionHeader64<LE>>() as u64;
        if header.e_shnum.get(LE) == 0 {
            return Ok(());
        }
        let table = self
            .data
            .slice(header.e_shoff.get(LE), u64::from(header.e_shnum.get(LE)) * entry_bytes)
            .or(Err(BAD))?;
        let names: SectionHeader64<LE> =
            table.read(u64::from(header.e_shstrndx.get(LE)) * entry_bytes).or(Err(BAD))?;
        let names = self.data.slice(names.sh_offset.get(LE), names.sh_size.get(LE)).or(Err(BAD))?;
        let names = names.read_all(MAX_SECTION_NAME_BYTES, "section names")?;

        table.for_each(|section: SectionHeader64<LE>| {
            let name = names.get(section.sh_name.get(LE) as usize..).unwrap_or_default();
            let name = name
                .iter()
                .take(64)
                .position(|&byte| byte == 0)
                .and_then(|end| str::from_utf8(&name[..end]).ok());
            let (start, size) = (section.sh_addr.get(LE), section.sh_size.get(LE));
            if name == Some(".text") {
                self.text = Some(start..start.wrapping_add(size));
            }
            if let Some(name) =
                name.filter(|name| WANTED_SECTIONS.iter().any(|prefix| name.starts_with(prefix)))
                && section.sh_type.get(LE) != elf::SHT_NOBITS
                && (start | size) >> 56 == 0
                && self.sections.len() < MAX_KEPT_SECTIONS
            {
                self.sections.push(Section {
                    name: name.into(),
                    addresses: start..start + size,
                    offset: section.sh_offset.get(LE),
                    is_compressed: section.sh_flags.get(LE) & u64::from(elf::SHF_COMPRESSED) != 0,
                });
            }
        })
    }

    pub fn sections(&self) -> impl Iterator<Item = &Section> {
        self.sections.iter()
    }

    pub fn section(&self, name: &str) -> Option<&Section> {
        self.sections().find(|section| &*section.name == name)
    }

    pub fn code_segments(&self) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(|segment| segment.is_code)
    }

    pub fn segment_data(&self, segment: &Segment) -> Result<Region> {
        self.data.slice(segment.offset, segment.addresses.end - segment.addresses.start)
    }

    /// The bytes that are loaded at `address`, up to the end of their segment.
    pub fn data_at(&self, address: u64) -> Result<Region> {
        let mut loaded = self.segments.iter().filter(|segment| segment.kind == elf::PT_LOAD);
        let segment =
            loaded.find(|segment| segment.addresses.contains(&address)).ok_or(Error::Malformed("address"))?;
        self.segment_data(segment)?.tail(address - segment.addresses.start)
    }

    /// A section as the file stores it.
    pub fn raw_data(&self, section: &Section) -> Result<Region> {
        self.data.slice(section.offset, section.addresses.end - section.addresses.start)
    }

    /// The size of a section once it is decompressed.
    pub fn size_of(&self, section: &Section) -> Result<u64> {
        let raw = self.raw_data(section)?;
        Ok(if section.is_compressed {
            raw.read::<CompressionHeader64<LE>>(0)?.ch_size.get(LE)
        } else {
            raw.len()
        })
    }

    /// A section's content. Only a compressed one is loaded, and must fit in `limit`.
    pub fn section_data(&self, section: &Section, limit: u64) -> Result<Region> {
        if section.is_compressed {
            Ok(self.load_section(section, limit)?.into())
        } else {
            self.raw_data(section)
        }
    }

    /// For a short use, or for a caller that then takes an [`Allowance`].
    pub fn load_section(&self, section: &Section, limit: u64) -> Result<Vec<u8>> {
        let packed_bytes = if section.is_compressed { self.raw_data(section)?.len() } else { 0 };
        let _memory = Allowance::of(self.size_of(section)?.saturating_add(packed_bytes), "section")?;
        self.load_counted_section(section, limit)
    }

    /// For a caller with a budget of its own. `limit` is for its size once it is decompressed.
    pub fn load_counted_section(&self, section: &Section, limit: u64) -> Result<Vec<u8>> {
        let raw = self.raw_data(section)?;
        if !section.is_compressed {
            return raw.read_all(limit, "section");
        }
        let header: CompressionHeader64<LE> = raw.read(0)?;
        let size = header.ch_size.get(LE);
        if size > limit {
            return Err(Error::TooLarge("section"));
        }
        // No compressor makes data much larger.
        let stored = raw.tail(size_of_val(&header) as u64)?.read_all(size + size / 8 + 4096, "section")?;
        match header.ch_type.get(LE) {
            elf::ELFCOMPRESS_ZLIB => {
                let mut bytes = Vec::with_capacity(size as usize);
                flate2::bufread::ZlibDecoder::new(&*stored).take(size).read_to_end(&mut bytes)?;
                Ok(bytes)
            }
            // This decompresses in one call, since a streaming decoder would first allocate whatever window
            // size the file asks for.
            elf::ELFCOMPRESS_ZSTD => Ok(zstd::bulk::decompress(&stored, size as usize)?),
            _ => Err(Error::Malformed("compression type")),
        }
    }

    /// A file in memory that has only the wanted sections of this one.
    pub fn copy_sections(&self, is_wanted: impl Fn(&str) -> bool) -> Result<(Self, Allowance)> {
        let wanted = self.sections().filter(|section| is_wanted(&section.name));
        let wanted: Vec<_> =
            wanted.map(|section| Ok((section, self.raw_data(section)?))).collect::<Result<_>>()?;
        let size = wanted.iter().map(|(_, data)| data.len()).sum();
        let memory = Allowance::of(size, "symbols for a stripped copy")?;
        let (mut bytes, mut sections, mut offset) = (vec![0; size as usize], Vec::new(), 0);
        for (section, data) in wanted {
            data.read_at(0, &mut bytes[offset as usize..][..data.len() as usize])?;
            sections.push(Section { offset, ..section.clone() });
            offset += data.len();
        }
        Ok((
            Self { data: bytes.into(), entry: self.entry, segments: Vec::new(), text: None, sections },
            memory,
        ))
    }

    /// Whether both files load the same bytes at the same addresses. The ELF header is ignored, since
    /// stripping changes it.
    pub fn loads_the_same_as(&self, other: &Self) -> Result<bool> {
        let loaded = |elf: &Self| {
            let segments = elf.segments.iter().filter(|segment| segment.kind == elf::PT_LOAD);
            let content = |segment: &Segment| {
                let header = (size_of::<FileHeader64<LE>>() as u64).saturating_sub(segment.offset);
                Ok((segment.addresses.clone(), elf.segment_data(segment)?.tail(header)?))
            };
            segments.map(content).collect::<Result<Vec<_>>>()
        };
        let (own, others) = (loaded(self)?, loaded(other)?);
        let mut is_same = own.len() == others.len();
        for ((addresses, data), (other_addresses, other_data)) in own.iter().zip(&others) {
            is_same = is_same && addresses == other_addresses;
            let (mut reader, mut offset) = (Reader::new(other_data), 0);
            data.for_each_block(1, |block| {
                is_same =
                    is_same && reader.bytes(offset, block.len() as u64).is_ok_and(|bytes| bytes == block);
                offset += block.len() as u64;
            })?;
        }
        Ok(is_same)
    }
}

/// The offset in a file of the code that is loaded at these distances from the file's first byte. `headers` is
/// the start of the file. `None` unless it is all code.
pub fn code_offset(headers: Vec<u8>, distances: Range<u64>) -> Option<u64> {
    const LARGEST_PAGE_BYTES: u64 = 64 << 10;
    let elf = Elf::parse(headers.into()).ok()?;
    let base = elf
        .segments
        .iter()
        .find(|segment| segment.kind == elf::PT_LOAD && segment.offset == 0)?
        .addresses
        .start;
    let (start, end) = (base.checked_add(distances.start)?, base.checked_add(distances.end)?);
    let segment = elf.code_segments().find(|Segment { addresses, .. }| {
        start < addresses.end
            && addresses.start / LARGEST_PAGE_BYTES <= start / LARGEST_PAGE_BYTES
            && end <= addresses.end.next_multiple_of(LARGEST_PAGE_BYTES)
    })?;
    (segment.offset + start).checked_sub(segment.addresses.start)
}
