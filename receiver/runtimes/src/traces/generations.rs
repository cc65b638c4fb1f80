//! Finds when glibc gave a library its module number.
//!
//! An unloaded library's number goes to the next. A thread's table of blocks lists the old block under
//! it until the thread brings the table up to that generation.

use std::ops::Range;

use super::{CLibrary, Loaded};
use crate::common::memory::{Memory, is_pointer};

const MAX_STATE_BYTES: u64 = 16 << 10;
/// The list grows by 62 modules at a time.
const MAX_PARTS: usize = 68;
const PART_LENGTHS: Range<u64> = 62..8192;

#[derive(Clone, Debug, Default)]
pub struct Linker {
    /// Its variables, one of which leads to the list of modules. Their layout is not public.
    pub state: Range<u64>,
    /// The load addresses of the files that define the variable.
    pub libraries: Vec<u64>,
}

impl Linker {
    pub fn among(files: &[Loaded]) -> Self {
        let is_linker =
            |file: &&Loaded| CLibrary::of(file.executable.path().as_bytes()) == Some(CLibrary::Glibc);
        let state = files.iter().filter(is_linker).find_map(|file| {
            let symbol = file.executable.symbols(["_rtld_global"])[0]?;
            let start = symbol.address.wrapping_sub(file.bias);
            Some(start..start.checked_add(symbol.size.min(MAX_STATE_BYTES))?)
        });
        Self { state: state.unwrap_or_default(), libraries: Vec::new() }
    }

    /// The list proves itself by having one of the libraries under that number.
    pub(crate) fn generation_of(&self, module: u32, memory: &impl Memory) -> Option<u64> {
        let words = memory.words(self.state.start, (self.state.end - self.state.start) as usize / 8);
        words.into_iter().filter(|&word| is_pointer(word)).find_map(|list| {
            let entry = entry_in(list, module.into(), memory)?;
            // A `link_map` starts with the load address.
            let library = memory.word(memory.word(entry, 8)?, 0)?;
            memory
                .word(entry, 0)
                .filter(|generation| self.libraries.contains(&library) && generation >> 40 == 0)
        })
    }
}

/// Each part is its length, the address of the next, and then a generation and a `link_map` for each module.
fn entry_in(mut part: u64, mut index: u64, memory: &impl Memory) -> Option<u64> {
    for _ in 0..MAX_PARTS {
        let length = memory.word(part, 0).filter(|length| PART_LENGTHS.contains(length))?;
        if index < length {
            return part.checked_add(16 + 16 * index);
        }
        (part, index) = (memory.word(part, 8)?, index - length);
    }
    None
}
