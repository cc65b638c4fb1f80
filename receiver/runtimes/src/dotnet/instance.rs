//! .NET behind the interface of a runtime. Each of its frames takes the place of a native one.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use stacktap_binary::{Executable, Symbol};
use stacktap_ebpf::Description;
use stacktap_ebpf::abi::{
    DOTNET_DYNAMIC, DOTNET_FOUND_LATE, DotnetLayout, ScriptFrame, WALK_NEEDS_PROCESS, WALKER_DOTNET,
    WalkConfig,
};
use stacktap_host::ProcessMemory;

use super::layout::Layout;
use super::methods::{self, FUNCLET, KINDS, STUB};
use super::symbol_files::{Inflated, SymbolFiles};
use crate::common::config::{new_config, with_layout};
use crate::common::memory::{Described, Memory};
use crate::{
    Activity, Context, Finding, GeneratedCode, Image, Instance, Label, Named, NativeEnd, NativeFrame, Origin,
    Placement, Runtime, ScriptTruncation, Shown, Stacks, Unsupported, Unwinder,
};

static STUB_LABEL: Label = Label { name: "[stub]", is_script: false, is_internal: true };

#[derive(Default)]
pub struct DotnetRuntime(Arc<Inflated>);

struct CoreClrImage {
    layout: Arc<Layout>,
    /// The address of a table for debuggers, whose first entry is that of the range map.
    dac_table: u64,
    inflated: Arc<Inflated>,
}

struct CoreClr {
    layout: Arc<Layout>,
    dac_table: u64,
    /// It walks nothing. It only has the first samples of an executable's next process read while that lives.
    template: WalkConfig,
    is_attached: AtomicBool,
    symbol_files: SymbolFiles,
    unwinder: OnceLock<Unwinder>,
}

impl Runtime for DotnetRuntime {
    fn recognise(&self, file: &Arc<Executable>, marker: Symbol) -> Result<Box<dyn Image>, Unsupported> {
        let layout = Arc::new(Layout::of(file)?);
        Ok(Box::new(CoreClrImage { layout, dac_table: marker.address, inflated: Arc::clone(&self.0) }))
    }

    fn sweep(&self, _now: u64) {
        self.0.sweep();
    }
}

impl Image for CoreClrImage {
    fn instantiate(&self, bias: u64) -> Arc<dyn Instance> {
        Arc::new(CoreClr {
            layout: Arc::clone(&self.layout),
            dac_table: self.dac_table.wrapping_sub(bias),
            template: new_config(WALKER_DOTNET, WALK_NEEDS_PROCESS, &self.layout.walk),
            is_attached: AtomicBool::new(false),
            symbol_files: SymbolFiles::new(Arc::clone(&self.inflated)),
            unwinder: OnceLock::new(),
        })
    }
}

impl Instance for CoreClr {
    fn template(&self) -> Option<&WalkConfig> {
        Some(&self.template)
    }

    fn attach(&self, memory: ProcessMemory, _thread_pointer: Option<u64>) -> Option<WalkConfig> {
        // This counts as an attempt to find the code too, so the samples that wait behind it get no other.
        let _ = self.locate_code(memory);
        self.is_attached.store(true, Ordering::Relaxed);
        Some(self.template)
    }

    fn generated_code(&self) -> GeneratedCode<'_> {
        self.unwinder.get().map_or(GeneratedCode::Unknown, GeneratedCode::Unwinder)
    }

    fn locate_code(&self, memory: ProcessMemory) -> Result<(), Unsupported> {
        // The runtime fills the table as it starts.
        let Some(range_map) = memory.word(self.dac_table, 0).filter(|&map| map != 0) else { return Ok(()) };
        self.layout.check(&memory, range_map)?;
        let layout = DotnetLayout { range_map, ..self.layout.walk };
        let config = Some(with_layout(self.template, &layout));
        self.unwinder.get_or_init(|| Unwinder {
            walker: WALKER_DOTNET,
            addresses: None,
            config,
            operands: (0, 0),
        });
        Ok(())
    }

    fn needs_process(&self, description: &Description) -> bool {
        u32::from(description.header.flags) != DOTNET_DYNAMIC
    }

    fn name(&self, description: &Description, processes: &[ProcessMemory]) -> Option<Named> {
        let header = &description.header;
        let mut named = match methods::kind(header) {
            DOTNET_DYNAMIC => methods::read_dynamic(&Described::new(description, &[]), header)?,
            _ => {
                let process = processes.first()?;
                methods::read(process, &self.layout, header, |memory, image, row| {
                    self.symbol_files.points((*process, memory), image, row)
                })?
            }
        };
        if u32::from(header.flags) & DOTNET_FOUND_LATE != 0 {
            named.extra |= processes.first()?.host.now() & !KINDS;
        }
        Some(named)
    }

    fn place(&self, stacks: &Stacks<'_>, context: &mut dyn Context, out: &mut Placement) -> Finding {
        let Some(script) = stacks.script else {
            let activity =
                if self.is_attached.load(Ordering::Relaxed) { Activity::Outside } else { Activity::Inside };
            return Finding { activity, ..Finding::default() };
        };
        let mut frames = script.frames.iter().peekable();
        let in_native = |(index, native): (usize, &NativeFrame)| {
            let is_managed = matches!(native.origin, Origin::Anonymous | Origin::UnknownFile);
            Some((
                index,
                frames.next_if(|frame| is_managed && native.stack_pointer == Some(frame.stack_address))?,
            ))
        };
        let placed: Vec<_> = stacks.native.iter().enumerate().filter_map(in_native).collect();
        let mut rest = &placed[..];
        while let Some(&(index, frame)) = rest.split_off_first() {
            let known = Some(frame.key).filter(|&key| key != 0).and_then(|key| context.known(key));
            // Code that was first seen after the sample may be the successor of what has run.
            let known =
                known.filter(|known| frame.flags & DOTNET_FOUND_LATE == 0 || known.extra <= stacks.time);
            let shown = match frame.key == 0 || known.is_some_and(|known| known.extra & STUB != 0) {
                true => Shown::Label(&STUB_LABEL),
                false => Shown::Script(out.line_of(known, frame.position)),
            };
            out.added.push((index, shown));
            let count = frames_in_funclet(frame, rest, context);
            out.hidden.extend(index..=rest[..count].last().map_or(index, |&(last, _)| last));
            rest = &rest[count..];
        }
        let unplaced = frames.next().map(|_| ScriptTruncation::UnreadableStack);
        let truncation = script.truncation().or(unplaced).or(out.unreadable_code());
        Finding {
            truncation: truncation.filter(|_| stacks.native_end == NativeEnd::Whole),
            ..Finding::default()
        }
    }
}

/// A `catch`, a filter or a `finally` runs as a function of its own, above its method and whatever has thrown. .NET
/// shows all that as one frame. Says how many of the callers that stands for.
fn frames_in_funclet(
    frame: &ScriptFrame,
    callers: &[(usize, &ScriptFrame)],
    context: &mut dyn Context,
) -> usize {
    let mut method_of = |frame: &ScriptFrame| {
        let known = context.known(Some(frame.key).filter(|&key| key != 0)?)?;
        Some((known.base, known.extra & FUNCLET != 0))
    };
    let Some((start, true)) = method_of(frame) else { return 0 };
    callers
        .iter()
        .position(|(_, caller)| method_of(caller) == Some((start, false)))
        .map_or(0, |index| index + 1)
}
