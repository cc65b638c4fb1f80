//! From offsets into a script's text to lines. V8 counts lines only when it is asked for one.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use super::heap::Characters;
use crate::common::lock;
use crate::common::memory::Memory;

const BLOCK: u32 = 2048;
const BLOCKS_PER_READ: u32 = 32;
/// A longer script has no lines.
const MAX_CHARACTERS: u32 = 64 << 20;
const MAX_KEPT_BYTES: usize = 512 << 10;
/// A shorter script is counted again each time.
const MIN_KEPT_BLOCKS: usize = 8;
const MAX_READ_BLOCKS: usize = 16;

/// The offsets at which lines end. `text` has one more character than is searched, unless it is the end.
fn line_ends(text: &[u16], searched: usize) -> impl Iterator<Item = usize> {
    (0..searched.min(text.len())).filter(|&at| match text[at] {
        0x0a | 0x2028 | 0x2029 => true,
        0x0d => text.get(at + 1) != Some(&0x0a),
        _ => false,
    })
}

/// For each large script, how many lines end before each block of its text.
#[derive(Default)]
pub struct LineIndexes {
    /// Processes share the room, but not the entries: each may have another text at the same address.
    family: u64,
    indexes: Arc<Mutex<Indexes>>,
}

type Indexes = HashMap<(u64, ScriptKey), Arc<[u32]>>;

/// The script's address and its number.
pub type ScriptKey = (u64, u32);

pub struct Source {
    text: Characters,
    index: Arc<[u32]>,
    /// The ends of lines in the blocks that have been read.
    blocks: HashMap<u32, Vec<u32>>,
}

impl LineIndexes {
    pub fn for_family(&self) -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        Self { family: NEXT.fetch_add(1, Ordering::Relaxed), indexes: Arc::clone(&self.indexes) }
    }

    pub fn source(&self, memory: &impl Memory, key: ScriptKey, text: Characters) -> Option<Source> {
        let key = (self.family, key);
        let indexes = || lock(&self.indexes);
        let known =
            indexes().get(&key).filter(|index| index.len() == text.count.div_ceil(BLOCK) as usize).cloned();
        let index = known.or_else(|| {
            let index: Arc<[u32]> = count_lines(memory, text)?.into();
            if index.len() >= MIN_KEPT_BLOCKS {
                let mut indexes = indexes();
                if indexes.values().map(|index| 4 * index.len() + 64).sum::<usize>() > MAX_KEPT_BYTES {
                    indexes.clear();
                }
                indexes.insert(key, Arc::clone(&index));
            }
            Some(index)
        })?;
        Some(Source { text, index, blocks: HashMap::new() })
    }
}

fn count_lines(memory: &impl Memory, text: Characters) -> Option<Vec<u32>> {
    let (mut index, mut count) = (Vec::new(), 0);
    for start in
        (0..(text.count <= MAX_CHARACTERS).then_some(text.count)?).step_by((BLOCK * BLOCKS_PER_READ) as usize)
    {
        let characters = text.read(memory, start, BLOCK * BLOCKS_PER_READ + 1)?;
        for block in (0..characters.len()).step_by(BLOCK as usize).take(BLOCKS_PER_READ as usize) {
            index.push(count);
            count += line_ends(&characters[block..], BLOCK as usize).count() as u32;
        }
    }
    Some(index)
}

impl Source {
    /// From 0.
    pub fn line_at(&mut self, memory: &impl Memory, offset: u32) -> Option<u32> {
        let offset = offset.min(self.text.count.checked_sub(1)?);
        let (block, within) = (offset / BLOCK, offset % BLOCK);
        if !self.blocks.contains_key(&block) {
            let characters = self.text.read(memory, block * BLOCK, BLOCK + 1)?;
            if self.blocks.len() == MAX_READ_BLOCKS {
                self.blocks.clear();
            }
            self.blocks.insert(block, line_ends(&characters, BLOCK as usize).map(|at| at as u32).collect());
        }
        Some(
            self.index.get(block as usize)? + self.blocks[&block].partition_point(|&end| end < within) as u32,
        )
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn two_processes_with_scripts_at_one_address_have_their_own_lines() {
        let (file, length) = (LineIndexes::default(), BLOCK * MIN_KEPT_BLOCKS as u32);
        let last_line = |byte: u8| {
            let text = vec![byte; length as usize];
            let source = file.for_family().source(&text, (0, 0), Characters::narrow(0, length));
            source.unwrap().line_at(&text, length - 1)
        };
        assert_eq!([last_line(b'\n'), last_line(b'x')], [Some(length - 1), Some(0)]);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn lines_are_counted_across_blocks(lines in prop::collection::vec((1..3000usize, 0..3usize), 1..12)) {
            let (mut text, mut starts) = (Vec::new(), Vec::new());
            for (length, ending) in lines {
                starts.push(text.len() as u32);
                text.extend("x".repeat(length).bytes().chain(["\n", "\r\n", "\r"][ending].bytes()));
            }
            let characters = Characters::narrow(0, text.len() as u32);
            let mut source = LineIndexes::default().source(&text, (0, 0), characters).unwrap();
            for (line, start) in (0..).zip(starts) {
                prop_assert_eq!(source.line_at(&text, start), Some(line));
                prop_assert_eq!(source.line_at(&text, start.saturating_sub(1)), Some(line.saturating_sub(1)));
            }
        }
    }
}
