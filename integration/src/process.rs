//! Starting, watching and ending processes.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::NamedTempFile;

/// Only a failure waits this long.
pub const TIMEOUT: Duration = Duration::from_secs(120);

pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

pub fn command(words: &[&str]) -> Command {
    let mut command = Command::new(words[0]);
    command.args(&words[1..]);
    command
}

/// Runs a command that must succeed, and returns its standard output.
pub fn run(command: &mut Command) -> String {
    let output = command
        .output()
        .unwrap_or_else(|error| panic!("cannot run {command:?} (`make test` installs it): {error}"));
    assert!(
        output.status.success(),
        "{command:?}: {}\n{}",
        output.status,
        String::from_utf8_lossy(&output.stderr)
    );
    String::from_utf8_lossy(&output.stdout).into_owned()
}

pub fn shell(script: &str) -> String {
    run(&mut command(&["bash", "-euo", "pipefail", "-c", script]))
}

/// A process in a group of its own, with its output in a file. Dropping it kills the group.
pub struct Running {
    child: Child,
    output: NamedTempFile,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let output = NamedTempFile::new_in(".").unwrap();
        let log = || File::options().append(true).open(output.path()).unwrap();
        let child = command.process_group(0).stdin(Stdio::piped()).stdout(log()).stderr(log()).spawn();
        Self {
            child: child
                .unwrap_or_else(|error| panic!("cannot run {command:?} (`make test` installs it): {error}")),
            output,
        }
    }

    /// Starts a workload and waits for its `meet_test`.
    pub fn ready(words: &[&str]) -> Self {
        let mut running = Self::start(&mut command(words));
        running.wait_for_output("ready");
        running
    }

    /// Lets a workload go on from `meet_test`.
    pub fn release(&mut self) {
        self.say("");
    }

    /// Writes a line to its input.
    pub fn say(&mut self, line: &str) {
        self.write(&format!("{line}\n"));
    }

    pub fn write(&mut self, text: &str) {
        self.child.stdin.as_ref().unwrap().write_all(text.as_bytes()).unwrap();
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path()).unwrap()).into_owned()
    }

    pub fn output_bytes(&self) -> u64 {
        self.output.as_file().metadata().unwrap().len()
    }

    pub fn is_alive(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn wait_for_output(&mut self, text: &str) {
        wait_until(&format!("a process prints `{text}`"), || {
            let is_alive = self.is_alive();
            let output = self.output();
            assert!(is_alive || output.contains(text), "it ended without printing `{text}`:\n{output}");
            output.contains(text)
        });
    }

    /// Waits until one of its threads is blocked in reading its standard input.
    pub fn wait_until_reading(&self) {
        let wanted = format!("{} 0x0 ", libc::SYS_read);
        wait_until("a process waits for input", || {
            let mut threads = fs::read_dir(format!("/proc/{}/task", self.pid())).unwrap().flatten();
            threads.any(|thread| {
                fs::read_to_string(thread.path().join("syscall")).is_ok_and(|call| call.starts_with(&wanted))
            })
        });
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn signal_group(&self, signal: Signal) {
        kill_process_group(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn wait(&mut self) -> ExitStatus {
        wait_until("a process ends", || !self.is_alive());
        self.child.wait().unwrap()
    }

    /// Waits for a successful end, and returns the output.
    pub fn finish(mut self) -> String {
        let status = self.wait();
        assert!(status.success(), "{status}:\n{}", self.output());
        self.output()
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if self.is_alive() {
            self.signal_group(Signal::KILL);
            let _ = self.child.wait();
        }
    }
}
