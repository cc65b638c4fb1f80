//! What a Java thread waits for.

use stacktap_model::Wait;

use crate::waits::{Cause, Rules, Waiting, is_among};

const WAITS: &Rules = &[
    (Wait::Timer, &["java.lang.Thread.sleep*"]),
    (
        Wait::Child,
        &[
            "java.lang.Thread.join",
            "java.lang.ProcessImpl.waitFor",
            "java.lang.UNIXProcess.waitFor",
            "java.util.concurrent.FutureTask.get",
            "java.util.concurrent.CompletableFuture.waitingGet",
            "java.util.concurrent.CompletableFuture.timedGet",
        ],
    ),
    (
        Wait::Idle,
        &[
            "java.util.concurrent.ThreadPoolExecutor.getTask",
            "java.util.concurrent.ForkJoinPool.awaitWork",
            "java.lang.ref.Reference.waitForReferencePendingList",
            "java.lang.ref.Reference.tryHandlePending",
            "java.lang.ref.ReferenceQueue.remove*",
            "org.apache.tomcat.util.threads.ThreadPoolExecutor.getTask",
            "org.eclipse.jetty.util.thread.QueuedThreadPool$Runner.idleJobPoll",
        ],
    ),
];

pub(super) fn wait(waiting: &Waiting<'_>) -> Option<Wait> {
    let depth = || {
        waiting
            .scripts()
            .filter(|method| {
                !is_among(method, &["java.*", "jdk.*", "sun.*"]) && !method.name.contains("$$Lambda")
            })
            .count()
    };
    let is_in_queue = || {
        waiting
            .scripts()
            .any(|method| method.name.ends_with("Queue.take") || method.name.ends_with("Queue.poll"))
            || (depth() == 0 && waiting.has(&["java.lang.Object.wait*"]))
    };
    let by_queue = || (waiting.cause == Cause::Futex && is_in_queue()).then(|| waiting.in_queue(depth()));
    waiting.is_runtime_at_rest().then_some(Wait::Idle).or_else(|| waiting.within(WAITS)).or_else(by_queue)
}
