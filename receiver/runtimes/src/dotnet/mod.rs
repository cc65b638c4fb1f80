//! .NET's CoreCLR. The kernel side finds each frame's method, and the metadata in the process names it.

mod bounds;
mod image;
mod instance;
mod layout;
mod metadata;
mod methods;
mod names;
mod pdb;
mod ready_to_run;
mod symbol_files;
#[cfg(test)]
mod tests;
mod waits;

use stacktap_model::FrameKind;

use crate::{Language, OwnHeap};

pub static LANGUAGE: Language = Language {
    key: "dotnet",
    name: ".NET",
    frame_kind: FrameKind::script("dotnet"),
    marker: "g_dacTable",
    is_likely_name: |name| name.starts_with(b"coreclr.so"),
    is_internal,
    internal_modules: &[],
    reads_perf_maps: false,
    code_file: Some(b"/memfd:doublemapper"),
    call_probes: None,
    own_heap: Some(OwnHeap::of("objects")),
    wait: waits::wait,
    start: |_| Box::<instance::DotnetRuntime>::default(),
};

/// The functions through which the runtime calls managed code. They have names only with its debug file.
fn is_internal(function: &str) -> bool {
    ["CallDescrWorker", "MethodDescCallSite::", "DispatchCallSimple", "ManagedThreadBase"]
        .iter()
        .any(|prefix| function.starts_with(prefix))
}
