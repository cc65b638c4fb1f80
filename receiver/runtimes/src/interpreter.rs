//! What all languages have in common.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use stacktap_binary::Executable;
use stacktap_ebpf::Description;
use stacktap_ebpf::shared::{LANGUAGE_JAVA, LANGUAGE_JAVASCRIPT, LANGUAGE_PYTHON, LANGUAGE_RUBY, Recipe};
use zerocopy::IntoBytes;

use crate::code::base_name;
use crate::eval_loop::EvalLoop;
use crate::hotspot::{self, HotSpot};
use crate::memory::Described;
use crate::python::{self, Python};
use crate::ruby::{self, Ruby};
use crate::threads::find_paths;
use crate::v8::{self, V8};
use crate::{Language, LiveMemory, MachineCode, Named, Options, Role, Unsupported};

/// Secret, so that no process can make up a layout that passes for another.
static LAYOUT_HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);

enum Runtime {
    Python(Arc<Python>),
    /// One whose frames can only come from its probes.
    ProbedPython,
    Ruby(Box<Ruby>),
    HotSpot(Box<HotSpot>),
    V8(Box<V8>),
}

/// A file that holds an interpreter, and what one process and its forks have shown of it.
pub struct Interpreter {
    runtime: Runtime,
    executable: Arc<Executable>,
    full_paths: bool,
    recipe: Recipe,
    /// Where the file exports it, in the file's own numbering.
    eval_function: Option<u64>,
    eval_loop: EvalLoop,
}

impl Interpreter {
    /// Goes by symbols, so the file's name does not matter.
    pub fn recognise(executable: &Arc<Executable>, options: &Options) -> Result<Option<Self>, Unsupported> {
        if executable.is_go() || !options.has_any_language() {
            return Ok(None);
        }
        let marks = [python::EVAL_FUNCTION, ruby::GC_FUNCTION, hotspot::STRUCT_TABLE, v8::FIRST_CONSTANT];
        let has_steppers = cfg!(target_arch = "x86_64");
        let (runtime, eval_function) = match executable.symbols(marks) {
            [Some(eval), ..] if options.python || options.python_probes => {
                let runtime = match options.python.then(|| Python::new(executable)) {
                    Some(Ok(python)) => Runtime::Python(Arc::new(python)),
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
        let layout_id = LAYOUT_HASHER.hash_one((language, layout)) as u32 | 1;
        let recipe = with_layout(Recipe { language, layout_id, ..Recipe::default() }, layout);

        let (executable, full_paths) = (Arc::clone(executable), options.full_paths);
        let eval_loop = EvalLoop::default();
        // While the file is sure to be open.
        eval_function.inspect(|&address| eval_loop.find(&executable, address));
        Ok(Some(Self { runtime, executable, full_paths, recipe, eval_function, eval_loop }))
    }

    /// For another process and its forks. What one process says must not choose the names of another,
    /// so this has only what the file says, and suggestions that the process has to bear out.
    pub fn for_family(&self) -> Self {
        let runtime = match &self.runtime {
            Runtime::Python(python) => Runtime::Python(Arc::clone(python)),
            Runtime::ProbedPython => Runtime::ProbedPython,
            Runtime::Ruby(ruby) => Runtime::Ruby(Box::new(ruby.for_family())),
            Runtime::HotSpot(_) => Runtime::HotSpot(Box::default()),
            Runtime::V8(v8) => Runtime::V8(Box::new(v8.for_family())),
        };
        let (executable, eval_loop) = (Arc::clone(&self.executable), self.eval_loop.for_family());
        Self { runtime, executable, eval_loop, ..*self }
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

    /// `recipe` with the ways to names that this family has proven. The kernel side needs those to
    /// tell which code the family's forks have in common.
    pub fn family_recipe(&self, recipe: Recipe, bias: u64) -> Option<Recipe> {
        let Runtime::Ruby(ruby) = &self.runtime else { return None };
        Some(with_layout(recipe, ruby.family_layout(bias)?.as_bytes()))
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

    /// The recipe for one JVM. `Ok(None)` while the JVM is starting.
    pub fn locate_jvm(&self, memory: LiveMemory, bias: u64) -> Result<Option<Recipe>, Unsupported> {
        let Runtime::HotSpot(hotspot) = &self.runtime else { return Ok(None) };
        Ok(hotspot.locate(&memory, &self.executable, bias)?.map(|offsets| {
            let recipe = with_layout(self.recipe, offsets.as_bytes());
            Recipe { key: LAYOUT_HASHER.hash_one(recipe) | 1, ..recipe }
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
    pub fn is_self_describing(&self, description: &Description) -> bool {
        matches!(self.language(), Language::Python | Language::Java) || description.has_names()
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
                let label = ruby.first_instruction(&memory).map(|label| label.wrapping_add(bias));
                let eval_label = label.and_then(|label| label.try_into().ok()).unwrap_or(0);
                Named { eval_label, ..ruby.name(&memory, &self.executable, bias)? }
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
        self.eval_loop.is_known()
    }

    /// Takes the [`Named::eval_label`] of code that this family runs.
    pub fn learn_eval_loop(&self, label: u32) {
        self.eval_loop.find(&self.executable, label.into());
    }

    /// Finds the eval loop among the frames, root first, that come as [`Role::Interpreter`], and says
    /// whether it is known. Unless that is to order frames, another family's word for its place will do.
    pub fn assign_roles(&self, frames: &mut [(Role, u64)], bias: u64, is_for_order: bool) -> bool {
        let Some(address) = self.eval_function else {
            return self.eval_loop.assign_callers_roles(&self.executable, frames, bias, !is_for_order);
        };
        self.eval_loop.find(&self.executable, address);
        self.eval_loop.assign_own_roles(frames, bias);
        if let Runtime::Python(python) = &self.runtime {
            python.find_launches(frames, bias);
        }
        self.knows_eval_loop()
    }
}

fn with_layout(mut recipe: Recipe, layout: &[u8]) -> Recipe {
    recipe.layout.as_mut_bytes()[..layout.len()].copy_from_slice(layout);
    recipe
}
