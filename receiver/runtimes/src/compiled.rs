//! Which functions a compiler has inlined at each place of its code, and at which of their lines.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use crate::ScriptCode;

/// Of places, and of calls. HotSpot's largest methods have a few thousand.
const MAX_ENTRIES: usize = 1 << 16;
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

    pub fn function(&mut self, code: &ScriptCode) -> u32 {
        let name = ScriptCode { name: code.name.clone(), file: code.file.clone(), ..ScriptCode::default() };
        let (name, new_bytes) = intern(name);
        self.name_bytes += new_bytes;
        self.functions.push(name);
        self.functions.len() as u32 - 1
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

    pub fn finish(self) -> Compiled {
        let Self { spans, calls, functions, name_bytes, .. } = self;
        Compiled { spans: spans.into(), calls: calls.into(), functions: functions.into(), name_bytes }
    }
}

/// A small function is inlined into hundreds. Also gives its size, if it is new.
fn intern(name: ScriptCode) -> (Arc<ScriptCode>, usize) {
    static NAMES: LazyLock<Mutex<HashSet<Arc<ScriptCode>>>> = LazyLock::new(Mutex::default);
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(known) = names.get(&name) {
        return (Arc::clone(known), 0);
    }
    if names.len() == names.capacity() {
        names.retain(|name| Arc::strong_count(name) > 1);
        let count = names.len();
        names.shrink_to(2 * count);
        names.reserve(count);
    }
    let name = Arc::new(name);
    names.insert(Arc::clone(&name));
    let bytes = name.size_bytes();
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
        let inlined = builder.call(site, inner, 3).unwrap();
        builder.span(10, inlined).unwrap();
        builder.span(20, site.unwrap()).unwrap();
        let compiled = builder.finish();
        let at = |offset| compiled.frames(offset).map(|(code, line)| (&*code.name, line)).collect::<Vec<_>>();
        assert_eq!(at(Some(19)), [("inner", 3), ("outer", 7)]);
        assert_eq!(
            (at(Some(20)), at(Some(9)), at(None)),
            (vec![("outer", 7)], vec![("outer", 0)], vec![("outer", 0)])
        );
    }

    #[test]
    fn places_out_of_order_and_endless_nesting_are_refused() {
        let mut builder = Builder::new(&named("outer"));
        let calls = std::iter::successors(Some(Builder::NO_LINE), |&call| builder.call(Some(call), 0, 1));
        assert_eq!(calls.count(), MAX_DEPTH);
        assert_eq!((builder.span(5, Builder::NO_LINE), builder.span(4, Builder::NO_LINE)), (Some(()), None));
    }
}
