//! The names that have been found in one file. They can be used after the file is closed.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use hashbrown::HashMap;
use stacktap_model::{Frame, FrameKind, Function, Line, Lines, Mapping};

#[derive(Clone)]
pub(super) struct Enclosing {
    pub code: Range<u64>,
    pub kind: FrameKind,
    pub function: Arc<Function>,
    /// False if the function's name is made up.
    pub has_symbol: bool,
}

/// Most of a service's functions are in only some of its batches, and finding one again reads its file.
const KEPT_SWEEPS: u8 = 8;

/// Each entry says how many more sweeps it will outlast. Making a frame of it renews that.
#[derive(Default)]
pub(super) struct KnownNames {
    /// By their first address.
    functions: BTreeMap<u64, (Enclosing, u8)>,
    /// The lines of each address for which DWARF or Go's table has more than the function's name.
    lines: HashMap<u64, (Lines, u8)>,
    pub size_bytes: usize,
}

impl Enclosing {
    /// Naming it after its start keeps a nameless function in one piece in a flame graph.
    pub fn nameless(mapping: &Mapping, code: Range<u64>) -> Self {
        let function = Function::named(format!("{}+{:#x}", mapping.file_name, code.start));
        Self { code, kind: FrameKind::Native, function, has_symbol: false }
    }

    fn size_bytes(&self) -> usize {
        2 * size_of::<Self>() + function_bytes(&self.function)
    }
}

fn function_bytes(function: &Function) -> usize {
    size_of::<Function>() + function.name.len() + function.system_name.len() + function.file.len()
}

/// Estimates the size of the lines. A function that many lines share is charged only to the first few of
/// them.
fn lines_bytes(lines: &Lines) -> usize {
    let own = |line: &Line| function_bytes(&line.function) / Arc::strong_count(&line.function).div_ceil(2);
    2 * size_of::<Lines>() + lines.iter().map(|line| size_of::<Line>() + own(line)).sum::<usize>()
}

impl KnownNames {
    pub fn function_at(&self, address: u64) -> Option<&Enclosing> {
        let (_, (function, _)) = self.functions.range(..=address).next_back()?;
        function.code.contains(&address).then_some(function)
    }

    /// Returns, in order, one address in each known function and every address that has lines.
    pub fn addresses(&self) -> Vec<u64> {
        let mut addresses: Vec<_> = self.functions.keys().chain(self.lines.keys()).copied().collect();
        addresses.sort_unstable();
        addresses
    }

    pub fn has_lines_at(&self, address: u64) -> bool {
        self.lines.contains_key(&address)
    }

    pub fn add_function(&mut self, function: Enclosing) {
        self.size_bytes += function.size_bytes();
        self.functions.insert(function.code.start, (function, 0));
    }

    pub fn add_lines(&mut self, address: u64, lines: Lines) {
        self.size_bytes += lines_bytes(&lines);
        self.lines.insert(address, (lines, 0));
    }

    pub fn absorb(&mut self, mut other: Self) {
        self.size_bytes += other.size_bytes;
        self.functions.extend(std::mem::take(&mut other.functions));
        self.lines.extend(other.lines);
    }

    /// Makes a frame with the most detailed names that are known for the address.
    pub fn frame(&mut self, address: u64, mapping: &Arc<Mapping>) -> Frame {
        let last = self.functions.range_mut(..=address).next_back().map(|(_, entry)| entry);
        let (kind, function) = match last.filter(|(function, _)| function.code.contains(&address)) {
            Some((function, sweeps_left)) => {
                *sweeps_left = KEPT_SWEEPS;
                (function.kind, Arc::clone(&function.function))
            }
            None => (FrameKind::Native, Enclosing::nameless(mapping, address..address).function),
        };
        let lines = self.lines.get_mut(&address).map(|(lines, sweeps_left)| {
            *sweeps_left = KEPT_SWEEPS;
            lines.clone()
        });
        Frame {
            kind,
            mapping: Some(Arc::clone(mapping)),
            address,
            lines: lines.unwrap_or(Line::only(function)),
        }
    }

    /// Keeps only the entries that were lately used for a frame. Returns whether any are left.
    pub fn sweep(&mut self) -> bool {
        let outlasts = |left: &mut u8| std::mem::replace(left, left.saturating_sub(1)) > 0;
        self.functions.retain(|_, (_, sweeps_left)| outlasts(sweeps_left));
        self.lines.retain(|_, (_, sweeps_left)| outlasts(sweeps_left));
        self.lines.shrink_to(2 * self.lines.len());
        self.size_bytes = self.functions.values().map(|(function, _)| function.size_bytes()).sum::<usize>()
            + self.lines.values().map(|(lines, _)| lines_bytes(lines)).sum::<usize>();
        !self.functions.is_empty()
    }
}
