use std::collections::BTreeMap;
use std::io::{self, Write};

use hashbrown::HashMap;
use stacktap_model::{Interned, Line, Measure, Profile};

use super::{EXPORTER, File, Form, Part, Place, Shared};

const SCHEMA: &str = "https://www.speedscope.app/file-format-schema.json";

pub fn write(profile: &Profile, out: impl Write) -> io::Result<()> {
    let mut totals = BTreeMap::<_, BTreeMap<u32, f64>>::new();
    for sample in profile.summable_samples() {
        let stacks = totals.entry((sample.event, &*profile.resources[sample.resource as usize].name));
        *stacks.or_default().entry(sample.stack).or_default() += sample.value as f64;
    }
    let (mut places, mut known) = (Interned::default(), HashMap::<*const Line, u32>::new());
    // speedscope would show each line of a function as a function of its own.
    let mut place_of = |line: &Line| {
        *known.entry(line).or_insert_with(|| {
            let (name, file) = (line.function.name.to_string(), line.function.file.to_string());
            places.insert_full(Place { name, file: Some(file).filter(|file| !file.is_empty()), line: None }).0
                as u32
        })
    };
    let parts = totals.into_iter().map(|((event, process), stacks)| {
        let event = &profile.events[event as usize];
        let (unit, factor) = match event.measure {
            Measure::Count => ("none", 1.0),
            Measure::Millionths => ("none", 1e-6),
            other => (other.unit(), other.scale() as f64),
        };
        let weights: Vec<_> = stacks.values().map(|total| total * factor).collect();
        let path = |&stack: &u32| profile.lines(stack).rev().map(|(_, line)| place_of(line)).collect();
        Part {
            form: Form::Sampled,
            name: format!("{process} [{}]", event.name),
            unit: unit.into(),
            period: Some(event.measure.scale()),
            start_value: 0.0,
            end_value: weights.iter().sum(),
            samples: stacks.keys().map(path).collect(),
            weights,
            events: Vec::new(),
        }
    });
    let profiles = parts.collect();
    let shared = Shared { frames: places.into_iter().collect() };
    let file = File { schema: SCHEMA.into(), exporter: Some(EXPORTER.into()), shared, profiles };
    Ok(serde_json::to_writer(out, &file)?)
}
