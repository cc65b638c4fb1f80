//! Compiles the kernel side. The build script uses this, and so does the test that adds runtimes to it.

use std::fmt::Write;
use std::path::Path;
use std::process::Command;

pub fn clang() -> String {
    std::env::var("CLANG").unwrap_or_else(|_| "clang".into())
}

/// Lists the runtimes' walkers for the C compiler, so that a new one needs no other edit on that side.
///
/// It includes each `NAME.h` of the folder, gives it a number as `WALKER_NAME`, and defines `EACH_RUNTIME`.
pub fn runtime_list(folder: &Path) -> String {
    let files = folder.read_dir().expect("the folder of the runtimes can be read").flatten();
    let mut names: Vec<_> =
        files.filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".h")?.to_owned())).collect();
    names.sort();
    let (mut text, mut each) = (String::new(), String::new());
    for (name, number) in names.iter().zip(1..) {
        let _ =
            writeln!(text, "#include \"runtimes/{name}.h\"\n#define WALKER_{} {number}", name.to_uppercase());
        let _ = write!(each, " each({name}, {number}, __VA_ARGS__)");
    }
    text + "#define EACH_RUNTIME(each, ...)" + &each + "\n"
}

pub fn kernel_side(flags: &[&str], source: &str, object: &Path) {
    let clang = clang();
    let status = Command::new(&clang)
        .args(["-target", "bpfel", "-mcpu=v2", "-O2", "-g", "-Wall", "-Werror", "-fno-strict-aliasing"])
        .args(flags)
        .args(["-fdebug-compilation-dir=.", "-c", source, "-o"])
        .arg(object)
        .status()
        .unwrap_or_else(|error| panic!("cannot run `{clang}` ({error}): install clang 14 or later"));
    assert!(status.success(), "clang could not compile the eBPF programs");
}

/// aya gives each function room for the whole table, which would be the peak of the agent's memory. Only the
/// verifier's log uses it, so a build with debug information keeps it.
pub fn drop_line_table(object: &Path) {
    // The magic number, version, flags and size of the header of `.BTF.ext`.
    const HEADER: [u8; 8] = [0x9f, 0xeb, 1, 0, 32, 0, 0, 0];
    const LINE_TABLE_SIZE: std::ops::Range<usize> = 20..24;
    let mut bytes = std::fs::read(object).expect("clang has written the object");
    let start = bytes.windows(HEADER.len()).position(|window| window == HEADER).expect("it has `.BTF.ext`");
    bytes[start..][LINE_TABLE_SIZE].fill(0);
    std::fs::write(object, bytes).expect("the object is writable");
}
