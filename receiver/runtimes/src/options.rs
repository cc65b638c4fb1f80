//! What the user can choose about script frames.

use crate::{LANGUAGES, Language};

#[derive(Clone, Debug)]
pub struct Options {
    /// Those whose stacks are walked.
    pub languages: Vec<&'static Language>,
    /// The language whose call probes may give frames, also where it is switched off or its version is unknown.
    pub probed: Option<&'static Language>,
    /// Whether other generated code is named from `/tmp/perf-PID.map`.
    pub perf_maps: bool,
    /// Else a script's file is its base name.
    pub full_paths: bool,
    /// Leaves out a runtime's internal frames: its eval loop, and the functions that pass calls on.
    pub hide_interpreter_frames: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            languages: LANGUAGES.into(),
            probed: None,
            perf_maps: true,
            full_paths: true,
            hide_interpreter_frames: false,
        }
    }
}

impl Options {
    pub fn wants(&self, language: &Language) -> bool {
        self.languages.contains(&language) || self.probed == Some(language)
    }

    pub fn has_any_language(&self) -> bool {
        !self.languages.is_empty() || self.probed.is_some()
    }
}
