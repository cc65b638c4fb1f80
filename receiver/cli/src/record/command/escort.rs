//! Stops each process of the command when it is created, and at each exec, until its probes are in place.
//!
//! This uses ptrace, which the process's parent does not notice, and which ends when stacktap does, even by
//! SIGKILL.

use std::collections::HashSet;
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use libc::{c_int, c_long, c_uint, pid_t};
use stacktap_sampler::Prober;
use tokio::process::Command;
use tokio::sync::mpsc;

const OPTIONS: c_int = libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACECLONE;

/// Its channel is closed once the command is no longer traced.
pub struct Escort(mpsc::Sender<()>);

impl Escort {
    /// Takes effect when `command` is spawned.
    pub fn start(command: &mut Command, prober: Prober) -> io::Result<Self> {
        let ((mut ours, mut theirs), (ended, is_tracing)) = (UnixStream::pair()?, mpsc::channel(1));
        std::thread::Builder::new().name("stacktap-escort".into()).spawn(move || {
            let (_is_tracing, mut pid) = (is_tracing, [0; 4]);
            if ours.read_exact(&mut pid).is_ok() {
                let pid = pid_t::from_ne_bytes(pid);
                let seized = request(libc::PTRACE_SEIZE, pid, OPTIONS);
                let _ = ours.write_all(&[0]);
                match seized {
                    Ok(()) => follow(pid, &prober),
                    Err(error) => tracing::warn!(
                        "the command cannot be traced ({error}), so the first calls of each of its processes are missed"
                    ),
                }
            }
        })?;
        let meet = move || {
            theirs.write_all(&std::process::id().to_ne_bytes())?;
            theirs.read_exact(&mut [0])
        };
        // SAFETY: between fork and exec this only makes system calls, and allocates nothing.
        unsafe { command.pre_exec(meet) };
        Ok(Self(ended))
    }

    pub async fn ended(&self) {
        self.0.closed().await;
    }
}

/// Traces the command, but leaves its exit status for its parent to collect. When this thread ends, the other
/// processes are detached.
fn follow(command: pid_t, prober: &Prober) {
    let mut known = HashSet::from([command]);
    while let Some((task, code, _)) = wait(None, libc::WEXITED | libc::WSTOPPED | libc::WNOWAIT) {
        if code != libc::CLD_TRAPPED {
            if task == command {
                return;
            }
            known.remove(&task);
            wait(Some(task), libc::WEXITED | libc::WNOHANG);
            continue;
        }
        let Some((.., status)) = wait(Some(task), libc::WSTOPPED | libc::WNOHANG) else { continue };
        let (event, signal) = (status >> 8, status & 0xff);
        if event == libc::PTRACE_EVENT_EXEC {
            // A thread that calls exec takes the id of its process.
            former_id(task).filter(|&former| former != task).map(|former| known.remove(&former));
            prober.probe(task as u32);
        } else if known.insert(task) && is_process(task) {
            prober.probe(task as u32);
        }
        // These fail only for a task that has been killed.
        let _ = match event {
            0 => request(libc::PTRACE_CONT, task, signal),
            libc::PTRACE_EVENT_STOP if signal != libc::SIGTRAP => request(libc::PTRACE_LISTEN, task, 0),
            _ => request(libc::PTRACE_CONT, task, 0),
        };
    }
}

/// For the tasks that this thread traces. Gives the task, a `CLD_` code and its status.
fn wait(task: Option<pid_t>, flags: c_int) -> Option<(pid_t, c_int, c_int)> {
    let (kind, id) = task.map_or((libc::P_ALL, 0), |task| (libc::P_PID, task as libc::id_t));
    // SAFETY: any bits are a valid `siginfo_t`, the call writes only to it, and the fields that are
    // read are those of a child's report.
    unsafe {
        let mut report: libc::siginfo_t = std::mem::zeroed();
        while libc::waitid(kind, id, &mut report, flags | libc::__WALL | libc::__WNOTHREAD) != 0
            && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted
        {}
        (report.si_pid() != 0).then(|| (report.si_pid(), report.si_code, report.si_status()))
    }
}

fn request(kind: c_uint, task: pid_t, data: c_int) -> io::Result<()> {
    // SAFETY: the requests that are made here take no pointer.
    let result = unsafe { libc::ptrace(kind, task, 0usize, c_long::from(data)) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

fn former_id(task: pid_t) -> Option<pid_t> {
    let mut id: c_long = 0;
    // SAFETY: the request writes one word, to `id`.
    (unsafe { libc::ptrace(libc::PTRACE_GETEVENTMSG, task, 0usize, &raw mut id) } == 0).then_some(id as pid_t)
}

/// Only the first thread of a process has a pidfd.
fn is_process(task: pid_t) -> bool {
    use rustix::process::{Pid, PidfdFlags, pidfd_open};
    Pid::from_raw(task).is_some_and(|pid| pidfd_open(pid, PidfdFlags::empty()).is_ok())
}
