//! Gives samples their resources, and holds back those that Docker or Kubernetes has yet to speak for.

use std::sync::Arc;
use std::time::Duration;

use hashbrown::HashMap;
use stacktap_discovery::{Decision, Description, Discovery, Doubt, Held, Released, Subject};
use stacktap_host::Host;
use stacktap_memory::Share;
use stacktap_model::{Attribute, Event, OOM_KILLED, Profile, Resource};

use crate::GroupBy;
use crate::naming::Unattributed;

/// Beyond this, the oldest samples are treated as if their wait were over.
const MAX_HELD_BYTES: usize = 32 << 20;
/// A frame, a thread or a link, with its text.
const HELD_RECORD_BYTES: usize = 192;
/// How long the last profile waits for a source that is up.
const LAST_WAIT: u64 = 2 * crate::SECOND;

/// What became of the samples in one call.
#[derive(Default)]
pub struct Counts {
    pub excluded: u64,
    pub dropped_undecided: u64,
}

pub struct Attributor {
    discovery: Arc<Discovery>,
    group_by: GroupBy,
    host: Host,
    /// The newest first.
    held: Vec<Held>,
    /// This sampler's. Inherited samples may have others.
    events: Vec<Event>,
    /// The causes of drops that have been logged.
    told: Vec<Option<Doubt>>,
}

/// What is known of one owner.
struct Judgement {
    decision: Decision,
    is_incomplete: bool,
    doubt: Option<Doubt>,
    resource: u32,
}

impl Attributor {
    pub fn new(host: Host, discovery: Arc<Discovery>, group_by: GroupBy) -> Self {
        Self { discovery, group_by, host, held: Vec::new(), events: Vec::new(), told: Vec::new() }
    }

    /// Returns what may be exported now of this interval. What is set free of earlier ones goes to the handover.
    pub fn attribute(
        &mut self,
        Unattributed { profile, owners }: Unattributed,
        is_last: bool,
        counts: &mut Counts,
    ) -> Profile {
        let span = profile.span();
        self.events.clone_from(&profile.events);
        let owners = owners.into_iter().map(|owner| (owner.subject, owner.first_seen)).collect();
        let fresh = Held { profile, owners, is_inherited: false };
        let handover = self.discovery.handover().clone();
        let mut earlier = std::mem::take(&mut self.held);
        earlier.extend(handover.take_inherited());
        let may_wait = !is_last || handover.is_replaced();
        if !may_wait {
            self.await_answers(earlier.iter().chain([&fresh]));
        }

        let release = |mut profile: Profile, is_inherited| {
            if let Some(first) = profile.samples.iter().map(|sample| sample.unix_nanos).min() {
                profile.set_span(first..first);
                handover.release(Released { profile, is_inherited });
            }
        };
        let (mut profile, rest) = self.settle(fresh, may_wait, counts);
        let mut waiting = Vec::from_iter(rest);
        for held in earlier {
            let is_inherited = held.is_inherited;
            let (ready, rest) = self.settle(held, may_wait, counts);
            release(ready, is_inherited);
            waiting.extend(rest);
        }
        let (max_bytes, mut bytes) = (MAX_HELD_BYTES.min(Share::Batches.bytes() / 2), 0);
        for held in waiting {
            bytes += size_bytes(&held);
            if bytes <= max_bytes {
                self.held.push(held);
                continue;
            }
            if max_bytes < MAX_HELD_BYTES {
                Share::Batches.note_shedding();
            }
            let is_inherited = held.is_inherited;
            release(self.settle(held, false, counts).0, is_inherited);
        }
        if is_last {
            handover.leave(std::mem::take(&mut self.held));
        }

        let unix_now = self.host.unix_now();
        self.discovery.sweep(Duration::from_nanos(unix_now.saturating_sub(span.end)));
        profile.set_span(span);
        profile
    }

    /// Parts the samples that may leave from those that go on waiting, and counts the others.
    fn settle(&mut self, mut all: Held, may_wait: bool, counts: &mut Counts) -> (Profile, Option<Held>) {
        let Held { profile, owners, is_inherited } = &mut all;
        let mut resources = Resources::default();
        let mut judge = |((subject, _), own): (&(Subject, u64), &Resource)| {
            let description = self.discovery.describe(subject);
            let Description { decision, is_incomplete, doubt, .. } = description;
            Judgement {
                decision,
                is_incomplete,
                doubt,
                resource: resources.intern(self.resource(subject, description, &own.attributes)),
            }
        };
        let judged: Vec<_> = owners.iter().zip(&profile.resources).map(&mut judge).collect();
        let own_index = |event: &Event| self.events.iter().position(|own| own.name == event.name_of_bytes());
        let events: Vec<_> = profile.events.iter().map(own_index).collect();

        let (now, targets) = (self.host.now(), self.discovery.targets());
        let [names_wait, decision_wait] =
            [targets.metadata_wait, targets.decision_wait].map(|wait| wait.as_nanos() as u64);
        let unix_now = now.wrapping_add(self.host.unix_offset());
        let (total, mut held, mut event_decisions) = (profile.samples.len(), Vec::new(), HashMap::new());
        profile.samples.retain(|sample| {
            let (judgement, (subject, first_seen)) =
                (&judged[sample.resource as usize], &owners[sample.resource as usize]);
            let by_event = match events[sample.event as usize] {
                Some(event) if self.discovery.has_rules_for(event) => {
                    *event_decisions.entry((event, sample.resource)).or_insert_with(|| {
                        self.discovery.decide_for_event(event, &subject.membership, Some(subject))
                    })
                }
                Some(_) => Decision::Included,
                // A reload has removed the event, and with it the rules that could let these go.
                None => Decision::Excluded,
            };
            let may_wait = may_wait && judgement.is_incomplete;
            match judgement.decision.and(by_event) {
                Decision::Excluded => counts.excluded += 1,
                // Names are waited for once for each container; a decision, for each sample.
                Decision::Included if !may_wait || first_seen + names_wait <= now => return true,
                Decision::Undecided if !may_wait || unix_now.abs_diff(sample.unix_nanos) >= decision_wait => {
                    counts.dropped_undecided += 1;
                    if !self.told.contains(&judgement.doubt) {
                        self.told.push(judgement.doubt);
                        tell_of_drops(judgement.doubt);
                    }
                }
                _ => held.push(*sample),
            }
            false
        });

        let empty = || Profile { events: profile.events.clone(), ..Profile::default() };
        if total > 0 && held.len() == total {
            let nothing = empty();
            profile.samples = held;
            return (nothing, Some(all));
        }
        let rest = (!held.is_empty()).then(|| {
            let (profile, kept) = profile.subset(&held);
            let owners = kept.iter().map(|&index| owners[index as usize].clone()).collect();
            Held { profile, owners, is_inherited: *is_inherited }
        });
        let mut profile = all.profile;
        profile
            .samples
            .iter_mut()
            .for_each(|sample| sample.resource = judged[sample.resource as usize].resource);
        profile.resources = resources.into_list();
        // Not even a name of what was left out stays behind.
        if profile.samples.len() < total {
            profile = profile.subset(&profile.samples).0;
        }
        (profile, rest)
    }

    fn await_answers<'a>(&self, all: impl Iterator<Item = &'a Held>) {
        let deadline = self.host.now() + LAST_WAIT;
        let names_wait = self.discovery.targets().metadata_wait.as_nanos() as u64;
        for (subject, first_seen) in all.flat_map(|held| &held.owners) {
            let is_worth_waiting = |Description { decision, expects_answer, .. }| match decision {
                Decision::Included => expects_answer && first_seen + names_wait > self.host.now(),
                Decision::Undecided => expects_answer,
                Decision::Excluded => false,
            };
            while self.host.now() < deadline && is_worth_waiting(self.discovery.describe(subject)) {
                self.host.sleep(Duration::from_millis(20));
            }
        }
    }

    fn resource(&self, subject: &Subject, description: Description, labels: &[Attribute]) -> Resource {
        let name = if self.group_by == GroupBy::Service { subject.program() } else { &subject.name };
        let mut resource =
            Resource { name: name.into(), attributes: Vec::with_capacity(description.attributes.len() + 1) };
        let has_pid = self.group_by != GroupBy::Service || subject.is_oom_killed;
        let pid = has_pid.then(|| Attribute::integer("process.pid", subject.pid));
        let kill = subject.is_oom_killed.then(|| Attribute::text(OOM_KILLED, "true"));
        pid.into_iter()
            .chain(kill)
            .chain(description.attributes)
            .chain(labels.iter().cloned())
            .for_each(|attribute| resource.insert(attribute));
        resource
    }
}

fn tell_of_drops(doubt: Option<Doubt>) {
    match doubt {
        Some(doubt) => tracing::error!(
            "samples are being dropped because their container may have opted out: {}",
            doubt.cause_and_remedy()
        ),
        None => tracing::warn!(
            "samples are being dropped because the target rules need attributes that are not known for them"
        ),
    }
}

fn size_bytes(Held { profile, owners, .. }: &Held) -> usize {
    let owner_bytes = |(subject, _): &(Subject, u64)| {
        size_of::<Subject>()
            + HELD_RECORD_BYTES
            + subject.command_line.as_ref().map_or(0, |words| words.len())
    };
    (profile.frames.len() + profile.threads.len() + profile.links.len()) * HELD_RECORD_BYTES
        + profile.stacks.size_bytes()
        + size_of_val(&*profile.samples)
        + owners.iter().map(owner_bytes).sum::<usize>()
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
