//! The names, scripts and lines of JavaScript functions.

use std::collections::HashMap;

use super::V8;
use super::heap::{Heap, Object};
use super::layout::WORD;
use super::positions::{Position, positions};
use super::sources::Source;
use super::wasm::WRAPPER;
use crate::common::code::base_name;
use crate::common::memory::Memory;
use crate::{Lines, Named, ScriptCode};

const ANONYMOUS: &str = "(anonymous)";
/// From this many, the names of a scope's variables are in a table of their own.
const MAX_INLINE_NAMES: u32 = 75;
const MAX_SOURCES: usize = 16;

pub struct Function {
    /// With no lines.
    pub code: ScriptCode,
    /// The numbers of its script, and of itself in that, as the kernel side gives them.
    pub owner: u64,
    shared: Object,
    script: Object,
}

/// What compiled code and a frame's function have in common if the one is the other's.
pub fn identity(owner: u64, bytecode_length: u32) -> u64 {
    (owner ^ owner >> 16) << 32 | u64::from(bytecode_length)
}

pub struct Reader<'a, M> {
    pub heap: Heap<'a, M>,
    v8: &'a V8,
    /// Each with its first line.
    sources: HashMap<Object, Option<(Source, i32)>>,
}

impl<'a, M: Memory> Reader<'a, M> {
    pub fn new(v8: &'a V8, memory: &'a M) -> Self {
        Self { heap: Heap { memory, layout: &v8.layout }, v8, sources: HashMap::new() }
    }

    /// `shared` is what all closures of one function share.
    pub fn function(&self, shared: Object) -> Option<Function> {
        let (heap, layout) = (&self.heap, self.heap.layout);
        let (script, owner) = self.owner(shared)?;
        // The first function of a script is its top level.
        let name = if owner as u32 == 0 { String::new() } else { self.name(shared)? };
        let name = if name.is_empty() { ANONYMOUS.into() } else { name.into() };
        let file = heap.optional_text(script, layout.script_name)?;
        // What a module exports is a function of its own, named by a number.
        let name = if file.starts_with("wasm://") { WRAPPER.name.into() } else { name };
        let file = if self.v8.full_paths { &file } else { base_name(&file) }.into();
        Some(Function { code: ScriptCode { name, file, ..ScriptCode::default() }, owner, shared, script })
    }

    pub fn owner(&self, shared: Object) -> Option<(Object, u64)> {
        let (heap, offsets) = (&self.heap, &self.heap.layout.offsets);
        heap.type_of(shared).filter(|&kind| kind == offsets.shared_type)?;
        let script = heap.typed(shared, offsets.shared_script, offsets.script_type)?;
        let number = heap.memory.half(shared.0, offsets.shared_number)?;
        Some((script, heap.memory.word(script.0, offsets.script_id)? | u64::from(number)))
    }

    /// The function's scope, and where that has the names of the function: after those of its
    /// variables, and a word for each.
    fn scope(&self, shared: Object) -> Option<(Object, u32)> {
        let (heap, layout) = (&self.heap, self.heap.layout);
        let scope = heap.typed(shared, layout.shared_name, layout.scope_type)?;
        let count = u32::try_from(heap.integer(scope, layout.scope_local_count)?)
            .ok()
            .filter(|&count| count < 1 << 24)?;
        Some((scope, layout.scope_locals + WORD * (count + if count < MAX_INLINE_NAMES { count } else { 1 })))
    }

    /// Its own, or else the one that the parser has inferred from an assignment.
    fn name(&self, shared: Object) -> Option<String> {
        let Some((scope, names)) = self.scope(shared) else {
            return self.heap.optional_text(shared, self.heap.layout.shared_name);
        };
        let own = self.heap.optional_text(scope, names).filter(|name| !name.is_empty());
        own.or_else(|| self.heap.optional_text(scope, names + 2 * WORD))
    }

    fn start(&self, function: &Function) -> Option<Position> {
        let (layout, (scope, names)) = (self.heap.layout, self.scope(function.shared)?);
        let field = if layout.has_early_start { layout.scope_local_count + WORD } else { names + 3 * WORD };
        let start = if function.owner as u32 == 0 { 0 } else { self.heap.integer(scope, field)? };
        Some(Position::at(start.try_into().ok()?))
    }

    /// 0 where it is unknown.
    pub fn line(&mut self, function: &Function, position: Position) -> u32 {
        let (heap, layout, script) = (&self.heap, self.heap.layout, function.script);
        if self.sources.len() == MAX_SOURCES && !self.sources.contains_key(&script) {
            self.sources.clear();
        }
        let source = self.sources.entry(script).or_insert_with(|| {
            let [text] = heap.parts(heap.object(script, layout.script_source)?, u32::MAX)?[..] else {
                return None;
            };
            let source =
                self.v8.line_indexes.source(heap.memory, (script.0, (function.owner >> 32) as u32), text)?;
            Some((source, heap.integer(script, layout.script_name + WORD)?.saturating_add(1)))
        });
        let line = source.as_mut().zip(position.offset());
        line.and_then(|((source, first), offset)| {
            source.line_at(heap.memory, offset)?.checked_add_signed(*first)
        })
        .unwrap_or(0)
    }

    /// Baseline code stands in the place of its bytecode.
    fn bytecode(&self, shared: Object) -> Option<Object> {
        let (heap, layout) = (&self.heap, self.heap.layout);
        let (holder, offset) = heap
            .typed(shared, WORD, layout.code_type)
            .map_or((shared, WORD), |code| (code, layout.code_data));
        heap.typed(holder, offset, layout.offsets.bytecode_type)
    }

    /// By offsets into its bytecode, and the length of that. V8 works out positions only when it first
    /// needs them: until then, all of a function has the line on which it starts.
    pub fn lines(&mut self, function: &Function) -> (Lines, u32) {
        let (bytecode, layout) = (self.bytecode(function.shared), self.heap.layout);
        let length = bytecode.and_then(|bytecode| self.heap.length(bytecode)).unwrap_or(0);
        let table =
            bytecode.and_then(|bytecode| self.heap.object(bytecode, layout.offsets.bytecode_positions));
        let table = table.filter(|&table| self.heap.type_of(table) == Some(layout.byte_array_type));
        let starts: Vec<_> = positions(
            &table.and_then(|table| self.heap.byte_array(table)).unwrap_or_default(),
            layout.step_flag_bits,
        )
        .map(|(start, position)| (start, self.line(function, position)))
        .collect();
        let first = self.start(function).map_or(0, |start| self.line(function, start));
        let ends = starts.iter().skip(1).map(|&(start, _)| start).chain([length]);
        (
            Lines::new(
                starts.iter().zip(ends).map(|(&(start, line), end)| (start..end, line.into())),
                first.into(),
            ),
            length,
        )
    }

    /// `None` if another object has taken its place.
    pub fn named(&mut self, shared: Object, owner: u64) -> Option<Named> {
        let function = self.function(shared).filter(|function| function.owner == owner)?;
        let (lines, length) = self.lines(&function);
        Some(Named {
            code: ScriptCode { lines, ..function.code },
            extra: identity(owner, length),
            ..Named::default()
        })
    }
}
