//! One table of the dictionary, in wire format.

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
    /// `count` is about how many entries there will be.
    pub fn new(field: u32, count: usize) -> Self {
        let (bytes, hasher, known) =
            (Vec::new(), DefaultHashBuilder::default(), HashTable::with_capacity(count));
        let mut table = Self { field, bytes, hasher, known };
        // Entry 0 of every table is its zero value, which encodes as an empty field.
        table.index_of(&());
        table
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
