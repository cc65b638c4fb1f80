//! Which functions a compiler has inlined at each place of its code, and at which of their lines.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, LazyLock, Mutex};

use stacktap_memory::Share;

use super::code::base_name;
use super::lock;
use crate::ScriptCode;

/// Of places, and of calls. HotSpot's largest methods have a few thousand.
const MAX_ENTRIES: usize = 1 << 16;
/// Of the names and lines that are read for one piece of code.
const MAX_READ_BYTES: usize = 4 << 20;
const MAX_SHARED_BYTES: usize = 8 << 20;
const MAX_DEPTH: usize = 64;
const NO_CALLER: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Call {
    caller: u32,
    function: u32,
    line: u32,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Compiled {
    /// From each offset to the next, the innermost call.
    spans: Box<[(u32, u32)]>,
    /// The first is the outermost function, with no line.
    calls: Box<[Call]>,
    functions: Box<[Arc<ScriptCode>]>,
    /// Of the names that no other code had brought.
    name_bytes: usize,
}

impl Compiled {
    /// The functions and their lines, innermost first. Where nothing is recorded, only the outermost.
    pub fn frames(&self, offset: Option<u32>) -> impl Iterator<Item = (&Arc<ScriptCode>, u32)> {
        let span = |offset| self.spans[..self.spans.partition_point(|&(start, _)| start <= offset)].last();
        let first = self.calls.get(offset.and_then(span).map_or(0, |&(_, call)| call as usize));
        std::iter::successors(first, |call| self.calls.get(call.caller as usize))
            .map(|call| (&self.functions[call.function as usize], call.line))
    }

    /// Leaves only the base name of each function's file.
    pub(crate) fn shorten_paths(&mut self) {
        for function in self.functions.iter_mut().filter(|code| base_name(&code.file) != &*code.file) {
            let (name, file) = (function.name.clone(), base_name(&function.file).into());
            let (short, new_bytes) = intern(ScriptCode { name, file, ..ScriptCode::default() });
            *function = short;
            self.name_bytes += new_bytes;
        }
    }

    pub fn size_bytes(&self) -> usize {
        size_of_val(&*self.spans)
            + size_of_val(&*self.calls)
            + size_of_val(&*self.functions)
            + self.name_bytes
    }
}

/// A call that a [`Builder`] has, and how many lie beneath it.
#[derive(Clone, Copy)]
pub(crate) struct CallId(u32, usize);

#[derive(Default)]
pub(crate) struct Builder {
    spans: Vec<(u32, u32)>,
    calls: Vec<Call>,
    numbers: HashMap<Call, u32>,
    functions: Vec<Arc<ScriptCode>>,
    name_bytes: usize,
    read_bytes: usize,
}

impl Builder {
    pub const OUTERMOST: u32 = 0;
    pub const NO_LINE: CallId = CallId(0, 0);

    pub fn new(outermost: &ScriptCode) -> Self {
        let mut builder = Self::default();
        builder.function(outermost);
        builder.call(None, Self::OUTERMOST, 0);
        builder
    }

    /// Counts what the reader keeps beside the builder. `None` beyond the limit.
    pub fn charge(&mut self, bytes: usize) -> Option<()> {
        self.read_bytes += bytes;
        (self.read_bytes <= MAX_READ_BYTES).then_some(())
    }

    /// `None` beyond the limits.
    pub fn function(&mut self, code: &ScriptCode) -> Option<u32> {
        self.charge(code.size_bytes())?;
        let name = ScriptCode { name: code.name.clone(), file: code.file.clone(), ..ScriptCode::default() };
        let (name, new_bytes) = intern(name);
        self.name_bytes += new_bytes;
        self.functions.push(name);
        Some(self.functions.len() as u32 - 1)
    }

    /// `None` beyond the limits.
    pub fn call(&mut self, caller: Option<CallId>, function: u32, line: u32) -> Option<CallId> {
        let depth = caller.map_or(0, |caller| caller.1 + 1);
        let call = Call { caller: caller.map_or(NO_CALLER, |caller| caller.0), function, line };
        let number = *self.numbers.entry(call).or_insert_with(|| {
            self.calls.push(call);
            self.calls.len() as u32 - 1
        });
        (depth < MAX_DEPTH && self.calls.len() <= MAX_ENTRIES).then_some(CallId(number, depth))
    }

    /// `None` beyond the limits, or if `start` is out of order.
    pub fn span(&mut self, start: u32, call: CallId) -> Option<()> {
        self.spans.pop_if(|last| last.0 == start);
        let last = self.spans.last().copied();
        if last.is_none_or(|(_, known)| known != call.0) {
            self.spans.push((start, call.0));
        }
        (last.is_none_or(|(before, _)| before < start) && self.spans.len() <= MAX_ENTRIES).then_some(())
    }

    /// `None` if a function was refused.
    pub fn finish(mut self) -> Option<Compiled> {
        self.charge(0)?;
        let Self { spans, calls, functions, name_bytes, .. } = self;
        Some(Compiled { spans: spans.into(), calls: calls.into(), functions: functions.into(), name_bytes })
    }
}

/// A small function is inlined into hundreds. Only the first of them is charged for its name.
#[derive(Default)]
struct SharedNames {
    names: HashSet<Arc<ScriptCode>>,
    bytes: usize,
    /// New names that may come before the unused ones are next dropped.
    until_purge: usize,
}

/// Also gives the name's size, if it is new.
fn intern(name: ScriptCode) -> (Arc<ScriptCode>, usize) {
    static SHARED: LazyLock<Mutex<SharedNames>> = LazyLock::new(Mutex::default);
    let shared = &mut *lock(&SHARED);
    if let Some(known) = shared.names.get(&name) {
        return (Arc::clone(known), 0);
    }
    if shared.until_purge == 0 {
        shared.names.retain(|name| Arc::strong_count(name) > 1);
        shared.bytes = shared.names.iter().map(|name| name.size_bytes()).sum();
        shared.until_purge = shared.names.len() + 1;
        shared.names.shrink_to(2 * shared.names.len());
    }
    shared.until_purge -= 1;
    let (bytes, name) = (name.size_bytes(), Arc::new(name));
    if shared.bytes + bytes <= MAX_SHARED_BYTES.min(Share::JitNames.bytes() / 2) {
        shared.names.insert(Arc::clone(&name));
        shared.bytes += bytes;
    }
    (name, bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(name: &str) -> ScriptCode {
        ScriptCode { name: name.into(), ..ScriptCode::default() }
    }

    #[test]
    fn each_place_has_its_calls_innermost_first() {
        let mut builder = Builder::new(&named("outer"));
        let (inner, site) = (builder.function(&named("inner")), builder.call(None, Builder::OUTERMOST, 7));
        let inlined = builder.call(site, inner.unwrap(), 3).unwrap();
        builder.span(10, inlined).unwrap();
        builder.span(20, site.unwrap()).unwrap();
        let compiled = builder.finish().unwrap();
        let at = |offset| compiled.frames(offset).map(|(code, line)| (&*code.name, line)).collect::<Vec<_>>();
        assert_eq!(at(Some(19)), [("inner", 3), ("outer", 7)]);
        assert_eq!(
            (at(Some(20)), at(Some(9)), at(None)),
            (vec![("outer", 7)], vec![("outer", 0)], vec![("outer", 0)])
        );
    }

    #[test]
    fn a_path_of_either_kind_is_shortened() {
        for path in ["/src/cart.hrl", r"C:\src\cart.hrl", "cart.hrl"] {
            let function = ScriptCode { file: path.into(), ..named("f") };
            let mut compiled = Builder::new(&function).finish().unwrap();
            compiled.shorten_paths();
            assert_eq!(Vec::from_iter(compiled.frames(None).map(|(code, _)| &*code.file)), ["cart.hrl"]);
        }
    }

    #[test]
    fn code_with_endless_names_is_refused_whole() {
        let (mut builder, long) = (Builder::new(&named("outer")), "x".repeat(4096));
        let taken = (0..).map_while(|number| builder.function(&named(&format!("{long}{number}")))).count();
        assert!(taken <= MAX_READ_BYTES / long.len() && builder.finish().is_none());
    }

    #[test]
    fn places_out_of_order_and_endless_nesting_are_refused() {
        let mut builder = Builder::new(&named("outer"));
        let calls = std::iter::successors(Some(Builder::NO_LINE), |&call| builder.call(Some(call), 0, 1));
        assert_eq!(calls.count(), MAX_DEPTH);
        assert_eq!((builder.span(5, Builder::NO_LINE), builder.span(4, Builder::NO_LINE)), (Some(()), None));
    }
}
