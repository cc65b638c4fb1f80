//! The memory of a profiled process: as it is now, or as the kernel side saw it.

use std::cell::RefCell;
use std::collections::HashMap;

use stacktap_ebpf::Description;
use stacktap_host::ProcessMemory;
use zerocopy::IntoBytes;

/// A longer name or path is shortened.
pub(crate) const MAX_TEXT_BYTES: u64 = 4096;
const MAX_READ_BYTES: u64 = 1 << 20;
pub(crate) const PAGE_BYTES: u64 = 4096;

pub(crate) trait Memory {
    /// Returns how many bytes, from the first, could be read.
    fn read(&self, address: u64, out: &mut [u8]) -> usize;

    fn bytes(&self, address: u64, length: u64) -> Option<Vec<u8>> {
        let mut bytes = vec![0; (length <= MAX_READ_BYTES).then_some(length)? as usize];
        (self.read(address, &mut bytes) == bytes.len()).then_some(bytes)
    }

    /// The word at `offset` from `base`.
    fn word(&self, base: u64, offset: u32) -> Option<u64> {
        let mut word = 0u64;
        (self.read(base.checked_add(offset.into())?, word.as_mut_bytes()) == 8).then_some(word)
    }

    fn half(&self, base: u64, offset: u32) -> Option<u32> {
        let mut half = 0u32;
        (self.read(base.checked_add(offset.into())?, half.as_mut_bytes()) == 4).then_some(half)
    }

    fn short(&self, base: u64, offset: u32) -> Option<u16> {
        let mut short = 0u16;
        (self.read(base.checked_add(offset.into())?, short.as_mut_bytes()) == 2).then_some(short)
    }

    /// As many of `count` words as can be read.
    fn words(&self, address: u64, count: usize) -> Vec<u64> {
        let mut words = vec![0; count];
        let bytes = self.read(address, words.as_mut_bytes());
        words.truncate(bytes / 8);
        words
    }

    /// Text that ends in NUL, within `limit` bytes.
    fn c_string(&self, address: u64, limit: usize) -> Option<Vec<u8>> {
        let mut text = vec![0; limit];
        let length = self.read(address, &mut text);
        text.truncate(text[..length].iter().position(|&byte| byte == 0)?);
        Some(text)
    }
}

/// Whether a word can be the address of a struct.
pub(crate) fn is_pointer(word: u64) -> bool {
    word.is_multiple_of(8) && (16 * PAGE_BYTES..1 << 56).contains(&word)
}

/// Gives `work` a way to make many small reads in a short time.
pub fn with_cached_reads<T>(
    memory: ProcessMemory,
    work: impl FnOnce(&dyn Fn(u64, &mut [u8]) -> usize) -> T,
) -> T {
    let memory = Cached::new(&memory);
    work(&|address, out| memory.read(address, out))
}

/// Reads each block once. It is for one short job, since it never learns of a change.
pub(crate) struct Cached<'a, M> {
    memory: &'a M,
    /// It divides a page.
    block_bytes: u64,
    blocks: RefCell<HashMap<u64, Option<Vec<u8>>>>,
}

impl<'a, M: Memory> Cached<'a, M> {
    const MAX_BLOCKS: usize = 256;

    pub fn new(memory: &'a M) -> Self {
        Self { memory, block_bytes: 1024, blocks: RefCell::default() }
    }

    /// For a job that reads most of the pages that it touches.
    pub fn by_pages(memory: &'a M) -> Self {
        Self { block_bytes: PAGE_BYTES, ..Self::new(memory) }
    }
}

impl<M: Memory> Memory for Cached<'_, M> {
    fn read(&self, address: u64, out: &mut [u8]) -> usize {
        let start = address - address % self.block_bytes;
        if address - start + out.len() as u64 > self.block_bytes {
            return self.memory.read(address, out);
        }
        let mut blocks = self.blocks.borrow_mut();
        if blocks.len() == Self::MAX_BLOCKS {
            blocks.clear();
        }
        let block = blocks.entry(start).or_insert_with(|| self.memory.bytes(start, self.block_bytes));
        block.as_ref().map_or(0, |bytes| Snapshot { start, bytes }.read(address, out))
    }
}

/// Memory that has been copied.
pub(crate) struct Snapshot<'a> {
    pub start: u64,
    pub bytes: &'a [u8],
}

impl Memory for Snapshot<'_> {
    fn read(&self, address: u64, out: &mut [u8]) -> usize {
        let rest = self.bytes.get(address.wrapping_sub(self.start) as usize..).unwrap_or_default();
        let length = rest.len().min(out.len());
        out[..length].copy_from_slice(&rest[..length]);
        length
    }
}

impl Memory for ProcessMemory {
    fn read(&self, address: u64, out: &mut [u8]) -> usize {
        self.copy(address, out)
    }
}

/// The ranges of a description and, for what they lack, perhaps the live process.
pub(crate) struct Described<'a> {
    pub description: &'a Description,
    pub live: Option<ProcessMemory>,
}

impl Memory for Described<'_> {
    fn read(&self, address: u64, out: &mut [u8]) -> usize {
        let range = self.description.bytes_at(address).unwrap_or_default();
        let length = range.len().min(out.len());
        out[..length].copy_from_slice(&range[..length]);
        match self.live {
            Some(live) if length < out.len() => {
                length + live.read(address + length as u64, &mut out[length..])
            }
            _ => length,
        }
    }
}

impl<'a> Described<'a> {
    pub fn new(description: &'a Description, processes: &[ProcessMemory]) -> Self {
        Self { description, live: processes.first().copied() }
    }

    /// Reads from the description alone if they suffice. Otherwise the live process fills in, provided
    /// that these fields of `object` are afterwards still what they were: the object was not freed.
    pub fn read_consistently<T>(
        &self,
        object: u64,
        fields: &[u32],
        read: impl Fn(&Self) -> Option<T>,
    ) -> Option<T> {
        let copied = Self { live: None, ..*self };
        read(&copied).or_else(|| {
            let (live, value) = (self.live?, read(self)?);
            let is_unchanged =
                |&field| live.word(object, field).is_some_and(|now| Some(now) == copied.word(object, field));
            fields.iter().all(is_unchanged).then_some(value)
        })
    }
}

/// Memory that starts at address 0, for tests.
#[cfg(test)]
impl Memory for Vec<u8> {
    fn read(&self, address: u64, out: &mut [u8]) -> usize {
        Snapshot { start: 0, bytes: self }.read(address, out)
    }
}
