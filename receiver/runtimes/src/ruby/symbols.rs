//! Ruby's table from ids to names.
//!
//! Nothing exported leads to it, so the interpreter's variables are searched for the one in which
//! the id of `+` has the name "+".

use stacktap_binary::Executable;
use stacktap_ebpf::abi::{RUBY_BLOCK_IDS, RUBY_ID_KIND_BITS, RUBY_SYMBOL_ENTRY_BYTES, RubyLayout};

use super::objects::Objects;
use crate::common::memory::{Memory, is_pointer};

const MAX_DATA_BYTES: u64 = 4 << 20;
const MAX_CANDIDATES: usize = 4096;

#[derive(Clone, Copy)]
pub(super) struct Symbols {
    /// The variable that holds the table, in the file's own numbering.
    variable: u64,
    /// Where a block that is no array points at its entries.
    pointer: Option<u32>,
    /// From there to the first name.
    first_name: u32,
}

impl Symbols {
    #[cfg(test)]
    pub fn any(choice: u8) -> Self {
        Self { variable: 0, pointer: (choice >= 128).then_some(16), first_name: 0 }
    }

    pub fn find(objects: &Objects<'_, impl Memory>, executable: &Executable, bias: u64) -> Option<Self> {
        let end = executable.initialised_data().map(|data| data.end).max()?;
        let variables = executable.initialised_data().flat_map(|data| {
            let start = data.start.next_multiple_of(8);
            let count = data.end.saturating_sub(start).min(MAX_DATA_BYTES) as usize / 8;
            // The table is among the last variables, after the many that point at code.
            let words = objects.memory.words(start.wrapping_sub(bias), count).into_iter().enumerate().rev();
            words.map(move |(index, word)| (start + 8 * index as u64, word))
        });
        let on_the_heap = variables.filter(|&(_, word)| is_pointer(word) && word.wrapping_add(bias) > end);
        let mut arrays = on_the_heap
            .take(MAX_CANDIDATES)
            .filter(|&(_, word)| objects.item(word, 0).is_some_and(is_pointer));
        arrays.find_map(|(variable, _)| {
            let pointers = [None].into_iter().chain((16..48).step_by(8).map(Some));
            let mut shapes = pointers.flat_map(|pointer| {
                (0..48).step_by(8).map(move |first_name| Self { variable, pointer, first_name })
            });
            shapes.find(|shape| shape.fits(objects, bias))
        })
    }

    pub fn fits(&self, objects: &Objects<'_, impl Memory>, bias: u64) -> bool {
        ["+", "-", "~"]
            .into_iter()
            .all(|name| self.name(objects, bias, name.as_bytes()[0].into()).as_deref() == Some(name))
    }

    /// Tells the kernel side the way.
    pub fn add_to(&self, layout: &mut RubyLayout, bias: u64) {
        let address = self.variable.wrapping_sub(bias);
        (layout.symbols_low, layout.symbols_high) = (address as u32, (address >> 32) as u32);
        (layout.block_pointer, layout.block_first_name) = (self.pointer.unwrap_or(0), self.first_name);
    }

    fn string(&self, objects: &Objects<'_, impl Memory>, bias: u64, id: u64) -> Option<u64> {
        let number = u32::try_from(if id > objects.layout.last_operator_id.into() {
            id >> RUBY_ID_KIND_BITS
        } else {
            id
        })
        .ok()?;
        let block = objects
            .item(objects.memory.word(self.variable.wrapping_sub(bias), 0)?, number / RUBY_BLOCK_IDS)?;
        let offset = self.first_name + number % RUBY_BLOCK_IDS * RUBY_SYMBOL_ENTRY_BYTES;
        match self.pointer {
            None => objects.item(block, offset / 8),
            Some(pointer) => objects.memory.word(objects.memory.word(block, pointer)?, offset),
        }
    }

    pub fn name(&self, objects: &Objects<'_, impl Memory>, bias: u64, id: u64) -> Option<String> {
        objects.string(self.string(objects, bias, id)?)
    }

    /// The class `String`, which every name is an instance of.
    pub fn string_class(&self, objects: &Objects<'_, impl Memory>, bias: u64) -> Option<u64> {
        objects.memory.word(self.string(objects, bias, b'+'.into())?, 8).filter(|&class| is_pointer(class))
    }
}
