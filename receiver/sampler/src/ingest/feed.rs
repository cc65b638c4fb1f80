//! Where the records come from: the kernel, or a replay.

use std::cell::RefCell;
use std::io;
use std::ops::ControlFlow;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, poll};
use stacktap_ebpf::{Control, CpuClocks, Event, Losses, Lost, Record, SampleRing, Visit};

/// All that the kernel side sends. Handling a record may ask for the changes that have come since.
pub trait Feed {
    /// Hands over samples and what goes with them, until there are none or `consume` breaks.
    fn drain_records(&self, consume: &mut dyn FnMut(Record<'_>) -> ControlFlow<()>) -> ControlFlow<()>;

    /// Hands over what processes and the kernel have done to their code, in order for each CPU.
    fn drain_changes(&self, consume: &mut dyn FnMut(Event));

    /// What could not become a sample, since the last call.
    fn take_losses(&self, _now: u64) -> Vec<Lost> {
        Vec::new()
    }

    /// False for a process that is not sampled because others were named.
    fn may_sample(&self, _pid: u32) -> bool {
        true
    }

    /// Has the records bring a sample of each thread that has been off a CPU since before the interval's end.
    fn visit_blocked_threads(&self, _end: u64) -> Option<Visit> {
        None
    }

    /// Blocks that have spanned this moment count only from it.
    fn note_booked_until(&self, _end: u64) {}

    /// Has the records announce each process whose tasks may be read.
    fn visit_processes(&self) -> Option<Visit> {
        None
    }

    /// Has the records bring the symbols of all the code that the kernel has generated.
    fn list_kernel_code(&self) {}

    /// Starts sampling the CPUs that have come online, and says whether there were any.
    fn follow_hotplug(&self) -> bool {
        false
    }
}

pub struct KernelFeed {
    pub samples: RefCell<SampleRing>,
    pub clocks: RefCell<CpuClocks>,
    pub losses: RefCell<Losses>,
    pub control: Control,
}

impl KernelFeed {
    /// Sleeps until a ring is filling or the time is up. Returns whether `stop` is readable.
    pub fn wait(&self, timeout: Duration, stop: BorrowedFd<'_>) -> io::Result<bool> {
        let (samples, clocks) = (self.samples.borrow(), self.clocks.borrow());
        let fds = [stop, samples.as_fd()].into_iter().chain(clocks.fds());
        let mut fds: Vec<_> = fds.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        match poll(&mut fds, timeout.try_into().ok().as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(!fds[0].revents().is_empty()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// What the rings hold can still be drained.
    pub fn stop(&self) {
        self.clocks.borrow_mut().stop();
        self.control.stop();
    }
}

impl Feed for KernelFeed {
    fn drain_records(&self, consume: &mut dyn FnMut(Record<'_>) -> ControlFlow<()>) -> ControlFlow<()> {
        self.samples.borrow_mut().drain(consume)
    }

    fn drain_changes(&self, consume: &mut dyn FnMut(Event)) {
        self.clocks.borrow_mut().drain(consume);
    }

    fn take_losses(&self, now: u64) -> Vec<Lost> {
        self.losses.borrow_mut().take(now)
    }

    fn may_sample(&self, pid: u32) -> bool {
        self.control.may_sample(pid)
    }

    fn visit_blocked_threads(&self, end: u64) -> Option<Visit> {
        self.control.visit_blocked_threads(end)
    }

    fn note_booked_until(&self, end: u64) {
        self.control.note_booked_until(end);
    }

    fn visit_processes(&self) -> Option<Visit> {
        self.control.visit_processes()
    }

    fn list_kernel_code(&self) {
        let _ = self.control.list_kernel_code();
    }

    fn follow_hotplug(&self) -> bool {
        let outcome = self.clocks.borrow_mut().follow_hotplug();
        outcome
            .inspect_err(|error| tracing::debug!("a CPU that came online is not sampled yet: {error}"))
            .unwrap_or(false)
    }
}
