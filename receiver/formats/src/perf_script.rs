//! What `perf script` prints with its default fields: a heading for each sample, and then a line for each frame.
//!
//! ```text
//! shop  4711 [001]  5120.100000:   10101010 cpu-clock:u:
//!         55d0c0a01149 price+0x9 (/app/shop)
//! ```

use std::sync::Arc;

use hashbrown::HashMap;
use stacktap_model::{Attribute, FrameKind, Line, Mapping, common_divisor};

use crate::reading::{Builder, Decoded, Owner, numbered_lines};

const UNKNOWN: &str = "[unknown]";
/// Far more than the kernel gives perf.
const MAX_DEPTH: usize = 100_000;

struct Heading<'a> {
    command: &'a str,
    /// `TID` or `PID/TID`.
    ids: &'a str,
    nanos: u64,
    period: Option<u64>,
    event: &'a str,
    /// A tracepoint's fields or, without call graphs, the one frame.
    rest: &'a str,
}

impl<'a> Heading<'a> {
    /// A command's name may hold anything, so the time is sought first.
    fn of(line: &'a str) -> Option<Self> {
        line.match_indices(": ")
            .take(4)
            .find_map(|(end, _)| Self::around(&line[..end], line[end + 1..].trim()))
    }

    fn around(before: &'a str, after: &'a str) -> Option<Self> {
        let last_word =
            |text: &'a str| text.trim_end().rsplit_once([' ', '\t']).unwrap_or(("", text.trim_end()));
        let first_word =
            |text: &'a str| text.trim_start().split_once([' ', '\t']).unwrap_or((text.trim_start(), ""));
        let (before, time) = last_word(before);
        let seconds: f64 = time.parse().ok().filter(|_| time.contains('.'))?;
        let (command, ids) = match last_word(before) {
            (before, cpu) if cpu.starts_with('[') => last_word(before),
            other => other,
        };
        ids.split('/').all(|id| id.parse::<i32>().is_ok()).then_some(())?;
        let (first, rest) = first_word(after);
        let period = first.parse().ok();
        let (event, rest) = if period.is_some() { first_word(rest) } else { (first, rest) };
        let (nanos, event) = ((seconds * 1e9).round() as u64, event.strip_suffix(':')?);
        Some(Self { command: command.trim(), ids, nanos, period, event, rest: rest.trim() })
    }

    fn owner(&self, builder: &mut Builder) -> Decoded<Owner> {
        let name = builder.text(self.command.as_bytes())?;
        let ids =
            self.ids.rsplit('/').filter_map(|id| id.parse::<i32>().ok()).zip(["thread.id", "process.pid"]);
        let names = ["thread.name", "comm"].map(|key| Attribute::text(key, &name));
        builder.owner(None, ids.map(|(id, key)| Attribute::integer(key, id)).chain(names))
    }

    /// The type and its unit. Modifiers such as `:u` make no other type.
    fn type_and_unit(&self) -> (String, &'static str) {
        let is_modifiers =
            |text: &str| text.len() < 6 && text.chars().all(|letter| "ukhIGHpPSDW".contains(letter));
        let name = self
            .event
            .rsplit_once(':')
            .filter(|(_, last)| is_modifiers(last))
            .map_or(self.event, |pair| pair.0);
        match name.split('/').next() {
            Some("cpu-clock" | "task-clock") => {
                ("cpu".into(), self.period.map_or("count", |_| "nanoseconds"))
            }
            _ if name.contains(':') => (format!("tracepoint:{name}"), "count"),
            _ => (format!("perf:{name}"), "count"),
        }
    }
}

fn lines(text: &str) -> impl Iterator<Item = (&str, usize)> {
    numbered_lines(text).filter(|(line, _)| !line.starts_with('#') || Heading::of(line).is_some())
}

pub fn begins(text: &str) -> bool {
    lines(text).next().is_some_and(|(line, _)| Heading::of(line).is_some())
}

struct Sample<'a> {
    heading: Heading<'a>,
    owner: Owner,
    stack: u32,
}

pub fn read(bytes: &[u8], builder: &mut Builder) -> Decoded {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    let (mut lines, mut frames, mut owners) = (lines(&text).peekable(), Frames::default(), HashMap::new());
    let mut by_type = indexmap::IndexMap::<_, Vec<Sample>>::new();
    while let Some((line, number)) = lines.next() {
        let heading = Heading::of(line).ok_or_else(|| {
            format!("line {number} is neither a sample nor a frame, as they are with the default fields")
        })?;
        let mut places = Vec::new();
        while let Some(place) = lines.peek().and_then(|(line, _)| Place::of(line)) {
            places.push(place);
            lines.next();
            if places.len() > MAX_DEPTH {
                return Err(format!("the sample in line {number} has more than {MAX_DEPTH} frames").into());
            }
        }
        if places.is_empty() {
            places.extend(Place::of(heading.rest));
        }
        let stack = frames.of_stack(&places, builder)?;
        let owner = match owners.get(&(heading.command, heading.ids)) {
            Some(&owner) => owner,
            None => *owners.entry((heading.command, heading.ids)).or_insert(heading.owner(builder)?),
        };
        builder.charge(heading.event.len())?;
        let stack = builder.stack(&stack)?;
        by_type.entry(heading.type_and_unit()).or_default().push(Sample { heading, owner, stack });
    }

    // perf's clock starts when the machine does, so it tells no date.
    let start = by_type.values().flatten().map(|sample| sample.heading.nanos).min().unwrap_or(0);
    for ((name, unit), samples) in by_type {
        let value_of = |sample: &Sample| sample.heading.period.unwrap_or(1);
        let (name, period) = (builder.text(name.as_bytes())?, common_divisor(samples.iter().map(value_of)));
        let column = builder.column(&name, unit, period)?;
        for sample in &samples {
            let time = sample.heading.nanos - start;
            builder.sample(column, sample.owner, sample.stack, 0, time, value_of(sample) / period)?;
        }
    }
    Ok(())
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Place<'a> {
    is_in_kernel: bool,
    symbol: &'a str,
    path: &'a str,
}

impl<'a> Place<'a> {
    /// Reads `ADDRESS SYMBOL+OFFSET (FILE)`.
    fn of(line: &'a str) -> Option<Self> {
        let (address, rest) =
            line.strip_suffix(')').filter(|_| Heading::of(line).is_none())?.split_once(' ')?;
        let (symbol, path) = rest.trim_end_matches(" (deleted)").rsplit_once(" (")?;
        let symbol = symbol.rsplit_once("+0x").map_or(symbol, |pair| pair.0).trim();
        Some(Self { is_in_kernel: u64::from_str_radix(address, 16).ok()? >> 63 == 1, symbol, path })
    }

    fn frame(self, builder: &mut Builder) -> Decoded<u32> {
        let path = builder.text(if self.path == UNKNOWN { b"" } else { self.path.as_bytes() })?;
        let file_name = builder.text(path.rsplit('/').next().unwrap_or_default().as_bytes())?;
        let name = match self.symbol {
            // Whether the address is one in the file or in the process depends on perf's version.
            UNKNOWN if file_name.starts_with('[') => file_name.clone(),
            UNKNOWN if !file_name.is_empty() => format!("[{file_name}]"),
            name => builder.text(name.as_bytes())?,
        };
        let lines = Line::only(builder.function([&name, "", ""], 0)?);
        let mapping = (!path.is_empty()).then(|| Arc::new(Mapping { file_name, path, ..Mapping::default() }));
        builder.frame(self.is_in_kernel.then_some(FrameKind::Kernel), mapping, 0, lines)
    }
}

#[derive(Default)]
struct Frames<'a>(HashMap<Place<'a>, u32>);

impl<'a> Frames<'a> {
    /// Both are leaf first. An inlined function lies in the file of its caller.
    fn of_stack(&mut self, places: &[Place<'a>], builder: &mut Builder) -> Decoded<Vec<u32>> {
        let (mut frames, mut path) = (vec![0; places.len()], UNKNOWN);
        for (frame, place) in frames.iter_mut().zip(places).rev() {
            path = if place.path == "inlined" { path } else { place.path };
            let place = Place { path, ..*place };
            *frame = match self.0.get(&place) {
                Some(&known) => known,
                None => *self.0.entry(place).or_insert(place.frame(builder)?),
            };
        }
        Ok(frames)
    }
}
