//! Applies what has happened between two samples: changes to processes and to code, and losses.

use std::ops::Range;
use std::rc::Rc;

use stacktap_ebpf::abi::{self, SampleHeader};
use stacktap_ebpf::{Change, Lost, RawSample};

use super::Engine;
use crate::aggregate::{LossReason, LostTicks};
use crate::files::KEEP_OPEN;
use crate::filter::Admission;
use crate::processes::{Identity, Process, start_up};

impl Engine {
    /// Brings the process table to this time.
    pub(super) fn advance(&mut self, time: u64) {
        while let Some(lost) = self.timeline.next_loss_until(time) {
            self.apply_changes(lost.header.time);
            self.add_loss(lost);
        }
        self.apply_changes(time);
    }

    fn apply_changes(&mut self, time: u64) {
        while let Some(event) = self.timeline.next_until(time) {
            // A service that is stopped may be about to get a new program.
            let is_service = |process: &Process| {
                process.generation.is_some() && process.executed_at + KEEP_OPEN < event.time
            };
            if matches!(event.change, Change::Exec { .. } | Change::Fork { .. } | Change::Exit) {
                self.tasks
                    .iter_mut()
                    .for_each(|tasks| tasks.forget(event.pid, event.time, &mut self.interval));
            }
            match event.change {
                Change::KernelSymbol(symbol) => {
                    self.unwinder.kernel.update(symbol);
                    continue;
                }
                Change::Throttled { cpu, since } => self.add_throttling(cpu, since..event.time),
                Change::Lost { until } => {
                    self.unwinder.blind_spot = event.time..until;
                    self.unwinder.kernel.forget();
                    self.census.call_for(event.time);
                    (self.schedule.lacks_kernel_code, self.new_programs.may_lack_some) = (true, true);
                }
                Change::Exec { .. } | Change::Fork { .. } => {
                    let is_exec = matches!(event.change, Change::Exec { .. });
                    if let Some(memory) = &mut self.memory {
                        memory.note_new_program(event.pid, event.time, is_exec);
                        if is_exec && memory.go.is_some() {
                            self.new_programs.add(event.pid, event.time);
                        }
                    }
                }
                Change::Exit if self.processes.get(event.pid).is_some_and(is_service) => {
                    self.interval.hasten_naming()
                }
                _ => {}
            }
            self.processes.apply(event, &mut self.timeline, &mut self.tables);
        }
        self.replayed_until = self.replayed_until.max(time);
    }

    /// Puts what could not be sampled into the profile, so that its totals stay true.
    fn add_loss(&mut self, Lost { header, reason }: Lost) {
        // A reading finds the entry of a level whose sample is missing.
        if self.memory.as_ref().is_some_and(|memory| memory.is_level(header.event)) {
            return;
        }
        let reason = match reason {
            abi::LOSS_RING_FULL => LossReason::RingFull,
            abi::LOSS_COLLISION => LossReason::Collision,
            _ => LossReason::Throttled,
        };
        if let Some(identity) = self.owner_of_loss(&header) {
            let unix_nanos = header.time.wrapping_add(self.host.unix_offset());
            self.interval.add_loss(&identity, header.event, reason, header.value, unix_nanos);
        }
    }

    fn add_throttling(&mut self, cpu: u32, time: Range<u64>) {
        let unix_nanos = time.end.wrapping_add(self.host.unix_offset());
        let stand_in = self.timeline.is_overflowing().then_some(&self.nobody);
        if let Some(LostTicks { identity, event, count }) = self.throttling.lost_ticks(cpu, time, stand_in) {
            self.interval.add_loss(&identity, event, LossReason::Throttled, count, unix_nanos);
        }
        self.counts.throttlings += 1;
        if self.counts.throttlings == 1 {
            tracing::warn!(
                "the kernel is skipping ticks, whose time shows as [lost: throttled]: lower the frequency, or raise kernel.perf_event_max_sample_rate"
            );
        }
    }

    /// `None` for a process that is not to be in the profile.
    fn owner_of_loss(&mut self, header: &SampleHeader) -> Option<Rc<Identity>> {
        // Without its cgroups nobody can say whether it has opted out, so it is not named.
        if !self.filter.cgroups.knows(header.cgroup_key) {
            return Some(Rc::clone(&self.nobody));
        }
        let is_replaced = self.processes.get(header.pid).is_some_and(|process| {
            process.executed_at > header.time
                || process.generation.is_some_and(|known| known != header.generation)
        });
        let mut identity = if is_replaced {
            Identity::new(header.pid, header.name().into())
        } else {
            let process = self.processes.sampled(header, false, &mut self.timeline, &mut self.tables);
            let sample = RawSample::without_frames(header);
            start_up::learn(&sample, &process.identity, &mut self.timeline, &self.filter.discovery);
            Rc::clone(&process.identity)
        };
        // A loss has no key by which the kernel side could exclude its process.
        let header = &SampleHeader { flags: header.flags & !abi::FLAG_HAS_PROGRAM, ..*header };
        matches!(self.filter.admits(header, &mut identity), Admission::ThisEvent).then_some(identity)
    }
}
