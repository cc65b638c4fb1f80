//! Why a stack is cut.

use stacktap_runtimes::Language;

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
    /// Both stacks are whole, but they do not match.
    Misfit,
    /// Another runtime of the process has the script frames.
    SecondRuntime,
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
                            ScriptCut::Misfit => concat!($name, " order unknown"),
                            ScriptCut::SecondRuntime => concat!($name, " beside another runtime"),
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
