//! What a frame's address points into.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use stacktap_binary::Executable;
use stacktap_model::FrameKind;
use stacktap_runtimes::{RuntimeFile, ScriptLine};

use super::chunks::ChunkKeys;
use crate::SECOND;

/// For how long after its last sample a file stays open.
pub const KEEP_OPEN: u64 = SECOND;
pub const NAMING_DELAY: u64 = 5 * SECOND;
const SETTLING_TIME: u64 = 10 * SECOND;

/// Compared by address: each file, and each label, has one.
pub struct Code {
    pub source: Source,
    /// Where the unwind rows of an executable go.
    pub keys: Option<Rc<ChunkKeys>>,
    pub runtimes: Vec<RuntimeFile>,
    /// For a file: the times of its first and last samples, and whether the sampler keeps it open.
    pub first_used_at: Cell<u64>,
    pub used_at: Cell<u64>,
    pub is_open: Cell<bool>,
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
    Label(FrameKind, Arc<str>),
    /// The same, for a native frame that is hidden with a runtime's internal ones.
    Internal(&'static str),
}

/// A script frame, by indices into the list of script code that its stack, and later its interval, has.
#[derive(Clone, Copy)]
pub struct ScriptAddress {
    pub name_of: u32,
    pub file_of: u32,
    pub line: u32,
}

impl From<ScriptLine> for ScriptAddress {
    fn from(ScriptLine { name_of, file_of, line }: ScriptLine) -> Self {
        Self { name_of, file_of, line }
    }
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

impl Code {
    pub fn new(source: Source) -> Rc<Self> {
        Rc::new(Self::of(source))
    }

    pub fn label(kind: FrameKind, name: &str) -> Rc<Self> {
        Self::new(Source::Label(kind, name.into()))
    }

    pub fn of(source: Source) -> Self {
        let (first_used_at, used_at) = (Cell::new(u64::MAX), Cell::new(0));
        Self { source, keys: None, runtimes: Vec::new(), first_used_at, used_at, is_open: Cell::new(true) }
    }

    pub fn executable(&self) -> Option<&Arc<Executable>> {
        if let Source::Executable(executable) = &self.source { Some(executable) } else { None }
    }

    pub fn note_use(&self, now: u64) {
        self.first_used_at.set(now.min(self.first_used_at.get()));
        self.used_at.set(now.max(self.used_at.get()));
    }

    /// By when an address that was sampled at `time` is to be named. A file that has just appeared
    /// may be overwritten as soon as its process ends. The others can share a wake-up of the naming
    /// thread.
    pub fn naming_deadline(&self, time: u64) -> u64 {
        match self.executable() {
            None => u64::MAX,
            Some(_) if time.saturating_sub(self.first_used_at.get()) < SETTLING_TIME => 0,
            Some(_) => time + NAMING_DELAY,
        }
    }

    /// False for a file that has been closed, or written to.
    pub fn is_ready(&self) -> bool {
        self.executable().is_none_or(|executable| self.is_open.get() && !executable.has_changed())
    }

    pub fn release(&self) {
        self.is_open.set(false);
        self.executable().inspect(|executable| executable.release());
    }
}

/// A frame before it is named. An executable's address is in the file's own numbering.
pub type RawFrame = (Rc<Code>, u64);
