//! What a Ruby thread waits for.

use stacktap_model::Wait;

use super::LANGUAGE;
use crate::waits::{Cause, Rules, Waiting, is_among, meaning};

/// For the innermost frame, since some take a block. Ruby waits in all of these on a futex or an eventfd.
const WAITS: &Rules = &[
    (Wait::Timer, &["Kernel#sleep", "Kernel.sleep"]),
    (Wait::Child, &["Thread#join", "Thread#value", "Process.wait*", "Process::Status.wait", "Kernel#system"]),
    (
        Wait::Lock,
        &[
            "Thread::Mutex#*",
            "Monitor#*",
            "Thread::Monitor#*",
            "Thread::SizedQueue#push",
            "Thread::SizedQueue#<<",
        ],
    ),
];
const QUEUES: &[&str] = &[
    "Thread::Queue#*",
    "Thread::SizedQueue#*",
    "Thread::Mutex#sleep",
    "Thread::ConditionVariable#wait",
    "Thread.stop",
];
const PLUMBING: &[&str] = &["Thread::*", "Monitor*", "Kernel#loop"];

pub(super) fn wait(waiting: &Waiting<'_>) -> Option<Wait> {
    let innermost = waiting.scripts().next()?;
    if is_among(innermost, QUEUES) {
        let own = waiting
            .scripts()
            .filter(|method| !is_among(method, PLUMBING) && !method.name.starts_with("block "));
        return Some(waiting.in_queue(own.count()));
    }
    // A thread sleeps on one condition for all its purposes, so this is the purpose that is left.
    let is_for_turn = || waiting.cause == Cause::Futex && waiting.is_called_by(&LANGUAGE);
    meaning(innermost, WAITS).or_else(|| is_for_turn().then_some(Wait::Gil))
}
