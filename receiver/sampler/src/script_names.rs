//! From the keys of script frames to names, files and lines.
//!
//! The kernel side describes code once. So whatever is forgotten here is first taken out of its
//! set of known keys, and goes only when the samples that were under way have been read.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::{HashMap, HashSet};
use rustix::time::{ClockId, clock_gettime};
use stacktap_binary::within_deadline;
use stacktap_ebpf::shared::ScriptFrame;
use stacktap_ebpf::{Description, KeySet};
use stacktap_memory::Share;
use stacktap_runtimes::{Language, LiveMemory, Named, ScriptCode};

use crate::attachment::Hosted;
use crate::procfs;

/// Beyond this, only code that is in use stays. At twice this, all is forgotten.
const COMFORTABLE_BYTES: usize = 6 << 20;
const IDLE_SWEEPS: u8 = 60;
const MAX_WAITING_BYTES: usize = 4 << 20;
/// The most that the new code of one sample may hold up the others. On a busy host far more time
/// passes than the agent gets, so the first counts CPU time.
const READING_TIME: Duration = Duration::from_millis(100);
const WAITING_TIME: Duration = Duration::from_secs(1);

pub struct Entry {
    /// `None` if it could not be read.
    pub code: Option<Arc<ScriptCode>>,
    pub base: u32,
    pub identity: u64,
    pub eval_label: u32,
    /// Empty if there is none.
    pub c_function: Range<u64>,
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
}

impl ScriptNames {
    pub fn new(described: KeySet) -> Self {
        let (entries, shared, waiting) = Default::default();
        Self { entries, shared, shared_bytes: 0, waiting, waiting_bytes: 0, described }
    }

    pub fn size_bytes(&self) -> usize {
        self.entries.len() * 2 * size_of::<Entry>() + self.shared_bytes
    }

    pub fn receive(&mut self, description: Description) {
        let key = description.header.key;
        if let Some(entry) = self.entries.get_mut(&key).filter(|entry| entry.code.is_some()) {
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

    pub fn get(&mut self, key: u64) -> Option<&Entry> {
        let Some(entry) = self.entries.get_mut(&key) else {
            self.described.remove(key);
            return None;
        };
        entry.idle_sweeps = 0;
        Some(entry)
    }

    pub fn has_news(&self, frames: &[ScriptFrame]) -> bool {
        !self.waiting.is_empty() && frames.iter().any(|frame| self.waiting.contains_key(&frame.key))
    }

    /// Reads the code that these frames are the first to run.
    pub fn learn(
        &mut self,
        frames: &[ScriptFrame],
        hosted: &Hosted,
        live: LiveMemory,
        mut function_at: impl FnMut(u64) -> Option<Range<u64>>,
    ) {
        if self.size_bytes() > 2 * COMFORTABLE_BYTES
            || Share::ScriptNames.is_exceeded_by(self.size_bytes() / 2 * 3)
        {
            self.entries.drain().for_each(|(key, _)| self.described.remove(key));
            self.free_unused_code();
        }
        let new: Vec<_> = frames.iter().filter_map(|frame| self.take_waiting(frame.key)).collect();
        let keys: Vec<_> = new.iter().map(|description| description.header.key).collect();
        let (names, is_in_time) = read(new, hosted, live);
        // What there was no time for gets no entry, and so is described again.
        // Nor does a JavaScript function that the collector has just moved.
        let is_final = is_in_time && hosted.interpreter.language() != Language::JavaScript;
        for (key, named) in keys.into_iter().zip(names).filter(|(_, named)| is_final || named.is_some()) {
            let is_named = named.is_some();
            let Named { code, base, identity, eval_label, c_function } = named.unwrap_or_default();
            let code = is_named.then(|| self.share(code));
            let c_function = c_function.and_then(&mut function_at).unwrap_or_default();
            let entry =
                Entry { code, base, identity, eval_label, c_function, idle_sweeps: 0, is_leaving: false };
            self.entries.insert(key, entry);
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
        let patience = if self.size_bytes() > comfortable_bytes { 2 } else { IDLE_SWEEPS };
        let count = self.entries.len();
        self.entries.retain(|&key, entry| {
            let was_leaving = entry.is_leaving;
            entry.idle_sweeps += 1;
            entry.is_leaving |= entry.idle_sweeps > patience || entry.code.is_none();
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
        let in_use: HashSet<_> =
            self.entries.values().filter_map(|entry| entry.code.as_ref().map(Arc::as_ptr)).collect();
        self.shared.retain(|code| in_use.contains(&Arc::as_ptr(code)));
        self.shared_bytes = self.shared.iter().map(|code| code.size_bytes()).sum();
        self.entries.shrink_to(2 * self.entries.len());
        self.shared.shrink_to(2 * self.shared.len());
    }
}

/// Says whether the calling thread has time left.
fn timer() -> impl Fn() -> bool {
    let used = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let (start, used_before) = (Instant::now(), used());
    move || match start.elapsed() {
        passed if passed < READING_TIME => true,
        passed => passed < WAITING_TIME && used() - used_before < READING_TIME,
    }
}

/// Goes to the live process, on a helper thread, only for what the descriptions lack. Also says
/// whether there was time for all.
fn read(descriptions: Vec<Description>, hosted: &Hosted, live: LiveMemory) -> (Vec<Option<Named>>, bool) {
    let (interpreter, bias, has_time) = (Arc::clone(&hosted.interpreter), hosted.bias, timer());
    let offline = |description| {
        let is_worth_trying = interpreter.is_self_describing(description) && has_time();
        is_worth_trying.then(|| interpreter.name(description, None, bias))?
    };
    let mut names: Vec<_> = descriptions.iter().map(offline).collect();
    let lacking: Vec<_> =
        descriptions.into_iter().enumerate().filter(|&(index, _)| names[index].is_none()).collect();
    let count = lacking.len();
    if count == 0 || !has_time() {
        return (names, count == 0);
    }
    let parent = hosted.parent.map(|pid| LiveMemory { pid, tid: pid });
    let online = move |(index, description): (usize, Description)| {
        let memory =
            [live].into_iter().chain(parent).find(|&memory| interpreter.can_name_from(&description, memory));
        (index, interpreter.name(&description, memory, bias))
    };
    let found = within_deadline(procfs::lane_of(live.pid), move || {
        let has_time = timer();
        Ok(lacking.into_iter().take_while(|_| has_time()).map(online).collect::<Vec<_>>())
    });
    let found = found.unwrap_or_default();
    let is_in_time = found.len() == count;
    found.into_iter().for_each(|(index, named)| names[index] = named);
    (names, is_in_time)
}
