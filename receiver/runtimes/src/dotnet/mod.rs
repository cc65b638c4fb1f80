//! .NET.

use std::sync::Arc;

use stacktap_binary::{Executable, Symbol};
use stacktap_model::FrameKind;

use crate::{Image, Language, Runtime, Unsupported};

pub static LANGUAGE: Language = Language {
    key: "dotnet",
    name: ".NET",
    frame_kind: FrameKind::script("dotnet"),
    marker: "g_dacTable",
    is_likely_name: |_| false,
    is_internal: |_| false,
    internal_modules: &[],
    reads_perf_maps: true,
    call_probes: None,
    own_heap: None,
    wait: |_| None,
    start: |_| Box::new(Unwalked),
};

struct Unwalked;

impl Runtime for Unwalked {
    fn recognise(&self, _: &Arc<Executable>, _: Symbol) -> Result<Box<dyn Image>, Unsupported> {
        Err(Unsupported {
            runtime: LANGUAGE.name,
            version: "of this build".into(),
            problem: Unsupported::UNKNOWN,
        })
    }
}
