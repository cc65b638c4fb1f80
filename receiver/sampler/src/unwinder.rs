//! Places a sample's addresses in their files, finishes its walk if the kernel could not, and
//! tells the kernel what it lacked.

use std::rc::Rc;

use hashbrown::HashMap;
use stacktap_binary::Faults;
use stacktap_binary::unwind::Rule;
use stacktap_ebpf::shared::{self as packed, MAX_MAPPINGS, MAX_USER_FRAMES, Mapping, Outcome, Registers};
use stacktap_ebpf::{Clock, RawSample, StackCopy, TableStore, frame_address};

use crate::SECOND;
use crate::address_space::{Opened, Region};
use crate::chunks::{Chunks, end_rule, pack_rule};
use crate::code::{Code, Cut, RawFrame, Side, Source};
use crate::files::{Files, Mapper};
use crate::processes::Process;
use crate::roots::Roots;
use crate::timeline::Timeline;

/// The kernel side learns late that code was replaced, so code in such a place stays on the miss
/// path until it has lasted this long.
const SETTLING_TIME: u64 = 2 * SECOND;

pub struct Unwinder {
    /// The last span of time in which changes to code may have gone unreported.
    pub blind_spot: std::ops::Range<u64>,
    files: Files,
    chunks: Chunks,
    kernel: Rc<Code>,
    anonymous: Rc<Code>,
    omitted: [Rc<Code>; 2],
    cuts: HashMap<Cut, Rc<Code>>,
}

/// What a walk needs to know of, and may learn about, the sampled process.
pub struct Walked<'a> {
    pub process: &'a mut Process,
    pub roots: &'a mut Roots,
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
    pub fn new(faults: Faults, clock: Clock) -> Self {
        let mut chunks = Chunks::default();
        Self {
            files: Files::new(faults, clock, &mut chunks),
            chunks,
            blind_spot: 0..0,
            kernel: Code::new(Source::Kernel),
            anonymous: Code::new(Source::Opaque("[anon]".into())),
            omitted: [Side::Kernel, Side::User].map(|side| Code::new(Source::Omitted(side))),
            cuts: HashMap::new(),
        }
    }

    /// Fills `frames`, leaf first.
    pub fn unwind(&mut self, sample: &RawSample<'_>, mut walked: Walked<'_>, frames: &mut Vec<RawFrame>) {
        // A return address may be the first byte of the next function.
        let kernel = sample
            .kernel_frames
            .iter()
            .enumerate()
            .map(|(depth, address)| address.wrapping_sub(depth.min(1) as u64));
        frames.extend(kernel.map(|address| (Rc::clone(&self.kernel), address)));

        if let Err(cut) = self.user_frames(sample, &mut walked, frames) {
            frames.push((Rc::clone(self.cuts.entry(cut).or_insert_with(|| Code::new(Source::Cut(cut)))), 0));
        } else if frames.is_empty() {
            frames
                .push((Rc::clone(&self.omitted[usize::from(sample.header.has(packed::FLAG_USER_MODE))]), 0));
        }
    }

    fn user_frames(
        &mut self,
        sample: &RawSample<'_>,
        walked: &mut Walked<'_>,
        frames: &mut Vec<RawFrame>,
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
            let place = self.locate(&mut place, address, sample, walked)?;
            frames.push(place.frame(address));
            // The frame is real, but the kernel stepped out of it by the rules of the code before.
            if place.replaced_at > sample.header.mappings_as_of {
                return Err(Cut::CodeReplaced);
            }
        }
        let Some((registers, copy)) = sample.miss else { return finish(sample.header.outcome) };
        match self.resume(registers, copy, sample, walked, frames) {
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
        frames: &mut Vec<RawFrame>,
    ) -> Result<(), Cut> {
        let mut place = None;
        for _ in sample.user_frames.len()..MAX_USER_FRAMES as usize {
            let place = self.locate(&mut place, registers.pc, sample, walked)?;
            let rule = place.rule(registers.pc, walked.tables);
            frames.push(place.frame(frame_address(&registers, &rule)));
            match copy.step(&mut registers, &rule) {
                packed::OUTCOME_CONTINUE => {}
                outcome => return finish(outcome),
            }
        }
        Err(Cut::TooDeep)
    }

    /// `last` remembers the place of the frame before, which is often this one's too.
    fn locate<'a>(
        &mut self,
        last: &'a mut Option<Place>,
        address: u64,
        sample: &RawSample<'_>,
        walked: &mut Walked<'_>,
    ) -> Result<&'a Place, Cut> {
        if let Some(place) = last.take().filter(|place| place.region.contains(&address)) {
            return Ok(last.insert(place));
        }
        let Walked { process, roots, timeline, tables } = walked;
        let (tid, now) = (sample.header.tid, sample.header.time);
        if process.space.find(address).is_none() {
            process.rescan(tid, address, now, timeline, tables);
        }
        let region = process.space.find(address).ok_or(Cut::UnknownCode)?;
        let opened = match &region.file {
            None => Opened { code: Rc::clone(&self.anonymous), bias: 0, retry_at: None },
            Some(file) => {
                let mut opened = file.opened.borrow_mut();
                if opened.take_if(|opened| opened.retry_at.is_some_and(|time| time <= now)).is_some() {
                    tables.remove_mappings(sample.header.pid);
                }
                let root = &mut || {
                    roots.refresh(tid, &mut process.root);
                    process.root.clone()
                };
                opened
                    .get_or_insert_with(|| self.files.open(file, Mapper { tid, root }, &mut self.chunks, now))
                    .clone()
            }
        };
        Ok(last.insert(Place { region: region.start..region.end, replaced_at: region.replaced_at, opened }))
    }

    pub fn sweep(&mut self, now: u64, tables: &mut TableStore) {
        self.files.sweep(now);
        self.chunks.sweep(tables);
    }
}

impl Place {
    fn frame(&self, address: u64) -> RawFrame {
        (Rc::clone(&self.opened.code), address.wrapping_add(self.opened.bias))
    }

    fn rule(&self, address: u64, tables: &mut TableStore) -> packed::Rule {
        let Opened { code, bias, retry_at } = &self.opened;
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
        _ => Cut::UnreadableStack,
    })
}

/// Gives the kernel side the mappings that samples have hit, so that it can walk this process alone.
pub fn publish(process: &Process, now: u64, tables: &mut TableStore) {
    let Some(generation) = process.generation else { return };
    let is_settled = |region: &&Region| region.replaced_at == 0 || region.replaced_at + SETTLING_TIME < now;
    let mut mappings: Vec<_> =
        process.space.regions().iter().filter(is_settled).filter_map(kernel_mapping).collect();
    if mappings.len() > MAX_MAPPINGS as usize {
        mappings.sort_by_key(|mapping| mapping.stepper);
        mappings.truncate(MAX_MAPPINGS as usize);
        mappings.sort_by_key(|mapping| mapping.start);
    }
    tables.insert_mappings(process.identity.pid, generation, now, &mappings);
}

/// `None` for a file that no sample has hit.
fn kernel_mapping(region: &Region) -> Option<Mapping> {
    let whole = |stepper: packed::Stepper| Mapping {
        start: region.start,
        end: region.end,
        bias: 0,
        stepper: stepper.into(),
    };
    let Some(file) = &region.file else { return Some(whole(packed::STEPPER_FRAME_POINTER)) };
    let Opened { code, bias, retry_at } = file.opened.borrow().clone()?;
    Some(match (&code.source, &code.keys) {
        // A mapping may be longer than the file's code; beyond it lie the keys of other files.
        (_, Some(keys)) => {
            let (keyed, first) = (keys.addresses(), region.start.wrapping_add(bias) as i64);
            let run_time = |address: u64| {
                region
                    .start
                    .saturating_add_signed((address as i64).saturating_sub(first))
                    .clamp(region.start, region.end)
            };
            Mapping {
                start: run_time(keyed.start),
                end: run_time(keyed.end),
                bias: bias.wrapping_add(keys.bias),
                stepper: packed::STEPPER_ROWS.into(),
            }
        }
        (Source::Opaque(_), _) if retry_at.is_none() => whole(packed::STEPPER_FRAME_POINTER),
        _ => whole(packed::STEPPER_UNREADABLE),
    })
}
