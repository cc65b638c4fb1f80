//! Each column of values becomes an event, and labels become attributes or a link.

use std::sync::Arc;

use hashbrown::HashMap;
use stacktap_model::{Attribute, BuildIds, Event, Line, Link, Mapping, event_name};

use super::IS_RESIDENT;
use crate::reading::wire::{each, fields};
use crate::reading::{Builder, Column, Decoded, entry, nanos_in};

/// Field numbers of the profile.
mod field {
    pub const SAMPLE_TYPE: u32 = 1;
    pub const SAMPLE: u32 = 2;
    pub const MAPPING: u32 = 3;
    pub const LOCATION: u32 = 4;
    pub const FUNCTION: u32 = 5;
    pub const STRING: u32 = 6;
    pub const TIME: u32 = 9;
    pub const DURATION: u32 = 10;
    pub const DEFAULT_SAMPLE_TYPE: u32 = 14;
}

/// Other tools use all 64 bits of an id.
#[derive(prost::Message)]
struct Sample {
    #[prost(uint64, repeated, tag = "1")]
    locations: Vec<u64>,
    #[prost(uint64, repeated, tag = "2")]
    values: Vec<u64>,
    #[prost(bytes = "vec", repeated, tag = "3")]
    labels: Vec<Vec<u8>>,
}

/// The first `N` fields of a message that holds numbers.
fn numbers<const N: usize>(message: &[u8]) -> Decoded<[u64; N]> {
    let mut numbers = [0; N];
    for field in fields(message) {
        let field = field?;
        if let Some(number) = numbers.get_mut(field.number as usize - 1) {
            *number = field.value;
        }
    }
    Ok(numbers)
}

struct Strings(Vec<String>);

impl Strings {
    fn get(&self, index: u64) -> Decoded<&str> {
        entry(&self.0, index, "a string").map(|text| &**text)
    }
}

fn by_id<T: Clone>(table: &HashMap<u64, T>, id: u64, what: &str) -> Decoded<T> {
    entry(table.get(&id).as_slice(), 0, what).map(|&found| found.clone())
}

pub fn read(bytes: &[u8], builder: &mut Builder) -> Decoded {
    let mut strings = Strings(Vec::new());
    each(bytes, field::STRING, |text| builder.text(text.bytes).map(|text| strings.0.push(text)))?;
    if strings.0.first().is_none_or(|first| !first.is_empty()) {
        return Err("it has no table of strings".into());
    }
    let scalars = numbers::<{ field::DEFAULT_SAMPLE_TYPE as usize }>(bytes)?;
    let [time, duration, default_type] =
        [field::TIME, field::DURATION, field::DEFAULT_SAMPLE_TYPE].map(|field| scalars[field as usize - 1]);
    builder.cover(time, duration);
    let (width, columns) = columns(bytes, &strings, strings.get(default_type)?, builder)?;
    let frames = frames(bytes, &strings, builder)?;

    let mut owners = HashMap::new();
    each(bytes, field::SAMPLE, |sample| {
        let mut sample: Sample = sample.message()?;
        if sample.values.len() != width {
            return Err(format!("a sample has {} values for {width} types", sample.values.len()).into());
        }
        let link = builder.link(take_link(&mut sample.labels, &strings)?)?;
        let owner = match owners.get(&sample.labels) {
            Some(&owner) => owner,
            None => {
                let mut attributes = Vec::new();
                for label in &sample.labels {
                    let [key, text, number] = numbers(label)?;
                    let (key, text) = (strings.get(key)?, strings.get(text)?);
                    builder.charge(label.len() + key.len() + text.len())?;
                    attributes.push(match text {
                        "" => Attribute::integer(key, number as i64),
                        text => Attribute::text(key, text),
                    });
                }
                *owners.entry(sample.labels).or_insert(builder.owner(None, attributes)?)
            }
        };
        let stack: Decoded<Vec<_>> =
            sample.locations.iter().map(|&id| by_id(&frames, id, "a location")).collect();
        let stack = builder.stack(&stack?)?;
        columns.iter().try_for_each(|&(index, column)| {
            let time =
                if builder.is_level(column) { time.saturating_add(duration.saturating_sub(1)) } else { time };
            builder.sample(column, owner, stack, link, time, sample.values[index])
        })
    })
}

/// Takes out the labels that make a link, which would otherwise give each span a resource of its own.
fn take_link(labels: &mut Vec<Vec<u8>>, strings: &Strings) -> Decoded<Option<Link>> {
    let (mut ids, mut is_id) = (["", ""], Vec::with_capacity(labels.len()));
    for label in labels.iter() {
        let [key, text] = numbers(label)?;
        let key = strings.get(key)?;
        let place = [Link::TRACE_LABEL, Link::SPAN_LABEL].iter().position(|&known| known == key);
        if let Some(place) = place {
            ids[place] = strings.get(text)?;
        }
        is_id.push(place.is_some());
    }
    let (link, mut is_id) = (Link::from_hex(ids[0].as_bytes(), ids[1].as_bytes()), is_id.into_iter());
    labels.retain(|_| link.is_none() || is_id.next() == Some(false));
    Ok(link)
}

/// The number of values in a sample, and the event of each that is used. The default comes first.
fn columns(
    bytes: &[u8],
    strings: &Strings,
    default_type: &str,
    builder: &mut Builder,
) -> Decoded<(usize, Vec<(usize, Column)>)> {
    let mut types = Vec::new();
    each(bytes, field::SAMPLE_TYPE, |entry| {
        let [name, unit] = numbers(entry.bytes)?;
        types.push((strings.get(name)?, strings.get(unit)?));
        if types.len() > 64 { Err("it has more than 64 sample types".into()) } else { Ok(()) }
    })?;
    // pprof shows the last column unless another is named.
    let mut order: Vec<_> = (0..types.len()).rev().collect();
    order.sort_by_key(|&index| types[index].0 != default_type);
    let mut columns: Vec<(usize, Column)> = Vec::new();
    for index in order {
        let (name, unit) = types[index];
        let is_resident = event_name(name) == Event::HEAP && strings.0.iter().any(|text| text == IS_RESIDENT);
        let name = if is_resident { Event::RESIDENT } else { name };
        let follows_ticks = index > 0 && types[index - 1] == ("samples", "count") && nanos_in(unit).is_some();
        let period = if follows_ticks { period(bytes, index)? } else { None };
        let (index, period) = period.map_or((index, 1), |period| (index - 1, period));
        if columns.iter().all(|&(used, _)| used != index) {
            columns.push((index, builder.column(name, unit, period)?));
        }
    }
    Ok((types.len(), columns))
}

/// Returns the sampling period, if each value in this column of time is the same multiple of the
/// count in the column before it.
fn period(bytes: &[u8], time_index: usize) -> Decoded<Option<u64>> {
    let (mut period, mut is_constant) = (None, true);
    each(bytes, field::SAMPLE, |sample| {
        if let Some(&[ticks, time]) = sample.message::<Sample>()?.values.get(time_index - 1..=time_index) {
            period = period.or(time.checked_div(ticks));
            is_constant &= ticks.checked_mul(period.unwrap_or(0)) == Some(time);
        }
        Ok(())
    })?;
    Ok(period.filter(|&period| is_constant && period > 0))
}

/// The frame of each location, by its id.
fn frames(bytes: &[u8], strings: &Strings, builder: &mut Builder) -> Decoded<HashMap<u64, u32>> {
    let (mut mappings, mut functions, mut frames) = (HashMap::new(), HashMap::new(), HashMap::new());
    each(bytes, field::MAPPING, |entry| {
        let [id, start, limit, file_offset, file, build_id] = numbers(entry.bytes)?;
        let path = builder.text(strings.get(file)?.as_bytes())?;
        let file_name = builder.text(path.rsplit('/').next().unwrap_or_default().as_bytes())?;
        let gnu = Some(builder.text(strings.get(build_id)?.as_bytes())?).filter(|id| !id.is_empty());
        let build_ids = BuildIds { gnu, ..BuildIds::default() };
        mappings.insert(id, Arc::new(Mapping { file_name, path, start, limit, file_offset, build_ids }));
        Ok(())
    })?;
    each(bytes, field::FUNCTION, |entry| {
        let [id, name, system_name, file, start_line] = numbers(entry.bytes)?;
        let texts = [strings.get(name)?, strings.get(system_name)?, strings.get(file)?];
        functions.insert(id, builder.function(texts, start_line.try_into().unwrap_or(0))?);
        Ok(())
    })?;
    each(bytes, field::LOCATION, |entry| {
        const LINE: u32 = 4;
        let [id, mapping, address] = numbers(entry.bytes)?;
        let mut lines = stacktap_model::Lines::new();
        each(entry.bytes, LINE, |line| {
            let [function, number] = numbers(line.bytes)?;
            if function != 0 {
                let function = by_id(&functions, function, "a function")?;
                lines.push(Line { function, number: number.try_into().unwrap_or(0) });
            }
            builder.charge(0)
        })?;
        frames.insert(id, builder.frame(None, mappings.get(&mapping).cloned(), address, lines)?);
        Ok(())
    })?;
    Ok(frames)
}
