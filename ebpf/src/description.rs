//! The memory that names a piece of script code.

use zerocopy::FromBytes;

use crate::abi::{DescriptionHeader, RangeHeader};

/// Copies of the memory that names one piece of script code, as it was when the code was first sampled.
pub struct Description {
    pub header: DescriptionHeader,
    ranges: Box<[u8]>,
}

impl Description {
    pub fn parse(record: &[u8]) -> Option<Self> {
        let (header, ranges) = DescriptionHeader::read_from_prefix(record).ok()?;
        Some(Self { header, ranges: ranges.into() })
    }

    /// The bytes from `address` to the end of the longest range that has it.
    pub fn bytes_at(&self, address: u64) -> Option<&[u8]> {
        let mut rest = &*self.ranges;
        let ranges = std::iter::from_fn(|| {
            let (header, bytes) = RangeHeader::read_from_prefix(rest).ok()?;
            let range = bytes.get(..header.length as usize)?;
            rest = bytes.get(range.len().next_multiple_of(8)..)?;
            Some((header.address, range))
        });
        ranges
            .filter_map(|(start, bytes)| bytes.get(address.checked_sub(start)? as usize..))
            .max_by_key(|bytes| bytes.len())
    }

    pub fn size_bytes(&self) -> usize {
        size_of::<Self>() + self.ranges.len()
    }
}
