//! What a Python thread or an asyncio task waits for.

use stacktap_model::Wait;

use crate::waits::{Cause, Rules, Waiting, is_among, meaning};

const WAITS: &Rules = &[
    (
        Wait::Child,
        &[
            "threading.py: Thread.join",
            "threading.py: _shutdown",
            "subprocess.py: Popen.communicate",
            "subprocess.py: Popen.wait",
            "_base.py: Future.result",
            "_base.py: as_completed",
            "_base.py: wait",
            "pool.py: ApplyResult.*",
            "process.py: BaseProcess.join",
            "taskgroups.py: *",
            "threads.py: to_thread",
            "subprocess.py: Process.*",
        ],
    ),
    (Wait::Timer, &["tasks.py: sleep"]),
    (
        Wait::Network,
        &[
            "streams.py: *",
            "selector_events.py: BaseSelectorEventLoop.sock_recv*",
            "selector_events.py: BaseSelectorEventLoop.sock_send*",
            "selector_events.py: BaseSelectorEventLoop.sock_connect",
            "base_events.py: BaseEventLoop.create_connection",
            "base_events.py: BaseEventLoop.getaddrinfo",
        ],
    ),
];
/// Only for the innermost frame.
const LEAVES: &Rules = &[
    (
        Wait::Idle,
        &[
            "thread.py: _worker",
            "base_events.py: Server.serve_forever",
            "selector_events.py: BaseSelectorEventLoop.sock_accept",
        ],
    ),
    (Wait::Lock, &["locks.py: *"]),
    // From 3.14 the tasks that it waits for come after it.
    (Wait::Child, &["tasks.py: _wait"]),
];
const QUEUES: &[&str] = &[
    "queue.py: Queue.get",
    "queues.py: Queue.get",
    "queues.py: SimpleQueue.get",
    "threading.py: Event.wait",
];
const PLUMBING: &[&str] = &[
    "<module>",
    "threading.py: *",
    "queue.py: *",
    "queues.py: *",
    // These are of multiprocessing.
    "connection.py: *",
    "context.py: *",
    "pool.py: *",
    "popen_fork.py: *",
    "process.py: *",
    "synchronize.py: *",
];

pub(super) fn wait(waiting: &Waiting<'_>) -> Option<Wait> {
    let innermost = waiting.scripts().next()?;
    if waiting.cause == Cause::Futex && waiting.has(&["take_gil*"]) {
        return Some(Wait::Gil);
    }
    let depth = || waiting.scripts().filter(|function| !is_among(function, PLUMBING)).count();
    let by_queue = || waiting.has(QUEUES).then(|| waiting.in_queue(depth()));
    meaning(innermost, LEAVES).or_else(|| waiting.within(WAITS)).or_else(by_queue)
}
