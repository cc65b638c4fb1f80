//! One perf event for each online CPU. It drives the sampler, and its ring reports code changes.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering;

use aya::programs::ProgramFd;
use perf_event_open_sys::{bindings as perf, ioctls, perf_event_open};
use rustix::param::page_size;
use stacktap_memory::KernelMemory;
use zerocopy::FromBytes;

use crate::shared_memory::SharedMemory;
use crate::{Change, Error, Event, sideband};

/// An mmap record with the longest path.
const MAX_RECORD_BYTES: u64 = 4096 + 128;

pub struct CpuClocks {
    /// Without one, the clocks only count.
    program: Option<ProgramFd>,
    counters: Vec<Counter>,
    period_nanos: u64,
    clocks: BTreeMap<u32, CpuClock>,
}

/// A further perf event, which is opened on each CPU beside its clock.
pub(crate) struct Counter {
    pub event: String,
    pub attributes: perf::perf_event_attr,
    pub program: ProgramFd,
}

#[derive(Clone, Copy)]
pub(crate) enum Scope {
    Cpu(u32),
    Process(u32),
    /// For tracepoints and probes, whose programs run on every CPU whichever one is named.
    Everywhere,
}

struct CpuClock {
    fd: OwnedFd,
    counters: Vec<OwnedFd>,
    ring: SharedMemory,
    data_bytes: usize,
    incarnation: Option<u64>,
    throttled_at: Option<u64>,
    _memory: KernelMemory,
}

impl CpuClocks {
    pub(crate) fn start(
        program: Option<ProgramFd>,
        counters: Vec<Counter>,
        period_nanos: u64,
    ) -> Result<Self, Error> {
        let mut clocks = Self { program, counters, period_nanos, clocks: BTreeMap::new() };
        clocks.follow_hotplug()?;
        Ok(clocks)
    }

    /// Starts a clock on each CPU that has come online, and forgets those that have gone. Returns
    /// whether it started any: what happened there before has gone unreported.
    pub fn follow_hotplug(&mut self) -> Result<bool, Error> {
        let online =
            aya::util::online_cpus().map_err(|(_, error)| Error::io("list the online CPUs")(error))?;
        // A CPU that has been offline, as in a suspend, leaves its clock stopped for good.
        self.clocks.retain(|cpu, clock| online.contains(cpu) && clock.incarnation == incarnation_of(*cpu));
        // A burst of new processes lands on few CPUs, so a small host gets larger rings.
        let data_bytes = ((512 << 10) / online.len().next_power_of_two()).clamp(64 << 10, 256 << 10);
        let has_new = online.len() > self.clocks.len();
        for cpu in online {
            if !self.clocks.contains_key(&cpu) {
                let clock = CpuClock::open(
                    cpu,
                    self.period_nanos,
                    data_bytes,
                    self.program.as_ref().map(AsFd::as_fd),
                );
                let mut clock = clock.map_err(Error::io("open the CPU clock"))?;
                clock.counters =
                    self.counters.iter().map(|counter| counter.open(cpu)).collect::<Result<_, _>>()?;
                self.clocks.insert(cpu, clock);
            }
        }
        Ok(has_new)
    }

    /// Readable when a ring is a quarter full.
    pub fn fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.clocks.values().map(|clock| clock.fd.as_fd())
    }

    /// Hands over all pending events, in order for each CPU.
    pub fn drain(&mut self, mut consume: impl FnMut(Event)) {
        for (&cpu, clock) in &mut self.clocks {
            clock.drain(cpu, &mut consume);
        }
    }

    /// Stops the ticks. What the rings hold can still be drained.
    pub fn stop(&mut self) {
        for clock in self.clocks.values() {
            // SAFETY: the descriptor is an open perf event, and this ioctl takes no pointer.
            unsafe { ioctls::DISABLE(clock.fd.as_raw_fd(), 0) };
        }
    }
}

/// The kernel makes this folder anew each time that the CPU comes online. Reading the clock would also
/// tell, but interrupts that CPU and spins until it answers, which a virtual one may not do for long.
fn incarnation_of(cpu: u32) -> Option<u64> {
    Some(std::fs::metadata(format!("/sys/devices/system/cpu/cpu{cpu}/topology")).ok()?.ino())
}

impl Counter {
    fn open(&self, cpu: u32) -> Result<OwnedFd, Error> {
        open_with_program(self.attributes, Scope::Cpu(cpu), self.program.as_fd()).map_err(|error| {
            let is_absent =
                matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EOPNOTSUPP | libc::ENODEV));
            let reason = if is_absent {
                "this CPU or hypervisor has no such counter".into()
            } else {
                error.to_string()
            };
            Error::Event { event: self.event.clone(), reason }
        })
    }
}

impl CpuClock {
    fn open(
        cpu: u32,
        period_nanos: u64,
        data_bytes: usize,
        program: Option<BorrowedFd<'_>>,
    ) -> io::Result<Self> {
        let incarnation = incarnation_of(cpu);
        let mut attributes = perf::perf_event_attr {
            type_: perf::PERF_TYPE_SOFTWARE,
            config: perf::PERF_COUNT_SW_CPU_CLOCK.into(),
            sample_type: perf::PERF_SAMPLE_TIME.into(),
            clockid: libc::CLOCK_MONOTONIC,
            ..Default::default()
        };
        attributes.__bindgen_anon_1.sample_period = program.map_or(0, |_| period_nanos);
        attributes.__bindgen_anon_2.wakeup_watermark = data_bytes as u32 / 4;
        attributes.set_exclude_idle(1);
        attributes.set_watermark(1);
        attributes.set_use_clockid(1);
        attributes.set_sample_id_all(1);
        attributes.set_mmap(1);
        attributes.set_mmap2(1);
        attributes.set_comm(1);
        attributes.set_comm_exec(1);
        attributes.set_task(1);
        attributes.set_ksymbol(1);

        let fd = open(attributes, Scope::Cpu(cpu))?;
        let ring = SharedMemory::map(&fd, page_size() + data_bytes)?;
        enable(&fd, program)?;
        let _memory = KernelMemory::new(page_size() + data_bytes);
        Ok(Self { fd, counters: Vec::new(), ring, data_bytes, incarnation, throttled_at: None, _memory })
    }

    fn drain(&mut self, cpu: u32, consume: &mut impl FnMut(Event)) {
        let control = |offset: usize| &self.ring.atomics()[offset / 8];
        let tail_word = control(std::mem::offset_of!(perf::perf_event_mmap_page, data_tail));
        let head =
            control(std::mem::offset_of!(perf::perf_event_mmap_page, data_head)).load(Ordering::Acquire);
        let mut tail = tail_word.load(Ordering::Relaxed);
        // SAFETY: only ranges between tail and head are passed, which the kernel leaves alone
        // until the tail moves.
        let data = |from: usize, to: usize| unsafe { self.ring.bytes(page_size() + from..page_size() + to) };
        // The kernel's own word of a loss comes only with the next record, which may be much later.
        let has_overflowed = head - tail + MAX_RECORD_BYTES > self.data_bytes as u64;
        let mut last_record = 0;
        while tail < head {
            let start = tail as usize % self.data_bytes;
            // Records are 8-byte aligned, so a header never wraps.
            let header = data(start, start + 8);
            let size = usize::from(u16::from_ne_bytes([header[6], header[7]])).max(8);
            let mut decode = |record: &[u8]| sideband::decode(record, cpu, &mut self.throttled_at);
            let event = match (start + size).checked_sub(self.data_bytes) {
                None => decode(data(start, start + size)),
                Some(wrapped) => decode(&[data(start, self.data_bytes), data(0, wrapped)].concat()),
            };
            event.map(&mut *consume);
            tail += size as u64;
            last_record = (tail as usize - 8) % self.data_bytes;
        }
        let last_time =
            has_overflowed.then(|| u64::read_from_bytes(data(last_record, last_record + 8)).unwrap_or(0));
        tail_word.store(head, Ordering::Release);
        if let Some(time) = last_time {
            consume(Event { time, pid: 0, change: Change::Lost { until: stacktap_host::live().now() } });
        }
    }
}

pub(crate) fn open_with_program(
    attributes: perf::perf_event_attr,
    scope: Scope,
    program: BorrowedFd<'_>,
) -> io::Result<OwnedFd> {
    let fd = open(attributes, scope)?;
    enable(&fd, Some(program)).map(|()| fd)
}

fn open(mut attributes: perf::perf_event_attr, scope: Scope) -> io::Result<OwnedFd> {
    attributes.size = size_of::<perf::perf_event_attr>() as u32;
    attributes.set_disabled(1);
    let (pid, cpu) = match scope {
        Scope::Cpu(cpu) => (-1, cpu as i32),
        Scope::Process(pid) => (pid as i32, -1),
        Scope::Everywhere => (-1, rustix::thread::sched_getcpu() as i32),
    };
    // SAFETY: the attributes are initialised, their `size` is their size, and any text that they
    // point to is the caller's.
    let fd =
        check(unsafe { perf_event_open(&mut attributes, pid, cpu, -1, perf::PERF_FLAG_FD_CLOEXEC.into()) })?;
    // SAFETY: the call above has just returned this descriptor.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

fn enable(event: &OwnedFd, program: Option<BorrowedFd<'_>>) -> io::Result<()> {
    // SAFETY: both descriptors are open, and these ioctls take no pointer.
    unsafe {
        program
            .map(|program| check(ioctls::SET_BPF(event.as_raw_fd(), program.as_raw_fd() as u32)))
            .transpose()?;
        check(ioctls::ENABLE(event.as_raw_fd(), 0)).map(drop)
    }
}

fn check(result: i32) -> io::Result<i32> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}
