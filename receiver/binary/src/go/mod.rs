//! The table that Go's runtime keeps for its own tracebacks. Stripping does not remove it.

mod build;
mod lines;
mod locate;
mod rows;
mod rows_arm64;

use std::ops::Range;

pub(crate) use lines::{GoFunctions, GoLines};

use crate::error::{Error, Result};
use crate::io::{Reader, Region, SortedTable};
use crate::machine::INSTRUCTION_UNIT;

const BAD: Error = Error::Malformed("Go line table");
/// Bounds the work on one function's table.
const MAX_STEPS: usize = 1 << 18;

pub(crate) struct GoTable {
    layout: Layout,
    code: Range<u64>,
    /// From the entry address of each function to its record in `records`, then the end of the code.
    index: SortedTable,
    records: Region,
    names: Region,
    units: Region,
    files: Region,
    steps: Region,
    /// Where the trees of inlined calls are counted from.
    function_data: Option<Region>,
}

#[derive(Clone, Copy, PartialEq)]
enum Layout {
    Go118,
    Go120,
}

/// The runtime's `_func`.
struct Function {
    code: Range<u64>,
    record: u64,
}

/// Byte offsets in a `_func`.
mod field {
    pub const NAME: u64 = 4;
    pub const FRAME_SIZES: u64 = 16;
    pub const FILES: u64 = 20;
    pub const LINES: u64 = 24;
    pub const TABLE_COUNT: u64 = 28;
    pub const UNIT: u64 = 32;
    /// From Go 1.20.
    pub const START_LINE: u64 = 36;
}

impl GoTable {
    pub fn covers(&self, address: u64) -> bool {
        self.code.contains(&address)
    }
}

impl Layout {
    /// The last word of a `_func`: an id, flags, padding and the count of data offsets.
    fn flags_offset(self) -> u64 {
        if self == Self::Go118 { 36 } else { 40 }
    }
}

struct GoReader<'a> {
    table: &'a GoTable,
    index: Reader<'a>,
    records: Reader<'a>,
    names: Reader<'a>,
    steps: Reader<'a>,
}

impl<'a> GoReader<'a> {
    fn new(table: &'a GoTable) -> Self {
        let [index, records, names, steps] =
            [&table.index.entries, &table.records, &table.names, &table.steps].map(Reader::new);
        Self { table, index, records, names, steps }
    }

    fn position_of(&mut self, address: u64) -> Result<u64> {
        self.table.index.search(&mut self.index, address)
    }

    /// `None` past the last function.
    fn function(&mut self, position: u64) -> Result<Option<Function>> {
        if position + 1 >= self.table.index.len() {
            return Ok(None);
        }
        let (start, record) = self.table.index.get(&mut self.index, position)?;
        let (end, _) = self.table.index.get(&mut self.index, position + 1)?;
        Ok(Some(Function { code: start..end, record: record.into() }))
    }

    fn field(&mut self, function: &Function, offset: u64) -> Result<u32> {
        self.records.u32(function.record + offset)
    }

    fn name(&mut self, function: &Function) -> Result<&[u8]> {
        let offset = self.field(function, field::NAME)?;
        self.names.string(offset.into())
    }

    /// Calls `visit` with each range of code and its value, while it returns true.
    fn walk(
        &mut self,
        function: &Function,
        table: u32,
        mut visit: impl FnMut(Range<u64>, i32) -> bool,
    ) -> Result<()> {
        let (mut offset, mut address, mut value) = (u64::from(table), function.code.start, -1i32);
        let (mut number, mut shift, mut has_value) = (0u32, 0, false);
        // The table alternates two varints: a zig-zag change of value, then a length of code.
        while table != 0 && offset - u64::from(table) < MAX_STEPS as u64 {
            let bytes = self.steps.some(offset)?;
            offset += bytes.len() as u64;
            for byte in bytes {
                number |= u32::from(byte & 0x7f).checked_shl(shift).ok_or(BAD)?;
                shift += 7;
                if byte & 0x80 != 0 {
                    continue;
                }
                if has_value {
                    let end = address.checked_add(u64::from(number) * INSTRUCTION_UNIT).ok_or(BAD)?;
                    if !visit(address..end, value) {
                        return Ok(());
                    }
                    address = end;
                } else if number == 0 && address != function.code.start {
                    return Ok(());
                } else {
                    value = value.wrapping_add((number >> 1) as i32 ^ -((number & 1) as i32));
                }
                (number, shift, has_value) = (0, 0, !has_value);
            }
        }
        Ok(())
    }

    /// `None` where the table has no entry for the address, or has -1.
    fn value_at(&mut self, function: &Function, table: u32, address: u64) -> Result<Option<u32>> {
        let mut found = None;
        self.walk(function, table, |code, value| {
            found = u32::try_from(value).ok().filter(|_| address < code.end);
            address >= code.end
        })?;
        Ok(found)
    }
}
