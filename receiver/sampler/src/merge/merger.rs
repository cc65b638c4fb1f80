//! Asks each runtime of a process where its frames go, and builds the one stack.

use std::borrow::Cow;
use std::rc::Rc;
use std::sync::Arc;

use hashbrown::HashMap;
use stacktap_ebpf::abi::{
    MAX_RUNTIMES, PROBED_LAYOUT_ID, SCRIPT_WHOLE, SampleHeader, ScriptFrame, ScriptResult,
};
use stacktap_ebpf::{RawSample, ScriptWalk};
use stacktap_model::FrameKind;
use stacktap_runtimes::{
    Activity, Finding, Label, Language, NativeEnd, NativeFrame, Options, Origin, Placement, ScriptStack,
    ScriptTruncation, Shown, Stacks,
};

use super::context::PlacingContext;
use super::perf_maps::PerfMaps;
use crate::attach::Attacher;
use crate::files::{Code, RawFrame, ScriptAddress, Source};
use crate::processes::{Processes, RuntimeInstance, Runtimes, SampleContext};
use crate::script_code::ScriptNames;
use crate::unwind::{Stack, Truncation};

pub struct Merger {
    perf_maps: PerfMaps,
    probed: Option<&'static Language>,
    /// What the frames of each kind of script point into.
    scripts: HashMap<FrameKind, Rc<Code>>,
    /// By the label's name, and its kind.
    labels: HashMap<(&'static str, FrameKind), Rc<Code>>,
    // The rest is for the sample at hand, leaf first.
    placement: Placement,
    view: Vec<NativeFrame>,
    /// Each with the index of the native frame that calls it.
    added: Vec<(usize, RawFrame)>,
    is_hidden: Vec<bool>,
    native: Vec<RawFrame>,
}

/// What the kernel side, and user space after it, have found of one runtime.
struct RuntimeFrames<'a> {
    result: ScriptResult,
    frames: Cow<'a, [ScriptFrame]>,
}

impl Merger {
    pub fn new(options: &Options) -> Self {
        let (scripts, labels, placement, view, added, is_hidden, native) = Default::default();
        let (perf_maps, probed) = (PerfMaps::new(options.perf_maps), options.probed);
        Self { perf_maps, probed, scripts, labels, placement, view, added, is_hidden, native }
    }

    pub fn close_files(&mut self, processes: &mut Processes) {
        self.perf_maps.close(processes);
    }

    /// A runtime whose frames are missing is attached to, for the next sample.
    pub fn merge(
        &mut self,
        sample: &RawSample<'_>,
        (names, attacher): (&mut ScriptNames, &mut Attacher),
        context: &mut SampleContext<'_>,
        stack: &mut Stack,
    ) {
        self.is_hidden.clear();
        self.is_hidden.resize(stack.user.len(), false);
        if !context.process.runtimes.instances.is_empty() {
            names.learn_resumed(&mut stack.resumed, context);
            self.place_runtimes(sample, (names, attacher), context, stack);
        }
        let reads_perf_maps =
            |known: &RuntimeInstance| known.language.reads_perf_maps || known.is_unsupported;
        let first_user = stack.frames.len() - stack.user.len();
        if context.process.runtimes.instances.iter().all(reads_perf_maps) {
            for (frame, user) in stack.frames[first_user..].iter_mut().zip(&stack.user) {
                if matches!(frame.0.source, Source::Opaque(_))
                    && let Some(named) =
                        self.perf_maps.frame(user.address, sample.header, context, &mut stack.script_code)
                {
                    *frame = named;
                }
            }
        }
        if !self.added.is_empty() || self.is_hidden.contains(&true) {
            self.apply(first_user, &mut stack.frames);
        }
    }

    fn place_runtimes(
        &mut self,
        sample: &RawSample<'_>,
        (names, attacher): (&mut ScriptNames, &mut Attacher),
        context: &mut SampleContext<'_>,
        stack: &mut Stack,
    ) {
        let (header, memory) = (sample.header, context.memory());
        let native_end = match stack.truncation {
            None => NativeEnd::Whole,
            Some(Truncation::NullReturn) => NativeEnd::NullReturn,
            Some(_) => NativeEnd::Truncated,
        };
        let mut script_truncation = None;
        std::mem::swap(&mut self.placement.codes, &mut stack.script_code);
        for index in 0..context.process.runtimes.instances.len() {
            let runtimes = &context.process.runtimes;
            let known = &runtimes.instances[index];
            self.view_native_frames(known, &context.locator.anonymous, stack);
            if known.is_unsupported || self.may_be_unloaded(index, runtimes) {
                continue;
            }
            let (language, instance) = (known.language, Arc::clone(&known.instance));
            let walked = self.walked(index, runtimes, sample, &stack.resumed);
            let script = walked.as_ref().map(|RuntimeFrames { result, frames }| ScriptStack {
                frames,
                outcome: result.outcome.into(),
                flags: result.flags.into(),
                is_from_probes: result.layout_id == PROBED_LAYOUT_ID,
            });
            let (time, process_key) = (header.time, header.process_key);
            let stacks = Stacks { native: &self.view, native_end, script, time, process_key };
            let (space, budget) = (&context.process.space, &mut context.process.runtimes.budget);
            self.placement.begin_runtime();
            let finding = instance.place(
                &stacks,
                &mut PlacingContext { names, space, budget, memory, time },
                &mut self.placement,
            );

            self.take_placement(index, header, context);
            if finding.is_coroutine {
                stack.truncation = None;
            }
            let truncation = judge(index, script, &finding, header, attacher, context);
            script_truncation =
                script_truncation.or(truncation.map(|truncation| Truncation::Script(language, truncation)));
        }
        std::mem::swap(&mut self.placement.codes, &mut stack.script_code);
        stack.truncation = script_truncation.or(stack.truncation);
    }

    /// Fills `view` with the native frames as one runtime sees them.
    fn view_native_frames(&mut self, known: &RuntimeInstance, anonymous: &Rc<Code>, stack: &Stack) {
        let frames = stack.frames[stack.frames.len() - stack.user.len()..].iter().zip(&stack.user);
        self.view.clear();
        self.view.extend(frames.map(|(frame, user)| {
            let origin = match frame.0.source {
                _ if known.holds(frame, user.address) => Origin::Runtime(frame.1),
                Source::Executable(_) => Origin::OtherFile,
                _ if Rc::ptr_eq(&frame.0, anonymous) => Origin::Anonymous,
                _ => Origin::UnknownFile,
            };
            NativeFrame { address: user.address, stack_pointer: user.stack_pointer, origin }
        }));
    }

    /// Nothing reports that a library was unloaded, and the configuration of an unloaded copy may lead to the
    /// threads of its successor. So of several copies, only those count that are on the native stack.
    fn may_be_unloaded(&self, index: usize, runtimes: &Runtimes) -> bool {
        runtimes.has_copies_of(runtimes.instances[index].language)
            && !self.view.iter().any(|frame| matches!(frame.origin, Origin::Runtime(_)))
    }

    fn walked<'a>(
        &self,
        index: usize,
        runtimes: &Runtimes,
        sample: &RawSample<'a>,
        resumed: &'a ScriptWalk,
    ) -> Option<RuntimeFrames<'a>> {
        let find = |results: &[ScriptResult], frames: &'a [Vec<ScriptFrame>]| {
            let is_own = |result: &ScriptResult| {
                u32::from(result.outcome) >= SCRIPT_WHOLE
                    && runtimes.walked_for(result, self.probed) == Some(index)
            };
            let position = results.iter().position(is_own)?;
            Some(RuntimeFrames { result: results[position], frames: Cow::Borrowed(&frames[position][..]) })
        };
        match (find(&sample.header.scripts, sample.script_frames), find(&resumed.results, &resumed.frames)) {
            (Some(mut first), Some(later)) => {
                first.frames.to_mut().extend_from_slice(&later.frames);
                Some(first)
            }
            (first, later) => first.or(later),
        }
    }

    /// Moves what the runtime with this index has placed to `added` and `is_hidden`.
    fn take_placement(&mut self, index: usize, header: &SampleHeader, context: &mut SampleContext<'_>) {
        let known = &context.process.runtimes.instances[index];
        let (kind, file) = (known.language.frame_kind, Rc::clone(&known.code));
        let script = self.scripts.entry(kind).or_insert_with(|| Code::new(Source::Script(kind)));
        let mut label = |&Label { name, is_script, is_internal }: &Label| {
            let kind = if is_script { kind } else { FrameKind::Native };
            let new =
                || if is_internal { Code::new(Source::Internal(name)) } else { Code::label(kind, name) };
            (Rc::clone(self.labels.entry((name, kind)).or_insert_with(new)), 0)
        };
        let Placement { added, hidden, codes, .. } = &mut self.placement;
        hidden.iter().for_each(|&native| self.is_hidden[native] = true);
        self.added.extend(added.iter().map(|&(caller, shown)| {
            let frame = match shown {
                Shown::Script(line) => (Rc::clone(script), ScriptAddress::from(line).pack()),
                Shown::Label(own) => label(own),
                Shown::InRuntime(address) => (Rc::clone(&file), address),
                Shown::Nameless(address, own) => {
                    self.perf_maps.frame(address, header, context, codes).unwrap_or_else(|| label(own))
                }
            };
            (caller, frame)
        }));
    }

    /// Rebuilds the frames from `first_user` on.
    fn apply(&mut self, first_user: usize, frames: &mut Vec<RawFrame>) {
        self.native.extend(frames.drain(first_user..));
        self.added.sort_by_key(|&(caller, _)| caller);
        let mut added = self.added.drain(..).peekable();
        for (index, (native, is_hidden)) in self.native.drain(..).zip(&self.is_hidden).enumerate() {
            frames.extend(
                std::iter::from_fn(|| added.next_if(|&(caller, _)| caller == index)).map(|(_, frame)| frame),
            );
            frames.extend((!is_hidden).then_some(native));
        }
        frames.extend(added.map(|(_, frame)| frame));
    }
}

/// Says why a runtime's frames are incomplete, and attaches to it if they may be missing.
fn judge(
    index: usize,
    script: Option<ScriptStack<'_>>,
    &Finding { activity, truncation, .. }: &Finding,
    header: &SampleHeader,
    attacher: &mut Attacher,
    context: &mut SampleContext<'_>,
) -> Option<ScriptTruncation> {
    let instances = &mut context.process.runtimes.instances;
    let has_room =
        instances[..index].iter().filter(|known| known.layout_id() != 0).count() < MAX_RUNTIMES as usize;
    let known = &mut instances[index];
    match script {
        Some(script) if script.is_from_probes => return truncation,
        Some(script) if !script.frames.is_empty() => {
            known.note_walk();
            return truncation;
        }
        // Otherwise the configuration may be another process's, and lead to something that only looks like a thread.
        Some(_) if truncation.is_none() && known.is_proven => return None,
        _ => {}
    }
    let has_config =
        known.layout_id() != 0 && header.scripts.iter().any(|result| result.layout_id == known.layout_id());
    if activity >= Activity::MayRunScripts || (activity == Activity::Inside && !has_config) {
        attacher.attach(index, activity, header, context);
    }
    let is_proven = context.process.runtimes.instances[index].is_proven;
    let lacks_frames =
        activity == Activity::RunsScripts || (activity == Activity::MayRunScripts && is_proven);
    let reason = match has_config {
        true => ScriptTruncation::UnreadableStack,
        false if has_room => ScriptTruncation::NotAttached,
        false => ScriptTruncation::TooManyRuntimes,
    };
    lacks_frames.then_some(reason).or(truncation)
}
