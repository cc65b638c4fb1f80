//! The processes that are recorded: a command that is started, or some that already run.

mod escort;

use std::ffi::OsString;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, Signal, getpgrp, kill_process, pidfd_open};
use stacktap_sampler::Prober;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::process::{Child, Command};

use self::escort::Escort;
use super::user::User;
use crate::{process, usage};

/// How long a command that was told to end is waited for.
const GRACE: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Subjects {
    running: Vec<(u32, AsyncFd<OwnedFd>)>,
    child: Option<Child>,
    escort: Option<Escort>,
    status: Option<ExitStatus>,
    forwarded: Option<Signal>,
}

impl Subjects {
    pub fn of(pids: &[u32]) -> anyhow::Result<Self> {
        let watch = |&id: &u32| {
            let pid = process::of_thread(id)? as i32;
            let handle = pidfd_open(Pid::from_raw(pid)?, PidfdFlags::empty()).ok()?;
            // SAFETY: the descriptor is owned by the `AsyncFd`, and is never replaced or closed early.
            Some((pid as u32, unsafe { AsyncFd::register_with_interest(handle, Interest::READABLE) }.ok()?))
        };
        let running = pids
            .iter()
            .map(|pid| watch(pid).ok_or_else(|| usage(format!("--pid: there is no process {pid}"))));
        Ok(Self { running: running.collect::<anyhow::Result<_>>()?, ..Self::default() })
    }

    pub fn pids(&self) -> Vec<u32> {
        self.running.iter().map(|&(pid, _)| pid).collect()
    }

    /// Does nothing if `command` is empty.
    pub fn launch(
        &mut self,
        command: &[OsString],
        variable: Option<(&str, &str)>,
        user: Option<&User>,
        is_stdout_taken: bool,
        prober: Option<Prober>,
    ) -> io::Result<()> {
        let Some((program, arguments)) = command.split_first() else { return Ok(()) };
        let mut command = Command::new(program);
        command.args(arguments).envs(variable);
        process::restore_descriptor_limit(&mut command);
        if is_stdout_taken {
            command.stdout(io::stderr());
        }
        self.escort = prober.map(|prober| Escort::start(&mut command, prober)).transpose()?;
        user.map(|user| user.impersonate(&mut command)).transpose()?;
        self.child = Some(command.spawn()?);
        Ok(())
    }

    /// Waits for the command to end. Without a command it waits for all the named processes, and without
    /// those it waits for ever.
    pub async fn ended(&mut self) {
        if let Some(child) = &mut self.child {
            self.status = wait(child, self.escort.as_ref()).await.ok();
        } else if self.running.is_empty() {
            std::future::pending().await
        } else {
            for (_, handle) in &self.running {
                let _ = handle.readable().await;
            }
        }
    }

    /// Passes the first signal on to the command, and says whether to wait for it to end.
    pub fn forward(&mut self, signal: Signal) -> bool {
        if self.child.is_none() || self.forwarded.replace(signal).is_some() {
            return false;
        }
        // Ctrl-C has reached the whole foreground group already.
        let foreground = std::fs::File::open("/dev/tty")
            .ok()
            .and_then(|terminal| rustix::termios::tcgetpgrp(terminal).ok());
        if signal != Signal::INT || foreground.is_none_or(|group| group != getpgrp()) {
            self.signal(signal);
        }
        true
    }

    /// Asks a command that is still running to end.
    pub fn terminate(&self) {
        self.signal(Signal::TERM);
    }

    fn signal(&self, signal: Signal) {
        // The child has no id once it has been reaped, so this cannot signal another process that reused the
        // id.
        if let Some(pid) = self.child.as_ref().and_then(Child::id).and_then(|pid| Pid::from_raw(pid as i32)) {
            let _ = kill_process(pid, signal);
        }
    }

    /// The command's status, as a shell gives it. Success if its time was up.
    pub async fn exit_code(mut self) -> ExitCode {
        if let Some(child) = &mut self.child
            && tokio::time::timeout(GRACE, wait(child, self.escort.as_ref())).await.is_err()
        {
            let _ = child.kill().await;
        }
        let code =
            self.status.and_then(|status| status.code().or(status.signal().map(|signal| 128 + signal)));
        ExitCode::from(code.or(self.forwarded.map(|signal| 128 + signal.as_raw())).unwrap_or(0) as u8)
    }
}

/// Waits for the tracer first. Waiting for a traced child directly would consume the stops that are meant for
/// the tracer.
async fn wait(child: &mut Child, escort: Option<&Escort>) -> io::Result<ExitStatus> {
    if let Some(escort) = escort {
        escort.ended().await;
    }
    child.wait().await
}
