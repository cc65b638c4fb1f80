//! CRuby behind the interface of a runtime.

use std::sync::Arc;

use stacktap_binary::{Executable, Symbol};
use stacktap_ebpf::Description;
use stacktap_ebpf::abi::{
    RUBY_FRAME_C_METHOD, RUBY_FRAME_RESCUE, RUBY_IS_COLLECTING, ScriptFrame, WALK_OWN_STACK, WALKER_RUBY,
    WalkConfig,
};
use stacktap_host::ProcessMemory;

use super::{Ruby, has_names};
use crate::common::config::{new_config, with_layout};
use crate::common::eval_loop::EvalLoop;
use crate::common::interleave::{Role, Slot, Step};
use crate::common::memory::Described;
use crate::common::segments::Segments;
use crate::common::threads::find_thread_paths;
use crate::{
    Context, Finding, GeneratedCode, Image, Instance, Label, Named, NativeEnd, Origin, Placement, Runtime,
    ScriptLine, Shown, Stacks, Unsupported, Unwinder,
};

/// One name for YJIT's code, in place of its many addresses.
static JIT: Label = Label { name: "[jit]", is_script: false, is_internal: true };
static COLLECTOR: Label = Label { name: "(garbage collection)", is_script: true, is_internal: false };

pub struct RubyRuntime;

struct RubyImage {
    ruby: Ruby,
    executable: Arc<Executable>,
    eval_loop: EvalLoop,
}

struct RubyInstance {
    ruby: Ruby,
    executable: Arc<Executable>,
    bias: u64,
    eval_loop: EvalLoop,
    template: WalkConfig,
    yjit: Unwinder,
}

impl Runtime for RubyRuntime {
    fn recognise(&self, file: &Arc<Executable>, gc: Symbol) -> Result<Box<dyn Image>, Unsupported> {
        let ruby = Ruby::new(file, gc.address)?;
        Ok(Box::new(RubyImage { ruby, executable: Arc::clone(file), eval_loop: EvalLoop::default() }))
    }
}

impl Image for RubyImage {
    fn instantiate(&self, bias: u64) -> Arc<dyn Instance> {
        let code = self.executable.code();
        let operands = (code.start.wrapping_sub(bias), (code.end - code.start) as u32);
        Arc::new(RubyInstance {
            ruby: self.ruby.for_family(),
            executable: Arc::clone(&self.executable),
            bias,
            eval_loop: self.eval_loop.for_family(),
            template: new_config(WALKER_RUBY, WALK_OWN_STACK, &self.ruby.layout),
            yjit: Unwinder { walker: WALKER_RUBY, addresses: None, config: None, operands },
        })
    }
}

impl Instance for RubyInstance {
    fn version(&self) -> &str {
        &self.ruby.version
    }

    fn template(&self) -> Option<&WalkConfig> {
        Some(&self.template)
    }

    fn attach(&self, memory: ProcessMemory, thread_pointer: Option<u64>) -> Option<WalkConfig> {
        let paths = find_thread_paths(memory, thread_pointer, |state, pointer| {
            self.ruby.is_thread(&memory, state, pointer)
        })?;
        Some(WalkConfig { paths, ..self.template })
    }

    fn prepare(&self, memory: ProcessMemory) -> bool {
        self.ruby.prepare(memory, &self.executable, self.bias)
    }

    /// With the ways to names, the kernel side can tell which code the family's forks have in common.
    fn family_config(&self, config: &WalkConfig) -> Option<WalkConfig> {
        Some(with_layout(*config, &self.ruby.family_layout(self.bias)?))
    }

    fn generated_code(&self) -> GeneratedCode<'_> {
        GeneratedCode::Unwinder(&self.yjit)
    }

    fn needs_process(&self, description: &Description) -> bool {
        !has_names(description)
    }

    /// The `extra` is an address in the eval loop, in the file's own numbering, or 0: Ruby's instructions
    /// are labels in that.
    fn name(&self, description: &Description, processes: &[ProcessMemory]) -> Option<Named> {
        let live = processes.iter().copied().find(|&process| self.ruby.has_method(description, process));
        let memory = Described { description, live };
        let label = self.ruby.first_instruction(&memory).map(|label| label.wrapping_add(self.bias));
        let extra = label.filter(|&label| label <= u32::MAX.into()).unwrap_or(0);
        Some(Named { extra, ..self.ruby.name(&memory, &self.executable, self.bias)? })
    }

    fn place(&self, stacks: &Stacks<'_>, context: &mut dyn Context, out: &mut Placement) -> Finding {
        Segments::with(stacks, out, |segments, out| {
            let frames = stacks.script.map(|script| script.frames).unwrap_or_default();
            let knows_eval_loop = self.find_roles(stacks, frames, context, &mut segments.roles);
            let finding = Finding { activity: segments.activity(knows_eval_loop), ..Finding::default() };
            let as_jit = |role| (role == Role::Jit).then_some(Shown::Label(&JIT));
            let Some(script) = &stacks.script else {
                segments.slots.extend((0..segments.roles.len()).map(Slot::Native));
                segments.emit(None, as_jit, out);
                return finding;
            };
            // A fiber's first function has no caller.
            let is_coroutine = stacks.native_end == NativeEnd::NullReturn
                && segments.roles.first().is_some_and(|&(role, _)| role == Role::Interpreter);
            let native_end = if is_coroutine { NativeEnd::Whole } else { stacks.native_end };
            self.add_steps(frames, context, segments, out);
            let truncation = segments.merge((stacks, script), native_end, true);
            let collector =
                (script.flags & RUBY_IS_COLLECTING != 0).then(|| collector_start(segments)).flatten();
            segments.emit(collector.map(|start| (start, Shown::Label(&COLLECTOR))), as_jit, out);
            Finding { truncation: truncation.or(out.unreadable_code()), is_coroutine, ..finding }
        })
    }
}

impl RubyInstance {
    /// Says whether the eval loop is known.
    fn find_roles(
        &self,
        stacks: &Stacks<'_>,
        frames: &[ScriptFrame],
        context: &mut dyn Context,
        roles: &mut [(Role, u64)],
    ) -> bool {
        let mut is_called_by_ruby = false;
        for ((role, _), frame) in roles.iter_mut().zip(stacks.native.iter().rev()) {
            if is_called_by_ruby && frame.origin == Origin::Anonymous {
                *role = Role::Jit;
            }
            is_called_by_ruby = matches!(role, Role::Interpreter | Role::Jit);
        }
        if !self.eval_loop.is_known() {
            let mut labels = frames.iter().filter_map(|frame| Some(context.known(frame.key)?.extra));
            if let Some(label) = labels.find(|&label| label != 0) {
                self.eval_loop.find(&self.executable, label, stacks.time);
            }
        }
        // Unless there are frames to put in order, another family's word for the loop's place will do.
        self.eval_loop.assign_callers_roles(
            (&self.executable, self.bias),
            roles,
            frames.is_empty(),
            stacks.time,
        )
    }

    /// Shows the frames as this release's own backtraces do.
    fn add_steps(
        &self,
        frames: &[ScriptFrame],
        context: &mut dyn Context,
        segments: &mut Segments,
        out: &mut Placement,
    ) {
        let (mut caller, mut is_in_built_in) = (None::<ScriptLine>, false);
        for frame in frames.iter().rev() {
            let known = context.known(frame.key);
            let is_c_method = frame.flags & RUBY_FRAME_C_METHOD != 0;
            let c_function = known.map(|known| known.native_function.clone());
            segments.steps.push(Step { is_c_method, c_function, ..Step::of(frame) });

            let own = out.line_of(known, frame.position);
            let is_built_in = known.is_some_and(|known| known.code.file.is_empty());
            let is_folded = is_in_built_in && is_built_in && self.ruby.hides_built_in_files();
            is_in_built_in = is_built_in && (is_in_built_in || !is_c_method);
            if frame.flags & RUBY_FRAME_RESCUE != 0
                && self.ruby.folds_rescue_frames()
                && let Some(Some(Shown::Script(method))) =
                    segments.shown.iter_mut().rfind(|shown| shown.is_some())
            {
                method.line = if is_built_in { method.line } else { own.line };
                caller = Some(*method);
                segments.shown.push(None);
                continue;
            }
            // A built-in method has the place of its call.
            let line = caller
                .filter(|_| is_built_in)
                .map_or(own, |caller| ScriptLine { name_of: own.name_of, ..caller });
            caller = Some(line);
            segments.shown.push((!is_folded).then_some(Shown::Script(line)));
        }
        // Compiled code does not keep its frame's position up to date between calls.
        if segments.roles.last().is_some_and(|&(role, _)| role == Role::Jit)
            && segments.steps.last().is_some_and(|leaf| !leaf.is_c_method)
            && let Some(Some(Shown::Script(leaf))) = segments.shown.last_mut()
        {
            leaf.line = 0;
        }
    }
}

/// The collector is the last stretch of the interpreter's own code. Gives the index of its first slot.
fn collector_start(Segments { slots, roles, .. }: &Segments) -> Option<usize> {
    let is_own = |slot: &Slot| matches!(slot, &Slot::Native(index) if roles[index].0 == Role::Interpreter);
    let last = slots.iter().rposition(is_own)?;
    Some(slots[..last].iter().rposition(|slot| !is_own(slot)).map_or(0, |other| other + 1))
}
