//! What /proc says of a process now, as far as its probes depend on it.

use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use stacktap_discovery::{Discovery, Membership, Subject};
use stacktap_host::{Root, live};
use stacktap_model::clean_text;

use crate::common::procfs::{self, PF_FORKNOEXEC, Stat};
use crate::processes::{moved_environment, start_up};

const PF_EXITING: u64 = 0x4;
const PF_KTHREAD: u64 = 0x20_0000;
const KCMP_VM: libc::c_long = 1;

/// A process, as one of its living threads shows it.
pub struct Task {
    pub pid: u32,
    pub thread: u32,
    pub parent: u32,
    /// Differs from program to program, and is inherited by a fork.
    pub stack_start: u64,
    /// False while exec builds the address space.
    pub has_program: bool,
    flags: u64,
}

impl Task {
    /// `None` for a process that has ended, and for the kernel's own. `thread` is tried first.
    pub fn of(pid: u32, thread: u32) -> stacktap_host::Result<Option<Self>> {
        if !std::fs::exists(format!("/proc/{pid}"))? {
            return Ok(None);
        }
        live().within_deadline(pid, move || {
            let others = std::iter::once_with(|| live().numbers_in(&format!("/proc/{pid}/task"))).flatten();
            let mut tasks = [thread].into_iter().chain(others).filter_map(|thread| Self::read(pid, thread));
            tasks.find(|task| task.flags & PF_EXITING == 0).filter(|task| task.flags & PF_KTHREAD == 0)
        })
    }

    fn read(pid: u32, thread: u32) -> Option<Self> {
        let Stat { parent, flags, code_start, stack_start, .. } = Stat::of(live(), pid, thread)?;
        Some(Self { pid, thread, parent, stack_start, has_program: code_start != 0, flags })
    }

    pub fn is_forked(&self) -> bool {
        self.flags & PF_FORKNOEXEC != 0
    }

    /// As after vfork. Its parent's probes then serve it, and its own would count each call again.
    pub fn shares_memory(&self) -> bool {
        let [own, parent] = [self.thread, self.parent].map(libc::c_long::from);
        // SAFETY: the call takes no pointer.
        self.is_forked()
            && unsafe { libc::syscall(libc::SYS_kcmp, own, parent, KCMP_VM, 0usize, 0usize) } == 0
    }

    pub fn root(&self) -> Option<Root> {
        root_of(self.thread)
    }

    /// Adds what the program was started with.
    pub fn describe(&self, subject: &mut Subject, discovery: &Discovery) {
        let read = |name| procfs::start_up_file(live(), self.pid, self.thread, name);
        let path = live().read_link(&format!("/proc/{}/exe", self.thread)).ok();
        subject.executable =
            path.map(|path| clean_text(procfs::without_deleted(path.as_os_str().as_bytes())));
        let block = read("environ").and_then(|block| match moved_environment::is_intact(&block) {
            true => Some(block),
            false => Some([moved_environment::read(live(), self.pid, None)?, block].concat()),
        });
        subject.environment = block.map(|block| Arc::new(discovery.environment(&block)));
        let words = discovery.wants_command_line().then(|| read("cmdline")).flatten();
        subject.command_line = words.and_then(start_up::command_line);
    }
}

pub fn root_of(task: u32) -> Option<Root> {
    Root::open(live(), &format!("/proc/{task}/root")).ok()
}

pub fn membership_of(task: u32) -> Option<Membership> {
    let (lines, mut membership) =
        (live().read_text(&format!("/proc/{task}/cgroup")).ok()?, Membership::default());
    String::from_utf8_lossy(&lines)
        .lines()
        .filter_map(|line| line.splitn(3, ':').nth(2))
        .for_each(|path| membership.merge(Membership::of(path)));
    Some(membership)
}
