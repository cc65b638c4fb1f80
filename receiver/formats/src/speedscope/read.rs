use stacktap_model::{Attribute, common_divisor};

use super::{Direction, EXPORTER, File, Form, Part};
use crate::reading::{Builder, Decoded, UNNAMED_EVENT, entry, json, nanos_in};

pub fn read(bytes: &[u8], builder: &mut Builder) -> Decoded {
    let file: File = json(bytes, builder)?;
    let frames = file.shared.frames.iter().map(|place| {
        let line = place.line.and_then(|line| line.try_into().ok()).unwrap_or(0);
        builder.source_frame(None, &place.name, place.file.as_deref().unwrap_or_default(), line)
    });
    let frames = frames.collect::<Decoded<Vec<_>>>()?;
    let is_ours = file.exporter.as_deref() == Some(EXPORTER);

    // The parts of one type share a period.
    let mut by_type = indexmap::IndexMap::<_, Vec<_>>::new();
    for part in &file.profiles {
        let name = builder.text(part.name.as_bytes())?;
        let (owner, event) = match name.strip_suffix(']').and_then(|name| name.rsplit_once(" [")) {
            Some((process, event)) if is_ours => (builder.owner(Some(process), [])?, event),
            // Other tools write a part for each thread.
            _ => (builder.owner(None, [Attribute::text("thread.name", &name)])?, UNNAMED_EVENT),
        };
        let period = part.period.filter(|_| is_ours);
        let key = (event.to_owned(), nanos_in(&part.unit).is_some(), part.unit == "bytes", period);
        let samples = by_type.entry(key).or_default();
        let factor = nanos_in(&part.unit).unwrap_or(1) as f64;
        each_stack(part, |path, weight| {
            let stack = path.iter().rev().map(|&index| entry(&frames, index, "a frame").copied());
            let stack = builder.stack(&stack.collect::<Decoded<Vec<_>>>()?)?;
            if !(0.0..i64::MAX as f64).contains(&(weight * factor)) {
                return Err("a weight is negative or too large".into());
            }
            samples.push((owner, stack, weight * factor));
            builder.charge(0)
        })?;
    }
    for ((event, is_time, is_bytes, period), samples) in by_type {
        let (unit, factor) = match samples.iter().any(|sample| sample.2.fract() > 0.0) {
            _ if is_time => ("nanoseconds", 1.0),
            _ if is_bytes => ("bytes", 1.0),
            true => ("millionths", 1e6),
            false => ("count", 1.0),
        };
        let value_of = |weight: f64| (weight * factor).round().min(i64::MAX as f64 / 2.0) as u64;
        let period = common_divisor(samples.iter().map(|sample| value_of(sample.2)).chain(period));
        let column = builder.column(&event, unit, period)?;
        for (owner, stack, weight) in samples {
            builder.sample(column, owner, stack, 0, 0, value_of(weight) / period)?;
        }
    }
    Ok(())
}

/// Visits each stack, root first, with its weight.
fn each_stack(part: &Part, mut visit: impl FnMut(&[u32], f64) -> Decoded) -> Decoded {
    if let Form::Sampled = part.form {
        if part.samples.len() != part.weights.len() {
            return Err(format!(
                "a profile has {} weights for {} samples",
                part.weights.len(),
                part.samples.len()
            )
            .into());
        }
        return part.samples.iter().zip(&part.weights).try_for_each(|(path, &weight)| visit(path, weight));
    }
    let (mut path, mut since) = (Vec::new(), f64::MIN);
    for step in &part.events {
        if step.at < since {
            return Err("its events are not in order of time".into());
        }
        if !path.is_empty() && step.at > since {
            visit(&path, step.at - since)?;
        }
        since = step.at;
        match step.direction {
            Direction::Open => path.push(step.frame),
            Direction::Close if path.pop() == Some(step.frame) => {}
            Direction::Close => return Err("an event closes a frame that is not the innermost".into()),
        }
    }
    if path.is_empty() || part.end_value <= since { Ok(()) } else { visit(&path, part.end_value - since) }
}
