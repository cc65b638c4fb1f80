//! From offsets in machine code to offsets in IL, by what the compilers record for debuggers.

use crate::common::memory::Memory;

const HAS_PATCHPOINTS: u8 = 1;
const HAS_INLINING: u8 = 2;
/// In place of the size of the bounds: a profiler has rewritten the IL, and the original bounds follow its own.
const IS_INSTRUMENTED: u32 = u32::MAX;
const MAX_HEADER_BYTES: usize = 24;
const MAX_ENTRIES: u32 = 1 << 16;
const PACKED_SOURCE_BITS: u32 = 2;

/// What the machine code from some offset on was compiled from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Epilogue,
    Prologue,
    Nothing,
    Il(u32),
}

impl Source {
    fn new(encoded: u32) -> Self {
        let special = [Self::Epilogue, Self::Prologue, Self::Nothing].get(encoded as usize);
        special.copied().unwrap_or_else(|| Self::Il(encoded - 3))
    }
}

/// Numbers of three bits in each nibble, the highest first. The fourth says that more follow.
struct Nibbles<'a> {
    bytes: &'a [u8],
    count: usize,
}

impl Nibbles<'_> {
    fn next(&mut self) -> Option<u32> {
        let mut value = 0u32;
        loop {
            let nibble = self.bytes.get(self.count / 2)? >> (self.count % 2 * 4);
            self.count += 1;
            value = value.checked_mul(8)? | u32::from(nibble & 7);
            if nibble & 8 == 0 {
                return Some(value);
            }
        }
    }
}

/// The JIT's record begins with flags, and with what those announce.
pub fn skip_preamble(memory: &impl Memory, record: u64, major: u32) -> Option<u64> {
    let (flags, mut next) = (memory.bytes(record, 1)?[0], record.checked_add(1)?);
    if flags & HAS_PATCHPOINTS != 0 {
        let count_at = if major >= 10 { 16 } else { 8 };
        let locals = memory.half(next, count_at)?;
        let bytes = u64::from(count_at) + 24 + 4 * u64::from(locals);
        next = next.checked_add(bytes)?;
    }
    if flags & HAS_INLINING != 0 {
        next = next.checked_add(4 + u64::from(memory.half(next, 0)?))?;
    }
    Some(next)
}

/// In the order of the machine code.
pub fn read(memory: &impl Memory, record: u64, major: u32) -> Option<Vec<(u32, Source)>> {
    let mut header = [0; MAX_HEADER_BYTES];
    let count = memory.read(record, &mut header);
    let mut sizes = Nibbles { bytes: &header[..count], count: 0 };
    let (skipped, bytes) = match sizes.next()? {
        IS_INSTRUMENTED => (sizes.next()?, sizes.next()?),
        bytes => (0, bytes),
    };
    let _of_variables = sizes.next()?;
    let start = record.checked_add(sizes.count.div_ceil(2) as u64 + u64::from(skipped))?;
    decode(&memory.bytes(start, bytes.into())?, major >= 10)
}

pub(super) fn decode(bytes: &[u8], is_packed: bool) -> Option<Vec<(u32, Source)>> {
    let (mut nibbles, mut offset, mut bounds) = (Nibbles { bytes, count: 0 }, 0u32, Vec::new());
    let count = nibbles.next().filter(|&count| count <= MAX_ENTRIES)?;
    let mut add = |distance: u32, source: u32| {
        offset = offset.checked_add(distance)?;
        bounds.push((offset, Source::new(source)));
        Some(())
    };
    if is_packed {
        let mut width = || nibbles.next().filter(|&bits| bits < 24).map(|bits| bits + 1);
        let (distance_bits, il_bits) = (width()?, width()?);
        let entries = &bytes[nibbles.count.div_ceil(2)..];
        let entry_bits = (PACKED_SOURCE_BITS + distance_bits + il_bits) as usize;
        for first_bit in (0..count as usize).map(|index| index * entry_bits) {
            let own = entries.get(first_bit / 8..(first_bit + entry_bits).div_ceil(8))?;
            let entry = own.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte)) >> (first_bit % 8);
            let field = |from: u32, bits: u32| (entry >> (PACKED_SOURCE_BITS + from)) as u32 % (1 << bits);
            add(field(0, distance_bits), field(distance_bits, il_bits))?;
        }
    } else {
        for _ in 0..count {
            add(nibbles.next()?, nibbles.next()?)?;
            let _kind_of_source = nibbles.next()?;
        }
    }
    Some(bounds)
}
