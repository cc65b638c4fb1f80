//! Keeps what has been read of the code that V8 has compiled.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use stacktap_binary::within_deadline;
use stacktap_ebpf::shared::SampleHeader;
use stacktap_memory::{Lease, Share};
use stacktap_runtimes::{CodeKind, LiveMemory, MachineCode};

use crate::attachment::Hosted;
use crate::unwinder::Walked;
use crate::{SECOND, procfs};

const MAX_BYTES: usize = 16 << 20;
const KEEP_IDLE: u64 = 120 * SECOND;
const KEEP_UNKNOWN: u64 = 10 * SECOND;

struct Entry {
    code: Rc<MachineCode>,
    read_at: u64,
    used_at: u64,
    _lease: Lease,
}

/// By the key of the process and the code's first address.
#[derive(Default)]
pub struct V8Code(BTreeMap<(u64, u64), Entry>);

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

impl V8Code {
    /// `None` if the code has changed since the sample.
    pub fn find(
        &mut self,
        seen: Sighting,
        header: &SampleHeader,
        hosted: &mut Hosted,
        walked: &Walked<'_>,
    ) -> Option<Rc<MachineCode>> {
        let Sighting { address, check, function, is_leaf } = seen;
        let (clock, live) = (walked.timeline.clock, LiveMemory { pid: header.pid, tid: header.tid });
        let keys = (header.process_key, 0)..=(header.process_key, address);
        if let Some((_, entry)) =
            self.0.range_mut(keys).next_back().filter(|(_, entry)| entry.code.addresses.contains(&address))
        {
            let code = Rc::clone(&entry.code);
            let is_expected = match code.kind {
                CodeKind::Optimised(_) | CodeKind::Baseline(_) => {
                    function.is_some_and(|function| code.belongs_to(function))
                }
                CodeKind::Unknown => is_leaf || function.is_none(),
                _ => true,
            };
            entry.used_at = if matches!(code.kind, CodeKind::Unknown) { entry.used_at } else { header.time };
            if entry.read_at > header.time || (is_expected && code.passes(address, check)) {
                return code.passes(address, check).then_some(code);
            }
            // Another function may have the very same instructions.
            let (interpreter, start) = (Arc::clone(&hosted.interpreter), code.addresses.start);
            let read = || {
                within_deadline(procfs::lane_of(live.pid), move || Ok(interpreter.code_identity(live, start)))
            };
            if code.passes(address, check)
                && hosted.read(header.time, clock, read)?.ok()? == Some(code.identity)
            {
                entry.read_at = clock.now();
                return Some(code);
            }
        }

        let lowest = walked.process.space.find(address).filter(|region| region.file.is_none())?.start;
        let interpreter = Arc::clone(&hosted.interpreter);
        let read = move || Ok(interpreter.machine_code(live, address, lowest));
        let code = Rc::new(
            hosted.read(header.time, clock, || within_deadline(procfs::lane_of(live.pid), read))?.ok()??,
        );
        self.insert(header.process_key, &code, clock.now());
        code.passes(address, check).then_some(code)
    }

    fn insert(&mut self, process: u64, code: &Rc<MachineCode>, now: u64) {
        while let Some((&key, old)) = self.0.range((process, 0)..(process, code.addresses.end)).next_back()
            && old.code.addresses.end > code.addresses.start
        {
            self.0.remove(&key);
        }
        let lease = || Share::JitNames.lease(code.size_bytes(), MAX_BYTES);
        let lease = lease().or_else(|| {
            let mut times: Vec<_> = self.0.values().map(|entry| entry.used_at).collect();
            times.sort_unstable();
            let median = *times.get(times.len() / 2)?;
            self.0.retain(|_, entry| entry.used_at > median);
            lease()
        });
        let entry = lease.map(|_lease| Entry { code: Rc::clone(code), read_at: now, used_at: now, _lease });
        self.0.extend(entry.map(|entry| ((process, code.addresses.start), entry)));
    }

    pub fn sweep(&mut self, now: u64) {
        self.0.retain(|_, entry| {
            entry.used_at
                + if matches!(entry.code.kind, CodeKind::Unknown) { KEEP_UNKNOWN } else { KEEP_IDLE }
                > now
        });
    }
}
