//! Reads what the kernel side could not make into samples.

use std::sync::atomic::Ordering;

use aya::maps::{self, MapData};
use hashbrown::HashMap;

use crate::Error;
use crate::abi::{LOSS_REASONS, Loss, LossBoard, LossKey, LossReason, SampleHeader};
use crate::shared_memory::SharedMemory;

// SAFETY: the struct is integers with no padding.
unsafe impl aya::Pod for LossKey {}
// SAFETY: the struct is integers with no padding.
unsafe impl aya::Pod for Loss {}

/// An entry that has not grown for this long is deleted. Deleting one that is in use would lose a sample.
const REST_NANOS: u64 = 200_000_000;

/// Occurrences of one event that were lost for one reason.
pub struct Lost {
    /// Has their sum as its value. Its `pid` is 0 if their process is not known.
    pub header: SampleHeader,
    pub reason: LossReason,
}

pub struct Losses {
    by_process: maps::HashMap<MapData, LossKey, Loss>,
    board: SharedMemory,
    seen: HashMap<LossKey, u64>,
    seen_on_board: [u64; size_of::<LossBoard>() / 8],
}

impl Losses {
    pub(crate) fn new(
        by_process: maps::HashMap<MapData, LossKey, Loss>,
        board: &MapData,
    ) -> Result<Self, Error> {
        let board =
            SharedMemory::map(board.fd(), size_of::<LossBoard>()).map_err(Error::io("map the losses"))?;
        Ok(Self { by_process, board, seen: HashMap::new(), seen_on_board: [0; _] })
    }

    /// What has been lost since the last call. Without any, it makes no system call.
    pub fn take(&mut self, now: u64) -> Vec<Lost> {
        let (board, mut found) = (self.board.atomics(), Vec::new());
        let mut growth = |word: usize| {
            let sum = board[word].load(Ordering::Acquire);
            sum - std::mem::replace(&mut self.seen_on_board[word], sum)
        };
        if growth(0) == 0 && self.seen.is_empty() {
            return found;
        }
        for index in 0..board.len() as u32 - 1 {
            let (event, value) = (index / LOSS_REASONS, growth(1 + index as usize));
            let header = SampleHeader { event, value, time: now, ..SampleHeader::default() };
            found.push(Lost { header, reason: index % LOSS_REASONS });
        }

        let entries: Vec<_> = self.by_process.iter().flatten().collect();
        for (key, Loss { value, time, cgroup_key, flags, name }) in entries {
            let growth = value - self.seen.insert(key, value).unwrap_or(0);
            if growth == 0 && value > 0 && time + REST_NANOS < now && self.by_process.remove(&key).is_ok() {
                self.seen.remove(&key);
            }
            let LossKey { generation, pid, event, reason } = key;
            let (tid, event, flags) = (pid, event.into(), flags as u32);
            let header = SampleHeader {
                pid,
                tid,
                time,
                cgroup_key,
                generation,
                event,
                flags,
                ..SampleHeader::default()
            };
            found.push(Lost {
                header: SampleHeader { thread_name: name, value: growth, ..header },
                reason: reason.into(),
            });
        }
        found.retain(|lost| lost.header.value > 0);
        found
    }
}
