//! A machine with a sampler on it, which a test drives step by step.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use stacktap_binary::{Demangle, SymbolizerOptions};
use stacktap_discovery::Discovery;
use stacktap_ebpf::abi::{self, Generation, Registers, SampleHeader};
use stacktap_ebpf::{Change, Event, EventOptions, EventSource, Tick, executable_key};
use stacktap_host::{Host, ProcessMemory};
use stacktap_model::Profile;
use stacktap_sampler::{GroupBy, Options, Replay, Statistics};
use zerocopy::IntoBytes;

use crate::feed::Rings;
use crate::machine::{Simulated, thread_id};
use crate::{Fixture, Stack};

const BOOT_TO_START: u64 = 1_000_000_000_000;
/// What each step of a test takes.
const STEP: Duration = Duration::from_micros(10);
/// Longer than the sampler holds changes back for samples that may come before them.
const POLL_PERIOD: Duration = Duration::from_millis(20);

/// What the kernel knows of a process.
#[derive(Clone)]
struct Task {
    fixture: Arc<Fixture>,
    generation: Generation,
    is_forked: bool,
    cgroup: String,
}

pub struct World {
    machine: &'static Simulated,
    rings: Rc<Rings>,
    tasks: HashMap<u32, Task>,
    /// `None` until the agent starts.
    agent: Option<(Replay, Arc<Discovery>)>,
}

/// Those of `stacktap run`, with neither Docker nor Kubernetes.
pub fn default_options() -> Options {
    Options {
        kernel: stacktap_ebpf::Options {
            frequency: 19,
            events: vec![EventOptions::of(EventSource::Cpu)],
            kernel_stacks: true,
            user_stacks: true,
            script_stacks: true,
            probed_walker: None,
            targets: None,
            min_process_age: Duration::ZERO,
            table_bytes: 0,
            has_cpu_limit: false,
            wants_labels: false,
            allow_unsafe_kernel: false,
            memory: Default::default(),
        },
        symbols: SymbolizerOptions {
            demangle: Demangle::Full,
            dwarf: false,
            cache_bytes: 1 << 30,
            debuginfod: None,
        },
        runtimes: Default::default(),
        probes: Default::default(),
        interval: Duration::from_secs(10),
        poll_period: POLL_PERIOD,
        labels: Vec::new(),
        purpose: Default::default(),
        group_by: GroupBy::Service,
        limits: Default::default(),
        discovery: Default::default(),
    }
}

fn key(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value) | 1
}

/// Runs the tasks that follow Docker and Kubernetes.
fn runtime() -> &'static tokio::runtime::Handle {
    static HANDLE: LazyLock<tokio::runtime::Handle> = LazyLock::new(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let handle = runtime.handle().clone();
        std::thread::spawn(move || runtime.block_on(std::future::pending::<()>()));
        handle
    });
    &HANDLE
}

impl World {
    /// With the agent running, and no process yet.
    pub fn with_agent() -> Self {
        let mut world = Self::without_agent();
        world.start_agent(&default_options());
        world
    }

    pub fn without_agent() -> Self {
        let machine: &Simulated = Box::leak(Box::default());
        machine.state().now = BOOT_TO_START;
        Self { machine, rings: Rc::default(), tasks: HashMap::new(), agent: None }
    }

    pub fn start_agent(&mut self, options: &Options) {
        let _inside = runtime().enter();
        let discovery = Arc::new(Discovery::start(options.discovery.clone(), options.interval));
        let replay = Replay::new(self.machine, Rc::clone(&self.rings) as _, Arc::clone(&discovery), options);
        self.agent = Some((replay.unwrap(), discovery));
    }

    fn host(&self) -> Host {
        self.machine
    }

    fn replay(&mut self) -> &mut Replay {
        &mut self.agent.as_mut().expect("the agent has been started").0
    }

    pub fn discovery(&self) -> &Discovery {
        &self.agent.as_ref().expect("the agent has been started").1
    }

    // ---- What processes do. Their PIDs must be far enough apart for their threads. ----

    pub fn pass(&self, time: Duration) -> u64 {
        self.host().sleep(time);
        self.host().now()
    }

    fn report(&self, pid: u32, change: Change) {
        let time = self.pass(STEP);
        if self.agent.is_some() {
            self.rings.report(Event { time, pid, change });
        }
    }

    fn put(&mut self, pid: u32, task: Task) {
        let mut state = self.machine.state();
        state.processes.insert(pid, Arc::clone(&task.fixture));
        if !state.installed.iter().any(|known| Arc::ptr_eq(known, &task.fixture)) {
            state.installed.push(Arc::clone(&task.fixture));
        }
        self.tasks.insert(pid, task);
    }

    /// A new process, whose parent is outside the agent's namespace.
    pub fn spawn(&mut self, pid: u32, fixture: &Arc<Fixture>) {
        self.report(pid, Change::Fork { parent: 0 });
        let generation = Generation { start_time: self.host().now(), exec_count: 0 };
        self.put(pid, Task { fixture: Arc::clone(fixture), generation, is_forked: true, cgroup: "/".into() });
        self.exec(pid, fixture);
    }

    pub fn exec(&mut self, pid: u32, fixture: &Arc<Fixture>) {
        let mut task = Task { fixture: Arc::clone(fixture), is_forked: false, ..self.tasks[&pid].clone() };
        task.generation.exec_count += 1;
        self.put(pid, task);
        self.report(pid, Change::Exec { name: fixture.manifest.name.as_bytes().into() });
        fixture.manifest.mmaps().for_each(|mmap| self.report(pid, Change::Mmap(mmap)));
    }

    pub fn fork(&mut self, parent: u32, pid: u32) {
        self.report(pid, Change::Fork { parent });
        let mut task = Task { is_forked: true, ..self.tasks[&parent].clone() };
        task.generation.start_time = self.host().now();
        self.put(pid, task);
    }

    /// The same program goes on as another fixture has it: with some libraries unloaded, and others loaded.
    pub fn change_libraries(&mut self, pid: u32, fixture: &Arc<Fixture>) {
        let task = self.tasks[&pid].clone();
        let old: Vec<_> = task.fixture.manifest.mmaps().collect();
        self.put(pid, Task { fixture: Arc::clone(fixture), ..task });
        // Nothing reports what is unmapped.
        let new = fixture.manifest.mmaps().filter(|mmap| !old.contains(mmap));
        new.for_each(|mmap| self.report(pid, Change::Mmap(mmap)));
    }

    pub fn move_to_cgroup(&mut self, pid: u32, path: &str) {
        self.tasks.get_mut(&pid).unwrap().cgroup = path.into();
    }

    pub fn exit(&mut self, pid: u32) {
        self.tasks.remove(&pid);
        self.machine.state().processes.remove(&pid);
        self.report(pid, Change::Exit);
    }

    /// Processes that map the file keep it.
    pub fn delete(&self, path: &str) {
        self.machine.state().deleted.push(path.into());
    }

    // ---- What the kernel side does ----

    /// For each recorded thread, the start of a sample and the registers.
    fn begin_samples(&self, pid: u32) -> Vec<(SampleHeader, Registers)> {
        let Task { fixture, generation, cgroup, .. } = &self.tasks[&pid];
        let (manifest, cgroup_key) = (&fixture.manifest, key(cgroup));
        let executable_key = executable_key(manifest.files[0].inode(), manifest.files[0].size);
        let program = manifest.mappings.iter().find(|mapping| mapping.file == Some(0));
        self.rings.send_cgroup_path(cgroup_key, cgroup);
        let begin = |(index, thread): (usize, &crate::Thread)| {
            let header = SampleHeader {
                pid,
                tid: thread_id(pid, index),
                time: self.pass(STEP),
                cgroup_key,
                process_key: key((pid, generation, cgroup_key)),
                generation: *generation,
                flags: abi::FLAG_USER_MODE | abi::FLAG_HAS_PROGRAM,
                thread_pointer: thread.thread_pointer,
                program_start: program.map_or(0, |mapping| mapping.start),
                family_key: key((executable_key, cgroup_key, manifest.stack_start)),
                executable_key,
                value: 1,
                ..SampleHeader::default()
            };
            let value = thread.registers[..].try_into().expect("the fixture is of this architecture");
            (header, Registers { value, pc: thread.pc, known: (1 << abi::REGISTER_COUNT) - 1 })
        };
        manifest.threads.iter().enumerate().map(begin).collect()
    }

    /// Takes one sample of each recorded thread.
    pub fn tick(&mut self, pid: u32) {
        let (memory, task) = (ProcessMemory::of(self.host(), pid), &self.tasks[&pid]);
        let (tables, described) = self.agent.as_ref().expect("the agent has been started").0.kernel_tables();
        for (header, registers) in self.begin_samples(pid) {
            let (main_stack_top, read) =
                (task.fixture.manifest.stack_start + 8, &|address, out: &mut _| memory.copy(address, out));
            let tick = Tick { header, registers, main_stack_top, is_forked: task.is_forked, read };
            tick.sample(tables, described, &mut |record| self.rings.send(record));
        }
    }

    /// Ends sampling while the threads are blocked. User space then has all the reading to do.
    pub fn stop_while_blocked(&mut self, pid: u32) {
        self.replay().stop();
        for (header, registers) in self.begin_samples(pid) {
            let flags = abi::FLAG_STILL_BLOCKED | abi::FLAG_HAS_PROGRAM;
            let header = SampleHeader { flags, outcome: abi::OUTCOME_MISS, ..header };
            self.rings.send(&[header.as_bytes(), registers.as_bytes()].concat());
        }
    }

    // ---- What the agent does ----

    /// One turn of the sampling thread, after its usual sleep.
    pub fn drain(&mut self) {
        self.pass(POLL_PERIOD);
        self.replay().drain();
    }

    /// One turn at once. Returns how long the thread would then sleep.
    pub fn wake(&mut self) -> Duration {
        self.replay().drain()
    }

    /// One turn of the naming thread.
    pub fn name(&mut self) {
        self.replay().name();
    }

    pub fn end_interval(&mut self) -> Profile {
        self.replay().end_interval(false)
    }

    /// Drains, ends the interval, and gives all that is exported then.
    pub fn export(&mut self) -> Vec<Stack> {
        self.drain();
        let profile = self.end_interval();
        let released = std::iter::from_fn(|| self.discovery().handover().take_released())
            .map(|released| released.profile);
        released.chain([profile]).flat_map(|profile| Stack::all_in(&profile)).collect()
    }

    pub fn statistics(&mut self) -> &Statistics {
        self.replay().statistics()
    }

    /// How many sets of walk configurations the kernel side has.
    pub fn config_sets(&mut self) -> usize {
        self.replay().kernel_tables().0.config_set_count()
    }

    /// How many of the fixtures' files the agent has open.
    pub fn open_files(&self) -> usize {
        self.machine.state().open_files
    }

    /// The reads that the fixtures had no answer to. Unless they are taken, they fail the test.
    pub fn take_missing(&self) -> Vec<String> {
        std::mem::take(&mut self.machine.state().missing)
    }
}

impl Drop for World {
    fn drop(&mut self) {
        self.agent = None;
        let state = std::mem::take(&mut *self.machine.state());
        assert!(state.missing.is_empty() || std::thread::panicking(), "no fixture has {:#?}", state.missing);
    }
}
