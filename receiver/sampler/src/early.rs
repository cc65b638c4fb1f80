//! Prepares for a process before its first sample: the recipe of its interpreter, and its probes.

use std::time::Duration;

use stacktap_ebpf::Control;

use crate::attachment::executable_key;
use crate::engine::State;
use crate::probes::FollowerHandle;
use crate::timeline::Notice;
use crate::unwinder::Walked;
use crate::{SECOND, procfs};

const MAX_SEARCHED_PROCESSES: usize = 4096;
const MAX_PROGRAMS_AHEAD: usize = 16;
/// A program that looks like an interpreter and holds none is about to load it.
const LOADING_TIME: u64 = SECOND / 50;
const LOADING_POLL: Duration = Duration::from_micros(500);
/// Nothing wakes the engine for a program's libraries, which are mapped about this long after it starts.
const LINKING_TIME: u64 = SECOND / 200;

pub struct Lookout {
    follower: Option<FollowerHandle>,
    wants_scripts: bool,
    alert_until: u64,
    linked_at: u64,
}

impl Lookout {
    pub fn new(follower: Option<FollowerHandle>, wants_scripts: bool) -> Self {
        Self { follower, wants_scripts, alert_until: 0, linked_at: 0 }
    }

    /// How long the engine may sleep.
    pub fn patience(&self, state: &State, now: u64) -> Duration {
        let usual = if now < self.alert_until { LOADING_POLL } else { state.scripts.attacher.patience(now) };
        self.linked_at.checked_sub(now).map_or(usual, |rest| usual.min(Duration::from_nanos(rest)))
    }

    pub fn act(&mut self, state: &mut State, control: &Control) {
        let now = state.timeline.clock.now();
        state.close_perf_maps();
        state.timeline.notices_all = self.follower.is_some();
        state
            .timeline
            .notices
            .retain(|(pid, notice)| matches!(notice, Notice::Lost) || control.may_sample(*pid));
        let mut interpreters = Vec::new();
        for (pid, notice) in &state.timeline.notices {
            match notice {
                Notice::Exec if self.follower.as_ref().is_some_and(FollowerHandle::wants_libraries) => {
                    self.linked_at = now + LINKING_TIME;
                }
                Notice::Mapped(mmap) if self.wants_scripts && procfs::may_be_interpreter(&mmap.path) => {
                    interpreters.push((*pid, mmap.clone()));
                }
                _ => {}
            }
        }
        if let Some(follower) = &mut self.follower {
            follower.notify(&mut state.timeline.notices);
        }
        state.timeline.notices.clear();

        for (pid, mmap) in interpreters {
            let Some(key) = executable_key(pid).filter(|&key| state.tables.recipe(key).is_none()) else {
                continue;
            };
            match state.unwinder.interpreter_in(mmap, pid, now) {
                Some((interpreter, bias)) => {
                    state.scripts.attacher.expect(interpreter, bias, pid, key, now);
                    self.alert_until = 0;
                }
                None => self.alert_until = now + LOADING_TIME,
            }
        }
        state.scripts.attacher.retry(state.timeline.clock.now(), &mut state.tables);
    }
}

impl State {
    /// Attaches to one process of each program without waiting for a sample. A server's master
    /// may be idle, yet the workers that it forks are to have script frames from their first.
    pub fn attach_ahead(&mut self, pids: impl Iterator<Item = u32>, now: u64) {
        let mut programs = Vec::new();
        for pid in pids.take(MAX_SEARCHED_PROCESSES) {
            let Some(key) = executable_key(pid).filter(|key| !programs.contains(key)) else {
                continue;
            };
            self.processes.learn(pid, now, &mut self.timeline, &mut self.tables);
            let Some(process) = self.processes.get_mut(pid) else { continue };
            let (timeline, tables) = (&mut self.timeline, &mut self.tables);
            self.unwinder.seek_interpreter(&mut Walked { tid: pid, now, process, timeline, tables });
            if let Some(hosted) = &process.hosted {
                hosted.attach_ahead(pid, key, &mut self.tables);
            }
            programs.push(key);
            if programs.len() == MAX_PROGRAMS_AHEAD {
                return;
            }
        }
    }
}
