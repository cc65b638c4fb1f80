//! Which functions Maglev or Turbofan has inlined at each place of its code.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use zerocopy::FromBytes;

use super::functions::{Function, Reader};
use super::heap::Object;
use super::layout::WORD;
use super::positions::{Position, positions};
use super::safepoints;
use crate::Lines;
use crate::common::compiled::{Builder, CallId, Compiled};
use crate::common::memory::Memory;

/// A position, and the number of a function.
const INLINING_BYTES: usize = 16;
const MAX_NESTING: usize = 64;
const MAX_EXITS: u32 = 8192;
/// In the data for deoptimising, from the table of inlined calls on.
const FIRST_EXIT_OFFSET: u32 = 1;
const EXITS: u32 = 4;
const EXIT_WORDS: u32 = 3;
const EXIT_BYTES: u32 = 4;

/// Where code leaves for the interpreter. A frame that is to be deoptimised returns to one.
struct Exit {
    offset: u32,
    translation: u32,
    /// For Turbofan, where its call would have returned to.
    call: u32,
}

pub struct Inliner<'r, 'a, M> {
    reader: &'r mut Reader<'a, M>,
    builder: Builder,
    data: Object,
    literals: Object,
    /// By its shared part, with its number in `builder`.
    functions: HashMap<Object, (Function, u32)>,
    outermost: Object,
    /// Each call holds from its offset to the next.
    spans: Vec<(u32, CallId)>,
}

/// The shared part of the function that code with this `data` for deoptimising was compiled from.
pub fn outermost<M: Memory>(reader: &Reader<'_, M>, data: Object) -> Option<Object> {
    let (heap, layout) = (&reader.heap, reader.heap.layout);
    let holder = heap.item(data, layout.data_function)?;
    if heap.type_of(holder)? == layout.offsets.shared_type { Some(holder) } else { heap.object(holder, WORD) }
}

impl<'r, 'a, M: Memory> Inliner<'r, 'a, M> {
    /// `instructions` are those at `start`.
    pub fn read(
        reader: &'r mut Reader<'a, M>,
        code: Object,
        start: u64,
        instructions: &[u8],
    ) -> Option<Compiled> {
        let (heap, layout) = (&reader.heap, reader.heap.layout);
        let data = heap.object(code, layout.code_data)?;
        let kind = heap.memory.half(code.0, layout.code_flags)? & layout.code_kind_mask;
        let table = heap
            .object(code, layout.code_positions)
            .and_then(|table| heap.byte_array(table))
            .unwrap_or_default();
        let (outermost, literals) = (outermost(reader, data)?, heap.item(data, layout.data_literals)?);
        let function = reader.function(outermost)?;
        let builder = Builder::new(&function.code);
        let functions = [(outermost, (function, Builder::OUTERMOST))].into();
        let mut inliner = Self { reader, builder, data, literals, functions, outermost, spans: Vec::new() };

        let exits = inliner.exits()?;
        if Some(kind) == layout.kind_without_positions {
            inliner.add_translations(&exits, start, instructions)?;
        } else {
            inliner.add_positions(&table, &exits)?;
        }
        let Self { mut builder, spans, .. } = inliner;
        spans.into_iter().try_for_each(|(start, call)| builder.span(start, call))?;
        builder.finish()
    }

    fn exits(&self) -> Option<Vec<Exit>> {
        let (heap, layout) = (&self.reader.heap, self.reader.heap.layout);
        let integer = |index: u32| {
            let offset = layout.array_items + WORD * (layout.data_inlinings + index);
            heap.integer(self.data, offset).map(|value| value as u32)
        };
        let count = heap.length(self.data)?.checked_sub(layout.data_inlinings + EXITS)? / EXIT_WORDS;
        let exit = |number: u32| {
            let (offset, entry) =
                (integer(FIRST_EXIT_OFFSET)?.checked_add(number * EXIT_BYTES)?, EXITS + number * EXIT_WORDS);
            Some(Exit { offset, translation: integer(entry + 1)?, call: integer(entry + 2)? })
        };
        (0..(count <= MAX_EXITS).then_some(count)?).map(exit).collect()
    }

    /// `None` for WebAssembly, which can be inlined too.
    fn function(&mut self, shared: Object) -> Option<u32> {
        if !self.functions.contains_key(&shared) {
            let function = self.reader.function(shared)?;
            let number = self.builder.function(&function.code)?;
            self.functions.insert(shared, (function, number));
        }
        Some(self.functions[&shared].1)
    }

    fn add_positions(&mut self, table: &[u8], exits: &[Exit]) -> Option<()> {
        let (heap, layout) = (&self.reader.heap, self.reader.heap.layout);
        let inlinings = heap.byte_array(heap.item(self.data, layout.data_inlinings)?)?;
        let first_exit = exits.first().map_or(u32::MAX, |exit| exit.offset.saturating_sub(1));
        let mut known = HashMap::new();
        for (start, position) in
            positions(table, layout.step_flag_bits).take_while(|&(start, _)| start < first_exit)
        {
            let call = self.call_at(position, &inlinings, &mut known, 0)?;
            self.spans.push((start, call));
        }
        let body = self.spans.len();
        for exit in exits {
            let before = self.spans[..body].partition_point(|&(start, _)| start < exit.call);
            let call = self.spans[..before].last().filter(|_| exit.call < first_exit);
            self.spans
                .push((exit.offset.saturating_sub(1), call.map_or(Builder::NO_LINE, |&(_, call)| call)));
        }
        Some(())
    }

    fn call_at(
        &mut self,
        position: Position,
        inlinings: &[u8],
        known: &mut HashMap<u16, CallId>,
        nesting: usize,
    ) -> Option<CallId> {
        let (mut shared, mut caller) = (self.outermost, None);
        if let Some(number) = position.inlining() {
            let entry =
                inlinings.get(usize::from(number) * INLINING_BYTES..).filter(|_| nesting < MAX_NESTING)?;
            let (site, rest) = u64::read_from_prefix(entry).ok()?;
            if let Ok(index) = i32::read_from_prefix(rest).ok()?.0.try_into() {
                shared = self.reader.heap.item(self.literals, index)?;
            }
            caller = known
                .get(&number)
                .copied()
                .or_else(|| self.call_at(Position(site), inlinings, known, nesting + 1));
            known.insert(number, caller?);
        }
        let Some(number) = self.function(shared) else { return caller };
        self.builder.call(caller, number, self.reader.line(&self.functions[&shared].0, position))
    }

    /// As in Java, each recorded place stands for the code up to it.
    fn add_translations(&mut self, exits: &[Exit], start: u64, instructions: &[u8]) -> Option<()> {
        let heap = &self.reader.heap;
        let table = heap.byte_array(heap.item(self.data, 0)?)?;
        let mut places =
            safepoints::calls(|bytes| heap.memory.bytes(start + instructions.len() as u64, bytes))?;
        let exit_at = |offset: u32| {
            exits.binary_search_by_key(&offset, |exit| exit.offset).ok().map(|number| number as u32)
        };
        places.extend(
            safepoints::jumps(instructions)
                .into_iter()
                .filter_map(|(end, target)| Some((end, exit_at(target)?))),
        );
        places.extend(exits.iter().map(|exit| exit.offset).zip(0..));
        places.sort_unstable();

        let (mut from, mut calls, mut lines) = (0, HashMap::new(), HashMap::<Object, Lines>::new());
        for (end, exit) in places {
            let translation = exits.get(exit as usize)?.translation;
            if let Entry::Vacant(place) = calls.entry(translation) {
                let mut call = None;
                for (literal, offset) in safepoints::frames(&table, translation)? {
                    let shared = self.reader.heap.item(self.literals, literal)?;
                    let number = self.function(shared)?;
                    let lines = match lines.entry(shared) {
                        Entry::Occupied(known) => known.into_mut(),
                        Entry::Vacant(place) => {
                            let (read, _) = self.reader.lines(&self.functions[&shared].0);
                            self.builder.charge(read.size_bytes())?;
                            place.insert(read)
                        }
                    };
                    call = Some(self.builder.call(call, number, lines.at(offset))?);
                }
                place.insert(call.unwrap_or(Builder::NO_LINE));
            }
            self.spans.push((std::mem::replace(&mut from, end), calls[&translation]));
        }
        self.spans.push((from, Builder::NO_LINE));
        Some(())
    }
}
