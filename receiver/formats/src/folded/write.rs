use std::collections::BTreeMap;
use std::io::{self, Write};

use stacktap_model::{Event, Measure, Profile};

use super::MILLION;
use crate::writing::{differ_only_in_time_and_link, sorted_samples, total};

pub fn write(profile: &Profile, mut out: impl Write) -> io::Result<()> {
    let mut counts = BTreeMap::<String, u128>::new();
    // Its readers add all lines up, so objects must not stand beside their bytes.
    let is_written = |event: &Event| {
        event.name_of_bytes() == event.name
            || profile.events.iter().all(|other| other.name != event.name_of_bytes())
    };
    let (has_several, mut samples) =
        (profile.events.iter().filter(|event| is_written(event)).count() > 1, sorted_samples(profile));
    samples.retain(|sample| sample.value > 0 && is_written(&profile.events[sample.event as usize]));
    for equal in samples.chunk_by(differ_only_in_time_and_link) {
        let process = &*profile.resources[equal[0].resource as usize].name;
        let functions = profile.lines(equal[0].stack).rev().map(|(_, line)| &*line.function.name);
        let event = has_several.then(|| format!("[{}]", profile.events[equal[0].event as usize].name));
        // The format has no escapes, and Rust's `[u8; 4]` holds its separator.
        let names: Vec<_> = [process]
            .into_iter()
            .filter(|process| !process.is_empty() || event.is_some())
            .chain(event.as_deref())
            .chain(functions)
            .map(|name| name.replace(';', ":"))
            .collect();
        let is_fraction = profile.events[equal[0].event as usize].measure == Measure::Millionths;
        let millionths = u128::from(total(equal)) * u128::from(if is_fraction { 1 } else { MILLION });
        *counts.entry(names.join(";")).or_default() += millionths;
    }
    counts.iter().try_for_each(|(stack, millionths)| {
        let count = format!("{}.{:06}", millionths / u128::from(MILLION), millionths % u128::from(MILLION));
        writeln!(out, "{stack} {}", count.trim_end_matches('0').trim_end_matches('.'))
    })
}
