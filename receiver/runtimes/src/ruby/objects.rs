//! Ruby's strings and arrays.

use stacktap_ebpf::abi::{
    RUBY_ARRAY, RUBY_STORAGE_FLAG, RUBY_STRING, RUBY_STRING_LENGTH_MASK, RUBY_STRING_LENGTH_SHIFT,
    RUBY_TYPE_MASK, RUBY_USER_SHIFT, RubyLayout, RubyType,
};
use stacktap_model::clean_text;

use crate::common::memory::{MAX_TEXT_BYTES, Memory, is_pointer};

const ARRAY_LENGTH_SHIFT: u32 = RUBY_USER_SHIFT + 3;

pub(super) struct Objects<'a, M> {
    pub memory: &'a M,
    pub layout: &'a RubyLayout,
}

impl<M: Memory> Objects<'_, M> {
    /// The low half of an object's flags, if it is of this type.
    pub fn flags(&self, object: u64, kind: RubyType) -> Option<u32> {
        is_pointer(object)
            .then(|| self.memory.half(object, 0))?
            .filter(|flags| flags & RUBY_TYPE_MASK == kind)
    }

    pub fn string(&self, string: u64) -> Option<String> {
        let (flags, layout) = (self.flags(string, RUBY_STRING)?, self.layout);
        let field = |offset| self.memory.word(string, offset);
        let inline = string + u64::from(layout.string_inline);
        let (text, length) = if flags & RUBY_STORAGE_FLAG != 0 {
            (field(layout.string_pointer)?, field(layout.string_length)?)
        } else if layout.string_inline_length != 0 {
            (inline, field(layout.string_inline_length)?)
        } else {
            (inline, (flags >> RUBY_STRING_LENGTH_SHIFT & RUBY_STRING_LENGTH_MASK).into())
        };
        Some(clean_text(&self.memory.bytes(text, length.min(MAX_TEXT_BYTES))?))
    }

    /// Where an array's items are, and how many.
    pub fn items(&self, array: u64) -> Option<(u64, u64)> {
        let (flags, layout) = (self.flags(array, RUBY_ARRAY)?, self.layout);
        if flags & RUBY_STORAGE_FLAG == 0 {
            return self
                .memory
                .word(array, layout.array_pointer)
                .zip(self.memory.word(array, layout.array_length));
        }
        // Objects of several sizes brought longer strings and longer arrays at once.
        let mask = if layout.string_inline_length == 0 { 3 } else { 127 };
        Some((array + u64::from(layout.array_inline), (flags >> ARRAY_LENGTH_SHIFT & mask).into()))
    }

    pub fn item(&self, array: u64, index: u32) -> Option<u64> {
        let (items, _) = self.items(array).filter(|&(_, count)| u64::from(index) < count)?;
        self.memory.word(items, index.checked_mul(8)?)
    }
}
