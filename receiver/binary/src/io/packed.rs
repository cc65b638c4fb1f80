//! Bytes in memory, compressed in blocks so that any part can be read without the rest.

use crate::error::Result;

const BLOCK_BYTES: usize = 16 << 10;
const FASTEST_LEVEL: i32 = 1;

pub(super) struct Packed(Vec<Box<[u8]>>);

impl Packed {
    pub fn new(bytes: &[u8]) -> Result<Self> {
        let mut compressor = zstd::bulk::Compressor::new(FASTEST_LEVEL)?;
        let blocks = bytes.chunks(BLOCK_BYTES).map(|block| Ok(compressor.compress(block)?[..].into()));
        blocks.collect::<Result<_>>().map(Self)
    }

    pub fn size_bytes(&self) -> usize {
        self.0.iter().map(|block| block.len()).sum()
    }

    /// The range must lie within the bytes.
    pub fn read_at(&self, mut offset: usize, mut out: &mut [u8]) -> Result<()> {
        while !out.is_empty() {
            let block = zstd::bulk::decompress(&self.0[offset / BLOCK_BYTES], BLOCK_BYTES)?;
            let part = &block[offset % BLOCK_BYTES..];
            let count = part.len().min(out.len());
            out[..count].copy_from_slice(&part[..count]);
            (offset, out) = (offset + count, &mut out[count..]);
        }
        Ok(())
    }
}
