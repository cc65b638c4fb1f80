//! Puts a sample's script frames among its native ones.

mod innermost_call;
mod second_runtime;

use std::rc::Rc;
use std::sync::Arc;

use stacktap_ebpf::shared::{self as packed, SampleHeader, ScriptFrame};
use stacktap_ebpf::{KeySet, RawSample, TableStore};
use stacktap_model::FrameKind;
use stacktap_runtimes::{Evidence, Language, LiveMemory, Role, ScriptCode, Slot, Step, interleave};

use crate::attachment::{Attacher, Hosted};
use crate::code::{Code, RawFrame, ScriptAddress, Source};
use crate::cut::{Cut, ScriptCut};
use crate::interval::Interval;
use crate::jit_frames::{JitFrames, Merge, is_anonymous};
use crate::jvm::Jvm;
use crate::perf_maps::PerfMaps;
use crate::script_names::ScriptNames;
use crate::unwinder::{Stack, Unwinder, Walked};

pub const JIT_FRAME: &str = "[jit]";
const GC_FRAME: &str = "(garbage collection)";

pub struct Scripts {
    pub names: ScriptNames,
    pub attacher: Attacher,
    pub jit_frames: JitFrames,
    perf_maps: PerfMaps,
    python: Rc<Code>,
    ruby: Rc<Code>,
    jit: Rc<Code>,
    gc: Rc<Code>,
    unknown: Arc<ScriptCode>,
    /// Of the sample at hand, leaf first.
    native: Vec<RawFrame>,
    // The rest is for that sample too, root first.
    roles: Vec<(Role, u64)>,
    steps: Vec<Step>,
    /// `None` for a step that is not shown.
    addresses: Vec<Option<ScriptAddress>>,
    slots: Vec<Slot>,
}

impl Scripts {
    pub fn new(described: KeySet, options: &stacktap_runtimes::Options) -> Self {
        let (native, roles, steps, addresses, slots) = Default::default();
        Self {
            names: ScriptNames::new(described),
            attacher: Attacher::default(),
            jit_frames: JitFrames::new(),
            perf_maps: PerfMaps::new(options.perf_maps),
            python: Code::new(Source::Script(FrameKind::Python)),
            ruby: Code::new(Source::Script(FrameKind::Ruby)),
            jit: Code::new(Source::Label(FrameKind::Native, JIT_FRAME)),
            gc: Code::new(Source::Label(FrameKind::Ruby, GC_FRAME)),
            unknown: Arc::new(ScriptCode { name: "[unknown]".into(), ..ScriptCode::default() }),
            native,
            roles,
            steps,
            addresses,
            slots,
        }
    }

    /// Reads the code that is new in a sample, if its interpreter is known. The process may be about
    /// to end, so this is worth trying before the native frames are placed, and again after.
    pub fn learn(&mut self, sample: &RawSample<'_>, walked: &mut Walked<'_>, unwinder: &mut Unwinder) {
        if sample.script_frames.is_empty() {
            return;
        }
        unwinder.seek_interpreter(walked);
        let (header, clock) = (sample.header, walked.timeline.clock);
        let is_due =
            |hosted: &&Hosted| is_walked(header, hosted) && self.names.has_news(sample.script_frames);
        let Some(mut hosted) = walked.process.hosted.as_ref().filter(is_due).cloned() else { return };
        let (live, known) = (LiveMemory { pid: header.pid, tid: header.tid }, hosted.clone());
        hosted.read(header.time, clock, || {
            self.names
                .learn(sample.script_frames, &known, live, |address| unwinder.function_at(address, walked));
        });
        self.attacher.share_names(&mut hosted, header, walked.tables);
        if let Some(present) = walked.process.hosted.as_mut().filter(|present| present.bias == hosted.bias) {
            *present = hosted;
        }
    }

    pub fn merge(
        &mut self,
        sample: &RawSample<'_>,
        walked: &mut Walked<'_>,
        interval: &mut Interval,
        stack: &mut Stack,
    ) {
        let language = walked.process.hosted.as_ref().map(|hosted| hosted.interpreter.language());
        let is_unknown_jvm = matches!(walked.process.hosted, Some(Hosted { jvm: Jvm::Unsupported, .. }));
        if language.is_none_or(|language| language == Language::Python) || is_unknown_jvm {
            self.perf_maps.name_all(sample.header, walked, interval, stack);
        }
        let Some(mut hosted) = walked.process.hosted.take_if(|_| !is_unknown_jvm) else { return };
        let (language, other) = (hosted.interpreter.language(), second_runtime::on(stack, &hosted));
        let cut = match language.is_compiled() {
            true => self.merge_compiled(sample, &mut hosted, walked, interval, stack),
            false => self.merge_interpreted(sample, &mut hosted, walked, interval, stack),
        };
        let other = other.map(|language| Cut::Script(language, ScriptCut::SecondRuntime));
        stack.cut = other.or(cut.map(|cut| Cut::Script(language, cut))).or(stack.cut);
        walked.process.hosted = Some(hosted);
    }

    fn merge_compiled(
        &mut self,
        sample: &RawSample<'_>,
        hosted: &mut Hosted,
        walked: &mut Walked<'_>,
        interval: &mut Interval,
        stack: &mut Stack,
    ) -> Option<ScriptCut> {
        let (header, clock) = (sample.header, walked.timeline.clock);
        if hosted.interpreter.language() == Language::JavaScript && !is_walked(header, hosted) {
            if !stack.user_addresses.is_empty() {
                self.attacher.attach(hosted, header, false, clock.now(), walked.tables);
            }
            let mut frames = stack.frames.iter().rev().zip(stack.user_addresses.iter().rev());
            let has_javascript =
                frames.any(|(frame, &address)| is_anonymous(frame, address) || hosted.is_builtin(frame));
            return has_javascript.then_some(ScriptCut::NotAttached);
        }
        if is_walked(header, hosted) {
            hosted.note_walk();
        }
        stack.resumed.descriptions.drain(..).for_each(|description| self.names.receive(description));
        if self.names.has_news(&stack.resumed.frames) {
            let (live, known) = (LiveMemory { pid: header.pid, tid: header.tid }, hosted.clone());
            hosted
                .read(header.time, clock, || self.names.learn(&stack.resumed.frames, &known, live, |_| None));
        }
        let Self { names, perf_maps, unknown, .. } = self;
        let mut merge = Merge { header, hosted, walked, names, perf_maps, interval, unknown, cut: None };
        self.jit_frames.merge(sample, &mut merge, stack);
        merge.cut.filter(|_| stack.cut.is_none())
    }

    fn merge_interpreted(
        &mut self,
        sample: &RawSample<'_>,
        hosted: &mut Hosted,
        walked: &mut Walked<'_>,
        interval: &mut Interval,
        stack: &mut Stack,
    ) -> Option<ScriptCut> {
        let is_walked = is_walked(sample.header, hosted);
        let is_probed = is_walked && sample.header.layout_id == packed::PROBED_LAYOUT_ID;
        let frames = if is_walked { sample.script_frames } else { &[] };
        let knows_eval_loop = self.find_roles(frames, hosted, stack);

        let language = hosted.interpreter.language();
        if is_probed && !self.may_trust_probes(sample, walked, stack) {
            Some(ScriptCut::NoRoot)
        } else if is_walked {
            // A fiber's first function has no caller.
            if language == Language::Ruby
                && self.roles.first().is_some_and(|&(role, _)| role == Role::Interpreter)
            {
                stack.cut.take_if(|cut| *cut == Cut::NullReturn);
            }
            let cut = self.add_frames(sample, hosted, walked.tables, interval, stack);
            if !frames.is_empty() {
                hosted.note_walk();
            } else if !is_probed && (cut.is_some() || !hosted.is_proven) {
                // The recipe may be another process's, and lead to something that only looks like a thread.
                return self.attach(sample, hosted, walked, knows_eval_loop).or(cut);
            }
            cut
        } else {
            self.attach(sample, hosted, walked, knows_eval_loop)
        }
    }

    /// The probes see no switch of stacks, and no call that an exception in C code has skipped.
    fn may_trust_probes(&self, sample: &RawSample<'_>, walked: &Walked<'_>, stack: &Stack) -> bool {
        let segments =
            sample.script_frames.iter().filter(|frame| frame.flags & packed::SCRIPT_ENTRY != 0).count();
        let evals = self.roles.iter().filter(|(role, _)| *role == Role::Eval).count();
        let least =
            if sample.header.script_outcome == packed::SCRIPT_WHOLE { evals.saturating_sub(1) } else { 0 };
        let mut paths =
            walked.process.space.regions().iter().filter_map(|region| Some(&region.file.as_ref()?.mmap.path));
        let has_greenlets = paths.any(|path| {
            path.rsplit(|&byte| byte == b'/').next().is_some_and(|name| name.starts_with(b"_greenlet"))
        });
        !has_greenlets && (stack.cut.is_some() || (least..=evals).contains(&segments))
    }

    /// Says whether the eval loop is known. Also gives compiled Ruby one name, in place of its many addresses.
    fn find_roles(&mut self, frames: &[ScriptFrame], hosted: &Hosted, stack: &mut Stack) -> bool {
        self.roles.clear();
        let is_ruby = hosted.interpreter.language() == Language::Ruby;
        for (frame, &address) in stack.frames.iter_mut().rev().zip(stack.user_addresses.iter().rev()) {
            let is_called_by_ruby =
                is_ruby && matches!(self.roles.last(), Some((Role::Interpreter | Role::Jit, _)));
            let role = if Rc::ptr_eq(&frame.0, &hosted.code) {
                Role::Interpreter
            } else if is_called_by_ruby && is_anonymous(frame, address) {
                *frame = (Rc::clone(&self.jit), 0);
                Role::Jit
            } else if matches!(frame.0.source, Source::Executable(_)) {
                Role::Foreign
            } else {
                Role::Generated
            };
            self.roles.push((role, address));
        }
        if is_ruby && !hosted.interpreter.knows_eval_loop() {
            let mut labels = frames.iter().filter_map(|frame| Some(self.names.get(frame.key)?.eval_label));
            labels.find(|&label| label != 0).inspect(|&label| hosted.interpreter.learn_eval_loop(label));
        }
        hosted.interpreter.assign_roles(&mut self.roles, hosted.bias, !frames.is_empty())
    }

    /// Says whether the sample ought to have had script frames.
    fn attach(
        &mut self,
        sample: &RawSample<'_>,
        hosted: &mut Hosted,
        walked: &mut Walked<'_>,
        knows_eval_loop: bool,
    ) -> Option<ScriptCut> {
        let has = |wanted: &[Role]| self.roles.iter().any(|(role, _)| wanted.contains(role));
        let (is_inside, is_in_eval) = (has(&[Role::Interpreter]), has(&[Role::Eval, Role::InnerEval]));
        let may_be_in_eval = is_in_eval || (is_inside && !knows_eval_loop);
        // An interpreter also has threads of its own, which run no script.
        if may_be_in_eval || (is_inside && sample.header.layout_id != hosted.interpreter.layout_id()) {
            self.attacher.attach(
                hosted,
                sample.header,
                is_in_eval,
                walked.timeline.clock.now(),
                walked.tables,
            );
        }
        let has_recipe = sample.header.layout_id == hosted.interpreter.layout_id();
        let cut = if has_recipe { ScriptCut::UnreadableStack } else { ScriptCut::NotAttached };
        (is_in_eval || (may_be_in_eval && hosted.is_proven)).then_some(cut)
    }

    fn add_frames(
        &mut self,
        sample: &RawSample<'_>,
        hosted: &Hosted,
        tables: &mut TableStore,
        interval: &mut Interval,
        stack: &mut Stack,
    ) -> Option<ScriptCut> {
        let header = sample.header;
        let is_named = self.place_frames(sample.script_frames, hosted, interval);
        self.slots.clear();
        self.native.extend(stack.frames.drain(stack.frames.len() - self.roles.len()..));
        let count = |wanted| self.roles.iter().filter(|&&(role, _)| role == wanted).count();
        let is_in_doubt = count(Role::Generated) > 0
            || count(Role::Eval) > self.steps.iter().filter(|step| step.is_entry).count();
        let evidence = Evidence {
            is_native_whole: stack.cut.is_none(),
            is_script_whole: header.script_outcome == packed::SCRIPT_WHOLE,
            runs_last_segment: (sample.script_frames.first().filter(|_| is_in_doubt))
                .and_then(|leaf| innermost_call::runs_last_segment(leaf, &self.native, &self.roles, tables)),
            is_ruby: hosted.interpreter.language() == Language::Ruby,
        };
        let fits = interleave(&self.roles, &self.steps, evidence, &mut self.slots);

        // The collector is the last stretch of the interpreter's own code.
        let is_own =
            |slot: &Slot| matches!(slot, &Slot::Native(index) if self.roles[index].0 == Role::Interpreter);
        let last_own = header
            .has(packed::FLAG_COLLECTING_GARBAGE)
            .then(|| self.slots.iter().rposition(is_own))
            .flatten();
        let gc_start = last_own.map(|last| {
            self.slots[..last].iter().rposition(|slot| !is_own(slot)).map_or(0, |other| other + 1)
        });

        let source =
            if hosted.interpreter.language() == Language::Python { &self.python } else { &self.ruby };
        for (position, slot) in self.slots.iter().enumerate().rev() {
            stack.frames.extend(match *slot {
                Slot::Native(index) => Some(self.native[self.roles.len() - 1 - index].clone()),
                Slot::Script(index) => {
                    self.addresses[index].map(|address| (Rc::clone(source), address.pack()))
                }
            });
            if gc_start == Some(position) {
                stack.frames.push((Rc::clone(&self.gc), 0));
            }
        }
        // The frames hold their files open.
        self.native.clear();
        match header.script_outcome {
            packed::SCRIPT_TOO_DEEP => Some(ScriptCut::TooDeep),
            packed::SCRIPT_NO_ROOT => Some(ScriptCut::NoRoot),
            packed::SCRIPT_WHOLE if !fits && evidence.is_native_whole => Some(ScriptCut::Misfit),
            packed::SCRIPT_WHOLE => (!is_named).then_some(ScriptCut::UnreadableCode),
            _ => Some(ScriptCut::UnreadableStack),
        }
    }

    /// Fills `steps` and `addresses`. Says whether every frame has a name.
    fn place_frames(&mut self, frames: &[ScriptFrame], hosted: &Hosted, interval: &mut Interval) -> bool {
        self.steps.clear();
        self.addresses.clear();
        let (mut is_named, mut caller, mut is_in_built_in) = (true, None::<ScriptAddress>, false);
        for frame in frames.iter().rev() {
            let has = |flag| frame.flags & flag != 0;
            let mut step = Step {
                is_entry: has(packed::SCRIPT_ENTRY),
                is_c_method: has(packed::SCRIPT_C_METHOD),
                c_function: None,
            };
            let address = (frame.key != 0).then(|| {
                let entry = self.names.get(frame.key);
                step.c_function = entry.map(|entry| entry.c_function.clone());
                let known = entry.and_then(|entry| Some((entry.code.as_ref()?, entry.base)));
                is_named &= known.is_some();
                let (code, base) = known.unwrap_or((&self.unknown, 0));
                let (index, is_built_in) =
                    (interval.script_index(code), known.is_some() && code.file.is_empty());
                let own = ScriptAddress {
                    name_of: index,
                    file_of: index,
                    line: code.lines.at(frame.position.wrapping_sub(base)),
                };

                let is_folded = is_in_built_in && is_built_in && hosted.interpreter.folds_built_in_frames();
                is_in_built_in = is_built_in && (is_in_built_in || !step.is_c_method);
                if has(packed::SCRIPT_RESCUE)
                    && hosted.interpreter.folds_rescue_frames()
                    && let Some(Some(method)) = self.addresses.iter_mut().rfind(|address| address.is_some())
                {
                    method.line = if is_built_in { method.line } else { own.line };
                    caller = Some(*method);
                    return None;
                }
                // As in Ruby's own backtraces, a built-in method has the place of its call.
                let address = caller
                    .filter(|_| is_built_in)
                    .map_or(own, |caller| ScriptAddress { name_of: index, ..caller });
                caller = Some(address);
                (!is_folded).then_some(address)
            });
            self.steps.push(step);
            self.addresses.push(address.flatten());
        }

        // Compiled code does not keep its frame's position up to date between calls.
        if self.roles.last().is_some_and(|&(role, _)| role == Role::Jit)
            && self.steps.last().is_some_and(|leaf| !leaf.is_c_method)
            && let Some(Some(leaf)) = self.addresses.last_mut()
        {
            leaf.line = 0;
        }
        is_named
    }
}

/// Whether the kernel side has walked the sample's script stack as one of this interpreter.
fn is_walked(header: &SampleHeader, hosted: &Hosted) -> bool {
    let is_probed =
        header.layout_id == packed::PROBED_LAYOUT_ID && hosted.interpreter.language() == Language::Python;
    (is_probed || header.layout_id == hosted.interpreter.layout_id())
        && header.script_outcome >= packed::SCRIPT_WHOLE
}
