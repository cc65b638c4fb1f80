//! A profile in a few lines: its hottest functions, and how many of its stacks are whole.

use std::fmt;
use std::time::Duration;

use hashbrown::HashMap;
use stacktap_model::{FrameKind, Profile};

const HOTTEST_COUNT: usize = 10;
const MAX_NAME_CHARACTERS: usize = 90;

pub struct Summary<'a> {
    samples: usize,
    cpu_time: Duration,
    /// By function and process: the samples in the function itself.
    hottest: Vec<((&'a str, &'a str), usize)>,
    cuts: Vec<(&'a str, usize)>,
}

impl<'a> Summary<'a> {
    pub fn of(profile: &'a Profile) -> Self {
        let (mut leaves, mut cuts) = (HashMap::new(), HashMap::new());
        for sample in &profile.samples {
            if let Some((_, leaf)) =
                profile.lines(sample.stack).find(|(frame, _)| frame.kind != FrameKind::Truncated)
            {
                *leaves
                    .entry((&*leaf.function.name, &*profile.resources[sample.resource as usize].name))
                    .or_default() += 1;
            }
            if let Some(marker) = profile.truncation(sample.stack) {
                *cuts.entry(&*marker.function.name).or_default() += 1;
            }
        }
        let mut hottest = most_first(leaves);
        hottest.truncate(HOTTEST_COUNT);
        let cpu_time = Duration::from_nanos(profile.period_nanos * profile.samples.len() as u64);
        Self { samples: profile.samples.len(), cpu_time, hottest, cuts: most_first(cuts) }
    }
}

fn most_first<K: Ord>(counts: HashMap<K, usize>) -> Vec<(K, usize)> {
    let mut counts: Vec<_> = counts.into_iter().collect();
    counts.sort_unstable_by(|a, b| b.1.cmp(&a.1).then_with(|| a.0.cmp(&b.0)));
    counts
}

impl fmt::Display for Summary<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.samples == 0 {
            return write!(out, "0 samples: nothing ran on a CPU for long enough");
        }
        let percent = |count: usize| 100.0 * count as f64 / self.samples as f64;
        // Rounded down, so that 100% means all.
        let whole = (percent(self.samples - self.cuts.iter().map(|(_, count)| count).sum::<usize>()) * 10.0)
            .floor()
            / 10.0;
        write!(
            out,
            "{} samples, {:.2} s of CPU time, {whole:.1}% whole stacks",
            self.samples,
            self.cpu_time.as_secs_f64()
        )?;
        for (marker, count) in &self.cuts {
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
