//! What a frame's address points into.

use std::rc::Rc;
use std::sync::Arc;

use stacktap_binary::Executable;

use crate::chunks::ChunkKeys;

/// Compared by address: each file, and each reason for a cut, has one.
pub struct Code {
    pub source: Source,
    /// Where the unwind rows of an executable go.
    pub keys: Option<Rc<ChunkKeys>>,
}

/// What names a frame.
#[derive(Clone)]
pub enum Source {
    Kernel,
    Executable(Arc<Executable>),
    /// Code that no readable ELF file backs, with the name that stands in for one.
    Opaque(Arc<str>),
    /// Stands for a stack that was switched off.
    Omitted(Side),
    Cut(Cut),
}

#[derive(Clone, Copy)]
pub enum Side {
    Kernel,
    User,
}

/// Why a stack does not reach the thread's first function.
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
}

impl Cut {
    pub fn reason(self) -> &'static str {
        match self {
            Self::TooDeep => "too deep",
            Self::NoUnwindInfo => "no unwind information",
            Self::UnsupportedRule => "unsupported unwind rule",
            Self::UnsupportedAbi => "32-bit process",
            Self::UnreadableStack => "unreadable stack",
            Self::UnreadableFile => "unreadable file",
            Self::StackSwitch => "stack switch",
            Self::CopyBudget => "copy budget",
            Self::UnknownCode => "unknown code",
            Self::CodeReplaced => "code replaced",
            Self::LostRecords => "lost records",
        }
    }
}

impl Code {
    pub fn new(source: Source) -> Rc<Self> {
        Rc::new(Self { source, keys: None })
    }
}

/// A frame before it is named. An executable's address is in the file's own numbering.
pub type RawFrame = (Rc<Code>, u64);
