//! Two recordings side by side. Everything is a share of its own recording, so their lengths and
//! rates need not agree.

use std::fmt;

use hashbrown::HashMap;
use stacktap_formats::{Recording, UNNAMED_EVENT};
use stacktap_model::Profile;

use crate::Page;

const ROWS: usize = 10;
/// In percentage points. A smaller change would print as zero.
const LEAST_CHANGE: f64 = 0.05;

pub struct Comparison {
    before: Recording,
    after: Recording,
    /// The indices of the events that both have.
    common: Vec<(usize, usize)>,
}

#[derive(Debug, thiserror::Error)]
pub enum NothingInCommon {
    #[error("{0} has no samples, so there are no shares to compare")]
    Empty(String),
    #[error("no profile type is in both: {0}, and {1}")]
    Types(String, String),
}

impl Comparison {
    pub fn new(mut before: Recording, mut after: Recording) -> Result<Self, NothingInCommon> {
        if let Some(empty) = [&before, &after].into_iter().find(|side| side.profile.samples.is_empty()) {
            return Err(NothingInCommon::Empty(empty.title.clone()));
        }
        let (old, new) = (&mut before.profile.events, &mut after.profile.events);
        // pprof keeps only the type's name, and folded stacks do not say what they count.
        let partner = |index: usize| old.iter().position(|event| event.type_name() == new[index].type_name());
        let mut common: Vec<_> = (0..new.len()).filter_map(|index| Some((partner(index)?, index))).collect();
        if common.is_empty() && [&old[0], &new[0]].iter().any(|event| event.name == UNNAMED_EVENT) {
            common.push((0, 0));
        }
        for &(a, b) in &common {
            let name = if new[b].name == UNNAMED_EVENT { old[a].name.clone() } else { new[b].name.clone() };
            (old[a].name, new[b].name) = (name.clone(), name);
        }
        if common.is_empty() {
            let types = |side: &Recording| {
                let names: Vec<_> = side.profile.events.iter().map(|event| &*event.name).collect();
                format!("{} has {}", side.title, names.join(", "))
            };
            return Err(NothingInCommon::Types(types(&before), types(&after)));
        }
        Ok(Self { before, after, common })
    }

    pub fn page(&self) -> Page {
        Page::of_recordings("diff", &[&self.before, &self.after])
    }
}

/// The percentage of an event's total in which each function was the innermost.
fn self_shares(profile: &Profile, event: usize) -> HashMap<&str, f64> {
    let samples = || profile.samples.iter().filter(|sample| sample.event as usize == event);
    let total: f64 = samples().map(|sample| sample.value as f64).sum();
    let (mut by_stack, mut shares) = (vec![0.0; profile.stacks.len()], HashMap::new());
    samples().for_each(|sample| by_stack[sample.stack as usize] += sample.value as f64);
    for (stack, value) in (0..).zip(by_stack).filter(|&(_, value)| value > 0.0) {
        let leaf = profile.lines(stack).next().map_or("[no stack]", |(_, line)| &line.function.name);
        *shares.entry(leaf).or_default() += 100.0 * value / total;
    }
    shares
}

impl fmt::Display for Comparison {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "Self shares, from {} to {}", self.before.title, self.after.title)?;
        for &(a, b) in &self.common {
            let (old, new) = (self_shares(&self.before.profile, a), self_shares(&self.after.profile, b));
            let names = old.keys().chain(new.keys().filter(|name| !old.contains_key(*name)));
            let rows: Vec<_> = names
                .map(|name| (*name, [&old, &new].map(|side| side.get(name).copied().unwrap_or(0.0))))
                .collect();
            for (verb, sign) in [("grew", 1.0), ("shrank", -1.0)] {
                let size = |[old, new]: [f64; 2]| (new - old) * sign;
                let mut rows: Vec<_> = rows.iter().filter(|row| size(row.1) >= LEAST_CHANGE).collect();
                rows.sort_by(|x, y| size(y.1).total_cmp(&size(x.1)).then(x.0.cmp(y.0)));
                let event = &self.after.profile.events[b].name;
                if rows.is_empty() {
                    write!(out, "\n\n{event}: nothing {verb}")?;
                    continue;
                }
                write!(out, "\n\n{event}: what {verb}\n  before    after   points  function")?;
                for (name, [old, new]) in rows.iter().take(ROWS) {
                    write!(out, "\n{old:7.1}% {new:7.1}% {:+8.1}  {name}", new - old)?;
                }
                if rows.len() > ROWS {
                    write!(out, "\n  and {} more", rows.len() - ROWS)?;
                }
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compare(before: &str, after: &str) -> Result<String, String> {
        let read = |title, text: &str| Recording::decode(title, text.as_bytes()).unwrap();
        let comparison = Comparison::new(read("a.folded", before), read("b.folded", after));
        comparison.map(|comparison| comparison.to_string()).map_err(|error| error.to_string())
    }

    #[test]
    fn a_longer_recording_of_the_same_work_is_no_change() {
        let text = compare("m;a 1\nm;b 3", "m;a 100\nm;b 300").unwrap();
        assert!(text.contains("nothing grew") && text.contains("nothing shrank"), "{text}");
    }

    #[test]
    fn functions_that_came_or_went_are_listed() {
        let text = compare("m;a 1\nm;gone 3", "m;a 50\nm;new 50").unwrap();
        let rows: Vec<_> = text.lines().filter(|line| line.contains('%')).map(str::trim).collect();
        assert_eq!(
            rows,
            ["0.0%    50.0%    +50.0  new", "25.0%    50.0%    +25.0  a", "75.0%     0.0%    -75.0  gone"]
        );
    }

    #[test]
    fn unlike_recordings_are_refused() {
        assert!(compare("", "m 1").unwrap_err().contains("a.folded has no samples"));
        assert_eq!(
            compare("p;[cpu];f 1", "p;[off_cpu];f 1").unwrap_err(),
            "no profile type is in both: a.folded has cpu, and b.folded has off_cpu"
        );
    }
}
