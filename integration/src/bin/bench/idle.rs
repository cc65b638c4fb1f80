//! How often a profiler wakes up on a host where nothing runs.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use stacktap_integration::Agent;
use stacktap_integration::mock::{Mock, Reply};

use crate::usage;

/// The default one.
const INTERVAL: Duration = Duration::from_secs(10);
const INTERVALS: u32 = 3;

/// Each time that a thread has gone to sleep, it is woken once.
fn sleeps(pid: u32) -> u64 {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten();
    let statuses = threads.flat_map(|thread| fs::read_to_string(thread.path().join("status")));
    statuses.filter_map(|status| usage::field(&status, "voluntary_ctxt_switches")).sum()
}

pub fn wake_ups() -> String {
    // A Collector has timers of its own, and would be sampled now and then.
    let server = Mock::start(true, |_, _| Reply::status(0, &[]));
    Agent::configure_with("", &[("otlp_grpc", format!("endpoint: '{}'", server.endpoint))], "");
    let agent = Agent::from_file();
    let read = || (sleeps(agent.0.pid()), usage::process_seconds(agent.0.pid()));
    sleep(INTERVAL * 3 / 2);
    let before = read();
    sleep(INTERVAL * INTERVALS);
    let (after, seconds) = (read(), (INTERVAL * INTERVALS).as_secs_f64());
    format!(
        "On an idle host the agent's threads wake up {:.1} times a second, and take {:.3}% of a core",
        (after.0 - before.0) as f64 / seconds,
        100.0 * (after.1 - before.1) / seconds
    )
}
