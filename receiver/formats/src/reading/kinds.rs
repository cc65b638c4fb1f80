//! The kind of a frame in a format that does not store kinds, as pprof and folded stacks do not.

use stacktap_model::{FrameKind, Function};

/// The names of kinds, with patterns for their source files. A frame that matches none is native.
const SOURCE_FILES: [(&str, &[&str]); 11] = [
    ("cpython", &["*.py", "<frozen *"]),
    ("ruby", &["*.rb", "*.ru", "*.erb"]),
    ("jvm", &["*.java", "*.kt", "*.scala"]),
    ("v8js", &["*.js", "*.mjs", "*.cjs", "*.ts"]),
    ("php", &["*.php"]),
    ("dotnet", &["*.cs", "*.fs", "*.vb"]),
    ("perl", &["*.pl", "*.pm"]),
    ("beam", &["*.erl", "*.ex", "*.exs"]),
    ("luajit", &["*.lua"]),
    ("go", &["*.go"]),
    ("rust", &["*.rs"]),
];

/// `module` is the name of the file that holds the machine code.
pub fn guess(function: &Function, module: &str) -> FrameKind {
    if ["[truncated: ", "[lost: "].iter().any(|start| function.name.starts_with(start)) {
        return FrameKind::Truncated;
    }
    if module.starts_with("[kernel") || module.ends_with("vmlinux") {
        return FrameKind::Kernel;
    }
    let fits = |pattern: &&str| {
        let (start, end) = pattern.split_once('*').unwrap_or_default();
        function.file.starts_with(start) && function.file.ends_with(end)
    };
    let found = SOURCE_FILES.iter().find(|(_, patterns)| patterns.iter().any(fits));
    found.and_then(|(name, _)| FrameKind::named(name)).unwrap_or(FrameKind::Native)
}
