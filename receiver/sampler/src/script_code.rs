//! From the keys of script frames to names, files and lines.
//!
//! The kernel side describes code once. So whatever is forgotten here is first taken out of its
//! set of known keys, and goes only when the samples that were under way have been read.

use std::sync::Arc;

use hashbrown::{HashMap, HashSet};
use stacktap_ebpf::abi::{ScriptFrame, ScriptResult};
use stacktap_ebpf::{Description, KeySet, RawSample, ScriptFrames, ScriptWalk};
use stacktap_host::{Host, ProcessMemory};
use stacktap_memory::Share;
use stacktap_runtimes::{Instance, Known, Language, Named, Options, ScriptCode, name_code};

use crate::SECOND;
use crate::attach::share_with_forks;
use crate::processes::SampleContext;

/// Beyond this, only code that is in use stays. At twice this, all is forgotten.
const COMFORTABLE_BYTES: usize = 6 << 20;
const IDLE_SWEEPS: u8 = 60;
const MAX_WAITING_BYTES: usize = 4 << 20;
/// The most that the new code of one sample may hold up the others. On a busy host far more time
/// passes than the agent gets, so the first counts CPU time.
const READING_TIME: u64 = SECOND / 10;
const WAITING_TIME: u64 = SECOND;

struct Entry {
    /// `None` if it could not be read.
    known: Option<Known>,
    idle_sweeps: u8,
    is_leaving: bool,
}

pub struct ScriptNames {
    entries: HashMap<u64, Entry>,
    /// Processes that are no forks of one another run the same code under keys of their own.
    shared: HashSet<Arc<ScriptCode>>,
    shared_bytes: usize,
    /// Descriptions whose sample is still to come, and whether each has seen a sweep.
    waiting: HashMap<u64, (Description, bool)>,
    waiting_bytes: usize,
    described: KeySet,
    probed: Option<&'static Language>,
    full_paths: bool,
}

impl ScriptNames {
    pub fn new(described: KeySet, options: &Options) -> Self {
        let (entries, shared, waiting) = Default::default();
        let Options { probed, full_paths, .. } = *options;
        Self { entries, shared, shared_bytes: 0, waiting, waiting_bytes: 0, described, probed, full_paths }
    }

    /// The keys that the kernel side will not describe again.
    pub fn described(&self) -> &KeySet {
        &self.described
    }

    pub fn size_bytes(&self) -> usize {
        self.entries.len() * 2 * size_of::<Entry>() + self.shared_bytes
    }

    pub fn receive(&mut self, description: Description) {
        let key = description.header.key;
        if let Some(entry) = self.entries.get_mut(&key).filter(|entry| entry.known.is_some()) {
            entry.is_leaving = false;
        } else if self.waiting_bytes < MAX_WAITING_BYTES
            && !Share::ScriptNames.is_exceeded_by(3 * self.waiting_bytes)
        {
            self.entries.remove(&key);
            self.take_waiting(key);
            self.waiting_bytes += description.size_bytes();
            self.waiting.insert(key, (description, false));
        }
    }

    fn take_waiting(&mut self, key: u64) -> Option<Description> {
        let (description, _) = self.waiting.remove(&key)?;
        self.waiting_bytes -= description.size_bytes();
        Some(description)
    }

    pub fn get(&mut self, key: u64) -> Option<&Known> {
        let Some(entry) = self.entries.get_mut(&key) else {
            self.described.remove(key);
            return None;
        };
        entry.idle_sweeps = 0;
        entry.known.as_ref()
    }

    /// Reads the code that a sample's frames are the first to run, if their runtime is known.
    pub fn learn(&mut self, sample: &RawSample<'_>, context: &mut SampleContext<'_>) {
        self.learn_all(&sample.header.scripts, sample.script_frames, context);
    }

    /// The same for the frames that user space has found.
    pub fn learn_resumed(&mut self, walk: &mut ScriptWalk, context: &mut SampleContext<'_>) {
        walk.descriptions.drain(..).for_each(|description| self.receive(description));
        self.learn_all(&walk.results, &walk.frames, context);
    }

    fn learn_all(
        &mut self,
        results: &[ScriptResult],
        frames: &ScriptFrames,
        context: &mut SampleContext<'_>,
    ) {
        for (result, frames) in results.iter().zip(frames).filter(|(_, frames)| !frames.is_empty()) {
            if context.process.runtimes.walked_for(result, self.probed).is_none() {
                context.search_for_runtimes();
            }
            let has_news =
                !self.waiting.is_empty() && frames.iter().any(|frame| self.waiting.contains_key(&frame.key));
            let runtimes = &context.process.runtimes;
            if let Some(index) = runtimes.walked_for(result, self.probed).filter(|_| has_news) {
                let (instance, mut budget) =
                    (Arc::clone(&runtimes.instances[index].instance), runtimes.budget);
                budget.spend(context.host(), context.time, || self.learn_frames(frames, instance, context));
                context.process.runtimes.budget = budget;
                share_with_forks(&context.process.runtimes, context.time, context.tables);
            }
        }
    }

    fn learn_frames(
        &mut self,
        frames: &[ScriptFrame],
        instance: Arc<dyn Instance>,
        context: &mut SampleContext<'_>,
    ) {
        if self.size_bytes() > 2 * COMFORTABLE_BYTES
            || Share::ScriptNames.is_exceeded_by(self.size_bytes() / 2 * 3)
        {
            self.entries.drain().for_each(|(key, _)| self.described.remove(key));
            self.free_unused_code();
        }
        let new: Vec<_> = frames.iter().filter_map(|frame| self.take_waiting(frame.key)).collect();
        let keys: Vec<_> = new.iter().map(|description| description.header.key).collect();
        let moves_code = instance.moves_code();
        let (names, is_in_time) = read(new, instance, context, self.full_paths);
        // What there was no time for gets no entry, and so is described again. Nor does what may have been moving.
        let is_final = is_in_time && !moves_code;
        for (key, named) in keys.into_iter().zip(names).filter(|(_, named)| is_final || named.is_some()) {
            let known = named.map(|Named { code, base, extra, native_function }| Known {
                code: self.share(code),
                base,
                extra,
                native_function: native_function
                    .and_then(|address| context.function_at(address))
                    .unwrap_or_default(),
            });
            self.entries.insert(key, Entry { known, idle_sweeps: 0, is_leaving: false });
        }
    }

    fn share(&mut self, code: ScriptCode) -> Arc<ScriptCode> {
        self.shared.get(&code).cloned().unwrap_or_else(|| {
            self.shared_bytes += code.size_bytes();
            Arc::clone(self.shared.get_or_insert(Arc::new(code)))
        })
    }

    pub fn sweep(&mut self) {
        let comfortable_bytes = COMFORTABLE_BYTES.min(Share::ScriptNames.bytes() / 3);
        let max_idle = if self.size_bytes() > comfortable_bytes { 2 } else { IDLE_SWEEPS };
        let count = self.entries.len();
        self.entries.retain(|&key, entry| {
            let was_leaving = entry.is_leaving;
            entry.idle_sweeps += 1;
            entry.is_leaving |= entry.idle_sweeps > max_idle || entry.known.is_none();
            if entry.is_leaving {
                self.described.remove(key);
            }
            !was_leaving
        });
        if self.entries.len() < count {
            self.free_unused_code();
        }

        // Their samples were excluded or lost. Others may be under way that count on them.
        self.waiting.retain(|&key, (description, is_old)| {
            self.described.remove(key);
            self.waiting_bytes -= if *is_old { description.size_bytes() } else { 0 };
            !std::mem::replace(is_old, true)
        });
        self.waiting.shrink_to(2 * self.waiting.len());
    }

    fn free_unused_code(&mut self) {
        // An interval that still shows the code keeps its own reference.
        let in_use: HashSet<_> = self
            .entries
            .values()
            .filter_map(|entry| Some(Arc::as_ptr(&entry.known.as_ref()?.code)))
            .collect();
        self.shared.retain(|code| in_use.contains(&Arc::as_ptr(code)));
        self.shared_bytes = self.shared.iter().map(|code| code.size_bytes()).sum();
        self.entries.shrink_to(2 * self.entries.len());
        self.shared.shrink_to(2 * self.shared.len());
    }
}

/// Says whether the calling thread has time left.
fn timer(host: Host) -> impl Fn() -> bool {
    let (start, used_before) = (host.now(), host.thread_cpu_time());
    move || match host.now() - start {
        passed if passed < READING_TIME => true,
        passed => passed < WAITING_TIME && host.thread_cpu_time() - used_before < READING_TIME,
    }
}

/// Goes to the live process, on a helper thread, only for what the descriptions lack. Also says
/// whether there was time for all.
fn read(
    descriptions: Vec<Description>,
    instance: Arc<dyn Instance>,
    context: &SampleContext<'_>,
    full_paths: bool,
) -> (Vec<Option<Named>>, bool) {
    let (host, has_time) = (context.host(), timer(context.host()));
    let offline = |description| {
        let is_worth_trying = !instance.needs_process(description) && has_time();
        is_worth_trying.then(|| name_code(&*instance, description, &[], full_paths))?
    };
    let mut names: Vec<_> = descriptions.iter().map(offline).collect();
    let lacking: Vec<_> =
        descriptions.into_iter().enumerate().filter(|&(index, _)| names[index].is_none()).collect();
    let count = lacking.len();
    if count == 0 || !has_time() {
        return (names, count == 0);
    }
    let parent = context.process.runtimes.parent.map(|pid| ProcessMemory::of(host, pid));
    let found = context.memory().within_deadline(move |memory| {
        let (processes, has_time) = (Vec::from_iter([memory].into_iter().chain(parent)), timer(host));
        let online =
            |(index, description)| (index, name_code(&*instance, &description, &processes, full_paths));
        lacking.into_iter().take_while(|_| has_time()).map(online).collect::<Vec<_>>()
    });
    let found = found.unwrap_or_default();
    let is_in_time = found.len() == count;
    found.into_iter().for_each(|(index, named)| names[index] = named);
    (names, is_in_time)
}
