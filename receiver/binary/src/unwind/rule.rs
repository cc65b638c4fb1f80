//! How to get from a frame to its caller. Registers go by their DWARF numbers.

use crate::machine::IS_ARM64;
use crate::{arm64, x86};

pub(crate) const BASE: u8 = if IS_ARM64 { 20 } else { x86::RBX };
pub(crate) const FRAME_POINTER: u8 = if IS_ARM64 { arm64::FRAME_POINTER } else { x86::RBP };
pub(crate) const STACK_POINTER: u8 = if IS_ARM64 { arm64::STACK_POINTER } else { x86::RSP };
pub(crate) const GENERAL_REGISTERS: u8 = if IS_ARM64 { 32 } else { 16 };

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    Frame(FrameRule),
    /// The thread's first function.
    Root,
    /// The trampoline that a signal handler returns to.
    Signal,
    /// Nothing is known: try the frame pointer.
    GuessFramePointer,
    /// Nothing is known, and the code keeps no frame pointer.
    Unknown,
    /// The file describes this frame in a way that a [`FrameRule`] cannot.
    Unsupported,
    /// The code has moved to another stack and left no way back.
    StackSwitch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameRule {
    pub cfa: Cfa,
    pub return_address: Saved,
    pub frame_pointer: Saved,
    /// `rbx`, which the dynamic linker's trampoline needs on x86-64. On arm64 `x20`, which the BEAM needs.
    pub base: Saved,
}

/// The canonical frame address: the caller's stack pointer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cfa {
    Offset {
        register: u8,
        offset: i32,
    },
    /// The word at `register + offset`, plus `addend`.
    Deref {
        register: u8,
        offset: i32,
        addend: i8,
    },
    /// The word that the word at `register + offset` points to, plus `addend`.
    DerefTwice {
        register: u8,
        offset: i32,
        addend: i8,
    },
    /// The word at `offset` from the stack pointer and as many words on as `index` holds, plus `addend`.
    DerefIndexed {
        index: u8,
        offset: i32,
        addend: i8,
    },
    /// `register + offset`, and a word more from byte `pushed_at` of each 16-byte PLT entry.
    Plt {
        register: u8,
        offset: i32,
        pushed_at: i8,
    },
    /// On arm64, the stack pointer that a goroutine had when it called C, plus `offset`.
    GoCall {
        offset: i32,
    },
}

/// Where the caller's value of a register is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Saved {
    Unchanged,
    Lost,
    AtCfa(i16),
    /// From the CFA less its offset. arm64 saves registers at the bottom of a frame, however large.
    AtCfaBase(i16),
    AtFramePointer(i16),
    InRegister(u8),
}

impl FrameRule {
    /// Whether a step by the frame pointer gives the same caller, on x86-64.
    pub fn keeps_frame_pointer(&self) -> bool {
        (self.cfa, self.frame_pointer)
            == (Cfa::Offset { register: FRAME_POINTER, offset: 16 }, Saved::AtCfa(-16))
    }
}

impl Saved {
    /// The place that is `offset` bytes from `cfa`.
    pub(crate) fn at(cfa: Cfa, offset: i64) -> Option<Self> {
        match (offset.try_into(), cfa) {
            (Ok(offset), _) => Some(Self::AtCfa(offset)),
            (_, Cfa::Offset { offset: size, .. }) if IS_ARM64 => {
                offset.checked_add(size.into())?.try_into().ok().map(Self::AtCfaBase)
            }
            _ => None,
        }
    }
}

/// As x86-64 lays frames out.
impl Rule {
    /// A frame of `size` bytes, the return address included.
    pub(crate) fn sized(size: i32, frame_pointer: Saved) -> Self {
        Self::plain(Cfa::Offset { register: STACK_POINTER, offset: size }, frame_pointer)
    }

    /// A frame that is known to have set up the frame pointer.
    pub(crate) fn framed() -> Self {
        Self::plain(Cfa::Offset { register: FRAME_POINTER, offset: 16 }, Saved::AtCfa(-16))
    }

    pub(crate) fn plain(cfa: Cfa, frame_pointer: Saved) -> Self {
        Self::Frame(FrameRule { cfa, return_address: Saved::AtCfa(-8), frame_pointer, base: Saved::Lost })
    }
}
