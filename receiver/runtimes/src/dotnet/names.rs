//! The name of a method, from its assembly's metadata.

use stacktap_model::clean_text;

use super::metadata::{METHOD, METHOD_POINTER, Metadata, NESTED_CLASS, TYPE};
use crate::common::memory::Memory;

const METHOD_NAME: usize = 3;
const TYPE_NAME: usize = 1;
const TYPE_NAMESPACE: usize = 2;
const TYPE_METHODS: usize = 5;
/// The bits of a type's visibility that only a nested type has.
const IS_NESTED: u32 = 6;
const MAX_NESTING: usize = 16;

/// `Shop.Cart.Price`. A nested type follows the one around it after a dot, as in .NET's own stack traces.
pub fn qualified(metadata: &Metadata<'_, impl Memory>, method: u32) -> Option<String> {
    let text = |table, row, column| Some(clean_text(&metadata.text(table, row, column)?));
    // Emitted methods may be out of the order of their types.
    let place =
        if metadata.rows[METHOD_POINTER] == 0 { method } else { metadata.find(METHOD_POINTER, method)? };
    let mut owner = metadata.last_up_to(TYPE, TYPE_METHODS, place)?;
    let (own, of_type) = (text(METHOD, method, METHOD_NAME)?, text(TYPE, owner, TYPE_NAME)?);
    let mut parts = match source_method(&of_type).filter(|_| own == "MoveNext") {
        Some(source) => vec![source],
        None => vec![own, of_type],
    };
    while metadata.cell(TYPE, owner, 0)? & IS_NESTED != 0 {
        owner = metadata.cell(NESTED_CLASS, metadata.find(NESTED_CLASS, owner)?, 1)?;
        parts.push(text(TYPE, owner, TYPE_NAME).filter(|_| parts.len() < MAX_NESTING)?);
    }
    parts.extend(Some(text(TYPE, owner, TYPE_NAMESPACE)?).filter(|namespace| !namespace.is_empty()));
    parts.reverse();
    Some(parts.join("."))
}

/// The async method or iterator that C# has made this type for, as `<Price>d__3` is made for `Price`.
pub(super) fn source_method(state_machine: &str) -> Option<String> {
    let (method, rest) = state_machine.strip_prefix('<')?.rsplit_once('>')?;
    // A type's name cannot have the dots of a method that implements an interface.
    (rest.starts_with('d') && !method.is_empty()).then(|| method.replace('-', "."))
}
