//! The process table, kept at the moment in time that the timeline has reached.

use std::rc::Rc;
use std::sync::Arc;

use hashbrown::HashMap;
use hashbrown::hash_map::Entry;
use stacktap_discovery::Environment;
use stacktap_ebpf::abi::{Generation, SampleHeader};
use stacktap_ebpf::{Change, Event, TableStore};
use stacktap_host::{Host, Root};
use stacktap_memory::Share;
use stacktap_runtimes::may_hold_runtime;

use super::address_space::{AddressSpace, Region};
use super::identity::Identity;
use super::perf_map::PerfMap;
use super::publisher::Publisher;
use super::runtimes::Runtimes;
use crate::SECOND;
use crate::common::{Backoff, procfs};
use crate::files::refresh_root;
use crate::ingest::Timeline;

/// The kernel works for a process, and its other threads may run, after its exit is reported.
const KEEP_AFTER_EXIT: u64 = SECOND / 2;
/// A process that is forgotten is read from /proc again when it is next sampled.
const KEEP_IDLE: u64 = 600 * SECOND;
const MAX_PROCESSES: usize = 32_768;
const MAX_BYTES: usize = 256 << 20;
const RESCANS: Backoff = Backoff(SECOND / 10, 60 * SECOND);

pub struct Process {
    pub identity: Rc<Identity>,
    pub space: AddressSpace,
    pub root: Option<Root>,
    /// As the first sample with a user stack gave it.
    pub generation: Option<Generation>,
    pub runtimes: Runtimes,
    /// Once a sample has hit generated code.
    pub perf_map: Option<Box<PerfMap>>,
    /// 0 unless its exec was seen.
    pub executed_at: u64,
    pub publisher: Publisher,
    /// Whether `root` was looked up, and not just inherited.
    has_own_root: bool,
    next_rescan: u64,
    rescans: u32,
    last_active: u64,
    exited_at: Option<u64>,
}

#[derive(Default)]
pub struct Processes {
    table: HashMap<u32, Process>,
    /// Programs that have started since their roots were last pinned.
    newcomers: Vec<u32>,
    no_service: Arc<Environment>,
    /// Those that have an `exited_at`.
    ending: Vec<u32>,
    /// When a process last ended, or mapped the code of a file.
    pub last_exit_or_load: u64,
    /// As of the last sweep.
    pub size_bytes: usize,
}

impl Process {
    fn new(identity: Rc<Identity>, space: AddressSpace, root: Option<Root>, now: u64) -> Self {
        Self {
            identity,
            space,
            root,
            generation: None,
            runtimes: Runtimes::default(),
            perf_map: None,
            executed_at: 0,
            publisher: Publisher::default(),
            has_own_root: false,
            next_rescan: 0,
            rescans: 0,
            last_active: now,
            exited_at: None,
        }
    }

    fn unknown(pid: u32, name: &[u8], now: u64) -> Self {
        Self::new(Identity::new(pid, name.into()), AddressSpace::default(), None, now)
    }

    fn read_from_proc(&mut self, tid: u32, timeline: &mut Timeline, tables: &mut TableStore) -> bool {
        let Some(identity) = self.rescan(tid, 0, self.last_active, timeline, tables) else { return false };
        self.identity = identity;
        self.pin_root(timeline.host);
        true
    }

    /// A process whose first thread has ended may still be sampled in its others.
    pub fn is_gone(&self) -> bool {
        self.exited_at.is_some_and(|time| self.last_active < time + KEEP_AFTER_EXIT)
    }

    /// Adds what /proc shows, with back-off. Returns the snapshot's names if one could be taken.
    pub fn rescan(
        &mut self,
        tid: u32,
        sought: u64,
        now: u64,
        timeline: &mut Timeline,
        tables: &mut TableStore,
    ) -> Option<Rc<Identity>> {
        let pid = self.identity.pid;
        // A look that is refused costs nothing, and must not put off the first one that could work.
        if now < self.next_rescan || timeline.host.is_held_up_by(pid) {
            return None;
        }
        self.next_rescan = now + RESCANS.delay(self.rescans);
        self.rescans = self.rescans.saturating_add(1);

        let mut snapshot = procfs::snapshot(timeline.host, pid, tid, sought)?;
        // /proc shows the present, which is ahead of the timeline.
        let mut mapped_later = Vec::new();
        for event in timeline.future_of(pid) {
            match &event.change {
                Change::Exec { .. } | Change::Fork { .. } | Change::Lost { .. } => return None,
                Change::Mmap(later) if later.file.inode != 0 => mapped_later.push(later.start..later.end),
                _ => {}
            }
        }
        mapped_later.sort_by_key(|later| later.start);
        snapshot.mappings.retain(|mapping| {
            let nearest =
                mapped_later[..mapped_later.partition_point(|later| later.start < mapping.end)].last();
            nearest.is_none_or(|later| later.end <= mapping.start)
        });
        // Files first, in case the list fills up.
        snapshot.mappings.sort_by_key(|mapping| mapping.path.is_empty());
        for mapping in snapshot.mappings {
            self.runtimes.has_searched &=
                self.space.find(mapping.start).is_some() || !may_hold_runtime(&mapping.path);
            if self.space.merge(Region::new(mapping, None, None), sought, now) {
                tables.remove_mappings(pid);
            }
        }
        if snapshot.has_lost_leader {
            self.exited_at.get_or_insert(0);
        }
        if let Some(path) = snapshot.executable {
            self.identity.executable.get_or_init(|| path.into());
        }
        Some(self.identity.derive(pid, snapshot.name))
    }

    fn size_bytes(&self) -> usize {
        2 * size_of::<Self>() + self.identity.size_bytes() + self.space.size_bytes()
    }

    fn pin_root(&mut self, host: Host) {
        if !std::mem::replace(&mut self.has_own_root, true) {
            refresh_root(host, self.identity.pid, &mut self.root);
        }
    }
}

impl Processes {
    pub fn get(&self, pid: u32) -> Option<&Process> {
        self.table.get(&pid)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Process> {
        self.table.values()
    }

    pub fn get_mut(&mut self, pid: u32) -> Option<&mut Process> {
        self.table.get_mut(&pid)
    }

    /// Adds a process whose birth was not seen, if /proc still has it.
    pub fn learn(&mut self, pid: u32, now: u64, timeline: &mut Timeline, tables: &mut TableStore) {
        if let Entry::Vacant(slot) = self.table.entry(pid) {
            let mut process = Process::unknown(pid, &[], now);
            if process.read_from_proc(pid, timeline, tables) {
                self.ending.extend(process.exited_at.map(|_| pid));
                slot.insert(process);
            }
        }
    }

    /// The process that a sample was taken in.
    pub fn sampled(
        &mut self,
        header: &SampleHeader,
        has_user_stack: bool,
        timeline: &mut Timeline,
        tables: &mut TableStore,
    ) -> &mut Process {
        let SampleHeader { pid, tid, time, generation, .. } = *header;
        // Only lost records can hide an exec, or the reuse of a PID.
        if has_user_stack
            && self.get(pid).and_then(|process| process.generation).is_some_and(|known| known != generation)
        {
            self.remove(pid, tables);
        }
        let process = self.table.entry(pid).or_insert_with(|| {
            let mut process = Process::unknown(pid, header.name(), time);
            process.read_from_proc(tid, timeline, tables);
            self.ending.extend(process.exited_at.map(|_| pid));
            process
        });
        process.last_active = time.max(process.last_active);
        if has_user_stack {
            process.generation = Some(generation);
            process.runtimes.keys = header.config_keys();
        }
        process
    }

    pub fn apply(
        &mut self,
        Event { time, pid, change }: Event,
        timeline: &mut Timeline,
        tables: &mut TableStore,
    ) {
        match change {
            Change::Fork { parent } => {
                self.remove(pid, tables);
                if parent != 0 && self.table.len() < MAX_PROCESSES {
                    self.fork(parent, pid, time, timeline, tables);
                }
            }
            Change::Exec { name } => {
                let root = self.remove(pid, tables).and_then(|process| process.root);
                if self.table.len() < MAX_PROCESSES {
                    let identity = Identity::new(pid, name);
                    // Until the ring says that it has a service.
                    identity.program.service.replace(Some(Arc::clone(&self.no_service)));
                    let process = Process::new(identity, AddressSpace::default(), root, time);
                    self.table.insert(pid, Process { executed_at: time, ..process });
                    self.newcomers.push(pid);
                }
            }
            // Any process may have become another program, or loaded other code.
            Change::Lost { .. } => self.table.drain().for_each(|(pid, _)| tables.remove_mappings(pid)),
            change => {
                if let Some(process) = self.table.get_mut(&pid) {
                    if change == Change::Exit {
                        self.ending.push(pid);
                    }
                    if change == Change::Exit || matches!(&change, Change::Mmap(mmap) if mmap.file.inode != 0)
                    {
                        self.last_exit_or_load = time;
                    }
                    update(process, change, time, tables);
                }
            }
        }
    }

    fn fork(
        &mut self,
        parent_pid: u32,
        pid: u32,
        time: u64,
        timeline: &mut Timeline,
        tables: &mut TableStore,
    ) {
        self.learn(parent_pid, time, timeline, tables);
        let Some(parent) = self.table.get_mut(&parent_pid) else { return };
        if !parent.has_own_root && !timeline.is_about_to_end(parent_pid) {
            parent.pin_root(timeline.host);
        }
        parent.last_active = time;
        let identity = parent.identity.derive(pid, parent.identity.name.clone());
        let mut child = Process::new(identity, parent.space.clone(), parent.root.clone(), time);
        child.runtimes = parent.runtimes.for_child(parent_pid);
        self.table.insert(pid, child);
    }

    fn remove(&mut self, pid: u32, tables: &mut TableStore) -> Option<Process> {
        tables.remove_mappings(pid);
        self.table.remove(&pid)
    }

    /// Pins the roots of new programs that still run: a container may be gone by its first sample's turn.
    pub fn pin_newcomers(&mut self, host: Host) {
        for pid in self.newcomers.drain(..) {
            if let Some(process) = self.table.get_mut(&pid).filter(|process| process.exited_at.is_none()) {
                process.pin_root(host);
            }
        }
    }

    /// Lets go of the roots and files of the processes that have ended.
    pub fn forget_ended(&mut self, now: u64, tables: &mut TableStore) {
        for pid in std::mem::take(&mut self.ending) {
            match self.get(pid).filter(|process| process.exited_at.is_some()) {
                Some(process) if process.last_active + KEEP_AFTER_EXIT > now => self.ending.push(pid),
                Some(_) => drop(self.remove(pid, tables)),
                None => {}
            }
        }
    }

    pub fn sweep(&mut self, now: u64, tables: &mut TableStore) {
        self.table.retain(|&pid, process| {
            let keep = process.last_active + KEEP_IDLE > now;
            if !keep {
                tables.remove_mappings(pid);
            }
            keep
        });
        self.size_bytes = self.table.values().map(Process::size_bytes).sum();
        if self.size_bytes > MAX_BYTES || Share::Processes.is_exceeded_by(self.size_bytes) {
            self.forget_idlest(MAX_BYTES.min(Share::Processes.bytes()) / 4 * 3, tables);
        }
        self.table.shrink_to(2 * self.table.len());
    }

    fn forget_idlest(&mut self, wanted_bytes: usize, tables: &mut TableStore) {
        let mut by_age: Vec<_> = self
            .table
            .iter()
            .map(|(&pid, process)| (process.last_active, pid, process.size_bytes()))
            .collect();
        by_age.sort_unstable();
        // The busiest stays, however large: reading it again would only take the same memory.
        by_age.pop();
        for (_, pid, bytes) in by_age {
            if self.size_bytes > wanted_bytes {
                self.size_bytes -= bytes;
                self.remove(pid, tables);
            }
        }
    }
}

fn update(process: &mut Process, change: Change, time: u64, tables: &mut TableStore) {
    let identity = &process.identity;
    match change {
        Change::Mmap(mmap) => {
            // After exec, the first file to be mapped is the program.
            if mmap.file.inode != 0 && process.executed_at != 0 {
                identity.executable.get_or_init(|| procfs::without_deleted(&mmap.path).into());
            }
            if mmap.file.inode != 0 {
                process.publisher.note_new_file();
                process.runtimes.has_searched &= !may_hold_runtime(&mmap.path);
            }
            if process.space.insert(Region::new(mmap, Some(time), process.root.as_ref()), time) {
                tables.remove_mappings(identity.pid);
            }
        }
        Change::Rename { name } => process.identity = identity.derive(identity.pid, name),
        Change::Exit => (process.exited_at, process.last_active) = (Some(time), time),
        Change::Fork { .. }
        | Change::Exec { .. }
        | Change::Lost { .. }
        | Change::KernelSymbol(_)
        | Change::Throttled { .. } => {}
    }
}
