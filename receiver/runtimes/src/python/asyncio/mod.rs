//! asyncio's suspended tasks, by their logical stacks. Every event loop uses the same tasks.

mod coroutines;
mod lists;
mod objects;
mod stacks;

use std::collections::HashMap;
use std::sync::Arc;

use stacktap_host::ProcessMemory;

use self::coroutines::Stop;
use self::lists::List;
use self::objects::{Kinds, Objects};
use self::stacks::LogicalStacks;
use super::Python;
use crate::ScriptCode;
use crate::common::code::base_name;
use crate::common::memory::{Cached, Memory, Snapshot};
use crate::tasks::{Choice, Group, MAX_TASK_FRAMES, Suspended, TaskFrame, TaskReader, Timed};

/// What is known of an address is forgotten this often, since the object may have been replaced.
const KNOWN_FOR: u64 = 2_000_000_000;
/// Further code truncates its stacks.
const MAX_CODE_BYTES: usize = 2 << 20;

pub struct Asyncio {
    python: Python,
    /// The address of `_PyRuntime`.
    runtime: u64,
    full_paths: bool,
    /// The table of `sys.modules`, and how many of its entries are not `_asyncio`.
    searched: (u64, u64),
    /// With the main interpreter.
    list: Option<(u64, List)>,
    /// As of the last reading.
    task_count: usize,
    kinds: Kinds,
    /// By address, each with the words that tell it from other code there.
    codes: HashMap<u64, ([Option<u64>; 4], Arc<ScriptCode>)>,
    code_bytes: usize,
    known_since: u64,
}

impl Asyncio {
    pub fn new(python: Python, bias: u64, full_paths: bool) -> Self {
        let (runtime, (searched, list, kinds, codes)) =
            (python.runtime.start.wrapping_sub(bias), Default::default());
        Self {
            python,
            runtime,
            full_paths,
            searched,
            list,
            task_count: 0,
            kinds,
            codes,
            code_bytes: 0,
            known_since: 0,
        }
    }

    /// `None` until the program has imported asyncio.
    fn find_list(&mut self, memory: &impl Memory) -> Option<(u64, List)> {
        let (memory, layout) = (&Cached::new(memory), &self.python.tasks);
        let objects = Objects { python: &self.python, memory, kinds: &self.kinds };
        // The main interpreter comes after the head of their list.
        let interpreter = memory.word(self.runtime, layout.runtime_interpreters + 8)?;
        let keys = memory.word(memory.word(interpreter, layout.interpreter_modules)?, layout.dict_keys)?;
        let (first, count) =
            (if self.searched.0 == keys { self.searched.1 } else { 0 }, objects.key_count(keys)?);
        let found = objects.find_key(keys, first, "_asyncio");
        self.searched = (keys, found.map_or(count, |(index, _)| index));
        Some((interpreter, List::find(&objects, found?.1)?))
    }

    fn read_from(&mut self, memory: &impl Memory, choice: Choice) -> Option<Suspended> {
        self.list = self.list.or_else(|| self.find_list(memory));
        let Some((interpreter, list)) = &mut self.list else { return Some(Vec::new()) };
        let objects = Objects { python: &self.python, memory, kinds: &self.kinds };
        let (mut stacks, picker) = (LogicalStacks::default(), choice.among(self.task_count));
        let (count, parents) = list.visit(&objects, (*interpreter, picker), |list, task, weight| {
            stacks.add(&objects, list, task, weight)
        })?;
        let stacks = stacks.counts(&objects, &parents);
        self.task_count = count;

        let mut codes = HashMap::new();
        let mut frame = |stop: &Stop| {
            let code = codes.entry(stop.code).or_insert_with(|| self.code(memory, stop.code)).clone()?;
            let line = code.lines.at(stop.position);
            Some(TaskFrame::Script(code, line))
        };
        let group = |((stops, is_ready), count): ((Vec<Stop>, bool), u64)| {
            let frames: Vec<_> = stops.iter().rev().take(MAX_TASK_FRAMES).map_while(&mut frame).collect();
            let is_whole = frames.len() == stops.len() && frames.len() < MAX_TASK_FRAMES;
            Group { frames, is_whole, is_ready, span: None, count }
        };
        Some(stacks.into_iter().map(group).collect())
    }

    fn code(&mut self, memory: &impl Memory, address: u64) -> Option<Arc<ScriptCode>> {
        let layout = &self.python.layout;
        let head = Snapshot { start: address, bytes: &memory.bytes(address, layout.code_bytes.into())? };
        let words = [layout.code_name, layout.code_file, layout.code_lines, layout.code_first_line]
            .map(|place| head.word(address, place));
        if let Some((_, code)) = self.codes.get(&address).filter(|known| known.0 == words) {
            return Some(Arc::clone(code));
        }
        let mut code = (self.code_bytes < MAX_CODE_BYTES).then(|| self.python.code(memory, address, 0))??;
        if !self.full_paths {
            code.file = base_name(&code.file).into();
        }
        let code = Arc::new(code);
        self.code_bytes += code.size_bytes();
        self.codes.insert(address, (words, Arc::clone(&code)));
        Some(code)
    }
}

impl TaskReader for Asyncio {
    fn read(&mut self, memory: ProcessMemory, choice: Choice) -> Option<Suspended> {
        let now = memory.host.now();
        if now - self.known_since > KNOWN_FOR {
            (self.kinds, self.codes, self.code_bytes, self.known_since) =
                (Kinds::default(), HashMap::new(), 0, now);
        }
        let found = Timed::read(memory, |memory| self.read_from(memory, choice));
        // A search that has run out of time may have passed over the module.
        if found.is_none() {
            self.searched = (0, 0);
        }
        found
    }
}

#[cfg(test)]
mod tests {
    use stacktap_fuzz::Reads;

    use super::*;
    use crate::python::layout;

    #[test]
    fn fuzz_asyncio() {
        let layouts: Vec<_> = layout::all().iter().filter(|(minor, _)| *minor >= 11).collect();
        stacktap_fuzz::run("asyncio", &Reads::seeds(), |input| {
            let [version, part, input @ ..] = input else { return false };
            let &(minor, fields) = layouts[usize::from(*version) % layouts.len()];
            let (mut reader, memory, at) =
                (Asyncio::new(Python::of(minor, fields), 0, true), &Reads::new(input), Reads::POINTER);
            reader.kinds.get_mut().insert(at, objects::Kind::Coroutine);
            let objects = Objects { python: &reader.python, memory, kinds: &reader.kinds };
            let choice = Choice { most: 16, chance: 0 };
            reader.list = match part % 5 {
                0 => {
                    return coroutines::Chain::read(&objects, at).is_some_and(|chain| {
                        chain.is_in_method_of_group(&objects) || chain.depth_of(&objects, at) > 0
                    });
                }
                1 => return objects.references_of(at).is_some() || List::find(&objects, at).is_some(),
                2 => Some((at, List::Weak { references: at, task_bytes: 176, coroutine: None })),
                3 => Some((at, List::Linked(lists::Offsets::OF_3_14))),
                _ => None,
            };
            reader.read_from(memory, choice).is_some()
        });
    }
}
