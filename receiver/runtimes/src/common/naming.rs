//! The part of naming code that is the same for every runtime.

use stacktap_ebpf::Description;
use stacktap_host::ProcessMemory;
use stacktap_model::clean_text;

use super::code::base_name;
use super::memory::{Described, MAX_TEXT_BYTES, Memory};
use crate::{Instance, Named, ScriptCode};

/// [`Instance::name`], also for a description that comes from call probes.
pub fn name_code(
    instance: &dyn Instance,
    description: &Description,
    processes: &[ProcessMemory],
    full_paths: bool,
) -> Option<Named> {
    let mut named = match description.header.is_from_probes {
        0 => instance.name(description, processes)?,
        _ => name_from_probes(&Described::new(description, processes))?,
    };
    if !full_paths {
        named.code.file = base_name(&named.code.file).into();
        if let Some(compiled) = &mut named.code.compiled {
            compiled.shorten_paths();
        }
    }
    Some(named)
}

/// The probes give a function's own name, without its class, and not the line that it has come to.
pub fn name_from_probes(memory: &Described<'_>) -> Option<Named> {
    let header = &memory.description.header;
    let text = |address| Some(clean_text(&memory.c_string(address, MAX_TEXT_BYTES as usize)?).into());
    Some(Named {
        code: ScriptCode { name: text(header.code)?, file: text(header.owner)?, ..ScriptCode::default() },
        ..Named::default()
    })
}
