//! What a .NET thread waits for.

use stacktap_model::Wait;

use crate::waits::{Rules, Waiting};

const WAITS: &Rules = &[
    (Wait::Timer, &["System.Threading.Thread.Sleep*"]),
    (
        Wait::Child,
        &[
            "System.Threading.Thread.Join*",
            "System.Diagnostics.Process.WaitForExit*",
            "System.Threading.Tasks.Task.Wait*",
            "System.Threading.Tasks.Task.InternalWait*",
            "System.Threading.Tasks.Task.SpinThenBlockingWait",
        ],
    ),
    (
        Wait::Idle,
        &[
            "System.Threading.LowLevelLifoSemaphore.Wait*",
            "System.Threading.PortableThreadPool.GateThread.GateThreadStart",
            "System.Threading.PortableThreadPool.WaitThread.WaitThreadStart",
            "System.Threading.TimerQueue.TimerThread",
            "Microsoft.AspNetCore.Server.Kestrel.Core.Internal.Infrastructure.Heartbeat.TimerLoop",
        ],
    ),
];

pub(super) fn wait(waiting: &Waiting<'_>) -> Option<Wait> {
    waiting.is_runtime_at_rest().then_some(Wait::Idle).or_else(|| waiting.within(WAITS))
}
