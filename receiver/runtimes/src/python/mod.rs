//! CPython.

mod asyncio;
mod instance;
mod layout;
mod lines;
mod native;
mod waits;

use std::ops::Range;

use stacktap_binary::{Executable, Symbol};
use stacktap_ebpf::abi::{PYTHON_STATE_INTERPRETER, PYTHON_STATE_NEXT, PythonLayout, WALKER_PYTHON};
use stacktap_model::{FrameKind, clean_text};

use self::layout::TaskLayout;
use self::lines::LineFormat;
use crate::common::interleave::Role;
use crate::common::memory::{Described, MAX_TEXT_BYTES, Memory, is_pointer};
use crate::common::threads::is_thread_at;
use crate::{CallProbes, Language, Named, OwnHeap, ScriptCode, Unsupported};

pub static LANGUAGE: Language = Language {
    key: "python",
    name: "Python",
    frame_kind: FrameKind::script("cpython"),
    marker: "_PyEval_EvalFrameDefault",
    is_likely_name: |name| name.starts_with(b"python"),
    is_internal,
    internal_modules: &["_asyncio."],
    reads_perf_maps: true,
    own_heap: Some(OwnHeap {
        switch: Some(("PYTHONMALLOC", "malloc")),
        shutdown: Some("Py_FinalizeEx"),
        ..OwnHeap::of("small objects")
    }),
    wait: waits::wait,
    code_file: None,
    call_probes: Some(CallProbes {
        walker: WALKER_PYTHON,
        provider: "python",
        entry: "function__entry",
        exit: "function__return",
        // 3.11, the first with this symbol, looks at the semaphore of its line probe first.
        guard: |file| file.symbols(["Py_Version"])[0].map(|_| ("line", "Py_GetCopyright")),
    }),
    start: instance::PythonRuntime::start,
};

/// Through which an extension or an embedding program runs a source text.
const LAUNCHERS: [&str; 3] = ["PyEval_EvalCode", "PyRun_StringFlags", "PyRun_SimpleStringFlags"];
const MAX_CLASS_NAME_BYTES: usize = 128;

#[derive(Clone)]
pub(crate) struct Python {
    pub version: String,
    minor: u8,
    pub layout: PythonLayout,
    tasks: TaskLayout,
    line_format: LineFormat,
    /// `_PyRuntime`, in which the global lock lies. Like the code below, it is in the file's own numbering.
    runtime: Range<u64>,
    launchers: Vec<Range<u64>>,
    /// The function through which the eval loop enters the JIT's code. In a stripped build it may be any.
    jit_entry: Range<u64>,
}

impl Python {
    pub fn new(executable: &Executable) -> Result<Self, Unsupported> {
        let (release, layout, tasks) = layout::of(executable)?;
        let launchers = executable.symbols(LAUNCHERS).into_iter().flatten().map(Symbol::addresses).collect();
        let jit_entry = match release.minor {
            ..15 => 0..0,
            _ => executable.symbols(["_PyJIT_Entry"])[0].map_or(executable.code(), Symbol::addresses),
        };
        let runtime = executable.symbols(["_PyRuntime"])[0].map(Symbol::addresses).unwrap_or_default();
        Ok(Self {
            version: release.to_string(),
            runtime,
            launchers,
            jit_entry,
            ..Self::of(release.minor, (layout, tasks))
        })
    }

    /// Without what only its file says.
    fn of(minor: u8, (layout, tasks): (PythonLayout, TaskLayout)) -> Self {
        let (version, runtime, launchers, jit_entry) = Default::default();
        Self {
            version,
            minor,
            layout,
            tasks,
            line_format: LineFormat::of(minor),
            runtime,
            launchers,
            jit_entry,
        }
    }

    pub fn enters_jit_at(&self, address: u64) -> bool {
        self.jit_entry.contains(&address)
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
            && memory.word(state, PYTHON_STATE_INTERPRETER).is_some_and(is_pointer)
            && [0, PYTHON_STATE_NEXT].into_iter().all(is_link)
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

fn is_internal(function: &str) -> bool {
    const PREFIXES: [&str; 32] = [
        "PyAsyncGenASend_",
        "PyEval_",
        "PyFunction_",
        "PyMethodDef_Raw",
        "PyRun_",
        "Py_BytesMain",
        "Py_Main",
        "Py_RunMain",
        "PyIter_",
        "TAIL_CALL_",
        "TaskStepMethWrapper_",
        "TaskWakeupMethWrapper_",
        "async_gen_",
        "builtin_exec",
        "call_",
        "cfunction_",
        "context_run",
        "coro_wrapper_",
        "do_call_core",
        "function_code_",
        "gen_close",
        "gen_iternext",
        "gen_send",
        "gen_throw",
        "PyGen_Send",
        "pymain_",
        "pyrun_",
        "run_",
        "slot_",
        "task_step",
        "task_wakeup",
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
    use stacktap_binary::IS_ARM64;
    use stacktap_ebpf::abi::{WALK_OWN_STACK, WalkConfig};
    use stacktap_fuzz::Reads;

    use super::*;
    use crate::common::config::new_config;
    use crate::common::fuzz;
    use crate::common::naming::name_from_probes;
    use crate::common::threads::find_paths;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_memory_gives_clean_text_or_nothing(words in prop::collection::vec(prop_oneof![0..400u64, any::<u64>()], 64)) {
            let memory: Vec<u8> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
            for &(minor, layouts) in layout::all() {
                let python = Python::of(minor, layouts);
                let texts = (0..400).step_by(8).filter_map(|address| python.string(&memory, address));
                let names = (0..400).step_by(8).filter_map(|address| python.code(&memory, address, address));
                prop_assert!(texts.chain(names.map(|code| code.name.into())).all(|text| !text.contains(char::is_control)));
            }
        }
    }

    fn config(layout: &PythonLayout) -> WalkConfig {
        new_config(WALKER_PYTHON, WALK_OWN_STACK, layout)
    }

    /// A thread that runs one function.
    fn seed_of_walk(layout: &PythonLayout) -> Vec<u8> {
        let [pointer, thread, record, frame, code, code_type, text, lines] =
            std::array::from_fn(|n| fuzz::object(n as u64));
        let holder = if layout.thread_cframe == 0 { thread } else { record };
        let instruction = if layout.instruction_unit == 0 { code + u64::from(layout.code_bytes) } else { 0 };
        let text_state = layout.string_is_compact | layout.string_is_ascii | layout.string_width_unit;
        let words = [
            (pointer, 0, thread),
            (thread, layout.thread_id, pointer - if IS_ARM64 { 8 } else { 0 }),
            (thread, layout.thread_cframe, record),
            (holder, layout.thread_frame, frame),
            (frame, layout.frame_code, code),
            (frame, layout.frame_instruction, instruction),
            (code, layout.object_type, code_type),
            (code_type, layout.type_basic_size, layout.code_bytes.into()),
            (code, layout.code_name, text),
            (code, layout.code_file, text),
            (code, layout.code_lines, lines),
            (text, layout.string_state, text_state.into()),
            (text, layout.string_length, 1),
            (text, layout.string_ascii_data, b'f'.into()),
        ];
        fuzz::seed_of_walk(config(layout), &words)
    }

    #[test]
    fn fuzz_python_memory() {
        let parse = |input: &[u8]| {
            let [version, part, input @ ..] = input else { return false };
            let (minor, layouts) = layout::all()[usize::from(*version) % layout::all().len()];
            let (python, layout) = (Python::of(minor, layouts), layouts.0);
            let (memory, at) = (Reads::new(input), Reads::POINTER);
            match part % 8 {
                0 => find_paths(&memory, at, |state| python.is_thread_state(&memory, state, at)).is_some(),
                1 | 2 => {
                    let is_named = |description| {
                        let memory = Described { description, live: None };
                        fuzz::is_code(name_from_probes(&memory).map(|named| named.code));
                        fuzz::is_code(python.name(&memory).map(|named| named.code))
                    };
                    let descriptions = fuzz::walk(config(&layout), &|_, out| memory.read(out));
                    descriptions.iter().map(is_named).fold(false, |any, is_named| any | is_named)
                }
                3 => python.string(&memory, at).is_some(),
                _ => fuzz::is_code(python.code(&memory, at, u64::from(part & 8))),
            }
        };
        let walks = layout::all()
            .iter()
            .zip(0..)
            .map(|((_, (layout, _)), version)| [vec![version, 1], seed_of_walk(layout)].concat());
        let walks: Vec<_> = walks.collect();
        assert!(walks.iter().all(|seed| parse(seed)), "a walk describes no code");
        stacktap_fuzz::run("python_memory", &[walks, Reads::seeds()].concat(), parse);
    }
}
