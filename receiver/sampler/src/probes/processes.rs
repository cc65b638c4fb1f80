//! Gives each process the probes that it should have, and takes away the others.
//!
//! A look compares what /proc shows now with what is attached. So it does not matter in which order,
//! or how often, the news of a process arrive.

use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::{HashMap, HashSet};
use stacktap_discovery::{Decision, Discovery, Published};
use stacktap_ebpf::{Mmap, ProcessWatch};
use stacktap_host::{Error, live};

use super::Problem;
use super::attachment::{Attachment, QUEUEING_TIME};
use super::census::Census;
use super::files::{Files, ProbedFile};
use super::sites::Wanted;
use super::standing::Standing;
use super::task::Task;
use crate::SECOND;
use crate::common::Backoff;
use crate::common::procfs::{self, Snapshot};

const MAX_PROCESSES: usize = 32_768;
/// Of one process, for each thing that is wanted.
const MAX_ALLOCATOR_FILES: usize = 16;
const STALL_POLL_PERIOD: Duration = Duration::from_millis(10);
const MAX_WARNINGS: usize = 20;
/// Between two looks at a process that could not be settled.
const UNSETTLED_LOOKS: Backoff = Backoff(SECOND / 50, 15 * SECOND);
/// Between two looks at any other: nothing tells of a library that is unloaded.
const LAST_DELAY: Duration = Duration::from_secs(30);
const DELAY_TO_WARN: Duration = Duration::from_secs(5);

/// Why a process is looked at.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Occasion {
    Other,
    /// It has copies of its parent's breakpoints.
    Forked,
    /// It has yet to run its first instruction.
    Held,
}

/// How far a look has got. Unless the process is settled, the next comes soon.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Progress {
    Settled,
    Unsettled,
    /// A call was given up, or was refused since an earlier one is still in the kernel.
    Stalled,
}

/// One that has probes, or would have if the rules or its files allowed.
struct Process {
    standing: Standing,
    attachments: Vec<Attachment>,
    /// The one that its probes hang on, if it is being watched.
    thread: Option<u32>,
    calls_since: u64,
    next_look: Instant,
    delay: Duration,
    /// In a row.
    unsettled_looks: u32,
}

pub struct Processes {
    pub files: Files,
    pub watch: ProcessWatch,
    pub census: Arc<Census>,
    pub discovery: Arc<Discovery>,
    /// Whether processes that the user has not named are judged by the rules, and not left alone.
    pub has_rules: bool,
    /// No look is due before this.
    pub next_look: Option<Instant>,
    table: HashMap<u32, Process>,
    published: HashMap<u32, Arc<Published>>,
    warnings: HashSet<String>,
}

impl Process {
    fn new(pid: u32) -> Self {
        let mut standing = Standing::default();
        standing.subject.pid = pid;
        Self {
            standing,
            attachments: Vec::new(),
            thread: None,
            calls_since: 0,
            next_look: Instant::now(),
            delay: Duration::ZERO,
            unsettled_looks: 0,
        }
    }

    fn schedule_look(&mut self, is_unsettled: bool) {
        self.delay = if is_unsettled {
            Duration::from_nanos(UNSETTLED_LOOKS.delay(self.unsettled_looks))
        } else {
            LAST_DELAY
        };
        self.unsettled_looks = if is_unsettled { self.unsettled_looks.saturating_add(1) } else { 0 };
        self.next_look = Instant::now() + self.delay;
    }

    fn has(&self, index: usize, content: (u64, i128)) -> bool {
        self.attachments.iter().any(|own| (own.file.index, own.file.likeness.content) == (index, content))
    }
}

impl Processes {
    pub fn new(files: Files, watch: ProcessWatch, discovery: Arc<Discovery>, has_rules: bool) -> Self {
        let (table, published, warnings, census) = Default::default();
        Self { files, watch, census, discovery, has_rules, next_look: None, table, published, warnings }
    }

    pub fn knows(&self, pid: u32) -> bool {
        self.table.contains_key(&pid)
    }

    pub fn known(&self) -> impl Iterator<Item = u32> {
        self.table.keys().copied()
    }

    pub fn note_published(&mut self, pid: u32, published: Arc<Published>) {
        if self.published.len() >= MAX_PROCESSES {
            self.published.retain(|pid, _| self.table.contains_key(pid));
        }
        self.published.insert(pid, published);
    }

    /// The PID is, or will be, another program's.
    pub fn forget_program(&mut self, pid: u32) {
        self.published.remove(&pid);
        if let Some(process) = self.table.get_mut(&pid) {
            process.standing.forget_program();
        }
    }

    /// Closes some of a process's probes. The look that may put them back comes after a moment, since
    /// the other threads may be about to end too, and a writer has yet to write.
    pub fn detach(&mut self, pid: u32, is_affected: impl Fn(&ProbedFile) -> bool) {
        let Some(mut process) = self.table.remove(&pid) else { return };
        if process.attachments.extract_if(.., |attachment| is_affected(&attachment.file)).count() > 0 {
            self.update_watch(&mut process);
            process.unsettled_looks = 0;
            process.schedule_look(true);
        }
        self.insert(process);
    }

    pub fn detach_all(&mut self) {
        self.table.clear();
    }

    /// Also those that are nearly due, so that many are looked at in one round.
    pub fn take_due(&mut self, now: Instant) -> Vec<u32> {
        if self.next_look.is_none_or(|time| time > now) {
            return Vec::new();
        }
        let is_due = |process: &&Process| process.next_look <= now + process.delay / 4;
        self.next_look =
            self.table.values().filter(|other| !is_due(other)).map(|other| other.next_look).min();
        self.table.values().filter(is_due).map(|process| process.standing.subject.pid).collect()
    }

    pub fn with_new_decisions(&self) -> impl Iterator<Item = u32> {
        let has_changed = |process: &&Process| {
            process.standing.decide(&self.discovery, &self.files.wanted) != process.standing.decisions
        };
        self.table.values().filter(has_changed).map(|process| process.standing.subject.pid)
    }

    /// Returns false if the look has stalled.
    pub fn look(&mut self, pid: u32, occasion: Occasion) -> bool {
        let mut process = self.table.remove(&pid).unwrap_or_else(|| Process::new(pid));
        process.standing.subject.is_target = self.watch.is_named(pid);
        let may_be_target =
            pid != std::process::id() && (self.has_rules || process.standing.subject.is_target);
        let task = if may_be_target { Task::of(pid, process.thread.unwrap_or(pid)) } else { Ok(None) };
        let progress = match task {
            Ok(Some(task)) if !task.has_program => Some(Progress::Unsettled),
            Ok(Some(task)) if !task.shares_memory() => self.settle(&mut process, &task, occasion),
            Ok(_) => None,
            Err(_) => Some(Progress::Stalled),
        };
        if progress.is_none() {
            process.attachments.clear();
        }
        self.update_watch(&mut process);
        if let Some(progress) = progress {
            if occasion == Occasion::Held {
                process.unsettled_looks = 0;
            }
            process.schedule_look(progress != Progress::Settled);
            self.insert(process);
        }
        progress != Some(Progress::Stalled)
    }

    /// Let go after a look that has stalled, the process would run without its probes.
    pub fn look_at_held(&mut self, pid: u32) {
        let deadline = Instant::now() + QUEUEING_TIME;
        while !self.look(pid, Occasion::Held) {
            if Instant::now() > deadline {
                return self.warn(0, pid, format!("its first calls are missed, since {}", Error::Stalled));
            }
            std::thread::sleep(STALL_POLL_PERIOD);
        }
    }

    fn insert(&mut self, process: Process) {
        if self.table.len() < MAX_PROCESSES || !process.attachments.is_empty() {
            self.next_look =
                Some(self.next_look.map_or(process.next_look, |time| time.min(process.next_look)));
            self.table.insert(process.standing.subject.pid, process);
        }
    }

    /// `None` if the process has nothing to do with the files.
    fn settle(&mut self, process: &mut Process, task: &Task, occasion: Occasion) -> Option<Progress> {
        if process.thread.is_some_and(|thread| thread != task.thread) {
            process.attachments.clear();
            self.update_watch(process);
        }
        let (root, count) = (task.root()?, self.files.wanted.len());
        let find = |index| Some((index, self.files.find_by_path(index, &root, task.pid)?));
        let mut found: Vec<_> = (0..count).filter_map(find).collect();
        // The path may lead to a newer file by now.
        let parent = self.table.get(&task.parent).filter(|_| task.is_forked());
        let inherited = parent.iter().flat_map(|parent| &parent.attachments);
        let inherited: Vec<_> = inherited.map(|attachment| Arc::clone(&attachment.file)).collect();
        let seeks_allocators = self.files.wanted.iter().any(Wanted::is_allocator);
        if found.is_empty() && !seeks_allocators && inherited.is_empty() && process.attachments.is_empty() {
            return None;
        }

        process.standing.subject.published = self.published.get(&task.pid).cloned();
        process.standing.renew(
            task,
            parent.map(|parent| &parent.standing),
            &self.discovery,
            &self.files.wanted,
        )?;
        let decisions = process.standing.decisions.clone();
        let is_included = |index: usize| decisions[index] == Decision::Included;
        process.attachments.retain(|attachment| is_included(attachment.file.index));
        if occasion == Occasion::Forked {
            for file in inherited.iter().filter(|file| !is_included(file.index)) {
                let _ = self.touch(file);
            }
        }
        let by_rules =
            if decisions.contains(&Decision::Undecided) { Progress::Unsettled } else { Progress::Settled };
        let Some(snapshot) = procfs::snapshot(live(), task.pid, task.thread, 0) else {
            return Some(Progress::Stalled);
        };
        let allocators = likely_allocators(&self.files.wanted, &snapshot);
        if !decisions.contains(&Decision::Included) {
            // A later mapping is noticed, so one that has none of the files needs no watching.
            let maps_one = !allocators.is_empty()
                || found.iter().any(|(_, found)| found.likeness.is_in(&snapshot.mappings));
            return (maps_one || !inherited.is_empty() || process.standing.subject.is_target)
                .then_some(by_rules);
        }
        // A named process has its probes before it loads a library, so that no call is missed.
        let is_ahead: Vec<_> = self
            .files
            .wanted
            .iter()
            .map(|wanted| process.standing.subject.is_target && !wanted.is_allocator() && wanted.is_library())
            .collect();
        let is_found = |file: &ProbedFile| {
            found.iter().any(|(index, found)| *index == file.index && found.likeness == file.likeness)
        };
        let is_needed = |file: &ProbedFile| {
            is_included(file.index)
                && (file.likeness.is_in(&snapshot.mappings) || (is_ahead[file.index] && is_found(file)))
        };
        process.attachments.retain(|attachment| is_needed(&attachment.file));
        let mut problems = Vec::new();
        for file in inherited.iter().filter(|file| is_needed(file)) {
            if !process.has(file.index, file.likeness.content) {
                problems.extend(
                    self.attach(process, task, file, occasion).err().map(|problem| (file.index, problem)),
                );
            }
        }
        for (index, mapping) in allocators.into_iter().filter(|&(index, _)| is_included(index)) {
            let is_probed = |own: &Attachment| {
                own.file.index == index && own.file.likeness.is_in(std::slice::from_ref(mapping))
            };
            if !process.attachments.iter().any(is_probed) {
                match Files::find_mapped(mapping, &root, task.pid) {
                    Ok(file) => found.push((index, file)),
                    Err(problem) => problems.push((index, problem)),
                }
            }
        }
        for (index, found) in found.into_iter().filter(|&(index, _)| is_included(index)) {
            if (is_ahead[index] || found.likeness.is_in(&snapshot.mappings))
                && !process.has(index, found.likeness.content)
            {
                let file = self.files.hold(index, &found, task.pid);
                let outcome = file.and_then(|file| self.attach(process, task, &file, occasion));
                problems.extend(outcome.err().map(|problem| (index, problem)));
            }
        }
        if occasion == Occasion::Held {
            process.calls_since = 1;
        }

        let is_concerned = !process.attachments.is_empty()
            || !problems.is_empty()
            || decisions.iter().any(|&decision| decision != Decision::Included);
        let by_problems = self.report(problems, process, occasion);
        is_concerned.then_some(by_rules.max(by_problems))
    }

    /// Each problem comes with the index of what is wanted.
    fn report(&mut self, problems: Vec<(usize, Problem)>, process: &Process, occasion: Occasion) -> Progress {
        let is_held = occasion == Occasion::Held;
        let has_lasted = (DELAY_TO_WARN..LAST_DELAY).contains(&process.delay);
        let mut worst = Progress::Settled;
        for (index, problem) in problems {
            let (progress, is_told, reason) = match problem {
                // A held process runs on without its probes, and may end before the next look.
                Problem::Passing(reason) => (Progress::Unsettled, is_held || has_lasted, reason),
                // A held process stays held, and is looked at again.
                Problem::Stalled(reason) => (Progress::Stalled, !is_held && has_lasted, reason),
                Problem::Lasting(reason) | Problem::Unguarded(reason) => (Progress::Settled, true, reason),
            };
            if is_told {
                self.warn(index, process.standing.subject.pid, reason);
            }
            worst = worst.max(progress);
        }
        worst
    }

    fn attach(
        &mut self,
        process: &mut Process,
        task: &Task,
        file: &Arc<ProbedFile>,
        occasion: Occasion,
    ) -> Result<(), Problem> {
        if file.probes.is_empty() {
            return Ok(());
        }
        // Calls may have been missed, until all the call probes are there.
        if self.files.wanted[file.index].is_of_calls() {
            process.calls_since = 0;
        }
        // First, so that no fork and no exit goes unheard.
        process.thread = Some(task.thread);
        if !self.watch.add(task.pid, task.thread, process.calls_since) {
            return Err(Problem::Lasting("too many processes are probed already".into()));
        }
        process.attachments.push(Attachment::open(
            file,
            task.pid,
            task.thread,
            occasion == Occasion::Held,
            &self.census,
        )?);
        Ok(())
    }

    /// Opens and closes the file's probes for the agent itself. A close makes the kernel take them out
    /// of every process that has no probe of its own.
    pub fn touch(&self, file: &Arc<ProbedFile>) -> Result<(), Problem> {
        Attachment::open(file, std::process::id(), std::process::id(), false, &self.census).map(drop)
    }

    fn update_watch(&mut self, process: &mut Process) {
        let is_of_calls = |attachment: &Attachment| self.files.wanted[attachment.file.index].is_of_calls();
        process.calls_since = match process.calls_since {
            _ if !process.attachments.iter().any(is_of_calls) => 0,
            0 => live().now(),
            since => since,
        };
        if let Some(thread) = process.thread.take_if(|_| process.attachments.is_empty()) {
            self.watch.remove(process.standing.subject.pid, thread);
        } else if let Some(thread) = process.thread {
            self.watch.add(process.standing.subject.pid, thread, process.calls_since);
        }
    }

    fn warn(&mut self, index: usize, pid: u32, reason: String) {
        if self.warnings.len() < MAX_WARNINGS && !self.warnings.contains(&reason) {
            tracing::warn!("cannot sample {} in process {pid}: {reason}", self.files.wanted[index].name);
            self.warnings.insert(reason);
        }
    }
}

/// The mappings that are worth a search for an allocator, each with the index of what is wanted.
fn likely_allocators<'a>(wanted: &[Wanted], snapshot: &'a Snapshot) -> Vec<(usize, &'a Mmap)> {
    let mut found = Vec::new();
    for (index, wanted) in wanted.iter().enumerate() {
        let mappings = snapshot.mappings.iter();
        let likely = mappings.filter(|mapping| wanted.may_be_in(&mapping.path, snapshot.is_program(mapping)));
        found.extend(likely.take(MAX_ALLOCATOR_FILES).map(|mapping| (index, mapping)));
    }
    found
}
