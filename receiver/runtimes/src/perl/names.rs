//! Names a frame as `caller` does, from its description alone.

use stacktap_ebpf::Description;
use stacktap_ebpf::abi::{
    PERL_EVAL, PERL_HEK_IS_UTF8, PERL_HEK_LENGTH, PERL_HEK_TEXT, PERL_LEXICAL_SUB, PERL_MAX_TEXT_BYTES,
    PERL_REQUIRE, PERL_TOP_LEVEL,
};
use stacktap_model::clean_text;

use crate::common::memory::{Described, Memory};
use crate::{Named, ScriptCode};

/// The `extra` is the line of the frame's call, or 0 if that is the frame's position.
pub(super) fn name(description: &Description) -> Option<Named> {
    let (header, memory) = (&description.header, Described { description, live: None });
    let [file, line] = header.names;
    let name = match header.flags.into() {
        PERL_TOP_LEVEL => "(top level)".into(),
        PERL_EVAL => "(eval)".into(),
        PERL_REQUIRE => "(require)".into(),
        _ if header.code == 0 => "(unknown)".into(),
        PERL_LEXICAL_SUB => shared_string(&memory, header.code)?,
        _ if header.owner == 0 => format!("__ANON__::{}", shared_string(&memory, header.code)?),
        _ => format!("{}::{}", shared_string(&memory, header.owner)?, shared_string(&memory, header.code)?),
    };
    let path = if file == 0 { &[] } else { description.bytes_at(file)? };
    let file = clean_text(path.split(|&byte| byte == 0).next()?);
    let code = ScriptCode { name: name.into(), file: file.into(), ..ScriptCode::default() };
    Some(Named { code, extra: line, ..Named::default() })
}

/// Perl keeps a name in Latin-1 if it can. A very long one is cut short before its flags.
fn shared_string(memory: &impl Memory, hek: u64) -> Option<String> {
    let (length, start) = (memory.half(hek, PERL_HEK_LENGTH)?, hek.checked_add(PERL_HEK_TEXT.into())?);
    if length >= PERL_MAX_TEXT_BYTES {
        return Some(clean_text(&memory.bytes(start, PERL_MAX_TEXT_BYTES.into())?));
    }
    let [text @ .., 0, flags] = &memory.bytes(start, u64::from(length) + 2)?[..] else { return None };
    Some(match u32::from(*flags) & PERL_HEK_IS_UTF8 {
        0 => clean_text(String::from_iter(text.iter().copied().map(char::from)).as_bytes()),
        _ => clean_text(text),
    })
}
