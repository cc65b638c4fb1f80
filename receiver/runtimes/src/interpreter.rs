//! What all languages have in common.

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock};

use stacktap_binary::Executable;
use stacktap_ebpf::Description;
use stacktap_ebpf::shared::{LANGUAGE_JAVA, LANGUAGE_JAVASCRIPT, LANGUAGE_PYTHON, LANGUAGE_RUBY, Recipe};
use zerocopy::IntoBytes;

use crate::code::base_name;
use crate::eval_loop::function_parts;
use crate::hotspot::{self, HotSpot};
use crate::memory::Described;
use crate::python::{self, Python};
use crate::ruby::{self, Ruby};
use crate::threads::find_paths;
use crate::v8::{self, V8};
use crate::{Language, LiveMemory, MachineCode, Named, Options, Role, Unsupported};

/// An interpreter has two or three functions that call its eval loop.
const MAX_EVAL_PARTS: usize = 16;

enum Runtime {
    Python(Python),
    /// One whose frames can only come from its probes.
    ProbedPython,
    Ruby(Box<Ruby>),
    HotSpot(Box<HotSpot>),
    V8(Box<V8>),
}

/// A file that holds an interpreter. It serves every process that maps the file.
pub struct Interpreter {
    runtime: Runtime,
    executable: Arc<Executable>,
    full_paths: bool,
    recipe: Recipe,
    /// In the file's own numbering.
    eval_parts: RwLock<Vec<(Range<u64>, Role)>>,
}

impl Interpreter {
    /// Goes by symbols, so the file's name does not matter.
    pub fn recognise(executable: &Arc<Executable>, options: &Options) -> Result<Option<Self>, Unsupported> {
        if executable.is_go() || !options.has_any_language() {
            return Ok(None);
        }
        let marks = [python::EVAL_FUNCTION, ruby::GC_FUNCTION, hotspot::STRUCT_TABLE, v8::FIRST_CONSTANT];
        let has_steppers = cfg!(target_arch = "x86_64");
        let (runtime, eval) = match executable.symbols(marks) {
            [Some(eval), ..] if options.python || options.python_probes => {
                let runtime = match options.python.then(|| Python::new(executable)) {
                    Some(Ok(python)) => Runtime::Python(python),
                    Some(Err(unsupported)) if !options.python_probes => return Err(unsupported),
                    _ => Runtime::ProbedPython,
                };
                (runtime, Some(eval.address))
            }
            [_, Some(gc), ..] if options.ruby => {
                (Runtime::Ruby(Box::new(Ruby::new(executable, gc.address)?)), None)
            }
            [.., Some(_), _] if options.java && has_steppers => (Runtime::HotSpot(Box::default()), None),
            [.., Some(_)] if options.javascript && has_steppers => {
                (Runtime::V8(Box::new(V8::new(executable, options.full_paths)?)), None)
            }
            [.., Some(_), _] if options.java => return Err(Unsupported::on_arm64(Language::Java)),
            [.., Some(_)] if options.javascript => return Err(Unsupported::on_arm64(Language::JavaScript)),
            _ => return Ok(None),
        };
        let (language, layout) = match &runtime {
            Runtime::Python(python) => (LANGUAGE_PYTHON, python.layout.as_bytes()),
            Runtime::ProbedPython => (LANGUAGE_PYTHON, &[][..]),
            Runtime::Ruby(ruby) => (LANGUAGE_RUBY, ruby.layout.as_bytes()),
            Runtime::HotSpot(_) => (LANGUAGE_JAVA, hotspot::STRUCT_TABLE.as_bytes()),
            Runtime::V8(v8) => (LANGUAGE_JAVASCRIPT, v8.layout.offsets.as_bytes()),
        };
        let mut hasher = DefaultHasher::new();
        hasher.write(layout);
        let mut recipe = Recipe { language, layout_id: hasher.finish() as u32 | 1, ..Recipe::default() };
        recipe.layout.as_mut_bytes()[..layout.len()].copy_from_slice(layout);

        let (executable, full_paths) = (Arc::clone(executable), options.full_paths);
        let interpreter = Self { runtime, executable, full_paths, recipe, eval_parts: RwLock::default() };
        eval.inspect(|&address| interpreter.learn_eval(address, Role::Eval));
        Ok(Some(interpreter))
    }

    pub fn language(&self) -> Language {
        match self.runtime {
            Runtime::Python(_) | Runtime::ProbedPython => Language::Python,
            Runtime::Ruby(_) => Language::Ruby,
            Runtime::HotSpot(_) => Language::Java,
            Runtime::V8(_) => Language::JavaScript,
        }
    }

    pub fn version(&self) -> &str {
        match &self.runtime {
            Runtime::Python(python) => &python.version,
            Runtime::ProbedPython | Runtime::HotSpot(_) => "",
            Runtime::V8(v8) => &v8.version,
            Runtime::Ruby(ruby) => &ruby.version,
        }
    }

    pub fn executable(&self) -> &Arc<Executable> {
        &self.executable
    }

    /// Whether one recipe can serve all its processes.
    pub fn has_layout(&self) -> bool {
        !matches!(self.runtime, Runtime::ProbedPython | Runtime::HotSpot(_))
    }

    /// What a sample has as its `layout_id` if it was walked as this interpreter's.
    pub fn layout_id(&self) -> u32 {
        self.recipe.layout_id
    }

    /// Checks the layout against a thread of a live process. `None` if the thread has no state in
    /// the interpreter, or none yet, or if that is laid out otherwise. The recipe lacks its key.
    pub fn attach(&self, memory: LiveMemory, thread_pointer: u64) -> Option<Recipe> {
        if let Runtime::V8(_) = self.runtime {
            return Some(self.recipe);
        }
        let paths = find_paths(&memory, thread_pointer, |state| match &self.runtime {
            Runtime::Python(python) => python.is_thread_state(&memory, state, thread_pointer),
            Runtime::Ruby(ruby) => ruby.is_thread(&memory, state),
            _ => false,
        })?;
        Some(Recipe { paths, ..self.recipe })
    }

    /// The recipe for one JVM, without its key. `Ok(None)` while the JVM is starting.
    pub fn locate_jvm(&self, memory: LiveMemory, bias: u64) -> Result<Option<Recipe>, Unsupported> {
        let Runtime::HotSpot(hotspot) = &self.runtime else { return Ok(None) };
        Ok(hotspot.locate(&memory, &self.executable, bias)?.map(|offsets| {
            let mut recipe = self.recipe;
            recipe.layout.as_mut_bytes()[..size_of_val(&offsets)].copy_from_slice(offsets.as_bytes());
            recipe
        }))
    }

    /// What V8 has at an address in the anonymous code that begins at `lowest`.
    pub fn machine_code(&self, memory: LiveMemory, address: u64, lowest: u64) -> Option<MachineCode> {
        let Runtime::V8(v8) = &self.runtime else { return None };
        Some(v8.machine_code(&memory, &self.executable, address, lowest))
    }

    /// The identity of the code that V8 now has at `start`.
    pub fn code_identity(&self, memory: LiveMemory, start: u64) -> Option<u64> {
        let Runtime::V8(v8) = &self.runtime else { return None };
        v8.identity_at(&memory, start)
    }

    /// Whether an address in the file is in one of V8's builtins.
    pub fn is_builtin(&self, address: u64) -> bool {
        matches!(&self.runtime, Runtime::V8(v8) if v8.builtins.contains(&address))
    }

    /// Learns what naming will need, which takes longer than a short process may have left. False
    /// if the interpreter has not got that far.
    pub fn prepare(&self, memory: LiveMemory, bias: u64) -> bool {
        match &self.runtime {
            Runtime::Ruby(ruby) => ruby.prepare(memory, &self.executable, bias),
            _ => true,
        }
    }

    /// Whether this process has the method that was described: as its own, or as what a child inherited.
    pub fn can_name_from(&self, description: &Description, memory: LiveMemory) -> bool {
        match &self.runtime {
            Runtime::Ruby(ruby) => ruby.has_method(description, memory),
            _ => true,
        }
    }

    /// Whether [`Self::name`] can get by without the live process, as a rule.
    pub fn is_self_describing(&self) -> bool {
        matches!(self.language(), Language::Python | Language::Java)
    }

    /// `bias` leads from the process's addresses in this file to the file's own, wrapping.
    pub fn name(&self, description: &Description, live: Option<LiveMemory>, bias: u64) -> Option<Named> {
        let memory = Described { description, live };
        let mut named = match &self.runtime {
            _ if description.header.is_from_probes != 0 => python::name_from_probes(&memory)?,
            Runtime::Python(python) => python.name(&memory)?,
            Runtime::ProbedPython => return None,
            Runtime::HotSpot(hotspot) => hotspot.name(&memory)?,
            Runtime::V8(v8) => v8.name(&memory)?,
            Runtime::Ruby(ruby) => {
                // Ruby's instructions are the addresses of labels in its eval loop.
                if let Some(label) = ruby.first_instruction(&memory).filter(|_| !self.knows_eval_loop()) {
                    self.learn_eval(label.wrapping_add(bias), Role::InnerEval);
                }
                ruby.name(&memory, &self.executable, bias)?
            }
        };
        if !self.full_paths {
            named.code.file = base_name(&named.code.file).into();
        }
        Some(named)
    }

    /// From Ruby 3.4 a `rescue` or `ensure` clause counts as a line of its method, not as a call.
    pub fn folds_rescue_frames(&self) -> bool {
        matches!(&self.runtime, Runtime::Ruby(ruby) if ruby.release >= [3, 4, 0])
    }

    /// From Ruby 4.0 a built-in method counts as one frame, however it is written.
    pub fn folds_built_in_frames(&self) -> bool {
        matches!(&self.runtime, Runtime::Ruby(ruby) if ruby.hides_built_in_files())
    }

    pub fn knows_eval_loop(&self) -> bool {
        !self.eval_parts.read().unwrap_or_else(PoisonError::into_inner).is_empty()
    }

    fn learn_eval(&self, address: u64, role: Role) {
        let parts = function_parts(&self.executable, address);
        let mut known = self.eval_parts.write().unwrap_or_else(PoisonError::into_inner);
        let room = MAX_EVAL_PARTS.saturating_sub(known.len());
        known.extend(parts.into_iter().map(|part| (part, role)).take(room));
    }

    /// Finds the eval loop among the frames, root first, that come as [`Role::Interpreter`].
    pub fn assign_roles(&self, frames: &mut [(Role, u64)], bias: u64) {
        let mut unknown_caller = None;
        {
            let parts = self.eval_parts.read().unwrap_or_else(PoisonError::into_inner);
            let mut caller = (Role::Foreign, 0);
            for (role, address) in frames.iter_mut() {
                let in_file = address.wrapping_add(bias);
                if *role == Role::Interpreter {
                    *role = parts
                        .iter()
                        .find(|(part, _)| part.contains(&in_file))
                        .map_or(*role, |&(_, role)| role);
                }
                if *role == Role::InnerEval && caller.0 == Role::Interpreter && parts.len() < MAX_EVAL_PARTS {
                    unknown_caller = Some(caller.1);
                }
                // Ruby's loop is entered through one function, or through two after an exception.
                let is_second =
                    *role == Role::Eval && caller.0 == Role::Eval && self.language() == Language::Ruby;
                caller = (*role, in_file);
                if is_second {
                    *role = Role::InnerEval;
                }
            }
        }
        // That function stays on the stack when compiled code runs in the loop's place.
        if let Some(address) = unknown_caller {
            self.learn_eval(address, Role::Eval);
            let mut parts = self.eval_parts.write().unwrap_or_else(PoisonError::into_inner);
            if !parts.iter().any(|(part, _)| part.contains(&address)) {
                parts.push((address..address + 1, Role::Eval));
            }
            drop(parts);
            for (role, _) in
                frames.iter_mut().filter(|(role, _)| matches!(role, Role::Eval | Role::InnerEval))
            {
                *role = Role::Interpreter;
            }
            self.assign_roles(frames, bias);
        }
    }
}
