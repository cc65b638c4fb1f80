//! Lines and inlined calls from DWARF: of real programs, split, and as other compilers write it.

use std::path::{Path, PathBuf};

use stacktap_binary::{Demangle, Executable, Faults, Symbolizer, SymbolizerOptions};
use stacktap_host::{OpenFile, Root};
use stacktap_integration::workloads::script;
use stacktap_integration::*;

/// The samples in the function `total`, of a recording that has no warning.
fn record_total(total: &str) -> Samples {
    let Recording { samples, log } = record(&["./inlined", "600"]);
    assert!(!log.contains(" WARN "), "{log}");
    samples.within(total)
}

#[track_caller]
fn assert_inlined(samples: &Samples, (total, call_line): (&str, i64), (file, line): (&str, i64)) {
    samples.assert_share(0.95, "in the inlined function, at its lines", |sample| {
        let is_in_place =
            |price: &Frame| price.is_inlined && price.file.ends_with(file) && price.line == line;
        sample.frame("price").is_some_and(is_in_place) && sample.frame(total).unwrap().line == call_line
    });
}

fn build_split(compiler: &str) {
    shell(&format!(
        "rm -rf build *.dw?; mkdir build; cd build; {compiler} -O2 -gsplit-dwarf -c {}; gcc inlined.o -o ../inlined",
        script("inlined.c")
    ));
}

#[test]
fn split_dwarf_has_its_inlined_calls() {
    isolated(|| {
        for (compiler, afterwards) in [
            ("gcc -gdwarf-5", ""),
            ("gcc -gdwarf-4", "mv build/inlined.dwo ."),
            ("gcc -gdwarf-4", "dwp -o inlined.dwp build/inlined.dwo; rm -r build"),
            ("clang -gdwarf-5", ""),
        ] {
            build_split(compiler);
            shell(afterwards);
            assert_inlined(&record_total("total"), ("total", 14), ("inlined.c", 8));
        }
    });
}

#[test]
fn a_split_unit_of_another_build_is_not_used() {
    isolated(|| {
        build_split("gcc -g -Dprice=older");
        shell("mv build/inlined.dwo stale");
        build_split("gcc -g");
        shell("mv stale build/inlined.dwo");
        record_total("total").assert_share(1.0, "only a line", |sample| {
            sample.frame("older").is_none() && sample.frame("total").unwrap().line > 0
        });
    });
}

#[test]
#[ignore = "make test-all"]
fn zigs_dwarf_has_its_inlined_calls() {
    isolated(|| {
        shell(&format!(
            "ZIG_GLOBAL_CACHE_DIR=$PWD/cache {} build-exe {}",
            built("rig/zig/bin/zig"),
            script("inlined.zig")
        ));
        assert_inlined(&record_total("inlined.total"), ("inlined.total", 9), ("inlined.zig", 5));
    });
}

/// A function's name, the end of its file's path, and a line. LLVM 14 repeats the start of a relative path.
type Place = (String, PathBuf, u32);

fn place(name: &str, file: &str, line: u32) -> Place {
    (name.into(), Path::new(file).components().rev().take(2).collect(), line)
}

/// The outermost function is named by its symbol, and LLVM may choose another alias. So that name is left out.
fn without_outer_name(mut places: Vec<Place>) -> Vec<Place> {
    places.last_mut().into_iter().for_each(|outermost| outermost.0.clear());
    places
}

fn places_by_llvm(path: &str, addresses: &[u64]) -> Vec<Vec<Place>> {
    let mut llvm = command(&["llvm-symbolizer", "--no-demangle", "--output-style=JSON", "--obj", path]);
    let output = run(llvm.args(addresses.iter().map(|address| format!("{address:#x}"))));
    let of_frame = |frame: &serde_json::Value| {
        let text = |key| frame[key].as_str().unwrap();
        place(text("FunctionName"), text("FileName"), frame["Line"].as_u64().unwrap() as u32)
    };
    let answers: Vec<serde_json::Value> = serde_json::from_str(&output).unwrap();
    answers.iter().map(|answer| answer["Symbol"].as_array().unwrap().iter().map(of_frame).collect()).collect()
}

/// One was optimised as a whole, one has a compressed debug file, and one is in Rust.
#[test]
fn the_lines_of_real_programs_are_those_that_llvm_finds() {
    let (host, faults) = (stacktap_host::live(), Faults::default());
    let root = Root::open(host, "/").unwrap();
    for path in [
        built("rig/python-3.12/bin/python3.12"),
        "/lib/x86_64-linux-gnu/libc.so.6".into(),
        built("rig/names-rs"),
    ] {
        let file = OpenFile::open(host, Path::new(&path), 0).unwrap();
        let executable = Executable::open(file, Path::new(&path), &[&root], &faults).unwrap();
        let code = executable.code();
        let addresses = Vec::from_iter(code.clone().step_by((code.end - code.start) as usize / 600));
        let options = SymbolizerOptions {
            demangle: Demangle::Off,
            dwarf: true,
            cache_bytes: 1 << 30,
            debuginfod: None,
        };
        let frames = Symbolizer::new(options).unwrap().frames(&executable, &addresses);
        let (mut compared, mut inlined) = (0, 0);
        for (frame, expected) in frames.iter().zip(places_by_llvm(&path, &addresses)) {
            let found =
                frame.lines.iter().map(|line| place(&line.function.name, &line.function.file, line.number));
            // Between two functions there is nothing to name.
            if expected[0].2 > 0 && !frame.lines[0].function.name.contains("+0x") {
                let [found, expected] = [found.collect(), expected].map(without_outer_name);
                assert_eq!(found, expected, "at {:#x} in {path}", frame.address);
                (compared, inlined) = (compared + 1, inlined + usize::from(found.len() > 1));
            }
        }
        assert!(compared > 400 && inlined > 50, "{path}: {compared} addresses, {inlined} of them inlined");
    }
    assert_eq!(faults.count(), 0);
}
