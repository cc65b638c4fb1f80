//! V8 behind the interface of a runtime.

use std::sync::Arc;

use stacktap_binary::{Executable, Symbol};
use stacktap_ebpf::Description;
use stacktap_ebpf::abi::{WALK_FRAME_POINTERS, WALK_HAS_STACK_ADDRESSES, WALKER_V8, WalkConfig};
use stacktap_host::ProcessMemory;

use super::V8;
use super::code_cache::{CodeCache, CodeReader};
use super::frames::Placer;
use crate::common::config::new_config;
use crate::common::memory::Described;
use crate::{
    Activity, Context, Finding, GeneratedCode, Image, Instance, Named, NativeEnd, NativeFrame, Options,
    Origin, Placement, Runtime, ScriptTruncation, Stacks, Unsupported,
};

pub struct V8Runtime {
    full_paths: bool,
    cache: Arc<CodeCache>,
}

struct V8Image {
    v8: V8,
    executable: Arc<Executable>,
    cache: Arc<CodeCache>,
}

struct V8Instance {
    code: CodeReader,
    template: WalkConfig,
}

impl V8Runtime {
    pub fn start(options: &Options) -> Box<dyn Runtime> {
        Box::new(Self { full_paths: options.full_paths, cache: Arc::default() })
    }
}

impl Runtime for V8Runtime {
    fn recognise(&self, file: &Arc<Executable>, _: Symbol) -> Result<Box<dyn Image>, Unsupported> {
        let (executable, cache) = (Arc::clone(file), Arc::clone(&self.cache));
        Ok(Box::new(V8Image { v8: V8::new(file, self.full_paths)?, executable, cache }))
    }

    fn sweep(&self, now: u64) {
        self.cache.sweep(now);
    }
}

impl Image for V8Image {
    fn instantiate(&self, _bias: u64) -> Arc<dyn Instance> {
        let (executable, cache) = (Arc::clone(&self.executable), Arc::clone(&self.cache));
        Arc::new(V8Instance {
            code: CodeReader { v8: Arc::new(self.v8.for_family()), executable, cache },
            template: new_config(
                WALKER_V8,
                WALK_FRAME_POINTERS | WALK_HAS_STACK_ADDRESSES,
                &self.v8.layout.offsets,
            ),
        })
    }

    /// V8 maps its builtins again, near the code that it generates.
    fn is_mapped_twice(&self) -> bool {
        true
    }
}

impl V8Instance {
    fn runs_javascript(&self, frame: &NativeFrame) -> bool {
        match frame.origin {
            Origin::Runtime(address) => self.code.v8.builtins.contains(&address),
            origin => origin == Origin::Anonymous,
        }
    }
}

impl Instance for V8Instance {
    fn version(&self) -> &str {
        &self.code.v8.version
    }

    fn template(&self) -> Option<&WalkConfig> {
        Some(&self.template)
    }

    fn generated_code(&self) -> GeneratedCode<'_> {
        GeneratedCode::KeepsFramePointers
    }

    fn needs_process(&self, _: &Description) -> bool {
        true
    }

    /// The `extra` is what the function's machine code is known by.
    fn name(&self, description: &Description, processes: &[ProcessMemory]) -> Option<Named> {
        self.code.v8.name(&Described::new(description, processes))
    }

    fn moves_code(&self) -> bool {
        true
    }

    fn place(&self, stacks: &Stacks<'_>, context: &mut dyn Context, out: &mut Placement) -> Finding {
        let activity = match stacks.native {
            [] => Activity::Outside,
            native if native.iter().any(|frame| self.runs_javascript(frame)) => Activity::RunsScripts,
            _ => Activity::Inside,
        };
        let Some(script) = stacks.script else { return Finding { activity, ..Finding::default() } };
        let (mut frames, mut lacks_frames) = (script.frames, false);
        let mut placer = Placer { stacks, code: &self.code, context, out };
        for index in (0..stacks.native.len()).filter(|&index| self.runs_javascript(&stacks.native[index])) {
            match stacks.take_held(index, &mut frames) {
                [hint @ .., own] => placer.add(index, own, hint.first()),
                [] => lacks_frames = true,
            }
        }
        let truncation = out.unreadable_code().or(lacks_frames.then_some(ScriptTruncation::UnreadableStack));
        let truncation = truncation.filter(|_| stacks.native_end == NativeEnd::Whole);
        Finding { activity, truncation, ..Finding::default() }
    }
}
