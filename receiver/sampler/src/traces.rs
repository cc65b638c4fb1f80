//! Follows what processes publish about themselves, and links their samples to their spans.
//!
//! Nothing reports that a process has published its context, so its mappings are searched: only as
//! it is sampled, and ever more rarely.

use std::mem::{Discriminant, discriminant};
use std::rc::Rc;
use std::sync::Arc;

use hashbrown::HashSet;
use stacktap_binary::within_deadline;
use stacktap_discovery::{Published, Verdict};
use stacktap_ebpf::shared::{FLAG_HAS_PROGRAM, SampleHeader, TraceRecipe};
use stacktap_ebpf::{Mmap, RawSample, TableStore};
use stacktap_model::{Link, clean_text};
use stacktap_runtimes::LiveMemory;
use stacktap_runtimes::traces::{self, CLibrary, Loaded, Places, Problem, ProcessContext, Reading, Schema};

use crate::address_space::MappedFile;
use crate::code::Source;
use crate::engine::State;
use crate::identity::Identity;
use crate::processes::{Process, Processes};
use crate::timeline::Notice;
use crate::unwinder::{Unwinder, Walked};
use crate::{SECOND, procfs};

/// A process younger than this is not looked at before it has had `FIRST_SAMPLES`. Most never do.
const SHORT_LIFE: u64 = SECOND;
const FIRST_SAMPLES: u32 = 4;
/// Between two searches that find nothing, both of these double.
const LAST_SAMPLES: u32 = 1024;
const FIRST_DELAY: u64 = SECOND / 100;
const LAST_DELAY: u64 = 10 * SECOND;
/// A line of `maps` takes the kernel about a two-thousandth of this.
const DELAY_PER_MAPPING: u64 = SECOND / 2000;
/// Between two searches of its files for the variable, for each file.
const DELAY_PER_FILE: u64 = SECOND / 100;
/// How often the header of a context is read again.
const UPDATE_DELAY: u64 = SECOND;
/// A process may be in the middle of publishing, or of loading a library, for some looks.
const LOOKS_TO_WARN: u32 = 6;
const MAX_LOOKS_AT_ONCE: usize = 64;
const MAX_SEARCHED_FILES: usize = 512;

/// What a process has published. A child inherits none of it.
#[derive(Default)]
pub struct Publisher {
    samples_since_look: u32,
    /// Since the last news.
    looks: u32,
    next_look: u64,
    found: Option<Box<Found>>,
}

#[derive(Default)]
struct Found {
    /// Of the process context.
    address: Option<u64>,
    published_at: u64,
    schema: Schema,
    /// `None` until the files have been searched, and again when another is loaded.
    places: Option<Places>,
    next_file_search: u64,
    is_go_judged: bool,
    recipe: Option<TraceRecipe>,
    /// The variable is in a library, and another may have taken its place.
    is_in_doubt: bool,
}

impl Publisher {
    pub fn note_new_file(&mut self) {
        if let Some(found) = &mut self.found
            && found.places.take_if(|places| !places.is_in_program()).is_some()
        {
            found.is_in_doubt = true;
            (self.looks, self.next_look) = (0, found.next_file_search);
        }
    }

    fn has_context(&self) -> bool {
        self.found.as_ref().is_some_and(|found| found.address.is_some())
    }

    fn recipe(&self) -> Option<&TraceRecipe> {
        self.found.as_ref()?.recipe.as_ref()
    }

    /// `lines` is how much of `maps` the look has read.
    fn finish_look(&mut self, found: Box<Found>, has_problem: bool, lines: u64, now: u64) {
        let has_context = found.address.is_some();
        let is_settled = has_context && found.published_at != 0 && !has_problem;
        // The searches before it was found do not count against a process that is slow to publish.
        let is_afresh = is_settled || (has_context && lines > 0);
        self.looks = if is_afresh { 0 } else { self.looks.saturating_add(1) };
        let longest = if has_context { UPDATE_DELAY } else { LAST_DELAY };
        let delay = if is_settled { longest } else { longest.min(FIRST_DELAY << self.looks.min(16)) };
        (self.samples_since_look, self.next_look) = (0, now + delay.max(lines * DELAY_PER_MAPPING));
        self.found = (has_context || found.published_at != 0 || found.is_go_judged).then_some(found);
    }

    fn is_due(&mut self, header: &SampleHeader) -> bool {
        self.samples_since_look = self.samples_since_look.saturating_add(1);
        let is_overdue = self.next_look == 0 && header.time >= header.generation.start_time + SHORT_LIFE;
        let has_enough = self.samples_since_look >= (FIRST_SAMPLES << self.looks.min(16)).min(LAST_SAMPLES);
        header.time >= self.next_look && (has_enough || is_overdue || self.has_context())
    }
}

#[derive(Default)]
pub struct Traces {
    /// Processes to look at when the drain ends, each with a thread. By then a short one is gone.
    due: Vec<LiveMemory>,
    /// The processes whose recipes are in the table store.
    in_kernel: HashSet<u32>,
    last_recipe_id: u32,
    warned: Vec<Discriminant<Problem>>,
}

impl Traces {
    /// For every sample, also one that the target rules refuse: a published name may change that.
    pub fn note(&mut self, header: &SampleHeader, process: &mut Process) {
        if header.has(FLAG_HAS_PROGRAM) && process.publisher.is_due(header) {
            self.expect(header.pid, header.tid);
        }
    }

    pub fn expect(&mut self, pid: u32, tid: u32) {
        if self.due.len() < MAX_LOOKS_AT_ONCE && self.due.iter().all(|due| due.pid != pid) {
            self.due.push(LiveMemory { pid, tid });
        }
    }

    pub fn link(
        &mut self,
        sample: &RawSample<'_>,
        process: &Process,
        tables: &mut TableStore,
    ) -> Option<Link> {
        let (found, recipe) = (process.publisher.found.as_ref()?, process.publisher.recipe()?);
        let Some(record) = sample.span else {
            // The store may have evicted it.
            tables.insert_trace_recipe(sample.header.pid, recipe);
            return None;
        };
        let link =
            (record.recipe_id == recipe.id && !found.is_in_doubt).then(|| traces::link_in(record, recipe))?;
        link.unwrap_or_else(|problem| {
            self.warn(&process.identity, &problem);
            None
        })
    }

    /// Returns whether the process has a new name.
    fn look(&mut self, walked: &mut Walked<'_>, unwinder: &mut Unwinder, wants_spans: bool) -> bool {
        let memory = LiveMemory { pid: walked.process.identity.pid, tid: walked.tid };
        let publisher = &mut walked.process.publisher;
        let mut found = publisher.found.take().unwrap_or_default();
        let (address, known) = (found.address, found.published_at);
        let read = move || {
            let (address, lines) = address.map_or_else(|| search(memory), |address| (Some(address), 0));
            Ok((address, lines, address.map(|address| ProcessContext::read(memory, address, known))))
        };
        let (address, lines, reading) =
            within_deadline(procfs::lane_of(memory.pid), read).unwrap_or((address, 0, None));
        found.address = address;

        // /proc shows the present, in which the PID may be another program's.
        let is_news = matches!(reading, Some(Reading::New(_))) && !walked.timeline.will_replace(memory.pid);
        let (mut is_renamed, mut problem) = (false, None);
        match reading {
            Some(Reading::New(context)) if is_news => {
                is_renamed =
                    Identity::publish(&mut walked.process.identity, Published::new(&context.attributes));
                if context.schema != found.schema {
                    *found = Found { address, schema: context.schema, ..Found::default() };
                }
                found.published_at = context.published_at;
            }
            Some(Reading::Gone) => found.address = None,
            Some(Reading::Busy) => problem = Some(Problem::HalfWritten),
            Some(Reading::Bad(bad)) => self.warn(&walked.process.identity, &bad),
            _ => {}
        }
        if wants_spans {
            problem = problem.or(self.attach(&mut found, memory, walked, unwinder).err());
        }

        let publisher = &mut walked.process.publisher;
        publisher.finish_look(found, problem.is_some(), lines, walked.timeline.clock.now());
        let is_passing = matches!(problem, Some(Problem::HalfWritten | Problem::NoVariable(_)));
        if let Some(problem) = problem.filter(|_| !is_passing || publisher.looks >= LOOKS_TO_WARN) {
            self.warn(&walked.process.identity, &problem);
        }
        is_renamed
    }

    /// Gives the kernel side the way to the process's spans, if that is not known or may have changed.
    fn attach(
        &mut self,
        found: &mut Found,
        memory: LiveMemory,
        walked: &mut Walked<'_>,
        unwinder: &mut Unwinder,
    ) -> Result<(), Problem> {
        let lane = procfs::lane_of(memory.pid);
        if let Some(recipe) = found.recipe.filter(|recipe| recipe.variable.witness_at != 0)
            && !found.is_in_doubt
            && within_deadline(lane, move || Ok(traces::is_still_loaded(&recipe, memory)))
                .is_ok_and(|is_loaded| !is_loaded)
        {
            (found.places, found.is_in_doubt) = (None, true);
        }
        let outcome = match &found.schema {
            Schema::Unknown(name) => Err(Problem::UnknownSchema(name.clone())),
            Schema::ThreadLocal if found.recipe.is_some() && !found.is_in_doubt => return Ok(()),
            Schema::ThreadLocal => {
                let places = found.places.get_or_insert_with(|| {
                    let files = present_files(walked, unwinder);
                    found.next_file_search = walked.now + files.len() as u64 * DELAY_PER_FILE;
                    Places::in_files(&files)
                });
                let regions = walked.process.space.regions().iter();
                let library = regions
                    .filter_map(|region| region.file.as_ref())
                    .find_map(|file| CLibrary::of(&file.mmap.path));
                let places = places.clone();
                let Ok(recipe) = within_deadline(lane, move || Ok(places.recipe(memory, library))) else {
                    return Ok(());
                };
                recipe.map(Some)
            }
            Schema::Unannounced | Schema::GoLabels => {
                let file = (!found.is_go_judged).then(|| go_file(walked, unwinder)).flatten();
                let judge = |file| within_deadline(lane, move || Ok(traces::go_recipe(&file, memory))).ok();
                let Some(recipe) = file.and_then(judge) else { return Ok(()) };
                found.is_go_judged = true;
                recipe
            }
        };
        // What was found by the same recipe in the meantime holds.
        let is_same = |old: &TraceRecipe| outcome == Ok(Some(TraceRecipe { id: 0, ..*old }));
        found.is_in_doubt = false;
        if !found.recipe.as_ref().is_some_and(is_same) {
            found.recipe = None;
            if let Some(recipe) = outcome? {
                self.last_recipe_id = self.last_recipe_id.wrapping_add(1);
                let recipe = found.recipe.insert(TraceRecipe { id: self.last_recipe_id, ..recipe });
                walked.tables.insert_trace_recipe(memory.pid, recipe);
                self.in_kernel.insert(memory.pid);
            }
        }
        Ok(())
    }

    pub fn sweep(&mut self, processes: &Processes, tables: &mut TableStore) {
        let has_recipe = |pid| processes.get(pid).is_some_and(|process| process.publisher.recipe().is_some());
        self.in_kernel.extract_if(|&pid| !has_recipe(pid)).for_each(|pid| tables.remove_trace_recipe(pid));
    }

    /// Once for each kind of problem.
    fn warn(&mut self, identity: &Identity, problem: &Problem) {
        if !self.warned.contains(&discriminant(problem)) {
            self.warned.push(discriminant(problem));
            tracing::warn!("process {} ({}): {problem}", identity.pid, clean_text(&identity.name));
        }
    }
}

impl State {
    pub fn look_at_publishers(&mut self) {
        while let Some(LiveMemory { pid, tid }) = self.traces.due.pop() {
            let Some(process) = self.processes.get_mut(pid).filter(|process| !process.is_gone()) else {
                continue;
            };
            let wants_spans =
                process.identity.verdict.get().is_none_or(|(_, verdict)| verdict != Verdict::Excluded);
            let (now, timeline, tables) = (self.timeline.clock.now(), &mut self.timeline, &mut self.tables);
            let mut walked = Walked { tid, now, process, timeline, tables };
            if self.traces.look(&mut walked, &mut self.unwinder, wants_spans) {
                self.gate.reconsider(pid);
                if let Some(published) = process.identity.subject().published {
                    self.timeline.note(pid, Notice::Published(published));
                }
            }
        }
    }
}

fn search(LiveMemory { pid, tid }: LiveMemory) -> (Option<u64>, u64) {
    // The thread may have ended, and so may the first one.
    let mut searches =
        [tid, pid].into_iter().filter_map(|task| Some(traces::find_context(procfs::maps(pid, task)?)));
    searches.find(|&(_, lines)| lines > 0).unwrap_or_default()
}

/// The program, or a library that samples have hit.
fn go_file(walked: &mut Walked<'_>, unwinder: &mut Unwinder) -> Option<Loaded> {
    let files = files(walked, unwinder, |file, is_program| is_program || file.opened.borrow().is_some());
    files.into_iter().find(|file| file.executable.is_go())
}

/// The process table also has the libraries that were unloaded.
fn present_files(walked: &mut Walked<'_>, unwinder: &mut Unwinder) -> Vec<Loaded> {
    let snapshot = procfs::snapshot(walked.process.identity.pid, walked.tid, 0);
    let place = |mmap: &Mmap| (mmap.file.inode, mmap.start.wrapping_sub(mmap.file_offset));
    let present: HashSet<_> = snapshot.iter().flat_map(|snapshot| &snapshot.mappings).map(place).collect();
    files(walked, unwinder, |file, _| present.contains(&place(&file.mmap)))
}

fn files(
    walked: &mut Walked<'_>,
    unwinder: &mut Unwinder,
    is_wanted: impl Fn(&MappedFile, bool) -> bool,
) -> Vec<Loaded> {
    let identity = Rc::clone(&walked.process.identity);
    let wanted = walked.process.space.regions().iter().filter_map(|region| {
        let file = region.file.as_ref()?;
        let is_program =
            identity.executable.get().is_some_and(|path| **path == *procfs::without_deleted(&file.mmap.path));
        is_wanted(file, is_program).then_some((region.start, is_program))
    });
    let wanted: Vec<_> = wanted.take(MAX_SEARCHED_FILES).collect();
    let open = |(address, is_program)| {
        let opened = unwinder.file_at(address, walked)?;
        let Source::Executable(executable) = &opened.code.source else { return None };
        Some(Loaded { executable: Arc::clone(executable), bias: opened.bias, is_program })
    };
    wanted.into_iter().filter_map(open).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The looks at a process that publishes nothing, and is sampled all the time from its birth.
    fn looks(hertz: u64, samples: u64) -> usize {
        let mut publisher = Publisher::default();
        let is_look = |&time: &u64| {
            let is_due = publisher.is_due(&SampleHeader { time, ..SampleHeader::default() });
            is_due.then(|| publisher.finish_look(Box::default(), false, 50, time)).is_some()
        };
        (1..=samples).map(|sample| sample * SECOND / hertz).filter(is_look).count()
    }

    #[test]
    fn a_process_that_publishes_nothing_is_seldom_searched() {
        assert_eq!([looks(19, 3), looks(19, 4)], [0, 1]);
        assert!((60..80).contains(&looks(19, 19 * 3600)), "about one a minute");
        assert!((360..375).contains(&looks(997, 997 * 3600)), "about one in 10 s");
    }
}
