//! A set of keys that the kernel side looks up in shared memory.

use std::sync::atomic::{AtomicU64, Ordering};

use aya::maps::MapData;

use crate::Error;
use crate::abi::{Bucket, DIRECTORY_WAYS, KNOWN_KEY_BUCKETS};
use crate::shared_memory::SharedMemory;

/// It may forget a key, so the answer must only save work. 0 is no key.
pub struct KeySet {
    memory: SharedMemory,
    buckets: u32,
    insertions: usize,
}

impl KeySet {
    pub(crate) fn new(map: &MapData, buckets: u32) -> Result<Self, Error> {
        let memory = SharedMemory::map(map.fd(), buckets as usize * size_of::<Bucket>());
        Ok(Self { memory: memory.map_err(Error::io("map a set of keys"))?, buckets, insertions: 0 })
    }

    /// One that no kernel reads, for a replay.
    pub fn in_memory(buckets: u32) -> std::io::Result<Self> {
        let memory = SharedMemory::anonymous(buckets as usize * size_of::<Bucket>())?;
        Ok(Self { memory, buckets, insertions: 0 })
    }

    /// For the kernel side's code to use in place of the map `known_keys`.
    pub(crate) fn known_keys_address(&self) -> *const u8 {
        assert_eq!(self.buckets, KNOWN_KEY_BUCKETS);
        self.memory.address()
    }

    pub fn capacity(&self) -> usize {
        (self.buckets * DIRECTORY_WAYS) as usize
    }

    fn bucket(&self, key: u64) -> &[AtomicU64] {
        let first = ((key >> 32) as u32 % self.buckets * DIRECTORY_WAYS) as usize;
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
        // Two CPUs may have added it at once.
        for entry in self.bucket(key) {
            let _ = entry.compare_exchange(key, 0, Ordering::Relaxed, Ordering::Relaxed);
        }
    }
}
