//! Reads the stacks of a thread that is still off its CPU when an interval ends.

use stacktap_ebpf::abi::{
    PIECE_BYTES, REG_STACK, Registers, SampleHeader, SpanRecord, WALK_FRAME_POINTERS, WALK_OWN_STACK,
    WalkConfig,
};
use stacktap_ebpf::{RawSample, ScriptFrames, ScriptWalk, StackCopy, StoppedThread};
use stacktap_host::{Host, ProcessMemory};
use stacktap_runtimes::with_cached_reads;

use crate::attach::attach_now;
use crate::processes::SampleContext;
use crate::script_code::ScriptNames;

const LEAF_BYTES: u64 = 512 << 10;
/// A runtime may put a whole stack of its own between a thread's first frames and its others.
const ROOT_BYTES: u64 = 32 << 10;
const PIECE: u64 = PIECE_BYTES as u64;

pub struct BlockedThread {
    header: SampleHeader,
    stack: StackCopy,
    script_frames: ScriptFrames,
    span: Option<Box<SpanRecord>>,
}

/// The thread's memory is no longer that of its block.
pub struct HasRun;

impl BlockedThread {
    /// `None` if it has no user stack, or that cannot be read in time.
    pub fn read(
        sample: &RawSample<'_>,
        names: &mut ScriptNames,
        context: &mut SampleContext<'_>,
    ) -> Result<Option<Self>, HasRun> {
        let (header, Some((registers, _))) = (*sample.header, sample.miss) else { return Ok(None) };
        context.search_for_runtimes();
        for index in 0..context.process.runtimes.instances.len() {
            let runtimes = &context.process.runtimes;
            let known = &runtimes.instances[index];
            let is_its = |config: &WalkConfig| config.layout_id == known.layout_id();
            // Which of several copies this thread runs is not known before its native frames are.
            let is_served = context.tables.configs_for(header.config_keys()).iter().any(is_its)
                && !runtimes.has_copies_of(known.language);
            if known.instance.template().is_some() && !is_served {
                attach_now(index, &header, context);
            }
        }
        let configs = configs_with(WALK_OWN_STACK, &header, context);
        let traces = context.process.publisher.config().copied();
        let read = move |memory: ProcessMemory| {
            let stack = copy_stack(memory, registers.value[REG_STACK as usize], header.thread_pointer);
            let thread = StoppedThread {
                header: &header,
                stack: &stack,
                read: &|address, out| memory.copy(address, out),
            };
            let walk = if configs.is_empty() {
                ScriptWalk::default()
            } else {
                thread.walk_scripts(&configs, &registers)
            };
            let span = traces.and_then(|config| thread.span(&config, &registers));
            has_not_run(memory.host, &header).then_some((stack, walk, span))
        };
        let Ok(found) = context.memory().within_deadline(read) else { return Ok(None) };
        let (stack, walk, span) = found.ok_or(HasRun)?;
        walk.descriptions.into_iter().for_each(|description| names.receive(description));
        Ok(Some(Self {
            header: SampleHeader { scripts: walk.results, ..header },
            stack,
            script_frames: walk.frames,
            span,
        }))
    }

    /// The sample as it would have been if the thread had taken it.
    pub fn complete<'a>(&'a self, sample: &RawSample<'a>) -> RawSample<'a> {
        let miss = sample.miss.map(|(registers, _)| (registers, &self.stack));
        RawSample {
            header: &self.header,
            script_frames: &self.script_frames,
            span: self.span.as_deref(),
            miss,
            ..*sample
        }
    }
}

fn configs_with(flag: u32, header: &SampleHeader, context: &SampleContext<'_>) -> Vec<WalkConfig> {
    let configs = context.tables.configs_for(header.config_keys());
    configs.iter().filter(|config| config.flags & flag != 0).copied().collect()
}

/// The script frames that frame pointers lead to from here. A walk from the leaf would lose them in code that
/// keeps none.
pub fn follow_frame_pointers(
    header: &SampleHeader,
    registers: Registers,
    stack: &StackCopy,
    context: &SampleContext<'_>,
) -> Option<ScriptWalk> {
    let configs =
        Some(configs_with(WALK_FRAME_POINTERS, header, context)).filter(|configs| !configs.is_empty())?;
    let (header, stack) = (*header, stack.clone());
    let read = move |memory: ProcessMemory| {
        let walk = with_cached_reads(memory, |read| {
            StoppedThread { header: &header, stack: &stack, read }.walk_scripts(&configs, &registers)
        });
        has_not_run(memory.host, &header).then_some(walk)
    };
    context.memory().within_deadline(read).ok()?
}

/// A thread's record lies above its stack. Reading the first thread's stops by itself at its end.
fn copy_stack(memory: ProcessMemory, stack_pointer: u64, thread_pointer: u64) -> StackCopy {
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
fn has_not_run(host: Host, header: &SampleHeader) -> bool {
    let read = |name| {
        host.read_text(&format!("/proc/{}/task/{}/{name}", header.pid, header.tid)).unwrap_or_default()
    };
    let status = read("status");
    let status = String::from_utf8_lossy(&status);
    let fields = || status.lines().filter_map(|line| line.split_once(":\t"));
    let switches = fields()
        .filter(|(name, _)| name.ends_with("_ctxt_switches"))
        .filter_map(|(_, count)| count.parse::<u64>().ok());
    // Those count its departures from a CPU. Only its arrivals tell whether one that could run does.
    let arrivals =
        || str::from_utf8(read("schedstat").trim_ascii_end()).ok()?.rsplit(' ').next()?.parse::<u64>().ok();
    switches.sum::<u64>() as u16 == header.switch_count
        && (fields().any(|(name, state)| name == "State" && !state.starts_with('R'))
            || arrivals().is_some_and(|count| count as u16 == header.switch_count))
}
