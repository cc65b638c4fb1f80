//! What a frame's address points into.

use std::rc::Rc;
use std::sync::Arc;

use stacktap_binary::Executable;
use stacktap_model::FrameKind;
use stacktap_runtimes::{Interpreter, Language};

use crate::chunks::ChunkKeys;

/// Compared by address: each file, and each reason for a cut, has one.
pub struct Code {
    pub source: Source,
    /// Where the unwind rows of an executable go.
    pub keys: Option<Rc<ChunkKeys>>,
    pub interpreter: Option<Arc<Interpreter>>,
}

/// What names a frame.
#[derive(Clone)]
pub enum Source {
    Kernel,
    Executable(Arc<Executable>),
    /// Code that no readable ELF file backs, with the name that stands in for one.
    Opaque(Arc<str>),
    /// The address is a [`ScriptAddress`].
    Script(FrameKind),
    /// A frame that is only a name.
    Label(FrameKind, &'static str),
    Cut(Cut),
}

/// A script frame, by indices into its interval's list of script code.
#[derive(Clone, Copy)]
pub struct ScriptAddress {
    pub name_of: u32,
    pub file_of: u32,
    pub line: u32,
}

impl ScriptAddress {
    /// An interval is full long before its list has this many entries.
    const INDEX_BITS: u32 = 20;
    const LINE_BITS: u32 = u64::BITS - 2 * Self::INDEX_BITS;

    pub fn pack(self) -> u64 {
        let line = if self.line >> Self::LINE_BITS == 0 { self.line } else { 0 };
        (u64::from(self.name_of) << Self::INDEX_BITS | u64::from(self.file_of)) << Self::LINE_BITS
            | u64::from(line)
    }

    pub fn unpack(packed: u64) -> Self {
        let bits = |from: u32, count: u32| (packed >> from) as u32 & ((1 << count) - 1);
        Self {
            name_of: bits(Self::LINE_BITS + Self::INDEX_BITS, Self::INDEX_BITS),
            file_of: bits(Self::LINE_BITS, Self::INDEX_BITS),
            line: bits(0, Self::LINE_BITS),
        }
    }
}

/// Why a stack does not reach the thread's first function, or lacks script frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cut {
    TooDeep,
    NoUnwindInfo,
    UnsupportedRule,
    UnsupportedAbi,
    UnreadableStack,
    UnreadableFile,
    StackSwitch,
    CopyBudget,
    UnknownCode,
    CodeReplaced,
    LostRecords,
    /// Whole if the thread is known to run a coroutine, else an unreadable stack.
    NullReturn,
    Script(Language, ScriptCut),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ScriptCut {
    NotAttached,
    TooDeep,
    UnreadableStack,
    UnreadableCode,
    NoRoot,
}

impl Cut {
    pub fn reason(self) -> &'static str {
        match self {
            Self::TooDeep => "too deep",
            Self::NoUnwindInfo => "no unwind information",
            Self::UnsupportedRule => "unsupported unwind rule",
            Self::UnsupportedAbi => "32-bit process",
            Self::UnreadableStack | Self::NullReturn => "unreadable stack",
            Self::UnreadableFile => "unreadable file",
            Self::StackSwitch => "stack switch",
            Self::CopyBudget => "copy budget",
            Self::UnknownCode => "unknown code",
            Self::CodeReplaced => "code replaced",
            Self::LostRecords => "lost records",
            Self::Script(language, cut) => {
                macro_rules! of {
                    ($name:literal) => {
                        match cut {
                            ScriptCut::NotAttached => concat!($name, " not attached"),
                            ScriptCut::TooDeep => concat!($name, " too deep"),
                            ScriptCut::UnreadableStack => concat!($name, " unreadable stack"),
                            ScriptCut::UnreadableCode => concat!($name, " unreadable code"),
                            ScriptCut::NoRoot => concat!($name, " calls missed"),
                        }
                    };
                }
                match language {
                    Language::Python => of!("python"),
                    Language::Ruby => of!("ruby"),
                    Language::Java => of!("java"),
                    Language::JavaScript => of!("javascript"),
                }
            }
        }
    }
}

impl Code {
    pub fn new(source: Source) -> Rc<Self> {
        Rc::new(Self { source, keys: None, interpreter: None })
    }
}

/// A frame before it is named. An executable's address is in the file's own numbering.
pub type RawFrame = (Rc<Code>, u64);
