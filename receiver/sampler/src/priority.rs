//! Gets the agent's threads their CPU time on a saturated host.
//!
//! Their work is bounded by the rate of samples, so a greater weight makes them take no more time. It
//! only lets them take it before a ring overflows.

use rustix::process::{getpriority_process, setpriority_process};

#[derive(Clone, Copy)]
pub enum Urgency {
    /// The kernel does not wait for it.
    Draining = -20,
    /// It has a backlog to fall back on.
    Delivering = -10,
}

/// For the calling thread, and for the threads and processes that it starts from now on. It needs
/// `CAP_SYS_NICE`. Whoever has made the agent nicer than usual is obeyed.
pub fn raise_priority(urgency: Urgency) {
    let thread = Some(rustix::thread::gettid());
    if getpriority_process(thread).is_ok_and(|nice| (urgency as i32..=0).contains(&nice)) {
        let _ = setpriority_process(thread, urgency as i32);
    }
}
