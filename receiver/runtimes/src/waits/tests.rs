use stacktap_model::Line;

use super::*;

/// The stack is root first. A name may follow `FILE: `.
fn of(cause: Cause, kind: FrameKind, stack: &str) -> &'static str {
    let frame = |name: &str| {
        let (file, name) = name.split_once(": ").unwrap_or(("", name));
        let lines =
            Line::only(Function { name: name.into(), file: file.into(), ..Function::default() }.into());
        Frame { lines, ..Frame::named(if name == "[truncated]" { FrameKind::Truncated } else { kind }, "") }
    };
    classify(cause, Vec::from_iter(stack.rsplit(';').map(frame)).iter()).as_str()
}

#[test]
fn a_queue_is_idle_only_at_the_start_of_a_thread() {
    let native = |stack| of(Cause::Futex, FrameKind::Native, stack);
    assert_eq!(native("clone3;start_thread;worker;take;pthread_cond_wait"), "idle");
    assert_eq!(native("clone3;start_thread;worker;handle;borrow_connection;pthread_cond_wait"), "lock");
    assert_eq!(native("[truncated];borrow_connection;pthread_cond_wait"), "lock");
    assert_eq!(native("clone3;start_thread;worker;pthread_mutex_lock"), "lock");
}

#[test]
fn a_job_in_a_pool_is_not_idle() {
    let python = |stack| of(Cause::Futex, FrameKind::script("cpython"), stack);
    assert_eq!(python("threading.py: Thread.run;/lib/thread.py: _worker"), "idle");
    assert_eq!(python("threading.py: Thread.run;/lib/thread.py: _worker;app.py: job"), "lock");
    assert_eq!(python("threading.py: Thread.run;app.py: _worker"), "lock");
}

#[test]
fn the_outermost_function_says_what_a_goroutine_waits_for() {
    let go =
        |stack: &str| of(Cause::Suspended, FrameKind::Go, &format!("runtime.goexit;{stack};runtime.gopark"));
    assert_eq!(go("main.serve;net.(*TCPListener).accept;net.(*netFD).accept"), "idle");
    assert_eq!(go("main.query;net.(*netFD).Read"), "network");
    assert_eq!(go("main.main.gowrap1;main.worker;runtime.chanrecv2;runtime.chanrecv"), "idle");
    assert_eq!(go("main.handle;main.borrow;runtime.chanrecv2;runtime.chanrecv"), "lock");
    assert_eq!(go("runtime.gcBgMarkWorker"), "idle");
}
