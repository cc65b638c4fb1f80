//! Joins the kernel side's table of what is in use with the stacks of its samples.

use std::hash::BuildHasher;
use std::rc::Rc;

use hashbrown::{DefaultHashBuilder, HashMap, HashSet};
use stacktap_ebpf::abi::{self, LiveEntry, LiveRecord};
use stacktap_runtimes::memory::Objects;

use super::holding::{Holder, Holding, objects_in};
use crate::SECOND;
use crate::aggregate::Site;
use crate::processes::Identity;

/// An entry is made after its sample, and a page is mapped after that. The thread may be preempted in between.
const MAKING_TIME: u64 = SECOND / 2;
/// A recording ends a moment after its command. What has exited this shortly before is still in its last reading.
const LAST_MOMENTS: u64 = SECOND / 4;

/// By PID and time.
type SampleId = (u32, u64);

#[derive(Default)]
pub struct Ledger {
    /// `None` for a sample that the filter has refused.
    samples: HashMap<SampleId, Option<Sampled>>,
    /// When each PID last became another program, since the last sweep.
    pub execs: HashMap<u32, u64>,
}

struct Sampled {
    holder: Holder,
    /// It also stands for so many that were dropped to make room.
    factor: u64,
}

/// The circumstances of one sweep.
pub struct Sweep<'a> {
    /// When the table was read.
    pub time: u64,
    pub capacity: usize,
    pub is_recording: bool,
    pub is_last: bool,
    /// For each process that was killed for memory: whether it is due to be reported and forgotten.
    pub victims: &'a HashMap<u32, bool>,
    /// The entries whose pages have moved, and are in their processes still. By their index.
    pub moved_and_present: &'a HashSet<usize>,
}

#[derive(Default)]
pub struct Findings {
    pub holdings: Vec<Holding>,
    /// What processes have left that have ended, and whose entries are among `finished`.
    pub remains: Vec<Holding>,
    /// The entries to delete, by their index.
    pub finished: Vec<usize>,
}

/// What is to become of an entry.
#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    Counts,
    CountsOnce,
    Remains,
    Waits,
    IsGone,
}

fn id_of(entry: &LiveEntry) -> SampleId {
    (entry.pid, entry.time)
}

/// A process releases its pages at an even pace, but a few can stay in a batch of the kernel's for any time.
fn end_of_releases(mut times: Vec<u64>) -> u64 {
    times.sort_unstable();
    2 * times[(times.len() - 1) / 2] - times[0]
}

impl Ledger {
    pub fn add(&mut self, id: SampleId, holder: Option<Holder>) {
        self.samples.insert(id, holder.map(|holder| Sampled { holder, factor: 1 }));
    }

    pub fn len(&self) -> usize {
        self.samples.len()
    }

    pub fn sites(&self) -> impl Iterator<Item = Site> {
        self.samples.values().flatten().map(|sampled| sampled.holder.site)
    }

    /// `holder_of_lost` stands in for a sample that has not come, with an identity of its process if one is known.
    pub fn sweep(
        &mut self,
        records: &[LiveRecord],
        resident: Option<u32>,
        sweep: &Sweep<'_>,
        mut holder_of_lost: impl FnMut(Option<&Rc<Identity>>, u32) -> Holder,
    ) -> Findings {
        let is_page = |entry: &LiveEntry| Some(entry.event.into()) == resident;
        let (mut identities, mut releases) = (HashMap::new(), HashMap::<u32, Vec<u64>>::new());
        for LiveRecord { entry, .. } in records {
            if let Some(Some(sampled)) = self.samples.get(&id_of(entry)) {
                identities
                    .entry((entry.pid, entry.generation, entry.event))
                    .or_insert_with(|| Rc::clone(&sampled.holder.identity));
            }
            if is_page(entry) && u32::from(entry.state) == abi::LIVE_RELEASED_AT_END {
                releases.entry(entry.pid).or_default().push(entry.detail);
            }
        }
        let released_at: HashMap<_, _> =
            releases.into_iter().map(|(pid, times)| (pid, end_of_releases(times))).collect();

        let (mut found, mut kept) = (Findings::default(), Vec::new());
        for (index, record) in records.iter().enumerate() {
            let entry = &record.entry;
            let verdict = self.judge(
                record,
                index,
                is_page(entry).then(|| released_at.get(&entry.pid).copied().unwrap_or(0)),
                sweep,
            );
            let sampled = self.samples.entry(id_of(entry)).or_insert_with(|| {
                let identity = identities.get(&(entry.pid, entry.generation, entry.event));
                Some(Sampled { holder: holder_of_lost(identity, entry.event.into()), factor: 1 })
            });
            let Some(Sampled { holder, factor }) = sampled else {
                found.finished.push(index);
                continue;
            };
            let bytes = entry.weight.saturating_mul(*factor);
            let count = if is_page(entry) { 0 } else { objects_in(bytes, entry.object, entry.time) };
            let holding = || Holding { holder: holder.clone(), objects: Objects { count, bytes } };
            match verdict {
                Verdict::Counts | Verdict::CountsOnce => found.holdings.push(holding()),
                Verdict::Remains => found.remains.push(holding()),
                Verdict::Waits | Verdict::IsGone => {}
            }
            match verdict {
                Verdict::Counts | Verdict::Waits => kept.push((index, bytes)),
                _ => found.finished.push(index),
            }
        }

        let dropped = self.make_room(records, &mut kept, sweep.capacity);
        found.finished.extend(dropped);
        let needed: HashSet<_> = kept.iter().map(|&(index, _)| id_of(&records[index].entry)).collect();
        self.samples.retain(|id, _| needed.contains(id) || id.1 + MAKING_TIME > sweep.time);
        self.samples.shrink_to(2 * self.samples.len());
        self.execs.retain(|_, time| *time + MAKING_TIME > sweep.time);
        found
    }

    /// For a page, `released_at` is when its process had released them all by ending, or 0.
    fn judge(
        &self,
        LiveRecord { entry, fate, .. }: &LiveRecord,
        index: usize,
        released_at: Option<u64>,
        sweep: &Sweep<'_>,
    ) -> Verdict {
        let (state, fate) = (u32::from(entry.state), *fate as u32);
        let is_replaced =
            fate == abi::FATE_REPLACED || self.execs.get(&entry.pid).is_some_and(|&time| time > entry.time);
        match (state, sweep.victims.get(&entry.pid)) {
            (abi::LIVE_NOT_ANONYMOUS, _) if entry.time + MAKING_TIME > sweep.time => Verdict::Waits,
            (abi::LIVE_NOT_ANONYMOUS, _) => Verdict::IsGone,
            _ if is_replaced => Verdict::IsGone,
            (_, Some(false)) => Verdict::Counts,
            (_, Some(true)) if sweep.is_recording => Verdict::Remains,
            (_, Some(true)) => Verdict::CountsOnce,
            (abi::LIVE_IN_USE, _) if fate == abi::FATE_RUNNING => Verdict::Counts,
            (abi::LIVE_MOVED, _) if sweep.moved_and_present.contains(&index) => Verdict::Counts,
            (abi::LIVE_RELEASED_AT_END, _) if fate == abi::FATE_RUNNING => Verdict::Waits,
            _ if fate == abi::FATE_RUNNING || !sweep.is_recording => Verdict::IsGone,
            _ => match released_at {
                None => Verdict::Remains,
                Some(time) if time + LAST_MOMENTS < sweep.time => Verdict::IsGone,
                Some(_) if sweep.is_last => Verdict::Counts,
                Some(_) => Verdict::Waits,
            },
        }
    }

    /// Once the table is half full, the kernel side takes new samples ever more thinly. So the lightest are dropped at
    /// random, and those that stay make up for them. `kept` has indices with weights. Returns the indices that go.
    fn make_room(
        &mut self,
        records: &[LiveRecord],
        kept: &mut Vec<(usize, u64)>,
        capacity: usize,
    ) -> Vec<usize> {
        if kept.len() <= capacity / 2 {
            return Vec::new();
        }
        let one_in = |least: u64, weight: u64| least.div_ceil(weight.max(1));
        let leaves_room = |&least: &u64| {
            kept.iter().map(|&(_, weight)| 1.0 / one_in(least, weight) as f64).sum::<f64>()
                <= capacity as f64 * 0.4
        };
        let least = (1..63).map(|shift| 1 << shift).find(leaves_room).unwrap_or(u64::MAX);
        // The pages of one huge page share their sample, and so its factor.
        let (random, mut factors) = (DefaultHashBuilder::default(), HashMap::new());
        let goes = |&mut (index, weight): &mut (usize, u64)| {
            let id = id_of(&records[index].entry);
            !(random.hash_one(id).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 16)
                .is_multiple_of(*factors.entry(id).or_insert(one_in(least, weight)))
        };
        let dropped = kept.extract_if(.., goes).map(|(index, _)| index).collect();
        for (id, factor) in factors {
            if let Some(Some(sampled)) = self.samples.get_mut(&id) {
                sampled.factor = sampled.factor.saturating_mul(factor);
            }
        }
        dropped
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAGES: u16 = 1;
    const NOW: u64 = 100 * SECOND;

    fn record(time: u64, event: u16, state: u32, fate: u32, detail: u64) -> LiveRecord {
        let entry = LiveEntry {
            time,
            weight: 1000,
            object: 10,
            detail,
            pid: 7,
            event,
            state: state as u16,
            ..LiveEntry::default()
        };
        LiveRecord { entry, fate: fate.into(), ..LiveRecord::default() }
    }

    fn sweep(ledger: &mut Ledger, records: &[LiveRecord], is_recording: bool) -> Findings {
        let (victims, moved_and_present) = (&HashMap::new(), &HashSet::new());
        let sweep =
            Sweep { time: NOW, capacity: 4096, is_recording, is_last: true, victims, moved_and_present };
        let site = Site { interval: 0, stack: 0 };
        ledger.sweep(records, Some(PAGES.into()), &sweep, |_, event| Holder {
            event,
            identity: Identity::nobody(),
            thread: None,
            site,
        })
    }

    #[test]
    fn only_a_recording_keeps_what_has_exited_and_pages_only_for_a_moment() {
        let fates = |record, is_recording| {
            let found = sweep(&mut Ledger::default(), &[record], is_recording);
            (found.holdings.len(), found.remains.len(), found.finished.len())
        };
        let block = |fate| record(1, 0, abi::LIVE_IN_USE, fate, 0);
        let page = |ago| record(1, PAGES, abi::LIVE_RELEASED_AT_END, abi::FATE_EXITED, NOW - ago);
        assert_eq!(
            [true, false].map(|is_recording| fates(block(abi::FATE_EXITED), is_recording)),
            [(0, 1, 1), (0, 0, 1)]
        );
        assert_eq!(
            [true, false].map(|is_recording| fates(page(SECOND / 10), is_recording)),
            [(1, 0, 0), (0, 0, 1)]
        );
        assert_eq!([fates(page(SECOND), true), fates(block(abi::FATE_REPLACED), true)], [(0, 0, 1); 2]);
        assert_eq!(end_of_releases(vec![10, 12, 14, 16, 900]), 18);
    }

    #[test]
    fn making_room_again_and_again_keeps_the_total() {
        let (mut ledger, mut table, mut times) = (Ledger::default(), Vec::new(), 1..);
        for _ in 0..20 {
            table.extend(
                times.by_ref().take(1000).map(|time| record(time, 0, abi::LIVE_IN_USE, abi::FATE_RUNNING, 0)),
            );
            let (gone, mut indices) =
                (HashSet::<_>::from_iter(sweep(&mut ledger, &table, false).finished), 0..);
            table.retain(|_| !gone.contains(&indices.next().unwrap()));
            assert!(table.len() <= 2048, "{}", table.len());
        }
        let total: u64 =
            sweep(&mut ledger, &table, false).holdings.iter().map(|holding| holding.objects.bytes).sum();
        // Some 1,000 are left, so that is six standard deviations.
        assert!(total.abs_diff(20_000_000) < 4_000_000, "{total}");
    }
}
