//! Code that a compiler has announced to debuggers through GDB's JIT interface, as numba does with LLVM.
//!
//! It is unwound like any generated code, so there is no walker. This only names its frames.

mod objects;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use stacktap_binary::{Executable, Symbol};
use stacktap_ebpf::Description;
use stacktap_host::ProcessMemory;
use stacktap_memory::{Lease, Share};
use stacktap_model::FrameKind;

use self::objects::Descriptor;
use crate::common::lock;
use crate::common::memory::Cached;
use crate::{
    Context, Finding, Image, Instance, Language, Named, Origin, Placement, Runtime, ScriptCode, Shown,
    Stacks, Unsupported,
};

pub static LANGUAGE: Language = Language {
    key: "gdbjit",
    name: "GDB JIT",
    frame_kind: FrameKind::Native,
    marker: "__jit_debug_descriptor",
    is_likely_name: |name| name.starts_with(b"llvmlite."),
    is_internal: |_| false,
    internal_modules: &[],
    reads_perf_maps: true,
    code_file: None,
    call_probes: None,
    own_heap: None,
    wait: |_| None,
    start: |_| Box::<GdbJit>::default(),
};

const SECOND: u64 = 1_000_000_000;
/// Most programs that have the interface never use it.
const UNUSED_FOR: u64 = SECOND;
const KEEP_IDLE: u64 = 120 * SECOND;
const MAX_BYTES: usize = 16 << 20;

/// By the key of the process and the address of its descriptor.
type Lists = HashMap<(u64, u64), List>;

#[derive(Clone, Default)]
struct GdbJit {
    lists: Arc<Mutex<Lists>>,
    /// In the file's own numbering for an image, and in the process's for an instance.
    descriptor: u64,
}

/// What has been read of one process's list of objects.
#[derive(Default)]
struct List {
    descriptor: Descriptor,
    /// It holds for samples up to this time. For a later one, the descriptor is compared.
    read_at: u64,
    /// By first address: the end, and the function if an object has one there.
    code: BTreeMap<u64, (u64, Option<Arc<ScriptCode>>, Lease)>,
}

impl Runtime for GdbJit {
    fn recognise(&self, _: &Arc<Executable>, descriptor: Symbol) -> Result<Box<dyn Image>, Unsupported> {
        Ok(Box::new(Self { descriptor: descriptor.address, ..self.clone() }))
    }

    fn sweep(&self, now: u64) {
        lock(&self.lists).retain(|_, list| list.read_at + KEEP_IDLE > now);
    }
}

impl Image for GdbJit {
    fn instantiate(&self, bias: u64) -> Arc<dyn Instance> {
        Arc::new(Self { descriptor: self.descriptor.wrapping_sub(bias), ..self.clone() })
    }
}

impl Instance for GdbJit {
    fn name(&self, _: &Description, _: &[ProcessMemory]) -> Option<Named> {
        None
    }

    fn place(&self, stacks: &Stacks<'_>, context: &mut dyn Context, out: &mut Placement) -> Finding {
        let generated =
            stacks.native.iter().enumerate().filter(|(_, frame)| frame.origin == Origin::Anonymous);
        let mut generated = generated.peekable();
        if generated.peek().is_some() {
            let mut lists = lock(&self.lists);
            let list = lists.entry((stacks.process_key, self.descriptor)).or_default();
            list.refresh(self.descriptor, stacks.time, context);
            for (index, frame) in generated {
                if let Some(function) = list.function_at(frame.address, context) {
                    let line = out.add_code(Some(&function), 0);
                    out.hidden.push(index);
                    out.added.push((index, Shown::Script(line)));
                }
            }
        }
        Finding::default()
    }
}

impl List {
    /// The list of a process that has ended stays as it was last read.
    fn refresh(&mut self, address: u64, time: u64, context: &mut dyn Context) {
        let lasts = if self.descriptor.is_empty() && self.read_at != 0 { UNUSED_FOR } else { 0 };
        if time > self.read_at + lasts {
            self.read_at = context.now();
            let descriptor = match context.read(move |memory| Descriptor::read(&memory, address)) {
                Some(descriptor) => descriptor.unwrap_or(self.descriptor),
                None => Descriptor::default(),
            };
            if std::mem::replace(&mut self.descriptor, descriptor) != descriptor {
                self.code.clear();
            }
        }
    }

    fn function_at(&mut self, address: u64, context: &mut dyn Context) -> Option<Arc<ScriptCode>> {
        if let Some((_, (_, function, _))) =
            self.code.range(..=address).next_back().filter(|(_, (end, ..))| address < *end)
        {
            return function.clone();
        }
        let descriptor = Some(self.descriptor).filter(|descriptor| !descriptor.is_empty())?;
        let (Range { start, end }, function) =
            context.read(move |memory| descriptor.function_at(&Cached::new(&memory), address))?;
        let function = function.map(|name| Arc::new(ScriptCode { name, ..ScriptCode::default() }));
        let bytes = size_of::<ScriptCode>() + function.as_ref().map_or(0, |function| function.size_bytes());
        self.code.extend(
            Share::JitNames.lease(bytes, MAX_BYTES).map(|lease| (start, (end, function.clone(), lease))),
        );
        function
    }
}
