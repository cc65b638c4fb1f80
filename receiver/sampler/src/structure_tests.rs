//! The shape that the crate's documentation describes.

use std::fs;
use std::path::{Path, PathBuf};

/// Each may use only those before it, and what the crate's root exports of `options` and `statistics`.
const ORDER: [&str; 24] = [
    "common",
    "options",
    "statistics",
    "priority",
    "ingest",
    "files",
    "processes",
    "filter",
    "attach",
    "script_code",
    "unwind",
    "merge",
    "labels",
    "traces",
    "aggregate",
    "memory",
    "waits",
    "naming",
    "attribution",
    "probes",
    "limiter",
    "finisher",
    "engine",
    "sampler",
];

fn sources(path: &Path) -> Vec<PathBuf> {
    match fs::read_dir(path) {
        Ok(entries) => entries.flat_map(|entry| sources(&entry.unwrap().path())).collect(),
        Err(_) => vec![path.into()],
    }
}

/// Each source file, with the module at the top of its path, and its text.
fn modules() -> impl Iterator<Item = (PathBuf, String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    sources(&root).into_iter().filter(|path| !path.ends_with("structure_tests.rs")).map(move |path| {
        let top = Path::new(path.strip_prefix(&root).unwrap().iter().next().unwrap()).file_stem().unwrap();
        let (top, text) = (top.to_str().unwrap().to_owned(), fs::read_to_string(&path).unwrap());
        (path, top, text)
    })
}

#[test]
fn a_stage_uses_only_those_before_it() {
    let rank = |module: &str| ORDER.iter().position(|known| *known == module);
    for (path, module, text) in modules().filter(|(_, module, _)| !["lib", "replay"].contains(&&**module)) {
        let own = rank(&module).unwrap_or_else(|| panic!("{module} has no place in the order"));
        for rest in text.split("crate::").skip(1) {
            let named =
                if rest.starts_with('{') { rest.split('}').next() } else { rest.split([':', ';']).next() };
            for used in named.unwrap().split(|letter: char| !letter.is_alphanumeric() && letter != '_') {
                assert!(rank(used) <= Some(own), "{} uses {used}", path.display());
            }
        }
    }
}

#[test]
fn the_sampler_names_no_language() {
    let runtimes = ["hotspot", "jvm", "v8", "node.js", "yjit"];
    let words: Vec<_> =
        stacktap_runtimes::LANGUAGES.iter().map(|language| language.key).chain(runtimes).collect();
    for (path, _, text) in modules() {
        let text = text.to_lowercase();
        assert_eq!(words.iter().find(|word| text.contains(*word)), None, "{}", path.display());
    }
}

#[test]
fn the_stages_reach_the_machine_only_through_the_host() {
    // Probes in files have a thread of their own, and the others start and limit the real threads.
    for (path, _, text) in
        modules().filter(|(_, module, _)| !["probes", "limiter", "sampler"].contains(&&**module))
    {
        let direct = ["std::fs", "Instant", "SystemTime", "clock_gettime", "thread::sleep", "live()"];
        assert_eq!(direct.iter().find(|call| text.contains(*call)), None, "{}", path.display());
    }
}
