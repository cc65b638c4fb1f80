//! Says what a thread or a task waits for, from what the kernel knows and from its stack.
//!
//! `idle` is hidden by default, so it is said only of a wait that is sure to be one for work, or of one in a
//! queue right at the start of a thread.

mod compiled;
#[cfg(test)]
mod tests;

use stacktap_ebpf::abi::{self, SampleHeader};
use stacktap_model::{Frame, FrameKind, Function, Wait};

use crate::common::code::base_name;
use crate::registry::library_name;
use crate::{LANGUAGES, Language};

/// A worker takes its next job from its own first function, or through one more.
const MAX_WORKER_DEPTH: usize = 2;

/// What is known of a wait before its stack has names.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Cause {
    /// No stack can change it.
    Certain(Wait),
    /// By its system call. A runtime may use that call for another purpose.
    Likely(Wait),
    Futex,
    /// A task or a goroutine, which has made no system call.
    Suspended,
}

impl Cause {
    /// For a sample of `off_cpu`.
    pub fn of(header: &SampleHeader) -> Self {
        match (header.block_state.into(), header.sleep_cause.into()) {
            (abi::BLOCK_WAITING, _) => Self::Certain(Wait::Cpu),
            (abi::BLOCK_THROTTLED, _) => Self::Certain(Wait::Throttled),
            (_, abi::SLEEP_DISK) => Self::Certain(Wait::Disk),
            (_, abi::SLEEP_SOCKET) => Self::Likely(Wait::Network),
            (_, abi::SLEEP_FOR_WORK) => Self::Likely(Wait::Idle),
            (_, abi::SLEEP_TIMER) => Self::Likely(Wait::Timer),
            (_, abi::SLEEP_CHILD) => Self::Likely(Wait::Child),
            (_, abi::SLEEP_LOCK) => Self::Likely(Wait::Lock),
            (_, abi::SLEEP_FUTEX) => Self::Futex,
            _ => Self::Likely(Wait::Other),
        }
    }
}

/// Each wait with the functions that mean it. A name may end in `*`, and may follow `FILE: `.
pub(crate) type Rules = [(Wait, &'static [&'static str])];

/// The user's side of a stack that waits.
pub struct Waiting<'a> {
    pub(crate) cause: Cause,
    /// Leaf first.
    frames: Vec<&'a Frame>,
    pub(crate) is_whole: bool,
}

/// The frames are leaf first.
pub fn classify<'a>(cause: Cause, stack: impl Iterator<Item = &'a Frame>) -> Wait {
    let by_call = match cause {
        Cause::Certain(wait) => return wait,
        Cause::Likely(wait) => wait,
        Cause::Futex => Wait::Lock,
        Cause::Suspended => Wait::Other,
    };
    let mut frames: Vec<_> = stack.filter(|frame| frame.kind != FrameKind::Kernel).collect();
    let is_whole = frames.pop_if(|root| root.kind == FrameKind::Truncated).is_none() && !frames.is_empty();
    let waiting = Waiting { cause, frames, is_whole };
    let by_language = || (waiting.language()?.wait)(&waiting);
    by_language().or_else(|| compiled::wait(&waiting)).unwrap_or(by_call)
}

pub(crate) fn is_among(function: &Function, names: &[&str]) -> bool {
    names.iter().any(|name| {
        let (file, name) = name.split_once(": ").map_or((None, *name), |(file, name)| (Some(file), name));
        name.strip_suffix('*').map_or(name == &*function.name, |start| function.name.starts_with(start))
            && file.is_none_or(|file| file == base_name(&function.file))
    })
}

pub(crate) fn meaning(function: &Function, rules: &Rules) -> Option<Wait> {
    rules.iter().find(|(_, names)| is_among(function, names)).map(|&(wait, _)| wait)
}

impl<'a> Waiting<'a> {
    /// That of the innermost script frame, or else of the runtime that the thread belongs to.
    fn language(&self) -> Option<&'static Language> {
        let mut languages = LANGUAGES.iter().copied().filter(|language| language.frame_kind.is_script());
        match self.frames.iter().find(|frame| frame.kind.is_script()) {
            Some(frame) => languages.find(|language| language.frame_kind == frame.kind),
            None => languages.find(|language| self.frames.iter().any(|frame| is_in_runtime(frame, language))),
        }
    }

    /// Leaf first, with the inlined ones.
    pub(crate) fn functions(&self) -> impl DoubleEndedIterator<Item = &'a Function> {
        self.frames.iter().flat_map(|frame| &frame.lines).map(|line| &*line.function)
    }

    pub(crate) fn has(&self, names: &[&str]) -> bool {
        self.functions().any(|function| is_among(function, names))
    }

    /// For functions that do nothing but wait. The outermost knows best what the others are used for.
    pub(crate) fn within(&self, rules: &Rules) -> Option<Wait> {
        self.functions().rev().find_map(|function| meaning(function, rules))
    }

    pub(crate) fn scripts(&self) -> impl Iterator<Item = &'a Function> {
        let frames = self.frames.iter().filter(|frame| frame.kind.is_script());
        frames.flat_map(|frame| &frame.lines).map(|line| &*line.function)
    }

    /// Whether it is one of a runtime's own threads, such as a garbage collector's, between two jobs.
    pub(crate) fn is_runtime_at_rest(&self) -> bool {
        self.is_whole && self.cause == Cause::Futex && self.scripts().next().is_none()
    }

    /// Whether the runtime itself has made the call, and no extension.
    pub(crate) fn is_called_by(&self, language: &Language) -> bool {
        let mut native = self.frames.iter().take_while(|frame| !frame.kind.is_script());
        native.all(|frame| compiled::is_in_c_library(frame) || is_in_runtime(frame, language))
    }

    /// For a thread in a queue, with so many functions of the program's own on its stack. A deeper one is at
    /// work, and waits for something like a connection.
    pub(crate) fn in_queue(&self, depth: usize) -> Wait {
        if self.is_whole && depth <= MAX_WORKER_DEPTH { Wait::Idle } else { Wait::Lock }
    }
}

fn is_in_runtime(frame: &Frame, language: &Language) -> bool {
    (language.is_likely_name)(library_name(frame.module().as_bytes()))
}
