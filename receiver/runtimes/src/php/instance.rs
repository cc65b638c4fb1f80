//! PHP behind the interface of a runtime.

use std::ops::Range;
use std::sync::Arc;

use stacktap_binary::{Executable, Symbol};
use stacktap_ebpf::Description;
use stacktap_ebpf::abi::{
    PHP_FRAME_ENDS_FIBER, PhpLayout, SCRIPT_WHOLE, WALK_OWN_STACK, WALKER_PHP, WalkConfig,
};
use stacktap_host::ProcessMemory;

use super::jit::Resumption;
use super::{LANGUAGE, frames, layout, names};
use crate::common::config::new_config;
use crate::common::eval_loop::EvalLoop;
use crate::common::interleave::{Role, Slot};
use crate::common::memory::{Described, Memory};
use crate::common::segments::Segments;
use crate::common::threads::paths_to_variable;
use crate::{
    Activity, Context, Finding, GeneratedCode, Image, Instance, Label, Named, NativeEnd, Origin, Placement,
    Runtime, ScriptStack, ScriptTruncation, Shown, Stacks, Unsupported, Unwinder,
};

static JIT: Label = Label { name: "[jit]", is_script: false, is_internal: true };
static REGULAR_EXPRESSION: Label =
    Label { name: "[regular expression]", is_script: false, is_internal: false };
const REGULAR_EXPRESSION_LIBRARY: &[u8] = b"libpcre2-";
/// A fiber's first function would return into this much of the end of `make_fcontext`, which has no unwind rules.
const FIBER_ROOT_BYTES: u64 = 16;

pub struct PhpRuntime;

/// Its addresses are in the file's own numbering.
struct PhpImage {
    version: String,
    layout: PhpLayout,
    template: WalkConfig,
    executable: Arc<Executable>,
    globals: u64,
    eval_function: u64,
    eval_loop: EvalLoop,
    resumption: Option<Resumption>,
    /// The function that calls destructors.
    destroyer: Range<u64>,
    fiber_root: Range<u64>,
}

struct PhpInstance {
    image: Arc<PhpImage>,
    bias: u64,
    jit: Option<Unwinder>,
}

impl Runtime for PhpRuntime {
    fn recognise(&self, file: &Arc<Executable>, eval: Symbol) -> Result<Box<dyn Image>, Unsupported> {
        let (version, mut layout) = layout::of(file)?;
        let [globals, destroyer, fiber_root, functions, handlers] = file.symbols([
            "executor_globals",
            "zend_objects_destroy_object",
            "make_fcontext",
            "zend_flf_functions",
            "zend_flf_handlers",
        ]);
        let Some(globals) = globals else {
            return Err(Unsupported {
                runtime: LANGUAGE.name,
                version,
                problem: "is built for threads (ZTS)",
            });
        };
        if let Some(tables) = functions.zip(handlers) {
            [layout.frameless_functions, layout.frameless_handlers] =
                <[_; 2]>::from(tables).map(|table| table.address.wrapping_sub(globals.address) as u32);
        }
        let end = fiber_root.map_or(0, |symbol| symbol.addresses().end);
        let fiber_root = end.saturating_sub(FIBER_ROOT_BYTES)..end;
        file.end_walks_in(fiber_root.clone());
        let eval_loop = EvalLoop::default();
        // While the file is sure to be open.
        eval_loop.find(file, eval.address, 0);
        Ok(Box::new(Arc::new(PhpImage {
            version,
            layout,
            template: new_config(WALKER_PHP, WALK_OWN_STACK, &layout),
            executable: Arc::clone(file),
            globals: globals.address,
            eval_function: eval.address,
            eval_loop,
            resumption: Resumption::find(file, eval),
            destroyer: destroyer.map(Symbol::addresses).unwrap_or_default(),
            fiber_root,
        })))
    }
}

impl Image for Arc<PhpImage> {
    fn instantiate(&self, bias: u64) -> Arc<dyn Instance> {
        let jit = self.resumption.as_ref().map(|resumption| resumption.unwinder(bias));
        Arc::new(PhpInstance { image: Arc::clone(self), bias, jit })
    }
}

impl Instance for PhpInstance {
    fn version(&self) -> &str {
        &self.image.version
    }

    fn template(&self) -> Option<&WalkConfig> {
        Some(&self.image.template)
    }

    fn attach(&self, memory: ProcessMemory, _: Option<u64>) -> Option<WalkConfig> {
        let PhpImage { layout, template, executable, globals, .. } = &*self.image;
        // The field points to itself, but is empty in a process that has served no request, such as FPM's master.
        let limit = globals.wrapping_sub(self.bias).wrapping_add(layout.globals_cache_limit.into());
        let fits = [0, limit].contains(&memory.word(limit, 0).unwrap_or(0));
        fits.then(|| WalkConfig { paths: paths_to_variable(executable, self.bias, *globals), ..*template })
    }

    fn generated_code(&self) -> GeneratedCode<'_> {
        self.jit.as_ref().map_or(GeneratedCode::Ordinary, GeneratedCode::Shared)
    }

    fn name(&self, description: &Description, processes: &[ProcessMemory]) -> Option<Named> {
        names::name(&self.image.layout, &Described::new(description, processes))
    }

    fn place(&self, stacks: &Stacks<'_>, context: &mut dyn Context, out: &mut Placement) -> Finding {
        Segments::with(stacks, out, |segments, out| {
            self.find_roles(stacks, context, &mut segments.roles);
            let activity = segments.activity(self.image.eval_loop.is_known());
            // A program that embeds PHP may run it in another thread than its first.
            let is_elsewhere = activity == Activity::Outside && stacks.native_end == NativeEnd::Whole;
            let (truncation, resumers) = match stacks.script.as_ref().filter(|_| !is_elsewhere) {
                Some(script) => self.merge((stacks, script), context, segments, out),
                None => {
                    segments.slots.extend((0..stacks.native.len()).map(Slot::Native));
                    (None, Vec::new())
                }
            };
            segments.emit(None, label_of, out);
            out.added.extend(resumers.into_iter().rev().map(|shown| (stacks.native.len(), shown)));
            Finding { activity, truncation: truncation.or(out.unreadable_code()), is_coroutine: false }
        })
    }
}

impl PhpInstance {
    fn at_run_time(&self, code: &Range<u64>) -> Range<u64> {
        code.start.wrapping_sub(self.bias)..code.end.wrapping_sub(self.bias)
    }

    /// Besides the JIT's code, all that PHP generates is regular expressions.
    fn find_roles(&self, stacks: &Stacks<'_>, context: &dyn Context, roles: &mut [(Role, u64)]) {
        let PhpImage { executable, eval_function, eval_loop, .. } = &*self.image;
        eval_loop.find(executable, *eval_function, stacks.time);
        eval_loop.assign_own_roles(roles, self.bias);
        let is_in_library = |address| {
            context.code_of_file(REGULAR_EXPRESSION_LIBRARY).is_some_and(|code| code.contains(&address))
        };
        for (index, frame) in stacks.native.iter().rev().enumerate().skip(1) {
            if frame.origin == Origin::Anonymous {
                roles[index].0 = match roles[index - 1] {
                    (Role::Eval | Role::Jit, _) => Role::Jit,
                    (Role::Interpreter | Role::RegularExpression, _) => Role::RegularExpression,
                    (_, caller) if is_in_library(caller) => Role::RegularExpression,
                    _ => Role::Generated,
                };
            }
        }
    }

    /// Fills the slots. Also gives, root first, the frames that have resumed the running fiber. Their native
    /// frames are on another stack.
    fn merge(
        &self,
        (stacks, script): (&Stacks<'_>, &ScriptStack<'_>),
        context: &mut dyn Context,
        segments: &mut Segments,
        out: &mut Placement,
    ) -> (Option<ScriptTruncation>, Vec<Shown>) {
        let walked = frames::with_frameless_calls(script.frames, stacks.native, context);
        let script = &ScriptStack { frames: &walked, ..*script };
        let mut destructors = frames::add_steps(script.frames, context, segments, out);
        if let Some(leaf) = script.frames.first() {
            frames::mend_line_of_compiled_leaf(leaf, segments);
        }
        let fiber_root = self.at_run_time(&self.image.fiber_root);
        let is_in_fiber = matches!(stacks.native, [_, .., root] if fiber_root.contains(&root.address));
        let own_frames = match script.frames.iter().position(|frame| frame.flags & PHP_FRAME_ENDS_FIBER != 0)
        {
            // A fiber that is starting has yet to link its frames to these.
            _ if is_in_fiber && segments.count(Role::Eval) == 0 => 0,
            end => end.unwrap_or(script.frames.len()),
        };
        let outer = script.frames.len() - own_frames;
        segments.steps.drain(..outer);
        let resumers = segments.shown.drain(..outer).flatten().collect();
        destructors = destructors.into_iter().filter_map(|index| index.checked_sub(outer)).collect();
        if stacks.native_end == NativeEnd::Whole && script.outcome == SCRIPT_WHOLE {
            frames::balance(segments, &destructors, &self.at_run_time(&self.image.destroyer));
        }
        (segments.merge((stacks, script), stacks.native_end, true), resumers)
    }
}

fn label_of(role: Role) -> Option<Shown> {
    match role {
        Role::Jit => Some(Shown::Label(&JIT)),
        Role::RegularExpression => Some(Shown::Label(&REGULAR_EXPRESSION)),
        _ => None,
    }
}
