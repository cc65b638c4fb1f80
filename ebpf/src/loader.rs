//! Sizes the maps for this host, loads the programs and starts sampling.

use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering;

use aya::maps::{Map, MapData, PerCpuArray};
use aya::programs::{PerfEvent, ProgramError, ProgramType, RawTracePoint};
use aya::sys::{BpfHelper, is_helper_supported};
use aya::{Ebpf, EbpfLoader, VerifierLogLevel};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use zerocopy::IntoBytes;

use crate::memory::SharedMemory;
use crate::shared::{Counters, EXCLUSION_BUCKETS, KNOWN_KEY_BUCKETS, MAX_PIDS, Settings};
use crate::store::SLAB_BYTES;
use crate::{CpuClocks, Error, KeySet, SampleRing, TableStore, host};

/// What a 32-bit position can address, less the position that means "none".
const MAX_SLABS: usize = (1 << (32 - crate::shared::SLAB_SHIFT)) - 1;

static OBJECT: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/sampler.bpf.o"));

#[derive(Clone, Debug)]
pub struct Options {
    /// Samples per second on each CPU.
    pub frequency: u32,
    pub kernel_stacks: bool,
    pub user_stacks: bool,
    /// Whether to walk the stacks of the interpreters that have a recipe.
    pub script_stacks: bool,
    /// Without targets, every process in the agent's PID namespace is sampled.
    pub targets: Option<Targets>,
    /// Younger processes are left out, unless they are targets.
    pub min_process_age: std::time::Duration,
    /// The most that the table store may grow to.
    pub table_bytes: usize,
    pub allow_unsafe_kernel: bool,
}

/// The processes to sample. Children that they start later are targets too.
#[derive(Clone, Debug, Default)]
pub struct Targets {
    pub pids: Vec<u32>,
    /// Adds each program that this process starts, from its first instruction.
    pub own_children: bool,
    /// Samples the other processes too, and only flags these.
    pub among_others: bool,
}

impl Options {
    pub fn period_nanos(&self) -> u64 {
        1_000_000_000 / u64::from(self.frequency.max(1))
    }
}

/// The running kernel side, in parts that can be borrowed one by one.
pub struct Kernel {
    pub samples: SampleRing,
    pub clocks: CpuClocks,
    pub tables: TableStore,
    /// The `process_key`s and `cgroup_key`s whose ticks are dropped before any work is done for them.
    pub exclusions: KeySet,
    /// The keys of the script code that the kernel side will not describe again.
    pub described: KeySet,
    pub control: Control,
}

/// Keeps the programs attached.
pub struct Control {
    counters: PerCpuArray<MapData, Counters>,
    _programs: Ebpf,
}

// SAFETY: the struct is three integers with no padding.
unsafe impl aya::Pod for Counters {}

impl Control {
    /// Totals since the start, over all CPUs.
    pub fn counters(&self) -> Counters {
        let mut total = Counters::default();
        for counters in self.counters.get(&0, 0).iter().flat_map(|cpus| cpus.iter()) {
            total.taken += counters.taken;
            total.ring_full += counters.ring_full;
            total.excluded += counters.excluded;
        }
        total
    }
}

pub fn load(options: &Options) -> Result<Kernel, Error> {
    host::check_capabilities()?;
    host::check_kernel(options.allow_unsafe_kernel || !options.user_stacks)?;
    host::check_btf()?;
    host::check_proc()?;
    lift_memlock_limit();

    let ring_bytes = ring_bytes(options.frequency);
    let namespace =
        std::fs::metadata("/proc/self/ns/pid").map_err(Error::io("identify the PID namespace"))?;
    let has_task_pt_regs = is_helper_supported(ProgramType::PerfEvent, BpfHelper::BPF_FUNC_task_pt_regs);
    let settings = Settings {
        wake_at_bytes: u64::from(ring_bytes) / 4,
        copy_limit_bytes: u64::from(ring_bytes) / 8 * 7,
        pid_namespace: namespace.ino() as u32,
        launcher_pid: std::process::id(),
        min_process_age: options.min_process_age.as_nanos() as u64,
        targets_only: options.targets.as_ref().is_some_and(|targets| !targets.among_others).into(),
        kernel_stacks: options.kernel_stacks.into(),
        user_stacks: options.user_stacks.into(),
        has_task_pt_regs: has_task_pt_regs.unwrap_or(false).into(),
        script_stacks: options.script_stacks.into(),
    };
    let mut ebpf = EbpfLoader::new()
        .override_global("settings", settings.as_bytes(), true)
        .map_max_entries("ring", ring_bytes)
        .map_max_entries("slabs", (options.table_bytes / SLAB_BYTES).clamp(1, MAX_SLABS) as u32)
        .map_max_entries("targets", if options.targets.is_some() { MAX_PIDS / 64 } else { 1 })
        .verifier_log_level(VerifierLogLevel::DEBUG | VerifierLogLevel::STATS)
        .load(OBJECT)
        .map_err(Error::aya("create the eBPF maps"))?;

    let tick: &mut PerfEvent = program(&mut ebpf, "on_tick")?;
    tick.load().map_err(Error::aya("load the eBPF sampler"))?;
    let tick = tick.fd().map_err(Error::aya("load the eBPF sampler"))?;
    let tick = tick.try_clone().map_err(Error::io("load the eBPF sampler"))?;
    if let Some(targets) = &options.targets {
        follow_targets(&mut ebpf, targets)?;
    }

    let slabs = typed_map(&mut ebpf, "slabs")?;
    let tables = TableStore::new(array(&ebpf, "directory"), slabs)?;
    let exclusions = KeySet::new(array(&ebpf, "exclusions"), EXCLUSION_BUCKETS)?;
    let described = KeySet::new(array(&ebpf, "known_keys"), KNOWN_KEY_BUCKETS)?;
    let samples = SampleRing::new(typed_map(&mut ebpf, "ring")?);
    let control = Control { counters: typed_map(&mut ebpf, "counters")?, _programs: ebpf };
    Ok(Kernel {
        samples,
        clocks: CpuClocks::start(tick, options.period_nanos())?,
        tables,
        exclusions,
        described,
        control,
    })
}

/// Room for about a second of samples that each bring one piece of stack.
fn ring_bytes(frequency: u32) -> u32 {
    let cpus = aya::util::online_cpus().map_or(1, |cpus| cpus.len()) as u64;
    (cpus * u64::from(frequency) * 2048).next_power_of_two().clamp(1 << 20, 16 << 20) as u32
}

/// Linux 5.10 charges maps to this limit. Later kernels do not, so failure is no error.
fn lift_memlock_limit() {
    if host::KernelVersion::running().is_some_and(|version| version < host::KernelVersion(5, 11, 0)) {
        let maximum = getrlimit(Resource::Memlock).maximum;
        let _ = setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None })
            .or_else(|_| setrlimit(Resource::Memlock, Rlimit { current: maximum, maximum }));
    }
}

fn follow_targets(ebpf: &mut Ebpf, targets: &Targets) -> Result<(), Error> {
    let bits = SharedMemory::map(array(ebpf, "targets").fd(), MAX_PIDS as usize / 8)
        .map_err(Error::io("map the list of targets"))?;
    for &pid in &targets.pids {
        if let Some(word) = bits.atomics().get(pid as usize / 64) {
            word.fetch_or(1 << (pid % 64), Ordering::Relaxed);
        }
    }
    let exec = targets.own_children.then_some(("on_exec", "sched_process_exec"));
    for (name, tracepoint) in [("on_fork", "sched_process_fork")].into_iter().chain(exec) {
        let hook: &mut RawTracePoint = program(ebpf, name)?;
        hook.load().and_then(|()| hook.attach(tracepoint)).map_err(Error::aya("follow new processes"))?;
    }
    Ok(())
}

fn program<'a, P>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut P, Error>
where
    &'a mut P: TryFrom<&'a mut aya::programs::Program, Error = ProgramError>,
{
    let program = ebpf.program_mut(name).expect("the embedded object has this program");
    program.try_into().map_err(Error::aya("find an eBPF program"))
}

fn typed_map<M: TryFrom<Map, Error = aya::maps::MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<M, Error> {
    let map = ebpf.take_map(name).expect("the embedded object has this map");
    map.try_into().map_err(Error::aya("open an eBPF map"))
}

fn array<'a>(ebpf: &'a Ebpf, name: &str) -> &'a MapData {
    match ebpf.map(name) {
        Some(Map::Array(array)) => array,
        _ => unreachable!("the embedded object has this array"),
    }
}
