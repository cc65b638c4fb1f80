//! Attaches to a runtime when a sample lacks its frames, and retries for one that is starting.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use stacktap_ebpf::TableStore;
use stacktap_ebpf::abi::{SampleHeader, WalkConfig};
use stacktap_host::ProcessMemory;
use stacktap_runtimes::{Activity, Instance, Unsupported};

use super::configs::{publish_own, suggest_for_executable};
use crate::SECOND;
use crate::common::{Backoff, warn_once};
use crate::processes::SampleContext;

/// A configuration that has worked fails for a moment while a page is copied, and as the runtime is torn down.
const GRACE: u64 = SECOND / 20;
/// A runtime that may be starting is retried this often without waiting for its next sample.
const EAGER_DELAYS: Backoff = Backoff(SECOND / 2000, SECOND / 4);
const EAGER_ATTEMPTS: u32 = 10;
/// The same for one that starts slowly.
const PATIENT_DELAYS: Backoff = Backoff(SECOND / 2000, SECOND / 100);
const PATIENT_ATTEMPTS: u32 = 300;
const MAX_EAGER: usize = 16;
/// A runtime that has run script code through this many attempts is not starting.
const ATTEMPTS_TO_WARN: u32 = 10;

/// An attempt to find the suggestion for an executable.
#[derive(Clone)]
pub(super) struct Attempt {
    pub instance: Arc<dyn Instance>,
    pub memory: ProcessMemory,
    /// `None` before the process has been sampled.
    pub thread_pointer: Option<u64>,
    pub executable_key: u64,
}

impl Attempt {
    fn attach(&self) -> Option<WalkConfig> {
        let (instance, thread_pointer) = (Arc::clone(&self.instance), self.thread_pointer);
        self.memory.within_deadline(move |memory| instance.attach(memory, thread_pointer)).ok()?
    }

    /// Says whether the executable has a suggestion, and the runtime is ready to be named.
    pub fn make(&self, tables: &mut TableStore) -> bool {
        if tables.configs(self.executable_key).is_none_or(<[_]>::is_empty) {
            let Some(config) = self.attach() else { return false };
            suggest_for_executable(self.executable_key, &config, self.memory.host.now(), tables);
        }
        let instance = Arc::clone(&self.instance);
        self.memory.within_deadline(move |memory| instance.prepare(memory)).unwrap_or(false)
    }
}

struct Eager {
    attempt: Attempt,
    due: u64,
    count: u32,
}

#[derive(Default)]
pub struct Attacher {
    eager: Vec<Eager>,
}

fn attempt_for(index: usize, header: &SampleHeader, context: &SampleContext<'_>) -> Attempt {
    Attempt {
        instance: Arc::clone(&context.process.runtimes.instances[index].instance),
        memory: context.memory(),
        thread_pointer: Some(header.thread_pointer),
        executable_key: header.executable_key,
    }
}

/// Whether the instance's configuration can be the suggestion for all processes of its executable.
fn is_first_of_executable(header: &SampleHeader, context: &SampleContext<'_>) -> bool {
    let walked = context.process.runtimes.instances.iter().filter(|known| known.layout_id() != 0);
    walked.count() == 1 && header.scripts.iter().all(|result| result.layout_id == 0)
}

/// Attaches to the process's runtime with this index, through the sampled thread. Says whether that worked.
pub fn attach_now(index: usize, header: &SampleHeader, context: &mut SampleContext<'_>) -> bool {
    let Some(config) = attempt_for(index, header, context).attach() else { return false };
    let (is_first, now) = (is_first_of_executable(header, context), context.host().now());
    let runtimes = &mut context.process.runtimes;
    let known = &mut runtimes.instances[index];
    (known.is_proven, known.config) = (true, Some(Rc::new(config)));
    if is_first && known.layout_id() == config.layout_id {
        suggest_for_executable(header.executable_key, &config, now, context.tables);
    }
    // A set that is more particular would hide the suggestion.
    if context.tables.configs_for(runtimes.keys) != [config] || !is_first {
        publish_own(runtimes, now, context.tables);
    }
    true
}

impl Attacher {
    /// For a sample that came without the script frames of the process's runtime with this index.
    pub fn attach(
        &mut self,
        index: usize,
        activity: Activity,
        header: &SampleHeader,
        context: &mut SampleContext<'_>,
    ) {
        let now = context.host().now();
        let known = &mut context.process.runtimes.instances[index];
        if header.time < known.next_attempt || known.instance.template().is_none() {
            return;
        }
        let has_config = header.scripts.iter().any(|result| result.layout_id == known.layout_id());
        if known.is_proven && known.next_attempt == 0 && has_config {
            known.next_attempt = header.time + GRACE;
            return;
        }
        known.begin_attempt(header.time, now);
        if attach_now(index, header, context) {
            return;
        }
        let known = &context.process.runtimes.instances[index];
        if known.attempts == 1 && is_first_of_executable(header, context) {
            self.expect(attempt_for(index, header, context), now + EAGER_DELAYS.delay(0));
        } else if known.attempts > ATTEMPTS_TO_WARN && !known.is_proven && activity >= Activity::MayRunScripts
        {
            let (runtime, version) = (known.language.name, known.instance.version().into());
            warn_once(&Unsupported { runtime, version, problem: Unsupported::NOT_FOUND });
        }
    }

    /// For a program that has just started, so that its next sample finds a configuration.
    pub(super) fn expect(&mut self, attempt: Attempt, due: u64) {
        let is_new = |other: &Eager| {
            other.attempt.executable_key != attempt.executable_key
                || other.attempt.memory.pid != attempt.memory.pid
        };
        if self.eager.len() < MAX_EAGER && self.eager.iter().all(is_new) {
            self.eager.push(Eager { attempt, due, count: 0 });
        }
    }

    pub(super) fn expects(&self, executable_key: u64) -> bool {
        self.eager.iter().any(|eager| eager.attempt.executable_key == executable_key)
    }

    /// How long until a retry is due.
    pub fn timeout(&self, now: u64) -> Duration {
        let delays = self.eager.iter().map(|eager| Duration::from_nanos(eager.due.saturating_sub(now)));
        delays.min().unwrap_or(Duration::MAX)
    }

    pub fn retry(&mut self, now: u64, tables: &mut TableStore) {
        self.eager.retain_mut(|Eager { attempt, due, count }| {
            if now < *due {
                return true;
            }
            let (delays, attempts) = match attempt.instance.starts_slowly() {
                true => (PATIENT_DELAYS, PATIENT_ATTEMPTS),
                false => (EAGER_DELAYS, EAGER_ATTEMPTS),
            };
            *due = now + delays.delay(*count);
            *count += 1;
            !attempt.make(tables) && *count < attempts
        });
    }
}
