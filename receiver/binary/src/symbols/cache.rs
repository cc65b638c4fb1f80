//! Symbol tables and DWARF, under one byte budget.
//!
//! A file can claim any build id. A symbol table's key is therefore a digest of the bytes that it was built
//! from, so copies of a file share it and no other file can impersonate them. DWARF is never read whole, so
//! each file has its own.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use moka::policy::EvictionPolicy;
use stacktap_memory::Share;

use super::dwarf::{Dwarf, DwarfReader};
use super::table::{RawSymbols, SymbolTable};
use crate::elf::Elf;
use crate::error::Result;
use crate::executable::Executable;
use crate::identity::{Digest, digest};

const TIME_TO_IDLE: Duration = Duration::from_secs(90);
/// What may have been built while memory was short is built again after this time.
pub(super) const RETRY_DELAY: Duration = Duration::from_secs(300);
/// The smallest size that an entry counts as.
const MIN_WEIGHT: usize = 1 << 10;

/// Where the names that a file lacks come from.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) enum Origin {
    #[default]
    OwnDebugFile,
    Borrowed,
    Downloaded,
}

/// The key of an executable's symbol table. Remembering it spares reading that again.
#[derive(Default)]
pub(crate) struct TableKey(Option<(Origin, Digest)>);

#[derive(Clone)]
enum Entry {
    Symbols(Arc<SymbolTable>),
    /// `None` remembers that it cannot be loaded.
    Dwarf(Option<Arc<Mutex<Dwarf>>>),
}

impl Entry {
    fn weight(&self) -> u32 {
        let bytes = match self {
            Self::Symbols(table) => table.size_bytes(),
            Self::Dwarf(dwarf) => {
                dwarf.as_ref().and_then(|dwarf| dwarf.lock().ok()).map_or(0, |dwarf| dwarf.size_bytes())
            }
        };
        bytes.max(MIN_WEIGHT).try_into().unwrap_or(u32::MAX)
    }
}

fn sheddings() -> u64 {
    Share::Symbols.sheddings() + Share::FileContents.sheddings()
}

pub(super) struct Cache {
    /// Each entry with the time at which it expires.
    entries: moka::sync::Cache<Digest, (Entry, Option<Instant>)>,
    budget_bytes: u64,
    pub tables_built: u64,
    pub table_hits: u64,
}

impl Cache {
    pub fn new(budget_bytes: u64) -> Self {
        let entries = moka::sync::Cache::builder()
            .max_capacity(budget_bytes)
            .weigher(|_, (entry, _): &(Entry, _)| entry.weight())
            .eviction_policy(EvictionPolicy::lru())
            .time_to_idle(TIME_TO_IDLE)
            .build();
        Self { entries, budget_bytes, tables_built: 0, table_hits: 0 }
    }

    fn get(&self, key: &Digest) -> Option<Entry> {
        let (entry, lapses_at) = self.entries.get(key)?;
        lapses_at.is_none_or(|time| Instant::now() < time).then_some(entry)
    }

    fn table(&self, key: &Digest) -> Option<Arc<SymbolTable>> {
        if let Entry::Symbols(table) = self.get(key)? { Some(table) } else { None }
    }

    /// The only error is a file that cannot be read for now.
    pub fn symbols(
        &mut self,
        executable: &Executable,
        debug: Option<&Elf>,
        origin: Origin,
    ) -> Result<Arc<SymbolTable>> {
        let known = &mut executable.table_key.lock().unwrap_or_else(PoisonError::into_inner).0;
        if let Some(table) = known.filter(|(of, _)| *of == origin).and_then(|(_, key)| self.table(&key)) {
            self.table_hits += 1;
            return Ok(table);
        }
        let (before, raw) = (sheddings(), RawSymbols::read(executable, debug)?);
        let key = digest(&(&executable.build_ids().gnu, &raw));
        // If the file was written to during the read, the bytes belong to no version of it, so their key is
        // not remembered.
        *known = executable.is_unchanged().then_some((origin, key));
        if let Some(table) = self.table(&key) {
            self.table_hits += 1;
            return Ok(table);
        }
        let table = Arc::new(raw.into_table(executable));
        let lapses_at = (sheddings() != before).then(|| Instant::now() + RETRY_DELAY);
        self.entries.insert(key, (Entry::Symbols(Arc::clone(&table)), lapses_at));
        self.evict();
        self.tables_built += 1;
        Ok(table)
    }

    /// Lends the DWARF that `file` has for `executable`, if it can be read. Look-ups make it grow.
    pub fn with_dwarf<T>(
        &self,
        (file, executable, origin): (Option<&Elf>, &Executable, Origin),
        is_fresh: bool,
        look_up: impl FnOnce(Option<DwarfReader<'_>>) -> T,
    ) -> T {
        let Some(file) = file else { return look_up(None) };
        let key = digest(&(executable.id(), origin));
        let (shared, lapses_at, is_new) = match self.entries.get(&key) {
            Some((Entry::Dwarf(shared), Some(time))) if Instant::now() < time => (shared, time, false),
            _ => match executable.tolerate(Dwarf::open(file, executable, is_fresh, self.budget_bytes)) {
                Ok(dwarf) => (dwarf.map(|dwarf| Arc::new(dwarf.into())), Instant::now() + RETRY_DELAY, true),
                Err(_) => return look_up(None),
            },
        };
        let mut dwarf = shared.as_ref().and_then(|dwarf| dwarf.lock().ok());
        let reader = dwarf.as_mut().map(|dwarf| executable.tolerate(dwarf.reader(file, executable)));
        let value = look_up(reader.and_then(|reader| reader.ok()?));
        // What was read during a write belongs to no version of the file.
        let is_safe = dwarf.is_some_and(|dwarf| dwarf.is_copied() && !is_new);
        if is_safe || executable.is_unchanged() || !executable.has_changed() {
            self.entries.insert(key, (Entry::Dwarf(shared), Some(lapses_at)));
        } else {
            self.entries.invalidate(&key);
        }
        self.evict();
        value
    }

    /// moka has no background thread, so eviction must be run from here.
    pub fn evict(&self) {
        self.entries.run_pending_tasks();
        // moka's capacity cannot change with the memory share, so the excess is evicted here. Each batch
        // visits all its files in turn, and with that pattern evicting any entry is better than evicting the
        // oldest.
        let mut bytes = self.size_bytes() as usize;
        if Share::Symbols.is_exceeded_by(bytes) {
            for (key, (entry, _)) in &self.entries {
                if bytes <= Share::Symbols.bytes() {
                    break;
                }
                bytes = bytes.saturating_sub(entry.weight() as usize);
                self.entries.invalidate(&*key);
            }
            self.entries.run_pending_tasks();
        }
    }

    pub fn size_bytes(&self) -> u64 {
        self.entries.weighted_size()
    }
}
