//! A profile in a few lines: its hottest functions, and how many of its stacks are whole.

use std::fmt;
use std::time::Duration;

use hashbrown::HashMap;
use stacktap_model::{Event, FrameKind, Measure, Profile, Resource, Sample};

const HOTTEST_COUNT: usize = 10;
const MAX_NAME_CHARACTERS: usize = 90;

/// One part for each event.
pub struct Summary<'a>(Vec<Part<'a>>);

struct Part<'a> {
    event: &'a Event,
    samples: u64,
    total: u64,
    /// The part of that which `hottest` leaves out.
    idle: u64,
    objects: Option<u64>,
    /// By function and process: the value of the samples in the function itself.
    hottest: Vec<((&'a str, &'a str), u64)>,
    truncations: Vec<(&'a str, u64)>,
}

impl<'a> Summary<'a> {
    pub fn of(profile: &'a Profile) -> Self {
        let (samples, events) = (profile.summable_samples(), || (0..).zip(&profile.events));
        let of_event =
            |index: u32| samples.iter().filter(move |sample| sample.event == index && sample.value > 0);
        let part = |(index, event): (u32, &'a Event)| {
            let objects = event.objects().and_then(|objects| events().find(|(_, other)| **other == objects));
            let objects = objects
                .map(|(index, _)| of_event(index).fold(0u64, |sum, sample| sum.saturating_add(sample.value)));
            Part { objects, ..Part::of(profile, of_event(index), event) }
        };
        Self(events().filter(|(_, event)| event.name_of_bytes() == event.name).map(part).collect())
    }
}

impl<'a> Part<'a> {
    fn of<'b>(profile: &'a Profile, own: impl Iterator<Item = &'b Sample>, event: &'a Event) -> Self {
        let (mut leaves, mut truncations, mut samples, mut total) = (HashMap::new(), HashMap::new(), 0, 0u64);
        let (is_idle, mut idle) = (Vec::from_iter(profile.resources.iter().map(Resource::is_idle)), 0u64);
        for sample in own {
            let lines =
                || profile.lines(sample.stack).filter(|(frame, _)| frame.kind != FrameKind::Truncated);
            // Other events always end in the same place, in the kernel or in the probed function.
            let is_probed = event.name.starts_with("uprobe:") || event.name.starts_with("usdt:");
            let script = || lines().find(|(frame, _)| frame.kind.is_script());
            let caller = || {
                script()
                    .or(lines().filter(|(frame, _)| frame.kind != FrameKind::Kernel).nth(is_probed.into()))
            };
            let is_cpu = matches!(event.measure, Measure::Ticks { .. });
            if is_idle[sample.resource as usize] {
                idle = idle.saturating_add(sample.value);
            } else if let Some((_, leaf)) = (!is_cpu).then(caller).flatten().or(lines().next()) {
                let process = &*profile.resources[sample.resource as usize].name;
                *leaves.entry((&*leaf.function.name, process)).or_default() += sample.value;
            }
            // One sample stands for all the ticks that a process has lost in a second.
            let count = if is_cpu { sample.value } else { 1 };
            if let Some(marker) = profile.truncation(sample.stack) {
                *truncations.entry(&*marker.function.name).or_default() += count;
            }
            (samples, total) = (samples + 1, total.saturating_add(sample.value));
        }
        let mut hottest = most_first(leaves);
        hottest.truncate(HOTTEST_COUNT);
        Self { event, samples, total, idle, objects: None, hottest, truncations: most_first(truncations) }
    }
}

fn most_first<K: Ord>(counts: HashMap<K, u64>) -> Vec<(K, u64)> {
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_unstable_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
    counts
}

impl fmt::Display for Summary<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.0.iter().map(Part::to_string).collect::<Vec<_>>().join("\n"))
    }
}

impl fmt::Display for Part<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let seconds = Duration::from_nanos(self.event.nanos(self.total).unwrap_or(0)).as_secs_f64();
        let total = match (self.event.measure, self.samples) {
            (Measure::Ticks { .. }, 0) => {
                return write!(out, "0 samples: nothing ran on a CPU for long enough");
            }
            (_, 0) => return write!(out, "0 samples of {}", self.event.name),
            (Measure::Ticks { .. }, _) => format!("{seconds:.2} s of CPU time"),
            (Measure::Blocked, _) => {
                let state = if self.event.name == Event::AWAIT { "suspended" } else { "off a CPU" };
                let idle = (self.idle > 0).then(|| format!(" ({:.2} s idle)", self.idle as f64 / 1e9));
                format!("{seconds:.2} s {state}{}", idle.unwrap_or_default())
            }
            (Measure::Bytes, _) => {
                let objects = self.objects.map(|count| format!(" in {count} objects")).unwrap_or_default();
                format!("{:.1} MiB of {}{objects}", self.total as f64 / f64::from(1 << 20), self.event.name)
            }
            (Measure::Count | Measure::Millionths, _) => {
                format!("{} times {}", self.total, self.event.name)
            }
        };
        let percent = |value: u64| 100.0 * value as f64 / (self.total - self.idle) as f64;
        // Rounded down, so that 100% means all.
        let all = if matches!(self.event.measure, Measure::Ticks { .. }) { self.total } else { self.samples };
        let whole = ((all - self.truncations.iter().map(|(_, count)| count).sum::<u64>()) * 1000 / all.max(1))
            as f64
            / 10.0;
        // A reading has one sample for each stack.
        let samples =
            if self.event.is_level() { String::new() } else { format!("{} samples, ", self.samples) };
        write!(out, "{samples}{total}, {whole:.1}% whole stacks")?;
        for (marker, count) in &self.truncations {
            write!(out, "\n  {count} {marker}")?;
        }
        write!(out, "\n    self  {:<15}  function", "process")?;
        for ((function, process), count) in &self.hottest {
            let ellipsis = if function.chars().count() > MAX_NAME_CHARACTERS { "…" } else { "" };
            write!(
                out,
                "\n  {:5.1}%  {process:<15}  {function:.MAX_NAME_CHARACTERS$}{ellipsis}",
                percent(*count)
            )?;
        }
        Ok(())
    }
}
