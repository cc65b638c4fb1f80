//! The languages whose own frames can be found.

use crate::{hotspot, python, ruby, v8};

#[derive(Clone, Copy, Debug)]
pub struct Options {
    pub python: bool,
    pub ruby: bool,
    pub java: bool,
    pub javascript: bool,
    /// Whether other generated code is named from `/tmp/perf-PID.map`.
    pub perf_maps: bool,
    /// Whether probes may give frames for a Python that is switched off or unknown.
    pub python_probes: bool,
    /// Else a script's file is its base name.
    pub full_paths: bool,
    /// Leaves out the native frames of the eval loop and of the machinery of calls.
    pub hide_interpreter_frames: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            python: true,
            ruby: true,
            java: true,
            javascript: true,
            perf_maps: true,
            python_probes: false,
            full_paths: true,
            hide_interpreter_frames: false,
        }
    }
}

impl Options {
    pub fn has_any_language(&self) -> bool {
        self.python || self.ruby || self.python_probes || self.java || self.javascript
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Language {
    Python,
    Ruby,
    Java,
    JavaScript,
}

impl Language {
    /// That of the runtime, whose version a warning gives.
    pub fn name(self) -> &'static str {
        match self {
            Self::Python => "Python",
            Self::Ruby => "Ruby",
            Self::Java => "Java",
            Self::JavaScript => "V8",
        }
    }

    /// Whether its frames lie on the native stack, and not on one of the interpreter's.
    pub fn is_compiled(self) -> bool {
        matches!(self, Self::Java | Self::JavaScript)
    }

    /// Whether a C function of the interpreter only runs script code or passes a call on.
    pub fn is_machinery(self, function: &str) -> bool {
        match self {
            Self::Python => python::is_machinery(function),
            Self::Ruby => ruby::is_machinery(function),
            Self::Java => hotspot::is_machinery(function),
            Self::JavaScript => v8::is_machinery(function),
        }
    }
}

#[derive(Clone, Debug, thiserror::Error)]
#[error("{} {version} {problem}, so it has only native frames", language.name())]
pub struct Unsupported {
    pub language: Language,
    pub version: String,
    pub problem: &'static str,
}

impl Unsupported {
    pub(crate) const UNKNOWN: &str = "is not a version that stacktap knows";
    pub const NOT_FOUND: &str = "has threads that cannot be read or are laid out unusually";
    pub(crate) const OTHER_LAYOUT: &str = "is not laid out as that version usually is";

    pub(crate) fn on_arm64(language: Language) -> Self {
        Self { language, version: "on arm64".into(), problem: "is not supported" }
    }
}
