//! Keeps what has been read of the code that V8 has compiled.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use stacktap_binary::Executable;
use stacktap_memory::{Lease, Share};

use super::V8;
use super::machine_code::{CodeKind, MachineCode};
use crate::common::lock;
use crate::{Context, Origin, Stacks};

const MAX_BYTES: usize = 16 << 20;
const SECOND: u64 = 1_000_000_000;
const KEEP_IDLE: u64 = 120 * SECOND;
const KEEP_UNKNOWN: u64 = 10 * SECOND;

struct Entry {
    code: Arc<MachineCode>,
    read_at: u64,
    used_at: u64,
    _lease: Lease,
}

/// By the key of the process and the code's first address. No two overlap.
type Entries = BTreeMap<(u64, u64), Entry>;

/// For all processes.
#[derive(Default)]
pub struct CodeCache(Mutex<Entries>);

/// For one process and its forks.
pub struct CodeReader {
    pub v8: Arc<V8>,
    pub executable: Arc<Executable>,
    pub cache: Arc<CodeCache>,
}

/// An address in anonymous code, as the kernel side saw it.
#[derive(Clone, Copy, Default)]
pub struct Sighting {
    pub address: u64,
    pub check: u8,
    /// The identity of the frame's function, if it has one.
    pub function: Option<u64>,
    /// A leaf may be running the code of a function that it has no frame for.
    pub is_leaf: bool,
}

fn entry_at(entries: &mut Entries, process: u64, address: u64) -> Option<&mut Entry> {
    let (_, entry) = entries.range_mut((process, 0)..=(process, address)).next_back()?;
    entry.code.addresses.contains(&address).then_some(entry)
}

impl CodeReader {
    /// `None` if the code has changed since the sample.
    pub fn find(
        &self,
        seen: Sighting,
        stacks: &Stacks<'_>,
        context: &mut dyn Context,
    ) -> Option<Arc<MachineCode>> {
        let Sighting { address, check, function, is_leaf } = seen;
        if let Some(entry) = entry_at(&mut self.cache.entries(), stacks.process_key, address) {
            let code = Arc::clone(&entry.code);
            let is_expected = match code.kind {
                CodeKind::Optimised(_) | CodeKind::Baseline(_) => {
                    function.is_some_and(|function| code.belongs_to(function))
                }
                CodeKind::Unknown => is_leaf || function.is_none(),
                _ => true,
            };
            entry.used_at = if matches!(code.kind, CodeKind::Unknown) { entry.used_at } else { stacks.time };
            if entry.read_at > stacks.time || (is_expected && code.passes(address, check)) {
                return code.passes(address, check).then_some(code);
            }
            // Another function may have the very same instructions.
            let (v8, start) = (Arc::clone(&self.v8), code.addresses.start);
            if code.passes(address, check)
                && context.read(move |memory| v8.identity_at(&memory, start))? == Some(code.identity)
            {
                entry.read_at = context.now();
                return Some(code);
            }
        }
        let lowest = context.anonymous_code_start(address)?;
        let (v8, executable) = (Arc::clone(&self.v8), Arc::clone(&self.executable));
        // A frame in the second mapping of the builtins says nothing of where V8's variables are.
        let bias = stacks.native.iter().find_map(|frame| match frame.origin {
            Origin::Runtime(own) if !self.v8.builtins.contains(&own) => Some(own.wrapping_sub(frame.address)),
            _ => None,
        });
        let code =
            context.read(move |memory| v8.machine_code(&memory, &executable, address, lowest, bias))?;
        let code = self.cache.insert(stacks.process_key, address, code, context.now());
        code.passes(address, check).then_some(code)
    }
}

impl CodeCache {
    fn entries(&self) -> MutexGuard<'_, Entries> {
        lock(&self.0)
    }

    /// For what was found at `address`.
    fn insert(&self, process: u64, address: u64, mut code: MachineCode, now: u64) -> Arc<MachineCode> {
        let entries = &mut *self.entries();
        // A failure stands for its whole page, but says nothing against the code that was found there.
        if matches!(code.kind, CodeKind::Unknown) {
            let others = entries.range((process, 0)..(process, code.addresses.end)).rev();
            let start = code.addresses.start;
            for other in others.map(|(_, other)| &other.code.addresses).take_while(|other| other.end > start)
            {
                if other.start > address {
                    code.addresses.end = other.start;
                } else if other.end <= address {
                    code.addresses.start = code.addresses.start.max(other.end);
                }
            }
        }
        while let Some((&key, old)) = entries.range((process, 0)..(process, code.addresses.end)).next_back()
            && old.code.addresses.end > code.addresses.start
        {
            entries.remove(&key);
        }
        let lease = || Share::JitNames.lease(code.size_bytes(), MAX_BYTES);
        let lease = lease().or_else(|| {
            let mut times: Vec<_> = entries.values().map(|entry| entry.used_at).collect();
            times.sort_unstable();
            let median = *times.get(times.len() / 2)?;
            entries.retain(|_, entry| entry.used_at > median);
            lease()
        });
        let code = Arc::new(code);
        let entry = lease.map(|_lease| Entry { code: Arc::clone(&code), read_at: now, used_at: now, _lease });
        entries.extend(entry.map(|entry| ((process, code.addresses.start), entry)));
        code
    }

    pub fn sweep(&self, now: u64) {
        self.entries().retain(|_, entry| {
            let lifetime =
                if matches!(entry.code.kind, CodeKind::Unknown) { KEEP_UNKNOWN } else { KEEP_IDLE };
            entry.used_at + lifetime > now
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_unknown_address_displaces_only_the_code_that_was_there() {
        let cache = CodeCache::default();
        let insert = |address, addresses, kind| {
            cache.insert(1, address, MachineCode::without_source(addresses, kind), 0)
        };
        for code in [0xf00..0x1100, 0x1200..0x1300, 0x1400..0x1500, 0x1f00..0x2100] {
            insert(code.start, code, CodeKind::RegularExpression);
        }
        insert(0x1280, 0x1000..0x2000, CodeKind::Unknown);
        let kept: Vec<_> = cache.entries().values().map(|entry| entry.code.addresses.clone()).collect();
        assert_eq!(kept, [0xf00..0x1100, 0x1100..0x1400, 0x1400..0x1500, 0x1f00..0x2100]);
    }
}
