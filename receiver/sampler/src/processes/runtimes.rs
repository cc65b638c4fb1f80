//! The copies of runtimes that one process has.

use std::hash::{BuildHasher, RandomState};
use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use stacktap_binary::IS_ARM64;
use stacktap_ebpf::ConfigKeys;
use stacktap_ebpf::abi::{PROBED_LAYOUT_ID, ScriptResult, WalkConfig};
use stacktap_host::Host;
use stacktap_runtimes::{GeneratedCode, Instance, Language, RuntimeFile, Unwinder};

use super::address_space::AddressSpace;
use super::frame_pointers::FramePointers;
use crate::SECOND;
use crate::common::{Backoff, TimeBudget};
use crate::files::{Code, Opened, RawFrame};

/// More than the kernel side walks, so that the others' frames are known to be missing.
const MAX_INSTANCES: usize = 8;
const ATTEMPTS: Backoff = Backoff(SECOND / 1000, 60 * SECOND);
const SLOW_READING: u64 = SECOND / 10;
/// The first readings also search the runtime's tables, which takes long on a busy host.
const FREE_SLOW_READINGS: u32 = 8;

#[derive(Clone, Default)]
pub struct Runtimes {
    /// In the order in which they were found.
    pub instances: Vec<RuntimeInstance>,
    /// Under which the kernel side has sought its configurations, as of its last sample.
    pub keys: ConfigKeys,
    /// The process that it was forked from, which may outlive it.
    pub parent: Option<u32>,
    pub budget: ReadBudget,
    pub frame_pointers: FramePointers,
    /// Whether its present files have been searched for runtimes by their names.
    pub has_searched: bool,
}

/// One copy of a runtime.
#[derive(Clone)]
pub struct RuntimeInstance {
    pub language: &'static Language,
    /// Shared only with the process's forks.
    pub instance: Arc<dyn Instance>,
    pub code: Rc<Code>,
    /// From a run-time address to the file's own, wrapping. `None` if the file is mapped in several places.
    bias: Option<u64>,
    /// An address at which the file was mapped.
    seen_at: u64,
    /// Of the instance's template, or another if an earlier copy has that. 0 without a template.
    template_id: u32,
    /// What attaching to this process, or to its parent, has given.
    pub config: Option<Rc<WalkConfig>>,
    /// Whether the layout is known to fit this process.
    pub is_proven: bool,
    /// It has turned out to be of a version that cannot be walked.
    pub is_unsupported: bool,
    pub attempts: u32,
    pub next_attempt: u64,
}

/// Bounds the time that reading one process's code may take.
#[derive(Clone, Copy, Default)]
pub struct ReadBudget {
    /// A process whose code takes long to read has to wait before more of it is.
    next_reading: u64,
    slow_readings: u32,
    /// For the readings that are not slow.
    time: TimeBudget,
}

impl Runtimes {
    /// Notes a file that is mapped at `address`. Returns true if it holds a runtime that this process was not
    /// yet known to run.
    pub fn note_file(&mut self, opened: &Opened, address: u64, space: &AddressSpace) -> bool {
        let mut has_added = false;
        for file in &opened.code.runtimes {
            let is_known = |known: &RuntimeInstance| known.language == file.language && known.is_in(opened);
            if !self.instances.iter().any(is_known) {
                has_added |= self.add(file, opened, address, space);
            }
        }
        has_added
    }

    fn add(&mut self, file: &RuntimeFile, opened: &Opened, address: u64, space: &AddressSpace) -> bool {
        // Nothing reports that a library was unloaded, but another may have taken its place.
        self.instances.retain(|known| {
            let file = space.find(known.seen_at).and_then(|region| region.file.as_ref());
            file.is_some_and(|file| file.opened.borrow().as_ref().is_some_and(|opened| known.is_in(opened)))
        });
        if self.instances.len() == MAX_INSTANCES {
            return false;
        }
        let instance = file.image.instantiate(opened.bias);
        // Ids are odd, so that none is `PROBED_LAYOUT_ID` or 0.
        let ids =
            |first: &WalkConfig| std::iter::successors(Some(first.layout_id), |id| Some(id.wrapping_add(2)));
        let is_free = |id: &u32| self.instances.iter().all(|known| known.template_id != *id);
        let template_id = instance.template().and_then(|template| ids(template).find(is_free)).unwrap_or(0);
        self.instances.push(RuntimeInstance {
            language: file.language,
            instance,
            code: Rc::clone(&opened.code),
            bias: (!file.image.is_mapped_twice()).then_some(opened.bias),
            seen_at: address,
            template_id,
            config: None,
            is_proven: false,
            is_unsupported: false,
            attempts: 0,
            next_attempt: 0,
        });
        true
    }

    pub fn for_child(&self, parent: u32) -> Self {
        let inherit =
            |known: &RuntimeInstance| RuntimeInstance { attempts: 0, next_attempt: 0, ..known.clone() };
        let instances = self.instances.iter().map(inherit).collect();
        Self { instances, parent: Some(parent), has_searched: !self.instances.is_empty(), ..*self }
    }

    /// If so, a suggested configuration may be that of any of them.
    pub fn has_copies_of(&self, language: &Language) -> bool {
        self.instances.iter().filter(|known| known.language == language).count() > 1
    }

    /// Those that step through the code that they generate.
    pub fn unwinders(&self) -> impl Iterator<Item = &Unwinder> {
        self.instances.iter().filter_map(RuntimeInstance::unwinder)
    }

    /// The one for anonymous code of this kind that no runtime has claimed by its addresses.
    pub fn unwinder_of_anonymous(&self, is_shared: bool) -> Option<&Unwinder> {
        self.instances.iter().find_map(|known| match known.instance.generated_code() {
            GeneratedCode::Unwinder(unwinder) if unwinder.addresses.is_none() => Some(unwinder),
            GeneratedCode::Shared(unwinder) if is_shared => Some(unwinder),
            _ => None,
        })
    }

    /// The one for the code of files that are no executables, such as a runtime's own images.
    pub fn unwinder_of_opaque_files(&self) -> Option<&Unwinder> {
        self.unwinder_of_anonymous(false).filter(|unwinder| unwinder.config.is_some())
    }

    /// Whether some anonymous code may belong to a runtime that has yet to say where its code is.
    pub fn has_unknown_code(&self) -> bool {
        self.instances.iter().any(RuntimeInstance::has_unknown_code)
    }

    /// Whether its anonymous code is unwound by its instructions, which only user space can do.
    pub fn infers_generated_code(&self) -> bool {
        let is_ordinary = |known: &RuntimeInstance| {
            matches!(known.instance.generated_code(), GeneratedCode::Ordinary | GeneratedCode::Shared(_))
        };
        !IS_ARM64 && !self.frame_pointers.are_kept() && self.instances.iter().all(is_ordinary)
    }

    /// The index of the instance that the kernel side has walked for this entry of a sample's `scripts`.
    pub fn walked_for(&self, result: &ScriptResult, probed: Option<&Language>) -> Option<usize> {
        self.instances.iter().position(|known| match result.layout_id {
            0 => false,
            PROBED_LAYOUT_ID => Some(known.language) == probed,
            id => known.layout_id() == id,
        })
    }
}

impl RuntimeInstance {
    fn is_in(&self, opened: &Opened) -> bool {
        Rc::ptr_eq(&self.code, &opened.code) && self.bias.is_none_or(|bias| bias == opened.bias)
    }

    /// Whether a native frame with this run-time address is in this copy's file.
    pub fn holds(&self, (code, in_file): &RawFrame, address: u64) -> bool {
        Rc::ptr_eq(&self.code, code) && self.bias.is_none_or(|bias| address.wrapping_add(bias) == *in_file)
    }

    /// What a sample has among its `scripts` if it was walked as this instance's. 0 if none can be.
    pub fn layout_id(&self) -> u32 {
        let of_unwinder = || Some(self.unwinder()?.config.as_ref()?.layout_id);
        if self.template_id != 0 { self.template_id } else { of_unwinder().unwrap_or(0) }
    }

    /// What the instance takes over from `found`, with this copy's id.
    pub fn adopt(&self, found: &WalkConfig) -> Option<WalkConfig> {
        Some(WalkConfig { layout_id: self.template_id, ..self.instance.adopt(found)? })
    }

    fn unwinder(&self) -> Option<&Unwinder> {
        if let GeneratedCode::Unwinder(unwinder) = self.instance.generated_code() {
            Some(unwinder)
        } else {
            None
        }
    }

    pub fn has_unknown_code(&self) -> bool {
        !self.is_unsupported && matches!(self.instance.generated_code(), GeneratedCode::Unknown)
    }

    /// For a sample that has its script frames.
    pub fn note_walk(&mut self) {
        (self.is_proven, self.attempts, self.next_attempt) = (true, 0, 0);
    }

    /// Says whether a sample of this time may try to attach, and if so makes the next one wait longer.
    pub fn begin_attempt(&mut self, time: u64, now: u64) -> bool {
        let is_due = time >= self.next_attempt;
        if is_due {
            self.next_attempt = now + ATTEMPTS.delay(self.attempts);
            self.attempts += 1;
        }
        is_due
    }
}

/// The key of the set that holds an unwinder's configuration. No process can choose another's.
pub fn unwinder_key(config: &WalkConfig) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    HASHER.hash_one(config) | 1
}

impl ReadBudget {
    /// Reads code for a sample of this time, unless the process has made that too slow.
    pub fn spend<T>(&mut self, host: Host, time: u64, read: impl FnOnce() -> T) -> Option<T> {
        let start = (time >= self.next_reading && self.time.lasts_at(time)).then(|| host.now())?;
        let (value, spent) = (read(), host.now() - start);
        if spent > SLOW_READING {
            self.slow_readings += 1;
            self.next_reading = if self.slow_readings > FREE_SLOW_READINGS { start + 10 * spent } else { 0 };
        } else {
            self.time.spend(start, start + spent);
        }
        Some(value)
    }
}
