//! `stacktap doctor`: what this host allows, and how to mend what it does not.

use std::fmt::Display;
use std::process::ExitCode;
use std::time::Duration;

use rustix::thread::CapabilitySet;
use rustix::time::{ClockId, clock_gettime};
use stacktap_binary::KernelSymbols;
use stacktap_ebpf::{Error, Targets, host};
use stacktap_sampler::{Sampler, StartError};

use crate::config::default_sampler;
use crate::process::print;

const TRIAL_CPU_TIME: Duration = Duration::from_millis(100);

#[derive(Default)]
struct Report {
    has_failed: bool,
}

impl Report {
    /// Something without which stacktap does not start.
    fn require(&mut self, subject: impl Display, outcome: Result<(), impl Display>) {
        self.has_failed |= outcome.is_err();
        match outcome {
            Ok(()) => print(format_args!("ok    {subject}")),
            Err(remedy) => print(format_args!("FAIL  {remedy}")),
        }
    }

    /// Something without which it sees less.
    fn prefer(&self, subject: &str, holds: bool, remedy: &str) {
        print(if holds { format!("ok    {subject}") } else { format!("warn  {remedy}") });
    }
}

pub async fn examine(verbose: bool, allow_unsafe_kernel: bool) -> ExitCode {
    let mut report = Report::default();
    let version =
        host::KernelVersion::running().map_or("of an unknown version".into(), |version| version.to_string());
    report.require(format_args!("Linux {version}"), host::check_kernel(allow_unsafe_kernel));
    if host::old_kernel().is_some() {
        print("note  kernels before 5.10 are untested, and work only if their vendor has backported enough");
    }
    // Lockdown cannot be ruled out without securityfs, so a line is printed only when it is found.
    if let lockdown @ Err(_) = host::check_lockdown() {
        report.require("no lockdown", lockdown);
    }
    report.require("the kernel describes its types (BTF)", host::check_btf());
    report.require("this process may use eBPF and perf", host::check_capabilities());
    report.require("/proc shows this PID namespace", host::check_proc());
    if !report.has_failed {
        report.require(
            "a trial recording of this process has whole stacks",
            trial(verbose, allow_unsafe_kernel).await,
        );
    }

    let can = host::has_capability;
    report.prefer(
        "other processes' memory can be read",
        can(CapabilitySet::SYS_PTRACE),
        "other processes will have no script frames, and may have truncated stacks: grant CAP_SYS_PTRACE",
    );
    report.prefer(
        "other users' files can be read",
        can(CapabilitySet::DAC_READ_SEARCH | CapabilitySet::DAC_OVERRIDE),
        "other users' private files, and deleted ones, will truncate stacks: grant CAP_DAC_READ_SEARCH",
    );
    report.prefer(
        "deleted libraries can be read",
        can(CapabilitySet::CHECKPOINT_RESTORE | CapabilitySet::SYS_ADMIN),
        "a library that is deleted while in use will truncate stacks: grant CAP_CHECKPOINT_RESTORE",
    );
    report.prefer(
        "kernel frames can be named",
        KernelSymbols::are_visible(stacktap_host::live()),
        "kernel frames will have no names: grant CAP_SYSLOG, with kernel.kptr_restrict below 2",
    );
    print(match can(CapabilitySet::SYS_ADMIN) {
        true => "ok    probes can be attached",
        false => "note  kprobes, uprobes and USDT probes would need CAP_SYS_ADMIN",
    });
    report.prefer(
        "every process of the host is visible",
        crate::process::is_in_host_pid_namespace(),
        "only this PID namespace is visible: to profile the host, share its namespace (--pid=host, hostPID)",
    );
    ExitCode::from(u8::from(report.has_failed))
}

async fn trial(verbose: bool, allow_unsafe_kernel: bool) -> Result<(), String> {
    let mut options = default_sampler();
    options.kernel.frequency = 199;
    options.kernel.allow_unsafe_kernel = allow_unsafe_kernel;
    options.kernel.kernel_stacks = false;
    options.kernel.targets = Some(Targets { pids: vec![std::process::id()], ..Targets::default() });
    (options.discovery.docker, options.discovery.kubernetes) = (None, None);
    let mut sampler = Sampler::start(options).map_err(|error| match &error {
        StartError::Kernel(Error::Rejected { log, .. }) if verbose => format!("{error}\n{log}"),
        _ => error.to_string(),
    })?;

    let cpu_time = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let end = cpu_time() + TRIAL_CPU_TIME;
    while cpu_time() < end {}
    sampler.stop();

    let (mut samples, mut whole) = (0, 0);
    while let Some(profile) = sampler.next().await {
        let markers = profile.samples.iter().map(|sample| profile.truncation(sample.stack));
        // Stacks that the copy budget truncated are not counted: they only show that the machine is busy.
        for marker in
            markers.filter(|marker| marker.is_none_or(|marker| !marker.function.name.contains("copy budget")))
        {
            (samples, whole) = (samples + 1, whole + usize::from(marker.is_none()));
        }
    }
    match samples {
        0 => {
            Err("the CPU clock gave no samples: check that the hypervisor or sandbox supports perf events"
                .into())
        }
        _ if whole * 2 < samples => {
            Err(format!("only {whole} of {samples} trial stacks were whole: please report this"))
        }
        _ => Ok(()),
    }
}
