//! Sizes the maps for this host, loads the programs and starts sampling.

use std::mem::offset_of;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicU64, Ordering};

use aya::maps::{Map, MapData, PerCpuArray};
use aya::programs::ProgramType;
use aya::sys::{BpfHelper, is_helper_supported};
use aya::{Ebpf, EbpfLoader, VerifierLogLevel};
use perf_event_open_sys::bindings::PERF_TYPE_HARDWARE;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use zerocopy::{FromBytes, IntoBytes};

use crate::abi::{
    self, Counters, EXCLUSION_BUCKETS, EventSettings, KNOWN_KEY_BUCKETS, MAX_PIDS, Settings, Switches,
};
use crate::kernel_code::KernelCode;
use crate::limits::{self, Brake, CountedMaps};
use crate::programs::{Attached, Programs};
use crate::shared_memory::SharedMemory;
use crate::store::SLAB_BYTES;
use crate::targets::Targets;
use crate::{
    CpuClocks, Error, EventOptions, EventSource, KeySet, Losses, MemoryOptions, MemoryTables, SampleRing,
    TableStore, UserProbes, Visit, host,
};

/// What a 32-bit position can address, less the position that means "none".
const MAX_SLABS: usize = (1 << (32 - crate::abi::SLAB_SHIFT)) - 1;

const SECOND: u64 = 1_000_000_000;
/// An event may run ahead of its rate limit by this much.
const BURST_NANOS: u64 = 20 * SECOND;
/// Blocks this long are always sampled, also at a frequency whose period is longer.
const MAX_BLOCK_UNIT_NANOS: u64 = SECOND / 100;

/// A timer is hardly ever this late, so at a longer period it skips no ticks.
const MAX_OVERRUN_PERIOD_NANOS: u64 = SECOND / 200;

pub(crate) static FOR_TICKS: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/ticks.bpf.o"));
pub(crate) static FOR_EVENTS: &[u8] = aya::include_bytes_aligned!(concat!(env!("OUT_DIR"), "/events.bpf.o"));

#[derive(Clone, Debug)]
pub struct Options {
    /// Samples per second on each CPU.
    pub frequency: u32,
    /// At most `MAX_EVENTS`, each once.
    pub events: Vec<EventOptions>,
    pub kernel_stacks: bool,
    pub user_stacks: bool,
    /// Whether to walk the stacks of the interpreters that have a walk configuration.
    pub script_stacks: bool,
    /// The walker of the runtime whose stacks are also to be kept from probes on its calls.
    pub probed_walker: Option<u32>,
    /// Without targets, every process in the agent's PID namespace is sampled.
    pub targets: Option<Targets>,
    /// Younger processes are left out, unless they are targets.
    pub min_process_age: std::time::Duration,
    /// The most that the table store may grow to.
    pub table_bytes: usize,
    /// Whether the programs time themselves, and obey the [`Brake`].
    pub has_cpu_limit: bool,
    /// Whether to copy the labels of goroutines and the attributes of a thread context.
    pub wants_labels: bool,
    pub allow_unsafe_kernel: bool,
    pub memory: MemoryOptions,
}

impl Options {
    pub fn period_nanos(&self) -> u64 {
        1_000_000_000 / u64::from(self.frequency.max(1))
    }

    /// Whether a process may be sampled before it has run for long, and then in a burst.
    pub fn needs_early_notice(&self) -> bool {
        self.probed_walker.is_some() || self.events.iter().any(|event| event.source != EventSource::Cpu)
    }

    /// A block of so many nanoseconds is always sampled.
    pub fn block_unit(&self, event: &EventOptions) -> u64 {
        event.every.unwrap_or(1) * self.period_nanos().min(MAX_BLOCK_UNIT_NANOS)
    }

    fn event_settings(&self, event: &EventOptions) -> EventSettings {
        let every = event.every.unwrap_or(1);
        let (kind, unit) = match event.source {
            EventSource::Cpu => (abi::EVENT_TICK, every),
            EventSource::OffCpu | EventSource::Await => (abi::EVENT_OFF_CPU, self.block_unit(event)),
            // The hardware does the counting.
            EventSource::Perf { kind: PERF_TYPE_HARDWARE, .. } => (abi::EVENT_COUNTER, 1),
            EventSource::Perf { .. } => (abi::EVENT_COUNTER, every),
            EventSource::Tracepoint { .. } | EventSource::Kprobe { .. } => (abi::EVENT_KERNEL_PROBE, every),
            EventSource::Uprobe { .. } | EventSource::Usdt { .. } => (abi::EVENT_USER_PROBE, every),
            EventSource::Alloc | EventSource::Heap | EventSource::Resident => {
                (abi::EVENT_MEMORY, self.memory_unit(event))
            }
        };
        let cost_nanos =
            if kind == abi::EVENT_TICK { 0 } else { SECOND / u64::from(event.rate_limit.max(1)) };
        EventSettings { unit, cost_nanos, burst_nanos: BURST_NANOS, kind: kind.into() }
    }

    /// The clock's period, if our programs may make the kernel skip ticks. Else 0.
    fn timed_period(&self) -> u64 {
        let has_ticks = self.events.iter().any(|event| event.source == EventSource::Cpu);
        let may_skip = self.events.len() > 1 || self.period_nanos() <= MAX_OVERRUN_PERIOD_NANOS;
        if has_ticks && may_skip { self.period_nanos() } else { 0 }
    }

    /// Room for about a second of samples that each bring one piece of stack.
    fn ring_bytes(&self) -> u32 {
        let cpus = aya::util::online_cpus().map_or(1, |cpus| cpus.len()) as u64;
        let others = self.events.iter().filter(|event| event.source != EventSource::Cpu);
        let bursts = others
            .map(|event| u64::from(event.rate_limit) * 2048)
            .max()
            .map_or(0, |bytes| bytes.clamp(8 << 20, 64 << 20));
        (cpus * u64::from(self.frequency) * 2048).clamp(1 << 20, 16 << 20).max(bursts).next_power_of_two()
            as u32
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
    pub losses: Losses,
    pub user_probes: UserProbes,
    pub memory: MemoryTables,
    pub control: Control,
}

/// Keeps the programs attached.
pub struct Control {
    counters: PerCpuArray<MapData, Counters>,
    switches: SharedMemory,
    /// A bit for each PID, if only those are sampled.
    targets: Option<SharedMemory>,
    attached: Attached,
    kernel_code: KernelCode,
    pub brake: Brake,
    _maps: CountedMaps,
}

// SAFETY: the struct is integers with no padding.
unsafe impl aya::Pod for Counters {}

impl Control {
    /// Totals since the start, over all CPUs.
    pub fn counters(&self) -> Counters {
        let mut total = Counters::default();
        for counters in self.counters.get(&0, 0).iter().flat_map(|cpus| cpus.iter()) {
            let sums = <[u64]>::mut_from_bytes(total.as_mut_bytes()).into_iter().flatten();
            sums.zip(<[u64]>::ref_from_bytes(counters.as_bytes()).unwrap_or_default())
                .for_each(|(sum, count)| *sum += count);
        }
        total
    }

    /// False for a process that is not sampled because others were named.
    pub fn may_sample(&self, pid: u32) -> bool {
        let is_set = |word: &AtomicU64| word.load(Ordering::Relaxed) >> (pid % 64) & 1 != 0;
        self.targets.as_ref().is_none_or(|bits| bits.atomics().get(pid as usize / 64).is_some_and(is_set))
    }

    /// Has the ring bring the symbols of all the eBPF code that is loaded.
    pub fn list_kernel_code(&self) -> std::io::Result<()> {
        self.kernel_code.list()
    }

    fn set_switch(&self, offset: usize, value: u64) {
        self.switches.atomics()[offset / 8].store(value, Ordering::SeqCst);
    }

    /// Has the ring bring a sample of each thread that has been off a CPU since before the interval's end.
    pub fn visit_blocked_threads(&self, end: u64) -> Option<Visit> {
        self.set_switch(offset_of!(Switches, visiting_for), end);
        self.attached.blocked_threads.as_ref()?.begin().ok()
    }

    /// Blocks that have spanned this moment count only from it.
    pub fn note_booked_until(&self, end: u64) {
        self.set_switch(offset_of!(Switches, booked_until), end);
    }

    /// Has the ring bring a sample without a stack, for each process that `await` may read.
    pub fn visit_processes(&self) -> Option<Visit> {
        self.attached.processes.as_ref()?.begin().ok()
    }

    /// Whether no new program and no unknown code has come since the last call. If so, the next wakes the reader.
    pub fn may_doze(&self) -> bool {
        let [polls, has_news, dozes] =
            [abi::READER_POLLS, abi::READER_HAS_NEWS, abi::READER_DOZES].map(u64::from);
        let state = &self.switches.atomics()[offset_of!(Switches, reader) / 8];
        let next = |state| Some(if state == has_news { polls } else { dozes });
        state.fetch_update(Ordering::SeqCst, Ordering::SeqCst, next) != Ok(has_news)
    }

    /// Ends the events other than the CPU clock and `off_cpu`.
    pub fn stop(&self) {
        self.set_switch(offset_of!(Switches, is_stopped), 1);
    }
}

pub fn load(options: &Options) -> Result<Kernel, Error> {
    let has_only_ticks =
        !options.needs_early_notice() && options.events.iter().all(|event| event.every.is_none());
    load_object(options, if has_only_ticks { FOR_TICKS } else { FOR_EVENTS })
}

/// `object` must have been compiled from `c/programs`.
pub fn load_object(options: &Options, object: &[u8]) -> Result<Kernel, Error> {
    host::check_capabilities()?;
    host::check_kernel(options.allow_unsafe_kernel || !options.user_stacks)?;
    host::check_btf()?;
    host::check_proc()?;
    lift_memlock_limit();

    let ring_bytes = options.ring_bytes().min(limits::max_ring_bytes());
    let namespace =
        std::fs::metadata("/proc/self/ns/pid").map_err(Error::io("identify the PID namespace"))?;
    let has_task_pt_regs = is_helper_supported(ProgramType::PerfEvent, BpfHelper::BPF_FUNC_task_pt_regs);
    let off_cpu = options.index_of(&EventSource::OffCpu);
    let [off_cpu_event, await_event, alloc_event, heap_event, resident_event] = [
        EventSource::OffCpu,
        EventSource::Await,
        EventSource::Alloc,
        EventSource::Heap,
        EventSource::Resident,
    ]
    .map(|source| options.index_of(&source).unwrap_or(abi::NO_EVENT as usize) as u8);
    let settings = Settings {
        thin_at_bytes: u64::from(ring_bytes) / 16 * 15,
        lose_at_bytes: u64::from(ring_bytes) / 32 * 31,
        timed_period: options.timed_period(),
        copy_burst_bytes: u64::from(ring_bytes).max(4 << 20),
        has_cpu_limit: options.has_cpu_limit.into(),
        probed_walker: options.probed_walker.unwrap_or(0) as u8,
        wake_on_exec: options.needs_early_notice().into(),
        wants_labels: options.wants_labels.into(),
        off_cpu_event,
        await_event,
        alloc_event,
        heap_event,
        resident_event,
        keeps_ended: options.memory.is_recording.into(),
        padding: 0,
        live_entries: options.live_entries().into(),
        page_stratum_shift: options.page_stratum_shift(),
        events: std::array::from_fn(|index| {
            options.events.get(index).map(|event| options.event_settings(event)).unwrap_or_default()
        }),
        wake_at_bytes: u64::from(ring_bytes) / 4,
        copy_limit_bytes: u64::from(ring_bytes) / 8 * 7,
        code_address_mask: crate::stack_copy::stacktap_code_address_mask(),
        page_bytes: rustix::param::page_size() as u64,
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
        .map_max_entries("blocks", off_cpu.map_or(1, |_| abi::MAX_BLOCKED_THREADS))
        .map_max_entries(
            "probed_stacks",
            if options.probed_walker.is_some() { abi::MAX_PROBED_THREADS } else { 1 },
        )
        .map_max_entries("probed_processes", if options.has_user_probes() { abi::MAX_USER_PROBES } else { 1 })
        .map_max_entries("live", options.live_entries())
        .map_max_entries("live_records", options.live_entries().min(abi::LIVE_RECORDS_AT_ONCE))
        .map_max_entries("go_heaps", if options.reads_go_heaps() { abi::MAX_GO_HEAPS } else { 1 })
        .map_max_entries(
            "allocating_threads",
            if options.memory.traps_malloc { abi::MAX_ALLOCATING_THREADS } else { 1 },
        )
        .verifier_log_level(VerifierLogLevel::DEBUG | VerifierLogLevel::STATS)
        .load(object)
        .map_err(Error::aya("create the eBPF maps"))?;

    let (_maps, brake) = (CountedMaps::new(&ebpf, ring_bytes), Brake::new(array(&ebpf, "slowdowns"))?);
    let map_targets = |_| SharedMemory::map(array(&ebpf, "targets").fd(), MAX_PIDS as usize / 8);
    let targets = options
        .targets
        .as_ref()
        .map(map_targets)
        .transpose()
        .map_err(Error::io("map the list of targets"))?;
    let named = options.targets.as_ref().zip(targets.as_ref());
    named.inspect(|(named, bits)| named.mark(bits.atomics()));
    let switches = SharedMemory::map(array(&ebpf, "switch_board").fd(), size_of::<Switches>())
        .map_err(Error::io("map the switches"))?;
    let blocks_since = &switches.atomics()[offset_of!(Switches, blocks_since) / 8];
    let Programs { attached, tick, counters, mut user_probes, memory } =
        Programs::load(&mut ebpf, options, || {
            blocks_since.store(stacktap_host::live().now(), Ordering::SeqCst)
        })?;
    named
        .filter(|(named, _)| named.with_descendants)
        .inspect(|(named, bits)| named.mark_descendants(bits.atomics()));
    user_probes.call_sites =
        options.probed_walker.is_some().then(|| typed_map(&mut ebpf, "probe_sites")).transpose()?;
    user_probes.watch = options.has_user_probes().then(|| crate::ProcessWatch::new(&mut ebpf)).transpose()?;

    let slabs = typed_map(&mut ebpf, "slabs")?;
    let tables = TableStore::new(array(&ebpf, "directory"), slabs)?;
    let exclusions = KeySet::new(array(&ebpf, "exclusions"), EXCLUSION_BUCKETS)?;
    let described = KeySet::new(array(&ebpf, "known_keys"), KNOWN_KEY_BUCKETS)?;
    let samples = SampleRing::new(typed_map(&mut ebpf, "ring")?);
    let targets = targets.filter(|_| settings.targets_only != 0);
    let losses = Losses::new(typed_map(&mut ebpf, "losses")?, array(&ebpf, "loss_board"))?;
    let clocks = CpuClocks::start(tick, counters, options.period_nanos())?;
    let (counters, kernel_code) = (typed_map(&mut ebpf, "counters")?, KernelCode::load(&mut ebpf)?);
    kernel_code.list().map_err(Error::io("list the eBPF code that is loaded"))?;
    let control = Control { counters, switches, targets, attached, kernel_code, brake, _maps };
    Ok(Kernel { samples, clocks, tables, exclusions, described, losses, user_probes, memory, control })
}

/// Linux 5.10 charges maps to this limit. Later kernels do not, so failure is no error.
fn lift_memlock_limit() {
    if host::KernelVersion::running().is_some_and(|version| version < host::KernelVersion(5, 11, 0)) {
        let maximum = getrlimit(Resource::Memlock).maximum;
        let _ = setrlimit(Resource::Memlock, Rlimit { current: None, maximum: None })
            .or_else(|_| setrlimit(Resource::Memlock, Rlimit { current: maximum, maximum }));
    }
}

pub(crate) fn typed_map<M: TryFrom<Map, Error = aya::maps::MapError>>(
    ebpf: &mut Ebpf,
    name: &str,
) -> Result<M, Error> {
    let map = ebpf.take_map(name).expect("the embedded object has this map");
    map.try_into().map_err(Error::aya("open an eBPF map"))
}

pub(crate) fn array<'a>(ebpf: &'a Ebpf, name: &str) -> &'a MapData {
    match ebpf.map(name) {
        Some(Map::Array(array)) => array,
        _ => unreachable!("the embedded object has this array"),
    }
}
