//! All stages on the caller's thread, with no kernel behind them and so with no need of privileges.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use stacktap_discovery::Discovery;
use stacktap_ebpf::abi::{EXCLUSION_BUCKETS, KNOWN_KEY_BUCKETS};
use stacktap_ebpf::{KeySet, TableStore};
use stacktap_host::Host;
use stacktap_model::Profile;

use crate::aggregate::{Backlog, Batch, Work, WorkQueue};
use crate::engine::{Engine, Parts};
use crate::finisher::Finisher;
use crate::{Feed, Options, StartError, Statistics};

const SLABS: usize = 4;

/// The caller decides when each of the sampler's two threads gets its turn.
pub struct Replay {
    engine: Engine,
    queue: WorkQueue,
    finisher: Finisher,
    statistics: Statistics,
}

impl Replay {
    pub fn new(
        host: Host,
        feed: Rc<dyn Feed>,
        discovery: Arc<Discovery>,
        options: &Options,
    ) -> Result<Self, StartError> {
        let (backlog, queue) = Backlog::new();
        let finisher = Finisher::new(host, options, Arc::clone(&discovery))?;
        let parts = Parts {
            host,
            feed,
            tables: TableStore::in_memory(SLABS)?,
            exclusions: KeySet::in_memory(EXCLUSION_BUCKETS)?,
            described: KeySet::in_memory(KNOWN_KEY_BUCKETS)?,
            memory: Default::default(),
            discovery,
            follower: None,
            faults: Default::default(),
            backlog,
        };
        Ok(Self { engine: Engine::new(parts, options), queue, finisher, statistics: Statistics::default() })
    }

    /// What [`stacktap_ebpf::Tick::sample`] needs.
    pub fn kernel_tables(&self) -> (&TableStore, &KeySet) {
        self.engine.kernel_tables()
    }

    /// One turn of the sampling thread. Returns how long that would then sleep.
    pub fn drain(&mut self) -> Duration {
        self.engine.drain();
        self.engine.timeout()
    }

    /// As when sampling ends: the threads that are still blocked may be read.
    pub fn stop(&mut self) {
        self.engine.note_stop();
    }

    /// One turn of the naming thread.
    pub fn name(&mut self) {
        while let Some(work) = self.queue.try_next() {
            self.finisher.handle(work);
        }
    }

    pub fn end_interval(&mut self, is_last: bool) -> Profile {
        let batch = Batch { is_last, ..self.engine.end_interval() };
        self.name();
        self.finisher.handle(Work::Name(batch.into())).expect("a batch gives a profile")
    }

    /// Without what the kernel side counts.
    pub fn statistics(&mut self) -> &Statistics {
        self.engine.report(0, &mut self.statistics);
        self.finisher.report(&mut self.statistics);
        &self.statistics
    }
}
