//! Decodes perf's records of what processes and the kernel do to their code.

use perf_event_open_sys::bindings as perf;
use zerocopy::FromBytes;

#[derive(Debug, PartialEq)]
pub struct Event {
    pub time: u64,
    /// In the agent's PID namespace; 0 for a change that concerns no process.
    pub pid: u32,
    pub change: Change,
}

#[derive(Debug, PartialEq)]
pub enum Change {
    Fork {
        parent: u32,
    },
    Exec {
        name: Box<[u8]>,
    },
    Rename {
        name: Box<[u8]>,
    },
    Mmap(Mmap),
    Exit,
    KernelSymbol(KernelSymbol),
    /// Records may have been lost from now until then, so any process may have changed.
    Lost {
        until: u64,
    },
    /// The kernel has held a CPU's ticks back from then until now, to stay under its limit on the rate.
    Throttled {
        cpu: u32,
        since: u64,
    },
}

/// The kernel made code of its own, such as an eBPF program. Without a name, it freed it.
#[derive(Debug, PartialEq)]
pub struct KernelSymbol {
    pub address: u64,
    pub length: u32,
    pub name: Option<Box<[u8]>>,
}

/// An executable mapping.
#[derive(Clone, Debug, PartialEq)]
pub struct Mmap {
    pub start: u64,
    pub end: u64,
    pub file_offset: u64,
    pub file: InodeId,
    /// As seen from the process's own root.
    pub path: Box<[u8]>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct InodeId {
    pub device: (u32, u32),
    /// 0 for memory that no file backs.
    pub inode: u64,
    /// Tells a file from an earlier one with the same inode number. /proc does not give it.
    pub generation: Option<u64>,
}

struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn next<T: FromBytes>(&mut self) -> Option<T> {
        let (value, rest) = T::read_from_prefix(self.0).ok()?;
        self.0 = rest;
        Some(value)
    }

    fn text(self) -> Box<[u8]> {
        self.0.split(|&byte| byte == 0).next().unwrap_or_default().into()
    }
}

/// Gives nothing for records about threads, or about tasks outside the agent's PID namespace.
/// `throttled_at` is the CPU's state from one record to the next.
pub(crate) fn decode(record: &[u8], cpu: u32, throttled_at: &mut Option<u64>) -> Option<Event> {
    // The time is the only field of the `sample_id` trailer that is asked for.
    let (record, time) = u64::read_from_suffix(record).ok()?;
    let mut fields = Fields(record);
    let (kind, [flags, _size]) = (fields.next::<u32>()?, fields.next::<[u16; 2]>()?);
    let (pid, change) = match kind {
        perf::PERF_RECORD_MMAP2 => {
            let [pid, _tid] = fields.next::<[u32; 2]>()?;
            let [start, length, file_offset] = fields.next::<[u64; 3]>()?;
            let device = fields.next::<[u32; 2]>()?.into();
            let [inode, generation, _protection] = fields.next::<[u64; 3]>()?;
            let file = InodeId { device, inode, generation: Some(generation) };
            let end = start.checked_add(length)?;
            (pid, Change::Mmap(Mmap { start, end, file_offset, file, path: fields.text() }))
        }
        perf::PERF_RECORD_COMM => {
            let [pid, tid] = fields.next::<[u32; 2]>()?;
            let is_exec = u32::from(flags) & perf::PERF_RECORD_MISC_COMM_EXEC != 0;
            let name = fields.text();
            (pid == tid)
                .then_some((pid, if is_exec { Change::Exec { name } } else { Change::Rename { name } }))?
        }
        perf::PERF_RECORD_FORK | perf::PERF_RECORD_EXIT => {
            let [pid, parent, tid] = fields.next::<[u32; 3]>()?;
            let is_fork = kind == perf::PERF_RECORD_FORK;
            (pid == tid).then_some((pid, if is_fork { Change::Fork { parent } } else { Change::Exit }))?
        }
        perf::PERF_RECORD_KSYMBOL => {
            let (address, length, [_kind, flags]) =
                (fields.next()?, fields.next()?, fields.next::<[u16; 2]>()?);
            let name =
                (u32::from(flags) & perf::PERF_RECORD_KSYMBOL_FLAGS_UNREGISTER == 0).then(|| fields.text());
            return Some(Event {
                time,
                pid: 0,
                change: Change::KernelSymbol(KernelSymbol { address, length, name }),
            });
        }
        perf::PERF_RECORD_THROTTLE => {
            *throttled_at = Some(time);
            return None;
        }
        perf::PERF_RECORD_UNTHROTTLE => {
            return Some(Event {
                time,
                pid: 0,
                change: Change::Throttled { cpu, since: throttled_at.take()? },
            });
        }
        _ => return None,
    };
    // A task that has already been reaped is reported as -1.
    (pid != 0 && pid != u32::MAX).then_some(Event { time, pid, change })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use zerocopy::IntoBytes;

    use super::*;

    fn decode(record: &[u8]) -> Option<Event> {
        super::decode(record, 0, &mut None)
    }

    fn record(kind: u32, body: &[&[u8]]) -> Vec<u8> {
        [[kind, 0].as_bytes(), &body.concat(), 77u64.as_bytes()].concat()
    }

    #[test]
    fn threads_and_foreign_tasks_are_left_out() {
        let fork = |ids: [u32; 4]| decode(&record(perf::PERF_RECORD_FORK, &[ids.as_bytes()]));
        assert_eq!(fork([5, 4, 5, 4]), Some(Event { time: 77, pid: 5, change: Change::Fork { parent: 4 } }));
        assert_eq!(fork([5, 5, 6, 5]), None);
        assert_eq!(fork([0, 0, 0, 0]), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_mapping_survives_the_trip(start in 0..1u64 << 47, length in 1..1u64 << 32, inode: u64, path in "[^\0]{0,40}") {
            let bytes = record(perf::PERF_RECORD_MMAP2, &[
                [9u32, 10].as_bytes(), [start, length, 4096].as_bytes(), [8u32, 1].as_bytes(),
                [inode, 3, 0].as_bytes(), path.as_bytes(), &[0; 3],
            ]);
            let file = InodeId { device: (8, 1), inode, generation: Some(3) };
            let mmap = Mmap { start, end: start + length, file_offset: 4096, file, path: path.as_bytes().into() };
            prop_assert_eq!(decode(&bytes), Some(Event { time: 77, pid: 9, change: Change::Mmap(mmap) }));
        }

        #[test]
        fn any_bytes_give_their_time_or_nothing(kind in 0..20u32, body: Vec<u8>) {
            prop_assert!(decode(&record(kind, &[&body])).is_none_or(|event| event.time == 77));
        }
    }
}
