//! The last moment of a profile, with equal threads and tasks grouped.

use std::collections::BTreeMap;
use std::time::Duration;

use stacktap_model::{Event, FrameKind, Profile, Resource, Sample, Value, Wait};

use super::threads::threads_of;

pub struct Snapshot<'a> {
    pub processes: BTreeMap<u32, Process<'a>>,
}

pub struct Process<'a> {
    pub resource: &'a Resource,
    /// Each place with the ids and the names of its threads.
    pub threads: Vec<(Place<'a>, Vec<(u32, String)>)>,
    /// Each place with how many tasks are there.
    pub tasks: Vec<(Place<'a>, u64)>,
}

#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place<'a> {
    pub state: &'static str,
    pub wait: Option<&'a str>,
    pub labels: Vec<(&'a str, &'a str)>,
    /// Leaf first.
    pub stack: Vec<Call<'a>>,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call<'a> {
    pub function: &'a str,
    /// Each is empty or 0 if it is not known.
    pub file: &'a str,
    pub line: u32,
    pub module: &'a str,
    pub kind: &'static str,
}

/// Two readings of the wall clock do not agree exactly on one moment.
const CLOCK_SLACK_NANOS: u64 = 20_000;

impl<'a> Snapshot<'a> {
    /// `end` is the profile's, as the time since the machine was started.
    pub fn of(profile: &'a Profile, end: Duration) -> Self {
        let mut samples = BTreeMap::<_, Vec<_>>::new();
        for sample in &profile.samples {
            if let Some(&Value::Integer(pid)) = profile.resources[sample.resource as usize].get("process.pid")
            {
                samples.entry(pid as u32).or_default().push(sample);
            }
        }
        samples.remove(&std::process::id());
        let processes =
            samples.into_iter().map(|(pid, samples)| (pid, Process::of(profile, pid, &samples, end)));
        Self { processes: processes.filter(|(_, process)| !process.threads.is_empty()).collect() }
    }
}

impl<'a> Process<'a> {
    fn of(profile: &'a Profile, pid: u32, samples: &[&Sample], end: Duration) -> Self {
        let (mut by_thread, mut tasks, mut threads) =
            (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new(), BTreeMap::<_, Vec<_>>::new());
        for &sample in samples {
            match sample.thread {
                Some(thread) => {
                    by_thread.entry(profile.threads[thread as usize].id).or_default().push(sample)
                }
                None if profile.events[sample.event as usize].name == Event::AWAIT => {
                    *tasks.entry(Place::of(profile, sample, "suspended")).or_default() += sample.value;
                }
                None => {}
            }
        }
        // The lists differ by the threads that have begun or ended since.
        let mut present = threads_of(pid, end);
        for (id, own) in by_thread {
            let (mut place, is_away) = Place::of_thread(profile, &own);
            let status = present.remove(&id);
            if status.as_ref().is_some_and(|status| status.is_stopped) {
                place.state = "stopped";
            }
            if let Some(thread) =
                own.last().and_then(|sample| sample.thread).filter(|_| is_away || status.is_some())
            {
                threads.entry(place).or_default().push((id, profile.threads[thread as usize].name.clone()));
            }
        }
        for (id, status) in present.into_iter().filter(|(_, status)| !status.is_new) {
            threads
                .entry(Place { state: "unknown", ..Place::default() })
                .or_default()
                .push((id, status.name));
        }
        let (mut threads, mut tasks) = (Vec::from_iter(threads), Vec::from_iter(tasks));
        threads.sort_by_key(|(place, members)| (place.is_idle(), members[0].0));
        tasks.sort_by_key(|(place, count)| (place.is_idle(), std::cmp::Reverse(*count)));
        Self { resource: &profile.resources[samples[0].resource as usize], threads, tasks }
    }
}

impl<'a> Place<'a> {
    fn of(profile: &'a Profile, sample: &Sample, state: &'static str) -> Self {
        let own = profile.resources[sample.resource as usize]
            .attributes
            .iter()
            .filter(|attribute| attribute.is_label);
        let mut labels: Vec<_> = own
            .filter_map(|label| {
                if let Value::Text(text) = &label.value { Some((&*label.key, &**text)) } else { None }
            })
            .collect();
        let wait = labels.extract_if(.., |(key, _)| *key == Wait::KEY).last().map(|(_, wait)| wait);
        // The leaf of a block only repeats its state.
        let lines = profile.lines(sample.stack).skip_while(|(frame, line)| {
            frame.kind == FrameKind::Kernel && line.function.name.starts_with('[')
        });
        let stack = lines.map(|(frame, line)| Call {
            function: &line.function.name,
            file: &line.function.file,
            line: line.number,
            module: frame.module(),
            kind: frame.kind.as_str(),
        });
        Self { state, wait, labels, stack: stack.collect() }
    }

    /// Also says whether it was off its CPU at the end.
    fn of_thread(profile: &'a Profile, samples: &[&Sample]) -> (Self, bool) {
        let is_block = |sample: &Sample| profile.events[sample.event as usize].name == Event::OFF_CPU;
        let end_of =
            |sample: &Sample| sample.unix_nanos + if is_block(sample) { sample.value.div_ceil(2) } else { 0 };
        let Some(&last) = samples.iter().max_by_key(|sample| end_of(sample)) else {
            return Default::default();
        };
        let place = Self::of(profile, last, "sleeping");
        let could_run = [Wait::Cpu, Wait::Throttled].iter().any(|wait| place.wait == Some(wait.as_str()));
        let is_away = is_block(last) && end_of(last) + CLOCK_SLACK_NANOS >= profile.span().end;
        if is_away && !could_run {
            return (place, true);
        }
        let is_whole = |sample: &Sample| profile.truncation(sample.stack).is_none();
        // If it was only preempted, a tick has the same place without the scheduler's frames.
        let rank = |sample: &&&Sample| (is_whole(sample), could_run && !is_block(sample), end_of(sample));
        let best = samples.iter().max_by_key(rank).unwrap_or(&last);
        // stacktap itself takes a CPU from a thread in order to look.
        let is_starved =
            is_away && samples.iter().filter(|sample| is_block(sample)).count() * 2 > samples.len();
        (Self { wait: place.wait.filter(|_| is_starved), ..Self::of(profile, best, "running") }, is_away)
    }

    fn is_idle(&self) -> bool {
        self.wait == Some(Wait::Idle.as_str())
    }
}
