//! The few kinds of object that lie between an interpreter and its tasks.

use std::cell::RefCell;
use std::collections::HashMap;

use crate::common::memory::{Memory, is_pointer};
use crate::python::Python;
use crate::tasks::MAX_TASKS;

const MAX_TYPES: usize = 1024;
const SLOTS_AT_ONCE: usize = 512;
const MAX_DICT_ENTRIES: u64 = 1 << 15;
/// Other kinds of table store no hash before a key.
const KEYS_OF_ANY_TYPE: u8 = 0;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Coroutine,
    /// It has a frame too, but a task does not start with one.
    Generator,
    /// Its first field is what it stands for.
    Wrapper,
    TaskGroup,
    Set,
    Other,
}

/// By the address of the type.
pub type Kinds = RefCell<HashMap<u64, Kind>>;

pub struct Objects<'a, M> {
    pub python: &'a Python,
    pub memory: &'a M,
    pub kinds: &'a Kinds,
}

impl<M: Memory> Objects<'_, M> {
    pub fn kind(&self, object: u64) -> Kind {
        let own_type = is_pointer(object).then(|| self.memory.word(object, self.python.layout.object_type));
        own_type.flatten().map_or(Kind::Other, |own_type| self.kind_of_type(own_type))
    }

    pub fn kind_of_type(&self, address: u64) -> Kind {
        let mut kinds = self.kinds.borrow_mut();
        if kinds.len() == MAX_TYPES {
            kinds.clear();
        }
        *kinds.entry(address).or_insert_with(|| {
            let name = self
                .memory
                .word(address, self.python.layout.type_name)
                .and_then(|name| self.memory.c_string(name, 32));
            match &*name.unwrap_or_default() {
                b"coroutine" => Kind::Coroutine,
                b"generator" | b"async_generator" => Kind::Generator,
                b"coroutine_wrapper"
                | b"async_generator_asend"
                | b"async_generator_athrow"
                | b"anext_awaitable" => Kind::Wrapper,
                b"TaskGroup" => Kind::TaskGroup,
                b"set" => Kind::Set,
                _ => Kind::Other,
            }
        })
    }

    pub fn key_count(&self, keys: u64) -> Option<u64> {
        self.memory.word(keys, self.python.tasks.keys_count).filter(|&count| count <= MAX_DICT_ENTRIES)
    }

    /// The index and the value of a name in a dictionary's table, from the entry `first` on.
    pub fn find_key(&self, keys: u64, first: u64, name: &str) -> Option<(u64, u64)> {
        let (Self { memory, python, .. }, layout) = (self, &self.python.tasks);
        let index_bytes = 1u32.checked_shl(memory.half(keys, layout.keys_index_shift)? & 0xff)?;
        let width = if memory.half(keys, layout.keys_kind)? as u8 == KEYS_OF_ANY_TYPE { 3 } else { 2 };
        let start =
            keys.checked_add(u64::from(layout.keys_indices) + u64::from(index_bytes) + first * 8 * width)?;
        let entries = memory.words(start, (self.key_count(keys)?.checked_sub(first)? * width) as usize);
        let is_it = |key: u64| {
            key != 0
                && memory.word(key, python.layout.string_length) == Some(name.len() as u64)
                && python.string(*memory, key).is_some_and(|text| text == name)
        };
        let mut pairs = entries.chunks_exact(width as usize).filter_map(<[u64]>::last_chunk).zip(first..);
        pairs.find(|&(&[key, _], _)| is_it(key)).map(|(&[_, value], index)| (index, value))
    }

    pub fn global(&self, module: u64, name: &str) -> Option<u64> {
        let layout = &self.python.tasks;
        Some(
            self.find_key(
                self.memory.word(self.memory.word(module, layout.module_dict)?, layout.dict_keys)?,
                0,
                name,
            )?
            .1,
        )
    }

    /// The set in which a `WeakSet` has its references.
    pub fn references_of(&self, object: u64) -> Option<u64> {
        let (memory, layout) = (self.memory, &self.python.tasks);
        let shared = memory.word(memory.word(object, self.python.layout.object_type)?, layout.type_keys)?;
        let place = layout.values_items + 8 * self.find_key(shared, 0, "data")?.0 as u32;
        let before = |words: u64| memory.word(object.checked_sub(8 * words)?, 0);
        // Its attributes are in a dictionary only once someone has asked for that.
        let own_values = match self.python.minor {
            11 => before(4),
            12 => before(3).filter(|word| word & 1 != 0).map(|word| word.wrapping_add(1)),
            _ => object.checked_add(layout.object_bytes.into()),
        };
        let values_of_dict = before(3).and_then(|dict| memory.word(dict, layout.dict_values));
        [own_values, values_of_dict]
            .into_iter()
            .filter_map(|values| memory.word(values?, place))
            .find(|&set| self.kind(set) == Kind::Set)
    }

    /// Visits each soon after it has been seen. `None` if the set has been rebuilt meanwhile.
    pub fn each_member(&self, set: u64, mut visit: impl FnMut(u64)) -> Option<()> {
        let layout = &self.python.tasks;
        let slots =
            self.memory.word(set, layout.set_mask).filter(|&mask| mask < 4 * MAX_TASKS as u64)? as usize + 1;
        let table = self.memory.word(set, layout.set_table)?;
        for first in (0..slots).step_by(SLOTS_AT_ONCE) {
            let count = (slots - first).min(SLOTS_AT_ONCE);
            let words = self.memory.words(table.checked_add(16 * first as u64)?, 2 * count);
            (words.len() == 2 * count && self.memory.word(set, layout.set_table) == Some(table))
                .then_some(())?;
            // A member that was removed leaves the hash -1.
            let present = words.as_chunks().0.iter().filter(|&&[key, hash]| key != 0 && hash != u64::MAX);
            present.for_each(|&[key, _]| visit(key));
        }
        Some(())
    }
}
