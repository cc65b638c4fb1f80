//! The events that a file or a process offers.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use stacktap_binary::{Demangle, Executable, Faults};
use stacktap_host::{Root, live};

use super::sites;
use super::task::root_of;
use crate::common::procfs;

/// Gives each event as `-e` takes it, a file's static probes first. `target` is a PID if it is a number.
pub fn list_probes(target: &Path, mut emit: impl FnMut(&str)) -> Result<(), String> {
    let Some(pid) = target.to_str().and_then(|text| text.parse().ok()) else {
        let root = Root::open(live(), "/").map_err(|error| error.to_string())?;
        return list_file(target, &root, std::process::id(), &mut emit);
    };
    let unreadable = || format!("there is no process {pid}, or it cannot be read without root");
    let (root, snapshot) = root_of(pid).zip(procfs::snapshot(live(), pid, pid, 0)).ok_or_else(unreadable)?;
    let files = snapshot.mappings.iter().filter(|mapping| mapping.file.inode != 0);
    for path in files.map(|mapping| PathBuf::from(OsStr::from_bytes(&mapping.path))).collect::<BTreeSet<_>>()
    {
        if let Err(problem) = list_file(&path, &root, pid, &mut emit) {
            tracing::warn!("{problem}");
        }
    }
    Ok(())
}

fn list_file(file: &Path, root: &Root, pid: u32, emit: &mut impl FnMut(&str)) -> Result<(), String> {
    let shown = stacktap_model::clean_text(file.as_os_str().as_bytes());
    let (path, file) = sites::open_in(file, root, pid)
        .ok_or_else(|| format!("{shown}: there is no such file, or it cannot be read"))?;
    let failure = |error| format!("{shown}: {error}");
    let executable = Executable::open(file, &path, &[root], &Faults::default()).map_err(failure)?;
    let probes = executable.static_probes().map_err(failure)?;
    let probes: BTreeSet<_> = probes
        .iter()
        .map(|probe| format!("usdt:{}:{}:{}", executable.path(), probe.provider, probe.name))
        .collect();
    let mut functions = BTreeSet::new();
    executable
        .for_each_function(|entry| functions.extend((!entry.is_indirect).then(|| entry.name(Demangle::Full))))
        .map_err(failure)?;
    probes.iter().for_each(|event| emit(event));
    functions.iter().for_each(|name| emit(&format!("uprobe:{}:{name}", executable.path())));
    Ok(())
}
