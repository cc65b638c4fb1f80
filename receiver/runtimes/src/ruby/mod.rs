//! CRuby.

mod classes;
mod collector;
mod instance;
mod layout;
mod lines;
mod objects;
mod symbols;
mod tables;
mod waits;

use stacktap_binary::Executable;
use stacktap_ebpf::Description;
use stacktap_ebpf::abi::{RUBY_DEFINITION_KIND_MASK, RUBY_HAS_NAMES, RUBY_IS_SINGLETON, RubyLayout};
use stacktap_host::ProcessMemory;
use stacktap_model::FrameKind;

use self::objects::Objects;
use self::tables::TableFinder;
use crate::common::memory::{Cached, Described, Memory, is_pointer};
use crate::common::threads::is_thread_at;
use crate::{Language, Named, OwnHeap, ScriptCode, Unsupported};

pub static LANGUAGE: Language = Language {
    key: "ruby",
    name: "Ruby",
    frame_kind: FrameKind::script("ruby"),
    marker: "rb_during_gc",
    is_likely_name: |name| name.starts_with(b"ruby"),
    is_internal,
    internal_modules: &[],
    reads_perf_maps: false,
    code_file: None,
    call_probes: None,
    own_heap: Some(OwnHeap::of("objects that fit in a slot")),
    wait: waits::wait,
    start: |_| Box::new(instance::RubyRuntime),
};

/// A kind of definition.
const DEFINED_IN_RUBY: u32 = 0;
/// An attribute of the built-in methods that backtraces show as if they were written in C.
const PASSES_FOR_C: u32 = 8;
/// From 3.4 evaluated code has this label, and backtraces give it that of the code around it.
const UNNAMED_EVAL: &str = "<compiled>";
const MAX_NESTED_EVALS: usize = 16;
const MAX_STACK_WORDS: u64 = 1 << 27;

pub(crate) struct Ruby {
    pub version: String,
    pub release: [u32; 3],
    pub layout: RubyLayout,
    tables: TableFinder,
}

impl Ruby {
    pub fn new(executable: &Executable, gc_function: u64) -> Result<Self, Unsupported> {
        let (version, release, layout) = layout::of(executable, gc_function)?;
        Ok(Self::with_layout(version, release, layout))
    }

    fn with_layout(version: String, release: [u32; 3], layout: RubyLayout) -> Self {
        Self { version, release, layout, tables: TableFinder::default() }
    }

    pub fn for_family(&self) -> Self {
        Self { version: self.version.clone(), tables: self.tables.for_family(), ..*self }
    }

    pub fn family_layout(&self, bias: u64) -> Option<RubyLayout> {
        self.tables.proven()?.added_to(self.layout, bias)
    }

    /// From 3.4 a `rescue` or `ensure` clause counts as a line of its method, not as a call.
    pub fn folds_rescue_frames(&self) -> bool {
        self.release >= [3, 4, 0]
    }

    /// From 4.0 a built-in method counts as one frame, however it is written.
    pub fn hides_built_in_files(&self) -> bool {
        self.release >= [4, 0, 0]
    }

    /// A thread and its execution context point at each other, and that has whole frames on its stack.
    /// A thread without Ruby, such as the timer's, may have pointers to others' states, so the owner is checked.
    pub fn is_thread(&self, memory: &impl Memory, thread: u64, thread_pointer: u64) -> bool {
        let layout = &self.layout;
        let check = || {
            let context =
                memory.word(thread, layout.thread_context).filter(|&context| is_pointer(context))?;
            let field = |offset| memory.word(context, offset);
            (field(layout.context_thread)? == thread).then_some(())?;
            let native = match layout.thread_native {
                0 => thread,
                offset => memory.word(thread, offset)?,
            };
            is_thread_at(memory.word(native, layout.native_id)?, thread_pointer).then_some(())?;
            let words = field(layout.context_stack_words).filter(|&words| words < MAX_STACK_WORDS)?;
            let used = field(layout.context_stack)?
                .checked_add(words * 8)?
                .checked_sub(field(layout.context_frame)?)?;
            Some(used <= words * 8 && used.is_multiple_of(layout.frame_bytes.into()))
        };
        check() == Some(true)
    }

    pub fn prepare(&self, live: ProcessMemory, executable: &Executable, bias: u64) -> bool {
        self.tables.find(&live, &self.layout, executable, bias).is_some()
    }

    /// Whether this process has the method that was described: as its own, or as what a child inherited.
    pub fn has_method(&self, description: &Description, live: ProcessMemory) -> bool {
        let (copied, layout) = (Described { description, live: None }, &self.layout);
        let Some(definition) = copied.word(description.header.owner, layout.method_definition) else {
            return true;
        };
        let fields = [layout.definition_function, layout.definition_id, layout.definition_serial];
        let live = Cached::new(&live);
        fields
            .into_iter()
            .filter(|&field| field != 0)
            .all(|field| live.word(definition, field) == copied.word(definition, field))
    }

    pub fn first_instruction(&self, memory: &Described<'_>) -> Option<u64> {
        let copied = Described { live: None, ..*memory };
        let body = copied.word(memory.description.header.code, self.layout.iseq_body)?;
        copied.word(copied.word(body, self.layout.body_instructions)?, 0)
    }

    pub fn name(&self, memory: &Described<'_>, executable: &Executable, bias: u64) -> Option<Named> {
        let (layout, header) = (&self.layout, &memory.description.header);
        let [class_name, method_name] = header.names;
        let definition = memory.word(header.owner, layout.method_definition).filter(|_| header.owner != 0);
        let cached = memory.live.as_ref().map(Cached::new);
        let live = cached.as_ref().map(|memory| Objects { memory, layout });
        let tables = (definition.and(memory.live).filter(|_| !has_names(memory.description)))
            .and_then(|live| self.tables.find(&live, layout, executable, bias));
        let sent = Objects { memory, layout };
        let class = match has_names(memory.description) {
            true if class_name == 0 => None,
            true => Some(sent.string(class_name)?)
                .filter(|name| classes::is_given_name(name))
                .map(|name| (name, u32::from(header.flags) & RUBY_IS_SINGLETON != 0)),
            false => live.as_ref().zip(tables).and_then(|(live, tables)| {
                tables.classes?.name(
                    live,
                    &tables.symbols,
                    bias,
                    memory.word(header.owner, layout.method_owner)?,
                )
            }),
        };
        let qualify = |name: &str| {
            let (class, is_singleton) = class.as_ref()?;
            Some(format!("{class}{}{name}", if *is_singleton { '.' } else { '#' }))
        };

        if header.code == 0 {
            let name = match has_names(memory.description) {
                true => sent.string(method_name)?,
                false => tables?.symbols.name(
                    live.as_ref()?,
                    bias,
                    memory.word(definition?, layout.definition_id)?,
                )?,
            };
            let code = ScriptCode { name: qualify(&name).unwrap_or(name).into(), ..ScriptCode::default() };
            let native_function = memory.word(definition?, layout.definition_function);
            return Some(Named { code, native_function, ..Named::default() });
        }

        let body = memory.word(header.code, layout.iseq_body)?;
        let fields = [layout.body_instructions, layout.body_lines, layout.body_line_index];
        let (mut base_label, mut code) =
            memory.read_consistently(body, &fields, |memory| self.code(memory, body))?;
        if let Some(labels) =
            (*code.name == *UNNAMED_EVAL).then(|| self.enclosing_labels(memory, body)).flatten()
        {
            (base_label, code.name) = (labels.0, labels.1.into());
        }
        // A block that `define_method` has made a method keeps the name of the place where it is written.
        let kind = definition.and_then(|definition| memory.half(definition, 0));
        if kind.is_some_and(|kind| kind & RUBY_DEFINITION_KIND_MASK == DEFINED_IN_RUBY)
            && !(base_label.starts_with('<') && base_label.len() > 3)
            && let Some((prefix, method)) = code.name.strip_suffix(&base_label).zip(qualify(&base_label))
        {
            code.name = format!("{prefix}{method}").into();
        }
        let passes_for_c = || {
            self.release >= [3, 4, 0]
                && memory.half(body, layout.body_attributes).is_some_and(|bits| bits & PASSES_FOR_C != 0)
        };
        if code.file.starts_with("<internal:") && (self.hides_built_in_files() || passes_for_c()) {
            code = ScriptCode { name: code.name, ..ScriptCode::default() };
        }
        Some(Named { code, base: memory.word(body, layout.body_instructions)? as u32, ..Named::default() })
    }

    fn enclosing_labels(&self, memory: &impl Memory, body: u64) -> Option<(String, String)> {
        let parent =
            |&body: &u64| memory.word(memory.word(body, self.layout.body_parent)?, self.layout.iseq_body);
        let bodies = std::iter::successors(parent(&body), parent).take(MAX_NESTED_EVALS);
        bodies.map_while(|body| self.labels(memory, body)).find(|(_, label)| label != UNNAMED_EVAL)
    }

    /// The name without the likes of `block in`, and with.
    fn labels(&self, memory: &impl Memory, body: u64) -> Option<(String, String)> {
        let text = |field| Objects { memory, layout: &self.layout }.string(memory.word(body, field)?);
        text(self.layout.body_base_label).zip(text(self.layout.body_label))
    }

    /// Also gives the first of the labels.
    fn code(&self, memory: &impl Memory, body: u64) -> Option<(String, ScriptCode)> {
        let (layout, objects) = (&self.layout, Objects { memory, layout: &self.layout });
        let path = memory.word(body, layout.body_path)?;
        let file = objects.string(path).or_else(|| objects.string(objects.item(path, 0)?))?;
        let (base_label, label) = self.labels(memory, body)?;
        let file = if file.is_empty() { "<unknown>".into() } else { file.into() };
        Some((
            base_label,
            ScriptCode {
                name: label.into(),
                file,
                lines: lines::read(memory, layout, body)?,
                compiled: None,
            },
        ))
    }
}

/// Whether a description has the names of a method and its class.
fn has_names(description: &Description) -> bool {
    u32::from(description.header.flags) & RUBY_HAS_NAMES != 0
}

fn is_internal(function: &str) -> bool {
    const PREFIXES: [&str; 24] = [
        "call_cfunc",
        "invoke_b",
        "invoke_iseq",
        "jit_exec",
        "loop_i",
        "ractor_safe_call_cfunc",
        "rb_block_call",
        "rb_call",
        "rb_ec_exec_node",
        "rb_ec_yield",
        "rb_ensure",
        "rb_funcall",
        "rb_iterate",
        "rb_protect",
        "rb_rescue",
        "rb_vm_",
        "rb_vrescue",
        "rb_yield",
        "ruby_exec_",
        "ruby_run_node",
        "send_internal",
        "thread_do_start",
        "vm_",
        "yield_under",
    ];
    PREFIXES.iter().any(|prefix| function.starts_with(prefix))
}

#[cfg(test)]
mod tests {
    use stacktap_ebpf::abi::{self, WalkConfig};
    use stacktap_fuzz::Reads;

    use super::classes::Classes;
    use super::symbols::Symbols;
    use super::*;
    use crate::common::config::new_config;
    use crate::common::fuzz;
    use crate::common::threads::find_paths;

    fn config(layout: &RubyLayout) -> WalkConfig {
        new_config(abi::WALKER_RUBY, abi::WALK_OWN_STACK, layout)
    }

    /// A thread that runs the top level of one file.
    fn seed_of_walk(layout: &RubyLayout) -> Vec<u8> {
        const TOP_LEVEL_SCOPE: u64 = 0x4444_0003;
        let [pointer, thread, context, frame, scope, iseq, body, text, letters] =
            std::array::from_fn(|n| fuzz::object(n as u64));
        let words = [
            (pointer, 0, thread),
            (thread, layout.thread_context, context),
            (context, layout.context_thread, thread),
            (context, layout.context_native_top, thread),
            (context, layout.context_native_bytes, thread - pointer),
            (context, layout.context_frame, frame),
            (context, layout.context_stack, frame),
            (context, layout.context_stack_words, (layout.frame_bytes / 8).into()),
            (frame, layout.frame_iseq, iseq),
            (frame, layout.frame_environment, scope),
            (scope, 0, TOP_LEVEL_SCOPE),
            (iseq, 0, (abi::RUBY_MEMO | layout.memo_iseq << abi::RUBY_USER_SHIFT).into()),
            (iseq, layout.iseq_body, body),
            (body, layout.body_path, text),
            (body, layout.body_label, text),
            (body, layout.body_base_label, text),
            (text, 0, (abi::RUBY_STRING | abi::RUBY_STORAGE_FLAG).into()),
            (text, layout.string_length, 1),
            (text, layout.string_pointer, letters),
            (letters, 0, b'f'.into()),
        ];
        fuzz::seed_of_walk(config(layout), &words)
    }

    #[test]
    fn a_state_belongs_only_to_its_own_thread() {
        for release in [[2, 6, 0], [3, 1, 0], [3, 2, 0], [4, 0, 0]] {
            let layout = layout::generated(release).unwrap();
            let [own, other, thread, context, native] = std::array::from_fn(|n| fuzz::object(4 * n as u64));
            let id = if stacktap_binary::IS_ARM64 { own - 0x700 } else { own };
            let mut memory = vec![0; fuzz::object(20) as usize];
            for (object, offset, word) in [
                (thread, layout.thread_context, context),
                (context, layout.context_thread, thread),
                (thread, layout.thread_native, native),
                (if layout.thread_native == 0 { thread } else { native }, layout.native_id, id),
            ] {
                memory[object as usize + offset as usize..][..8].copy_from_slice(&word.to_ne_bytes());
            }
            let ruby = Ruby::with_layout(String::new(), release, layout);
            assert_eq!([own, other].map(|pointer| ruby.is_thread(&memory, thread, pointer)), [true, false]);
        }
    }

    #[test]
    fn fuzz_ruby_memory() {
        let releases =
            [[2, 6, 0], [2, 7, 0], [3, 0, 0], [3, 1, 0], [3, 2, 0], [3, 3, 0], [3, 4, 0], [4, 0, 0]];
        let rubies = releases
            .map(|release| Ruby::with_layout(String::new(), release, layout::generated(release).unwrap()));
        let executable = Executable::vdso(stacktap_host::live(), &Default::default()).unwrap();
        let parse = |input: &[u8]| {
            let [version, part, input @ ..] = input else { return false };
            let (ruby, memory, at) = (&rubies[usize::from(*version) % 8], Reads::new(input), Reads::POINTER);
            let (objects, symbols) = (Objects { memory: &memory, layout: &ruby.layout }, Symbols::any(*part));
            match part % 8 {
                0 => _ = find_paths(&memory, at, |thread| ruby.is_thread(&memory, thread, at)),
                1 => {
                    let is_named = |description| {
                        let memory = Described { description, live: None };
                        ruby.first_instruction(&memory);
                        fuzz::is_code(ruby.name(&memory, &executable, 0).map(|named| named.code))
                    };
                    let descriptions = fuzz::walk(config(&ruby.layout), &|_, out| memory.read(out));
                    return descriptions.iter().map(is_named).fold(false, |any, is_named| any | is_named);
                }
                2 => _ = Classes::any(&ruby.layout).name(&objects, &symbols, 0, at),
                3 => _ = memory.word().and_then(|id| symbols.name(&objects, 0, id)),
                4 => _ = ruby.enclosing_labels(&memory, at),
                5 => return lines::read(&memory, &ruby.layout, at).is_some(),
                _ => return fuzz::is_code(ruby.code(&memory, at).map(|(_, code)| code)),
            }
            false
        };
        let walks = rubies
            .iter()
            .zip(0..)
            .map(|(ruby, version)| [vec![version, 1], seed_of_walk(&ruby.layout)].concat());
        let walks: Vec<_> = walks.collect();
        assert!(walks.iter().all(|seed| parse(seed)), "a walk describes no code");
        stacktap_fuzz::run("ruby_memory", &[walks, Reads::seeds()].concat(), parse);
    }
}
