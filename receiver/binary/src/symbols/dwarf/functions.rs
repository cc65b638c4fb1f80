//! The functions of one unit, and the calls that were inlined into one function.

use std::ops::Range;

use gimli::{AttributeValue, DwTag, UnitOffset, constants};

use super::bytes::Bytes;
use super::lines::Place;
use super::objects::Unit;
use super::spans::Spans;
use super::{TOO_LARGE, check_size};
use crate::error::{Error, Result};

const MAX_NESTING: isize = 1000;
/// Each look-up passes over all that its function has.
const MAX_CALLS: usize = 1 << 18;

type Entry = gimli::DebuggingInformationEntry<Bytes>;

/// The offset of each one's entry in its unit.
pub(super) struct Functions(Spans<usize>);

/// One range of the code of an inlined call.
pub(super) struct Call {
    code: Range<u64>,
    pub entry: usize,
    /// In its caller.
    pub site: Place,
    depth: i32,
}

/// Each comes before those that are inlined into it.
pub(super) struct Calls(Box<[Call]>);

impl Functions {
    pub fn read(unit: &Unit, limit_bytes: usize) -> Result<Self> {
        let mut functions = Vec::new();
        for_each_range(unit, None, constants::DW_TAG_subprogram, |code, entry| {
            functions.push((code, entry.offset.0));
            check_size(&functions, limit_bytes)
        })?;
        Ok(Self(Spans::new(functions)))
    }

    pub fn at(&self, address: u64) -> Option<usize> {
        self.0.at(address).copied()
    }

    pub fn size_bytes(&self) -> usize {
        self.0.size_bytes()
    }
}

impl Calls {
    pub fn read(unit: &Unit, function: usize) -> Result<Self> {
        let mut calls = Vec::new();
        for_each_range(unit, Some(function), constants::DW_TAG_inlined_subroutine, |code, entry| {
            let number = |name| match entry.attr_value(name)? {
                AttributeValue::FileIndex(index) => Some(index as u32),
                other => other.udata_value().map(|number| number as u32),
            };
            let site = Place {
                file: number(constants::DW_AT_call_file).unwrap_or(Place::UNKNOWN.file),
                line: number(constants::DW_AT_call_line).unwrap_or(0),
            };
            calls.push(Call { code, entry: entry.offset.0, site, depth: entry.depth as i32 });
            (calls.len() <= MAX_CALLS).then_some(()).ok_or(TOO_LARGE)
        })?;
        Ok(Self(calls.into()))
    }

    /// The outermost first.
    pub fn at(&self, address: u64) -> Vec<&Call> {
        let mut chain = Vec::<&Call>::new();
        for call in self.0.iter().filter(|call| call.code.contains(&address)) {
            chain.extend(chain.last().is_none_or(|caller| caller.depth < call.depth).then_some(call));
        }
        chain
    }

    pub fn size_bytes(&self) -> usize {
        size_of::<(usize, Self)>() + size_of_val(&*self.0)
    }
}

/// Visits the code of the entries with this tag: in the whole unit, or below the entry at `root`.
fn for_each_range(
    Unit { dwarf, unit, .. }: &Unit,
    root: Option<usize>,
    tag: DwTag,
    mut visit: impl FnMut(Range<u64>, &Entry) -> Result<()>,
) -> Result<()> {
    let (mut entries, mut entry) = (unit.entries_raw(root.map(UnitOffset))?, Entry::null());
    // Zig leaves room in a unit, as zeros. Each reads as the end of one more level.
    let mut outermost = 0;
    while !entries.is_empty() {
        (entry.offset, entry.depth) = (entries.next_offset(), entries.next_depth());
        if root.is_some_and(|root| root != entry.offset.0 && entry.depth <= 0) {
            break;
        }
        outermost = entry.depth.min(outermost);
        if entry.depth - outermost > MAX_NESTING {
            return Err(Error::Malformed("DWARF: its entries nest too deeply"));
        }
        let Some(abbreviation) = entries.read_abbreviation()? else { continue };
        if abbreviation.tag() != tag {
            entries.skip_attributes(abbreviation.attributes())?;
            continue;
        }
        entries.read_attributes(abbreviation.attributes(), &mut entry.attrs)?;
        let mut ranges = dwarf.die_ranges(unit, &entry)?;
        while let Some(range) = ranges.next()? {
            if range.begin < range.end {
                visit(range.begin..range.end, &entry)?;
            }
        }
    }
    Ok(())
}
