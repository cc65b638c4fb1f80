//! Finds the entries (FDEs) of `.eh_frame` and `.debug_frame` without loading either section.

use std::collections::BinaryHeap;
use std::ops::Range;

use gimli::{BaseAddresses, DebugFrame, EhFrame, LittleEndian, UnwindSection, Vendor};
use object::elf::PT_GNU_EH_FRAME;

use super::dwarf_rules::{Context, Slice, describe_entry};
use super::{Spans, omissions};
use crate::elf::Elf;
use crate::error::{Error, Result};
use crate::io::{Allowance, Reader, Region, SortedTable};
use crate::machine::IS_ARM64;

/// Version 1; a pc-relative pointer, a count and a table of 32-bit offsets. Every linker writes this.
const USUAL_HEADER: u32 = u32::from_le_bytes([1, 0x1b, 0x03, 0x3b]);
const MAX_SCANNED_BYTES: u64 = 64 << 20;
/// Enough to find a gap that is a thousandth of the code.
const MAX_HALVINGS: usize = 4096;
/// Bounds the work that one range of code can cause.
const MAX_BYTES_PER_RANGE: usize = 4 << 20;
/// arm64 has an instruction of its own, for return addresses that are signed.
const VENDOR: Vendor = if IS_ARM64 { Vendor::AArch64 } else { Vendor::Default };
const BAD: Error = Error::Malformed("call frame information");

pub(crate) struct CallFrames {
    section: FrameSection,
    /// From the first address of each entry to its offset, less `offset_bias`.
    index: SortedTable,
    offset_bias: u32,
    /// For a section that had to be decompressed.
    _memory: Option<Allowance>,
}

struct FrameSection {
    data: Region,
    /// Where `.eh_frame` is loaded; `None` for `.debug_frame`.
    address: Option<u64>,
}

/// Reads single entries. gimli needs a whole section, so each FDE is copied into a small section of its own,
/// after its CIE.
pub(crate) struct EntryReader<'a> {
    section: &'a FrameSection,
    reader: Reader<'a>,
    cie_offset: Option<u64>,
    cie_bytes: usize,
    pair: Vec<u8>,
}

impl CallFrames {
    pub fn eh_frame(elf: &Elf) -> Result<Option<Self>> {
        if let Some(segment) = elf.segments.iter().find(|segment| segment.kind == PT_GNU_EH_FRAME)
            && !segment.addresses.is_empty()
        {
            let (data, base) = (elf.segment_data(segment)?, segment.addresses.start);
            let mut header = Reader::new(&data);
            if header.u32(0)? == USUAL_HEADER {
                let distance = (header.u32(4)? as i32).wrapping_add(4);
                let address = base.wrapping_add_signed(distance.into());
                let index = SortedTable::new(data.slice(12, u64::from(header.u32(8)?) * 8)?, base)?;
                let section = FrameSection { data: elf.data_at(address)?, address: Some(address) };
                return Ok(Some(Self {
                    section,
                    index,
                    offset_bias: distance.wrapping_neg() as u32,
                    _memory: None,
                }));
            }
        }
        // Static executables come without an index.
        let Some(section) = elf.section(".eh_frame") else { return Ok(None) };
        let section = FrameSection { data: elf.raw_data(section)?, address: Some(section.addresses.start) };
        let start = elf.code_segments().map(|segment| segment.addresses.start).min().unwrap_or(0);
        Self::scan(section, start..start + i32::MAX as u64).map(Some)
    }

    pub fn debug_frame(elf: &Elf, code: Range<u64>) -> Result<Option<Self>> {
        let Some(section) = elf.section(".debug_frame") else { return Ok(None) };
        let data = elf.section_data(section, MAX_SCANNED_BYTES)?;
        let _memory = Some(Allowance::of(data.resident_bytes() as u64, "call frame information")?);
        Ok(Some(Self { _memory, ..Self::scan(FrameSection { data, address: None }, code)? }))
    }

    fn scan(section: FrameSection, code: Range<u64>) -> Result<Self> {
        if section.data.len() > MAX_SCANNED_BYTES {
            return Err(Error::TooLarge("call frame information"));
        }
        let mut entries = EntryReader::new(&section);
        let mut index = Vec::new();
        let mut offset = 0;
        while offset < section.data.len() {
            let length = entries.reader.u32(offset)?;
            if length == 0 {
                break;
            }
            if section.cie_of(offset, entries.reader.u32(offset + 4)?).is_some() {
                // The linker leaves the entries of discarded functions at address 0.
                let start = entries.read(offset, None)?.start;
                if code.contains(&start) && start != 0 {
                    index.push([(start - code.start) as u32, offset as u32]);
                    // It is copied once, below.
                    Allowance::of(2 * size_of_val(&*index) as u64, "call frame information")?;
                }
            }
            offset += 4 + u64::from(length);
        }
        index.sort_unstable();
        let index: Vec<u8> = index.as_flattened().iter().flat_map(|word| word.to_le_bytes()).collect();
        Ok(Self {
            index: SortedTable::new(index.into(), code.start)?,
            section,
            offset_bias: 0,
            _memory: None,
        })
    }

    /// Adds the rules of every entry that touches `range`. One bad entry does not hide the rest.
    pub fn describe(&self, elf: &Elf, range: Range<u64>, spans: &mut Spans) -> Result<()> {
        let mut functions = self.functions();
        let mut context = Context::new_in();
        let mut outcome = Ok(());
        let mut work = 0;
        let segment = elf.code_segments().find(|segment| range.start < segment.addresses.end).ok_or(BAD)?;
        let (base, text) = (segment.addresses.start, elf.segment_data(segment)?);
        let checked = range.start.max(base)..range.end.min(segment.addresses.end);
        let mut text = Reader::new(&text);
        for position in self.index.search(&mut functions.index, range.start)?..self.index.len() {
            let (start, offset) = functions.entry(position)?;
            if start > range.end {
                break;
            }
            let first = spans.len();
            let code = functions.entries.read(offset, Some((&mut context, &range, spans)));
            let is_inside = |code: &Range<u64>| checked.start <= code.start && code.end <= checked.end;
            match code.and_then(|code| {
                if is_inside(&code) { omissions::mend(&mut text, base, spans, first) } else { Ok(()) }
            }) {
                Err(Error::Stalled) => return Err(Error::Stalled),
                result => outcome = outcome.and(result),
            }
            work += functions.entries.pair.len().max(64);
            if work > MAX_BYTES_PER_RANGE {
                return Err(Error::TooLarge("call frame information"));
            }
        }
        outcome
    }

    pub fn functions(&self) -> Functions<'_> {
        Functions {
            frames: self,
            index: Reader::new(&self.index.entries),
            entries: EntryReader::new(&self.section),
        }
    }
}

/// Finds the bounds of functions, which even a stripped file has.
pub(crate) struct Functions<'a> {
    frames: &'a CallFrames,
    index: Reader<'a>,
    entries: EntryReader<'a>,
}

impl Functions<'_> {
    fn entry(&mut self, position: u64) -> Result<(u64, u64)> {
        let (start, offset) = self.frames.index.get(&mut self.index, position)?;
        Ok((start, offset.wrapping_add(self.frames.offset_bias).into()))
    }

    /// The start of the last function that starts at or below `address`.
    pub fn last_start(&mut self, address: u64) -> Option<u64> {
        let position = self.frames.index.search(&mut self.index, address).ok()?;
        Some(self.entry(position).ok()?.0).filter(|&start| start <= address)
    }

    /// Halves the run of entries that spans the most code, until that is one entry.
    pub fn widest_gap(&mut self) -> Option<Range<u64>> {
        let run = |this: &mut Self, first, last| {
            Some((this.entry(last).ok()?.0.saturating_sub(this.entry(first).ok()?.0), first, last))
        };
        let mut runs = BinaryHeap::from([run(self, 0, self.frames.index.len().checked_sub(1)?)?]);
        for _ in 0..MAX_HALVINGS {
            let (_, first, last) = runs.pop()?;
            if last - first <= 1 {
                let (before, after) = (self.entry(first).ok()?.0, self.entry(last).ok()?.0);
                return Some(self.containing(before)?.end..after).filter(|gap| !gap.is_empty());
            }
            let middle = first.midpoint(last);
            runs.extend([run(self, first, middle)?, run(self, middle, last)?]);
        }
        None
    }

    pub fn containing(&mut self, address: u64) -> Option<Range<u64>> {
        let position = self.frames.index.search(&mut self.index, address).ok()?;
        let (_, offset) = self.entry(position).ok()?;
        self.entries.read(offset, None).ok().filter(|function| function.contains(&address))
    }
}

impl FrameSection {
    /// The offset of the CIE that the entry at `offset` names by `id`; `None` if it is a CIE itself.
    fn cie_of(&self, offset: u64, id: u32) -> Option<u64> {
        match self.address {
            Some(_) => (id != 0).then(|| (offset + 4).wrapping_sub(id.into())),
            None => (id != u32::MAX).then_some(id.into()),
        }
    }
}

type Request<'a> = (&'a mut Context, &'a Range<u64>, &'a mut Spans);

impl<'a> EntryReader<'a> {
    fn new(section: &'a FrameSection) -> Self {
        Self { section, reader: Reader::new(&section.data), cie_offset: None, cie_bytes: 0, pair: Vec::new() }
    }

    fn append_entry(&mut self, offset: u64) -> Result<()> {
        let length = Some(self.reader.u32(offset)?).filter(|&length| length >= 4).ok_or(BAD)?;
        self.pair.extend_from_slice(self.reader.bytes(offset, 4 + u64::from(length))?);
        Ok(())
    }

    /// Returns the code that the FDE at `offset` covers, and adds its rules on request.
    fn read(&mut self, offset: u64, request: Option<Request<'_>>) -> Result<Range<u64>> {
        let cie_offset = self.section.cie_of(offset, self.reader.u32(offset + 4)?).ok_or(BAD)?;
        if self.cie_offset != Some(cie_offset) {
            self.cie_offset = None;
            self.pair.clear();
            self.append_entry(cie_offset)?;
            drop_arm64_letters(&mut self.pair);
            (self.cie_offset, self.cie_bytes) = (Some(cie_offset), self.pair.len());
        }
        let at = self.cie_bytes;
        self.pair.truncate(at);
        self.append_entry(offset)?;

        let cie_pointer = self.section.address.map_or(0, |_| at as u32 + 4);
        self.pair[at + 4..at + 8].copy_from_slice(&cie_pointer.to_le_bytes());
        match self.section.address {
            Some(address) => {
                let bases = BaseAddresses::default().set_eh_frame((address + offset).wrapping_sub(at as u64));
                let mut section = EhFrame::new(&self.pair, LittleEndian);
                section.set_vendor(VENDOR);
                parse(&section, &bases, at, request)
            }
            None => {
                let mut section = DebugFrame::new(&self.pair, LittleEndian);
                section.set_vendor(VENDOR);
                parse(&section, &BaseAddresses::default(), at, request)
            }
        }
    }
}

/// gimli refuses a CIE whose augmentation says which key signs return addresses (`B`), or that the
/// stack is tagged (`G`). Neither has data, or changes a rule. A `DW_CFA_nop` keeps the length.
fn drop_arm64_letters(cie: &mut [u8]) {
    const AUGMENTATION: usize = 9;
    let Some(rest) = cie.get_mut(AUGMENTATION..).filter(|_| IS_ARM64) else { return };
    for letter in *b"BG" {
        if let Some(at) = rest.iter().take_while(|&&byte| byte != 0).position(|&byte| byte == letter) {
            rest[at] = 0;
            rest[at..].rotate_left(1);
        }
    }
}

fn parse<'a, S: UnwindSection<Slice<'a>>>(
    section: &S,
    bases: &BaseAddresses,
    offset: usize,
    request: Option<Request<'_>>,
) -> Result<Range<u64>> {
    let entry = section.fde_from_offset(bases, offset.into(), S::cie_from_offset)?;
    if let Some((context, range, spans)) = request {
        describe_entry(&entry, section, bases, context, range, spans)?;
    }
    Ok(entry.initial_address()..entry.end_address())
}
