//! Finds the function of WebAssembly that an address is in, and its name.
//!
//! V8 keeps this code outside its heap, and exports no constants for it. So the containers that lead to it are
//! known by their shapes: a `std::map` of modules by address, and in each module a map and a vector of its code.

use std::ops::Range;

use stacktap_model::clean_text;

use super::layout::{Layout, WORD};
use crate::common::memory::{MAX_TEXT_BYTES, Memory, is_pointer};
use crate::{Label, ScriptCode};

/// Code that only passes a call on, to or from WebAssembly.
pub static WRAPPER: Label = Label { name: "[wasm wrapper]", is_script: false, is_internal: true };

/// How much of V8's state, and of a module, is searched.
const STATE_BYTES: u64 = 256;
const MODULE_BYTES: u64 = 768;
/// A node of libstdc++'s map. The map itself is a node with no entry, and its parent is the root.
const PARENT: u32 = 8;
const CHILDREN: [u32; 2] = [16, 24];
const KEY: u32 = 32;
const VALUE: u32 = 40;
const MAX_TREE_DEPTH: usize = 64;
/// Of the code that a module has not yet sorted into its map.
const MAX_UNSORTED: u64 = 1 << 16;
/// A piece of code begins with its module.
const CODE_START: u32 = 8;

const MAGIC: u32 = u32::from_le_bytes(*b"\0asm");
const HEADER_BYTES: u64 = 8;
const CUSTOM_SECTION: u8 = 0;
const FUNCTION_NAMES: u8 = 1;
const MAX_SECTIONS: usize = 256;
const MAX_NAMES: u32 = 1 << 18;

/// `state` is the variable that points to V8's state for WebAssembly. Code that is no function only passes calls on.
pub fn function_at(
    memory: &impl Memory,
    layout: &Layout,
    state: u64,
    address: u64,
) -> Option<(Range<u64>, Option<ScriptCode>)> {
    let space =
        fields(memory.word(state, 0)?, STATE_BYTES).find_map(|map| entry_below(memory, map, address))?;
    let module = memory.word(space, VALUE + WORD).filter(|_| memory.word(space, VALUE) > Some(address))?;
    let holding = |code: u64| {
        let start = memory.word(code, CODE_START).filter(|_| memory.word(code, 0) == Some(module))?;
        let addresses = start..start.checked_add(memory.half(code, layout.wasm_code_bytes)?.into())?;
        addresses.contains(&address).then_some((code, addresses))
    };
    let in_map = |map| holding(memory.word(entry_below(memory, map, address)?, VALUE)?);
    let in_vector = |vector| {
        let (first, end) = (memory.word(vector, 0)?, memory.word(vector, WORD)?);
        let count = end
            .checked_sub(first)
            .map(|bytes| bytes / 8)
            .filter(|count| (1..=MAX_UNSORTED).contains(count))?;
        (memory.word(memory.word(first, 0)?, 0)? == module).then_some(())?;
        // The latest is the likeliest to be new to us.
        memory.words(first, count as usize).into_iter().rev().find_map(holding)
    };
    let (code, addresses) = fields(module, MODULE_BYTES)
        .find_map(in_map)
        .or_else(|| fields(module, MODULE_BYTES).find_map(in_vector))?;
    let Some(index) = Some(memory.half(code, layout.wasm_code_index)?).filter(|&index| index != u32::MAX)
    else {
        return Some((addresses, None));
    };
    // V8's own stack traces have the same for a function without a name.
    let name = name_in_module(memory, module, index).unwrap_or_else(|| format!("wasm-function[{index}]"));
    Some((addresses, Some(ScriptCode { name: name.into(), ..ScriptCode::default() })))
}

fn fields(object: u64, bytes: u64) -> impl Iterator<Item = u64> {
    (object..object.saturating_add(bytes)).step_by(WORD as usize)
}

/// The node with the greatest key that is at most `key`. `None` unless `map` is one.
fn entry_below(memory: &impl Memory, map: u64, key: u64) -> Option<u64> {
    let mut node = memory
        .word(map, PARENT)
        .filter(|&root| is_pointer(root) && memory.word(root, PARENT) == Some(map))?;
    let mut found = None;
    for _ in 0..MAX_TREE_DEPTH {
        let is_below = memory.word(node, KEY)? <= key;
        found = if is_below { Some(node) } else { found };
        node = memory.word(node, CHILDREN[usize::from(is_below)])?;
        if node == 0 {
            return found;
        }
    }
    None
}

fn name_in_module(memory: &impl Memory, module: u64, index: u32) -> Option<String> {
    let file = fields(module, MODULE_BYTES).find_map(|field| {
        let vector = memory.word(field, 0).filter(|&vector| is_pointer(vector))?;
        let start = memory
            .word(vector, 0)
            .filter(|&start| is_pointer(start) && memory.half(start, 0) == Some(MAGIC))?;
        Some(start + HEADER_BYTES..start.checked_add(memory.word(vector, WORD)?)?)
    })?;
    name_in_file(Cursor { memory, rest: file }, index)
}

fn name_in_file<M: Memory>(file: Cursor<'_, M>, index: u32) -> Option<String> {
    let names = file
        .sections(CUSTOM_SECTION)
        .find_map(|mut section| (section.counted()?.text()? == "name").then_some(section))?;
    let mut names = names.sections(FUNCTION_NAMES).next()?;
    let count = names.number()?.min(MAX_NAMES);
    let mut entries = (0..count).map_while(|_| Some((names.number()?, names.counted()?)));
    entries.find(|&(number, _)| number >= index).filter(|&(number, _)| number == index)?.1.text()
}

/// Reads a part of a module's file where the process has it, since that may be many megabytes long.
struct Cursor<'a, M> {
    memory: &'a M,
    rest: Range<u64>,
}

impl<M: Memory> Cursor<'_, M> {
    fn byte(&mut self) -> Option<u8> {
        let mut byte = [0];
        (self.memory.read(self.rest.next()?, &mut byte) == 1).then_some(byte[0])
    }

    fn number(&mut self) -> Option<u32> {
        let mut number = 0;
        for shift in (0..32).step_by(7) {
            let byte = self.byte()?;
            number |= u32::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Some(number);
            }
        }
        None
    }

    /// The bytes that follow their count.
    fn counted(&mut self) -> Option<Self> {
        let length = self.number()?;
        let end = self.rest.start.checked_add(length.into()).filter(|&end| end <= self.rest.end)?;
        Some(Self { memory: self.memory, rest: std::mem::replace(&mut self.rest.start, end)..end })
    }

    fn text(self) -> Option<String> {
        let length = (self.rest.end - self.rest.start).min(MAX_TEXT_BYTES);
        self.memory.bytes(self.rest.start, length).map(|bytes| clean_text(&bytes))
    }

    fn sections(mut self, wanted: u8) -> impl Iterator<Item = Self> {
        let all = std::iter::from_fn(move || Some((self.byte()?, self.counted()?))).take(MAX_SECTIONS);
        all.filter_map(move |(kind, section)| (kind == wanted).then_some(section))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn number(value: usize) -> Vec<u8> {
        if value < 0x80 { vec![value as u8] } else { [vec![value as u8 | 0x80], number(value >> 7)].concat() }
    }

    fn counted(bytes: &[u8]) -> Vec<u8> {
        [&number(bytes.len()), bytes].concat()
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_function_has_its_own_name_or_none(names in prop::collection::btree_map(0..300u32, "[a-zé:<>]{1,150}", 0..20)) {
            let entries = names.iter().flat_map(|(&index, name)| [number(index as usize), counted(name.as_bytes())]);
            let entries = [number(names.len()), entries.flatten().collect()].concat();
            let section = [counted(b"name"), vec![0], counted(&counted(b"shop")), vec![FUNCTION_NAMES], counted(&entries)].concat();
            let file = [vec![10], counted(&[0; 200]), vec![0], counted(&counted(b"producers")), vec![0], counted(&section)].concat();
            let name = |index, length: usize| name_in_file(Cursor { memory: &file, rest: 0..length as u64 }, index);
            for index in names.keys().flat_map(|&index| [index, index + 1]) {
                prop_assert_eq!((name(index, file.len()), name(index, file.len() - 1)), (names.get(&index).cloned(), None));
            }
        }
    }
}
