//! What outlives one profile or one sampler: the sources' knowledge, and the samples that wait for it.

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
    /// An earlier sampler took them.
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

    /// For the next sampler, which begins with all that this one's sources know.
    pub fn successor(&self) -> Self {
        Self(Arc::new(Mutex::new(State { sources: self.lock().sources.clone(), ..State::default() })))
    }

    /// `start` gets the sources of the sampler before.
    pub(crate) fn renew_sources(&self, start: impl FnOnce(&Sources) -> Sources) -> Sources {
        let sources = &mut self.lock().sources;
        *sources = start(sources);
        sources.clone()
    }

    /// The sampler will leave what it holds at its end, and not drop it.
    pub fn mark_replaced(&self) {
        self.lock().is_replaced = true;
    }

    pub fn is_replaced(&self) -> bool {
        self.lock().is_replaced
    }

    pub fn leave(&self, held: Vec<Held>) {
        self.lock().left = held;
    }

    /// Once the sampler has ended: what it has left, and what it was given too late.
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

    /// Must come before the profile of the interval is handed on, which is the cue to look here.
    pub fn release(&self, released: Released) {
        self.lock().released.push(released);
    }

    /// The one that was released last, which is the oldest.
    pub fn take_released(&self) -> Option<Released> {
        self.lock().released.pop()
    }
}

/// The same for all, since it is no setting: options are compared by this text.
impl fmt::Debug for Handover {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Handover")
    }
}
