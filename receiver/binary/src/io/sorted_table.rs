use super::{Allowance, Reader, Region};
use crate::error::{Error, Result};

const ENTRY_BYTES: u64 = 8;
const ENTRIES_PER_FENCE: u64 = 256;
const MAX_ENTRIES: u64 = 16 << 20;

/// Pairs of 32-bit numbers on disk, sorted by the first: an address as a signed offset from a base.
/// `.eh_frame_hdr` and Go's function table both have this form. One key in 256 is kept in memory.
pub(crate) struct SortedTable {
    pub entries: Region,
    base: u64,
    fences: Vec<u64>,
    _memory: Allowance,
}

impl SortedTable {
    pub fn new(entries: Region, base: u64) -> Result<Self> {
        let resident_bytes = entries.len() / ENTRIES_PER_FENCE + entries.resident_bytes() as u64;
        let _memory = Allowance::of(resident_bytes, "function index")?;
        let mut table = Self { entries, base, fences: Vec::new(), _memory };
        if table.len() > MAX_ENTRIES {
            return Err(Error::TooLarge("function index"));
        }
        let mut reader = Reader::new(&table.entries);
        let fences = (0..table.len()).step_by(ENTRIES_PER_FENCE as usize);
        table.fences = fences.map(|index| Ok(table.get(&mut reader, index)?.0)).collect::<Result<_>>()?;
        Ok(table)
    }

    pub fn len(&self) -> u64 {
        self.entries.len() / ENTRY_BYTES
    }

    /// `reader` must read [`Self::entries`].
    pub fn get(&self, reader: &mut Reader<'_>, index: u64) -> Result<(u64, u32)> {
        let offset = reader.u32(index * ENTRY_BYTES)? as i32;
        Ok((self.base.wrapping_add_signed(offset.into()), reader.u32(index * ENTRY_BYTES + 4)?))
    }

    /// The last entry at or below `address`, or else the first.
    pub fn search(&self, reader: &mut Reader<'_>, address: u64) -> Result<u64> {
        let fence = self.fences.partition_point(|&key| key <= address).saturating_sub(1);
        let mut first = fence as u64 * ENTRIES_PER_FENCE;
        let mut count = ENTRIES_PER_FENCE.min(self.len() - first);
        while count > 1 {
            let half = count / 2;
            if self.get(reader, first + half)?.0 <= address {
                first += half;
            }
            count -= half;
        }
        Ok(first)
    }
}
