//! Takes the samples of levels out of the parts, since only the last reading may be added up.

use std::collections::BTreeSet;
use std::ops::Range;

use hashbrown::HashMap;
use stacktap_model::{Kept, Merger, Moments, OOM_KILLED, Profile, Resource, Sample};

use crate::selection::value_of;

/// A thinned profile has the readings of about so many moments.
const THINNED_MOMENTS: u64 = 120;
const THINNED_KILLS: usize = 16;
const MAX_KILLS: usize = 1000;

/// A process that the kernel has killed for lack of memory.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Kill {
    /// Of its last reading.
    pub unix_nanos: u64,
    pub pid: String,
    pub process: String,
    pub service: String,
}

#[derive(Default)]
pub struct LastReadings {
    pub moments: Moments,
    /// For each level and host, with its moment.
    latest: HashMap<(usize, usize), (u64, Merger)>,
    /// The most recent.
    pub kills: BTreeSet<Kill>,
}

impl LastReadings {
    pub fn take_from(&mut self, part: &mut Profile) {
        if !part.events.iter().any(|event| event.is_level()) {
            return;
        }
        self.note_kills(part);
        self.moments.keep_latest(part);
        let (series_of, mut taken) = (self.moments.series_in(part), HashMap::<_, Vec<Sample>>::new());
        part.samples.retain(|sample| {
            series_of(sample).map(|series| taken.entry(series).or_default().push(*sample)).is_none()
        });
        for (series, mut samples) in taken {
            let (moment, merger) = self.latest.entry(series).or_default();
            if std::mem::replace(moment, samples[0].unix_nanos) != samples[0].unix_nanos {
                *merger = Merger::new(Kept { times: true, addresses: true });
            }
            std::mem::swap(&mut part.samples, &mut samples);
            merger.add(part);
            part.samples = samples;
        }
    }

    fn note_kills(&mut self, part: &Profile) {
        let mut is_killed: Vec<_> =
            part.resources.iter().map(|resource| resource.get(OOM_KILLED).is_some()).collect();
        for sample in &part.samples {
            if std::mem::take(&mut is_killed[sample.resource as usize]) {
                let [pid, process, service] = ["process.pid", "process", "service.name"]
                    .map(|key| value_of(part, sample, key).unwrap_or_default().into_owned());
                // It may be in several readings, and under several resources.
                if !self.kills.iter().any(|known| (&known.pid, &known.process) == (&pid, &process)) {
                    self.kills.insert(Kill { unix_nanos: sample.unix_nanos, pid, process, service });
                }
                if self.kills.len() > MAX_KILLS {
                    self.kills.pop_first();
                }
            }
        }
    }

    pub fn size_bytes(&self) -> usize {
        self.latest.values().map(|(_, merger)| merger.size_bytes()).sum()
    }

    /// `None` stands for one that would take more than `max_bytes`.
    pub fn take_parts(&mut self, max_bytes: usize) -> impl Iterator<Item = Option<Profile>> + use<> {
        let mut all = Vec::from_iter(self.latest.drain());
        all.sort_unstable_by_key(|&(series, _)| series);
        all.into_iter().map(move |(_, (_, merger))| merger.finish(max_bytes))
    }
}

/// Keeps whole readings, at most one in each step of time.
pub struct Thinning {
    step: u64,
    chosen: HashMap<u64, u64>,
    /// Of the readings that were passed over: the last, and the latest of those that have a kill.
    last: Option<u64>,
    kills: BTreeSet<u64>,
}

impl Thinning {
    pub fn of(range: &Range<u64>) -> Self {
        let step = (range.end - range.start).div_ceil(THINNED_MOMENTS).max(1);
        Self { step, chosen: HashMap::new(), last: None, kills: BTreeSet::new() }
    }

    pub fn keeps(&mut self, resource: &Resource, sample: &Sample) -> bool {
        let moment = sample.unix_nanos;
        let is_kept = *self.chosen.entry(moment / self.step).or_insert(moment) == moment;
        self.last = self.last.max((!is_kept).then_some(moment));
        if !is_kept
            && resource.get(OOM_KILLED).is_some()
            && self.kills.insert(moment)
            && self.kills.len() > THINNED_KILLS
        {
            self.kills.pop_first();
        }
        is_kept
    }

    /// The moments that must be read after all. That they matter shows only once part of them has been passed over.
    pub fn take_missed(&mut self) -> BTreeSet<u64> {
        std::mem::take(&mut self.kills).into_iter().chain(self.last.take()).collect()
    }
}
