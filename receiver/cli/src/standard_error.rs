//! Standard error, written by a thread of its own, so that nothing else waits for its reader.

use std::collections::VecDeque;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

/// Beyond this the oldest lines are dropped, since the last ones hold the totals.
const MAX_WAITING_BYTES: usize = 256 << 10;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

static QUEUE: Mutex<Queue> = Mutex::new(Queue {
    lines: VecDeque::new(),
    bytes: 0,
    is_writing: false,
    is_held: false,
    dropped: 0,
    untold: 0,
});
static CHANGED: Condvar = Condvar::new();

struct Queue {
    lines: VecDeque<String>,
    bytes: usize,
    is_writing: bool,
    is_held: bool,
    dropped: u64,
    /// The number of dropped lines that the log has not yet reported.
    untold: u64,
}

impl Queue {
    fn pop(&mut self) -> Option<String> {
        self.lines.pop_front().inspect(|line| self.bytes -= line.len())
    }
}

fn queue() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// `notice` formats the line that reports a number of dropped lines.
pub fn start(notice: fn(u64) -> String) -> std::io::Result<()> {
    std::thread::Builder::new().name("log".into()).spawn(move || write_for_ever(notice)).map(drop)
}

pub fn write_line(line: String) {
    let (line, mut queue) = (line + "\n", queue());
    while queue.bytes + line.len() > MAX_WAITING_BYTES && queue.pop().is_some() {
        queue.dropped += 1;
        queue.untold += 1;
    }
    queue.bytes += line.len();
    queue.lines.push_back(line);
    CHANGED.notify_all();
}

/// Waits until all has been written, unless the reader takes too long.
pub fn flush() {
    let is_busy = |queue: &mut Queue| queue.is_writing || !queue.lines.is_empty();
    drop(CHANGED.wait_timeout_while(queue(), FLUSH_TIMEOUT, is_busy));
}

/// Lines wait while the terminal shows something else.
pub fn hold(is_held: bool) {
    queue().is_held = is_held;
    CHANGED.notify_all();
}

pub fn dropped_lines() -> u64 {
    queue().dropped
}

fn write_for_ever(notice: fn(u64) -> String) {
    let mut waiting = queue();
    loop {
        let Some(line) = (!waiting.is_held).then(|| waiting.pop()).flatten() else {
            waiting.is_writing = false;
            CHANGED.notify_all();
            waiting = CHANGED.wait(waiting).unwrap_or_else(PoisonError::into_inner);
            continue;
        };
        waiting.is_writing = true;
        let untold = std::mem::take(&mut waiting.untold);
        drop(waiting);
        let text = if untold > 0 { format!("{}\n{line}", notice(untold)) } else { line };
        let is_written = write_all(text.as_bytes()).is_ok();
        waiting = queue();
        if !is_written {
            waiting.dropped += 1;
            waiting.untold += untold + 1;
        }
    }
}

/// In one write where it fits, so that it does not mix with the output of a recorded command.
fn write_all(mut bytes: &[u8]) -> Result<(), Errno> {
    let stream = std::io::stderr();
    while !bytes.is_empty() {
        match rustix::io::write(&stream, bytes) {
            Ok(0) => return Err(Errno::IO),
            Ok(count) => bytes = &bytes[count..],
            // Another process may have made the shared stream non-blocking.
            Err(Errno::AGAIN) => drop(poll(&mut [PollFd::new(&stream, PollFlags::OUT)], None)),
            Err(Errno::INTR) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
