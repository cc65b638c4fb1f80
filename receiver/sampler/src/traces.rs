//! Follows what processes publish about themselves, and links their samples to their spans.

use std::mem::{Discriminant, discriminant};
use std::rc::Rc;
use std::sync::Arc;

use hashbrown::HashSet;
use stacktap_discovery::{Decision, Published};
use stacktap_ebpf::abi::{FLAG_HAS_PROGRAM, SampleHeader, SpanRecord, TraceConfig};
use stacktap_ebpf::{Mmap, RawSample, TableStore};
use stacktap_host::ProcessMemory;
use stacktap_model::{Link, clean_text};
use stacktap_runtimes::traces::{self, CLibrary, Loaded, Places, Problem, ProcessContext, Reading, Schema};

use crate::common::procfs;
use crate::files::MappedFile;
use crate::labels::{LabelTable, Labels};
use crate::processes::{Found, Identity, Process, Processes, SampleContext};
use crate::{Options, SECOND};

/// Between two searches of its files for the variable, for each file.
const DELAY_PER_FILE: u64 = SECOND / 100;
/// A process may be in the middle of publishing, or of loading a library, for some looks.
const LOOKS_TO_WARN: u32 = 6;
const MAX_LOOKS_AT_ONCE: usize = 64;
const MAX_SEARCHED_FILES: usize = 512;

/// Whom a thread or a task works for.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Request {
    pub link: Option<Link>,
    pub labels: Option<Labels>,
}

pub struct Traces {
    labels: LabelTable,
    /// Processes to look at when the drain ends, each with a thread. By then a short one is gone.
    due: Vec<(u32, u32)>,
    /// The processes whose configurations are in the table store.
    in_kernel: HashSet<u32>,
    last_config_id: u32,
    warned: Vec<Discriminant<Problem>>,
}

impl Traces {
    pub fn new(options: &Options) -> Self {
        let (due, in_kernel, warned) = Default::default();
        Self {
            labels: LabelTable::new(&options.labels, options.purpose),
            due,
            in_kernel,
            last_config_id: 0,
            warned,
        }
    }

    /// For every sample.
    pub fn note(&mut self, header: &SampleHeader, process: &mut Process) {
        if header.has(FLAG_HAS_PROGRAM) && process.publisher.is_due(header) {
            self.expect(header.pid, header.tid);
        }
    }

    pub fn expect(&mut self, pid: u32, tid: u32) {
        if self.due.len() < MAX_LOOKS_AT_ONCE && self.due.iter().all(|&(other, _)| other != pid) {
            self.due.push((pid, tid));
        }
    }

    /// A process, and one of its threads, to give to [`Self::look`].
    pub fn next_due(&mut self) -> Option<(u32, u32)> {
        self.due.pop()
    }

    pub fn request(
        &mut self,
        sample: &RawSample<'_>,
        process: &Process,
        tables: &mut TableStore,
    ) -> Option<Request> {
        let (found, config) = (process.publisher.found.as_ref()?, process.publisher.config()?);
        let Some(record) = sample.span else {
            // The store may have evicted it.
            tables.insert_trace_config(sample.header.pid, config);
            return None;
        };
        let SampleHeader { cgroup_key, time, .. } = *sample.header;
        (record.config_id == config.id && !found.is_in_doubt)
            .then(|| self.decode((record, config, &found.label_keys), &process.identity, cgroup_key, time))
    }

    pub fn decode(
        &mut self,
        (record, config, keys): (&SpanRecord, &TraceConfig, &[String]),
        identity: &Identity,
        cgroup_key: u64,
        time: u64,
    ) -> Request {
        let link = traces::link_in(record, config).unwrap_or_else(|problem| {
            self.warn(identity, &problem);
            None
        });
        Request {
            link,
            labels: self.labels.choose(&traces::labels_in(record, config, keys), cgroup_key, time),
        }
    }

    /// Returns whether the process has a new name.
    pub fn look(&mut self, context: &mut SampleContext<'_>) -> bool {
        let memory = context.memory();
        let wants_spans = context
            .process
            .identity
            .decision
            .get()
            .is_none_or(|(_, decision)| decision != Decision::Excluded);
        let publisher = &mut context.process.publisher;
        let mut found = publisher.found.take().unwrap_or_default();
        let (address, known) = (found.address, found.published_at);
        let read = move |memory| {
            let (address, lines) = address.map_or_else(|| search(memory), |address| (Some(address), 0));
            (address, lines, address.map(|address| ProcessContext::read(memory, address, known)))
        };
        let (address, lines, reading) = memory.within_deadline(read).unwrap_or((address, 0, None));
        found.address = address;

        // /proc shows the present, in which the PID may be another program's.
        let is_news = matches!(reading, Some(Reading::New(_))) && !context.timeline.will_replace(memory.pid);
        let (mut is_renamed, mut problem) = (false, None);
        match reading {
            Some(Reading::New(published)) if is_news => {
                is_renamed =
                    Identity::publish(&mut context.process.identity, Published::new(&published.attributes));
                if published.schema != found.schema {
                    *found = Found { address, schema: published.schema, ..Found::default() };
                }
                (found.published_at, found.label_keys) = (published.published_at, published.label_keys);
            }
            Some(Reading::Gone) => found.address = None,
            Some(Reading::Busy) => problem = Some(Problem::HalfWritten),
            Some(Reading::Bad(bad)) => self.warn(&context.process.identity, &bad),
            _ => {}
        }
        if wants_spans {
            problem = problem.or(self.attach(&mut found, memory, context).err());
        }

        let publisher = &mut context.process.publisher;
        publisher.finish_look(found, problem.is_some(), lines, memory.host.now());
        let is_passing = matches!(problem, Some(Problem::HalfWritten | Problem::NoVariable(_)));
        if let Some(problem) = problem.filter(|_| !is_passing || publisher.looks >= LOOKS_TO_WARN) {
            self.warn(&context.process.identity, &problem);
        }
        is_renamed
    }

    /// Gives the kernel side the way to the process's spans, if that is not known or may have changed.
    fn attach(
        &mut self,
        found: &mut Found,
        memory: ProcessMemory,
        context: &mut SampleContext<'_>,
    ) -> Result<(), Problem> {
        if let Some(config) = found.config.filter(|config| config.variable.witness_at != 0)
            && !found.is_in_doubt
            && memory
                .within_deadline(move |memory| traces::is_still_loaded(&config, memory))
                .is_ok_and(|is_loaded| !is_loaded)
        {
            (found.places, found.is_in_doubt) = (None, true);
        }
        let outcome = match &found.schema {
            Schema::Unknown(name) => Err(Problem::UnknownSchema(name.clone())),
            Schema::ThreadLocal if found.config.is_some() && !found.is_in_doubt => return Ok(()),
            Schema::ThreadLocal => {
                let places = found.places.get_or_insert_with(|| {
                    let files = present_files(context);
                    found.next_file_search = context.time + files.len() as u64 * DELAY_PER_FILE;
                    Places::in_files(&files)
                });
                let regions = context.process.space.regions().iter();
                let library = regions
                    .filter_map(|region| region.file.as_ref())
                    .find_map(|file| CLibrary::of(&file.mmap.path));
                let places = places.clone();
                let Ok(config) = memory.within_deadline(move |memory| places.config(memory, library)) else {
                    return Ok(());
                };
                config.map(Some)
            }
            Schema::Unannounced | Schema::GoLabels => {
                let file = (!found.is_go_judged).then(|| go_file(context)).flatten();
                let judge =
                    |file| memory.within_deadline(move |memory| traces::go_config(&file, memory)).ok();
                let Some(config) = file.and_then(judge) else { return Ok(()) };
                found.is_go_judged = true;
                config
            }
        };
        // What was found by the same configuration in the meantime holds.
        let is_same = |old: &TraceConfig| outcome == Ok(Some(TraceConfig { id: 0, ..*old }));
        found.is_in_doubt = false;
        if !found.config.as_ref().is_some_and(is_same) {
            found.config = None;
            if let Some(config) = outcome? {
                self.last_config_id = self.last_config_id.wrapping_add(1);
                let config = found.config.insert(TraceConfig { id: self.last_config_id, ..config });
                context.tables.insert_trace_config(memory.pid, config);
                self.in_kernel.insert(memory.pid);
            }
        }
        Ok(())
    }

    pub fn sweep(&mut self, processes: &Processes, now: u64, tables: &mut TableStore) {
        self.labels.sweep(now);
        let has_config = |pid| processes.get(pid).is_some_and(|process| process.publisher.config().is_some());
        self.in_kernel.extract_if(|&pid| !has_config(pid)).for_each(|pid| tables.remove_trace_config(pid));
    }

    /// Once for each kind of problem.
    fn warn(&mut self, identity: &Identity, problem: &Problem) {
        if !self.warned.contains(&discriminant(problem)) {
            self.warned.push(discriminant(problem));
            tracing::warn!("process {} ({}): {problem}", identity.pid, clean_text(&identity.name));
        }
    }
}

fn search(ProcessMemory { host, pid, tid }: ProcessMemory) -> (Option<u64>, u64) {
    // The thread may have ended, and so may the first one.
    let mut searches =
        [tid, pid].into_iter().filter_map(|task| Some(traces::find_context(procfs::maps(host, pid, task)?)));
    searches.find(|&(_, lines)| lines > 0).unwrap_or_default()
}

/// The program, or a library that samples have hit.
fn go_file(context: &mut SampleContext<'_>) -> Option<Loaded> {
    let files = files(context, |file, is_program| is_program || file.opened.borrow().is_some());
    files.into_iter().find(|file| file.executable.is_go())
}

/// The process table also has the libraries that were unloaded.
fn present_files(context: &mut SampleContext<'_>) -> Vec<Loaded> {
    let snapshot = procfs::snapshot(context.host(), context.process.identity.pid, context.tid, 0);
    let place = |mmap: &Mmap| (mmap.file.inode, mmap.start.wrapping_sub(mmap.file_offset));
    let present: HashSet<_> = snapshot.iter().flat_map(|snapshot| &snapshot.mappings).map(place).collect();
    files(context, |file, _| present.contains(&place(&file.mmap)))
}

fn files(context: &mut SampleContext<'_>, is_wanted: impl Fn(&MappedFile, bool) -> bool) -> Vec<Loaded> {
    let identity = Rc::clone(&context.process.identity);
    let wanted = context.process.space.regions().iter().filter_map(|region| {
        let file = region.file.as_ref()?;
        let is_program =
            identity.executable.get().is_some_and(|path| **path == *procfs::without_deleted(&file.mmap.path));
        is_wanted(file, is_program).then_some((region.start, is_program))
    });
    let wanted: Vec<_> = wanted.take(MAX_SEARCHED_FILES).collect();
    let open = |(address, is_program)| {
        let opened = context.locate(address)?.opened;
        let executable = opened.code.executable()?;
        Some(Loaded { executable: Arc::clone(executable), bias: opened.bias, is_program })
    };
    wanted.into_iter().filter_map(open).collect()
}
