//! A level, such as the live heap, comes as readings: the samples that one host has for one moment.

use hashbrown::HashMap;

use crate::{Interned, Profile, Resource, Sample, Value};

/// The resource attribute of a process's last reading, if the kernel has killed it for memory.
pub const OOM_KILLED: &str = "stacktap.oom_killed";
const HOST_KEYS: [&str; 2] = ["host.name", "host.id"];

/// The latest reading of each level on each host, among the profiles that it has been shown.
#[derive(Default)]
pub struct Moments {
    /// Bytes and their objects are read together, and one of them may be all that is not 0.
    levels: Interned<String>,
    /// One that has no name is known by its source.
    hosts: Interned<([Option<Value>; 2], usize)>,
    source: usize,
    latest: HashMap<(usize, usize), u64>,
}

impl Moments {
    /// The profiles that follow are from another file or history.
    pub fn begin_source(&mut self) {
        self.source += 1;
    }

    /// Gives the level and the host of a sample of this profile, unless it is of no level.
    pub fn series_in(&mut self, profile: &Profile) -> impl Fn(&Sample) -> Option<(usize, usize)> + use<> {
        let levels = profile
            .events
            .iter()
            .map(|event| event.is_level().then(|| self.levels.insert_full(event.name_of_bytes().into()).0));
        let levels: Vec<_> = levels.collect();
        let resources = profile.resources.iter().filter(|_| levels.iter().any(Option::is_some));
        let host = |resource: &Resource| {
            let names = HOST_KEYS.map(|key| resource.get(key).cloned());
            let source = if names.iter().all(Option::is_none) { self.source } else { 0 };
            self.hosts.insert_full((names, source)).0
        };
        let hosts: Vec<_> = resources.map(host).collect();
        move |sample| Some((levels[sample.event as usize]?, hosts[sample.resource as usize]))
    }

    /// Tells the samples of this profile that no later reading, in it or in one before, has replaced.
    fn note<'a>(&'a mut self, profile: &Profile) -> impl Fn(&Sample) -> bool + use<'a> {
        let series_of = self.series_in(profile);
        for sample in &profile.samples {
            if let Some(series) = series_of(sample) {
                let latest = self.latest.entry(series).or_default();
                *latest = sample.unix_nanos.max(*latest);
            }
        }
        move |sample| series_of(sample).is_none_or(|series| self.latest[&series] == sample.unix_nanos)
    }

    pub fn keep_latest(&mut self, profile: &mut Profile) {
        let is_latest = self.note(profile);
        profile.samples.retain(is_latest);
    }
}

impl Profile {
    pub fn is_level(&self, sample: &Sample) -> bool {
        self.events[sample.event as usize].is_level()
    }

    pub fn keep_last_readings(&mut self) {
        Moments::default().keep_latest(self);
    }

    /// All but those of the readings before the last.
    pub fn summable_samples(&self) -> Vec<Sample> {
        self.samples.iter().copied().filter(Moments::default().note(self)).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Attribute, Event, Measure};

    #[test]
    fn each_host_keeps_its_last_reading_and_all_that_is_no_level() {
        let event = |name: &str| Event { name: name.into(), measure: Measure::Bytes };
        let resource =
            |host| Resource { name: "app".into(), attributes: vec![Attribute::text("host.name", host)] };
        let sample = |(event, resource, unix_nanos)| Sample {
            event,
            resource,
            thread: None,
            stack: 0,
            link: 0,
            unix_nanos,
            value: 1,
        };
        let kept = [(0, 0, 1), (0, 0, 2), (1, 1, 2), (1, 2, 1), (3, 0, 1)];
        let mut profile = Profile {
            events: ["alloc", "heap", "heap_objects", "resident"].map(event).into(),
            resources: ["a", "a", "b"].map(resource).into(),
            samples: [(1, 0, 1), (2, 0, 1)].into_iter().chain(kept).map(sample).collect(),
            ..Profile::default()
        };
        profile.keep_last_readings();
        assert_eq!(profile.samples, kept.map(sample));
    }
}
