//! A PE file in a process's memory, either as it is on disk or with each section at its address.

use std::ops::Range;

use crate::common::memory::Memory;

const HEADERS_POINTER: u32 = 60;
const SIGNATURE: u32 = u32::from_le_bytes(*b"PE\0\0");
const OPTIONAL_HEADER: u32 = 24;
const MAGIC_OF_64_BITS: u16 = 0x20b;
const MAX_SECTIONS: u16 = 16;
const SECTION_BYTES: u32 = 40;
const DEBUG_DIRECTORY: u32 = 6;
const CLI_DIRECTORY: u32 = 14;
const CLI_METADATA: u32 = 8;
const CLI_NATIVE_HEADER: u32 = 64;
const DEBUG_ENTRY_BYTES: u32 = 28;
const MAX_DEBUG_ENTRIES: u32 = 8;
pub const METADATA_SIGNATURE: u32 = u32::from_le_bytes(*b"BSJB");

pub struct Image {
    pub base: u64,
    pub metadata: u64,
    /// Of a file that is as on disk: the relative addresses of each section, and its offset. Else empty.
    sections: Vec<(Range<u32>, u32)>,
    directories: u64,
    cli_header: u64,
}

impl Image {
    pub fn read(memory: &impl Memory, base: u64) -> Option<Self> {
        let headers = base.checked_add(memory.half(base, HEADERS_POINTER)?.into())?;
        (memory.half(headers, 0)? == SIGNATURE && headers >> 56 == 0).then_some(())?;
        let is_wide = memory.short(headers, OPTIONAL_HEADER)? == MAGIC_OF_64_BITS;
        let directories = headers + u64::from(OPTIONAL_HEADER + if is_wide { 112 } else { 96 });
        let table = OPTIONAL_HEADER + u32::from(memory.short(headers, 20)?);
        let section = |index: u16| {
            let field = |offset| memory.half(headers, table + u32::from(index) * SECTION_BYTES + offset);
            Some((field(12)?..field(12)?.checked_add(field(16)?)?, field(20)?))
        };
        let on_disk = (0..memory.short(headers, 6)?.min(MAX_SECTIONS)).map(section).collect::<Option<_>>()?;
        // The layout is the one in which the headers lead to metadata.
        [on_disk, Vec::new()].into_iter().find_map(|sections| {
            let mut image = Self { base, metadata: 0, sections, directories, cli_header: 0 };
            image.cli_header = image.address(memory.half(directories, 8 * CLI_DIRECTORY)?)?;
            image.metadata = image.address(memory.half(image.cli_header, CLI_METADATA)?)?;
            (memory.half(image.metadata, 0)? == METADATA_SIGNATURE).then_some(image)
        })
    }

    /// Of what has this relative virtual address.
    pub fn address(&self, relative: u32) -> Option<u64> {
        let offset = match self.sections.iter().find(|(addresses, _)| addresses.contains(&relative)) {
            Some((addresses, offset)) => offset.checked_add(relative - addresses.start)?,
            None => (self.sections.is_empty() && relative != 0).then_some(relative)?,
        };
        Some(self.base + u64::from(offset))
    }

    pub fn ready_to_run_header(&self, memory: &impl Memory) -> Option<u64> {
        self.address(memory.half(self.cli_header, CLI_NATIVE_HEADER)?)
    }

    /// Where the data is of the first entry of this type in the debug directory.
    pub fn debug_entry(&self, memory: &impl Memory, kind: u32) -> Option<Range<u64>> {
        let directory = self.address(memory.half(self.directories, 8 * DEBUG_DIRECTORY)?)?;
        let count = memory.half(self.directories, 8 * DEBUG_DIRECTORY + 4)? / DEBUG_ENTRY_BYTES;
        let field = |index: u32, offset| memory.half(directory, index * DEBUG_ENTRY_BYTES + offset);
        let index = (0..count.min(MAX_DEBUG_ENTRIES)).find(|&index| field(index, 12) == Some(kind))?;
        let start = self.address(field(index, 20)?)?;
        Some(start..start + u64::from(field(index, 16)?))
    }
}
