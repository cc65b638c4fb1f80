//! Perl behind the interface of a runtime.

use std::ops::Range;
use std::sync::Arc;

use stacktap_binary::{Executable, Symbol};
use stacktap_ebpf::Description;
use stacktap_ebpf::abi::{
    PERL_FRAME_JUMP, SCRIPT_WHOLE, ScriptFrame, WALK_HAS_STACK_ADDRESSES, WALK_OWN_STACK, WALKER_PERL,
    WalkConfig,
};
use stacktap_host::ProcessMemory;

use super::layout::Perl;
use super::names;
use super::order::{Native, Order, Part, Script};
use crate::common::config::new_config;
use crate::common::interleave::Slot;
use crate::common::segments::Segments;
use crate::common::threads::{find_thread_paths, paths_to_variable};
use crate::{
    Activity, Context, Finding, Image, Instance, Named, NativeEnd, Origin, Placement, Runtime, ScriptStack,
    ScriptTruncation, Shown, Stacks, Unsupported,
};

/// Every Perl exports these, for its modules and for programs that embed it.
const FUNCTIONS: [(&str, Part); 7] = [
    ("Perl_runops_standard", Part::RunLoop),
    ("Perl_runops_debug", Part::RunLoop),
    ("perl_parse", Part::Program),
    ("perl_run", Part::Program),
    ("Perl_call_sv", Part::CallFromC),
    ("Perl_eval_sv", Part::CallFromC),
    ("Perl_amagic_call", Part::Overloading),
];
/// Where the native walk has ended early, a JMPENV this far from the leaf still counts as the thread's own.
const MAX_STACK_BYTES: u32 = 64 << 20;

pub struct PerlRuntime;

#[derive(Clone)]
struct PerlImage {
    perl: Perl,
    file: Arc<Executable>,
    /// In the file's own numbering.
    functions: [Range<u64>; FUNCTIONS.len()],
    template: WalkConfig,
}

struct PerlInstance {
    image: PerlImage,
    bias: u64,
}

impl Runtime for PerlRuntime {
    fn recognise(&self, file: &Arc<Executable>, _: Symbol) -> Result<Box<dyn Image>, Unsupported> {
        let perl = Perl::of(file)?;
        let symbols = file.symbols(FUNCTIONS.map(|(name, _)| name));
        let functions = symbols.map(|symbol| symbol.map_or(0..0, Symbol::addresses));
        let template = new_config(WALKER_PERL, WALK_OWN_STACK | WALK_HAS_STACK_ADDRESSES, &perl.layout);
        Ok(Box::new(PerlImage { perl, file: Arc::clone(file), functions, template }))
    }
}

impl Image for PerlImage {
    fn instantiate(&self, bias: u64) -> Arc<dyn Instance> {
        Arc::new(PerlInstance { image: self.clone(), bias })
    }
}

impl Instance for PerlInstance {
    fn version(&self) -> &str {
        &self.image.perl.version
    }

    fn template(&self) -> Option<&WalkConfig> {
        Some(&self.image.template)
    }

    fn attach(&self, memory: ProcessMemory, thread_pointer: Option<u64>) -> Option<WalkConfig> {
        let PerlImage { perl, file, template, .. } = &self.image;
        let paths = match perl.variables {
            None => {
                find_thread_paths(memory, thread_pointer, |state, _| perl.is_interpreter(&memory, state))?
            }
            Some(first) => perl
                .is_interpreter(&memory, first.wrapping_sub(self.bias))
                .then(|| paths_to_variable(file, self.bias, first))?,
        };
        Some(WalkConfig { paths, ..*template })
    }

    fn name(&self, description: &Description, _: &[ProcessMemory]) -> Option<Named> {
        names::name(description)
    }

    fn place(&self, stacks: &Stacks<'_>, context: &mut dyn Context, out: &mut Placement) -> Finding {
        let part_of = |origin| Native { part: self.part_of(origin), holds_jump: false };
        let mut native: Vec<_> = stacks.native.iter().rev().map(|frame| part_of(frame.origin)).collect();
        let activity = if native.iter().any(|frame| frame.part == Part::RunLoop) {
            Activity::RunsScripts
        } else if stacks.native.iter().any(|frame| matches!(frame.origin, Origin::Runtime(_))) {
            Activity::Inside
        } else {
            Activity::Outside
        };
        let is_outside = activity == Activity::Outside && stacks.native_end == NativeEnd::Whole;
        let truncation = stacks.script.filter(|_| !is_outside).and_then(|script| {
            place_frames((stacks, &script), &mut native, context, out)
                .unwrap_or((activity == Activity::RunsScripts).then_some(ScriptTruncation::UnreadableStack))
        });
        Finding { activity, truncation, ..Finding::default() }
    }
}

impl PerlInstance {
    fn part_of(&self, origin: Origin) -> Part {
        let Origin::Runtime(address) = origin else { return Part::Other };
        let index = self.image.functions.iter().position(|function| function.contains(&address));
        index.map_or(Part::Other, |index| FUNCTIONS[index].1)
    }
}

/// Says why the stack is to be marked, if it is. `None` if the interpreter that was walked is another thread's.
fn place_frames(
    (stacks, script): (&Stacks<'_>, &ScriptStack<'_>),
    native: &mut [Native],
    context: &mut dyn Context,
    out: &mut Placement,
) -> Option<Option<ScriptTruncation>> {
    let is_native_whole = stacks.native_end == NativeEnd::Whole;
    let count = native.len();
    let (jumps, frames) =
        script.frames.split_at(script.frames.partition_point(|frame| frame.flags & PERL_FRAME_JUMP != 0));
    // Both are leaf first.
    let mut next = 0;
    for jump in jumps {
        let Some(holder) = (next..count).find(|&index| stacks.frame_holds(index, jump.stack_address)) else {
            let distance = jump.stack_address.wrapping_sub(stacks.native.first()?.stack_pointer?);
            (!is_native_whole && distance < MAX_STACK_BYTES).then_some(())?;
            break;
        };
        native[count - 1 - holder].holds_jump = true;
        next = holder;
    }
    let holder_of = |address| (0..count).position(|index| stacks.frame_holds(count - 1 - index, address));
    let step = |frame: &ScriptFrame| Script {
        flags: frame.flags,
        after: Some(frame.stack_address).filter(|&address| address != 0).and_then(holder_of),
    };
    let steps: Vec<_> = frames.iter().rev().map(step).collect();
    let order = Order::new(native, &steps);
    let are_both_whole = is_native_whole && script.outcome == SCRIPT_WHOLE;
    if are_both_whole && order.lacks_jump() {
        return None;
    }
    Some(Segments::with(stacks, out, |segments, out| {
        let fits = are_both_whole && order.merge(&mut segments.slots);
        if !fits && frames.iter().any(|frame| frame.key != 0) {
            order.keep_ends(is_native_whole, &mut segments.slots);
        } else if !fits {
            segments.slots.extend((0..count).map(Slot::Native));
        }
        segments
            .shown
            .extend(frames.iter().rev().map(|frame| (frame.key != 0).then(|| show(frame, context, out))));
        segments.emit(None, |_| None, out);
        let disorder = (are_both_whole && !fits).then_some(ScriptTruncation::OrderUnknown);
        script.truncation().or(disorder).or(out.unreadable_code())
    }))
}

fn show(frame: &ScriptFrame, context: &mut dyn Context, out: &mut Placement) -> Shown {
    let known = context.known(frame.key);
    let line_of_call = known.map(|known| known.extra as u32).filter(|&line| line != 0);
    Shown::Script(out.add_code(known.map(|known| &known.code), line_of_call.unwrap_or(frame.position)))
}
