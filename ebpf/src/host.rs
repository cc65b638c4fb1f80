//! What the host must offer, checked before anything is loaded.

use std::fs;
use std::path::Path;

use rustix::thread::CapabilitySet;

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct KernelVersion(pub u32, pub u32, pub u32);

impl KernelVersion {
    /// The upstream release that the running kernel is based on.
    pub fn running() -> Option<Self> {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        Self::from_reports(
            &read("/proc/sys/kernel/osrelease"),
            &read("/proc/sys/kernel/version"),
            &read("/proc/version_signature"),
        )
    }

    /// Debian and Ubuntu put a patch level of 0 in the release, and the real one elsewhere.
    fn from_reports(release: &str, build: &str, ubuntu_signature: &str) -> Option<Self> {
        let release = Self::parse(release)?;
        let debian = build.split_once("Debian ").and_then(|(_, version)| Self::parse(version));
        let ubuntu = ubuntu_signature.split_whitespace().last().and_then(Self::parse);
        let same_series = |other: &Self| (other.0, other.1) == (release.0, release.1);
        Some([debian, ubuntu].into_iter().flatten().filter(same_series).fold(release, Self::max))
    }

    fn parse(text: &str) -> Option<Self> {
        let numeric = text.split(|c: char| !c.is_ascii_digit() && c != '.').next()?;
        let mut parts = numeric.split('.').map(|part| part.parse().ok());
        Some(Self(parts.next()??, parts.next()??, parts.next().flatten().unwrap_or(0)))
    }

    /// From 5.19, reading user memory takes a lock that the interrupted code may hold.
    fn can_deadlock(self) -> bool {
        (Self(5, 19, 0)..Self(6, 1, 36)).contains(&self) || (Self(6, 2, 0)..Self(6, 3, 10)).contains(&self)
    }
}

impl std::fmt::Display for KernelVersion {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{}.{}.{}", self.0, self.1, self.2)
    }
}

/// The running version, if it is below 5.10. Vendors backport eBPF, so only a failed load rules it out.
pub fn old_kernel() -> Option<KernelVersion> {
    KernelVersion::running().filter(|&version| version < KernelVersion(5, 10, 0))
}

pub fn check_kernel(allow_deadlock_risk: bool) -> Result<(), Error> {
    match KernelVersion::running() {
        Some(version) if version.can_deadlock() && !allow_deadlock_risk => {
            Err(Error::UnsafeKernel(version.to_string()))
        }
        _ => Ok(()),
    }
}

/// aya's loader would do without BTF that it cannot parse, and the programs would read the wrong fields.
pub fn check_btf() -> Result<(), Error> {
    match old_kernel() {
        _ if Path::new("/sys/kernel/btf/vmlinux").exists() => {
            aya::Btf::from_sys_fs().map(drop).map_err(Error::aya("read the kernel's BTF"))
        }
        Some(version) => Err(Error::OldKernel { version, cause: "it has no BTF".into() }),
        None => Err(Error::NoBtf),
    }
}

/// Passes where securityfs is not mounted.
pub fn check_lockdown() -> Result<(), Error> {
    let modes = fs::read_to_string("/sys/kernel/security/lockdown").unwrap_or_default();
    if modes.contains("[confidentiality]") { Err(Error::Lockdown) } else { Ok(()) }
}

/// PIDs from the kernel are looked up in /proc, so both must count in the same namespace.
pub fn check_proc() -> Result<(), Error> {
    let status = fs::read_to_string("/proc/self/status").map_err(|_| Error::ForeignProc)?;
    let numbers = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
    numbers
        .is_none_or(|numbers| numbers.split_whitespace().count() == 1)
        .then_some(())
        .ok_or(Error::ForeignProc)
}

/// Whether this process holds any one of the capabilities.
pub fn has_capability(any_of: CapabilitySet) -> bool {
    rustix::thread::capabilities(None).is_ok_and(|sets| sets.effective.intersects(any_of))
}

pub fn check_capabilities() -> Result<(), Error> {
    let missing: Vec<_> = [(CapabilitySet::BPF, "CAP_BPF"), (CapabilitySet::PERFMON, "CAP_PERFMON")]
        .into_iter()
        .filter(|(needed, _)| !has_capability(*needed | CapabilitySet::SYS_ADMIN))
        .map(|(_, name)| name)
        .collect();
    if missing.is_empty() { Ok(()) } else { Err(Error::Capabilities(missing.join(" and "))) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn can_deadlock(release: &str, build: &str, signature: &str) -> bool {
        KernelVersion::from_reports(release, build, signature).unwrap().can_deadlock()
    }

    #[test]
    fn the_deadlock_spans_the_unpatched_releases() {
        for release in ["5.19.0", "5.19.17-arch1", "6.0.19", "6.1.35", "6.2.16", "6.3.9-200.fc38.x86_64"] {
            assert!(can_deadlock(release, "", ""), "{release}");
        }
        for release in ["5.10.0", "5.18.19", "6.1.36", "6.1.112+", "6.3.10", "6.4", "7.0.0-rc1"] {
            assert!(!can_deadlock(release, "", ""), "{release}");
        }
    }

    #[test]
    fn distributions_report_their_patch_level_elsewhere() {
        assert!(can_deadlock("6.1.0-9-amd64", "#1 SMP Debian 6.1.27-1 (2023-05-08)", ""));
        assert!(!can_deadlock("6.1.0-10-amd64", "#1 SMP Debian 6.1.38-1 (2023-07-14)", ""));
        assert!(!can_deadlock("6.1.0-1020-oem", "#20-Ubuntu SMP", "Ubuntu 6.1.0-1020.20-oem 6.1.43\n"));
        assert!(can_deadlock("6.2.0-39-generic", "#40-Ubuntu SMP", "Ubuntu 6.2.0-39.40-generic 6.2.16\n"));
    }
}
