//! Reads the objects of V8's heap. They may move meanwhile, so every type is checked.

use super::layout::{Layout, WORD};
use crate::common::memory::{MAX_TEXT_BYTES, Memory};

/// The parts of a string's type.
const FORM_MASK: u32 = 7;
const SEQUENTIAL: u32 = 0;
const JOINED: u32 = 1;
const EXTERNAL: u32 = 2;
const SLICED: u32 = 3;
const THIN: u32 = 5;
const IS_NARROW: u32 = 8;
const HAS_NO_DATA_POINTER: u32 = 16;
const MAX_STRING_PARTS: usize = 256;

/// The address of an object, without its tag.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Object(pub u64);

impl Object {
    /// Also of a weak reference.
    pub fn tagged(value: u64) -> Option<Self> {
        (value & 5 == 1 && value >> 56 == 0).then_some(Self(value & !7))
    }
}

/// Characters that lie side by side.
#[derive(Clone, Copy)]
pub struct Characters {
    address: u64,
    pub count: u32,
    is_narrow: bool,
}

impl Characters {
    #[cfg(test)]
    pub fn narrow(address: u64, count: u32) -> Self {
        Self { address, count, is_narrow: true }
    }

    pub fn read(self, memory: &impl Memory, from: u32, count: u32) -> Option<Vec<u16>> {
        let (width, count) = (if self.is_narrow { 1 } else { 2 }, count.min(self.count.checked_sub(from)?));
        let bytes =
            memory.bytes(self.address.checked_add(u64::from(from) * width)?, u64::from(count) * width)?;
        Some(match self.is_narrow {
            true => bytes.into_iter().map(u16::from).collect(),
            false => bytes.as_chunks().0.iter().copied().map(u16::from_le_bytes).collect(),
        })
    }
}

pub struct Heap<'a, M> {
    pub memory: &'a M,
    pub layout: &'a Layout,
}

impl<M: Memory> Heap<'_, M> {
    pub fn object(&self, holder: Object, offset: u32) -> Option<Object> {
        Object::tagged(self.memory.word(holder.0, offset)?)
    }

    pub fn integer(&self, holder: Object, offset: u32) -> Option<i32> {
        self.memory
            .word(holder.0, offset)
            .filter(|&value| value as u32 == 0)
            .map(|value| (value >> 32) as i32)
    }

    pub fn type_of(&self, object: Object) -> Option<u32> {
        self.memory.short(self.object(object, 0)?.0, self.layout.offsets.map_type).map(u32::from)
    }

    pub fn typed(&self, holder: Object, offset: u32, wanted: u32) -> Option<Object> {
        self.object(holder, offset).filter(|&object| self.type_of(object) == Some(wanted))
    }

    pub fn length(&self, array: Object) -> Option<u32> {
        self.integer(array, self.layout.array_length)?.try_into().ok()
    }

    pub fn item(&self, array: Object, index: u32) -> Option<Object> {
        let offset = index.checked_mul(WORD)?.checked_add(self.layout.array_items)?;
        (index < self.length(array)?).then(|| self.object(array, offset))?
    }

    pub fn byte_array(&self, array: Object) -> Option<Vec<u8>> {
        self.memory.bytes(array.0 + u64::from(self.layout.array_items), self.length(array)?.into())
    }

    /// The parts of a string, in order, as far as `limit` characters reach. `None` if it is no string.
    pub fn parts(&self, string: Object, limit: u32) -> Option<Vec<Characters>> {
        let (first, second) = (self.layout.string_first, self.layout.string_first + WORD);
        let (mut parts, mut count, mut waiting) = (Vec::new(), 0u32, vec![(string, 0, None)]);
        for _ in 0..MAX_STRING_PARTS {
            let Some((string, skipped, length)) = waiting.pop().filter(|_| count < limit) else {
                return Some(parts);
            };
            let kind = self.type_of(string).filter(|&kind| kind < self.layout.first_other_type)?;
            let length = length.or_else(|| self.memory.half(string.0, self.layout.string_length))?;
            let address = match kind & FORM_MASK {
                SEQUENTIAL => string.0 + u64::from(first),
                EXTERNAL if kind & HAS_NO_DATA_POINTER == 0 => self.memory.word(string.0, second)?,
                JOINED => {
                    waiting.extend([
                        (self.object(string, second)?, 0, None),
                        (self.object(string, first)?, 0, None),
                    ]);
                    continue;
                }
                form @ (SLICED | THIN) => {
                    let skipped = if form == SLICED { self.integer(string, second)? as u32 } else { skipped };
                    waiting.push((self.object(string, first)?, skipped, Some(length)));
                    continue;
                }
                _ => return None,
            };
            let is_narrow = kind & IS_NARROW != 0;
            let address = address.checked_add(u64::from(skipped) << u32::from(!is_narrow))?;
            parts.extend((length > 0).then_some(Characters { address, count: length, is_narrow }));
            count = count.saturating_add(length);
        }
        None
    }

    pub fn text(&self, string: Object) -> Option<String> {
        let mut characters = Vec::new();
        for part in self.parts(string, MAX_TEXT_BYTES as u32)? {
            characters.extend(part.read(self.memory, 0, MAX_TEXT_BYTES as u32 - characters.len() as u32)?);
        }
        Some(stacktap_model::clean_text(String::from_utf16_lossy(&characters).as_bytes()))
    }

    /// Empty if the field holds something else, such as `undefined`.
    pub fn optional_text(&self, holder: Object, offset: u32) -> Option<String> {
        match Object::tagged(self.memory.word(holder.0, offset)?) {
            Some(value) if self.type_of(value)? < self.layout.first_other_type => self.text(value),
            _ => Some(String::new()),
        }
    }
}
