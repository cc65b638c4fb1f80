//! What is known of a piece of script code once it has been read.

use std::ops::Range;

use crate::Compiled;

/// Beyond this many, code has no lines. It bounds a table at 512 KiB.
const MAX_SPANS: usize = 1 << 16;

/// The same for every process that runs this code.
#[derive(Debug, Default, PartialEq, Eq, Hash)]
pub struct ScriptCode {
    pub name: Box<str>,
    /// Empty for a method that is written in C, which takes its caller's file and line.
    pub file: Box<str>,
    pub lines: Lines,
    /// In place of the lines, for machine code.
    pub compiled: Option<Box<Compiled>>,
}

/// A piece of code as one process has it.
#[derive(Debug, Default)]
pub struct Named {
    pub code: ScriptCode,
    /// What a frame's position counts from, wrapping.
    pub base: u32,
    /// Where the process has the native function behind a method that is written in C.
    pub native_function: Option<u64>,
    /// Whatever else the runtime wants back when it places a frame of this code.
    pub extra: u64,
}

/// From positions in code to lines.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Lines {
    /// Each line holds from its position to the next. 0 is no line.
    runs: Box<[(u32, u32)]>,
}

impl Lines {
    /// `spans` must be in order, with no gaps. Positions after them have the line `after`.
    pub(crate) fn new(spans: impl IntoIterator<Item = (Range<u32>, i64)>, after: i64) -> Self {
        let (mut runs, mut end) = (Vec::<(u32, u32)>::new(), 0);
        let mut add = |start, line: i64| {
            let line = u32::try_from(line).unwrap_or(0);
            if runs.last().is_none_or(|&(_, last)| last != line) {
                runs.push((start, line));
            }
        };
        for (count, (span, line)) in spans.into_iter().filter(|(span, _)| !span.is_empty()).enumerate() {
            add(span.start, if count < MAX_SPANS { line } else { 0 });
            end = span.end;
        }
        add(end, after);
        Self { runs: runs.into() }
    }

    pub fn size_bytes(&self) -> usize {
        size_of_val(&*self.runs)
    }

    pub fn at(&self, position: u32) -> u32 {
        self.runs[..self.runs.partition_point(|&(start, _)| start <= position)]
            .last()
            .map_or(0, |&(_, line)| line)
    }
}

impl ScriptCode {
    pub fn size_bytes(&self) -> usize {
        let compiled = self.compiled.as_ref().map_or(0, |compiled| compiled.size_bytes());
        size_of::<Self>() + self.name.len() + self.file.len() + self.lines.size_bytes() + compiled
    }
}

/// A PDB has the paths of the machine that has built it, which may have run Windows.
pub(crate) fn base_name(file: &str) -> &str {
    file.rsplit_once(['/', '\\']).map(|(_, name)| name).filter(|name| !name.is_empty()).unwrap_or(file)
}
