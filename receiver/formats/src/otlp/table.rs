//! The tables of the dictionary, in wire format.

use std::hash::BuildHasher;
use std::ops::Range;

use hashbrown::hash_table::Entry;
use hashbrown::{DefaultHashBuilder, HashTable};
use prost::encoding::message;

/// Finds equal entries by their encoded bytes, which are shorter than the names that they refer to.
pub struct Table {
    field: u32,
    pub bytes: Vec<u8>,
    hasher: DefaultHashBuilder,
    known: HashTable<Known>,
}

struct Known {
    hash: u64,
    place: Range<usize>,
    index: i32,
}

impl Table {
    pub fn new(field: u32) -> Self {
        let (bytes, hasher, known) = Default::default();
        let mut table = Self { field, bytes, hasher, known };
        // Entry 0 of every table is its zero value, which encodes as an empty field.
        table.index_of(&());
        table
    }

    /// Makes room for about this many entries in all.
    pub fn expect(&mut self, count: usize) {
        self.known.reserve(count.saturating_sub(self.known.len()), |known| known.hash);
    }

    pub fn index_of(&mut self, entry: &impl prost::Message) -> i32 {
        let start = self.bytes.len();
        message::encode(self.field, entry, &mut self.bytes);
        self.keep_if_new(start)
    }

    pub fn index_of_text(&mut self, text: &str) -> i32 {
        let start = self.bytes.len();
        crate::writing::encode_text(self.field, text, &mut self.bytes);
        self.keep_if_new(start)
    }

    fn keep_if_new(&mut self, start: usize) -> i32 {
        let (bytes, index) = (&self.bytes, self.known.len() as i32);
        let hash = self.hasher.hash_one(&bytes[start..]);
        let is_equal = |known: &Known| known.hash == hash && bytes[known.place.clone()] == bytes[start..];
        match self.known.entry(hash, is_equal, |known| known.hash) {
            Entry::Occupied(entry) => {
                self.bytes.truncate(start);
                entry.get().index
            }
            Entry::Vacant(entry) => {
                entry.insert(Known { hash, place: start..bytes.len(), index }).get().index
            }
        }
    }
}

/// They are kept apart because like entries compress best together.
pub struct Tables {
    pub mappings: Table,
    pub locations: Table,
    pub functions: Table,
    pub links: Table,
    pub strings: Table,
    pub attributes: Table,
    pub stacks: Table,
}

impl Default for Tables {
    fn default() -> Self {
        let [mappings, locations, functions, links, strings, attributes, stacks] =
            [1, 2, 3, 4, 5, 6, 7].map(Table::new);
        Self { mappings, locations, functions, links, strings, attributes, stacks }
    }
}

impl Tables {
    /// In the order of their fields.
    pub fn all(&self) -> [&Table; 7] {
        let Self { mappings, locations, functions, links, strings, attributes, stacks } = self;
        [mappings, locations, functions, links, strings, attributes, stacks]
    }

    pub fn lengths(&self) -> [usize; 7] {
        self.all().map(|table| table.bytes.len())
    }

    /// Forgets the entries that have come since the tables had these lengths.
    pub fn truncate(&mut self, lengths: [usize; 7]) {
        let Self { mappings, locations, functions, links, strings, attributes, stacks } = self;
        let tables = [mappings, locations, functions, links, strings, attributes, stacks];
        for (table, length) in tables.into_iter().zip(lengths) {
            table.bytes.truncate(length);
            table.known.retain(|known| known.place.end <= length);
        }
    }
}
