//! The line table of one unit.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;

use super::bytes::Bytes;
use super::check_size;
use super::objects::Unit;
use super::spans::Spans;
use crate::error::Result;

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Place {
    /// An index into the unit's list of files.
    pub file: u32,
    pub line: u32,
}

impl Place {
    pub const UNKNOWN: Self = Self { file: u32::MAX, line: 0 };
}

#[derive(Default)]
pub(super) struct Lines {
    /// Each with the indices of its rows.
    pub sequences: Spans<Range<usize>>,
    /// An executable's code spans less than 4 GiB, so the low half of an address will do.
    rows: Box<[(u32, Place)]>,
}

impl Lines {
    pub fn read(unit: &gimli::Unit<Bytes>, limit_bytes: usize) -> Result<Self> {
        let Some(mut program) = unit.line_program.clone().map(|program| program.rows()) else {
            return Ok(Self::default());
        };
        let (mut sequences, mut rows, mut open) = (Vec::new(), Vec::<(u32, Place)>::new(), None);
        while let Some((_, row)) = program.next_row()? {
            let (start, first) = *open.get_or_insert((row.address(), rows.len()));
            if row.end_sequence() {
                sequences.push((start..row.address(), first..rows.len()));
                open = None;
                check_size(&sequences, limit_bytes)?;
                continue;
            }
            let line = row.line().map_or(0, |line| line.get() as u32);
            let (address, place) = (row.address() as u32, Place { file: row.file_index() as u32, line });
            // Of the rows for one address, the last describes its instruction.
            if rows[first..].last().is_some_and(|&(last, _)| last == address) {
                rows.pop();
            }
            if rows[first..].last().is_none_or(|&(_, last)| last != place) {
                rows.push((address, place));
                check_size(&rows, limit_bytes)?;
            }
        }
        Ok(Self { sequences: Spans::new(sequences), rows: rows.into() })
    }

    pub fn at(&self, address: u64) -> Option<Place> {
        let rows = &self.rows[self.sequences.at(address)?.clone()];
        let distance = |address: u32| address.wrapping_sub(rows[0].0);
        let count = rows.partition_point(|&(start, _)| distance(start) <= distance(address as u32));
        rows[..count].last().map(|&(_, place)| place)
    }

    pub fn size_bytes(&self) -> usize {
        self.sequences.size_bytes() + size_of_val(&*self.rows)
    }
}

/// Of the file with this index. It is empty if there is none.
pub(super) fn path(Unit { dwarf, unit, .. }: &Unit, index: u32) -> Result<Vec<u8>> {
    let header = unit.line_program.as_ref().map(|program| program.header());
    // Files are counted from 1 before DWARF 5.
    let header = header.filter(|header| index > 0 || header.version() >= 5);
    let Some((header, file)) = header.and_then(|header| Some((header, header.file(index.into())?))) else {
        return Ok(Vec::new());
    };
    // The first folder is that of the compiler.
    let folder = file.directory(header).filter(|_| file.directory_index() != 0);
    let parts = folder.into_iter().chain([file.path_name()]).map(|part| dwarf.attr_string(unit, part));
    let mut path = PathBuf::new();
    for part in unit.comp_dir.clone().map(Ok).into_iter().chain(parts) {
        path.push(OsStr::from_bytes(&part?.text()?));
    }
    Ok(path.into_os_string().into_vec())
}
