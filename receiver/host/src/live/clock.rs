//! The monotonic clock of the host, also from inside a time namespace.

use std::time::{SystemTime, UNIX_EPOCH};

use rustix::time::{ClockId, clock_gettime};

#[derive(Clone, Copy)]
pub struct Clock {
    /// How far the agent's time namespace runs ahead of the host.
    namespace_offset: i64,
}

impl Default for Clock {
    fn default() -> Self {
        let offsets = std::fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
        let offset = offsets.lines().find_map(|line| {
            let mut fields =
                line.strip_prefix("monotonic")?.split_whitespace().map(|field| field.parse::<i64>().ok());
            Some(fields.next()?? * 1_000_000_000 + fields.next()??)
        });
        Self { namespace_offset: offset.unwrap_or(0) }
    }
}

impl Clock {
    pub fn now(self) -> u64 {
        let time = clock_gettime(ClockId::Monotonic);
        (time.tv_sec * 1_000_000_000 + time.tv_nsec - self.namespace_offset) as u64
    }

    pub fn unix_offset(self) -> u64 {
        let unix = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        (unix.as_nanos() as u64).wrapping_sub(self.now())
    }
}
