//! Reads the stacks of a thread that is still off its CPU when sampling ends.

use std::sync::Arc;

use stacktap_binary::within_deadline;
use stacktap_ebpf::shared::{
    LANGUAGE_JAVASCRIPT, PIECE_BYTES, REG_STACK, Recipe, Registers, SampleHeader, ScriptFrame,
};
use stacktap_ebpf::{RawSample, ScriptWalk, StackCopy, TableStore, walk_script};
use stacktap_runtimes::LiveMemory;

use crate::procfs;
use crate::script_names::ScriptNames;
use crate::unwinder::{Unwinder, Walked};

const LEAF_BYTES: u64 = 512 << 10;
/// Ruby puts a whole VM stack between a thread's first frames and its others.
const ROOT_BYTES: u64 = 32 << 10;
const PIECE: u64 = PIECE_BYTES as u64;

pub struct BlockedThread {
    header: SampleHeader,
    stack: StackCopy,
    script_frames: Vec<ScriptFrame>,
}

impl BlockedThread {
    pub fn read(
        sample: &RawSample<'_>,
        walked: &mut Walked<'_>,
        unwinder: &mut Unwinder,
        names: &mut ScriptNames,
    ) -> Option<Self> {
        let (mut header, (registers, _)) = (*sample.header, sample.miss?);
        let memory = LiveMemory { pid: header.pid, tid: header.tid };
        unwinder.seek_interpreter(walked);
        let interpreter = walked.process.hosted.as_ref().map(|hosted| Arc::clone(&hosted.interpreter));
        let known = walked.tables.recipe_for(&header);

        let read = move || {
            let stack = copy_stack(memory, registers.value[REG_STACK as usize], header.thread_pointer);
            let own = || interpreter.as_ref()?.attach(memory, header.thread_pointer);
            // What another process has left under the executable's key may be for another interpreter.
            let fits =
                |recipe: &Recipe| interpreter.as_ref().is_none_or(|own| own.layout_id() == recipe.layout_id);
            let recipe = known.filter(fits).or_else(own);
            let walk = recipe.map(|recipe| {
                walk_script(&recipe, &mut header, (&registers, &stack), &|address, out| {
                    memory.copy(address, out)
                })
            });
            Ok(has_not_run(&header).then(|| (header, stack, recipe, walk.unwrap_or_default())))
        };
        let (header, stack, recipe, walk) = within_deadline(procfs::lane_of(memory.pid), read).ok()??;
        if let (None, Some(recipe)) = (known, recipe) {
            walked.tables.insert_recipe(&Recipe { key: header.executable_key, ..recipe });
        }
        walk.descriptions.into_iter().for_each(|description| names.receive(description));
        Some(Self { header, stack, script_frames: walk.frames })
    }

    /// The sample as it would have been if the thread had taken it.
    pub fn complete<'a>(&'a self, sample: &RawSample<'a>) -> RawSample<'a> {
        let miss = sample.miss.map(|(registers, _)| (registers, &self.stack));
        RawSample { header: &self.header, script_frames: &self.script_frames, miss, ..*sample }
    }
}

/// V8's frames from here on. The walk from the leaf loses them in code that keeps no frame pointer.
pub fn javascript_frames(
    header: &SampleHeader,
    registers: Registers,
    stack: &StackCopy,
    tables: &TableStore,
) -> Option<ScriptWalk> {
    let recipe = tables.recipe_for(header).filter(|recipe| recipe.language == LANGUAGE_JAVASCRIPT)?;
    let (mut header, stack, memory) =
        (*header, stack.clone(), LiveMemory { pid: header.pid, tid: header.tid });
    let read = move || {
        let walk = memory.cached(|read| walk_script(&recipe, &mut header, (&registers, &stack), read));
        Ok(has_not_run(&header).then_some(walk))
    };
    within_deadline(procfs::lane_of(memory.pid), read).ok()?
}

/// A thread's record lies above its stack. Reading the first thread's stops by itself at its end.
fn copy_stack(memory: LiveMemory, stack_pointer: u64, thread_pointer: u64) -> StackCopy {
    let top = if thread_pointer > stack_pointer { thread_pointer } else { u64::MAX };
    let leaf_end = stack_pointer.saturating_add(LEAF_BYTES).min(top);
    let mut stack = StackCopy::default();
    for range in [stack_pointer..leaf_end, top.saturating_sub(ROOT_BYTES).max(leaf_end)..top] {
        let start = range.start / PIECE * PIECE;
        let mut pieces = vec![[0; PIECE as usize]; (range.end - start).div_ceil(PIECE) as usize];
        let count = memory.copy(start, pieces.as_flattened_mut()) / PIECE as usize;
        pieces[..count].iter().zip(0..).for_each(|(piece, index)| stack.add(start + index * PIECE, piece));
    }
    stack
}

/// Otherwise its memory is no longer that of the block.
fn has_not_run(header: &SampleHeader) -> bool {
    let status =
        std::fs::read(format!("/proc/{}/task/{}/status", header.pid, header.tid)).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let fields = || status.lines().filter_map(|line| line.split_once(":\t"));
    let switches = fields()
        .filter(|(name, _)| name.ends_with("_ctxt_switches"))
        .filter_map(|(_, count)| count.parse::<u64>().ok());
    switches.sum::<u64>() as u16 == header.switch_count
        && fields().any(|(name, state)| name == "State" && !state.starts_with('R'))
}
