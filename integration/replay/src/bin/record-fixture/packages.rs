//! Says whose bytes a fixture holds.

use std::fs;

use serde_json::Value;
use stacktap_integration::{command, run};
use stacktap_replay::{Manifest, Package, Sparse};

use crate::workloads::{APP, RUNTIME};

/// The packages of the files that have been read. `sources` has the memory first.
pub fn of(manifest: &Manifest, sources: &[Sparse]) -> Vec<Package> {
    let read = manifest.files.iter().zip(&sources[1..]).filter(|(_, source)| source.runs().next().is_some());
    let mut packages = Vec::new();
    for path in read.map(|(file, _)| &file.path).filter(|path| !path.starts_with(APP)) {
        let of_runtime = |path| from_unpacked(path).unwrap_or_else(|| from_conda(path));
        let package = path.strip_prefix(RUNTIME).map_or_else(|| from_debian(path), of_runtime);
        if !packages.contains(&package) {
            packages.push(package);
        }
    }
    packages
}

fn from_conda(path: &str) -> Package {
    let records = fs::read_dir(format!("{RUNTIME}/conda-meta")).unwrap().flatten();
    let mut records =
        records.filter_map(|entry| serde_json::from_slice::<Value>(&fs::read(entry.path()).ok()?).ok());
    let has_it =
        |record: &Value| record["files"].as_array().is_some_and(|files| files.contains(&path[1..].into()));
    let record = records.find(has_it).unwrap_or_else(|| panic!("no package has {path}"));
    let [name, version, licence] =
        ["name", "version", "license"].map(|key| record[key].as_str().unwrap().into());
    Package { name, version, licence }
}

/// By the list that `scripts/unpack-debian` leaves.
fn from_unpacked(path: &str) -> Option<Package> {
    let list = fs::read_to_string(format!("{RUNTIME}/.packages")).ok()?;
    let (name, version) =
        list.lines().find_map(|line| line.strip_suffix(path)?.strip_suffix('\t')?.split_once('\t'))?;
    Some(of_debian(name.into(), version.into()))
}

fn from_debian(path: &str) -> Package {
    let pattern = format!("*/{}", path.rsplit('/').next().unwrap());
    let name = run(&mut command(&["dpkg-query", "--search", &pattern])).split(':').next().unwrap().to_owned();
    let version = run(&mut command(&["dpkg-query", "--show", "--showformat=${Version}", &name]));
    of_debian(name, version)
}

fn of_debian(name: String, version: String) -> Package {
    Package { licence: format!("as in Debian's /usr/share/doc/{name}/copyright"), name, version }
}
