//! What a runtime is told of a sample, and how it says where its frames go.

use std::any::Any;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use stacktap_ebpf::abi::{self, ScriptFrame, ScriptOutcome};
use stacktap_host::ProcessMemory;

use crate::ScriptCode;
use crate::common::segments::Segments;

/// No function has a larger frame, so a greater distance between two stack pointers is a switch of stacks.
const MAX_FRAME_BYTES: u32 = 16 << 20;

/// The stacks of one sample, as one runtime sees them. Both are leaf first.
pub struct Stacks<'a> {
    pub native: &'a [NativeFrame],
    pub native_end: NativeEnd,
    /// `None` if the kernel side has not walked this runtime's frames.
    pub script: Option<ScriptStack<'a>>,
    pub time: u64,
    /// Stands for one program in one process.
    pub process_key: u64,
}

#[derive(Clone, Copy)]
pub struct NativeFrame {
    /// At run time.
    pub address: u64,
    /// Its low half. Known only where the runtime's configuration asks for it.
    pub stack_pointer: Option<u32>,
    pub origin: Origin,
}

/// Where the code of a native frame comes from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The file of this copy of the runtime, at this address in the file's own numbering.
    Runtime(u64),
    OtherFile,
    /// A file that is no executable, or cannot be read.
    UnknownFile,
    Anonymous,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum NativeEnd {
    Whole,
    /// At a return address of 0: the root of a coroutine, or else a walk gone astray.
    NullReturn,
    Truncated,
}

#[derive(Clone, Copy)]
pub struct ScriptStack<'a> {
    pub frames: &'a [ScriptFrame],
    pub outcome: ScriptOutcome,
    /// The runtime's own.
    pub flags: u32,
    pub is_from_probes: bool,
}

/// The code behind a frame's key: a [`Named`](crate::Named) as the sampler keeps it.
pub struct Known {
    pub code: Arc<ScriptCode>,
    pub base: u32,
    pub extra: u64,
    /// The run-time addresses of its native function. Empty if it has none.
    pub native_function: Range<u64>,
}

pub type ProcessRead = Box<dyn FnOnce(ProcessMemory) -> Box<dyn Any + Send> + Send>;

/// What a runtime may ask of the sampler while it places frames.
pub trait Context {
    /// `None` for code that could not be read.
    fn known(&mut self, key: u64) -> Option<&Known>;
    /// Where the anonymous code around this address begins.
    fn anonymous_code_start(&self, address: u64) -> Option<u64>;
    /// Where the process has the code of a file whose name starts like this.
    fn code_of_file(&self, name: &[u8]) -> Option<Range<u64>>;
    fn now(&self) -> u64;
    /// Reads the live process. `None` if that took too long, now or lately.
    fn run(&mut self, read: ProcessRead) -> Option<Box<dyn Any + Send>>;
}

impl dyn Context + '_ {
    /// [`Context::run`] with the type of its result.
    pub(crate) fn read<T: Send + 'static>(
        &mut self,
        read: impl FnOnce(ProcessMemory) -> T + Send + 'static,
    ) -> Option<T> {
        self.run(Box::new(move |memory| Box::new(read(memory))))?.downcast().ok().map(|value| *value)
    }
}

/// What the native frames say of a runtime's part in a sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Activity {
    #[default]
    Outside,
    /// It runs, but no script: a runtime also has threads of its own.
    Inside,
    MayRunScripts,
    RunsScripts,
}

/// Why a stack lacks script frames, or may have them in the wrong order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScriptTruncation {
    NotAttached,
    TooDeep,
    UnreadableStack,
    UnreadableCode,
    CallsMissed,
    /// Both stacks are whole, but they do not match.
    OrderUnknown,
    /// The process has more runtimes than the kernel side walks.
    TooManyRuntimes,
}

#[derive(Default)]
pub struct Finding {
    pub activity: Activity,
    pub truncation: Option<ScriptTruncation>,
    /// The stack begins with a coroutine's first frame, however the native walk has ended.
    pub is_coroutine: bool,
}

/// A frame that a runtime adds to a stack.
#[derive(Clone, Copy)]
pub enum Shown {
    Script(ScriptLine),
    Label(&'static Label),
    /// Native code, at this address in the runtime's file.
    InRuntime(u64),
    /// Generated code of which nothing is known. It has this label unless a perf map names its address.
    Nameless(u64, &'static Label),
}

/// By indices into [`Placement::codes`].
#[derive(Clone, Copy)]
pub struct ScriptLine {
    pub name_of: u32,
    pub file_of: u32,
    pub line: u32,
}

/// A frame that is only a name.
pub struct Label {
    pub name: &'static str,
    /// Else it counts as a native frame.
    pub is_script: bool,
    /// Whether it is hidden with the runtime's internal frames.
    pub is_internal: bool,
}

/// The changes that one runtime makes to a native stack.
#[derive(Default)]
pub struct Placement {
    pub codes: Vec<Arc<ScriptCode>>,
    /// Leaf first, each with the index of the native frame that calls it. One beyond the last is the root.
    pub added: Vec<(usize, Shown)>,
    /// The native frames to leave out.
    pub hidden: Vec<usize>,
    /// Whether [`Self::add_code`] has been given code that could not be read.
    pub(crate) has_unreadable_code: bool,
    /// Kept here to be used again.
    pub(crate) segments: Segments,
}

impl Stacks<'_> {
    /// Whether an address on the stack lies within the native frame with this index. Of the last frame only
    /// the stack pointer is known.
    pub(crate) fn frame_holds(&self, index: usize, address: u32) -> bool {
        let Some(start) = self.native[index].stack_pointer else { return false };
        let end = self.native.get(index + 1).and_then(|caller| caller.stack_pointer);
        let bytes = end.map(|end| end.wrapping_sub(start)).filter(|&bytes| bytes <= MAX_FRAME_BYTES);
        address == start || address.wrapping_sub(start) < bytes.unwrap_or(0)
    }

    /// Takes the first run of `frames` that lie within this native frame. Any before it are dropped.
    pub(crate) fn take_held<'f>(&self, index: usize, frames: &mut &'f [ScriptFrame]) -> &'f [ScriptFrame] {
        let is_held = |frame: &ScriptFrame| self.frame_holds(index, frame.stack_address);
        let Some(first) = frames.iter().position(is_held) else { return &[] };
        let count = frames[first..].iter().take_while(|frame| is_held(frame)).count();
        let (held, rest) = frames[first..].split_at(count);
        *frames = rest;
        held
    }
}

impl ScriptStack<'_> {
    /// Why the walk has ended early, if it has.
    pub(crate) fn truncation(&self) -> Option<ScriptTruncation> {
        match self.outcome {
            abi::SCRIPT_WHOLE => None,
            abi::SCRIPT_TOO_DEEP => Some(ScriptTruncation::TooDeep),
            abi::SCRIPT_NO_ROOT => Some(ScriptTruncation::CallsMissed),
            _ => Some(ScriptTruncation::UnreadableStack),
        }
    }
}

impl ScriptTruncation {
    /// As a mark has it, after the language's key.
    pub fn reason(self) -> &'static str {
        match self {
            Self::NotAttached => "not attached",
            Self::TooDeep => "too deep",
            Self::UnreadableStack => "unreadable stack",
            Self::UnreadableCode => "unreadable code",
            Self::CallsMissed => "calls missed",
            Self::OrderUnknown => "order unknown",
            Self::TooManyRuntimes => "beside another runtime",
        }
    }
}

impl Placement {
    /// For the next runtime of the same sample. The indices into `codes` stay valid.
    pub fn begin_runtime(&mut self) {
        self.added.clear();
        self.hidden.clear();
        self.has_unreadable_code = false;
    }

    /// A line of this code, or a frame that reads `[unknown]`.
    pub(crate) fn add_code(&mut self, code: Option<&Arc<ScriptCode>>, line: u32) -> ScriptLine {
        static UNKNOWN: LazyLock<Arc<ScriptCode>> =
            LazyLock::new(|| Arc::new(ScriptCode { name: "[unknown]".into(), ..ScriptCode::default() }));
        self.has_unreadable_code |= code.is_none();
        let code = code.unwrap_or(&UNKNOWN);
        if !self.codes.last().is_some_and(|last| Arc::ptr_eq(last, code)) {
            self.codes.push(Arc::clone(code));
        }
        let index = self.codes.len() as u32 - 1;
        ScriptLine { name_of: index, file_of: index, line }
    }

    /// The line that a frame has come to in its code.
    pub(crate) fn line_of(&mut self, known: Option<&Known>, position: u32) -> ScriptLine {
        let line = known.map_or(0, |known| known.code.lines.at(position.wrapping_sub(known.base)));
        self.add_code(known.map(|known| &known.code), line)
    }

    /// Adds the functions of compiled code, innermost first, as callees of the native frame `caller`.
    pub(crate) fn add_inlined<'a>(
        &mut self,
        caller: usize,
        calls: impl Iterator<Item = (&'a Arc<ScriptCode>, u32)>,
    ) {
        for (function, line) in calls {
            let line = self.add_code(Some(function), line);
            self.added.push((caller, Shown::Script(line)));
        }
    }

    pub(crate) fn unreadable_code(&self) -> Option<ScriptTruncation> {
        self.has_unreadable_code.then_some(ScriptTruncation::UnreadableCode)
    }
}
