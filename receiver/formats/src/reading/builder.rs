//! The profile that a reader fills. A small file can refer to a large entry many times, so all that
//! is built is charged to one budget.

use std::sync::Arc;

use hashbrown::HashSet;
use stacktap_model::*;

use super::{Decoded, Problem, kinds};

pub const MAX_MEMORY: usize = 1 << 30;
const MAX_EVENTS: usize = 256;
/// The approximate size of a table's entry and its slot in the index, without its strings.
const ENTRY_BYTES: usize = 128;
/// The first of these that a resource has names its process.
const PROCESS_KEYS: [&str; 3] = ["process.executable.name", "comm", "service.name"];

#[derive(Default)]
pub struct Builder {
    profile: Profile,
    resources: Interned<Resource>,
    threads: Interned<Thread>,
    links: Interned<Link>,
    owned_stacks: HashSet<(u32, u32)>,
    span: Option<(u64, u64)>,
    memory: usize,
}

/// The indices of a sample's resource and thread.
pub type Owner = (u32, Option<u32>);

/// An event's index, and what its values are multiplied by.
#[derive(Clone, Copy)]
pub struct Column {
    event: u32,
    factor: u64,
}

impl Builder {
    /// Charges the budget for one entry that holds `bytes` of data.
    pub fn charge(&mut self, bytes: usize) -> Decoded {
        self.spend(ENTRY_BYTES + bytes)
    }

    fn spend(&mut self, bytes: usize) -> Decoded {
        self.memory = self.memory.saturating_add(bytes);
        if self.memory > MAX_MEMORY { Err(Problem::TooComplex) } else { Ok(()) }
    }

    pub fn text(&mut self, bytes: &[u8]) -> Decoded<String> {
        self.charge(bytes.len())?;
        Ok(clean_text(bytes))
    }

    /// `period` is the amount of `unit` that a value of 1 stands for.
    pub fn column(&mut self, name: &str, unit: &str, period: u64) -> Decoded<Column> {
        self.charge(name.len() + unit.len())?;
        let (measure, factor) = match (nanos_in(unit), unit) {
            (Some(nanos), _) if period > 1 => {
                (Measure::Ticks { period_nanos: period.saturating_mul(nanos) }, 1)
            }
            (Some(nanos), _) => (Measure::Blocked, nanos),
            (None, "bytes") => (Measure::Bytes, period.max(1)),
            (None, "millionths") => (Measure::Millionths, period.max(1)),
            (None, _) => (Measure::Count, period.max(1)),
        };
        let event = Event {
            name: if name.is_empty() { super::UNNAMED_EVENT } else { event_name(name) }.into(),
            measure,
        };
        let events = &mut self.profile.events;
        let index = events.iter().position(|known| *known == event).unwrap_or_else(|| {
            events.push(event);
            events.len() - 1
        });
        if index >= MAX_EVENTS {
            return Err(format!("it has more than {MAX_EVENTS} profile types").into());
        }
        Ok(Column { event: index as u32, factor })
    }

    pub fn is_level(&self, column: Column) -> bool {
        self.profile.events[column.event as usize].is_level()
    }

    /// Of two attributes with one key, the first counts.
    pub fn owner(
        &mut self,
        name: Option<&str>,
        attributes: impl IntoIterator<Item = Attribute>,
    ) -> Decoded<Owner> {
        let (mut resource, mut thread) = (Resource::default(), None::<Thread>);
        let unknown = || Thread { id: 0, name: String::new() };
        let mut keys = HashSet::new();
        let mut bytes = 0;
        for Attribute { key, value, is_label } in attributes {
            bytes += ENTRY_BYTES + key.len() + text_bytes(&value);
            // Charging a little for attributes that are not kept bounds the time as well as the memory.
            self.spend((key.len() + text_bytes(&value)) / 16 + 8)?;
            if bytes > MAX_MEMORY / 64 {
                return Err(Problem::TooComplex);
            }
            match (&*key, value) {
                ("thread.id", Value::Integer(id)) => thread.get_or_insert_with(unknown).id = id as u32,
                ("thread.name", Value::Text(name)) => thread.get_or_insert_with(unknown).name = name,
                (_, value) if keys.insert(key.clone()) => {
                    resource.attributes.push(Attribute { key, value, is_label })
                }
                _ => {}
            }
        }
        let text_of = |key: &&str| match resource.get(key) {
            Some(Value::Text(text)) => Some(&**text),
            _ => None,
        };
        resource.name = name.or_else(|| PROCESS_KEYS.iter().find_map(text_of)).unwrap_or_default().into();

        let (resource, is_new) = self.resources.insert_full(resource);
        self.spend(if is_new { ENTRY_BYTES + bytes } else { 0 })?;
        let Some(thread) = thread else { return Ok((resource as u32, None)) };
        let thread_bytes = ENTRY_BYTES + thread.name.len();
        let (thread, is_new) = self.threads.insert_full(thread);
        self.spend(if is_new { thread_bytes } else { 0 })?;
        Ok((resource as u32, Some(thread as u32)))
    }

    pub fn function(
        &mut self,
        [name, system_name, file]: [&str; 3],
        start_line: u32,
    ) -> Decoded<Arc<Function>> {
        self.charge(name.len() + system_name.len() + file.len())?;
        let (name, system_name) = if name.is_empty() { (system_name, "") } else { (name, system_name) };
        Ok(Arc::new(Function {
            name: name.into(),
            system_name: system_name.into(),
            file: file.into(),
            start_line,
        }))
    }

    /// Names a frame that has no name, and tells its kind from its files if the format does not.
    pub fn frame(
        &mut self,
        kind: Option<FrameKind>,
        mapping: Option<Arc<Mapping>>,
        address: u64,
        mut lines: Lines,
    ) -> Decoded<u32> {
        let module = mapping.as_ref().map_or("", |mapping| &mapping.file_name);
        lines.retain(|line| !line.function.name.is_empty());
        if lines.is_empty() {
            let offset =
                mapping.as_ref().and_then(|map| address.checked_sub(map.start)?.checked_add(map.file_offset));
            let file = module.rsplit('/').next().filter(|file| !file.is_empty()).unwrap_or("[unknown]");
            lines = Line::only(Function::named(format!("{file}+{:#x}", offset.unwrap_or(address))));
        }
        let texts = lines.iter().map(|line| 16 + line.function.name.len() + line.function.file.len());
        self.charge(module.len() + texts.sum::<usize>())?;
        let kind = kind.unwrap_or_else(|| kinds::guess(&lines[lines.len() - 1].function, module));
        self.profile.frames.push(Frame { kind, mapping, address, lines });
        Ok(self.profile.frames.len() as u32 - 1)
    }

    /// A frame of one line, whose texts come straight from the file.
    pub fn source_frame(
        &mut self,
        kind: Option<FrameKind>,
        name: &str,
        file: &str,
        number: u32,
    ) -> Decoded<u32> {
        let [name, file] = [name, file].map(|text| clean_text(text.as_bytes()));
        let line = Line { function: self.function([&name, "", &file], 0)?, number };
        self.frame(kind, None, 0, [line].into())
    }

    /// Takes indices that [`Self::frame`] gave, leaf first.
    pub fn stack(&mut self, frames: &[u32]) -> Decoded<u32> {
        self.spend(8 + size_of_val(frames))?;
        Ok(self.profile.stacks.push(frames.iter().copied()))
    }

    /// Returns the number by which [`Self::sample`] refers to the link.
    pub fn link(&mut self, link: Option<Link>) -> Decoded<u32> {
        let Some(link) = link else { return Ok(0) };
        let (index, is_new) = self.links.insert_full(link);
        self.spend(if is_new { ENTRY_BYTES } else { 0 })?;
        Ok(index as u32 + 1)
    }

    pub fn sample(
        &mut self,
        column: Column,
        owner: Owner,
        stack: u32,
        link: u32,
        unix_nanos: u64,
        value: u64,
    ) -> Decoded {
        if value > i64::MAX as u64 {
            return Err(
                "it has a negative value, as a difference does: give `stacktap diff` the two profiles".into(),
            );
        }
        self.spend(size_of::<Sample>())?;
        // The page spells a stack out, with its inlined frames, for each process that has it.
        if self.owned_stacks.insert((owner.0, stack)) {
            self.spend(64 + 4 * self.profile.lines(stack).count())?;
        }
        let ((resource, thread), event) = (owner, column.event);
        let (unix_nanos, value) = (unix_nanos.min(i64::MAX as u64), value.saturating_mul(column.factor));
        // That is how a reading says that it has found nothing.
        let is_empty_reading = self.profile.stacks.get(stack).is_empty() && self.is_level(column);
        self.profile.samples.extend((value > 0 || is_empty_reading).then_some(Sample {
            event,
            resource,
            thread,
            stack,
            link,
            unix_nanos,
            value,
        }));
        Ok(())
    }

    /// Widens the time that the profile covers.
    pub fn cover(&mut self, start: u64, duration: u64) {
        let [start, end] = [start, start.saturating_add(duration)].map(|time| time.min(i64::MAX as u64));
        self.span = Some(self.span.map_or((start, end), |known| (known.0.min(start), known.1.max(end))));
    }

    pub fn finish(self) -> Profile {
        let mut profile = Profile {
            resources: self.resources.into_iter().collect(),
            threads: self.threads.into_iter().collect(),
            links: self.links.into_iter().collect(),
            ..self.profile
        };
        let (start, end) = self.span.unwrap_or_default();
        profile.set_span(start..end);
        profile
    }
}

fn text_bytes(value: &Value) -> usize {
    match value {
        Value::Text(text) => text.len(),
        Value::Integer(_) => 0,
        Value::List(texts) => texts.iter().map(|text| size_of::<String>() + text.len()).sum(),
    }
}

pub fn nanos_in(unit: &str) -> Option<u64> {
    match unit {
        "nanoseconds" | "ns" => Some(1),
        "microseconds" | "us" => Some(1_000),
        "milliseconds" | "ms" => Some(1_000_000),
        "seconds" | "s" => Some(1_000_000_000),
        _ => None,
    }
}
