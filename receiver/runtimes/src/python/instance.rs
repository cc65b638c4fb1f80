//! CPython behind the interface of a runtime.

use std::sync::Arc;

use stacktap_binary::{Executable, Symbol};
use stacktap_ebpf::Description;
use stacktap_ebpf::abi::{
    SCRIPT_ENTRY, SCRIPT_WHOLE, WALK_HAS_STACK_ADDRESSES, WALK_OWN_STACK, WALKER_PYTHON, WalkConfig,
};
use stacktap_host::ProcessMemory;

use super::asyncio::Asyncio;
use super::{LANGUAGE, Python, native};
use crate::common::config::new_config;
use crate::common::eval_loop::EvalLoop;
use crate::common::interleave::{Role, Step};
use crate::common::memory::Described;
use crate::common::segments::Segments;
use crate::common::threads::find_thread_paths;
use crate::tasks::TaskReader;
use crate::{
    Context, Finding, Image, Instance, Named, NativeEnd, Options, Placement, Runtime, ScriptStack,
    ScriptTruncation, Shown, Stacks, Unsupported,
};

pub struct PythonRuntime {
    is_walked: bool,
    is_probed: bool,
}

struct PythonImage {
    /// `None` if its frames can only come from its probes.
    walked: Option<(Python, WalkConfig)>,
    executable: Arc<Executable>,
    /// In the file's own numbering.
    eval_function: u64,
    eval_loop: EvalLoop,
}

struct PythonInstance {
    image: Arc<PythonImage>,
    bias: u64,
}

impl PythonRuntime {
    pub fn start(options: &Options) -> Box<dyn Runtime> {
        let (is_walked, is_probed) =
            (options.languages.contains(&&LANGUAGE), options.probed == Some(&LANGUAGE));
        Box::new(Self { is_walked, is_probed })
    }
}

impl Runtime for PythonRuntime {
    fn recognise(&self, file: &Arc<Executable>, eval: Symbol) -> Result<Box<dyn Image>, Unsupported> {
        let python = match self.is_walked.then(|| Python::new(file)) {
            Some(Err(unsupported)) if !self.is_probed => return Err(unsupported),
            python => python.and_then(Result::ok),
        };
        let walked = python.map(|python| {
            // From 3.11 each call of the eval loop keeps a record on the native stack.
            let addresses = if python.layout.frame_owner != 0 { WALK_HAS_STACK_ADDRESSES } else { 0 };
            let template = new_config(WALKER_PYTHON, WALK_OWN_STACK | addresses, &python.layout);
            (python, template)
        });
        let eval_loop = EvalLoop::default();
        // While the file is sure to be open.
        eval_loop.find(file, eval.address, 0);
        let executable = Arc::clone(file);
        Ok(Box::new(Arc::new(PythonImage { walked, executable, eval_function: eval.address, eval_loop })))
    }
}

impl Image for Arc<PythonImage> {
    fn instantiate(&self, bias: u64) -> Arc<dyn Instance> {
        Arc::new(PythonInstance { image: Arc::clone(self), bias })
    }
}

impl PythonInstance {
    fn python(&self) -> Option<&Python> {
        self.image.walked.as_ref().map(|(python, _)| python)
    }
}

impl Instance for PythonInstance {
    fn version(&self) -> &str {
        self.python().map_or("", |python| &python.version)
    }

    fn template(&self) -> Option<&WalkConfig> {
        self.image.walked.as_ref().map(|(_, template)| template)
    }

    fn attach(&self, memory: ProcessMemory, thread_pointer: Option<u64>) -> Option<WalkConfig> {
        let (python, template) = self.image.walked.as_ref()?;
        let is_state = |state, thread_pointer| python.is_thread_state(&memory, state, thread_pointer);
        Some(WalkConfig { paths: find_thread_paths(memory, thread_pointer, is_state)?, ..*template })
    }

    fn name(&self, description: &Description, processes: &[ProcessMemory]) -> Option<Named> {
        self.python()?.name(&Described::new(description, processes))
    }

    fn is_global_lock(&self, futex: u64) -> bool {
        self.python().is_some_and(|python| python.runtime.contains(&futex.wrapping_add(self.bias)))
    }

    fn tasks(&self, options: &Options) -> Result<Option<Box<dyn TaskReader>>, String> {
        let reader = |python: &Python| match python.minor {
            ..11 => Err(format!("Python {} is older than 3.11", python.version)),
            _ => Ok(Box::new(Asyncio::new(python.clone(), self.bias, options.full_paths)) as _),
        };
        self.python().map(reader).transpose()
    }

    fn place(&self, stacks: &Stacks<'_>, context: &mut dyn Context, out: &mut Placement) -> Finding {
        let PythonImage { executable, eval_function, eval_loop, .. } = &*self.image;
        Segments::with(stacks, out, |segments, out| {
            eval_loop.find(executable, *eval_function, stacks.time);
            eval_loop.assign_own_roles(&mut segments.roles, self.bias);
            self.python().inspect(|python| python.find_launches(&mut segments.roles, self.bias));
            native::find_generated_code(&mut segments.roles, |address| {
                self.python().is_some_and(|python| python.enters_jit_at(address.wrapping_add(self.bias)))
            });
            let finding = Finding { activity: segments.activity(eval_loop.is_known()), ..Finding::default() };
            let Some(script) = &stacks.script else { return finding };
            if script.is_from_probes && !may_trust_probes(stacks, script, segments.count(Role::Eval), context)
            {
                return Finding { truncation: Some(ScriptTruncation::CallsMissed), ..finding };
            }
            for frame in script.frames.iter().rev() {
                let line = (frame.key != 0).then(|| out.line_of(context.known(frame.key), frame.position));
                segments.steps.push(Step::of(frame));
                segments.shown.push(line.map(Shown::Script));
            }
            let mut truncation = segments.merge((stacks, script), stacks.native_end, false);
            let is_amiss = truncation.is_some() || stacks.native_end != NativeEnd::Whole;
            let greenlet = is_amiss
                .then(|| native::start_of_greenlet(&segments.roles, !script.frames.is_empty(), context))
                .flatten();
            if let Some(start) = greenlet {
                truncation = segments.merge_from(start, (stacks, script), out);
            }
            segments.emit(None, native::label_of, out);
            Finding {
                truncation: truncation.or(out.unreadable_code()),
                is_coroutine: greenlet.is_some(),
                activity: segments.activity(eval_loop.is_known()),
            }
        })
    }
}

/// The probes see no switch of stacks, and no call that an exception in C code has skipped.
fn may_trust_probes(
    stacks: &Stacks<'_>,
    script: &ScriptStack<'_>,
    evals: usize,
    context: &dyn Context,
) -> bool {
    let segments = script.frames.iter().filter(|frame| frame.flags & SCRIPT_ENTRY != 0).count();
    let least = if script.outcome == SCRIPT_WHOLE { evals.saturating_sub(1) } else { 0 };
    context.code_of_file(native::GREENLET_FILE).is_none()
        && (stacks.native_end != NativeEnd::Whole || (least..=evals).contains(&segments))
}
