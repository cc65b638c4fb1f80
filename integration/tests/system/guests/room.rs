//! The oldest kernel's verifier has room for ten more runtimes.

#[path = "../../../../ebpf/compile.rs"]
mod compile;

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use regex_lite::{Captures, Regex};
use stacktap_integration::*;

const COPIES: usize = 10;
/// Words of C, of its flags and of its paths that the shared code happens not to use.
const KEPT_WORDS: &str =
    "TARGET_X86_64 case continue default do goto ifndef runtimes switch undef union while";

fn sources(test: &str) -> Vec<String> {
    shell(&format!("find c -name '*.h' {test}")).lines().map(String::from).collect()
}

/// Adds copies of the present runtimes in turn. Each name that only runtimes use gets the copy's number.
fn add_copies() {
    let [word, comment] = [r"\b[A-Za-z]\w+", "//.*"].map(|pattern| Regex::new(pattern).unwrap());
    let code = |path: &String| comment.replace_all(&fs::read_to_string(path).unwrap(), "").into_owned();
    let shared: String =
        sources("-not -path 'c/runtimes/*'").iter().map(code).chain([KEPT_WORDS.into()]).collect();
    let shared: HashSet<_> = word.find_iter(&shared).map(|word| word.as_str()).collect();
    let runtimes = sources("-path 'c/runtimes/*' -not -path 'c/runtimes/*/*' | sort");
    let files_of = |runtime: &String| sources(&format!("-path '{}[./]*'", runtime.trim_end_matches(".h")));
    let files: Vec<_> = runtimes.iter().map(files_of).collect();
    for (number, files) in files.iter().cycle().take(COPIES).enumerate() {
        let rename = |text: &str| {
            let suffix = |word: &str| if shared.contains(word) { String::new() } else { number.to_string() };
            word.replace_all(text, |found: &Captures| found[0].to_owned() + &suffix(&found[0])).into_owned()
        };
        for file in files {
            let copy = rename(file);
            fs::create_dir_all(Path::new(&copy).parent().unwrap()).unwrap();
            fs::write(copy, rename(&code(file))).unwrap();
        }
    }
    assert_eq!(sources("-path 'c/runtimes/*' -not -path 'c/runtimes/*/*'").len(), runtimes.len() + COPIES);
}

pub fn assert_ten_more_runtimes_load(machine: Machine) {
    let (target, folder) = match machine.is_arm64() {
        true => ("-DTARGET_ARM64", "aarch64-unknown-linux-gnu/emulated"),
        false => ("-DTARGET_X86_64", "quick"),
    };
    let loader = built(&format!("{folder}/examples/load_object"));
    shell(&format!("mkdir -p guest/app; cp {loader} guest/app; cp -r {}/ebpf/c .", repository().display()));
    add_copies();
    fs::write("c/runtime_list.h", compile::runtime_list(Path::new("c/runtimes"))).unwrap();
    let object = Path::new("guest/app/crowded.bpf.o");
    compile::kernel_side(&[target, "-Ic"], "c/programs/events.bpf.c", object);
    compile::drop_line_table(object);
    assert_eq!(machine.boot().shell("./load_object crowded.bpf.o"), "loaded\n");
}
