//! Where asyncio lists its tasks: before 3.14 in a weak set, and from then on in a list for each thread.

use std::collections::HashMap;

use stacktap_ebpf::abi::PYTHON_STATE_NEXT;
use zerocopy::FromBytes;

use super::objects::{Kind, Objects};
use crate::common::memory::{Memory, is_pointer};
use crate::tasks::{MAX_TASKS, Picker};

const MAX_TASK_BYTES: u64 = 1024;
const MODULE_STATE_WORDS: usize = 64;
const MAX_THREADS: usize = 1 << 15;
const MAX_RETRIES: usize = 256;

#[derive(Clone, Copy)]
pub enum List {
    /// With the size of a task, and the place of its coroutine once one has shown it.
    Weak {
        references: u64,
        task_bytes: u64,
        coroutine: Option<u32>,
    },
    Linked(Offsets),
}

/// What `_asyncio` publishes for debuggers.
#[derive(Clone, Copy, FromBytes)]
#[repr(C)]
pub struct Offsets {
    task_bytes: u64,
    _name: u64,
    awaited_by: u64,
    _is_task: u64,
    awaited_by_is_set: u64,
    coroutine: u64,
    node: u64,
    interpreter_bytes: u64,
    interpreter_list: u64,
    thread_bytes: u64,
    _running: [u64; 2],
    thread_list: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub struct Task {
    pub address: u64,
    pub coroutine: u64,
    /// A task that waits for this one, or 0.
    pub parent: u64,
    /// The first function that it calls when it is done, or 0.
    callback: u64,
}

/// Those that others run for, each with whether one of those is in no task group.
pub type Parents = HashMap<u64, bool>;

impl Task {
    /// The task group that it belongs to, or 0. A group gives its tasks one of its methods to call.
    pub fn group(&self, objects: &Objects<'_, impl Memory>) -> u64 {
        let receiver = objects.memory.word(self.callback, objects.python.tasks.object_bytes + 8);
        receiver.filter(|&receiver| objects.kind(receiver) == Kind::TaskGroup).unwrap_or(0)
    }
}

impl List {
    /// `None` until the module is complete.
    pub fn find(objects: &Objects<'_, impl Memory>, module: u64) -> Option<Self> {
        let Objects { memory, python, .. } = objects;
        let task_bytes = memory
            .word(objects.global(module, "Task")?, python.layout.type_basic_size)
            .filter(|&bytes| bytes <= MAX_TASK_BYTES)?;
        if python.minor < 14 {
            let set =
                objects.global(module, if python.minor == 11 { "_all_tasks" } else { "_scheduled_tasks" })?;
            return Some(Self::Weak { references: objects.references_of(set)?, task_bytes, coroutine: None });
        }
        // The module's state points to them, at a place that is not published.
        let state = memory.words(memory.word(module, python.tasks.module_state)?, MODULE_STATE_WORDS);
        let read =
            |address| Offsets::read_from_bytes(&memory.bytes(address, size_of::<Offsets>() as u64)?).ok();
        let is_sound = |found: &Offsets| {
            found.task_bytes == task_bytes
                && [found.awaited_by, found.awaited_by_is_set, found.coroutine, found.node]
                    .iter()
                    .all(|place| (16..task_bytes).contains(place))
                && found.interpreter_list < found.interpreter_bytes
                && found.thread_list < found.thread_bytes
        };
        state.into_iter().filter(|&word| is_pointer(word)).filter_map(read).find(is_sound).map(Self::Linked)
    }

    /// Gives the picked tasks, with their weights, as soon as it meets them: many live only for a moment. Returns
    /// how many there are, and the parents among all. `None` if the list changes too fast.
    pub fn visit(
        &mut self,
        objects: &Objects<'_, impl Memory>,
        (interpreter, mut picker): (u64, Picker),
        mut visit: impl FnMut(&Self, Task, u64),
    ) -> Option<(usize, Parents)> {
        let (mut count, mut parents) = (0, Parents::new());
        match *self {
            Self::Weak { references, .. } => objects.each_member(references, |reference| {
                count += 1;
                if let Some((weight, task)) =
                    picker.pick().and_then(|weight| Some((weight, self.referred_to(objects, reference)?)))
                {
                    visit(self, task, weight);
                }
            }),
            Self::Linked(offsets) => offsets.each_task(objects, interpreter, |task| {
                count += 1;
                if task.parent != 0 {
                    let awaits_one = parents.entry(task.parent).or_default();
                    *awaits_one = *awaits_one || task.group(objects) == 0;
                }
                picker.pick().into_iter().for_each(|weight| visit(self, task, weight));
            }),
        }
        .map(|()| (count, parents))
    }

    fn referred_to(&mut self, objects: &Objects<'_, impl Memory>, reference: u64) -> Option<Task> {
        let Self::Weak { task_bytes, coroutine, .. } = self else { return None };
        let address = objects.memory.word(reference, objects.python.tasks.reference_object)?;
        // No header has a task's layout. Only its name, its context and a few numbers follow its coroutine.
        let is_coroutine = |&place: &u32| {
            objects.memory.word(address, place).is_some_and(|object| objects.kind(object) == Kind::Coroutine)
        };
        *coroutine = coroutine.or_else(|| {
            (3..=6).filter_map(|words| (*task_bytes as u32).checked_sub(8 * words)).find(is_coroutine)
        });
        self.task_at(objects, address)
    }

    pub fn task_at(&self, objects: &Objects<'_, impl Memory>, address: u64) -> Option<Task> {
        match self {
            Self::Weak { coroutine, .. } => Some(Task {
                address,
                coroutine: objects.memory.word(address, (*coroutine)?)?,
                parent: 0,
                callback: 0,
            }),
            Self::Linked(offsets) => Some(offsets.task(objects, address)?.0),
        }
    }
}

impl Offsets {
    #[cfg(test)]
    pub const OF_3_14: Self =
        zerocopy::transmute!([168u64, 136, 96, 108, 109, 128, 152, 225_864, 10_880, 936, 864, 872, 880]);

    fn each_task(
        &self,
        objects: &Objects<'_, impl Memory>,
        interpreter: u64,
        mut visit: impl FnMut(Task),
    ) -> Option<()> {
        let (memory, mut steps, mut retries) = (objects.memory, 0..MAX_TASKS, 0..MAX_RETRIES);
        let first = memory.word(interpreter, objects.python.layout.interpreter_threads);
        let threads = std::iter::successors(first, |&thread| memory.word(thread, PYTHON_STATE_NEXT));
        let heads = threads
            .take_while(|&thread| thread != 0)
            .take(MAX_THREADS)
            .map(|thread| thread.wrapping_add(self.thread_list));
        for head in heads.chain([interpreter.wrapping_add(self.interpreter_list)]) {
            let (mut passed, mut node) = (vec![head], memory.word(head, 0)?);
            while node != head {
                steps.next()?;
                match self
                    .task(objects, node.wrapping_sub(self.node))
                    .filter(|(_, [_, previous])| passed.last() == Some(previous))
                {
                    Some((task, [next, _])) => {
                        visit(task);
                        passed.push(std::mem::replace(&mut node, next));
                    }
                    // This one or some before it have just ended. The walk goes on from the last that has not.
                    None => {
                        retries.next()?;
                        let is_in_place = |index: &usize| {
                            memory.word(passed[*index], 8).is_some_and(|previous| {
                                passed[..*index].iter().rev().any(|&node| node == previous)
                            })
                        };
                        passed.truncate(
                            (1..passed.len())
                                .rev()
                                .take(MAX_RETRIES)
                                .find(is_in_place)
                                .or((passed.len() <= MAX_RETRIES).then_some(0))?
                                + 1,
                        );
                        node = memory.word(*passed.last()?, 0)?;
                    }
                }
            }
        }
        Some(())
    }

    /// With its two neighbours.
    fn task(&self, objects: &Objects<'_, impl Memory>, address: u64) -> Option<(Task, [u64; 2])> {
        let bytes = objects.memory.bytes(address, self.task_bytes)?;
        let word = |place: u64| Some(u64::read_from_prefix(bytes.get(place as usize..)?).ok()?.0);
        // A future begins with its loop and its first callback.
        let (mut parent, callback) =
            (word(self.awaited_by)?, word(u64::from(objects.python.tasks.object_bytes) + 8)?);
        if parent != 0 && bytes[self.awaited_by_is_set as usize] != 0 {
            // Its time may count only once.
            objects.each_member(std::mem::take(&mut parent), |one| parent = parent.max(one));
        }
        Some((
            Task { address, coroutine: word(self.coroutine)?, parent, callback },
            [word(self.node)?, word(self.node + 8)?],
        ))
    }
}
