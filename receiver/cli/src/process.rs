//! The agent's own process: its limits, its heap, its signals and its output.

use std::fmt::Display;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::sync::OnceLock;

use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use tokio::signal::unix::{self, SignalKind};

/// Writes a line to standard output. Unlike `println!`, it survives a closed pipe.
pub fn print(line: impl Display) {
    let _ = writeln!(io::stdout(), "{line}");
}

/// The process that has a thread with this id. A process's own id is that of its first thread.
pub fn of_thread(id: u32) -> Option<u32> {
    let status = std::fs::read(format!("/proc/{id}/status")).ok()?;
    String::from_utf8_lossy(&status).lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok())
}

/// Writes a line to standard error, in order with the log.
pub fn say(line: impl Display) {
    crate::standard_error::write_line(line.to_string());
}

pub fn is_in_host_pid_namespace() -> bool {
    /// The inode number that the kernel reserves for the first PID namespace.
    const HOST_PID_NAMESPACE: u64 = 0xefff_fffc;
    std::fs::metadata("/proc/self/ns/pid").is_ok_and(|namespace| namespace.ino() == HOST_PID_NAMESPACE)
}

static FIRST_DESCRIPTOR_LIMIT: OnceLock<Rlimit> = OnceLock::new();

/// Sampled files and probes each take a descriptor, and a large host has thousands.
pub fn raise_descriptor_limit() {
    let maximum = FIRST_DESCRIPTOR_LIMIT.get_or_init(|| getrlimit(Resource::Nofile)).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}

/// Gives a command the limit that it would have had without stacktap.
pub fn restore_descriptor_limit(command: &mut tokio::process::Command) {
    if let Some(&limit) = FIRST_DESCRIPTOR_LIMIT.get() {
        // SAFETY: between fork and exec this makes one system call, and allocates nothing.
        unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Nofile, limit)?)) };
    }
}

/// Tunes glibc's allocator. Memory passes from thread to thread here, so a single arena wastes the least. A
/// fixed mmap threshold keeps large buffers out of the heap, which would never give their pages back.
pub fn tune_allocator() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `mallopt` only sets numbers, and no other thread runs yet.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 256 << 10);
    }
}

/// Gives free heap pages back to the kernel.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: `malloc_trim` takes the allocator's lock and touches only free memory.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// SIGINT and SIGTERM. From its creation on, neither ends the process.
pub struct StopSignals {
    interrupt: unix::Signal,
    terminate: unix::Signal,
    hang_up: Option<unix::Signal>,
}

impl StopSignals {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            interrupt: unix::signal(SignalKind::interrupt())?,
            terminate: unix::signal(SignalKind::terminate())?,
            hang_up: None,
        })
    }

    /// Adds SIGHUP, unless `nohup` has set it to be ignored.
    pub fn or_hang_up(self) -> io::Result<Self> {
        let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
        let ignored = status
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok());
        let is_ignored = ignored.is_some_and(|mask| mask >> (libc::SIGHUP - 1) & 1 == 1);
        Ok(Self { hang_up: (!is_ignored).then(|| unix::signal(SignalKind::hangup())).transpose()?, ..self })
    }

    pub async fn next(&mut self) -> Signal {
        tokio::select! {
            _ = self.interrupt.recv() => Signal::INT,
            _ = self.terminate.recv() => Signal::TERM,
            Some(()) = async { self.hang_up.as_mut()?.recv().await } => Signal::HUP,
        }
    }
}
