use std::borrow::Cow;
use std::sync::Arc;

use object::Pod;

use stacktap_host::OpenFile;

use super::FileVersion;
use super::packed::Packed;
use crate::error::{Error, Result};

const OUT_OF_BOUNDS: Error = Error::Malformed("offset or length");

/// A range of bytes, in a file or in memory.
#[derive(Clone)]
pub(crate) struct Region {
    backing: Backing,
    offset: u64,
    len: u64,
}

#[derive(Clone)]
enum Backing {
    File(Arc<FileVersion>),
    Memory(Arc<Vec<u8>>),
    Packed(Arc<Packed>),
}

impl From<OpenFile> for Region {
    fn from(file: OpenFile) -> Self {
        Self { offset: 0, len: file.stamp().size, backing: Backing::File(Arc::new(FileVersion::new(file))) }
    }
}

impl From<Vec<u8>> for Region {
    fn from(bytes: Vec<u8>) -> Self {
        Self { offset: 0, len: bytes.len() as u64, backing: Backing::Memory(Arc::new(bytes)) }
    }
}

impl Region {
    /// A copy that takes less memory, and more time to read.
    pub fn packed(bytes: &[u8]) -> Result<Self> {
        Ok(Self { offset: 0, len: bytes.len() as u64, backing: Backing::Packed(Packed::new(bytes)?.into()) })
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// The memory that this region keeps alive.
    pub fn resident_bytes(&self) -> usize {
        match &self.backing {
            Backing::File(_) => 0,
            Backing::Memory(bytes) => bytes.len(),
            Backing::Packed(bytes) => bytes.size_bytes(),
        }
    }

    /// `None` for bytes in memory.
    pub fn file(&self) -> Option<&FileVersion> {
        match &self.backing {
            Backing::File(file) => Some(file),
            Backing::Memory(_) | Backing::Packed(_) => None,
        }
    }

    fn check(&self, offset: u64, len: u64) -> Result<()> {
        offset.checked_add(len).filter(|&end| end <= self.len).map(drop).ok_or(OUT_OF_BOUNDS)
    }

    pub fn slice(&self, offset: u64, len: u64) -> Result<Self> {
        self.check(offset, len)?;
        Ok(Self { backing: self.backing.clone(), offset: self.offset + offset, len })
    }

    pub fn tail(&self, offset: u64) -> Result<Self> {
        self.slice(offset, self.len.saturating_sub(offset))
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> Result<()> {
        self.check(offset, out.len() as u64)?;
        match &self.backing {
            Backing::File(file) => file.read_at(self.offset + offset, out),
            Backing::Packed(bytes) => bytes.read_at((self.offset + offset) as usize, out),
            Backing::Memory(bytes) => {
                out.copy_from_slice(&bytes[(self.offset + offset) as usize..][..out.len()]);
                Ok(())
            }
        }
    }

    pub fn read_all(&self, limit: u64, what: &'static str) -> Result<Vec<u8>> {
        if self.len > limit {
            return Err(Error::TooLarge(what));
        }
        let mut bytes = vec![0; self.len as usize];
        self.read_at(0, &mut bytes)?;
        Ok(bytes)
    }

    pub fn read<T: Pod>(&self, offset: u64) -> Result<T> {
        let mut bytes = smallvec::SmallVec::<[u8; 64]>::from_elem(0, size_of::<T>());
        self.read_at(offset, &mut bytes)?;
        plain(&bytes)
    }

    /// Streams the region in blocks, each a whole number of `unit`s except perhaps the last.
    pub fn for_each_block(&self, unit: usize, mut visit: impl FnMut(&[u8])) -> Result<()> {
        let block_bytes = (48 << 10) / unit * unit;
        let mut block = vec![0; self.len.min(block_bytes as u64) as usize];
        for offset in (0..self.len).step_by(block_bytes) {
            block.truncate((self.len - offset).min(block_bytes as u64) as usize);
            self.read_at(offset, &mut block)?;
            visit(&block);
        }
        Ok(())
    }

    /// Streams the region as an array.
    pub fn for_each<T: Pod>(&self, mut visit: impl FnMut(T)) -> Result<()> {
        self.for_each_block(size_of::<T>(), |block| {
            block.chunks_exact(size_of::<T>()).flat_map(plain).for_each(&mut visit)
        })
    }
}

fn plain<T: Pod>(bytes: &[u8]) -> Result<T> {
    object::from_bytes::<T>(bytes).map(|(value, _)| *value).map_err(|()| OUT_OF_BOUNDS)
}

/// Reads a region through a few cached windows, for look-ups that stay close to each other.
pub(crate) struct Reader<'a> {
    region: Cow<'a, Region>,
    windows: [(u64, Vec<u8>); 4],
    next_victim: usize,
}

impl<'a> Reader<'a> {
    const PAGE: u64 = 4096;
    const MAX_READ: u64 = 1 << 20;
    /// Longer names are cut.
    const MAX_STRING: u64 = 8 << 10;

    pub fn new(region: &'a Region) -> Self {
        Self { region: Cow::Borrowed(region), windows: Default::default(), next_victim: 0 }
    }

    pub fn owning(region: Region) -> Self {
        Self { region: Cow::Owned(region), windows: Default::default(), next_victim: 0 }
    }

    pub fn bytes(&mut self, offset: u64, len: u64) -> Result<&[u8]> {
        Ok(&self.at_least(offset, len)?[..len as usize])
    }

    /// The bytes from `offset` to the end of a window that holds `len` of them.
    fn at_least(&mut self, offset: u64, len: u64) -> Result<&[u8]> {
        self.region.check(offset, len)?;
        if len > Self::MAX_READ {
            return Err(Error::TooLarge("record"));
        }
        let covers =
            |(start, bytes): &(u64, Vec<u8>)| *start <= offset && offset + len <= start + bytes.len() as u64;
        let index = match self.windows.iter().position(covers) {
            Some(index) => index,
            None => {
                self.next_victim = (self.next_victim + 1) % self.windows.len();
                let (start, bytes) = &mut self.windows[self.next_victim];
                *start = offset / Self::PAGE * Self::PAGE;
                bytes.resize(
                    ((offset + len).next_multiple_of(Self::PAGE).min(self.region.len) - *start) as usize,
                    0,
                );
                self.region.read_at(*start, bytes).inspect_err(|_| bytes.clear())?;
                self.next_victim
            }
        };
        let (start, bytes) = &self.windows[index];
        Ok(&bytes[(offset - start) as usize..])
    }

    /// At least one byte from `offset` on: as many as are at hand.
    pub fn some(&mut self, offset: u64) -> Result<&[u8]> {
        self.at_least(offset, 1)
    }

    pub fn u32(&mut self, offset: u64) -> Result<u32> {
        Ok(plain::<object::U32<object::LittleEndian>>(self.bytes(offset, 4)?)?.get(object::LittleEndian))
    }

    /// A string that ends in NUL.
    pub fn string(&mut self, offset: u64) -> Result<&[u8]> {
        let longest = Self::MAX_STRING.min(self.region.len.saturating_sub(offset));
        let len = match self.some(offset)?.iter().position(|&byte| byte == 0) {
            Some(len) => len as u64,
            None => self
                .bytes(offset, longest)?
                .iter()
                .position(|&byte| byte == 0)
                .map_or(longest, |len| len as u64),
        };
        self.bytes(offset, len.min(longest))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(64))]

        #[test]
        fn a_reader_agrees_with_the_bytes(is_packed: bool, reads in prop::collection::vec((0..41_000u64, 0..9000u64), 1..40)) {
            let bytes: Vec<u8> = (0..40_000u32).map(|index| (index % 251) as u8).collect();
            let region = if is_packed { Region::packed(&bytes).unwrap() } else { Region::from(bytes.clone()) };
            let mut reader = Reader::new(&region);
            for (offset, len) in reads {
                prop_assert_eq!(reader.bytes(offset, len).ok(), bytes.get(offset as usize..(offset + len) as usize));
                let string = bytes.get(offset as usize..).filter(|rest| !rest.is_empty());
                prop_assert_eq!(reader.string(offset).ok(), string.and_then(|rest| rest.split(|&byte| byte == 0).next()));
            }
        }
    }
}
