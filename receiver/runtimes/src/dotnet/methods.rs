//! From the description of a piece of code to its method's name and lines.

use stacktap_ebpf::abi::{
    DOTNET_CHUNK_BYTES, DOTNET_COMPILED, DOTNET_FOUND_LATE, DOTNET_HEADER_METHOD, DOTNET_NAME_BYTES,
    DOTNET_READY_TO_RUN, DOTNET_TABLE_MODULE, DescriptionHeader,
};
use stacktap_model::clean_text;

use super::image::Image;
use super::layout::{Layout, follow};
use super::metadata::Metadata;
use super::pdb::SequencePoints;
use super::{bounds, names, ready_to_run};
use crate::common::memory::{Cached, Memory};
use crate::{Named, ScriptCode};

/// The low bits of a [`Named`]'s `extra`.
pub const FUNCLET: u64 = 1;
pub const STUB: u64 = 2;
/// Its other bits are those of the time by which the code is known to have been there.
pub const KINDS: u64 = FUNCLET | STUB;

/// A token's low bits are in the MethodDesc, and as many more in its chunk.
const TOKEN_BITS: u32 = 12;
const CHUNK_TOKEN: u32 = 18;

// In a MethodTable of .NET 8.
const TABLE_SLOT_FLAGS: u32 = 8;
const TABLE_VIRTUALS: u32 = 12;
const TABLE_SLOTS: u32 = 48;
const TABLE_BYTES: u32 = 64;
const HAS_MODULE_SLOT: u16 = 0x10;

/// Which method of which module a MethodDesc stands for.
#[derive(PartialEq, Eq)]
struct Definition {
    module: u64,
    row: u32,
    /// No other assembly that can be unloaded has the same.
    allocator_number: u64,
}

pub fn kind(header: &DescriptionHeader) -> u32 {
    u32::from(header.flags) & !DOTNET_FOUND_LATE
}

/// A dynamic method has only a name, and so has a stub that the runtime has compiled from IL.
pub fn read_dynamic(memory: &impl Memory, header: &DescriptionHeader) -> Option<Named> {
    let name = clean_text(&memory.c_string(header.names[0], DOTNET_NAME_BYTES as usize)?);
    let part = if header.code == header.owner { 0 } else { FUNCLET };
    let extra = if name.starts_with("IL_STUB_") { STUB } else { part };
    let name = if name.is_empty() { "(dynamic method)".into() } else { name.into() };
    Some(Named {
        code: ScriptCode { name, ..ScriptCode::default() },
        base: header.owner as u32,
        extra,
        ..Named::default()
    })
}

/// `points` finds those of the method with some row in an image.
pub fn read<M: Memory>(
    live: &M,
    layout: &Layout,
    header: &DescriptionHeader,
    points: impl FnOnce(&Cached<'_, M>, &Image, u32) -> Option<SequencePoints>,
) -> Option<Named> {
    let memory = &Cached::new(live);
    let (method, start, index) = match kind(header) {
        DOTNET_COMPILED => (header.names[0], header.owner, None),
        DOTNET_READY_TO_RUN => {
            let found = ready_to_run::find(memory, layout, header.owner, header.names[0] as u32)?;
            (found.method, found.start, Some(found.index))
        }
        _ => return None,
    };
    let definition = Definition::read(memory, layout, method)?;
    let image =
        follow(memory, definition.module, &layout.module_image).and_then(|base| Image::read(memory, base));
    let emitted =
        image.is_none().then(|| follow(memory, definition.module, &layout.module_metadata)).flatten();
    let root = image.as_ref().map(|image| image.metadata);
    let metadata =
        Metadata::read(memory, root.or_else(|| emitted?.checked_add(layout.metadata_data.into()))?)?;
    let mut code =
        ScriptCode { name: names::qualified(&metadata, definition.row)?.into(), ..ScriptCode::default() };

    let code_header = || memory.word(start.checked_sub(8)?, 0);
    if let Some(image) = &image
        && let Some(points) = points(memory, image, definition.row)
    {
        let record = match index {
            // An instance of a generic method may have been compiled into another image.
            Some(index) if memory.word(header.owner, 0) == Some(image.base) => {
                ready_to_run::debug_record(memory, image, index)
            }
            Some(_) => None,
            None => bounds::skip_preamble(memory, memory.word(code_header()?, 0)?, layout.major),
        };
        let bounds = record.and_then(|record| bounds::read(memory, record, layout.major));
        (code.lines, code.file) = (points.lines(&bounds.unwrap_or_default()), points.file.into());
    }

    // The assembly may have been unloaded since the sample, and emitted metadata moves as it grows.
    let is_same = || {
        let now = Definition::read(live, layout, live.word(code_header()?, DOTNET_HEADER_METHOD)?)?;
        let has_moved = emitted.is_some() && emitted != follow(live, now.module, &layout.module_metadata);
        Some(now == definition && now.allocator_number == header.names[1] && !has_moved)
    };
    let extra = if header.code == start { 0 } else { FUNCLET };
    (index.is_some() || is_same()?).then(|| Named { code, base: start as u32, extra, ..Named::default() })
}

impl Definition {
    fn read(memory: &impl Memory, layout: &Layout, method: u64) -> Option<Self> {
        let head = memory.half(method, 0)?;
        let chunk = method.checked_sub((DOTNET_CHUNK_BYTES + 8 * (head >> 16 & 0xff)).into())?;
        let part = |bits: u32| bits % (1 << TOKEN_BITS);
        let row = part(memory.short(chunk, CHUNK_TOKEN)?.into()) << TOKEN_BITS | part(head);
        let table = memory.word(chunk, 0)?;
        let allocator = follow(memory, table, &[DOTNET_TABLE_MODULE, layout.walk.module_allocator])?;
        let module = if layout.major == 8 { module_slot_in_8(memory, table)? } else { DOTNET_TABLE_MODULE };
        Some(Self {
            module: memory.word(table, module)?,
            row,
            allocator_number: memory.word(allocator, layout.walk.allocator_number)?,
        })
    }
}

/// There the usual field has the module that has loaded the type. If another defines it, that takes the first free
/// optional slot. Two of those come before the virtual methods, which have a word for each eight.
fn module_slot_in_8(memory: &impl Memory, table: u64) -> Option<u32> {
    let flags = memory.short(table, TABLE_SLOT_FLAGS)?;
    let virtuals = u32::from(memory.short(table, TABLE_VIRTUALS)?);
    Some(match (flags % HAS_MODULE_SLOT).count_ones() {
        _ if flags & HAS_MODULE_SLOT == 0 => DOTNET_TABLE_MODULE,
        taken @ 0..2 => TABLE_SLOTS + 8 * taken,
        taken => TABLE_BYTES + 8 * (virtuals.div_ceil(8) + taken - 2),
    })
}
