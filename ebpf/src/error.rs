use std::io;

use crate::host::{self, KernelVersion};

/// Why sampling cannot start. Each message names its remedy.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("missing {0}: run stacktap as root (with sudo), or grant the capabilities")]
    Capabilities(String),
    #[error("the kernel refused to {0}: {remedy}", remedy = crate::refusal::remedy())]
    Refused(&'static str),
    #[error(
        "Linux {version} is too old ({cause}): stacktap needs 5.10 or later, or a vendor's kernel with the same eBPF features"
    )]
    OldKernel { version: KernelVersion, cause: String },
    #[error(
        "the kernel's lockdown is in confidentiality mode, where eBPF may not read kernel memory: boot with lockdown=integrity"
    )]
    Lockdown,
    #[error(
        "Linux {0} can deadlock when a profiler reads user memory: upgrade to 6.1.36, 6.3.10, 6.4 or \
         later. If your vendor has patched it, set `allow_unsafe_kernel: true` or pass --allow-unsafe-kernel"
    )]
    UnsafeKernel(String),
    #[error(
        "this kernel has no BTF at /sys/kernel/btf/vmlinux: mount /sys, or use a kernel built with CONFIG_DEBUG_INFO_BTF"
    )]
    NoBtf,
    #[error(
        "/proc does not show this PID namespace: mount a new one (`mount -t proc proc /proc`, or unshare's --mount-proc)"
    )]
    ForeignProc,
    #[error(
        "the kernel would not load the eBPF sampler ({summary}): please report this, with the output of `stacktap doctor --verbose`"
    )]
    Rejected { summary: String, log: String },
    #[error("cannot sample {event}: {reason}")]
    Event { event: String, reason: String },
    #[error("cannot {action}: {source}")]
    Io { action: &'static str, source: io::Error },
}

impl Error {
    pub(crate) fn io(action: &'static str) -> impl Fn(io::Error) -> Self {
        move |source| match source.kind() {
            io::ErrorKind::PermissionDenied => Self::Refused(action),
            _ => Self::Io { action, source },
        }
    }

    /// Reduces one of aya's errors to its cause.
    pub(crate) fn aya<E: std::error::Error + 'static>(action: &'static str) -> impl Fn(E) -> Self {
        move |error| {
            let chain =
                || std::iter::successors(Some(&error as &dyn std::error::Error), |error| error.source());
            let os_error = chain().find_map(|error| error.downcast_ref::<io::Error>()?.raw_os_error());
            let log = chain().map(ToString::to_string).collect::<Vec<_>>().join(": ");
            match os_error {
                Some(libc::EPERM) => Self::Refused(action),
                Some(code @ (libc::ENOMEM | libc::EMFILE)) => {
                    Self::io(action)(io::Error::from_raw_os_error(code))
                }
                Some(code) => {
                    Self::rejected(format!("{action}: {}", io::Error::from_raw_os_error(code)), log)
                }
                None => Self::rejected(log.lines().next().unwrap_or(action).into(), log),
            }
        }
    }

    /// A failed load is our fault only if the host does not account for it.
    fn rejected(summary: String, log: String) -> Self {
        // A container has no securityfs. There the verifier's words for the withheld helper give it away.
        // It has this name, since aya falls back on it where bpf_probe_read_kernel is missing.
        let withholds_helper = ["unknown func", "cannot use helper"]
            .iter()
            .any(|words| log.contains(&format!("{words} bpf_probe_read#")));
        match host::old_kernel() {
            _ if withholds_helper || host::check_lockdown().is_err() => Self::Lockdown,
            Some(version) => Self::OldKernel { version, cause: summary },
            None => Self::Rejected { summary, log },
        }
    }
}
