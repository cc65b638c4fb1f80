//! Runs hostile files through every operation that the agent performs on an executable.

use std::path::Path;
use std::process::Command;

use stacktap_model::Frame;

use crate::{Demangle, Executable, Faults, Symbolizer, SymbolizerOptions, debug_file};

/// Builds a file of `fuzz/seeds`, with as little padding as can be.
fn seed(source: &str, flags: &[&str]) -> Vec<u8> {
    let output = tempfile::NamedTempFile::new().unwrap();
    let mut clang = Command::new(std::env::var("CLANG").unwrap_or("clang".into()));
    clang
        .current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../../fuzz/seeds"))
        .args([source, "-o"])
        .arg(output.path());
    clang.args([
        "-shared",
        "-fPIC",
        "-Wno-unused-command-line-argument",
        "-nostdlib",
        "-Wl,--build-id,-z,noseparate-code,-z,norelro,-z,max-page-size=16",
    ]);
    assert!(clang.args(flags).status().expect("clang is installed").success());
    std::fs::read(output.path()).unwrap()
}

fn open(bytes: &[u8]) -> Option<Executable> {
    Executable::parse(bytes.to_vec().into(), Path::new("hostile"), &Faults::default()).ok()
}

/// Whether it has more than the one row that any range gets.
fn has_rows(executable: &Executable) -> bool {
    let start = executable.code().start;
    let rows = executable.rows(start..start + (32 << 10)).unwrap();
    assert!(rows[0].address == start && rows.is_sorted_by(|a, b| a.address < b.address && a.rule != b.rule));
    rows.len() > 1
}

fn frames(executable: &Executable, dwarf: bool) -> Vec<Frame> {
    let options =
        SymbolizerOptions { demangle: Demangle::Full, dwarf, cache_bytes: 32 << 20, debuginfod: None };
    let addresses: Vec<_> = executable.code().step_by(12).take(128).collect();
    let frames = Symbolizer::new(options).unwrap().frames(executable, &addresses);
    assert_eq!(frames.len(), addresses.len());
    for function in frames.iter().flat_map(|frame| &frame.lines).map(|line| &line.function) {
        assert!(![&function.name, &function.file].iter().any(|text| text.contains(char::is_control)));
    }
    frames
}

fn has_inlined_call(frames: &[Frame]) -> bool {
    frames.iter().any(|frame| frame.lines.len() > 1)
}

#[test]
fn fuzz_unwind_rows() {
    let seeds = [
        seed("library.c", &["-O2", "-s"]),
        seed("library.c", &["-O2", "-s", "-Wl,--no-eh-frame-hdr"]),
        seed("library.c", &["-O2", "-gline-tables-only", "-fno-asynchronous-unwind-tables"]),
    ];
    stacktap_fuzz::run("unwind_rows", &seeds, |bytes| open(bytes).is_some_and(|file| has_rows(&file)));
}

#[test]
fn fuzz_go_tables() {
    stacktap_fuzz::run("go_tables", &[seed("go.s", &["-s"])], |bytes| {
        let Some(file) = open(bytes).filter(Executable::is_go) else { return false };
        let _ = (file.go_version(), file.has_go_function("runtime.systemstack"));
        has_rows(&file) & has_inlined_call(&frames(&file, false))
    });
}

#[test]
fn fuzz_symbols() {
    let seeds = ["-gz=none", "-gz=zlib", "-Wl,--compress-debug-sections=zstd"]
        .map(|compression| seed("library.c", &["-O2", "-g", compression]));
    stacktap_fuzz::run("symbols", &seeds, |bytes| {
        let Some(file) = open(bytes) else { return false };
        for symbol in file.symbols(["bare", "imported"]).into_iter().flatten() {
            file.bytes_at(symbol.address, 16);
            file.functions_at([symbol.address]);
        }
        file.thread_variable("in_thread", true, &[16, 18, 36]);
        file.bias(0x1000..0x2000, 0);
        has_inlined_call(&frames(&file, true))
    });
}

#[test]
fn fuzz_debug_links() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("full"), seed("library.c", &["-O2"])).unwrap();
    let split = "printf 'shared\\0abcd' >supplement && xz --keep --lzma2=dict=4KiB full && \
        objcopy --strip-all --add-gnu-debuglink=full --add-section .gnu_debugdata=full.xz \
        --add-section .gnu_debugaltlink=supplement full stripped";
    let status = Command::new("sh").args(["-c", split]).current_dir(&folder).status();
    assert!(status.unwrap().success(), "binutils and xz are installed");
    stacktap_fuzz::run("debug_links", &[std::fs::read(folder.path().join("stripped")).unwrap()], |bytes| {
        let Some(file) = open(bytes) else { return false };
        debug_file::find(&file.elf, Path::new("/hostile"), file.build_ids().gnu.as_deref(), &[], 0);
        debug_file::supplement(&file.elf, Path::new("/hostile"), &[]);
        frames(&file, false).iter().any(|frame| &*frame.lines[0].function.name == "bare")
    });
}

#[test]
fn fuzz_probe_notes() {
    stacktap_fuzz::run("probe_notes", &[seed("library.c", &["-O2"])], |bytes| {
        let Some(file) = open(bytes) else { return false };
        let _ = file.for_each_function(|function| drop(function.name(Demangle::Simplified)));
        file.static_probes().is_ok_and(|probes| !probes.is_empty())
    });
}
