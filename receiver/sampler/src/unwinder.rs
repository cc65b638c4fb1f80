//! Places a sample's addresses in their files, and finishes its walk if the kernel could not.

use std::rc::Rc;
use std::sync::Arc;

use hashbrown::HashMap;
use stacktap_binary::unwind::Rule;
use stacktap_binary::{Faults, Root};
use stacktap_ebpf::shared::{self as packed, MAX_USER_FRAMES, Outcome, Registers};
use stacktap_ebpf::{Clock, Mmap, RawSample, ScriptWalk, StackCopy, TableStore, frame_address};
use stacktap_model::FrameKind;
use stacktap_runtimes::Interpreter;

use crate::address_space::{MappedFile, Opened, Region};
use crate::attachment::Hosted;
use crate::chunks::{Chunks, end_rule, pack_rule};
use crate::code::{Code, RawFrame, Source};
use crate::cut::Cut;
use crate::files::{Files, Mapper};
use crate::kernel_code::KernelCode;
use crate::processes::Process;
use crate::timeline::Timeline;
use crate::{blocked, procfs};

/// Its DWARF number.
const FRAME_POINTER: usize = if cfg!(target_arch = "x86_64") { 6 } else { 29 };

pub struct Unwinder {
    /// The last span of time in which changes to code may have gone unreported.
    pub blind_spot: std::ops::Range<u64>,
    pub files: Files,
    chunks: Chunks,
    pub kernel: KernelCode,
    anonymous: Rc<Code>,
    /// These stand for a side that was switched off.
    omitted: [Rc<Code>; 2],
    /// By `enum block_state`, from its second.
    block_states: [Rc<Code>; 3],
    /// Each with the number of stacks that it has ended.
    cuts: HashMap<Cut, (Rc<Code>, u64)>,
}

/// A sample's frames, leaf first.
#[derive(Default)]
pub struct Stack {
    pub frames: Vec<RawFrame>,
    /// The run-time addresses of the native user frames, which come last in `frames`.
    pub user_addresses: Vec<u64>,
    /// For each of those that user space has found, its frame pointer if that led to its caller.
    pub frame_pointers: Vec<Option<u64>>,
    /// The script frames that it has found among those.
    pub resumed: ScriptWalk,
    pub cut: Option<Cut>,
}

/// What a walk needs to know of, and may learn about, the sampled process.
pub struct Walked<'a> {
    pub tid: u32,
    pub now: u64,
    pub process: &'a mut Process,
    pub timeline: &'a mut Timeline,
    pub tables: &'a mut TableStore,
}

/// A region with its file opened.
struct Place {
    region: std::ops::Range<u64>,
    replaced_at: u64,
    opened: Opened,
}

impl Unwinder {
    pub fn new(faults: Faults, clock: Clock, runtimes: stacktap_runtimes::Options) -> Self {
        let mut chunks = Chunks::default();
        Self {
            files: Files::new(faults, clock, runtimes, &mut chunks),
            chunks,
            blind_spot: 0..0,
            kernel: KernelCode::default(),
            anonymous: Code::new(Source::Opaque("[anon]".into())),
            omitted: [(FrameKind::Kernel, "[kernel]"), (FrameKind::Native, "[user]")]
                .map(|(kind, name)| Code::new(Source::Label(kind, name))),
            block_states: ["[sleeping]", "[waiting for cpu]", "[throttled]"]
                .map(|name| Code::new(Source::Label(FrameKind::Kernel, name))),
            cuts: HashMap::new(),
        }
    }

    pub fn unwind(&mut self, sample: &RawSample<'_>, walked: &mut Walked<'_>, stack: &mut Stack) {
        stack.user_addresses.clear();
        stack.frame_pointers.clear();
        stack.resumed.frames.clear();
        stack.resumed.descriptions.clear();
        let block_state = (sample.header.block_state as usize)
            .checked_sub(1)
            .and_then(|index| self.block_states.get(index));
        stack.frames.extend(block_state.map(|label| (Rc::clone(label), 0)));
        // A return address may be the first byte of the next function.
        let kernel = sample
            .kernel_frames
            .iter()
            .enumerate()
            .map(|(depth, address)| address.wrapping_sub(depth.min(1) as u64));
        stack.frames.extend(kernel.map(|address| self.kernel.frame(address)));
        stack.cut = self.user_frames(sample, walked, stack).err();
    }

    /// Gives a cut stack its root, and an empty one its only frame.
    pub fn close(&mut self, sample: &RawSample<'_>, stack: &mut Stack) {
        if let Some(cut) = stack.cut {
            let (marker, count) = self.cuts.entry(cut).or_insert_with(|| (Code::new(Source::Cut(cut)), 0));
            *count += 1;
            stack.frames.push((Rc::clone(marker), 0));
        } else if stack.frames.is_empty() {
            stack
                .frames
                .push((Rc::clone(&self.omitted[usize::from(sample.header.has(packed::FLAG_USER_MODE))]), 0));
        }
    }

    /// How many stacks were cut, by reason. A reason may come twice.
    pub fn cut_counts(&self) -> impl Iterator<Item = (&'static str, u64)> {
        self.cuts.iter().map(|(cut, &(_, count))| (cut.reason(), count))
    }

    /// The run-time addresses of the function that starts at `address`.
    pub fn function_at(&mut self, address: u64, walked: &mut Walked<'_>) -> Option<std::ops::Range<u64>> {
        walked.process.space.find(address)?;
        let Opened { code, bias, .. } = self.locate(&mut None, address, walked).ok()?.opened.clone();
        let Source::Executable(executable) = &code.source else { return None };
        let function = executable.functions_at([address.wrapping_add(bias)]).pop()??;
        Some(function.start.wrapping_sub(bias)..function.end.wrapping_sub(bias))
    }

    /// Opens the file that is mapped at `address`.
    pub fn file_at(&mut self, address: u64, walked: &mut Walked<'_>) -> Option<Opened> {
        Some(self.locate(&mut None, address, walked).ok()?.opened.clone())
    }

    /// The interpreter in a file that has just been mapped, and its bias, ahead of the timeline.
    pub fn interpreter_in(&mut self, mmap: Mmap, pid: u32, now: u64) -> Option<(Arc<Interpreter>, u64)> {
        let file = MappedFile::unopened(mmap);
        let mut mapper = Mapper { tid: pid, root: &mut Root::of_task(pid, None), program: None };
        let opened = self.files.open(&file, &mut mapper, &mut self.chunks, now);
        Some((opened.code.interpreter.clone()?, opened.bias))
    }

    /// Opens the files whose names suggest an interpreter, before any sample has hit them.
    pub fn seek_interpreter(&mut self, walked: &mut Walked<'_>) {
        if walked.process.hosted.is_some()
            || std::mem::replace(&mut walked.process.has_sought_interpreter, true)
        {
            return;
        }
        let is_likely = |region: &&Region| {
            region.file.as_ref().is_some_and(|file| procfs::may_be_interpreter(&file.mmap.path))
        };
        let likely: Vec<_> = walked
            .process
            .space
            .regions()
            .iter()
            .filter(is_likely)
            .take(4)
            .map(|region| region.start)
            .collect();
        for address in likely {
            let _ = self.locate(&mut None, address, walked);
        }
    }

    fn user_frames(
        &mut self,
        sample: &RawSample<'_>,
        walked: &mut Walked<'_>,
        stack: &mut Stack,
    ) -> Result<(), Cut> {
        let (header, blind) = (sample.header, &self.blind_spot);
        let has_old_list = (1..blind.start).contains(&header.mappings_as_of) && header.time > blind.start;
        if (blind.contains(&header.time) || has_old_list)
            && (sample.miss.is_some() || !sample.user_frames.is_empty())
        {
            return Err(Cut::LostRecords);
        }
        let mut place = None;
        for &address in sample.user_frames {
            let place = self.locate(&mut place, address, walked)?;
            place.push_frame(address, stack);
            // The frame is real, but the kernel stepped out of it by the rules of the code before.
            if place.replaced_at > sample.header.mappings_as_of {
                walked.tables.remove_mappings(header.pid);
                return Err(Cut::CodeReplaced);
            }
        }
        let Some((registers, copy)) = sample.miss else { return finish(sample.header.outcome) };
        match self.resume(registers, copy, sample, walked, stack) {
            Err(Cut::UnreadableStack) if sample.header.outcome == packed::OUTCOME_COPY_BUDGET => {
                Err(Cut::CopyBudget)
            }
            outcome => outcome,
        }
    }

    fn resume(
        &mut self,
        mut registers: Registers,
        copy: &StackCopy,
        sample: &RawSample<'_>,
        walked: &mut Walked<'_>,
        stack: &mut Stack,
    ) -> Result<(), Cut> {
        let mut place = None;
        while stack.user_addresses.len() < MAX_USER_FRAMES as usize {
            let place = self.locate(&mut place, registers.pc, walked)?;
            let is_anonymous = Rc::ptr_eq(&place.opened.code, &self.anonymous);
            if is_anonymous {
                self.seek_interpreter(walked);
                match self.resume_in_jvm(&mut registers, copy, sample, walked, stack) {
                    Some(packed::OUTCOME_CONTINUE) => continue,
                    Some(outcome) => return finish(outcome),
                    None => {}
                }
            }
            let rule = place.rule(registers.pc, walked.tables);
            place.push_frame(frame_address(&registers, &rule), stack);
            let is_framed = u32::from(rule.kind) == packed::RULE_FRAME_POINTER;
            if is_framed && sample.header.has(packed::FLAG_STILL_BLOCKED) && stack.resumed.frames.is_empty() {
                let walk = blocked::javascript_frames(sample.header, registers, copy, walked.tables);
                stack.resumed = walk.unwrap_or_default();
            }
            stack.frame_pointers.push(is_framed.then_some(registers.value[FRAME_POINTER]));
            let outcome =
                match walked.process.hosted.as_ref().and_then(Hosted::jit_caller).filter(|_| is_anonymous) {
                    Some(interpreter) => copy.step_over_yjit(&mut registers, &interpreter),
                    None => copy.step(&mut registers, &rule),
                };
            match outcome {
                packed::OUTCOME_CONTINUE => {}
                outcome => return finish(outcome),
            }
        }
        Err(Cut::TooDeep)
    }

    /// `None` unless the frame is in the code of a JVM.
    fn resume_in_jvm(
        &self,
        registers: &mut Registers,
        copy: &StackCopy,
        sample: &RawSample<'_>,
        walked: &mut Walked<'_>,
        stack: &mut Stack,
    ) -> Option<Outcome> {
        let hosted = walked.process.hosted.as_mut()?;
        let Some(cache) = hosted.code_cache(sample.header, walked.timeline.clock.now()) else {
            return hosted.is_seeking_jvm().then_some(packed::OUTCOME_UNKNOWN_CODE);
        };
        if !cache.addresses.contains(&registers.pc) {
            return None;
        }
        let depth = stack.user_addresses.len();
        let walk = hosted.read(sample.header.time, walked.timeline.clock, || {
            cache.walk(sample.header, depth, registers, copy)
        });
        let Some((walk, addresses, outcome)) = walk.flatten() else {
            return Some(packed::OUTCOME_UNKNOWN_CODE);
        };
        stack.frames.extend(addresses.iter().map(|&address| (Rc::clone(&self.anonymous), address)));
        stack.frame_pointers.extend(addresses.iter().map(|_| None));
        stack.user_addresses.extend(addresses);
        stack.resumed.frames.extend(walk.frames);
        stack.resumed.descriptions.extend(walk.descriptions);
        Some(outcome)
    }

    /// `last` remembers the place of the frame before, which is often this one's too.
    fn locate<'a>(
        &mut self,
        last: &'a mut Option<Place>,
        address: u64,
        walked: &mut Walked<'_>,
    ) -> Result<&'a Place, Cut> {
        if let Some(place) = last.take().filter(|place| place.region.contains(&address)) {
            return Ok(last.insert(place));
        }
        let (tid, now) = (walked.tid, walked.now);
        let Walked { process, timeline, tables, .. } = walked;
        if process.space.find(address).is_none() {
            process.rescan(tid, address, now, timeline, tables);
        }
        let region = process.space.find(address).ok_or(Cut::UnknownCode)?;
        let opened = match &region.file {
            None => Opened::at(Rc::clone(&self.anonymous), 0),
            Some(file) => {
                let mut opened = file.opened.borrow_mut();
                if opened.take_if(|opened| opened.retry_at.is_some_and(|time| time <= now)).is_some() {
                    tables.remove_mappings(process.identity.pid);
                }
                let program = process.identity.executable.get().map(|path| &**path);
                let mapper = &mut Mapper { tid, root: &mut process.root, program };
                let opened =
                    opened.get_or_insert_with(|| self.files.open(file, mapper, &mut self.chunks, now));
                opened.code.note_use(now);
                if !opened.code.is_ready() {
                    self.files.reopen(opened, file, mapper, &mut self.chunks, now);
                }
                opened.clone()
            }
        };
        if Hosted::note(&mut process.hosted, &opened) {
            // Its anonymous code is now stepped through in another way.
            tables.remove_mappings(process.identity.pid);
        }
        let replaced_at = region.replaced_at.max(opened.replaced_at);
        Ok(last.insert(Place { region: region.start..region.end, replaced_at, opened }))
    }

    pub fn sweep(&mut self, now: u64, tables: &mut TableStore) {
        self.files.sweep(now);
        self.chunks.sweep(tables);
    }
}

impl Place {
    fn push_frame(&self, address: u64, stack: &mut Stack) {
        stack.frames.push((Rc::clone(&self.opened.code), address.wrapping_add(self.opened.bias)));
        stack.user_addresses.push(address);
    }

    fn rule(&self, address: u64, tables: &mut TableStore) -> packed::Rule {
        let Opened { code, bias, retry_at, .. } = &self.opened;
        let rule = match (&code.source, &code.keys) {
            (Source::Executable(executable), Some(keys)) => {
                keys.rule(executable, address.wrapping_add(*bias), tables)
            }
            (Source::Opaque(_), _) if retry_at.is_none() => Some(pack_rule(Rule::GuessFramePointer)),
            _ => None,
        };
        rule.unwrap_or(end_rule(packed::OUTCOME_UNREADABLE_FILE))
    }
}

fn finish(outcome: Outcome) -> Result<(), Cut> {
    Err(match outcome {
        packed::OUTCOME_WHOLE => return Ok(()),
        packed::OUTCOME_TOO_DEEP => Cut::TooDeep,
        packed::OUTCOME_NO_UNWIND_INFO => Cut::NoUnwindInfo,
        packed::OUTCOME_UNSUPPORTED_RULE => Cut::UnsupportedRule,
        packed::OUTCOME_UNSUPPORTED_ABI => Cut::UnsupportedAbi,
        packed::OUTCOME_UNREADABLE_FILE => Cut::UnreadableFile,
        packed::OUTCOME_STACK_SWITCH => Cut::StackSwitch,
        packed::OUTCOME_UNKNOWN_CODE => Cut::UnknownCode,
        packed::OUTCOME_NULL_RETURN => Cut::NullReturn,
        _ => Cut::UnreadableStack,
    })
}
