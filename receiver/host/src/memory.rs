//! The memory of a running process.

use crate::{Host, Result};

/// A read never stops the process, but the process can make it wait for ever: read with a deadline.
#[derive(Clone, Copy)]
pub struct ProcessMemory {
    pub host: Host,
    pub pid: u32,
    /// Stands in for the first thread once that has ended.
    pub tid: u32,
}

impl ProcessMemory {
    /// Through the process's first thread.
    pub fn of(host: Host, pid: u32) -> Self {
        Self { host, pid, tid: pid }
    }

    /// Returns how many bytes, from the first, could be read.
    pub fn copy(&self, address: u64, out: &mut [u8]) -> usize {
        match self.host.read_memory(self.pid, address, out) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {
                self.host.read_memory(self.tid, address, out)
            }
            result => result,
        }
        .unwrap_or(0)
    }

    /// Runs `read`, and gives up on it if the process holds it up.
    pub fn within_deadline<T: Send + 'static>(
        self,
        read: impl FnOnce(Self) -> T + Send + 'static,
    ) -> Result<T> {
        self.host.within_deadline(self.pid, move || read(self))
    }
}
