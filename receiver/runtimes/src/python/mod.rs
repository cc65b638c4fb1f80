//! CPython.

mod layout;
mod lines;

use std::ops::Range;

use stacktap_binary::Executable;
use stacktap_ebpf::shared::PythonLayout;
use stacktap_model::clean_text;

use self::lines::LineFormat;
use crate::memory::{Described, MAX_TEXT_BYTES, Memory, is_pointer};
use crate::threads::is_thread_at;
use crate::{Named, Role, ScriptCode, Unsupported};

pub(crate) const EVAL_FUNCTION: &str = "_PyEval_EvalFrameDefault";
/// Through which an extension or an embedding program runs a source text.
const LAUNCHERS: [&str; 3] = ["PyEval_EvalCode", "PyRun_StringFlags", "PyRun_SimpleStringFlags"];
const MAX_CLASS_NAME_BYTES: usize = 128;
/// Every thread state begins with its two neighbours and its interpreter.
const THREAD_INTERPRETER: u32 = 16;

pub(crate) struct Python {
    pub version: String,
    pub layout: PythonLayout,
    line_format: LineFormat,
    /// In the file's own numbering.
    launchers: Vec<Range<u64>>,
}

impl Python {
    pub fn new(executable: &Executable) -> Result<Self, Unsupported> {
        let (release, layout) = layout::of(executable)?;
        let launchers = executable.symbols(LAUNCHERS).into_iter().flatten();
        let launchers =
            launchers.map(|symbol| symbol.address..symbol.address.saturating_add(symbol.size)).collect();
        Ok(Self {
            version: release.to_string(),
            layout,
            line_format: LineFormat::of(release.minor),
            launchers,
        })
    }

    /// The frames are root first.
    pub fn find_launches(&self, frames: &mut [(Role, u64)], bias: u64) {
        let mut caller = Role::Interpreter;
        for (role, address) in frames {
            let is_launcher = || self.launchers.iter().any(|code| code.contains(&address.wrapping_add(bias)));
            if (caller, *role) == (Role::Foreign, Role::Interpreter) && is_launcher() {
                *role = Role::Launch;
            }
            caller = *role;
        }
    }

    pub fn is_thread_state(&self, memory: &impl Memory, state: u64, thread_pointer: u64) -> bool {
        let is_link = |offset| memory.word(state, offset).is_some_and(|word| word == 0 || is_pointer(word));
        memory.word(state, self.layout.thread_id).is_some_and(|id| is_thread_at(id, thread_pointer))
            && memory.word(state, THREAD_INTERPRETER).is_some_and(is_pointer)
            && [0, 8].into_iter().all(is_link)
            && self.has_sound_frame(memory, state)
    }

    /// Other records of a thread hold its pointer too. This one has no frame, or one that leads to code.
    fn has_sound_frame(&self, memory: &impl Memory, state: u64) -> bool {
        let layout = &self.layout;
        let holder =
            if layout.thread_cframe == 0 { Some(state) } else { memory.word(state, layout.thread_cframe) };
        let leads_to_code = |frame| {
            let owner = memory.half(frame, layout.frame_owner)? & 0xff;
            let code = memory.word(frame, layout.frame_code)? & !3;
            let size = || memory.word(memory.word(code, layout.object_type)?, layout.type_basic_size);
            Some(
                (layout.frame_owner != 0 && owner == layout.shim_owner)
                    || size()? == u64::from(layout.code_bytes),
            )
        };
        // The thread is running, so a frame may end while it is being read.
        (0..4).any(|_| {
            let frame = holder.and_then(|holder| memory.word(holder, layout.thread_frame));
            frame.is_some_and(|frame| frame == 0 || leads_to_code(frame) == Some(true))
        })
    }

    pub fn name(&self, memory: &Described<'_>) -> Option<Named> {
        let (layout, header) = (&self.layout, &memory.description.header);
        let fields = [layout.object_type, layout.code_name, layout.code_file, layout.code_lines];
        let code = memory
            .read_consistently(header.code, &fields, |memory| self.code(memory, header.code, header.owner))?;
        Some(Named { code, ..Named::default() })
    }

    fn code(&self, memory: &impl Memory, code: u64, class_name: u64) -> Option<ScriptCode> {
        let layout = &self.layout;
        let mut name = self.string(memory, memory.word(code, layout.code_name)?)?;
        if class_name != 0 {
            // The name of a class that is written in C starts with its module.
            let class = clean_text(&memory.c_string(class_name, MAX_CLASS_NAME_BYTES)?);
            name = format!("{}.{name}", class.rsplit('.').next()?);
        }
        let file = self.string(memory, memory.word(code, layout.code_file)?)?;
        let table = memory.word(code, layout.code_lines)?;
        let table = memory
            .bytes(table.checked_add(layout.bytes_data.into())?, memory.word(table, layout.bytes_length)?)?;
        let first_line = memory.half(code, layout.code_first_line)? as i32;
        let or_unknown = |text: String| if text.is_empty() { "<unknown>".into() } else { text.into() };
        Some(ScriptCode {
            compiled: None,
            name: or_unknown(name),
            file: or_unknown(file),
            lines: self.line_format.decode(&table, first_line),
        })
    }

    fn string(&self, memory: &impl Memory, string: u64) -> Option<String> {
        let layout = &self.layout;
        let state =
            memory.half(string, layout.string_state).filter(|state| state & layout.string_is_compact != 0)?;
        let width = Some((state / layout.string_width_unit) & 7).filter(|width| [1, 2, 4].contains(width))?;
        let data = if state & layout.string_is_ascii != 0 {
            layout.string_ascii_data
        } else {
            layout.string_wide_data
        };
        let length = memory.word(string, layout.string_length)?.min(MAX_TEXT_BYTES);
        let units = memory.bytes(string.checked_add(data.into())?, length * u64::from(width))?;
        let character = |unit: &[u8]| {
            let point = unit.iter().rev().fold(0, |point, &byte| point << 8 | u32::from(byte));
            char::from_u32(point)
                .filter(|character| !character.is_control())
                .unwrap_or(char::REPLACEMENT_CHARACTER)
        };
        Some(units.chunks(width as usize).map(character).collect())
    }
}

/// The probes give a function's own name, without its class, and not the line that it has come to.
pub(crate) fn name_from_probes(memory: &Described<'_>) -> Option<Named> {
    let header = &memory.description.header;
    let text = |address| Some(clean_text(&memory.c_string(address, MAX_TEXT_BYTES as usize)?).into());
    Some(Named {
        code: ScriptCode { name: text(header.code)?, file: text(header.owner)?, ..ScriptCode::default() },
        ..Named::default()
    })
}

pub(crate) fn is_machinery(function: &str) -> bool {
    const PREFIXES: [&str; 22] = [
        "PyEval_",
        "PyFunction_",
        "PyMethodDef_Raw",
        "PyRun_",
        "Py_BytesMain",
        "Py_Main",
        "Py_RunMain",
        "PyIter_",
        "TAIL_CALL_",
        "builtin_exec",
        "call_",
        "cfunction_",
        "do_call_core",
        "function_code_",
        "gen_iternext",
        "gen_send",
        "PyGen_Send",
        "pymain_",
        "pyrun_",
        "run_",
        "slot_",
        "type_call",
    ];
    const PARTS: [&str; 6] = ["ectorcall", "ectorCall", "_Call", "FastCall", "MakeTpCall", "_vacall"];
    let function = function.trim_start_matches('_');
    PREFIXES.iter().any(|prefix| function.starts_with(prefix))
        || PARTS.iter().any(|part| function.contains(part))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use stacktap_ebpf::shared::LANGUAGE_PYTHON;
    use stacktap_fuzz::Reads;
    use zerocopy::IntoBytes;

    use super::*;
    use crate::fuzz;
    use crate::threads::find_paths;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_memory_gives_clean_text_or_nothing(words in prop::collection::vec(prop_oneof![0..400u64, any::<u64>()], 64)) {
            let memory: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
            for &(minor, layout) in layout::all() {
                let python = Python { version: String::new(), layout, line_format: LineFormat::of(minor), launchers: Vec::new() };
                let texts = (0..400).step_by(8).filter_map(|address| python.string(&memory, address));
                let names = (0..400).step_by(8).filter_map(|address| python.code(&memory, address, address));
                prop_assert!(texts.chain(names.map(|code| code.name.into())).all(|text| !text.contains(char::is_control)));
            }
        }
    }

    #[test]
    fn fuzz_python_memory() {
        stacktap_fuzz::run("python_memory", &Reads::seeds(), |input| {
            let [version, part, input @ ..] = input else { return false };
            let (minor, layout) = layout::all()[usize::from(*version) % layout::all().len()];
            let python = Python {
                version: String::new(),
                layout,
                line_format: LineFormat::of(minor),
                launchers: Vec::new(),
            };
            let (memory, at) = (Reads::new(input), Reads::POINTER);
            match part % 8 {
                0 => _ = find_paths(&memory, at, |state| python.is_thread_state(&memory, state, at)),
                1 | 2 => {
                    for description in &fuzz::walk(LANGUAGE_PYTHON, layout.as_bytes(), &memory) {
                        let memory = Described { description, live: None };
                        fuzz::is_code(
                            python.name(&memory).or(name_from_probes(&memory)).map(|named| named.code),
                        );
                    }
                }
                3 => return python.string(&memory, at).is_some(),
                _ => return fuzz::is_code(python.code(&memory, at, u64::from(part & 8))),
            }
            false
        });
    }
}
