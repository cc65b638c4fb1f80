//! Symbol tables and DWARF, by build id, under one byte budget.

use std::sync::Arc;
use std::time::{Duration, Instant};

use moka::policy::EvictionPolicy;
use stacktap_memory::Share;

use super::dwarf::Dwarf;
use super::table::{Richness, SymbolTable};
use crate::elf::Elf;
use crate::executable::Executable;

/// A table keeps its file open, so one that is no longer used must not linger.
const TIME_TO_IDLE: Duration = Duration::from_secs(90);
/// What was built while memory was short is built again after this.
const RETRY_DELAY: Duration = Duration::from_secs(300);
/// The least that an entry weighs, which bounds the open files too.
const MIN_WEIGHT: usize = 16 << 10;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Part {
    Symbols,
    Dwarf,
}

#[derive(Clone)]
enum Entry {
    Symbols(Arc<SymbolTable>),
    /// `None` remembers that it cannot be loaded.
    Dwarf(Option<Arc<Dwarf>>),
}

impl Entry {
    fn weight(&self) -> u32 {
        let bytes = match self {
            Self::Symbols(table) => table.size_bytes(),
            Self::Dwarf(dwarf) => dwarf.as_ref().map_or(0, |dwarf| dwarf.size_bytes),
        };
        bytes.max(MIN_WEIGHT).try_into().unwrap_or(u32::MAX)
    }
}

fn sheddings() -> u64 {
    Share::Symbols.sheddings() + Share::FileContents.sheddings()
}

pub(super) struct Cache {
    /// Each with the time at which it lapses.
    entries: moka::sync::Cache<(Box<str>, Part), (Entry, Option<Instant>)>,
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

    fn get(&self, executable: &Executable, part: Part) -> Option<Entry> {
        let (entry, lapses_at) = self.entries.get(&(executable.cache_key()?.into(), part))?;
        lapses_at.is_none_or(|time| Instant::now() < time).then_some(entry)
    }

    /// `before` is what [`sheddings`] gave before the entry was built.
    fn insert(&self, executable: &Executable, part: Part, entry: Entry, before: u64) {
        if let Some(key) = executable.cache_key() {
            let lapses_at = (sheddings() != before).then(|| Instant::now() + RETRY_DELAY);
            self.entries.insert((key.into(), part), (entry, lapses_at));
            self.evict();
        }
    }

    /// The richest table that any copy of this file has given so far.
    pub fn symbols(&mut self, executable: &Executable, debug: Option<&Elf>) -> Option<Arc<SymbolTable>> {
        if let Some(Entry::Symbols(table)) = self.get(executable, Part::Symbols)
            && table.richness >= Richness::of(executable, debug)
            && table.is_unchanged()
        {
            self.table_hits += 1;
            return Some(table);
        }
        let before = sheddings();
        let table = Arc::new(SymbolTable::build(executable, debug).ok()?);
        self.tables_built += 1;
        self.insert(executable, Part::Symbols, Entry::Symbols(Arc::clone(&table)), before);
        Some(table)
    }

    pub fn dwarf(&self, executable: &Executable, debug: Option<&Elf>) -> Option<Arc<Dwarf>> {
        if let Some(Entry::Dwarf(dwarf)) = self.get(executable, Part::Dwarf) {
            return dwarf;
        }
        let file = [&executable.elf].into_iter().chain(debug).find(|file| Dwarf::is_in(file))?;
        let before = sheddings();
        let dwarf = executable
            .tolerate(Dwarf::load(file, executable.supplement.as_ref(), self.budget_bytes))
            .ok()?
            .map(Arc::new);
        self.insert(executable, Part::Dwarf, Entry::Dwarf(dwarf.clone()), before);
        dwarf
    }

    /// moka has no thread of its own.
    pub fn evict(&self) {
        self.entries.run_pending_tasks();
        // Its capacity cannot follow the share. Each batch goes through all its files, and for that
        // order any victim is better than the oldest.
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
