//! The table store: a cache of unwind chunks, mapping lists and recipes that the kernel reads in place.
//!
//! Records are appended to a slab and never changed, so the kernel needs no lock. Any record may be
//! evicted: the next sample that needs it takes the miss path and brings it back.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use aya::maps::{Array, ArrayOfMaps, IterableMap, MapData};
use stacktap_memory::{KernelMemory, Share};
use zerocopy::{FromBytes, IntoBytes};

use crate::memory::SharedMemory;
use crate::shared::{
    Bucket, DIRECTORY_BUCKETS, DIRECTORY_WAYS, Generation, KEY_PROCESS, KEY_RECIPE, KEY_TRACES, MAX_MAPPINGS,
    Mapping, MappingList, Recipe, SLAB_SHIFT, SLAB_SLACK_WORDS, SLAB_WORDS, SampleHeader, TraceRecipe,
};
use crate::{Chunk, Error};

const BPF_F_MMAPABLE: u32 = 1 << 10;
const SLAB_VALUE_WORDS: usize = (SLAB_WORDS + SLAB_SLACK_WORDS) as usize;
pub(crate) const SLAB_BYTES: usize = SLAB_WORDS as usize * 4;

/// Through the reuse of one slab, of which they take a twelfth.
const MAX_KEPT_RECIPES: usize = 128;

/// Nothing tells which rows are in use, and a program that runs for long keeps hitting code that it will
/// not hit again. So the store only grows if it has filled up within this time.
const WORKING_SET_TIME: Duration = Duration::from_secs(300);

type SlabMap = Array<MapData, [u32; SLAB_VALUE_WORDS]>;

struct Slab {
    map: SlabMap,
    memory: SharedMemory,
    used_words: u32,
    emptied_at: Instant,
    /// The directory entry and the length of each record that was written here.
    records: Vec<(u64, u32)>,
    _counted: KernelMemory,
}

pub struct TableStore {
    directory: SharedMemory,
    slab_maps: ArrayOfMaps<MapData, SlabMap>,
    slabs: Vec<Slab>,
    current: usize,
    evictions: usize,
}

impl TableStore {
    pub(crate) fn new(directory: &MapData, slab_maps: ArrayOfMaps<MapData, SlabMap>) -> Result<Self, Error> {
        let directory = SharedMemory::map(directory.fd(), DIRECTORY_BUCKETS as usize * size_of::<Bucket>())
            .map_err(Error::io("map the unwind tables"))?;
        let mut store = Self { directory, slab_maps, slabs: Vec::new(), current: 0, evictions: 0 };
        store.add_slab()?;
        Ok(store)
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

    /// `mappings` must be sorted by address. Those beyond the limit stay on the miss path.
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

    pub fn insert_trace_recipe(&mut self, pid: u32, recipe: &TraceRecipe) {
        if self.record(KEY_TRACES | pid).is_none_or(|present| !present.starts_with(recipe.as_bytes())) {
            self.insert(KEY_TRACES | pid, &[recipe.as_bytes()]);
        }
    }

    pub fn remove_trace_recipe(&mut self, pid: u32) {
        self.remove(KEY_TRACES | pid);
    }

    fn remove(&mut self, key: u32) {
        if let Some(entry) = self.entry(key) {
            entry.store(0, Ordering::Relaxed);
        }
    }

    pub fn recipe(&self, key: u64) -> Option<Recipe> {
        let (recipe, _) = Recipe::read_from_prefix(self.record(KEY_RECIPE | (key >> 1) as u32)?).ok()?;
        (recipe.key == key).then_some(recipe)
    }

    /// The one that the kernel side chooses for this sample's process.
    pub fn recipe_for(&self, header: &SampleHeader) -> Option<Recipe> {
        let general = self.recipe(header.executable_key)?;
        self.recipe(header.lineage_key).or_else(|| self.recipe(header.service_key())).or(Some(general))
    }

    pub fn remove_recipe(&mut self, key: u64) {
        if self.recipe(key).is_some() {
            self.remove(KEY_RECIPE | (key >> 1) as u32);
        }
    }

    pub fn insert_recipe(&mut self, recipe: &Recipe) {
        if self.recipe(recipe.key).as_ref() != Some(recipe) {
            self.insert(KEY_RECIPE | (recipe.key >> 1) as u32, &[recipe.as_bytes()]);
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
    fn record(&self, key: u32) -> Option<&[u8]> {
        let position = self.entry(key)?.load(Ordering::Relaxed) as u32;
        let slab = &self.slabs[(position >> SLAB_SHIFT) as usize];
        // SAFETY: the kernel side never writes to a slab.
        Some(unsafe { slab.memory.bytes((position % SLAB_WORDS) as usize * 4..slab.used_words as usize * 4) })
    }

    fn insert(&mut self, key: u32, parts: &[&[u8]]) {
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
        self.slabs.len() < self.slab_maps.len() as usize
            && !Share::UnwindTables.is_exceeded_by(self.allocated_bytes() + SLAB_BYTES)
    }

    fn add_slab(&mut self) -> Result<(), Error> {
        let map = SlabMap::create(1, BPF_F_MMAPABLE).map_err(Error::aya("create an unwind table"))?;
        let memory =
            SharedMemory::map(map.map().fd(), SLAB_BYTES).map_err(Error::io("map an unwind table"))?;
        self.slab_maps.set(self.slabs.len() as u32, &map, 0).map_err(Error::aya("add an unwind table"))?;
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

    fn recycle(&mut self, index: usize) -> Result<(), Error> {
        // A sample without its recipe cannot be made good afterwards.
        let recipe_keys = self
            .live_records(&self.slabs[index])
            .map(|(entry, _)| key_of(entry))
            .filter(|&key| key >= KEY_RECIPE);
        let read = |key| Some(Recipe::read_from_prefix(self.record(key)?).ok()?.0);
        let recipes: Vec<_> = recipe_keys.filter_map(read).take(MAX_KEPT_RECIPES).collect();
        for (entry, _) in self.live_records(&self.slabs[index]) {
            entry.store(0, Ordering::Relaxed);
        }
        let slab = &mut self.slabs[index];
        // Updating a map of maps waits for every running program, so none still reads the old records.
        self.slab_maps.set(index as u32, &slab.map, 0).map_err(Error::aya("reuse an unwind table"))?;
        (slab.used_words, slab.emptied_at) = (0, Instant::now());
        slab.records.clear();
        self.current = index;
        recipes.iter().for_each(|recipe| self.insert_recipe(recipe));
        Ok(())
    }
}

fn key_of(entry: &AtomicU64) -> u32 {
    (entry.load(Ordering::Relaxed) >> 32) as u32
}
