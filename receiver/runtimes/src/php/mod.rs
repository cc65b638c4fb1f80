//! PHP.

mod frames;
mod instance;
mod jit;
mod layout;
mod names;

use stacktap_model::{FrameKind, Wait};

use crate::waits::{Cause, Waiting};
use crate::{Language, OwnHeap};

pub static LANGUAGE: Language = Language {
    key: "php",
    name: "PHP",
    frame_kind: FrameKind::script("php"),
    marker: "execute_ex",
    is_likely_name: |name| name.starts_with(b"php"),
    is_internal,
    internal_modules: &[],
    reads_perf_maps: true,
    code_file: None,
    call_probes: None,
    own_heap: Some(OwnHeap {
        switch: Some(("USE_ZEND_ALLOC", "0")),
        ..OwnHeap::of("the values of a request")
    }),
    wait,
    start: |_| Box::new(instance::PhpRuntime),
};

/// A worker of FPM whose server keeps the connection waits for its next request by reading from that. A stripped
/// one has no name for that function, but has for those that serve a request.
fn wait(waiting: &Waiting<'_>) -> Option<Wait> {
    let is_between_requests = waiting.has(&["__libc_start_main*"])
        && waiting.scripts().next().is_none()
        && !waiting.has(&["php_*", "sapi_*", "zend_*"]);
    (waiting.cause == Cause::Likely(Wait::Network) && is_between_requests && waiting.is_called_by(&LANGUAGE))
        .then_some(Wait::Idle)
}

fn is_internal(function: &str) -> bool {
    const PREFIXES: [&str; 18] = [
        "ZEND_",
        "_call_user_function",
        "do_cli",
        "execute_ex",
        "execute_internal",
        "make_fcontext",
        "php_array_user_compare",
        "php_execute_script",
        "zend_call_function",
        "zend_call_known_",
        "zend_call_method",
        "zend_execute",
        "zend_fiber_execute",
        "zend_fiber_trampoline",
        "zend_generator_resume",
        "zflf_",
        "zif_",
        "zim_",
    ];
    PREFIXES.iter().any(|prefix| function.starts_with(prefix))
}
