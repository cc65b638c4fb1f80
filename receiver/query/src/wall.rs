//! The type `wall`: time on a CPU and off it, added up.

use stacktap_model::{Event, Measure, Profile};

pub const WALL: &str = "wall";
const PARTS: [&str; 2] = ["cpu", Event::OFF_CPU];

/// Folded stacks do not say how long a tick is.
pub fn is_in(part: &Profile) -> bool {
    PARTS.iter().all(|name| part.events.iter().any(|event| event.name == *name && event.nanos(1).is_some()))
}

/// Moves the samples of both kinds of time to the new type.
pub fn add_up(part: &mut Profile) {
    let wall = part.events.len() as u32;
    for sample in &mut part.samples {
        let event = &part.events[sample.event as usize];
        if let Some(nanos) = event.nanos(sample.value).filter(|_| PARTS.contains(&&*event.name)) {
            (sample.event, sample.value) = (wall, nanos);
        }
    }
    part.events.push(Event { name: WALL.into(), measure: Measure::Blocked });
}
