//! The waits of C, C++, Rust and Go.

use stacktap_model::{Frame, FrameKind, Wait};

use super::{Cause, Rules, Waiting, is_among};

const NATIVE: &Rules = &[
    (Wait::Gil, &["take_gil*", "gvl_acquire_common*"]),
    (
        Wait::Child,
        &["pthread_join", "__pthread_clockjoin_ex", "__pthread_timedjoin_np", "std::thread::join*"],
    ),
    // A call that was interrupted goes on under another number.
    (Wait::Timer, &["clock_nanosleep*", "__clock_nanosleep*"]),
    // PostgreSQL waits for its locks as it does for its clients.
    (Wait::Lock, &["ProcSleep"]),
    (
        Wait::Idle,
        &[
            "pause",
            "tokio::runtime::scheduler::multi_thread::worker::Context::park*",
            "rayon_core::sleep::Sleep::sleep",
            "gomp_barrier_wait_end",
        ],
    ),
];

const QUEUES: &[&str] = &[
    "pthread_cond_*",
    "__pthread_cond_*",
    "___pthread_cond_*",
    "std::condition_variable::*",
    "std::sync::mpmc::*",
    "std::sync::poison::condvar::*",
    "std::sys::sync::condvar::*",
    "crossbeam_channel::*",
];
const PLUMBING: &[&str] = &[
    "_start",
    "start_thread",
    "clone*",
    "__*",
    "pthread_*",
    "syscall",
    "execute_native_thread_routine",
    "std::*",
    "<std::*",
    "void std::*",
    "core::*",
    "<core::*",
    "alloc::*",
    "<alloc::*",
    "crossbeam_channel::*",
];

const GOROUTINES: &Rules = &[
    (Wait::Timer, &["time.Sleep"]),
    (Wait::Child, &["sync.(*WaitGroup).Wait", "os/exec.(*Cmd).Wait"]),
    (Wait::Lock, &["sync.(*Mutex).Lock", "sync.(*RWMutex).*", "sync.(*Cond).Wait"]),
    (
        Wait::Network,
        &["net.(*netFD).*", "net/http.(*persistConn).roundTrip", "net/http.(*Transport).getConn"],
    ),
    (
        Wait::Idle,
        &[
            "net.(*TCPListener).accept",
            "net.(*UnixListener).accept",
            "net/http.(*connReader).backgroundRead",
            "net/http.(*persistConn).readLoop",
            "net/http.(*persistConn).writeLoop",
            "runtime.block",
        ],
    ),
];

pub(super) fn is_in_c_library(frame: &Frame) -> bool {
    ["libc.so", "libc-", "libpthread", "ld-musl", "libstdc++", "libc++"]
        .iter()
        .any(|name| frame.module().starts_with(name))
}

pub(super) fn wait(waiting: &Waiting<'_>) -> Option<Wait> {
    if waiting.cause == Cause::Suspended {
        return waiting
            .frames
            .first()
            .filter(|leaf| leaf.kind == FrameKind::Go)
            .and_then(|_| of_goroutine(waiting));
    }
    // Go's scheduler puts a thread to sleep only for lack of a goroutine to run.
    let leaf = waiting.functions().next()?;
    if is_among(leaf, &["runtime.futex*", "runtime.usleep*"]) {
        return Some(if waiting.has(&["runtime.lock2"]) { Wait::Lock } else { Wait::Idle });
    }
    // Inlined functions do not count, so that debug information makes no difference.
    let is_own = |frame: &&&Frame| {
        !is_in_c_library(frame) && frame.lines.last().is_some_and(|line| !is_among(&line.function, PLUMBING))
    };
    let is_queue =
        || waiting.cause == Cause::Futex && waiting.scripts().next().is_none() && waiting.has(QUEUES);
    waiting
        .within(NATIVE)
        .or_else(|| is_queue().then(|| waiting.in_queue(waiting.frames.iter().filter(is_own).count())))
}

fn of_goroutine(waiting: &Waiting<'_>) -> Option<Wait> {
    // The compiler wraps the call in a `go` statement.
    let is_own = |name: &&str| !name.starts_with("runtime.") && !name.contains(".gowrap");
    let own: Vec<_> = waiting.functions().map(|function| &*function.name).filter(is_own).collect();
    // One that `range` or `select` keeps waiting in its first function is a worker.
    let is_worker =
        own.len() == 1 && own[0] != "main.main" && waiting.has(&["runtime.chanrecv2", "runtime.selectgo"]);
    // Between two requests, Go's server waits for the first byte of the next.
    let is_kept_alive = own.ends_with(&["bufio.(*Reader).Peek", "net/http.(*conn).serve"]);
    if waiting.is_whole && (own.is_empty() || is_worker || is_kept_alive) {
        return Some(Wait::Idle);
    }
    let is_channel =
        || waiting.has(&["runtime.chanrecv", "runtime.chansend", "runtime.selectgo", "runtime.semacquire1"]);
    waiting.within(GOROUTINES).or_else(|| is_channel().then_some(Wait::Lock))
}
