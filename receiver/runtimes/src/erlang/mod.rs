//! Erlang and Elixir, on the BEAM with its JIT. Its layout is read from the process.

mod arm64;
mod fresh_frames;
mod functions;
mod instance;
mod layout;
mod names;
mod program;
mod stacks;
#[cfg(test)]
mod tests;
mod x86_64;

use stacktap_model::{FrameKind, Wait};

use crate::waits::Waiting;
use crate::{Language, OwnHeap};

pub static LANGUAGE: Language = Language {
    key: "erlang",
    name: "Erlang",
    frame_kind: FrameKind::script("beam"),
    // From OTP 29 the BEAM exports only what drivers and NIFs may call.
    marker: "erl_drv_thread_create",
    is_likely_name: |name| name.starts_with(b"beam."),
    is_internal,
    internal_modules: &[],
    reads_perf_maps: false,
    code_file: Some(b"/memfd:vmem (deleted)"),
    call_probes: None,
    own_heap: Some(OwnHeap { switch: Some(("ERL_FLAGS", "+Mea min")), ..OwnHeap::of("terms and binaries") }),
    wait,
    start: |_| Box::new(instance::BeamRuntime),
};

/// These sleep on the same events as a thread that has no work.
const LOCKS: &[&str] = &[
    "erts_proc_lock_failed",
    "ethr_mutex_lock*",
    "ethr_rwmutex_*",
    "pthread_mutex_lock",
    "___pthread_mutex_lock",
    "__pthread_mutex_lock*",
    "erts_thr_progress_block",
];
/// A thread is at work in these, also if it has no Erlang frames.
const WORK: &[&str] = &["erts_call_dirty_*", "beam_jit_call_*", "erts_port_task_execute"];

fn is_internal(function: &str) -> bool {
    ["process_main", "erts_dirty_process_main", "erts_call_dirty_bif", "erts_call_dirty_nif"]
        .contains(&function)
        || ["beam_jit_call_bif", "beam_jit_call_nif"].iter().any(|name| function.starts_with(name))
}

/// An Erlang process that waits has no thread. So a thread of the BEAM that sleeps outside any waits for work.
fn wait(waiting: &Waiting<'_>) -> Option<Wait> {
    if waiting.has(LOCKS) {
        return Some(Wait::Lock);
    }
    let is_at_work =
        waiting.scripts().next().is_some() || waiting.has(WORK) || !waiting.is_called_by(&LANGUAGE);
    (waiting.is_whole && !is_at_work).then_some(Wait::Idle)
}
