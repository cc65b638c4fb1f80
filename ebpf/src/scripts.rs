//! What the kernel side sends about the code of interpreters.

use zerocopy::FromBytes;

use crate::shared::{DescriptionHeader, ExcerptHeader};

/// The memory that names one piece of script code, as it was when the code was first sampled.
pub struct Description {
    pub header: DescriptionHeader,
    excerpts: Box<[u8]>,
}

impl Description {
    pub fn parse(record: &[u8]) -> Option<Self> {
        let (header, excerpts) = DescriptionHeader::read_from_prefix(record).ok()?;
        Some(Self { header, excerpts: excerpts.into() })
    }

    /// The bytes from `address` to the end of the longest excerpt that has it.
    pub fn bytes_at(&self, address: u64) -> Option<&[u8]> {
        let mut rest = &*self.excerpts;
        let excerpts = std::iter::from_fn(|| {
            let (header, bytes) = ExcerptHeader::read_from_prefix(rest).ok()?;
            let excerpt = bytes.get(..header.length as usize)?;
            rest = bytes.get(excerpt.len().next_multiple_of(8)..)?;
            Some((header.address, excerpt))
        });
        excerpts
            .filter_map(|(start, bytes)| bytes.get(address.checked_sub(start)? as usize..))
            .max_by_key(|bytes| bytes.len())
    }

    pub fn size_bytes(&self) -> usize {
        size_of::<Self>() + self.excerpts.len()
    }
}

/// The `executable_key` that the samples of a program will have. It is `executable_key` in C.
pub fn executable_key(inode: u64, size: u64) -> u64 {
    let stir = |value: u64| (value ^ value >> 32).wrapping_mul(0xd6e8_feb8_6659_fd93);
    let value = stir(stir(size << 32 ^ u64::from(inode as u32)));
    value ^ value >> 32 | 1
}
