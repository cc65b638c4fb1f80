//! Puts Java and JavaScript frames in the place of the native frames that they ran in.

use std::rc::Rc;
use std::sync::Arc;

use stacktap_ebpf::RawSample;
use stacktap_ebpf::shared::{
    self as packed, ANCHOR_BY_FRAME_POINTER, ANCHOR_SHIFT, NO_POSITION, SampleHeader, ScriptFrame,
};
use stacktap_model::FrameKind;
use stacktap_runtimes::{CodeKind, Language, MachineCode, ScriptCode};

use crate::attachment::Hosted;
use crate::code::{Code, RawFrame, ScriptAddress, Source};
use crate::cut::ScriptCut;
use crate::interval::Interval;
use crate::perf_maps::PerfMaps;
use crate::script_names::ScriptNames;
use crate::unwinder::{Stack, Walked};
use crate::v8_code::{Sighting, V8Code};

pub struct JitFrames {
    pub v8_code: V8Code,
    java: Rc<Code>,
    javascript: Rc<Code>,
    regular_expression: Rc<Code>,
    nameless: Rc<Code>,
    /// For the sample at hand, leaf first.
    native: Vec<RawFrame>,
}

/// One sample's merge.
pub struct Merge<'a, 'w> {
    pub header: &'a SampleHeader,
    pub hosted: &'a mut Hosted,
    pub walked: &'a mut Walked<'w>,
    pub names: &'a mut ScriptNames,
    pub perf_maps: &'a PerfMaps,
    pub interval: &'a mut Interval,
    pub unknown: &'a Arc<ScriptCode>,
    pub cut: Option<ScriptCut>,
}

impl Merge<'_, '_> {
    fn push(&mut self, source: &Rc<Code>, code: &Arc<ScriptCode>, line: u32, out: &mut Vec<RawFrame>) {
        let index = self.interval.script_index(code);
        out.push((Rc::clone(source), ScriptAddress { name_of: index, file_of: index, line }.pack()));
    }

    /// The code behind a key, with its `base` and its `identity`.
    fn named(&mut self, key: u64) -> (Arc<ScriptCode>, u32, u64) {
        let known =
            self.names.get(key).and_then(|entry| Some((entry.code.clone()?, entry.base, entry.identity)));
        known.unwrap_or_else(|| {
            self.cut = Some(ScriptCut::UnreadableCode);
            (Arc::clone(self.unknown), 0, 0)
        })
    }
}

/// Takes the script frames that stand for the native frame with this anchor.
fn take_anchored<'a>(frames: &mut &'a [ScriptFrame], anchor: u32) -> &'a [ScriptFrame] {
    let has_anchor = |frame: &&ScriptFrame| frame.flags >> ANCHOR_SHIFT == anchor;
    // Beyond a miss, the kernel side has also followed frames that the native walk knows better.
    let skipped = match anchor & ANCHOR_BY_FRAME_POINTER {
        0 => 0,
        _ => frames.iter().position(|frame| has_anchor(&frame)).unwrap_or(0),
    };
    let rest = &frames[skipped..];
    let (own, rest) = rest.split_at(rest.iter().take_while(has_anchor).count());
    *frames = rest;
    own
}

impl JitFrames {
    pub fn new() -> Self {
        Self {
            v8_code: V8Code::default(),
            java: Code::new(Source::Script(FrameKind::Java)),
            javascript: Code::new(Source::Script(FrameKind::JavaScript)),
            regular_expression: Code::new(Source::Label(FrameKind::JavaScript, "[regular expression]")),
            nameless: Code::new(Source::Label(FrameKind::Native, "[compiled code]")),
            native: Vec::new(),
        }
    }

    pub fn merge(&mut self, sample: &RawSample<'_>, merge: &mut Merge<'_, '_>, stack: &mut Stack) {
        let mut native = std::mem::take(&mut self.native);
        native.extend(stack.frames.drain(stack.frames.len() - stack.user_addresses.len()..));
        // A recipe for another runtime may have been tried on this process.
        let is_own = sample.header.layout_id == merge.hosted.interpreter.layout_id();
        let (mut frames, mut later) =
            (if is_own { sample.script_frames } else { &[] }, &*stack.resumed.frames);
        let (is_java, out) = (merge.hosted.interpreter.language() == Language::Java, &mut stack.frames);
        for (index, (frame, &address)) in native.drain(..).zip(&stack.user_addresses).enumerate() {
            let frame_pointer =
                index.checked_sub(sample.user_frames.len()).and_then(|index| stack.frame_pointers[index]);
            if is_java {
                let walked = if index < sample.user_frames.len() { &mut frames } else { &mut later };
                match take_anchored(walked, index as u32) {
                    [own] => self.add_java(own, merge, out),
                    _ => out.push(frame),
                }
                continue;
            }
            let in_words =
                |pointer: u64| ANCHOR_BY_FRAME_POINTER | ((pointer / 8) as u32 % ANCHOR_BY_FRAME_POINTER);
            let walked = if stack.resumed.frames.is_empty() { &mut frames } else { &mut later };
            let own = take_anchored(walked, frame_pointer.map_or(index as u32, in_words));
            let is_in_v8 = is_anonymous(&frame, address) || merge.hosted.is_builtin(&frame);
            match own {
                [hint @ .., own] if is_in_v8 => {
                    self.add_javascript((frame, address), own, hint.first(), merge, out)
                }
                _ => {
                    merge.cut = merge.cut.or(is_in_v8.then_some(ScriptCut::UnreadableStack));
                    out.push(frame);
                }
            }
        }
        self.native = native;
    }

    fn add_java(&self, frame: &ScriptFrame, merge: &mut Merge<'_, '_>, out: &mut Vec<RawFrame>) {
        let (code, base, _) = merge.named(frame.key);
        match &code.compiled {
            None => merge.push(&self.java, &code, code.lines.at(frame.position), out),
            Some(compiled) => compiled
                .frames(frame.position.checked_sub(base))
                .for_each(|(function, line)| merge.push(&self.java, function, line, out)),
        }
    }

    fn code_at(
        &mut self,
        address: u64,
        frame: &ScriptFrame,
        seen: Sighting,
        merge: &mut Merge<'_, '_>,
    ) -> Option<Rc<MachineCode>> {
        let seen = Sighting { address, check: (frame.position >> packed::CODE_CHECK_SHIFT) as u8, ..seen };
        self.v8_code.find(seen, merge.header, merge.hosted, merge.walked)
    }

    /// `own` has the function of the frame that the frame pointer leads to. A leaf may be other code,
    /// with no frame of its own, which returns to that function at the address in `hint`.
    fn add_javascript(
        &mut self,
        (native, mut address): (RawFrame, u64),
        own: &ScriptFrame,
        hint: Option<&ScriptFrame>,
        merge: &mut Merge<'_, '_>,
        out: &mut Vec<RawFrame>,
    ) {
        if own.flags & packed::SCRIPT_IS_MOVING != 0 {
            merge.cut = Some(ScriptCut::UnreadableCode);
        }
        let function = (own.key != 0).then(|| merge.named(own.key));
        let seen = Sighting {
            function: function.as_ref().map(|&(.., identity)| identity),
            is_leaf: hint.is_some(),
            ..Sighting::default()
        };
        let is_own = |code: &Rc<MachineCode>| seen.function.is_some_and(|function| code.belongs_to(function));

        let is_generated = is_anonymous(&native, address);
        let mut code = is_generated.then(|| self.code_at(address, own, seen, merge)).flatten();
        if !code.as_ref().is_some_and(is_own) {
            // Otherwise it is the interpreter's frame, or code that is gone, and the function stands for it.
            let other = code.take();
            let is_gone =
                is_generated && other.as_ref().is_none_or(|code| matches!(code.kind, CodeKind::Unknown));
            let is_shown = function.is_none() || (seen.is_leaf && !is_gone);
            match is_generated {
                _ if !is_shown => {}
                true => self.add_code(other.as_deref(), address, merge, out),
                false => out.push(native),
            }
            if let Some(hint) = hint.filter(|_| function.is_some()) {
                (address, code) = (hint.key, self.code_at(hint.key, hint, seen, merge).filter(is_own));
            }
        }
        let Some((function, ..)) = &function else { return };
        let position = match code.as_deref() {
            Some(code @ MachineCode { kind: CodeKind::Optimised(_), .. }) => {
                return self.add_code(Some(code), address, merge, out);
            }
            Some(MachineCode { kind: CodeKind::Baseline(offsets), addresses, .. }) => {
                offsets.at((address - addresses.start) as u32).wrapping_sub(1)
            }
            _ => own.position & NO_POSITION,
        };
        merge.push(&self.javascript, function, function.lines.at(position), out);
    }

    /// What the code itself says of an address.
    fn add_code(
        &self,
        code: Option<&MachineCode>,
        address: u64,
        merge: &mut Merge<'_, '_>,
        out: &mut Vec<RawFrame>,
    ) {
        match code.map(|code| (&code.kind, (address - code.addresses.start) as u32)) {
            Some((CodeKind::Optimised(compiled), offset)) => {
                compiled
                    .frames(Some(offset))
                    .for_each(|(function, line)| merge.push(&self.javascript, function, line, out));
            }
            Some((CodeKind::RegularExpression, _)) => out.push((Rc::clone(&self.regular_expression), 0)),
            Some((&CodeKind::Builtins(bias), _)) => {
                out.push((Rc::clone(&merge.hosted.code), address.wrapping_add(bias)))
            }
            _ => {
                let named = merge.perf_maps.frame(address, merge.header, merge.walked, merge.interval);
                out.push(named.unwrap_or_else(|| (Rc::clone(&self.nameless), 0)));
            }
        }
    }
}

pub fn is_anonymous((code, in_file): &RawFrame, address: u64) -> bool {
    matches!(code.source, Source::Opaque(_)) && *in_file == address
}
