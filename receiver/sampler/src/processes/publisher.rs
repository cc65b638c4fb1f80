//! What a process has published about itself and its spans, and when to look again.
//!
//! Nothing reports that a process has published its context, so its mappings are searched: only as
//! it is sampled, and ever more rarely.

use stacktap_ebpf::abi::{SampleHeader, TraceConfig};
use stacktap_runtimes::traces::{Places, Schema};

use crate::SECOND;
use crate::common::Backoff;

/// A process younger than this is not looked at before it has had `FIRST_SAMPLES`. Most never do.
const SHORT_LIFE: u64 = SECOND;
const FIRST_SAMPLES: u32 = 4;
/// Between two searches that find nothing, both of these double.
const LAST_SAMPLES: u32 = 1024;
const SEARCHES: Backoff = Backoff(SECOND / 100, 10 * SECOND);
/// A line of `maps` takes the kernel about a two-thousandth of this.
const DELAY_PER_MAPPING: u64 = SECOND / 2000;
/// How often the header of a context is read again.
const UPDATE_DELAY: u64 = SECOND;

/// What a process has published. A child inherits none of it.
#[derive(Default)]
pub struct Publisher {
    samples_since_look: u32,
    /// Since the last news.
    pub looks: u32,
    next_look: u64,
    pub found: Option<Box<Found>>,
}

#[derive(Default)]
pub struct Found {
    /// Of the process context.
    pub address: Option<u64>,
    pub published_at: u64,
    pub schema: Schema,
    pub label_keys: Vec<String>,
    /// `None` until the files have been searched, and again when another is loaded.
    pub places: Option<Places>,
    pub next_file_search: u64,
    pub is_go_judged: bool,
    pub config: Option<TraceConfig>,
    /// The variable is in a library, and another may have taken its place.
    pub is_in_doubt: bool,
}

impl Publisher {
    pub fn note_new_file(&mut self) {
        if let Some(found) = &mut self.found
            && found.places.take_if(|places| !places.is_in_program()).is_some()
        {
            found.is_in_doubt = true;
            (self.looks, self.next_look) = (0, found.next_file_search);
        }
    }

    pub fn has_context(&self) -> bool {
        self.found.as_ref().is_some_and(|found| found.address.is_some())
    }

    pub fn config(&self) -> Option<&TraceConfig> {
        self.found.as_ref()?.config.as_ref()
    }

    /// `lines` is how much of `maps` the look has read.
    pub fn finish_look(&mut self, found: Box<Found>, has_problem: bool, lines: u64, now: u64) {
        let has_context = found.address.is_some();
        let is_settled = has_context && found.published_at != 0 && !has_problem;
        // The searches before it was found do not count against a process that is slow to publish.
        let is_afresh = is_settled || (has_context && lines > 0);
        self.looks = if is_afresh { 0 } else { self.looks.saturating_add(1) };
        let longest = if has_context { UPDATE_DELAY } else { u64::MAX };
        let delay = if is_settled { longest } else { longest.min(SEARCHES.delay(self.looks)) };
        (self.samples_since_look, self.next_look) = (0, now + delay.max(lines * DELAY_PER_MAPPING));
        self.found = (has_context || found.published_at != 0 || found.is_go_judged).then_some(found);
    }

    pub fn is_due(&mut self, header: &SampleHeader) -> bool {
        self.samples_since_look = self.samples_since_look.saturating_add(1);
        let is_overdue = self.next_look == 0 && header.time >= header.generation.start_time + SHORT_LIFE;
        let has_enough = self.samples_since_look >= (FIRST_SAMPLES << self.looks.min(16)).min(LAST_SAMPLES);
        header.time >= self.next_look && (has_enough || is_overdue || self.has_context())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The looks at a process that publishes nothing, and is sampled all the time from its birth.
    fn looks(hertz: u64, samples: u64) -> usize {
        let mut publisher = Publisher::default();
        let is_look = |&time: &u64| {
            let is_due = publisher.is_due(&SampleHeader { time, ..SampleHeader::default() });
            is_due.then(|| publisher.finish_look(Box::default(), false, 50, time)).is_some()
        };
        (1..=samples).map(|sample| sample * SECOND / hertz).filter(is_look).count()
    }

    #[test]
    fn a_process_that_publishes_nothing_is_seldom_searched() {
        assert_eq!([looks(19, 3), looks(19, 4)], [0, 1]);
        assert!((60..80).contains(&looks(19, 19 * 3600)), "about one a minute");
        assert!((360..375).contains(&looks(997, 997 * 3600)), "about one in 10 s");
    }
}
