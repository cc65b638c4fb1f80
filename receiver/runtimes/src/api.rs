//! What a language implements.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::Range;
use std::sync::Arc;

use stacktap_binary::{Executable, Symbol};
use stacktap_ebpf::Description;
use stacktap_ebpf::abi::WalkConfig;
use stacktap_host::ProcessMemory;
use stacktap_model::{FrameKind, Wait};

use crate::tasks::TaskReader;
use crate::waits::Waiting;
use crate::{Context, Finding, Named, Options, Placement, Stacks};

/// What is known of a language before any file has been opened.
pub struct Language {
    /// Its key under `runtimes` in a configuration, in the flag `--no-KEY`, and in the marks of truncated stacks.
    pub key: &'static str,
    /// As a sentence has it.
    pub name: &'static str,
    pub frame_kind: FrameKind,
    /// A symbol that only a file with this runtime defines.
    pub marker: &'static str,
    /// Whether a file's name, without its folder and without `lib`, suggests this runtime. That only saves
    /// waiting for a sample to hit the file.
    pub is_likely_name: fn(&[u8]) -> bool,
    /// Whether a native function of the runtime only runs script code or passes a call on.
    pub is_internal: fn(&str) -> bool,
    /// How the names begin of the runtime's other files that have such functions.
    pub internal_modules: &'static [&'static str],
    /// Whether a perf map names the generated code of its processes. Otherwise the runtime does.
    pub reads_perf_maps: bool,
    /// How the path begins of a file that only lets the runtime map its generated code twice.
    pub code_file: Option<&'static [u8]>,
    pub call_probes: Option<CallProbes>,
    pub own_heap: Option<OwnHeap>,
    /// What a stack with its frames waits for. `None` leaves that to the native frames and the system call.
    pub wait: fn(&Waiting<'_>) -> Option<Wait>,
    pub start: fn(&Options) -> Box<dyn Runtime>,
}

/// Static probes at the start and the end of each call, whose first arguments are the function's file and
/// name. They give stacks for a version whose layout is unknown, at the cost of a trap for each call.
pub struct CallProbes {
    /// The runtime's `WALKER_…`, whose walk the probes replace.
    pub walker: u32,
    pub provider: &'static str,
    pub entry: &'static str,
    pub exit: &'static str,
    /// For a file whose entry probe is reached only while the semaphore of another probe is raised: that
    /// probe, and a function that is hardly ever called, where it can be raised for free.
    pub guard: fn(&Executable) -> Option<(&'static str, &'static str)>,
}

/// Memory that a runtime hands out without calling `malloc`.
pub struct OwnHeap {
    /// What lies there, as a sentence has it.
    pub contents: &'static str,
    /// The variable and the value with which the runtime uses `malloc` for that too.
    pub switch: Option<(&'static str, &'static str)>,
    /// The symbols of the functions that are told when a thread gets more of it. See `AllocatorProbe::Refill`.
    pub refills: &'static [&'static str],
    /// The function that frees every object before the process exits.
    pub shutdown: Option<&'static str>,
}

impl OwnHeap {
    pub(crate) const fn of(contents: &'static str) -> Self {
        Self { contents, switch: None, refills: &[], shutdown: None }
    }
}

/// A kind of runtime, with what it keeps for all processes.
pub trait Runtime {
    /// For a file that defines the language's marker.
    fn recognise(&self, file: &Arc<Executable>, marker: Symbol) -> Result<Box<dyn Image>, Unsupported>;

    /// Frees what has not been used for a while. It is called every few seconds.
    fn sweep(&self, _now: u64) {}
}

/// A file that holds a runtime. It serves every process that maps the file.
pub trait Image {
    /// `bias` leads from the process's addresses in the file to the file's own, wrapping.
    ///
    /// What one process says must not choose the names of another. So an instance may start only with what
    /// the file says, and with suggestions that its process has to bear out.
    fn instantiate(&self, bias: u64) -> Arc<dyn Instance>;

    /// Whether a second mapping of the file belongs to the same copy of the runtime.
    fn is_mapped_twice(&self) -> bool {
        false
    }
}

/// One copy of a runtime in one process and its forks. A process may have several.
///
/// The methods that take a [`ProcessMemory`] run on a helper thread. The sampler keeps their deadlines,
/// their retries and their budget of time.
pub trait Instance: Send + Sync {
    /// For the warning that [`Self::attach`] keeps failing.
    fn version(&self) -> &str {
        ""
    }

    /// The configuration that [`Self::attach`] completes. `None` if the runtime is not walked by one.
    fn template(&self) -> Option<&WalkConfig> {
        None
    }

    /// Checks the template against a live thread. `None` if that has no state in the runtime, or none yet.
    /// Without a thread pointer, the first thread's is sought.
    fn attach(&self, _memory: ProcessMemory, _thread_pointer: Option<u64>) -> Option<WalkConfig> {
        self.template().copied()
    }

    /// The configuration for this process, from one that was found in any process of its executable.
    fn adopt(&self, found: &WalkConfig) -> Option<WalkConfig> {
        Some(WalkConfig { paths: found.paths, ..*self.template()? })
    }

    /// Whether it runs for a good while before [`Self::attach`] can work, and so is worth trying often.
    fn starts_slowly(&self) -> bool {
        false
    }

    /// Learns what naming will need, which takes longer than a short process may have left. False if the
    /// runtime has not got that far.
    fn prepare(&self, _memory: ProcessMemory) -> bool {
        true
    }

    /// `config` with what only this process and its forks have borne out, if the kernel side can use that.
    fn family_config(&self, _config: &WalkConfig) -> Option<WalkConfig> {
        None
    }

    fn generated_code(&self) -> GeneratedCode<'_> {
        GeneratedCode::Ordinary
    }

    /// Tries to find out what is [`GeneratedCode::Unknown`]. It stays so while the runtime is starting.
    fn locate_code(&self, _memory: ProcessMemory) -> Result<(), Unsupported> {
        Ok(())
    }

    /// Whether [`Self::name`] is not worth trying with the description alone.
    fn needs_process(&self, _description: &Description) -> bool {
        false
    }

    /// Decodes the memory that the kernel side has sent for new code. What that lacks may be read from
    /// `processes`: the sampled one and then its parent, or none.
    fn name(&self, description: &Description, processes: &[ProcessMemory]) -> Option<Named>;

    /// Whether code that cannot be named now may have been moving, and so is worth another description.
    fn moves_code(&self) -> bool {
        false
    }

    /// Whether a thread that sleeps on this futex waits for the runtime's global lock.
    fn is_global_lock(&self, _futex: u64) -> bool {
        false
    }

    /// For a runtime whose suspended tasks have no thread.
    fn tasks(&self, _options: &Options) -> Result<Option<Box<dyn TaskReader>>, String> {
        Ok(None)
    }

    /// Turns walked frames into shown ones, and says where they go among the native frames. It is called for
    /// every sample of the process, also for one whose script frames were not walked.
    fn place(&self, stacks: &Stacks<'_>, context: &mut dyn Context, out: &mut Placement) -> Finding;
}

/// How to step through the code that a runtime generates.
pub enum GeneratedCode<'a> {
    /// It calls and returns as compiled C does, so its rules can be inferred from its instructions.
    Ordinary,
    KeepsFramePointers,
    /// Until [`Instance::locate_code`] has found it.
    Unknown,
    Unwinder(&'a Unwinder),
    /// It lies in anonymous memory that forks share. The process's other generated code is ordinary.
    Shared(&'a Unwinder),
}

/// Has the `unwind` hook of a walker step through generated code.
pub struct Unwinder {
    pub walker: u32,
    /// `None` for all code that no file backs and, if it has a configuration, that of files which are no executables.
    pub addresses: Option<Range<u64>>,
    /// The hook finds this loaded. Without one it finds the two operands in its mapping, and may read only
    /// the stack.
    pub config: Option<WalkConfig>,
    pub operands: (u64, u32),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{runtime} {version} {problem}, so it has only native frames")]
pub struct Unsupported {
    pub runtime: &'static str,
    pub version: String,
    pub problem: &'static str,
}

impl Unsupported {
    pub(crate) const UNKNOWN: &str = "is not a version that stacktap knows";
    pub const NOT_FOUND: &str = "has threads that cannot be read or are laid out unusually";
    pub(crate) const OTHER_LAYOUT: &str = "is not laid out as that version usually is";
}

impl PartialEq for Language {
    fn eq(&self, other: &Self) -> bool {
        self.key == other.key
    }
}

impl Eq for Language {}

impl Hash for Language {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.key.hash(hasher);
    }
}

impl fmt::Debug for Language {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(self.key)
    }
}
