//! The state that outlives one profile or one sampler: what Docker and Kubernetes have reported, and the
//! samples that wait for them.

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use stacktap_model::Profile;

use crate::Subject;
use crate::sources::Sources;

/// Samples of one interval that wait for Docker or Kubernetes.
pub struct Held {
    /// A sample's `resource` is an index into `owners`.
    pub profile: Profile,
    /// Each with the time when its cgroups were first sampled.
    pub owners: Vec<(Subject, u64)>,
    /// Whether the samples were taken by a sampler that a reload has replaced.
    pub is_inherited: bool,
}

/// Samples that were held, and may now be exported. They keep their own time and rate.
pub struct Released {
    pub profile: Profile,
    pub is_inherited: bool,
}

/// Shared by one sampler and whoever runs it.
#[derive(Clone, Default)]
pub struct Handover(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    sources: Sources,
    is_replaced: bool,
    inherited: Vec<Held>,
    left: Vec<Held>,
    released: Vec<Released>,
}

impl Handover {
    fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Makes the handover for the next sampler, which starts with everything that this one's sources know.
    pub fn successor(&self) -> Self {
        Self(Arc::new(Mutex::new(State { sources: self.lock().sources.clone(), ..State::default() })))
    }

    /// Replaces the sources. `start` is given those of the previous sampler.
    pub(crate) fn renew_sources(&self, start: impl FnOnce(&Sources) -> Sources) -> Sources {
        let sources = &mut self.lock().sources;
        *sources = start(sources);
        sources.clone()
    }

    /// Tells the sampler to leave its held samples here when it ends, rather than drop them.
    pub fn mark_replaced(&self) {
        self.lock().is_replaced = true;
    }

    pub fn is_replaced(&self) -> bool {
        self.lock().is_replaced
    }

    pub fn leave(&self, held: Vec<Held>) {
        self.lock().left = held;
    }

    /// Call this once the sampler has ended. Returns the samples that it left, and those that reached it too
    /// late.
    pub fn take_remains(&self) -> Vec<Held> {
        let State { inherited, left, .. } = &mut *self.lock();
        inherited.drain(..).chain(left.drain(..)).collect()
    }

    pub fn inherit(&self, held: Held) {
        self.lock().inherited.push(Held { is_inherited: true, ..held });
    }

    pub fn take_inherited(&self) -> Vec<Held> {
        std::mem::take(&mut self.lock().inherited)
    }

    /// Call this before the interval's profile is handed on, since the receiver looks here when that profile
    /// arrives.
    pub fn release(&self, released: Released) {
        self.lock().released.push(released);
    }

    /// The one that was released last, which is the oldest.
    pub fn take_released(&self) -> Option<Released> {
        self.lock().released.pop()
    }
}

/// Options are compared by their debug text. A handover is not a setting, so every one prints the same.
impl fmt::Debug for Handover {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Handover")
    }
}
