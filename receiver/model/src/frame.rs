use std::sync::Arc;

use smallvec::{SmallVec, smallvec};

/// One place in code, with its names.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    pub kind: FrameKind,
    pub mapping: Option<Arc<Mapping>>,
    /// In the file's own numbering, so that it is the same in every process.
    pub address: u64,
    pub lines: Lines,
}

/// Never empty. Inlined functions come first, the innermost foremost.
pub type Lines = SmallVec<[Line; 1]>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FrameKind {
    Native,
    Kernel,
    Go,
    Rust,
    /// Of a language whose runtime, and not a file of code, has named the frame.
    Script(ScriptKind),
    /// What stands for the frames that a stack has lost, as a rule at its root.
    Truncated,
}

/// An index into `SCRIPT_KINDS`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ScriptKind(u8);

/// Every value of OpenTelemetry's `profile.frame.type` that stands for a runtime, whether stacktap walks it or not.
const SCRIPT_KINDS: [&str; 9] = ["cpython", "ruby", "jvm", "v8js", "php", "dotnet", "perl", "beam", "luajit"];

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Line {
    pub function: Arc<Function>,
    /// 0 when unknown.
    pub number: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Function {
    pub name: Box<str>,
    /// The mangled name; empty when it is the same as `name`.
    pub system_name: Box<str>,
    /// Empty when unknown.
    pub file: Box<str>,
    /// The line of its declaration; 0 when unknown.
    pub start_line: u32,
}

/// A file of code, and the addresses that its code spans.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Mapping {
    pub file_name: String,
    /// Where the process has the file; empty when unknown. Only saved files hold it, so that other tools find
    /// the code.
    pub path: String,
    pub start: u64,
    pub limit: u64,
    pub file_offset: u64,
    pub build_ids: BuildIds,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct BuildIds {
    pub gnu: Option<String>,
    pub go: Option<String>,
    /// OpenTelemetry's hash of the file's head, tail and length.
    pub htlhash: Option<String>,
}

impl FrameKind {
    /// The kind's name, which is its value of OpenTelemetry's `profile.frame.type`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Native => "native",
            Self::Kernel => "kernel",
            Self::Go => "go",
            Self::Rust => "rust",
            Self::Script(ScriptKind(index)) => SCRIPT_KINDS[usize::from(index)],
            // No standard value fits. This is the one that OpenTelemetry's own profiler uses.
            Self::Truncated => "abort-marker",
        }
    }

    /// The kind that has this name.
    pub fn named(name: &str) -> Option<Self> {
        let scripts = (0..SCRIPT_KINDS.len() as u8).map(|index| Self::Script(ScriptKind(index)));
        let others = [Self::Native, Self::Kernel, Self::Go, Self::Rust, Self::Truncated];
        others.into_iter().chain(scripts).find(|kind| kind.as_str() == name)
    }

    /// For a constant. A name that no runtime has does not compile.
    pub const fn script(name: &str) -> Self {
        let mut index = 0;
        while !SCRIPT_KINDS[index].as_bytes().eq_ignore_ascii_case(name.as_bytes()) {
            index += 1;
        }
        Self::Script(ScriptKind(index as u8))
    }

    pub fn is_script(self) -> bool {
        matches!(self, Self::Script(_))
    }
}

impl Function {
    pub fn named(name: impl Into<Box<str>>) -> Arc<Self> {
        Arc::new(Self { name: name.into(), ..Self::default() })
    }
}

impl Line {
    /// The lines of a frame of which only the function is known.
    pub fn only(function: Arc<Function>) -> Lines {
        smallvec![Self { function, number: 0 }]
    }
}

impl Frame {
    /// A frame that belongs to no file.
    pub fn named(kind: FrameKind, name: impl Into<Box<str>>) -> Self {
        Self { kind, mapping: None, address: 0, lines: Line::only(Function::named(name)) }
    }

    /// The name of the file of code, or an empty text.
    pub fn module(&self) -> &str {
        self.mapping.as_ref().map_or("", |mapping| &mapping.file_name)
    }

    pub fn truncated(reason: &str) -> Self {
        Self::named(FrameKind::Truncated, format!("[truncated: {reason}]"))
    }
}

#[cfg(test)]
mod tests {
    use super::FrameKind;

    #[test]
    fn each_kind_is_found_by_its_name() {
        for name in super::SCRIPT_KINDS {
            assert_eq!(
                (FrameKind::script(name).as_str(), FrameKind::named(name)),
                (name, Some(FrameKind::script(name)))
            );
        }
        assert_eq!([FrameKind::named("kernel"), FrameKind::named("cobol")], [Some(FrameKind::Kernel), None]);
    }
}
