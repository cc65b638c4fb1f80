//! Puts each task's coroutines under those of the tasks that wait for it.

use std::collections::HashMap;

use super::coroutines::{Chain, Stop};
use super::lists::{List, Parents, Task};
use super::objects::Objects;
use crate::common::memory::Memory;
use crate::tasks::MAX_TASK_FRAMES;

/// Root first, and whether the task has yet to start.
type Stack = (Vec<Stop>, bool);

#[derive(Default)]
pub struct LogicalStacks {
    numbers: HashMap<Stack, usize>,
    /// Each with its address, the number of its stack, and its weight.
    tasks: Vec<(u64, Chain, usize, u64)>,
    /// The last parent and group, and what leads to their tasks, which are often neighbours.
    last_parent: ([u64; 2], Vec<Stop>),
}

impl LogicalStacks {
    pub fn add(&mut self, objects: &Objects<'_, impl Memory>, list: &List, task: Task, weight: u64) {
        let Some(chain) = Chain::read(objects, task.coroutine) else { return };
        let parent = [task.parent, if task.parent == 0 { 0 } else { task.group(objects) }];
        let stack = |outer: &[Stop]| ([outer, &chain.stops].concat(), !chain.has_started);
        if self.last_parent.0 != parent {
            self.last_parent = (parent, leading_to(objects, list, task));
        }
        let number = match self.numbers.get(&stack(&self.last_parent.1)) {
            Some(&number) => number,
            // One that has run meanwhile may give a stack that never was. That is harmless if another has it.
            None => {
                self.last_parent.1 = leading_to(objects, list, task);
                if Chain::read(objects, task.coroutine).as_ref() != Some(&chain)
                    || list.task_at(objects, task.address) != Some(task)
                {
                    return;
                }
                let next = self.numbers.len();
                *self.numbers.entry(stack(&self.last_parent.1)).or_insert(next)
            }
        };
        self.tasks.push((task.address, chain, number, weight));
    }

    /// How many tasks have each. The time of one that awaits others is theirs.
    pub fn counts(self, objects: &Objects<'_, impl Memory>, parents: &Parents) -> Vec<(Stack, u64)> {
        let mut counts = vec![0; self.numbers.len()];
        for (address, chain, number, weight) in self.tasks {
            let awaits_others = parents
                .get(&address)
                .is_some_and(|&awaits_one| awaits_one || chain.is_in_method_of_group(objects));
            counts[number] += if awaits_others { 0 } else { weight };
        }
        self.numbers
            .into_iter()
            .map(|(stack, number)| (stack, counts[number]))
            .filter(|&(_, count)| count > 0)
            .collect()
    }
}

/// The coroutines of the task's parent and of its ancestors, root first.
fn leading_to(objects: &Objects<'_, impl Memory>, list: &List, mut task: Task) -> Vec<Stop> {
    let mut stops = Vec::new();
    while stops.len() < MAX_TASK_FRAMES
        && let Some(parent) =
            Some(task.parent).filter(|&parent| parent != 0).and_then(|parent| list.task_at(objects, parent))
        && let Some(chain) = Chain::read(objects, parent.coroutine)
    {
        stops.splice(..0, chain.stops[..chain.depth_of(objects, task.group(objects))].iter().copied());
        task = parent;
    }
    stops
}
