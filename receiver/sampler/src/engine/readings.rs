//! The engine's part in the memory events: finding Go programs, and draining the ring for a reading.

use super::Engine;
use crate::SECOND;
use crate::attach::executable_key;
use crate::memory::Occasion;
use crate::processes::SampleContext;

/// By then a new program has been mapped. Without a recording, those that end sooner are not worth a look.
const MAPPING_TIME: u64 = SECOND / 1000;
const SHORT_LIFE: u64 = SECOND / 10;
const MAX_NEW_PROGRAMS: usize = 8192;

/// The programs that have yet to be looked at.
pub struct NewPrograms {
    /// Each with the time of its exec.
    pids: Vec<(u32, u64)>,
    pub may_lack_some: bool,
}

impl Default for NewPrograms {
    fn default() -> Self {
        Self { pids: Vec::new(), may_lack_some: true }
    }
}

impl NewPrograms {
    pub fn add(&mut self, pid: u32, time: u64) {
        self.may_lack_some |= self.pids.len() == MAX_NEW_PROGRAMS;
        self.pids.extend((!self.may_lack_some).then_some((pid, time)));
    }
}

impl Engine {
    /// `is_thorough` allows a look at every process, if some may have been missed.
    pub(super) fn find_go_programs(&mut self, is_thorough: bool) {
        let Self { memory: Some(memory), new_programs, processes, timeline, tables, locator, .. } = self
        else {
            return;
        };
        let age = if memory.is_recording() { MAPPING_TIME } else { SHORT_LIFE };
        let Some(go) = &mut memory.go else { return };
        let due = new_programs.pids.extract_if(.., |&mut (_, time)| time + age <= self.replayed_until);
        let mut pids: Vec<_> = due.map(|(pid, _)| pid).collect();
        if is_thorough && std::mem::take(&mut new_programs.may_lack_some) {
            pids = self.host.numbers_in("/proc").collect();
        }
        pids.retain(|&pid| {
            timeline.feed.may_sample(pid) && processes.get(pid).is_none_or(|process| !process.is_gone())
        });
        for pid in pids {
            let Some(key) = executable_key(self.host, pid).filter(|&key| go.may_want(pid, key)) else {
                continue;
            };
            // /proc shows the present, in which the PID may be another program's.
            if timeline.will_replace(pid) {
                continue;
            }
            let time = self.host.now();
            processes.learn(pid, time, timeline, tables);
            if let Some(process) = processes.get_mut(pid) {
                go.consider(key, &mut SampleContext { tid: pid, time, process, timeline, tables, locator });
            }
        }
    }

    /// Takes a reading if one is due, or if the interval is over. Says whether the interval must end for a kill.
    pub fn attend_to_memory(&mut self, is_interval_over: bool) -> bool {
        let Some(memory) = &self.memory else { return false };
        let by_interval = is_interval_over.then_some(if memory.is_recording() {
            Occasion::Sweep
        } else {
            Occasion::Reading
        });
        let due = memory.due(self.host.now());
        due.filter(|&due| due != Occasion::Sweep)
            .or(by_interval)
            .or(due)
            .is_some_and(|occasion| self.look_at_memory(occasion))
    }

    pub fn take_last_reading(&mut self) {
        self.look_at_memory(Occasion::Last);
    }

    fn look_at_memory(&mut self, occasion: Occasion) -> bool {
        self.find_go_programs(occasion != Occasion::Sweep);
        let Some(look) = self.memory.as_mut().and_then(|memory| memory.begin_look(occasion)) else {
            return false;
        };
        self.drain();
        self.memory.as_mut().is_some_and(|memory| memory.finish_look(look, occasion, &mut self.interval))
    }
}
