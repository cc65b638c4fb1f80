//! Attaches programs to tracepoints and kernel functions.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use perf_event_open_sys::bindings as perf;
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};

use crate::Nearest;
use crate::perf::{Scope, open_with_program};

/// The reasons are for users.
type Result<T> = std::result::Result<T, String>;

pub(crate) fn tracepoint(category: &str, name: &str, program: BorrowedFd<'_>) -> Result<OwnedFd> {
    let (events, _mount) = tracefs_events()?;
    let Some(id) = fs::read_to_string(events.join(category).join(name).join("id"))
        .ok()
        .and_then(|id| id.trim().parse().ok())
    else {
        let wanted = format!("{category}:{name}");
        let mut nearest = Nearest::to(&wanted);
        let folders =
            |path| fs::read_dir(path).into_iter().flatten().flatten().filter(|entry| entry.path().is_dir());
        for category in folders(events) {
            for name in folders(category.path()) {
                nearest.consider(&format!(
                    "{}:{}",
                    category.file_name().display(),
                    name.file_name().display()
                ));
            }
        }
        return Err(format!("this kernel has no such tracepoint: {nearest}"));
    };
    let attributes =
        perf::perf_event_attr { type_: perf::PERF_TYPE_TRACEPOINT, config: id, ..Default::default() };
    open_with_program(attributes, Scope::Everywhere, program).map_err(explain)
}

/// Where tracefs is not mounted, a mount is made that is attached nowhere and ends with its descriptor.
fn tracefs_events() -> Result<(PathBuf, Option<OwnedFd>)> {
    let mounted = ["/sys/kernel/tracing/events", "/sys/kernel/debug/tracing/events"].map(PathBuf::from);
    if let Some(events) = mounted.into_iter().find(|events| events.is_dir()) {
        return Ok((events, None));
    }
    let mount = fsopen("tracefs", FsOpenFlags::FSOPEN_CLOEXEC).and_then(|context| {
        fsconfig_create(&context)?;
        fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
    });
    let mount = mount.map_err(|error| {
        format!("tracepoints need tracefs ({error}): mount it at /sys/kernel/tracing, or grant CAP_SYS_ADMIN")
    })?;
    Ok((format!("/proc/self/fd/{}/events", mount.as_raw_fd()).into(), Some(mount)))
}

/// The compiler may have renamed the function, or made several copies of it.
pub(crate) fn kprobe(symbol: &str, program: BorrowedFd<'_>) -> Result<Vec<OwnedFd>> {
    let type_ = probe_type("kprobe").ok_or("this kernel has no kprobes (CONFIG_KPROBE_EVENTS)")?;
    let mut names = Vec::new();
    let is_copy = |suffix: &str| {
        suffix.is_empty()
            || ([".isra.", ".constprop.", ".llvm."].iter().any(|kind| suffix.starts_with(kind))
                && !suffix.contains(".cold"))
    };
    for_each_kernel_function(|name| {
        names.extend(name.strip_prefix(symbol).is_some_and(is_copy).then(|| name.to_owned()))
    });
    if names.is_empty() {
        let mut nearest = Nearest::to(symbol);
        for_each_kernel_function(|name| nearest.consider(name));
        return Err(format!("this kernel has no such function: {nearest}"));
    }
    names.sort();
    if names.windows(2).any(|pair| pair[0] == pair[1]) {
        return Err("several of the kernel's functions have that name".into());
    }
    let attach = |name: String| {
        let name = CString::new(name)?;
        let mut attributes = perf::perf_event_attr { type_, ..Default::default() };
        attributes.__bindgen_anon_3.kprobe_func = name.as_ptr() as u64;
        open_with_program(attributes, Scope::Everywhere, program)
    };
    names.into_iter().map(attach).collect::<io::Result<_>>().map_err(|error| match error.kind() {
        io::ErrorKind::InvalidInput => "the kernel lets no probe into that function".into(),
        _ => explain(error),
    })
}

fn for_each_kernel_function(mut visit: impl FnMut(&str)) {
    let lines = File::open("/proc/kallsyms")
        .into_iter()
        .flat_map(|file| BufReader::new(file).lines().map_while(io::Result::ok));
    for line in lines {
        let mut words = line.split_ascii_whitespace().skip(1);
        if let (Some("t" | "T" | "w" | "W"), Some(name)) = (words.next(), words.next())
            && !name.starts_with("__pfx_")
        {
            visit(name);
        }
    }
}

/// The number by which perf knows kprobes or uprobes.
pub(crate) fn probe_type(kind: &str) -> Option<u32> {
    fs::read_to_string(format!("/sys/bus/event_source/devices/{kind}/type")).ok()?.trim().parse().ok()
}

pub(crate) fn explain(error: io::Error) -> String {
    match error.kind() {
        io::ErrorKind::PermissionDenied => {
            format!("{error}: grant CAP_SYS_ADMIN, and check that lockdown allows probes")
        }
        _ => error.to_string(),
    }
}
