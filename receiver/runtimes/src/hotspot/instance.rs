//! HotSpot behind the interface of a runtime. Each of its frames takes the place of a native one.

use std::sync::{Arc, OnceLock};

use stacktap_binary::{Executable, Symbol};
use stacktap_ebpf::Description;
use stacktap_ebpf::abi::{ScriptFrame, WALK_HAS_STACK_ADDRESSES, WALKER_HOTSPOT};
use stacktap_host::ProcessMemory;

use super::HotSpot;
use crate::common::config::new_config;
use crate::common::memory::Described;
use crate::{
    Context, Finding, GeneratedCode, Image, Instance, Named, NativeEnd, Origin, Placement, Runtime,
    ScriptTruncation, Shown, Stacks, Unsupported, Unwinder,
};

pub struct HotSpotRuntime;

struct HotSpotImage(Arc<Executable>);

struct Jvm {
    hotspot: HotSpot,
    executable: Arc<Executable>,
    bias: u64,
    code_cache: OnceLock<Unwinder>,
}

impl Runtime for HotSpotRuntime {
    fn recognise(&self, file: &Arc<Executable>, _: Symbol) -> Result<Box<dyn Image>, Unsupported> {
        Ok(Box::new(HotSpotImage(Arc::clone(file))))
    }
}

impl Image for HotSpotImage {
    fn instantiate(&self, bias: u64) -> Arc<dyn Instance> {
        let executable = Arc::clone(&self.0);
        Arc::new(Jvm { hotspot: HotSpot::default(), executable, bias, code_cache: OnceLock::new() })
    }
}

impl Instance for Jvm {
    fn generated_code(&self) -> GeneratedCode<'_> {
        self.code_cache.get().map_or(GeneratedCode::Unknown, GeneratedCode::Unwinder)
    }

    fn locate_code(&self, memory: ProcessMemory) -> Result<(), Unsupported> {
        if let Some(offsets) = self.hotspot.locate(&memory, &self.executable, self.bias)? {
            self.code_cache.get_or_init(|| Unwinder {
                walker: WALKER_HOTSPOT,
                addresses: Some(offsets.code_start..offsets.code_start + offsets.code_bytes),
                config: Some(new_config(WALKER_HOTSPOT, WALK_HAS_STACK_ADDRESSES, &offsets)),
                operands: (0, 0),
            });
        }
        Ok(())
    }

    fn name(&self, description: &Description, processes: &[ProcessMemory]) -> Option<Named> {
        self.hotspot.name(&Described::new(description, processes))
    }

    fn place(&self, stacks: &Stacks<'_>, context: &mut dyn Context, out: &mut Placement) -> Finding {
        let Some(script) = stacks.script else { return Finding::default() };
        let mut frames = script.frames;
        for (index, native) in stacks.native.iter().enumerate() {
            // A frame that is being built may have the stack pointer of its callee, so each takes only one.
            let is_held = |frame: &&ScriptFrame| {
                native.origin == Origin::Anonymous && native.stack_pointer == Some(frame.stack_address)
            };
            let Some(frame) = frames.first().filter(is_held) else { continue };
            frames = &frames[1..];
            out.hidden.push(index);
            if frame.key == 0 {
                continue;
            }
            let known = context.known(frame.key);
            match known.and_then(|known| Some((known.code.compiled.as_ref()?, known.base))) {
                Some((compiled, base)) => {
                    out.add_inlined(index, compiled.frames(frame.position.checked_sub(base)))
                }
                None => {
                    let line = out.line_of(known, frame.position);
                    out.added.push((index, Shown::Script(line)));
                }
            }
        }
        let unplaced = (!frames.is_empty()).then_some(ScriptTruncation::UnreadableStack);
        let truncation = script.truncation().or(unplaced).or(out.unreadable_code());
        Finding {
            truncation: truncation.filter(|_| stacks.native_end == NativeEnd::Whole),
            ..Finding::default()
        }
    }
}
