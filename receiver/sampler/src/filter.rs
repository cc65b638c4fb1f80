//! Decides on each sample before it is unwound, and has the kernel drop the next ones like it.

use std::rc::Rc;
use std::sync::Arc;

use hashbrown::HashMap;
use stacktap_discovery::{Decision, Discovery, Membership, Subject};
use stacktap_ebpf::KeySet;
use stacktap_ebpf::abi::{EVENT_KEY_STEP, FLAG_HAS_PROGRAM, SampleHeader};
use stacktap_memory::{Lease, Share};

use crate::SECOND;
use crate::processes::{Cgroups, Identity};

/// Nothing says when an excluded process or cgroup has ended, so each exclusion lapses and is
/// renewed by the next sample.
const EXCLUSION_LIFE: u64 = 120 * SECOND;

/// Of command lines. A process that does not fit is excluded here, and not in the kernel.
const MAX_EXCLUDED_BYTES: usize = 8 << 20;

pub struct TargetFilter {
    pub cgroups: Cgroups,
    pub discovery: Arc<Discovery>,
    kernel: KeySet,
    excluded: HashMap<u64, Exclusion>,
    /// The version of discovery that `excluded` was last checked against.
    checked_version: u64,
}

/// What may be sampled of a process.
pub enum Admission {
    ThisEvent,
    OtherEvents,
    NoEvent,
}

struct Exclusion {
    membership: Arc<Membership>,
    /// `None` for a whole cgroup.
    subject: Option<Subject>,
    /// `None` for all events.
    event: Option<usize>,
    since: u64,
    command_line_memory: Option<Lease>,
}

impl TargetFilter {
    pub fn new(discovery: Arc<Discovery>, kernel: KeySet) -> Self {
        Self { cgroups: Cgroups::default(), discovery, kernel, excluded: HashMap::new(), checked_version: 0 }
    }

    /// Completes the identity from the sample. A sample that cannot be decided yet is admitted,
    /// since its stack cannot wait; it is judged again before it is exported.
    pub fn admits(&mut self, header: &SampleHeader, identity: &mut Rc<Identity>) -> Admission {
        let cgroup = Rc::clone(self.cgroups.get(header.cgroup_key, header.time));
        Identity::place(identity, &cgroup, header);

        let version = self.discovery.version();
        if identity
            .decision
            .get()
            .is_none_or(|(as_of, decision)| as_of != version || decision == Decision::Excluded)
        {
            let decision = self.decide(header, identity, None);
            identity.decision.set(Some((version, decision)));
            identity.admitted_events.set(0);
            if decision == Decision::Excluded {
                return Admission::NoEvent;
            }
        }
        let (event, bit) = (header.event as usize, 1 << header.event);
        if identity.admitted_events.get() & bit == 0 {
            if self.discovery.has_rules_for(event)
                && self.decide(header, identity, Some(event)) == Decision::Excluded
            {
                return Admission::OtherEvents;
            }
            identity.admitted_events.update(|events| events | bit);
        }
        Admission::ThisEvent
    }

    /// By the rules for all events, or by those of one.
    fn decide(&mut self, header: &SampleHeader, identity: &Identity, event: Option<usize>) -> Decision {
        let subject = identity.subject();
        let membership = Arc::clone(&subject.membership);
        let decision = decide_by_rules(&self.discovery, event, &membership, Some(&subject));
        if decision == Decision::Excluded {
            let offset = event.map_or(0, |event| (event as u64 + 1) * EVENT_KEY_STEP);
            let mut exclusion =
                Exclusion { membership, subject: None, event, since: header.time, command_line_memory: None };
            if decide_by_rules(&self.discovery, event, &exclusion.membership, None) == Decision::Excluded {
                self.exclude(header.cgroup_key.wrapping_add(offset), exclusion);
            } else if header.has(FLAG_HAS_PROGRAM) || subject.is_kernel_thread {
                let bytes = subject.command_line.as_ref().map_or(0, |words| words.len());
                exclusion.command_line_memory = Share::Metadata.lease(bytes, MAX_EXCLUDED_BYTES);
                exclusion.subject = Some(subject);
                if bytes == 0 || exclusion.command_line_memory.is_some() {
                    self.exclude(header.process_key.wrapping_add(offset), exclusion);
                }
            }
        }
        decision
    }

    fn exclude(&mut self, key: u64, exclusion: Exclusion) {
        if self.excluded.len() < self.kernel.capacity() || self.excluded.contains_key(&key) {
            self.excluded.insert(key, exclusion);
            self.kernel.insert(key);
        }
    }

    /// Lifts the exclusions of a process that has changed its name.
    pub fn reconsider(&mut self, pid: u32) {
        let is_own =
            |exclusion: &Exclusion| exclusion.subject.as_ref().is_some_and(|subject| subject.pid == pid);
        self.excluded
            .extract_if(|_, exclusion| is_own(exclusion))
            .for_each(|(key, _)| self.kernel.remove(key));
    }

    /// Lifts the exclusions that have lapsed, or that a new label or name has overturned.
    pub fn sweep(&mut self, now: u64) {
        let version = self.discovery.version();
        let has_news = std::mem::replace(&mut self.checked_version, version) != version;
        // Short-lived processes must not keep the others out of a full table for long.
        let life = if self.excluded.len() > self.kernel.capacity() / 2 {
            EXCLUSION_LIFE / 12
        } else {
            EXCLUSION_LIFE
        };
        self.excluded.retain(|&key, Exclusion { membership, subject, event, since, .. }| {
            let holds = *since + life > now
                && (!has_news
                    || decide_by_rules(&self.discovery, *event, membership, subject.as_ref())
                        == Decision::Excluded);
            if !holds {
                self.kernel.remove(key);
            }
            holds
        });
        self.excluded.shrink_to(2 * self.excluded.len());
        self.cgroups.sweep(now);
    }
}

fn decide_by_rules(
    discovery: &Discovery,
    event: Option<usize>,
    membership: &Membership,
    subject: Option<&Subject>,
) -> Decision {
    match event {
        Some(event) => discovery.decide_for_event(event, membership, subject),
        None => discovery.decide(membership, subject),
    }
}
