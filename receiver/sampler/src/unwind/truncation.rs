//! Why a stack is truncated, and the frames that say so.

use std::rc::Rc;

use hashbrown::HashMap;
use stacktap_ebpf::abi::{self, Outcome};
use stacktap_model::FrameKind;
use stacktap_runtimes::{Language, ScriptTruncation};

use crate::files::{Code, RawFrame};

/// Why a stack does not reach the thread's first function, or lacks script frames.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Truncation {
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
    Script(&'static Language, ScriptTruncation),
}

/// The root frames of truncated stacks, each with the number of stacks that it has ended.
#[derive(Default)]
pub struct Markers(HashMap<Truncation, (Rc<Code>, u64)>);

impl Truncation {
    /// `None` for a walk that has reached the root.
    pub fn of(outcome: Outcome) -> Option<Self> {
        Some(match outcome {
            abi::OUTCOME_WHOLE => return None,
            abi::OUTCOME_TOO_DEEP => Self::TooDeep,
            abi::OUTCOME_NO_UNWIND_INFO => Self::NoUnwindInfo,
            abi::OUTCOME_UNSUPPORTED_RULE => Self::UnsupportedRule,
            abi::OUTCOME_UNSUPPORTED_ABI => Self::UnsupportedAbi,
            abi::OUTCOME_UNREADABLE_FILE => Self::UnreadableFile,
            abi::OUTCOME_STACK_SWITCH => Self::StackSwitch,
            abi::OUTCOME_UNKNOWN_CODE => Self::UnknownCode,
            abi::OUTCOME_NULL_RETURN => Self::NullReturn,
            _ => Self::UnreadableStack,
        })
    }

    /// The key of the language whose frames are missing, if they are a runtime's, and the reason.
    pub fn words(self) -> (Option<&'static str>, &'static str) {
        let reason = match self {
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
            Self::Script(language, truncation) => return (Some(language.key), truncation.reason()),
        };
        (None, reason)
    }
}

impl Markers {
    /// Counts one more stack.
    pub fn frame(&mut self, truncation: Truncation) -> RawFrame {
        let (marker, count) = self.0.entry(truncation).or_insert_with(|| {
            let name = match truncation.words() {
                (Some(language), reason) => format!("[truncated: {language} {reason}]"),
                (None, reason) => format!("[truncated: {reason}]"),
            };
            (Code::label(FrameKind::Truncated, &name), 0)
        });
        *count += 1;
        (Rc::clone(marker), 0)
    }

    /// Two may have the same words.
    pub fn counts(&self) -> impl Iterator<Item = (Truncation, u64)> {
        self.0.iter().map(|(&truncation, &(_, count))| (truncation, count))
    }
}
