//! What all languages have in common.

use std::hash::{DefaultHasher, Hasher};
use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock};

use stacktap_binary::Executable;
use stacktap_ebpf::Description;
use stacktap_ebpf::shared::{LANGUAGE_PYTHON, LANGUAGE_RUBY, Recipe};
use stacktap_model::FrameKind;
use zerocopy::IntoBytes;

use crate::eval_loop::function_parts;
use crate::memory::Described;
use crate::python::{self, Python};
use crate::ruby::{self, Ruby};
use crate::threads::find_paths;
use crate::{LiveMemory, Named, Role};

/// An interpreter has two or three functions that call its eval loop.
const MAX_EVAL_PARTS: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub python: bool,
    pub ruby: bool,
    /// Whether probes may give frames for a Python that is switched off or unknown.
    pub python_probes: bool,
    /// Else a script's file is its base name.
    pub full_paths: bool,
    /// Leaves out the native frames of the eval loop and of the machinery of calls.
    pub hide_interpreter_frames: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            python: true,
            ruby: true,
            python_probes: false,
            full_paths: true,
            hide_interpreter_frames: false,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Language {
    Python,
    Ruby,
}

impl Language {
    pub fn name(self) -> &'static str {
        match self {
            Self::Python => "Python",
            Self::Ruby => "Ruby",
        }
    }

    pub fn frame_kind(self) -> FrameKind {
        match self {
            Self::Python => FrameKind::Python,
            Self::Ruby => FrameKind::Ruby,
        }
    }

    /// Whether a C function of the interpreter only runs script code or passes a call on.
    pub fn is_machinery(self, function: &str) -> bool {
        match self {
            Self::Python => python::is_machinery(function),
            Self::Ruby => ruby::is_machinery(function),
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{} {version} {problem}, so it has only native frames", language.name())]
pub struct Unsupported {
    pub language: Language,
    pub version: String,
    pub problem: &'static str,
}

impl Unsupported {
    pub(crate) const UNKNOWN: &str = "is not a version that stacktap knows";
    pub const NOT_FOUND: &str = "has threads that cannot be read or are laid out unusually";
    pub(crate) const OTHER_LAYOUT: &str = "is not laid out as that version usually is";
}

enum Runtime {
    Python(Python),
    /// One whose frames can only come from its probes.
    ProbedPython,
    Ruby(Box<Ruby>),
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
        if executable.is_go() || !(options.python || options.ruby || options.python_probes) {
            return Ok(None);
        }
        let (runtime, eval) = match executable.symbols([python::EVAL_FUNCTION, ruby::GC_FUNCTION]) {
            [Some(eval), _] if options.python || options.python_probes => {
                let runtime = match options.python.then(|| Python::new(executable)) {
                    Some(Ok(python)) => Runtime::Python(python),
                    Some(Err(unsupported)) if !options.python_probes => return Err(unsupported),
                    _ => Runtime::ProbedPython,
                };
                (runtime, Some(eval.address))
            }
            [_, Some(gc)] if options.ruby => {
                (Runtime::Ruby(Box::new(Ruby::new(executable, gc.address)?)), None)
            }
            _ => return Ok(None),
        };
        let (language, layout) = match &runtime {
            Runtime::Python(python) => (LANGUAGE_PYTHON, python.layout.as_bytes()),
            Runtime::ProbedPython => (LANGUAGE_PYTHON, &[][..]),
            Runtime::Ruby(ruby) => (LANGUAGE_RUBY, ruby.layout.as_bytes()),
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
        }
    }

    pub fn version(&self) -> &str {
        match &self.runtime {
            Runtime::Python(python) => &python.version,
            Runtime::ProbedPython => "",
            Runtime::Ruby(ruby) => &ruby.version,
        }
    }

    pub fn executable(&self) -> &Arc<Executable> {
        &self.executable
    }

    pub fn has_layout(&self) -> bool {
        !matches!(self.runtime, Runtime::ProbedPython)
    }

    /// What a sample has as its `layout_id` if it was walked as this interpreter's.
    pub fn layout_id(&self) -> u32 {
        self.recipe.layout_id
    }

    /// Checks the layout against a thread of a live process. `None` if the thread has no state in
    /// the interpreter, or none yet, or if that is laid out otherwise. The recipe lacks its key.
    pub fn attach(&self, memory: LiveMemory, thread_pointer: u64) -> Option<Recipe> {
        let paths = find_paths(&memory, thread_pointer, |state| match &self.runtime {
            Runtime::Python(python) => python.is_thread_state(&memory, state, thread_pointer),
            Runtime::ProbedPython => false,
            Runtime::Ruby(ruby) => ruby.is_thread(&memory, state),
        })?;
        Some(Recipe { paths, ..self.recipe })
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
        self.language() == Language::Python
    }

    /// `bias` leads from the process's addresses in this file to the file's own, wrapping.
    pub fn name(&self, description: &Description, live: Option<LiveMemory>, bias: u64) -> Option<Named> {
        let memory = Described { description, live };
        let mut named = match &self.runtime {
            _ if description.header.is_from_probes != 0 => python::name_from_probes(&memory)?,
            Runtime::Python(python) => python.name(&memory)?,
            Runtime::ProbedPython => return None,
            Runtime::Ruby(ruby) => {
                // Ruby's instructions are the addresses of labels in its eval loop.
                if let Some(label) = ruby.first_instruction(&memory).filter(|_| !self.knows_eval_loop()) {
                    self.learn_eval(label.wrapping_add(bias), Role::InnerEval);
                }
                ruby.name(&memory, &self.executable, bias)?
            }
        };
        if !self.full_paths
            && let Some((_, base_name)) =
                named.code.file.rsplit_once('/').filter(|(_, name)| !name.is_empty())
        {
            named.code.file = base_name.into();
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
