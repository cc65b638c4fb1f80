//! Loads the program of each event, and attaches those that belong to the kernel.

use std::cell::OnceCell;
use std::os::fd::{AsFd, OwnedFd};

use aya::programs::raw_trace_point::RawTracePointLink;
use aya::programs::{KProbe, PerfEvent, Program, ProgramError, ProgramFd, RawTracePoint, TracePoint, UProbe};
use aya::{Btf, Ebpf};
use perf_event_open_sys::bindings as perf;

use crate::calls::ForEachTask;
use crate::perf::Counter;
use crate::{Error, EventSource, Handler, MemoryTables, Options, UserProbes, kernel_probes};

/// A shorter one floods the host with interrupts, and makes the kernel lower its limit for everyone.
const MIN_HARDWARE_PERIOD: u64 = 1_000_000;
pub(crate) const LOAD: &str = "load the eBPF sampler";

/// Dropping this detaches everything in it.
#[derive(Default)]
pub(crate) struct Attached {
    probes: Vec<OwnedFd>,
    hooks: Vec<RawTracePointLink>,
    /// Samples the threads that are off a CPU, each time it is read.
    pub blocked_threads: Option<ForEachTask>,
    /// Announces the processes whose tasks may be read.
    pub processes: Option<ForEachTask>,
}

#[derive(Default)]
pub(crate) struct Programs {
    pub attached: Attached,
    /// For the CPU clock.
    pub tick: Option<ProgramFd>,
    pub counters: Vec<Counter>,
    pub user_probes: UserProbes,
    pub memory: MemoryTables,
}

/// Loads one of the object's programs, and gives a descriptor that outlasts the object.
macro_rules! load {
    ($ebpf:expr, $kind:ty, $name:expr) => {{
        let program: &mut $kind = program($ebpf, $name)?;
        program.load().map_err(Error::aya(LOAD))?;
        program.fd().map_err(Error::aya(LOAD))?.try_clone().map_err(Error::io(LOAD))?
    }};
}

impl Options {
    pub(crate) fn has_user_probes(&self) -> bool {
        let is_in_file = |source: &_| matches!(source, EventSource::Uprobe { .. } | EventSource::Usdt { .. });
        self.probed_walker.is_some()
            || !self.allocator_probes().is_empty()
            || self.events.iter().any(|event| is_in_file(&event.source))
    }
}

impl Programs {
    /// `on_recording_blocks` is called once every thread that leaves a CPU is on record.
    pub fn load(ebpf: &mut Ebpf, options: &Options, on_recording_blocks: impl Fn()) -> Result<Self, Error> {
        let (mut programs, types) = (Self::default(), OnceCell::new());
        let btf = || match types.get() {
            Some(btf) => Ok(btf),
            None => Btf::from_sys_fs().map(|btf| types.get_or_init(|| btf)).map_err(Error::aya(LOAD)),
        };
        if options.targets.is_some() {
            programs.attached.hook(ebpf, "on_fork", "sched_process_fork")?;
        }
        programs.attached.hook(ebpf, "on_exec", "sched_process_exec")?;
        if options.probed_walker.is_some() {
            programs.attached.hook(ebpf, "on_thread_exit", "sched_process_exit")?;
            let handlers = [
                (Handler::CallEntry, "on_call_entry"),
                (Handler::CallReturn, "on_call_return"),
                (Handler::Nothing, "on_nothing"),
            ];
            for (handler, name) in handlers {
                programs.user_probes.programs.push((handler, load!(ebpf, UProbe, name).into()));
            }
        }
        for (index, event) in options.events.iter().enumerate() {
            let refuse = |reason| Error::Event { event: event.source.to_string(), reason };
            let [on_overflow, on_probe, on_tracepoint] =
                ["overflow", "probe", "tracepoint"].map(|kind| format!("on_{kind}_{index}"));
            match &event.source {
                EventSource::Cpu => programs.tick = Some(load!(ebpf, PerfEvent, &on_overflow)),
                EventSource::OffCpu => programs.attached.follow_blocks(ebpf, btf()?, &on_recording_blocks)?,
                EventSource::Await => {
                    programs.attached.processes = Some(ForEachTask::load(ebpf, btf()?, "on_each_process")?)
                }
                // They share their programs.
                EventSource::Alloc | EventSource::Heap => {}
                EventSource::Resident => {
                    programs.attached.hook(ebpf, "on_page_free", "mm_page_free")?;
                    programs.attached.hook(ebpf, "on_page_alloc", "mm_page_alloc")?;
                }
                EventSource::Tracepoint { category, name } => {
                    let program = load!(ebpf, TracePoint, &on_tracepoint);
                    programs
                        .attached
                        .probes
                        .push(kernel_probes::tracepoint(category, name, program.as_fd()).map_err(refuse)?);
                }
                EventSource::Kprobe { symbol } => {
                    let program = load!(ebpf, KProbe, &on_probe);
                    programs
                        .attached
                        .probes
                        .extend(kernel_probes::kprobe(symbol, program.as_fd()).map_err(refuse)?);
                }
                // The kernel has one type of program for kprobes and uprobes.
                EventSource::Uprobe { .. } | EventSource::Usdt { .. } => {
                    programs
                        .user_probes
                        .programs
                        .push((Handler::Sample(index), load!(ebpf, KProbe, &on_probe).into()));
                }
                &EventSource::Perf { kind, number, .. } => {
                    let mut attributes =
                        perf::perf_event_attr { type_: kind, config: number.into(), ..Default::default() };
                    let period = if kind == perf::PERF_TYPE_HARDWARE {
                        event.every.map(|every| every.max(MIN_HARDWARE_PERIOD))
                    } else {
                        Some(1)
                    };
                    attributes.__bindgen_anon_1.sample_period = period.unwrap_or(options.frequency.into());
                    attributes.set_freq(period.is_none().into());
                    let program = load!(ebpf, PerfEvent, &on_overflow);
                    programs.counters.push(Counter { event: event.source.to_string(), attributes, program });
                }
            }
        }
        if options.has_user_probes() {
            programs.attached.hook(ebpf, "on_probed_fork", "sched_process_fork")?;
            programs.attached.hook(ebpf, "on_probed_move", "cgroup_attach_task")?;
            programs.attached.hook(ebpf, "on_probed_exit", "sched_process_exit")?;
        }
        if options.events.iter().any(|event| event.source.is_of_memory()) {
            programs.follow_memory(ebpf, options)?;
        }
        Ok(programs)
    }

    fn follow_memory(&mut self, ebpf: &mut Ebpf, options: &Options) -> Result<(), Error> {
        for (probe, name) in options.allocator_probes() {
            self.user_probes.programs.push((Handler::Allocator(probe), load!(ebpf, KProbe, name).into()));
        }
        if options.has_levels() {
            self.attached.hook(ebpf, "on_signal", "signal_generate")?;
            self.attached.hook(ebpf, "on_victim", "mark_victim")?;
        }
        if options.reads_go_heaps() {
            self.attached.hook(ebpf, "on_delivery", "signal_deliver")?;
        }
        self.memory = MemoryTables::load(ebpf, options)?;
        Ok(())
    }
}

impl Attached {
    fn hook(&mut self, ebpf: &mut Ebpf, name: &str, tracepoint: &str) -> Result<(), Error> {
        let hook: &mut RawTracePoint = program(ebpf, name)?;
        let link = hook.load().and_then(|()| hook.attach(tracepoint)).and_then(|link| hook.take_link(link));
        self.hooks.push(link.map_err(Error::aya("follow processes and threads"))?);
        Ok(())
    }

    fn follow_blocks(&mut self, ebpf: &mut Ebpf, btf: &Btf, on_recording: impl Fn()) -> Result<(), Error> {
        self.blocked_threads = Some(ForEachTask::load(ebpf, btf, "on_each_thread")?);

        self.hook(ebpf, "on_switch_out", "sched_switch")?;
        let has_function = |name| btf.id_by_type_name_kind(name, aya_obj::btf::BtfKind::Func).is_ok();
        if has_function("unthrottle_cfs_rq") && !has_function("throttle_cfs_rq_work") {
            self.hook(ebpf, "on_wake_up", "sched_wakeup")?;
            self.hook(ebpf, "on_first_wake_up", "sched_wakeup_new")?;
        }
        if btf.id_by_type_name_kind("btf_trace_sched_exit_tp", aya_obj::btf::BtfKind::Typedef).is_ok() {
            self.hook(ebpf, "on_schedule_exit", "sched_exit_tp")?;
        } else {
            let program = load!(ebpf, KProbe, "on_finish_switch");
            self.probes.extend(kernel_probes::kprobe("finish_task_switch", program.as_fd()).map_err(
                |reason| Error::Event {
                    event: EventSource::OffCpu.to_string(),
                    reason: format!(
                        "it needs the tracepoint sched_exit_tp, or a probe on finish_task_switch: {reason}"
                    ),
                },
            )?);
        }
        on_recording();
        Ok(())
    }
}

pub(crate) fn program<'a, P>(ebpf: &'a mut Ebpf, name: &str) -> Result<&'a mut P, Error>
where
    &'a mut P: TryFrom<&'a mut Program, Error = ProgramError>,
{
    let program = ebpf.program_mut(name).expect("the embedded object has this program");
    program.try_into().map_err(Error::aya("find an eBPF program"))
}
