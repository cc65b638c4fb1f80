//! Which unit describes an address, and which holds an entry.

use gimli::UnitType;
use hashbrown::HashSet;

use super::bytes::Bytes;
use super::check_size;
use super::lines::Lines;
use super::spans::Spans;
use crate::error::Result;

/// It knows a unit by its offset in `.debug_info`.
#[derive(Default)]
pub(super) struct Index {
    of_code: Spans<usize>,
    /// In the file and in its supplement.
    pub offsets: [Vec<usize>; 2],
}

impl Index {
    pub fn read(dwarf: &gimli::Dwarf<Bytes>, limit_bytes: usize) -> Result<Self> {
        let (mut code, mut tables) = (Vec::new(), dwarf.debug_aranges.headers());
        while let Some(table) = tables.next()? {
            let mut entries = table.entries();
            while let Some(entry) = entries.next()? {
                code.push((entry.range().begin..entry.range().end, table.debug_info_offset().0));
                check_size(&code, limit_bytes)?;
            }
        }

        // Some compilers list no ranges, and then the unit itself has to be opened.
        let listed: HashSet<_> = code.iter().map(|&(_, offset)| offset).collect();
        let mut offsets = [Vec::new(), Vec::new()];
        for (file, dwarf) in [dwarf].into_iter().chain(dwarf.sup()).enumerate() {
            let mut headers = dwarf.units();
            while let Some(header) = headers.next()? {
                let offset = header.offset().0;
                offsets[file].push(offset);
                check_size(&offsets[file], limit_bytes)?;
                let has_code = matches!(header.type_(), UnitType::Compilation | UnitType::Skeleton(_));
                if file == 0 && has_code && !listed.contains(&offset) {
                    add_code_of(dwarf, header, &mut code, limit_bytes)?;
                }
            }
        }
        Ok(Self { of_code: Spans::new(code), offsets })
    }

    pub fn unit_of_code(&self, address: u64) -> Option<usize> {
        self.of_code.at(address).copied()
    }

    pub fn size_bytes(&self) -> usize {
        self.of_code.size_bytes() + self.offsets.iter().map(|offsets| size_of_val(&**offsets)).sum::<usize>()
    }
}

fn add_code_of(
    dwarf: &gimli::Dwarf<Bytes>,
    header: gimli::UnitHeader<Bytes>,
    code: &mut Vec<(std::ops::Range<u64>, usize)>,
    limit_bytes: usize,
) -> Result<()> {
    let (offset, before) = (header.offset().0, code.len());
    // A unit that is damaged costs only its own lines.
    let unit = match dwarf.unit(header) {
        Err(error) if error != gimli::Error::Io => return Ok(()),
        unit => unit?,
    };
    let mut ranges = dwarf.unit_ranges(&unit)?;
    while let Some(range) = ranges.next()? {
        code.push((range.begin..range.end, offset));
        check_size(code, limit_bytes)?;
    }
    // What `dwz` has moved out of several units borrows the line table of one of them.
    let is_partial =
        || Ok::<_, gimli::Error>(unit.entry(unit.header.root_offset())?.tag() == gimli::DW_TAG_partial_unit);
    if code.len() == before && !is_partial()? {
        code.extend(Lines::read(&unit, limit_bytes)?.sequences.ranges().map(|range| (range, offset)));
    }
    check_size(code, limit_bytes)
}
