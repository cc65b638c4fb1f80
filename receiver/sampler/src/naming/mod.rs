//! Turns a batch of raw stacks into a profile.

mod requests;
mod sites;
mod tags;

use std::sync::Arc;

use stacktap_binary::{KernelSymbols, Symbolizer};
use stacktap_model::{Event, Frame, FrameKind, Function, Line, Measure, Profile, Stacks};
use stacktap_runtimes::{LANGUAGES, Language, ScriptCode};

use self::requests::without_allocators;
use self::sites::Sites;
use crate::aggregate::Batch;
use crate::files::{ScriptAddress, Source};
use crate::processes::Owner;

/// A profile whose resources have only their labels. Each has its owner.
pub struct Unattributed {
    pub profile: Profile,
    pub owners: Vec<Owner>,
}

pub struct Namer {
    pub symbolizer: Symbolizer,
    pub kernel: KernelSymbols,
    pub events: Vec<Event>,
    pub hides_interpreter_frames: bool,
    pub sites: Sites,
}

impl Namer {
    pub fn profile(&mut self, mut batch: Batch) -> Unattributed {
        let (frames, frame_of_location) = self.frames(&batch);
        self.symbolizer.evict();
        if self.hides_interpreter_frames && !batch.scripts.is_empty() {
            batch.stacks =
                without_internal_frames(&batch, |location| &frames[frame_of_location[location] as usize]);
        }
        if self.events.iter().any(|event| !matches!(event.measure, Measure::Ticks { .. })) {
            batch.stacks = without_tracing(&batch, &self.events, |location| {
                &frames[frame_of_location[location] as usize]
            });
        }
        if !batch.requests.is_empty() {
            let frame_at = |location: usize| &frames[frame_of_location[location] as usize];
            batch.stacks = without_allocators(&batch, self.hides_interpreter_frames, frame_at);
        }
        batch.stacks.renumber(|location| frame_of_location[location as usize]);

        let mut profile = Profile {
            start_unix_nanos: batch.unix_nanos.start,
            duration_nanos: batch.unix_nanos.end - batch.unix_nanos.start,
            events: self.events.clone(),
            resources: Vec::new(),
            threads: batch.threads,
            frames,
            stacks: batch.stacks,
            links: batch.links,
            samples: batch.samples,
        };
        self.sites.add_readings(&mut profile, batch.number, batch.readings, &batch.lasting_sites);
        let owners = tags::apply(&mut profile, batch.owners, &batch.tags);
        Unattributed { profile, owners }
    }

    /// Names each file's addresses together and in order. Also gives each location's frame.
    fn frames(&mut self, batch: &Batch) -> (Vec<Frame>, Vec<u32>) {
        let Batch { sources, locations, scripts, .. } = batch;
        let mut order: Vec<_> = (0..locations.len() as u32).collect();
        order.sort_unstable_by_key(|&index| locations[index as usize]);
        let source_of = |index: u32| &sources[locations[index as usize].0 as usize];
        let groups = order.chunk_by(|&a, &b| std::ptr::eq(source_of(a), source_of(b)));

        let (mut frames, mut frame_of_location) =
            (Vec::with_capacity(locations.len()), vec![0; locations.len()]);
        for group in groups {
            for (&location, frame) in group.iter().zip(frames.len() as u32..) {
                frame_of_location[location as usize] = frame;
            }
            let addresses: Vec<_> = group.iter().map(|&index| locations[index as usize].1).collect();
            match source_of(group[0]) {
                Source::Kernel => frames.extend(self.kernel.frames(&addresses)),
                Source::Executable(executable) => {
                    frames.extend(self.symbolizer.frames(executable, &addresses))
                }
                Source::Opaque(name) => frames.extend(addresses.iter().map(|&address| Frame {
                    address,
                    ..Frame::named(FrameKind::Native, format!("{name}+{address:#x}"))
                })),
                Source::Script(kind) => frames.extend(script_frames(*kind, scripts, &addresses)),
                Source::Label(kind, name) => frames.push(Frame::named(*kind, &**name)),
                Source::Internal(name) => frames.push(Frame::named(FrameKind::Native, *name)),
            }
        }
        (frames, frame_of_location)
    }
}

/// The addresses are in order, so the lines of one function are neighbours.
fn script_frames(kind: FrameKind, scripts: &[Arc<ScriptCode>], addresses: &[u64]) -> Vec<Frame> {
    let addresses: Vec<_> = addresses.iter().copied().map(ScriptAddress::unpack).collect();
    let mut frames = Vec::with_capacity(addresses.len());
    for lines in addresses.chunk_by(|a, b| (a.name_of, a.file_of) == (b.name_of, b.file_of)) {
        let (name, file) = (
            scripts[lines[0].name_of as usize].name.clone(),
            scripts[lines[0].file_of as usize].file.clone(),
        );
        let function = Arc::new(Function { name, file, ..Function::default() });
        frames.extend(lines.iter().map(|address| Frame {
            kind,
            mapping: None,
            address: 0,
            lines: [Line { function: Arc::clone(&function), number: address.line }].into(),
        }));
    }
    frames
}

/// Takes the frames that only run script code out of the stacks that show that code. In a stripped
/// interpreter those are all that have no name.
fn without_internal_frames<'a>(batch: &Batch, frame_at: impl Fn(usize) -> &'a Frame) -> Stacks {
    let is_internal = |(location, &(source, _)): (usize, &(u32, u64))| {
        let frame = frame_at(location);
        let name = frame.lines.last().map_or("", |line| &line.function.name);
        let is_nameless = || {
            frame
                .mapping
                .as_ref()
                .and_then(|file| name.strip_prefix(&file.file_name))
                .is_some_and(|rest| rest.starts_with("+0x"))
        };
        let is_module = |language: &&&Language| {
            language.internal_modules.iter().any(|module| frame.module().starts_with(module))
        };
        let languages = batch.languages[source as usize].iter().chain(LANGUAGES.iter().filter(is_module));
        let mut languages = languages.filter(|language| language.frame_kind.is_script());
        languages.any(|language| (language.is_internal)(name) || is_nameless())
            || matches!(batch.sources[source as usize], Source::Internal(_))
    };
    let is_internal: Vec<_> = batch.locations.iter().enumerate().map(is_internal).collect();
    let is_script = |&location: &u32| matches!(batch.sources[batch.locations[location as usize].0 as usize], Source::Script(kind) if kind.is_script());
    let mut stacks = Stacks::default();
    for stack in batch.stacks.iter() {
        let has_scripts = stack.iter().any(is_script);
        stacks
            .push(stack.iter().copied().filter(|&location| !(has_scripts && is_internal[location as usize])));
    }
    stacks
}

/// The kernel stack of a probe ends in the code that runs the probe, which says nothing. In CPU
/// samples that code stays, since it is where the time went.
fn without_tracing<'a>(batch: &Batch, events: &[Event], frame_at: impl Fn(usize) -> &'a Frame) -> Stacks {
    const TRACING: [&str; 6] =
        ["bpf_prog_", "bpf_trace_run", "bpf_get_stack", "__bpf_trace_", "__traceiter_", "perf_trace_"];
    let mut is_probed = vec![false; batch.stacks.len()];
    for sample in &batch.samples {
        is_probed[sample.stack as usize] |=
            !matches!(events[sample.event as usize].measure, Measure::Ticks { .. });
    }
    let is_tracing = |location: u32| {
        let frame = frame_at(location as usize);
        frame.kind == FrameKind::Kernel
            && TRACING.iter().any(|prefix| frame.lines[0].function.name.starts_with(prefix))
    };
    let mut stacks = Stacks::default();
    for (stack, is_probed) in batch.stacks.iter().zip(is_probed) {
        stacks.push(
            stack.iter().copied().filter(|&location| !(is_probed && stack.len() > 1 && is_tracing(location))),
        );
    }
    stacks
}
