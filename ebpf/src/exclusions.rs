//! The processes and cgroups whose ticks the kernel drops before it does any work for them.

use std::sync::atomic::{AtomicU64, Ordering};

use aya::maps::MapData;

use crate::Error;
use crate::memory::SharedMemory;
use crate::shared::{Bucket, DIRECTORY_WAYS, EXCLUSION_BUCKETS};

/// A set of samples' `process_key`s and `cgroup_key`s. It may forget one; the samples then come
/// through again, and are dropped in user space.
pub struct Exclusions {
    memory: SharedMemory,
    insertions: usize,
}

impl Exclusions {
    pub const CAPACITY: usize = (EXCLUSION_BUCKETS * DIRECTORY_WAYS) as usize;

    pub(crate) fn new(map: &MapData) -> Result<Self, Error> {
        let memory = SharedMemory::map(map.fd(), EXCLUSION_BUCKETS as usize * size_of::<Bucket>());
        Ok(Self { memory: memory.map_err(Error::io("map the list of exclusions"))?, insertions: 0 })
    }

    fn bucket(&self, key: u64) -> &[AtomicU64] {
        let first = ((key >> 32) as u32 % EXCLUSION_BUCKETS * DIRECTORY_WAYS) as usize;
        &self.memory.atomics()[first..first + DIRECTORY_WAYS as usize]
    }

    fn entry(&self, key: u64, holding: u64) -> Option<&AtomicU64> {
        self.bucket(key).iter().find(|entry| entry.load(Ordering::Relaxed) == holding)
    }

    pub fn insert(&mut self, key: u64) {
        self.insertions += 1;
        let victim = &self.bucket(key)[self.insertions % DIRECTORY_WAYS as usize];
        self.entry(key, key).or(self.entry(key, 0)).unwrap_or(victim).store(key, Ordering::Relaxed);
    }

    pub fn remove(&mut self, key: u64) {
        if let Some(entry) = self.entry(key, key) {
            entry.store(0, Ordering::Relaxed);
        }
    }
}
