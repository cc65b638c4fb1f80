//! The table store: a cache of unwind chunks, mapping lists and walk configurations that the kernel reads in place.
//!
//! Records are appended to a slab and never changed, so the kernel needs no lock. Any record may be
//! evicted: the next sample that needs it misses, and user space brings it back.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use aya::maps::{Array, ArrayOfMaps, IterableMap, MapData};
use stacktap_memory::{KernelMemory, Share};
use zerocopy::{FromBytes, IntoBytes};

use crate::abi::{
    Bucket, ConfigSet, DIRECTORY_BUCKETS, DIRECTORY_WAYS, Generation, KEY_CONFIGS, KEY_PROCESS, KEY_TRACES,
    MAX_MAPPINGS, Mapping, MappingList, SLAB_SHIFT, SLAB_SLACK_WORDS, SLAB_WORDS, TraceConfig,
};
use crate::configs::Uses;
use crate::shared_memory::SharedMemory;
use crate::{Chunk, Error};

const BPF_F_MMAPABLE: u32 = 1 << 10;
const SLAB_VALUE_WORDS: usize = (SLAB_WORDS + SLAB_SLACK_WORDS) as usize;
pub(crate) const SLAB_BYTES: usize = SLAB_WORDS as usize * 4;

/// Of walk configurations, through the reuse of one slab.
const MAX_KEPT_WORDS: u32 = SLAB_WORDS / 4;
/// Nothing tells which rows are in use, and a program that runs for long keeps hitting code that it will
/// not hit again. So the store only grows if it has filled up within this time.
const WORKING_SET_TIME: Duration = Duration::from_secs(300);

type SlabMap = Array<MapData, [u32; SLAB_VALUE_WORDS]>;

struct Slab {
    /// `None` in a store that no kernel reads.
    map: Option<SlabMap>,
    memory: SharedMemory,
    used_words: u32,
    emptied_at: Instant,
    /// The directory entry and the length of each record that was written here.
    records: Vec<(u64, u32)>,
    _counted: KernelMemory,
}

pub struct TableStore {
    directory: SharedMemory,
    slab_maps: Option<ArrayOfMaps<MapData, SlabMap>>,
    max_slabs: usize,
    pub(crate) config_uses: Uses,
    slabs: Vec<Slab>,
    current: usize,
    evictions: usize,
}

impl TableStore {
    pub(crate) fn new(directory: &MapData, slab_maps: ArrayOfMaps<MapData, SlabMap>) -> Result<Self, Error> {
        let directory = SharedMemory::map(directory.fd(), DIRECTORY_BUCKETS as usize * size_of::<Bucket>())
            .map_err(Error::io("map the unwind tables"))?;
        Self::with(directory, slab_maps.len() as usize, Some(slab_maps))
    }

    /// One that no kernel reads, for a replay.
    pub fn in_memory(max_slabs: usize) -> Result<Self, Error> {
        let directory = SharedMemory::anonymous(DIRECTORY_BUCKETS as usize * size_of::<Bucket>());
        Self::with(directory.map_err(Error::io("allocate the unwind tables"))?, max_slabs, None)
    }

    fn with(
        directory: SharedMemory,
        max_slabs: usize,
        slab_maps: Option<ArrayOfMaps<MapData, SlabMap>>,
    ) -> Result<Self, Error> {
        let (slabs, config_uses) = Default::default();
        let mut store =
            Self { directory, slab_maps, max_slabs, config_uses, slabs, current: 0, evictions: 0 };
        store.add_slab()?;
        Ok(store)
    }

    /// Of the directory, and of each slab.
    pub(crate) fn addresses(&self) -> (*const u8, Vec<*const u8>) {
        (self.directory.address(), self.slabs.iter().map(|slab| slab.memory.address()).collect())
    }

    pub fn allocated_bytes(&self) -> usize {
        self.slabs.len() * SLAB_BYTES
    }

    pub fn chunk(&self, key: u32) -> Option<Chunk<'_>> {
        <[u32]>::ref_from_bytes(self.record(key)?).ok().map(Chunk)
    }

    pub fn insert_chunk(&mut self, key: u32, words: &[u32]) {
        self.insert(key, &[words.as_bytes()]);
    }

    /// Forgets the chunks whose keys are in `keys`.
    pub fn remove_chunks(&mut self, keys: std::ops::Range<u32>) {
        let buckets = keys.clone().take(DIRECTORY_BUCKETS as usize);
        for entry in buckets.flat_map(|key| self.bucket(key)) {
            if keys.contains(&key_of(entry)) {
                entry.store(0, Ordering::Relaxed);
            }
        }
    }

    /// `mappings` must be sorted by address. Those beyond the limit are unwound in user space.
    pub fn insert_mappings(&mut self, pid: u32, generation: Generation, as_of: u64, mappings: &[Mapping]) {
        let mappings = &mappings[..mappings.len().min(MAX_MAPPINGS as usize)];
        let list = MappingList { generation, as_of, count: mappings.len() as u64 };
        let present =
            self.record(KEY_PROCESS | pid).and_then(|record| MappingList::ref_from_prefix(record).ok());
        let is_present = present.is_some_and(|(present, rest)| {
            MappingList { as_of, ..*present } == list && rest.starts_with(mappings.as_bytes())
        });
        if !is_present {
            self.insert(KEY_PROCESS | pid, &[list.as_bytes(), mappings.as_bytes()]);
        }
    }

    pub fn remove_mappings(&mut self, pid: u32) {
        self.remove(KEY_PROCESS | pid);
    }

    pub fn insert_trace_config(&mut self, pid: u32, config: &TraceConfig) {
        if self.record(KEY_TRACES | pid).is_none_or(|present| !present.starts_with(config.as_bytes())) {
            self.insert(KEY_TRACES | pid, &[config.as_bytes()]);
        }
    }

    pub fn remove_trace_config(&mut self, pid: u32) {
        self.remove(KEY_TRACES | pid);
    }

    pub(crate) fn remove(&mut self, key: u32) {
        if let Some(entry) = self.entry(key) {
            entry.store(0, Ordering::Relaxed);
        }
    }

    fn bucket(&self, key: u32) -> &[AtomicU64] {
        let first = (key % DIRECTORY_BUCKETS * DIRECTORY_WAYS) as usize;
        &self.directory.atomics()[first..first + DIRECTORY_WAYS as usize]
    }

    fn entry(&self, key: u32) -> Option<&AtomicU64> {
        self.bucket(key).iter().find(|entry| key_of(entry) == key)
    }

    /// The record with this key, and all that follows it in its slab.
    pub(crate) fn record(&self, key: u32) -> Option<&[u8]> {
        let position = self.entry(key)?.load(Ordering::Relaxed) as u32;
        let slab = &self.slabs[(position >> SLAB_SHIFT) as usize];
        // SAFETY: the kernel side never writes to a slab.
        Some(unsafe { slab.memory.bytes((position % SLAB_WORDS) as usize * 4..slab.used_words as usize * 4) })
    }

    pub(crate) fn insert(&mut self, key: u32, parts: &[&[u8]]) {
        let words = (parts.iter().map(|part| part.len()).sum::<usize>().next_multiple_of(8) / 4) as u32;
        if self.slabs[self.current].used_words + words > SLAB_WORDS && self.make_room().is_err() {
            return;
        }
        let slab = &mut self.slabs[self.current];
        let mut at = slab.used_words as usize * 4;
        for part in parts {
            // SAFETY: no directory entry points past `used_words`, so the kernel does not read there.
            unsafe { slab.memory.bytes_mut(at..at + part.len()) }.copy_from_slice(part);
            at += part.len();
        }
        let value = u64::from(key) << 32 | (self.current as u64) << SLAB_SHIFT | u64::from(slab.used_words);
        slab.used_words += words;
        slab.records.push((value, words));

        self.evictions += 1;
        let bucket = self.bucket(key);
        let free = || bucket.iter().find(|entry| key_of(entry) == 0);
        let entry = self.entry(key).or_else(free).unwrap_or(&bucket[self.evictions % bucket.len()]);
        entry.store(value, Ordering::Release);
    }

    /// The directory entries that still point into a slab, with their records' lengths.
    fn live_records<'a>(&'a self, slab: &'a Slab) -> impl Iterator<Item = (&'a AtomicU64, u32)> {
        slab.records.iter().filter_map(|&(value, words)| {
            let entry = self.entry((value >> 32) as u32)?;
            (entry.load(Ordering::Relaxed) == value).then_some((entry, words))
        })
    }

    /// Reuses a slab that is mostly garbage; else grows if even the oldest is new; else reuses that.
    fn make_room(&mut self) -> Result<(), Error> {
        let live_words = |slab| self.live_records(slab).map(|(_, words)| words).sum::<u32>();
        let sparsest = self.slabs.iter().map(live_words).zip(0..).min();
        let oldest = self.slabs.iter().map(|slab| slab.emptied_at).zip(0..).min();
        match (sparsest, oldest) {
            (Some((live, index)), _) if live < SLAB_WORDS / 2 => self.recycle(index),
            (_, Some((time, _)))
                if time.elapsed() < WORKING_SET_TIME && self.may_grow() && self.add_slab().is_ok() =>
            {
                Ok(())
            }
            _ => self.recycle(oldest.map_or(0, |(_, index)| index)),
        }
    }

    fn may_grow(&self) -> bool {
        self.slabs.len() < self.max_slabs
            && !Share::UnwindTables.is_exceeded_by(self.allocated_bytes() + SLAB_BYTES)
    }

    fn add_slab(&mut self) -> Result<(), Error> {
        let (memory, map) = match &mut self.slab_maps {
            None => (SharedMemory::anonymous(size_of::<[u32; SLAB_VALUE_WORDS]>()), None),
            Some(maps) => {
                let map = SlabMap::create(1, BPF_F_MMAPABLE).map_err(Error::aya("create an unwind table"))?;
                maps.set(self.slabs.len() as u32, &map, 0).map_err(Error::aya("add an unwind table"))?;
                (SharedMemory::map(map.map().fd(), SLAB_BYTES), Some(map))
            }
        };
        let memory = memory.map_err(Error::io("map an unwind table"))?;
        self.current = self.slabs.len();
        self.slabs.push(Slab {
            map,
            memory,
            used_words: 0,
            emptied_at: Instant::now(),
            records: Vec::new(),
            _counted: KernelMemory::new(SLAB_BYTES),
        });
        Ok(())
    }

    /// The keys and records of the sets of configurations in a slab, as many of the last used as may be kept.
    fn configs_to_keep(&self, slab: &Slab) -> Vec<(u32, Vec<u8>)> {
        let set = |(entry, words): (&AtomicU64, u32)| {
            let key = Some(key_of(entry)).filter(|&key| key >= KEY_CONFIGS)?;
            let record = self.record(key)?.get(..words as usize * 4)?;
            let used_at = self.config_uses.get(&ConfigSet::ref_from_prefix(record).ok()?.0.key)?.at;
            Some((used_at, key, record))
        };
        let mut sets: Vec<_> = self.live_records(slab).filter_map(set).collect();
        sets.sort_unstable_by_key(|&(used_at, ..)| std::cmp::Reverse(used_at));
        let mut bytes = 0;
        let fits = |&(_, _, record): &(u64, u32, &[u8])| {
            bytes += record.len();
            bytes <= MAX_KEPT_WORDS as usize * 4
        };
        sets.into_iter().take_while(fits).map(|(_, key, record)| (key, record.into())).collect()
    }

    fn recycle(&mut self, index: usize) -> Result<(), Error> {
        // A sample without its walk configuration cannot be made good afterwards.
        let kept = self.configs_to_keep(&self.slabs[index]);
        for (entry, _) in self.live_records(&self.slabs[index]) {
            entry.store(0, Ordering::Relaxed);
        }
        let slab = &mut self.slabs[index];
        if let Some((maps, map)) = self.slab_maps.as_mut().zip(slab.map.as_ref()) {
            // Updating a map of maps waits for every running program, so none still reads the old records.
            maps.set(index as u32, map, 0).map_err(Error::aya("reuse an unwind table"))?;
        }
        (slab.used_words, slab.emptied_at) = (0, Instant::now());
        slab.records.clear();
        self.current = index;
        kept.iter().for_each(|(key, record)| self.insert(*key, &[record]));
        Ok(())
    }
}

fn key_of(entry: &AtomicU64) -> u32 {
    (entry.load(Ordering::Relaxed) >> 32) as u32
}
