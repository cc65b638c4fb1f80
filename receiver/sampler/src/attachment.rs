//! Gives the kernel side a recipe for each interpreter, once a live process has borne it out.

use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::rc::{Rc, Weak};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use hashbrown::HashMap;
use stacktap_binary::within_deadline;
use stacktap_ebpf::shared::{Recipe, SCRIPT_NO_INTERPRETER, SampleHeader};
use stacktap_ebpf::{Clock, TableStore};
use stacktap_runtimes::{Interpreter, Language, LiveMemory, Unsupported};

use crate::address_space::Opened;
use crate::code::{Code, RawFrame};
use crate::jvm::Jvm;
use crate::patience::Patience;
use crate::{SECOND, procfs};

const FIRST_DELAY: u64 = SECOND / 1000;
const GRACE: u64 = SECOND / 20;
const LAST_DELAY: u64 = 60 * SECOND;
/// Up to this delay an interpreter that may be starting is retried without waiting for its next sample.
const LAST_EAGER_DELAY: u64 = SECOND / 4;
const MAX_EAGER: usize = 16;
/// An interpreter that has run script code through this many attempts is not starting.
const ATTEMPTS_TO_WARN: u32 = 10;
const MAX_WARNINGS: usize = 64;
const SLOW_READING: u64 = SECOND / 10;
/// The first readings also search the interpreter's tables, which takes long on a busy host.
const FREE_SLOW_READINGS: u32 = 8;
const SWEEP_PERIOD: u64 = 2 * SECOND;

/// The interpreter in one process.
#[derive(Clone)]
pub struct Hosted {
    /// Shared only with its forks.
    pub interpreter: Arc<Interpreter>,
    pub code: Rc<Code>,
    /// From a run-time address to the file's own, wrapping.
    pub bias: u64,
    /// Whether the layout is known to fit this process.
    pub is_proven: bool,
    /// The process that it was forked from, which may outlive it.
    pub parent: Option<u32>,
    /// A process whose code takes long to read has to wait before more of it is.
    next_reading: u64,
    slow_readings: u32,
    /// For the readings that are not slow.
    patience: Patience,
    pub jvm: Jvm,
    /// Keeps its family's recipe in the store.
    recipe_hold: Option<Rc<()>>,
    attempts: u32,
    next_attempt: u64,
}

impl Hosted {
    /// Notes a file that a sample has hit. Returns whether it is an interpreter that is news.
    pub fn note(known: &mut Option<Self>, Opened { code, bias, .. }: &Opened) -> bool {
        let Some(interpreter) = &code.interpreter else { return false };
        // One that is loaded anew replaces the old. Of two languages in one process, the first stays.
        let is_news = known.as_ref().is_none_or(|known| {
            // V8 maps its builtins a second time.
            let is_in_place = known.bias == *bias || interpreter.language() == Language::JavaScript;
            known.interpreter.language() == interpreter.language()
                && !(Rc::ptr_eq(&known.code, code) && is_in_place)
        });
        if is_news {
            let (interpreter, code) = (Arc::new(interpreter.for_family()), Rc::clone(code));
            *known = Some(Self {
                interpreter,
                code,
                bias: *bias,
                is_proven: false,
                parent: None,
                next_reading: 0,
                slow_readings: 0,
                patience: Patience::default(),
                jvm: Jvm::Sought,
                recipe_hold: None,
                attempts: 0,
                next_attempt: 0,
            });
        }
        is_news
    }

    pub fn note_walk(&mut self) {
        (self.is_proven, self.attempts, self.next_attempt) = (true, 0, 0);
    }

    /// Says whether a sample of this time may try to attach, and if so makes the next one wait longer.
    pub fn begin_attempt(&mut self, time: u64, now: u64) -> bool {
        let is_due = time >= self.next_attempt;
        if is_due {
            self.next_attempt = now + (FIRST_DELAY << self.attempts.min(32)).min(LAST_DELAY);
            self.attempts += 1;
        }
        is_due
    }

    /// Reads code for a sample of this time, unless the process has made that too slow.
    pub fn read<T>(&mut self, time: u64, clock: Clock, read: impl FnOnce() -> T) -> Option<T> {
        let start = (time >= self.next_reading && self.patience.lasts_at(time)).then(|| clock.now())?;
        let (value, spent) = (read(), clock.now() - start);
        if spent > SLOW_READING {
            self.slow_readings += 1;
            self.next_reading = if self.slow_readings > FREE_SLOW_READINGS { start + 10 * spent } else { 0 };
        } else {
            self.patience.spend(start, start + spent);
        }
        Some(value)
    }

    pub fn is_builtin(&self, (code, address): &RawFrame) -> bool {
        Rc::ptr_eq(code, &self.code) && self.interpreter.is_builtin(*address)
    }

    pub fn for_child(&self, parent: u32) -> Self {
        Self { parent: Some(parent), attempts: 0, next_attempt: 0, ..self.clone() }
    }

    /// For Ruby, the run-time addresses of the code that calls what YJIT compiles.
    pub fn jit_caller(&self) -> Option<Range<u64>> {
        let code = self.interpreter.executable().code();
        let start = code.start.wrapping_sub(self.bias);
        (self.interpreter.language() == Language::Ruby)
            .then_some(start..start.checked_add(code.end - code.start)?)
    }

    pub fn attach_ahead(&self, pid: u32, key: u64, tables: &mut TableStore) {
        let (interpreter, memory) = (Arc::clone(&self.interpreter), LiveMemory { pid, tid: pid });
        let attempt = Attempt { interpreter, memory, bias: self.bias, thread_pointer: None, key };
        let _ = self.interpreter.has_layout() && attempt.make(tables).is_some() && attempt.prepare();
    }
}

#[derive(Clone)]
struct Attempt {
    interpreter: Arc<Interpreter>,
    memory: LiveMemory,
    bias: u64,
    thread_pointer: Option<u64>,
    key: u64,
}

impl Attempt {
    fn prepare(&self) -> bool {
        let Self { interpreter, memory, bias, .. } = self.clone();
        within_deadline(procfs::lane_of(memory.pid), move || Ok(interpreter.prepare(memory, bias)))
            .unwrap_or(false)
    }

    fn make(&self, tables: &mut TableStore) -> Option<Recipe> {
        let Self { interpreter, memory, thread_pointer, key, .. } = self.clone();
        let attach = move || interpreter.attach(memory, thread_pointer.or_else(|| memory.thread_pointer())?);
        let recipe = within_deadline(procfs::lane_of(memory.pid), move || Ok(attach())).ok().flatten();
        recipe.inspect(|&recipe| tables.insert_recipe(&Recipe { key, ..recipe }))
    }
}

#[derive(Default)]
pub struct Attacher {
    /// Each with when it is due, and the delay before that.
    eager: Vec<(Attempt, u64, u64)>,
    /// The keys of the recipes that serve one family, and end with it.
    families: HashMap<u64, Weak<()>>,
    next_sweep: u64,
}

impl Attacher {
    /// Lets the kernel side give the family's forks the same keys for the same code.
    pub fn share_names(&mut self, hosted: &mut Hosted, header: &SampleHeader, tables: &mut TableStore) {
        let present =
            tables.recipe_for(header).filter(|recipe| recipe.layout_id == hosted.interpreter.layout_id());
        if let Some(recipe) = present.and_then(|recipe| hosted.interpreter.family_recipe(recipe, hosted.bias))
        {
            tables.insert_recipe(&Recipe { key: header.lineage_key, ..recipe });
            self.hold(hosted, header.lineage_key);
        }
    }

    fn hold(&mut self, hosted: &mut Hosted, key: u64) {
        let known = self.families.entry(key).or_default();
        *known = Rc::downgrade(hosted.recipe_hold.insert(known.upgrade().unwrap_or_default()));
    }

    /// For a sample in the interpreter that came without script frames.
    pub fn attach(
        &mut self,
        hosted: &mut Hosted,
        header: &SampleHeader,
        is_in_eval: bool,
        now: u64,
        tables: &mut TableStore,
    ) {
        if header.time < hosted.next_attempt || !hosted.interpreter.has_layout() {
            return;
        }
        // A recipe that has worked fails for a moment while a page is copied, and as the VM is torn down.
        if hosted.is_proven && hosted.next_attempt == 0 && header.layout_id == hosted.interpreter.layout_id()
        {
            hosted.next_attempt = header.time + GRACE;
            return;
        }
        // Where the executable's recipe does not fit, this process and its forks get their own.
        let key = if header.script_outcome == SCRIPT_NO_INTERPRETER {
            header.executable_key
        } else {
            header.lineage_key
        };
        let (interpreter, memory) =
            (Arc::clone(&hosted.interpreter), LiveMemory { pid: header.pid, tid: header.tid });
        let attempt = Attempt {
            interpreter,
            memory,
            bias: hosted.bias,
            thread_pointer: Some(header.thread_pointer),
            key,
        };
        hosted.begin_attempt(header.time, now);
        if let Some(recipe) = attempt.make(tables) {
            hosted.is_proven = true;
            if key == header.lineage_key {
                self.hold(hosted, key);
                // So that the next process here need not wait, whatever the one that came first has left.
                tables.insert_recipe(&Recipe { key: header.service_key(), ..recipe });
            }
        } else if hosted.attempts == 1 && key == header.executable_key && self.eager.len() < MAX_EAGER {
            self.eager.push((attempt, now + FIRST_DELAY, FIRST_DELAY));
        } else if hosted.attempts > ATTEMPTS_TO_WARN
            && !hosted.is_proven
            && (is_in_eval || !hosted.interpreter.knows_eval_loop())
        {
            let (language, version) = (hosted.interpreter.language(), hosted.interpreter.version().into());
            warn_once(&Unsupported { language, version, problem: Unsupported::NOT_FOUND });
        }
    }

    /// For a program that has just started, so that its first sample finds a recipe.
    pub fn expect(&mut self, interpreter: Arc<Interpreter>, bias: u64, pid: u32, key: u64, now: u64) {
        if interpreter.has_layout()
            && self.eager.len() < MAX_EAGER
            && self.eager.iter().all(|(attempt, ..)| attempt.key != key)
        {
            let attempt = Attempt {
                interpreter,
                memory: LiveMemory { pid, tid: pid },
                bias,
                thread_pointer: None,
                key,
            };
            self.eager.push((attempt, now, FIRST_DELAY / 2));
        }
    }

    /// How long until a retry is due.
    pub fn patience(&self, now: u64) -> Duration {
        self.eager
            .iter()
            .map(|&(_, due, _)| Duration::from_nanos(due.saturating_sub(now)))
            .min()
            .unwrap_or(Duration::MAX)
    }

    pub fn retry(&mut self, now: u64, tables: &mut TableStore) {
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP_PERIOD;
            let ended = self.families.extract_if(|_, hold| hold.strong_count() == 0);
            ended.for_each(|(key, _)| tables.remove_recipe(key));
        }
        self.eager.retain_mut(|(attempt, due, delay)| {
            if now < *due {
                return true;
            }
            *delay *= 2;
            *due = now + *delay;
            let has_recipe = tables.recipe(attempt.key).is_some() || attempt.make(tables).is_some();
            !(has_recipe && attempt.prepare()) && *delay <= LAST_EAGER_DELAY
        });
    }
}

/// What the samples of this process will have as their `executable_key`.
pub fn executable_key(pid: u32) -> Option<u64> {
    let status =
        within_deadline(procfs::lane_of(pid), move || Ok(std::fs::metadata(format!("/proc/{pid}/exe"))?))
            .ok()?;
    Some(stacktap_ebpf::executable_key(status.ino(), status.size()))
}

/// Once for each language and version.
pub fn warn_once(unsupported: &Unsupported) {
    static WARNED: Mutex<Vec<(Language, String)>> = Mutex::new(Vec::new());
    let (mut warned, subject) = (
        WARNED.lock().unwrap_or_else(PoisonError::into_inner),
        (unsupported.language, unsupported.version.clone()),
    );
    if !warned.contains(&subject) && warned.len() < MAX_WARNINGS {
        tracing::warn!("{unsupported}");
        warned.push(subject);
    }
}
