//! Gives samples their resources, and holds back those whose container has not been named yet.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use stacktap_discovery::{Description, Discovery, Verdict};
use stacktap_ebpf::Clock;
use stacktap_memory::Share;
use stacktap_model::{Attribute, Profile, Resource};

use crate::identity::Owner;

/// Beyond this, samples are treated as if their wait were over.
const MAX_HELD_SAMPLES: usize = 200_000;
/// With its part of the stacks and names.
const HELD_SAMPLE_BYTES: usize = 512;
/// How long the last profile waits for a source that is up.
const LAST_WAIT: Duration = Duration::from_secs(2);

/// How finely samples are told apart, and so how many series a backend must keep.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum GroupBy {
    #[default]
    Service,
    Process,
    Thread,
}

/// A profile whose samples' `resource` is an index into `owners`.
pub struct Unattributed {
    pub profile: Profile,
    pub owners: Vec<Owner>,
}

/// What became of the samples in one call.
#[derive(Default)]
pub struct Counts {
    pub excluded: u64,
    pub dropped_undecided: u64,
}

pub struct Attributor {
    discovery: Arc<Discovery>,
    group_by: GroupBy,
    clock: Clock,
    held: Option<Unattributed>,
    has_warned: bool,
}

impl Attributor {
    pub fn new(discovery: Arc<Discovery>, group_by: GroupBy) -> Self {
        Self { discovery, group_by, clock: Clock::default(), held: None, has_warned: false }
    }

    /// Returns what may be exported now, from this interval and from earlier ones.
    pub fn attribute(
        &mut self,
        Unattributed { mut profile, mut owners }: Unattributed,
        is_last: bool,
        counts: &mut Counts,
    ) -> Profile {
        let span = profile.start_unix_nanos..profile.start_unix_nanos + profile.duration_nanos;
        profile.resources = vec![Resource::default(); owners.len()];
        if let Some(held) = self.held.take() {
            profile.append(held.profile);
            owners.extend(held.owners);
        }
        if is_last {
            self.await_answers(&owners);
        }

        let (now, wait) = (self.clock.now(), self.discovery.metadata_wait().as_nanos() as u64);
        let unix_now = now.wrapping_add(self.clock.unix_offset());
        let mut resources = Resources::default();
        let mut judge = |owner: &Owner| {
            let description = self.discovery.describe(&owner.subject);
            let (verdict, is_incomplete) = (description.verdict, description.is_incomplete);
            (verdict, is_incomplete, resources.intern(self.resource(owner, description)))
        };
        let judged: Vec<_> = owners.iter().map(&mut judge).collect();
        let mut event_verdicts = HashMap::new();
        for sample in
            profile.samples.iter().filter(|sample| self.discovery.has_rules_for(sample.event as usize))
        {
            let subject = &owners[sample.resource as usize].subject;
            let judge =
                || self.discovery.judge_for_event(sample.event as usize, &subject.membership, Some(subject));
            event_verdicts.entry((sample.event, sample.resource)).or_insert_with(judge);
        }
        self.discovery.sweep(Duration::from_nanos(unix_now.saturating_sub(span.end)));

        let (total, mut held, mut undecided) = (profile.samples.len(), Vec::new(), 0);
        let max_held = MAX_HELD_SAMPLES.min(Share::Batches.bytes() / HELD_SAMPLE_BYTES);
        profile.samples.retain(|sample| {
            let (verdict, is_incomplete, _) = judged[sample.resource as usize];
            let verdict =
                event_verdicts.get(&(sample.event, sample.resource)).map_or(verdict, |&own| verdict.and(own));
            let may_wait = is_incomplete && !is_last && held.len() < max_held;
            match verdict {
                Verdict::Excluded => counts.excluded += 1,
                // Names and opt-outs are waited for once for each container; rules, for each sample.
                Verdict::Included
                    if !may_wait || owners[sample.resource as usize].first_seen + wait <= now =>
                {
                    return true;
                }
                Verdict::Undecided if !may_wait || unix_now.abs_diff(sample.unix_nanos) >= wait => {
                    undecided += 1
                }
                _ => held.push(*sample),
            }
            false
        });
        self.count_undecided(undecided, counts);
        if held.len() == max_held && max_held < MAX_HELD_SAMPLES {
            Share::Batches.note_shedding();
        }
        if !held.is_empty() {
            let (profile, kept) = profile.subset(&held);
            self.held = Some(Unattributed {
                profile,
                owners: kept.iter().map(|&index| owners[index as usize].clone()).collect(),
            });
        }

        profile.samples.iter_mut().for_each(|sample| sample.resource = judged[sample.resource as usize].2);
        profile.resources = resources.into_list();
        // Not even a name of what was left out stays behind.
        if profile.samples.len() < total {
            profile = profile.subset(&profile.samples).0;
        }
        profile.set_span(span);
        profile
    }

    fn await_answers(&self, owners: &[Owner]) {
        let (deadline, wait) = (Instant::now() + LAST_WAIT, self.discovery.metadata_wait().as_nanos() as u64);
        for owner in owners.iter().filter(|owner| owner.first_seen + wait > self.clock.now()) {
            while self.discovery.describe(&owner.subject).expects_answer && Instant::now() < deadline {
                std::thread::sleep(Duration::from_millis(20));
            }
        }
    }

    fn count_undecided(&mut self, samples: u64, counts: &mut Counts) {
        counts.dropped_undecided += samples;
        if samples > 0 && !std::mem::replace(&mut self.has_warned, true) {
            tracing::warn!(
                "samples are being dropped because the target rules need attributes that are not known for them"
            );
        }
    }

    fn resource(&self, Owner { subject, .. }: &Owner, description: Description) -> Resource {
        let name = if self.group_by == GroupBy::Service { subject.program() } else { &subject.name };
        let mut resource =
            Resource { name: name.into(), attributes: Vec::with_capacity(description.attributes.len() + 1) };
        let pid = (self.group_by != GroupBy::Service).then(|| Attribute::integer("process.pid", subject.pid));
        pid.into_iter().chain(description.attributes).for_each(|attribute| resource.insert(attribute));
        resource
    }
}

/// Merges the owners that `group_by` does not tell apart.
#[derive(Default)]
struct Resources(HashMap<Resource, u32>);

impl Resources {
    fn intern(&mut self, resource: Resource) -> u32 {
        let next = self.0.len() as u32;
        *self.0.entry(resource).or_insert(next)
    }

    fn into_list(self) -> Vec<Resource> {
        let mut resources: Vec<_> = self.0.into_iter().collect();
        resources.sort_unstable_by_key(|&(_, index)| index);
        resources.into_iter().map(|(resource, _)| resource).collect()
    }
}
