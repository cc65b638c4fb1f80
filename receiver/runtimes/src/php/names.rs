//! Names a function as PHP's own stack traces do.

use stacktap_ebpf::abi::{
    DescriptionHeader, PHP_MAX_TEXT_BYTES, PHP_STRING_FLAGS, PHP_STRING_IS_PERMANENT, PHP_STRING_LENGTH,
    PHP_STRING_TEXT, PHP_TYPE_MASK, PHP_TYPE_STRING, PhpLayout,
};
use stacktap_model::clean_text;

use crate::common::memory::{Described, Memory};
use crate::{Named, ScriptCode};

/// The code of a file that is outside its functions.
const TOP_LEVEL: &str = "{main}";
/// The `extra` of some code.
pub(super) const IS_TOP_LEVEL: u64 = 1;
pub(super) const IS_DESTRUCTOR: u64 = 2;

pub(super) fn name(layout: &PhpLayout, memory: &Described<'_>) -> Option<Named> {
    let copied = Described { live: None, ..*memory };
    // By now any string that ends with its request may be another.
    let text =
        |address| string(&copied, address, 0).or_else(|| string(memory, address, PHP_STRING_IS_PERMANENT));
    let DescriptionHeader { code: file, owner: class, names: [name, handler], .. } =
        memory.description.header;
    let (name, extra) = match name {
        0 => (TOP_LEVEL.into(), IS_TOP_LEVEL),
        _ => {
            let name = text(name)?;
            let extra = if name.eq_ignore_ascii_case("__destruct") { IS_DESTRUCTOR } else { 0 };
            match class {
                0 => (name, extra),
                _ => (format!("{}::{name}", text(memory.word(class, layout.class_name)?)?), extra),
            }
        }
    };
    let file = if file == 0 { String::new() } else { text(file)? };
    let code = ScriptCode { name: name.into(), file: file.into(), ..ScriptCode::default() };
    Some(Named { code, extra, native_function: (handler != 0).then_some(handler), base: 0 })
}

/// Up to its first NUL, after which the name of an anonymous class says where that is written.
fn string(memory: &impl Memory, string: u64, needed_flags: u32) -> Option<String> {
    let flags = memory.half(string, PHP_STRING_FLAGS)?;
    (flags & (PHP_TYPE_MASK | needed_flags) == PHP_TYPE_STRING | needed_flags).then_some(())?;
    let length = memory.word(string, PHP_STRING_LENGTH)?.min(PHP_MAX_TEXT_BYTES.into());
    let text = memory.bytes(string.checked_add(PHP_STRING_TEXT.into())?, length)?;
    Some(clean_text(text.split(|&byte| byte == 0).next()?))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use stacktap_ebpf::abi::{PHP_USER_FUNCTION, WALK_OWN_STACK, WALKER_PHP, WalkConfig};
    use stacktap_fuzz::Reads;

    use super::*;
    use crate::common::config::new_config;
    use crate::common::fuzz;
    use crate::php::layout;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_string_is_clean_and_bounded_and_is_read_late_only_if_it_is_permanent(
            flags in prop_oneof![Just(0x6u32), Just(0x146), any::<u32>()],
            length in prop_oneof![0..2000u64, any::<u64>()],
            text in prop::collection::vec(any::<u8>(), 1024),
        ) {
            let memory = [&[0; 4][..], &flags.to_le_bytes(), &[0; 8], &length.to_le_bytes(), &text].concat();
            let found = string(&memory, 0, 0);
            prop_assert_eq!(found.is_some(), flags & 15 == 6);
            prop_assert_eq!(string(&memory, 0, PHP_STRING_IS_PERMANENT).is_some(), flags & 0x10f == 0x106);
            let found = found.unwrap_or_default();
            prop_assert!(!found.contains(char::is_control) && found.chars().count() as u64 <= length.min(1024));
        }
    }

    fn config(layout: &PhpLayout) -> WalkConfig {
        new_config(WALKER_PHP, WALK_OWN_STACK, layout)
    }

    /// A method runs as a generator, to which another delegates.
    fn seed_of_walk(layout: &PhpLayout) -> Vec<u8> {
        let [pointer, globals, frame, function, class, text, ops, outer, inner, waiting] =
            std::array::from_fn(|n| fuzz::object(n as u64));
        let placeholder = outer + u64::from(layout.generator_placeholder);
        let words = [
            (pointer, 0, globals),
            (globals, layout.globals_cache_limit, globals + u64::from(layout.globals_cache_limit)),
            (globals, layout.globals_frame, frame),
            (frame, layout.frame_function, function),
            (frame, layout.frame_flags, layout.frame_is_generator.into()),
            (frame, layout.frame_op, ops),
            (frame, layout.frame_previous, placeholder),
            (placeholder, layout.frame_this, outer),
            (outer, layout.generator_delegate, inner),
            (outer, layout.generator_frame, waiting),
            (waiting, layout.frame_function, function),
            (function, 0, PHP_USER_FUNCTION.into()),
            (function, layout.function_name, text),
            (function, layout.function_class, class),
            (function, layout.function_file, text),
            (function, layout.function_ops, ops),
            (function, layout.function_op_count, 1),
            (ops, layout.op_line, 7),
            (class, layout.class_name, text),
            (text, PHP_STRING_FLAGS, PHP_TYPE_STRING.into()),
            (text, PHP_STRING_LENGTH, 1),
            (text, PHP_STRING_TEXT, b'f'.into()),
        ];
        fuzz::seed_of_walk(config(layout), &words)
    }

    #[test]
    fn fuzz_php_memory() {
        let layouts = Vec::from_iter(layout::all().into_values());
        let parse = |input: &[u8]| {
            let [version, input @ ..] = input else { return false };
            let (layout, memory) = (&layouts[usize::from(*version) % layouts.len()], Reads::new(input));
            let is_named = |description| {
                fuzz::is_code(name(layout, &Described { description, live: None }).map(|named| named.code))
            };
            let descriptions = fuzz::walk(config(layout), &|_, out| memory.read(out));
            descriptions.iter().map(is_named).fold(false, |any, is_named| any | is_named)
        };
        let walks =
            layouts.iter().zip(0..).map(|(layout, version)| [vec![version], seed_of_walk(layout)].concat());
        let walks: Vec<_> = walks.collect();
        assert!(walks.iter().all(|seed| parse(seed)), "a walk describes no code");
        stacktap_fuzz::run("php_memory", &[walks, Reads::seeds()].concat(), parse);
    }
}
