//! Reads the name, the file and the lines of an Erlang function.

use std::ops::Range;

use stacktap_binary::IS_ARM64;
use stacktap_ebpf::abi::{
    BEAM_FILE_SHIFT, BEAM_FUNCTION_HEAD_BYTES, BEAM_FUNCTION_NAME, BEAM_LENGTH_SHIFT, BEAM_LINES_HEAD_BYTES,
    BEAM_MODULE_LINES, DescriptionHeader,
};
use stacktap_model::clean_text;

use super::fresh_frames::frame_sizes;
use super::names::function_name;
use crate::common::compiled::Builder;
use crate::common::memory::{Described, MAX_TEXT_BYTES, Memory};
use crate::{Compiled, Lines, Named, ScriptCode};

/// A line leaves room above it, which here has the size of the function's frame.
pub(super) const LINE_BITS: u32 = BEAM_FILE_SHIFT;
pub(super) const LINE_MASK: u32 = (1 << LINE_BITS) - 1;
const MAX_ATOM_BYTES: u64 = 4 * 255;
const MAX_LOCATIONS: u64 = 1 << 14;
const MAX_DECODED_BYTES: u64 = 128 << 10;
const MAX_FILES: usize = 16;
const NAME_FIELDS: [u32; 3] = [BEAM_FUNCTION_NAME, BEAM_FUNCTION_NAME + 8, BEAM_FUNCTION_NAME + 16];
/// A function's head is followed by a jump over what a breakpoint would run, which may hold data.
const BODY: u32 = BEAM_FUNCTION_HEAD_BYTES + if IS_ARM64 { 12 } else { 8 };
const LIST_TAG: u64 = 1;
const SMALL_SHIFT: u32 = 4;

/// A function as a description gives it.
pub(super) struct Function {
    module: u64,
    index: u32,
    code: Range<u64>,
    name: String,
}

/// From `start` on, code is at this line of the file with this index. Line 0 is none.
struct Location {
    start: u32,
    file: u32,
    line: u32,
}

pub(super) fn name(memory: &Described<'_>) -> Option<Named> {
    let header = &memory.description.header;
    if header.names[0] == 0 {
        touch(&memory.live?, header);
        return None;
    }
    let function = Function::new(memory, header)?;
    let details = memory.read_consistently(function.code.start, &NAME_FIELDS, |memory| function.read(memory));
    // The module or its process is gone.
    let bare = || memory.live.map(|_| ScriptCode { name: (*function.name).into(), ..ScriptCode::default() });
    Some(Named { code: details.or_else(bare)?, base: function.code.start as u32, ..Named::default() })
}

/// Reads in the pages that the kernel side has found absent, for the next sample. By now other code may be there.
fn touch(memory: &impl Memory, header: &DescriptionHeader) -> Option<u64> {
    let count = memory.word(header.code, 0)?.min(u16::MAX.into()) as usize;
    let functions = memory.words(header.code.wrapping_add(header.owner >> 32), count + 1);
    let distance = |address: u64| address.wrapping_sub(header.code) as u32;
    let after = functions.partition_point(|&start| distance(start) <= distance(header.names[1]));
    memory.word(*functions[..after].last()?, BEAM_FUNCTION_HEAD_BYTES - 8)
}

impl Function {
    pub fn new(memory: &impl Memory, header: &DescriptionHeader) -> Option<Self> {
        let (module, index) = (header.code, header.owner as u32);
        let entry = module.checked_add((header.owner >> 32) + 8 * u64::from(index))?;
        let code = memory.word(entry, 0)?..memory.word(entry, 8)?;
        let [module_name, name] = header.names.map(|atom| {
            let (text, length) = (atom & ((1 << BEAM_LENGTH_SHIFT) - 1), atom >> BEAM_LENGTH_SHIFT);
            Some(clean_text(&memory.bytes(text, length.min(MAX_ATOM_BYTES))?))
        });
        // From OTP 28 the word has more than the arity.
        let name = function_name(&module_name?, &name?, memory.word(code.start, NAME_FIELDS[2])? as u8);
        Some(Self { module, index, code, name })
    }

    pub fn read(&self, memory: &impl Memory) -> Option<ScriptCode> {
        let (files, locations) = match memory.word(self.module, BEAM_MODULE_LINES)? {
            0 => (0, Vec::new()),
            table => (memory.word(table, 0)?, self.locations(memory, table)?),
        };
        let mut indices = Vec::new();
        for location in locations.iter().filter(|location| location.line != 0) {
            if !indices.contains(&location.file) && indices.len() < MAX_FILES {
                indices.push(location.file);
            }
        }
        let in_file = |&index: &u32| {
            let file = string(memory, memory.word(files, 8 * index)?)?.into();
            Some(ScriptCode { name: (*self.name).into(), file, ..ScriptCode::default() })
        };
        let parts: Vec<_> = indices.iter().map(in_file).collect::<Option<_>>()?;
        let compiled = (parts.len() > 1).then(|| across_files(&parts, &indices, &locations)).flatten();
        Some(ScriptCode {
            name: (*self.name).into(),
            file: parts.into_iter().next().unwrap_or_default().file,
            lines: with_frame_sizes(&locations, &self.frame_sizes(memory)?),
            compiled: compiled.map(Box::new),
        })
    }

    /// The table has, for each function, a pointer into one list of addresses. The locations are a list beside that.
    fn locations(&self, memory: &impl Memory, table: u64) -> Option<Vec<Location>> {
        let starts_of = |index: u64| memory.word(table.checked_add(8 * index)?, BEAM_LINES_HEAD_BYTES);
        let (first, index) = (starts_of(self.index.into())?, u64::from(self.index));
        let count = (starts_of(index + 1)?.checked_sub(first)? / 8).min(MAX_LOCATIONS);
        let size = u64::from(memory.half(table, 8).filter(|size| [2, 4].contains(size))?);
        let skipped = first.checked_sub(starts_of(0)?)? / 8 * size;
        let locations = memory.bytes(memory.word(table, 16)?.checked_add(skipped)?, count * size)?;
        let starts = memory.bytes(first, count * 8)?;
        let decode = |(start, location): (&[u8; 8], &[u8])| {
            let location = location.iter().rev().fold(0, |value, &byte| value << 8 | u32::from(byte));
            let start = u64::from_le_bytes(*start).saturating_sub(self.code.start) as u32;
            Location { start, file: location >> BEAM_FILE_SHIFT, line: location & LINE_MASK }
        };
        let all: Vec<_> =
            starts.as_chunks().0.iter().zip(locations.chunks(size as usize)).map(decode).collect();
        all.is_sorted_by_key(|location| location.start).then_some(all)
    }

    fn frame_sizes(&self, memory: &impl Memory) -> Option<Vec<(u32, u8)>> {
        let length = self.code.end.checked_sub(self.code.start)?.min(MAX_DECODED_BYTES);
        let mut code = vec![0; length as usize];
        // A description has it in pieces.
        let mut filled = 0;
        while filled < code.len() {
            let count = memory.read(self.code.start + filled as u64, &mut code[filled..]);
            filled += Some(count).filter(|&count| count > 0)?;
        }
        let sizes = frame_sizes(code.get(BODY as usize..)?).into_iter();
        Some(sizes.map(|(start, words)| (start + BODY, words)).collect())
    }
}

fn with_frame_sizes(locations: &[Location], sizes: &[(u32, u8)]) -> Lines {
    let starts = locations.iter().map(|location| location.start).chain(sizes.iter().map(|&(start, _)| start));
    let mut starts: Vec<_> = starts.chain([u32::MAX]).collect();
    starts.sort_unstable();
    let value = |at| {
        let location = locations[..locations.partition_point(|location| location.start <= at)].last();
        let size = sizes[..sizes.partition_point(|&(start, _)| start <= at)].last();
        size.map_or(0, |&(_, words)| u32::from(words)) << LINE_BITS
            | location.map_or(0, |location| location.line)
    };
    Lines::new(starts.windows(2).map(|pair| (pair[0]..pair[1], value(pair[0]).into())), 0)
}

/// For a function with lines from a header, a macro or a grammar. It has one part for each of these files.
fn across_files(parts: &[ScriptCode], files: &[u32], locations: &[Location]) -> Option<Compiled> {
    let mut builder = Builder::new(&parts[0]);
    parts[1..].iter().try_for_each(|part| builder.function(part).map(drop))?;
    for location in locations {
        let call = match files.iter().position(|&file| file == location.file) {
            Some(part) => builder.call(None, part as u32, location.line)?,
            None => Builder::NO_LINE,
        };
        builder.span(location.start, call)?;
    }
    builder.finish()
}

/// A list of code points.
fn string(memory: &impl Memory, mut list: u64) -> Option<String> {
    let mut text = String::new();
    while list & 3 == LIST_TAG && text.len() < MAX_TEXT_BYTES as usize {
        let [head, tail] = memory.words(list & !7, 2)[..] else { return None };
        text.push(char::from_u32((head >> SMALL_SHIFT) as u32)?);
        list = tail;
    }
    Some(clean_text(text.as_bytes()))
}
