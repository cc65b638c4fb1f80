//! The debug information of compiled Java: which methods are inlined where.

use std::collections::HashMap;

use super::layout::{DebugParts, Layout};
use super::methods::{self, Numbers};
use crate::common::compiled::{Builder, CallId};
use crate::common::memory::{Cached, Memory, Snapshot};
use crate::{Named, ScriptCode};

const MAX_NESTING: usize = 64;

struct Scopes<'a, M> {
    memory: &'a M,
    layout: &'a Layout,
    bytes: Vec<u8>,
    metadata: Vec<u8>,
    builder: Builder,
    methods: HashMap<u64, (u32, ScriptCode)>,
    calls: HashMap<u32, CallId>,
}

impl<M: Memory> Scopes<'_, M> {
    /// A scope is the offset of its caller's, a method and a position in that.
    fn call_at(&mut self, offset: u32, nesting: usize) -> Option<CallId> {
        if let Some(&known) = self.calls.get(&offset) {
            return Some(known);
        }
        let mut numbers =
            Numbers { bytes: self.bytes.get(offset as usize..)?, excluded: self.layout.excluded_bytes };
        let (caller, index, position) = (numbers.unsigned()?, numbers.unsigned()?, numbers.unsigned()?);
        let caller = match caller {
            0 => None,
            _ if nesting == MAX_NESTING => return None,
            caller => Some(self.call_at(caller, nesting + 1)?),
        };
        let method =
            Snapshot { start: 0, bytes: &self.metadata }.word(u64::from(index.checked_sub(1)?) * 8, 0)?;
        if !self.methods.contains_key(&method) {
            let code = methods::read(self.memory, self.layout, method)?;
            self.methods.insert(method, (self.builder.function(&code)?, code));
        }
        let (function, code) = self.methods.get(&method)?;
        // Positions count from the entry, which comes before the first instruction.
        let call = self.builder.call(caller, *function, code.lines.at(position.saturating_sub(1)))?;
        self.calls.insert(offset, call);
        Some(call)
    }
}

/// `None` unless the blob was this compilation's from the first read to the last.
pub fn read(live: &impl Memory, layout: &Layout, blob: u64, compile_id: u32) -> Option<Named> {
    let offsets = &layout.offsets;
    let block = blob.checked_sub(offsets.block_header_bytes.into())?;
    let read_head = || {
        let bytes =
            live.bytes(block, u64::from(offsets.block_header_bytes) + u64::from(offsets.nmethod_bytes))?;
        let head = Snapshot { start: block, bytes: &bytes };
        let is_alive = *bytes.get(usize::from(layout.block_is_used))? != 0
            && head.short(blob, offsets.blob_header_bytes.into())? == offsets.nmethod_bytes
            && head.half(blob, offsets.compile_id.into())? == compile_id
            && head.word(blob, layout.nmethod_method.into())? != 0;
        is_alive.then_some(bytes)
    };
    let bytes = read_head()?;
    let head = Snapshot { start: block, bytes: &bytes };
    let word = |offset: u16| head.word(blob, offset.into());
    let half = |offset: u16| head.half(blob, offset.into()).map(u64::from);
    let inside = |offset: u16| blob.checked_add(half(offset)?);

    let [metadata, scopes, places] = match layout.debug_parts {
        DebugParts::Inside { metadata, scopes, has_scopes_offset, places, places_end } => {
            let scopes = if has_scopes_offset { inside(scopes)? } else { word(scopes)? };
            [inside(metadata)?..scopes, scopes..inside(places)?, inside(places)?..inside(places_end)?]
        }
        DebugParts::Outside {
            fixed,
            fixed_bytes,
            places,
            scopes,
            changing,
            changing_bytes,
            relocation_bytes,
        } => {
            let part = |base, from, to| {
                Some(word(base)?.checked_add(half(from)?)?..word(base)?.checked_add(half(to)?)?)
            };
            [
                part(changing, relocation_bytes, changing_bytes)?,
                part(fixed, scopes, fixed_bytes)?,
                part(fixed, places, scopes)?,
            ]
        }
    }
    .map(|part| live.bytes(part.start, part.end.checked_sub(part.start)?));

    let (memory, method) = (&Cached::new(live), word(layout.nmethod_method)?);
    let outermost = methods::read(memory, layout, method)?;
    let (name, file, builder) = (outermost.name.clone(), outermost.file.clone(), Builder::new(&outermost));
    let methods = [(method, (Builder::OUTERMOST, outermost))].into();
    let mut scopes = Scopes {
        memory,
        layout,
        bytes: scopes?,
        metadata: metadata?,
        builder,
        methods,
        calls: HashMap::new(),
    };

    // A place describes the code up to it: the call that returns there.
    let mut start = 0;
    for place in places?.chunks_exact(layout.place_bytes.into()) {
        let field = |offset: u16| Snapshot { start: 0, bytes: place }.half(0, offset.into());
        let (end, scope) = (field(layout.place_offset)?, field(layout.place_scope)?);
        if scope != 0 && end > start {
            let call = scopes.call_at(scope, 0)?;
            scopes.builder.span(std::mem::replace(&mut start, end), call)?;
        }
    }
    scopes.builder.span(start, Builder::NO_LINE)?;
    read_head()?;

    let code = if offsets.has_offsets != 0 { inside(offsets.blob_code)? } else { word(offsets.blob_code)? };
    let compiled = Some(Box::new(scopes.builder.finish()?));
    let base = code.wrapping_sub(blob) as u32;
    Some(Named {
        code: ScriptCode { name, file, compiled, ..ScriptCode::default() },
        base,
        ..Named::default()
    })
}
