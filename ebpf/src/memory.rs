//! The programs and tables of the memory events.

use std::io;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering;

use aya::maps::{HashMap, IterableMap, MapData};
use aya::{Btf, Ebpf};
use zerocopy::{FromBytes, IntoBytes};

use crate::abi::{GoHeap, LIVE_RECORDS_AT_ONCE, LiveBoard, LiveEntry, LiveKey, LiveRecord};
use crate::calls::{ForEachTask, Procedure, for_each_batch};
use crate::loader::{array, typed_map};
use crate::programs::LOAD;
use crate::shared_memory::SharedMemory;
use crate::{Error, EventOptions, EventSource, Options};

/// The kernel side's loop over a huge page needs this.
const MIN_PAGES_PER_STRATUM: u64 = 16;
/// With the table's own bookkeeping.
const ENTRY_BYTES: usize = 160;
const RECORDS_AT_ONCE: usize = LIVE_RECORDS_AT_ONCE as usize;

// SAFETY: the struct is integers with no padding.
unsafe impl aya::Pod for LiveKey {}
// SAFETY: the struct is integers with no padding.
unsafe impl aya::Pod for LiveEntry {}
// SAFETY: the struct is integers with no padding.
unsafe impl aya::Pod for GoHeap {}

#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryOptions {
    /// A recording samples more finely, and keeps what a process held when it exited.
    pub is_recording: bool,
    /// Whether any process is to get probes on `malloc` and its kin.
    pub traps_malloc: bool,
}

/// What a probe in an allocator stands at. A function goes by the one of C's that has the same arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum AllocatorProbe {
    // Probes are attached in this order, so that no block is seen whose release could be missed.
    Free,
    /// From here on, the thread frees memory only because its process is ending.
    Shutdown,
    /// A jump to a function that fills the new block, and returns it.
    Filling,
    Return,
    Realloc,
    ReallocArray,
    Malloc,
    Calloc,
    Memalign,
    PosixMemalign,
    /// A runtime's thread gets new memory to allocate from. The third argument is its size.
    Refill,
}

impl Options {
    pub fn index_of(&self, source: &EventSource) -> Option<usize> {
        self.events.iter().position(|event| event.source == *source)
    }

    pub(crate) fn has(&self, source: EventSource) -> bool {
        self.index_of(&source).is_some()
    }

    pub(crate) fn has_levels(&self) -> bool {
        self.has(EventSource::Heap) || self.has(EventSource::Resident)
    }

    pub(crate) fn reads_go_heaps(&self) -> bool {
        self.has(EventSource::Heap) || self.has(EventSource::Alloc)
    }

    /// The bytes for which a memory event takes one sample.
    pub(crate) fn memory_unit(&self, event: &EventOptions) -> u64 {
        let bytes = (event.every.unwrap_or(1) << if self.memory.is_recording { 15 } else { 18 }).min(1 << 30);
        match event.source {
            EventSource::Resident => {
                1 << bytes.max(MIN_PAGES_PER_STRATUM * rustix::param::page_size() as u64).ilog2()
            }
            _ => bytes,
        }
    }

    pub(crate) fn page_stratum_shift(&self) -> u64 {
        let unit = self.index_of(&EventSource::Resident).map(|index| self.memory_unit(&self.events[index]));
        unit.map_or(1, |unit| (unit / rustix::param::page_size() as u64).ilog2().into())
    }

    pub(crate) fn live_entries(&self) -> u32 {
        let has_blocks = self.has(EventSource::Heap) && self.memory.traps_malloc;
        if !has_blocks && !self.has(EventSource::Resident) {
            return 1;
        }
        let allowed = stacktap_memory::limit().map_or(usize::MAX, |limit| limit / 16 / ENTRY_BYTES);
        1 << allowed.clamp(4096, if self.memory.is_recording { 65_536 } else { 32_768 }).ilog2()
    }

    /// Each with its program.
    pub(crate) fn allocator_probes(&self) -> Vec<(AllocatorProbe, &'static str)> {
        let of_malloc = [
            (AllocatorProbe::Free, "on_free"),
            (AllocatorProbe::Shutdown, "on_shutdown"),
            (AllocatorProbe::Filling, "on_filling"),
            (AllocatorProbe::Return, "on_allocator_return"),
            (AllocatorProbe::Realloc, "on_realloc"),
            (AllocatorProbe::ReallocArray, "on_reallocarray"),
            (AllocatorProbe::Malloc, "on_malloc"),
            (AllocatorProbe::Calloc, "on_calloc"),
            (AllocatorProbe::Memalign, "on_memalign"),
            (AllocatorProbe::PosixMemalign, "on_posix_memalign"),
        ];
        let of_refills = self.has(EventSource::Alloc).then_some((AllocatorProbe::Refill, "on_refill"));
        of_malloc.into_iter().filter(|_| self.memory.traps_malloc).chain(of_refills).collect()
    }
}

/// Each is there only if an event needs it.
#[derive(Default)]
pub struct MemoryTables {
    pub live: Option<LiveTable>,
    pub go_heaps: Option<GoHeapList>,
}

/// The sampled blocks and pages that are still in use.
pub struct LiveTable {
    entries: HashMap<MapData, LiveKey, LiveEntry>,
    board: SharedMemory,
    records: SharedMemory,
    completer: Procedure,
    pub capacity: usize,
}

/// The processes that have a heap profile of Go's.
pub struct GoHeapList {
    heaps: HashMap<MapData, u32, GoHeap>,
    announcer: ForEachTask,
}

impl MemoryTables {
    /// Takes its maps, so every other program must have been loaded.
    pub(crate) fn load(ebpf: &mut Ebpf, options: &Options) -> Result<Self, Error> {
        let mut tables = Self::default();
        if options.reads_go_heaps() {
            let btf = Btf::from_sys_fs().map_err(Error::aya(LOAD))?;
            let announcer = ForEachTask::load(ebpf, &btf, "on_each_go_process")?;
            tables.go_heaps = Some(GoHeapList { heaps: typed_map(ebpf, "go_heaps")?, announcer });
        }
        if let capacity @ 2.. = options.live_entries() as usize {
            let completer = Procedure::load(ebpf, "complete_records")?;
            let share = |name, bytes| {
                SharedMemory::map(array(ebpf, name).fd(), bytes).map_err(Error::io("map the table of memory"))
            };
            let board = share("live_board", size_of::<LiveBoard>())?;
            let records = share("live_records", RECORDS_AT_ONCE * size_of::<LiveRecord>())?;
            tables.live =
                Some(LiveTable { entries: typed_map(ebpf, "live")?, board, records, completer, capacity });
        }
        Ok(tables)
    }
}

impl LiveTable {
    pub fn used(&self) -> usize {
        (self.board.atomics()[0].load(Ordering::Relaxed) as i64).max(0) as usize
    }

    /// The sample of each entry is in the ring by then, unless it is lost.
    pub fn read(&mut self) -> io::Result<Vec<LiveRecord>> {
        let (mut all, map) =
            (Vec::with_capacity(self.used() + RECORDS_AT_ONCE), self.entries.map().fd().as_fd());
        let complete = |keys: &[LiveKey]| {
            let (asked, range) = (
                keys.iter().map(|&key| LiveRecord { key, ..LiveRecord::default() }),
                0..keys.len() * size_of::<LiveRecord>(),
            );
            // SAFETY: the kernel uses the records only while the program runs.
            unsafe { self.records.bytes_mut(range.clone()) }
                .copy_from_slice(Vec::from_iter(asked).as_bytes());
            self.completer.run(keys.len() as u64)?;
            // SAFETY: as above.
            let answered =
                <[LiveRecord]>::ref_from_bytes(unsafe { self.records.bytes(range) }).unwrap_or_default();
            all.extend(answered.iter().filter(|record| record.entry.weight > 0));
            Ok(())
        };
        // SAFETY: aya has checked both sizes.
        unsafe { for_each_batch::<_, LiveEntry>(map, RECORDS_AT_ONCE, complete) }.map(|()| all)
    }

    /// Leaves an entry alone that has taken the place of this one.
    pub fn remove(&mut self, LiveRecord { key, entry, .. }: &LiveRecord) {
        if self.entries.get(key, 0).is_ok_and(|present| present.time == entry.time)
            && self.entries.remove(key).is_ok()
        {
            self.board.atomics()[0].fetch_sub(1, Ordering::Relaxed);
        }
    }
}

impl GoHeapList {
    /// False if there is no room.
    pub fn add(&mut self, pid: u32, heap: GoHeap) -> bool {
        self.heaps.insert(pid, heap, 0).is_ok()
    }

    pub fn remove(&mut self, pid: u32) {
        let _ = self.heaps.remove(&pid);
    }

    /// Has the ring bring a sample without a stack, for each process in the list and each event that may read it.
    pub fn announce(&self) -> io::Result<()> {
        self.announcer.run()
    }
}
