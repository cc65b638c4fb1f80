//! The chain of coroutines that one task awaits.

use zerocopy::IntoBytes;

use super::objects::{Kind, Objects};
use crate::common::memory::{Memory, Snapshot};
use crate::tasks::MAX_TASK_FRAMES;

/// Enough for most coroutines with their variables. The rest is read when it is needed.
const COPIED_WORDS: usize = 48;
const MAX_SEARCHED_SLOTS: u64 = 128;
/// From 3.14 the low bits of a reference say how it is counted.
const REFERENCE_TAG: u64 = 3;

/// Where one coroutine has stopped.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Stop {
    pub code: u64,
    /// In bytes of its bytecode.
    pub position: u32,
}

#[derive(Clone, Default, PartialEq)]
pub struct Chain {
    /// Root first.
    pub stops: Vec<Stop>,
    /// For each, the addresses of its variables and its stack of values.
    slots: Vec<(u64, u64)>,
    pub has_started: bool,
}

impl Chain {
    /// `None` for a task that is running or has ended.
    pub fn read(objects: &Objects<'_, impl Memory>, coroutine: u64) -> Option<Self> {
        let (layout, tasks) = (&objects.python.layout, &objects.python.tasks);
        let (mut chain, mut candidates, mut copy) = (Self::default(), [coroutine, 0], [0u64; COPIED_WORDS]);
        for _ in 0..MAX_TASK_FRAMES {
            let mut load = |object: u64| {
                let length = (object != 0).then(|| objects.memory.read(object, copy.as_mut_bytes()))?;
                let kind = objects.kind_of_type(*copy[..length / 8].get(layout.object_type as usize / 8)?);
                matches!(kind, Kind::Coroutine | Kind::Generator | Kind::Wrapper)
                    .then_some((object, kind, length))
            };
            let Some((object, kind, length)) = candidates.into_iter().find_map(&mut load) else { break };
            let copied = Snapshot { start: object, bytes: &copy.as_bytes()[..length] };
            let word = |base, offset| copied.word(base, offset).or_else(|| objects.memory.word(base, offset));
            if kind == Kind::Wrapper {
                candidates = [word(object, tasks.object_bytes)?, 0];
                continue;
            }
            // The states of a suspended one lie between these two.
            let state = (copied.half(object, tasks.generator_state)? as u8).wrapping_sub(tasks.state_created);
            (state < tasks.state_executing.wrapping_sub(tasks.state_created)).then_some(())?;

            let frame = object.checked_add(tasks.generator_frame.into())?;
            let code = word(frame, layout.frame_code)? & !REFERENCE_TAG;
            // Without the GIL, each thread runs a copy of the bytecode.
            let bytecode = match (layout.code_copies != 0)
                .then(|| copied.half(frame, layout.frame_copy_index))
                .flatten()
            {
                None | Some(0) => code.wrapping_add(layout.code_bytes.into()),
                Some(index) => word(
                    word(code, layout.code_copies)?,
                    layout.copies_items.checked_add(index.checked_mul(8)?)?,
                )?,
            };
            let slots = frame.checked_add(layout.frame_bytes.into())?;
            let top = match tasks.frame_stack_pointer {
                0 => slots.checked_add(8 * u64::from(copied.half(frame, tasks.frame_stack_top)?))?,
                place => word(frame, place)?,
            };
            chain.stops.push(Stop {
                code,
                position: word(frame, layout.frame_instruction)?.wrapping_sub(bytecode) as u32,
            });
            chain.slots.push((slots, top));
            chain.has_started |= state > 0;
            // What it awaits is on top of its stack. From 3.15 a word that is no object lies above that.
            let slot =
                |depth: u64| word(top.checked_sub(8 * depth).filter(|&at| at >= slots && state > 0)?, 0);
            candidates = [1, 2].map(|depth| {
                slot(depth).filter(|_| depth == 1 || objects.python.minor >= 15).unwrap_or(0) & !REFERENCE_TAG
            });
        }
        Some(chain).filter(|chain| !chain.stops.is_empty())
    }

    /// A group's tasks run from their creation, while its owner may await something else. In the end it awaits
    /// them, in a method of the group.
    pub fn is_in_method_of_group(&self, objects: &Objects<'_, impl Memory>) -> bool {
        let receiver = self.slots.last().and_then(|&(start, _)| objects.memory.word(start, 0));
        receiver.is_some_and(|receiver| objects.kind(receiver & !REFERENCE_TAG) == Kind::TaskGroup)
    }

    /// How many of its coroutines lead to the outermost that has this group. All do if none has.
    pub fn depth_of(&self, objects: &Objects<'_, impl Memory>, group: u64) -> usize {
        let has_group = |&(start, end): &(u64, u64)| {
            let slots =
                objects.memory.words(start, (end.saturating_sub(start) / 8).min(MAX_SEARCHED_SLOTS) as usize);
            slots.into_iter().any(|slot| slot & !REFERENCE_TAG == group)
        };
        (group != 0)
            .then(|| self.slots.iter().position(has_group))
            .flatten()
            .map_or(self.stops.len(), |index| index + 1)
    }
}
