//! Stops each process of the command when it is created, and at each exec, until its probes are in place.
//!
//! This uses ptrace, which the process's parent does not notice, and which ends when stacktap does, even by
//! SIGKILL.

use std::collections::{HashMap, HashSet};
use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;

use libc::{c_int, c_long, c_uint, pid_t};
use stacktap_sampler::Prober;
use tokio::process::Command;
use tokio::sync::mpsc;

const OPTIONS: c_int = libc::PTRACE_O_TRACEEXEC
    | libc::PTRACE_O_TRACEFORK
    | libc::PTRACE_O_TRACEVFORK
    | libc::PTRACE_O_TRACECLONE
    | libc::PTRACE_O_TRACESYSGOOD;
const SYSTEM_CALL_STOP: c_int = libc::SIGTRAP | 0x80;
/// Two for each system call of the dynamic linker.
const MAX_LINKING_STOPS: u32 = 20_000;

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
    // The tasks that stop at each system call, with how often they have.
    let (mut known, mut linking) = (HashSet::from([command]), HashMap::new());
    while let Some((task, code, _)) = wait(None, libc::WEXITED | libc::WSTOPPED | libc::WNOWAIT) {
        if code != libc::CLD_TRAPPED {
            if task == command {
                return;
            }
            known.remove(&task);
            linking.remove(&task);
            wait(Some(task), libc::WEXITED | libc::WNOHANG);
            continue;
        }
        let Some((.., status)) = wait(Some(task), libc::WSTOPPED | libc::WNOHANG) else { continue };
        let (event, signal) = (status >> 8, status & 0xff);
        if event == libc::PTRACE_EVENT_EXEC {
            // A thread that calls exec takes the id of its process.
            former_id(task).filter(|&former| former != task).map(|former| known.remove(&former));
            prober.probe(task as u32);
            if prober.needs_libraries && has_dynamic_linker(task) {
                linking.insert(task, 0);
            }
        } else if signal == SYSTEM_CALL_STOP {
            let stops = linking.entry(task).or_default();
            *stops += 1;
            if *stops > MAX_LINKING_STOPS || is_protecting_relocations(task) {
                linking.remove(&task);
                prober.probe(task as u32);
            }
        } else if known.insert(task) && is_process(task) {
            prober.probe(task as u32);
        }
        // These fail only for a task that has been killed.
        let go_on = if linking.contains_key(&task) { libc::PTRACE_SYSCALL } else { libc::PTRACE_CONT };
        let _ = match event {
            0 if signal != SYSTEM_CALL_STOP => request(go_on, task, signal),
            libc::PTRACE_EVENT_STOP if signal != libc::SIGTRAP => request(libc::PTRACE_LISTEN, task, 0),
            _ => request(go_on, task, 0),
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

fn has_dynamic_linker(task: pid_t) -> bool {
    let vector = std::fs::read(format!("/proc/{task}/auxv")).unwrap_or_default();
    let words = vector.as_chunks().0.iter().map(|&word| u64::from_ne_bytes(word)).collect::<Vec<_>>();
    words.chunks_exact(2).any(|pair| pair[0] == libc::AT_BASE && pair[1] != 0)
}

/// The dynamic linker first makes memory read-only when it has mapped every library, and has run none.
fn is_protecting_relocations(task: pid_t) -> bool {
    // SAFETY: any bits are a valid report, the request writes no more than its size, and `entry` is the member
    // that is filled in at the start of a call.
    unsafe {
        let mut call: libc::ptrace_syscall_info = std::mem::zeroed();
        libc::ptrace(libc::PTRACE_GET_SYSCALL_INFO, task, size_of_val(&call), &raw mut call) > 0
            && call.op == libc::PTRACE_SYSCALL_INFO_ENTRY
            && (call.u.entry.nr, call.u.entry.args[2]) == (libc::SYS_mprotect as u64, libc::PROT_READ as u64)
    }
}

/// Only the first thread of a process has a pidfd.
fn is_process(task: pid_t) -> bool {
    use rustix::process::{Pid, PidfdFlags, pidfd_open};
    Pid::from_raw(task).is_some_and(|pid| pidfd_open(pid, PidfdFlags::empty()).is_ok())
}
