//! Turns the time for which the kernel has throttled a CPU's clock into lost ticks.

use std::ops::Range;
use std::rc::Rc;

use hashbrown::HashMap;
use stacktap_ebpf::EventSource;
use stacktap_ebpf::abi::{MAX_NESTING, SampleHeader};

use crate::processes::Identity;

pub struct Throttling {
    /// The index of the CPU clock among the events.
    tick_event: Option<u32>,
    period_nanos: u64,
    /// By CPU: the time, the value and the process of the last tick.
    last_ticks: Vec<Option<(u64, u64, Rc<Identity>)>>,
    /// By CPU: when its clock went on after a throttling, until its next tick.
    resumed_at: HashMap<usize, u64>,
    /// Time for which clocks were throttled, and which has not been booked yet.
    throttled_nanos: i64,
}

pub struct LostTicks {
    pub identity: Rc<Identity>,
    pub event: u32,
    pub count: u64,
}

impl Throttling {
    pub fn new(options: &stacktap_ebpf::Options) -> Self {
        let tick_event = options.events.iter().position(|event| event.source == EventSource::Cpu);
        Self {
            tick_event: tick_event.map(|index| index as u32),
            period_nanos: options.period_nanos(),
            last_ticks: Vec::new(),
            resumed_at: HashMap::new(),
            throttled_nanos: 0,
        }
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

    /// The kernel stops a clock just after a tick, whose process gets the time until it goes on. If that tick
    /// may have been lost, `stand_in` gets it.
    pub fn lost_ticks(
        &mut self,
        cpu: u32,
        time: Range<u64>,
        stand_in: Option<&Rc<Identity>>,
    ) -> Option<LostTicks> {
        let last_tick = self.last_ticks.get_mut(cpu as usize).and_then(Option::take);
        let (value, identity) = match last_tick.filter(|(at, ..)| time.contains(at)) {
            Some((_, value, identity)) => (value, identity),
            None => (1, Rc::clone(stand_in?)),
        };
        let (event, period) = (self.tick_event?, self.period_nanos as i64);
        let nanos = (self.throttled_nanos + ((time.end - time.start) * value) as i64).max(-period);
        let count = nanos.max(0) / period;
        self.throttled_nanos = nanos - count * period;
        self.resumed_at.insert(cpu as usize, time.end);
        Some(LostTicks { identity, event, count: count as u64 })
    }
}
