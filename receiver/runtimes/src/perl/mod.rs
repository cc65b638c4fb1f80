//! Perl.

mod instance;
mod layout;
mod names;
mod order;
#[cfg(test)]
mod tests;

use stacktap_model::{FrameKind, Wait};

use crate::waits::{Rules, Waiting, is_among, meaning};
use crate::{Language, OwnHeap};

pub static LANGUAGE: Language = Language {
    key: "perl",
    name: "Perl",
    frame_kind: FrameKind::script("perl"),
    marker: "Perl_runops_standard",
    is_likely_name: |name| name.starts_with(b"perl"),
    is_internal,
    internal_modules: &[],
    reads_perf_maps: true,
    code_file: None,
    call_probes: None,
    own_heap: Some(OwnHeap::of("values that come from its arenas")),
    wait,
    start: |_| Box::new(instance::PerlRuntime),
};

fn is_internal(function: &str) -> bool {
    const PREFIXES: [&str; 12] = [
        "Perl_call_",
        "Perl_magic_methcall",
        "Perl_pp_entersub",
        "Perl_pp_entertry",
        "Perl_runops_",
        "S_docatch",
        "S_invoke_defer_block",
        "S_magic_methcall",
        "S_run_body",
        "S_sortcv",
        "invoke_defer_block",
        "perl_run",
    ];
    PREFIXES.iter().any(|prefix| function.starts_with(prefix))
}

/// Perl's built-in functions are system calls, which say what they wait for. These two modules use a futex.
fn wait(waiting: &Waiting<'_>) -> Option<Wait> {
    const WAITS: &Rules = &[(Wait::Lock, &["Thread::Semaphore::down*", "Thread::Queue::enqueue"])];
    const PLUMBING: &[&str] = &["Thread::Queue::*", "(*"];
    let innermost = waiting.scripts().next()?;
    if is_among(innermost, &["Thread::Queue::dequeue*"]) {
        return Some(waiting.in_queue(waiting.scripts().filter(|sub| !is_among(sub, PLUMBING)).count()));
    }
    meaning(innermost, WAITS)
}
