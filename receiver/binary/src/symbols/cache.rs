//! Symbol tables and DWARF, under one byte budget.
//!
//! A file can claim any build id. An entry's key is therefore a digest of the bytes that it was built from,
//! so copies of a file share an entry and no other file can impersonate them.

use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use moka::policy::EvictionPolicy;
use stacktap_memory::Share;

use super::dwarf::{Dwarf, RawDwarf};
use super::table::{RawSymbols, SymbolTable};
use crate::elf::Elf;
use crate::error::Result;
use crate::executable::Executable;
use crate::identity::{Digest, digest};

const TIME_TO_IDLE: Duration = Duration::from_secs(90);
/// An entry that was built while memory was short is built again after this time.
pub(super) const RETRY_DELAY: Duration = Duration::from_secs(300);
/// The smallest size that an entry counts as.
const MIN_WEIGHT: usize = 1 << 10;

#[derive(Clone, Copy, Hash)]
enum Part {
    Symbols,
    Dwarf,
}

/// Where the names that a file lacks come from.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) enum Origin {
    #[default]
    OwnDebugFile,
    Borrowed,
    Downloaded,
}

/// The entries of one executable, by [`Part`]. Remembering them spares reading it again.
#[derive(Default)]
pub(crate) struct TableKeys([Option<(Origin, Digest)>; 2]);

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

    /// Also says whether the entry had to be built.
    fn get_or_build<Raw: std::hash::Hash>(
        &self,
        (executable, origin, part): (&Executable, Origin, Part),
        read: impl FnOnce() -> Result<Raw>,
        build: impl FnOnce(Raw) -> Entry,
    ) -> Result<(Entry, bool)> {
        let mut keys = executable.table_keys.lock().unwrap_or_else(PoisonError::into_inner);
        let known = &mut keys.0[part as usize];
        if let Some(entry) = known.filter(|(of, _)| *of == origin).and_then(|(_, key)| self.get(&key)) {
            return Ok((entry, false));
        }
        let (before, raw) = (sheddings(), read()?);
        let key = digest(&(part, &executable.build_ids().gnu, &raw));
        // If the file was written to during the read, the bytes belong to no version of it, so their key is
        // not remembered.
        *known = executable.is_unchanged().then_some((origin, key));
        if let Some(entry) = self.get(&key) {
            return Ok((entry, false));
        }
        let entry = build(raw);
        let lapses_at = (sheddings() != before).then(|| Instant::now() + RETRY_DELAY);
        self.entries.insert(key, (entry.clone(), lapses_at));
        self.evict();
        Ok((entry, true))
    }

    /// The only error is a file that cannot be read for now.
    pub fn symbols(
        &mut self,
        executable: &Executable,
        debug: Option<&Elf>,
        origin: Origin,
    ) -> Result<Arc<SymbolTable>> {
        let read = || RawSymbols::read(executable, debug);
        let build = |raw: RawSymbols| Entry::Symbols(Arc::new(raw.into_table(executable)));
        let (Entry::Symbols(table), is_new) =
            self.get_or_build((executable, origin, Part::Symbols), read, build)?
        else {
            unreachable!("the part is in the key")
        };
        *if is_new { &mut self.tables_built } else { &mut self.table_hits } += 1;
        Ok(table)
    }

    pub fn dwarf(
        &self,
        executable: &Executable,
        debug: Option<&Elf>,
        origin: Origin,
    ) -> Result<Option<Arc<Dwarf>>> {
        let Some(file) = [&executable.elf].into_iter().chain(debug).find(|file| Dwarf::is_in(file)) else {
            return Ok(None);
        };
        // A failure is remembered for this file alone.
        let read = || {
            let raw = executable.tolerate(RawDwarf::read(file, executable, self.budget_bytes))?;
            Ok(raw.ok_or((executable.id(), origin)))
        };
        let build = |raw: Result<RawDwarf, _>| {
            Entry::Dwarf(raw.ok().and_then(|raw| executable.tolerate(raw.parse()).ok()?).map(Arc::new))
        };
        let (Entry::Dwarf(dwarf), _) = self.get_or_build((executable, origin, Part::Dwarf), read, build)?
        else {
            unreachable!("the part is in the key")
        };
        Ok(dwarf)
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
