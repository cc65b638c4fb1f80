//! Lists the runtimes' walkers for the C compiler, so that a new one needs no other edit on that side.

use std::fmt::Write;
use std::path::Path;

/// Includes each `NAME.h` of the folder, gives it a number as `WALKER_NAME`, and defines `EACH_RUNTIME`.
pub fn header(folder: &Path) -> String {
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
