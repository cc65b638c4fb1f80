//! Puts what could not be sampled into the profile, so that its totals stay true.

use std::rc::Rc;

use hashbrown::HashMap;
use stacktap_ebpf::shared::{self as packed, MAX_NESTING, SampleHeader};
use stacktap_ebpf::{EventSource, Lost, RawSample};

use crate::engine::State;
use crate::gate::Admission;
use crate::identity::Identity;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum LossReason {
    RingFull,
    Collision,
    Throttled,
    Backlog,
}

impl LossReason {
    /// The only frame of the samples that stand for such a loss.
    pub fn frame_name(self) -> &'static str {
        match self {
            Self::RingFull => "[lost: ring full]",
            Self::Collision => "[lost: collision]",
            Self::Throttled => "[lost: throttled]",
            Self::Backlog => "[lost: backlog]",
        }
    }
}

pub struct Losses {
    source: stacktap_ebpf::Losses,
    /// Those whose time the replay has not reached yet, the latest first.
    pending: Vec<Lost>,
    /// The index of the CPU clock among the events.
    tick_event: Option<u32>,
    period_nanos: u64,
    /// By CPU: the time, the value and the process of the last tick.
    last_ticks: Vec<Option<(u64, u64, Rc<Identity>)>>,
    /// By CPU: when its clock went on after a throttling, until its next tick.
    resumed_at: HashMap<usize, u64>,
    /// Time for which clocks were throttled, and which has not been booked yet.
    throttled_nanos: i64,
    nobody: Rc<Identity>,
}

impl Losses {
    pub fn new(source: stacktap_ebpf::Losses, options: &stacktap_ebpf::Options) -> Self {
        let tick_event = options.events.iter().position(|event| event.source == EventSource::Cpu);
        Self {
            source,
            pending: Vec::new(),
            tick_event: tick_event.map(|index| index as u32),
            period_nanos: options.period_nanos(),
            last_ticks: Vec::new(),
            resumed_at: HashMap::new(),
            throttled_nanos: 0,
            nobody: Identity::nobody(),
        }
    }

    pub fn refill(&mut self, now: u64) {
        self.pending.extend(self.source.take(now));
        self.pending.sort_by_key(|lost| std::cmp::Reverse(lost.header.time));
    }

    pub fn next_until(&mut self, time: u64) -> Option<Lost> {
        self.pending.pop_if(|lost| lost.header.time <= time)
    }

    pub fn note_sample(&mut self, header: &SampleHeader, identity: &Rc<Identity>) {
        if Some(header.event) == self.tick_event {
            let cpu = usize::from(header.cpu) / MAX_NESTING as usize;
            // Some kernels tick at once then, and that tick stands for a whole period too.
            if let Some(time) = self.resumed_at.remove(&cpu) {
                self.throttled_nanos -=
                    ((time + self.period_nanos).saturating_sub(header.time) * header.value) as i64;
            }
            self.last_ticks.resize(self.last_ticks.len().max(cpu + 1), None);
            self.last_ticks[cpu] = Some((header.time, header.value, Rc::clone(identity)));
        }
    }
}

impl State {
    pub fn add_loss(&mut self, Lost { header, reason }: Lost) {
        let reason = match reason {
            packed::LOSS_RING_FULL => LossReason::RingFull,
            packed::LOSS_COLLISION => LossReason::Collision,
            _ => LossReason::Throttled,
        };
        if let Some(identity) = self.loser(&header) {
            let unix_nanos = header.time.wrapping_add(self.timeline.clock.unix_offset());
            self.interval.add_loss(&identity, header.event, reason, header.value, unix_nanos);
        }
    }

    /// The kernel stops a clock just after a tick, whose process gets the time until it goes on.
    pub fn add_throttling(&mut self, cpu: u32, time: std::ops::Range<u64>) {
        let losses = &mut self.losses;
        let last_tick = losses.last_ticks.get_mut(cpu as usize).and_then(Option::take);
        // That tick may have found the ring full.
        let is_overflowing = || losses.pending.iter().any(|lost| lost.reason == packed::LOSS_RING_FULL);
        let loser = match last_tick.filter(|(at, ..)| time.contains(at)) {
            Some((_, value, identity)) => Some((value, identity)),
            None => is_overflowing().then(|| (1, Rc::clone(&losses.nobody))),
        };
        let Some(((value, identity), event)) = loser.zip(losses.tick_event) else { return };
        let period = losses.period_nanos as i64;
        let nanos = (losses.throttled_nanos + ((time.end - time.start) * value) as i64).max(-period);
        let ticks = nanos.max(0) / period;
        losses.throttled_nanos = nanos - ticks * period;
        losses.resumed_at.insert(cpu as usize, time.end);
        let unix_nanos = time.end.wrapping_add(self.timeline.clock.unix_offset());
        self.interval.add_loss(&identity, event, LossReason::Throttled, ticks as u64, unix_nanos);
    }

    /// `None` for a process that is not to be in the profile.
    fn loser(&mut self, header: &SampleHeader) -> Option<Rc<Identity>> {
        let is_replaced = self.processes.get(header.pid).is_some_and(|process| {
            process.executed_at > header.time
                || process.generation.is_some_and(|known| known != header.generation)
        });
        // Without its cgroups nobody can say whether it has opted out, so it is not named.
        if !self.gate.cgroups.knows(header.cgroup_key) {
            return Some(Rc::clone(&self.losses.nobody));
        }
        let sample = RawSample {
            header,
            kernel_frames: &[],
            user_frames: &[],
            script_frames: &[],
            span: None,
            miss: None,
        };
        let mut identity = match is_replaced {
            true => Identity::new(header.pid, header.name().into(), None),
            false => self.identify(&sample),
        };
        // A loss has no key by which the kernel side could exclude its process.
        let header = &SampleHeader { flags: header.flags & !packed::FLAG_HAS_PROGRAM, ..*header };
        matches!(self.gate.admits(header, &mut identity), Admission::ThisEvent).then_some(identity)
    }
}
