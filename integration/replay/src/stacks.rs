//! A profile's stacks in a form that can be compared exactly.

use std::fmt;

use stacktap_model::{FrameKind, Profile, Resource};

#[derive(Clone, Debug, PartialEq)]
pub struct Frame {
    pub kind: FrameKind,
    pub name: String,
    pub file: String,
    pub line: u32,
}

#[derive(Clone, Debug)]
pub struct Stack {
    pub resource: Resource,
    /// Root first.
    pub frames: Vec<Frame>,
}

impl Stack {
    /// One for each sample, in the order of their times.
    pub fn all_in(profile: &Profile) -> Vec<Self> {
        let mut samples = profile.samples.clone();
        samples.sort_by_key(|sample| sample.unix_nanos);
        let stack = |sample: stacktap_model::Sample| {
            let frames = profile.lines(sample.stack).rev().map(|(frame, line)| Frame {
                kind: frame.kind,
                name: line.function.name.to_string(),
                file: line.function.file.to_string(),
                line: line.number,
            });
            Self { resource: profile.resources[sample.resource as usize].clone(), frames: frames.collect() }
        };
        samples.into_iter().map(stack).collect()
    }

    /// The process's name and then each function's, as in a folded file.
    pub fn folded(&self) -> String {
        Vec::from_iter([&*self.resource.name].into_iter().chain(self.frames.iter().map(|frame| &*frame.name)))
            .join(";")
    }
}

/// A line for each frame. That of a script starts with its kind, and ends with its place.
impl fmt::Display for Stack {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.frames.iter().try_for_each(|Frame { kind, name, file, line }| match kind.is_script() {
            true => writeln!(out, "{}: {name} ({file}:{line})", kind.as_str()),
            false => writeln!(out, "{name}"),
        })
    }
}
