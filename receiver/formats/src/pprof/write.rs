//! Resources, threads and links become labels. Each event has a column of values, and CPU time has two.

use std::borrow::Cow;
use std::hash::Hash;
use std::io::{self, Write};
use std::sync::LazyLock;

use flate2::write::GzEncoder;
use prost::Message;
use stacktap_model::{Event, Frame, Function, Interned, Link, Mapping, Measure, Profile, Sample, Value};

use super::{IS_RESIDENT, proto};
use crate::writing::{differ_only_in_time, differ_only_in_time_and_link, sorted_samples, total};

static MIDDLE: LazyLock<Frame> = LazyLock::new(|| Frame::truncated("middle frames"));

pub fn write(profile: &Profile, out: impl Write) -> io::Result<()> {
    let has = |name| profile.events.iter().any(|event| event.name == name);
    let is_resident = has(Event::RESIDENT) && !has(Event::HEAP);
    let name_of = |event: &Event| if is_resident { event.sample_type() } else { event.type_name() };
    let type_names: Vec<_> = profile.events.iter().map(name_of).collect();
    let mut builder = Builder { has_paths: true, ..Builder::new(profile) };
    builder.out.comment = is_resident.then(|| builder.string(IS_RESIDENT)).into_iter().collect();
    // pprof shows the last column unless it is asked for another.
    for (event, name) in profile.events.iter().zip(&type_names).rev() {
        if matches!(event.measure, Measure::Ticks { .. }) {
            let ticks = builder.value_type("samples", "count");
            builder.out.sample_type.push(ticks);
        }
        let column = builder.value_type(name, event.measure.unit());
        builder.out.sample_type.push(column);
        builder.set_period(event, column);
    }
    (builder.out.time_nanos, builder.out.duration_nanos) = (profile.start_unix_nanos, profile.duration_nanos);
    // pprof takes the first mapping for the program.
    if let Some(program) = busiest_program(profile) {
        builder.mapping(program);
    }
    for equal in sorted_samples(profile).chunk_by(differ_only_in_time) {
        builder.add_sample(&equal[0], total(equal));
    }

    let mut gzip = GzEncoder::new(out, flate2::Compression::default());
    gzip.write_all(&builder.finish())?;
    gzip.finish().map(drop)
}

fn busiest_program(profile: &Profile) -> Option<&Mapping> {
    let mut counts = vec![0usize; profile.resources.len()];
    profile.samples.iter().for_each(|sample| counts[sample.resource as usize] += 1);
    let (resource, _) = profile.resources.iter().zip(counts).max_by_key(|&(_, count)| count)?;
    let mut mappings = profile.frames.iter().filter_map(|frame| frame.mapping.as_deref());
    // The kernel truncates a process's name, so only its start can be compared.
    mappings.find(|mapping| mapping.file_name.starts_with(&*resource.name))
}

/// One event as a backend wants it: a single column, of nanoseconds or of counts.
pub struct Column<'a> {
    pub name: &'a str,
    pub time_nanos: u64,
    /// The key of a label that holds each sample's process name.
    pub process_label: Option<&'a str>,
    /// Whether a sample's span id is a label.
    pub has_spans: bool,
    /// A stack of more frames loses its middle.
    pub max_depth: usize,
}

/// Encodes sorted samples of one event. The result is not compressed.
pub fn encode_column(profile: &Profile, samples: &[Sample], column: &Column<'_>) -> Vec<u8> {
    let mut builder = Builder::new(profile);
    let event = &profile.events[samples[0].event as usize];
    let kind = builder.value_type(column.name, event.measure.unit());
    builder.out.sample_type = vec![kind];
    builder.set_period(event, kind);
    (builder.out.time_nanos, builder.out.duration_nanos) = (column.time_nanos, profile.duration_nanos);
    let is_equal = if column.has_spans { differ_only_in_time } else { differ_only_in_time_and_link };
    for equal in samples.chunk_by(is_equal) {
        let (total, process) = (total(equal), &profile.resources[equal[0].resource as usize].name);
        let process = column.process_label.map(|key| builder.label(key, process, 0));
        let link = profile.link(&equal[0]).filter(|_| column.has_spans);
        let span = link.map(|link| builder.label(Link::SPAN_LABEL, link.span_hex(), 0));
        let sample = proto::Sample {
            location_id: builder.stack(equal[0].stack, column.max_depth),
            value: vec![event.nanos(total).unwrap_or(total)],
            label: process.into_iter().chain(span).collect(),
        };
        builder.out.sample.push(sample);
    }
    builder.finish()
}

struct Builder<'a> {
    profile: &'a Profile,
    /// Whether mappings have their whole paths, by which pprof finds their code.
    has_paths: bool,
    out: proto::Profile,
    strings: Interned<Cow<'a, str>>,
    mappings: Interned<&'a Mapping>,
    functions: Interned<&'a Function>,
    locations: Interned<&'a Frame>,
}

impl<'a> Builder<'a> {
    fn new(profile: &'a Profile) -> Self {
        Self {
            profile,
            has_paths: false,
            out: proto::Profile::default(),
            strings: Interned::from_iter([Cow::from("")]),
            mappings: Interned::default(),
            functions: Interned::default(),
            locations: Interned::default(),
        }
    }

    fn set_period(&mut self, event: &Event, column: proto::ValueType) {
        let kind = if event.is_of_memory() { self.value_type("space", "bytes") } else { column };
        (self.out.period_type, self.out.period) = (Some(kind), event.measure.scale());
    }

    fn finish(self) -> Vec<u8> {
        let string_table = self.strings.into_iter().map(Cow::into_owned).collect();
        proto::Profile { string_table, ..self.out }.encode_to_vec()
    }

    fn stack(&mut self, stack: u32, max_depth: usize) -> Vec<u32> {
        let (profile, whole) = (self.profile, self.profile.stacks.get(stack));
        let frames = |indices: &'a [u32]| indices.iter().map(|&index| &profile.frames[index as usize]);
        if whole.len() <= max_depth {
            return frames(whole).map(|frame| self.location(frame)).collect();
        }
        let (inner, outer) = (&whole[..max_depth / 2], &whole[whole.len() - (max_depth - 1) / 2..]);
        frames(inner).chain([&*MIDDLE]).chain(frames(outer)).map(|frame| self.location(frame)).collect()
    }

    fn add_sample(&mut self, sample: &Sample, total: u64) {
        let profile = self.profile;
        let mut label = Vec::new();
        for attribute in &profile.resources[sample.resource as usize].attributes {
            match &attribute.value {
                Value::Text(text) => label.push(self.label(&attribute.key, text, 0)),
                Value::Integer(number) => label.push(self.label(&attribute.key, "", *number)),
                Value::List(texts) => {
                    label.extend(texts.iter().map(|text| self.label(&attribute.key, text, 0)))
                }
            }
        }
        if let Some(thread) = sample.thread.map(|thread| &profile.threads[thread as usize]) {
            label.extend([
                self.label("thread.id", "", thread.id.into()),
                self.label("thread.name", &thread.name, 0),
            ]);
        }
        if let Some(link) = profile.link(sample) {
            label.extend(link.trace_hex().map(|id| self.label(Link::TRACE_LABEL, id, 0)));
            label.push(self.label(Link::SPAN_LABEL, link.span_hex(), 0));
        }
        let location_id = self.stack(sample.stack, usize::MAX);
        let mut value = Vec::new();
        for (index, event) in profile.events.iter().enumerate().rev() {
            let own = if index == sample.event as usize { total } else { 0 };
            value.extend(matches!(event.measure, Measure::Ticks { .. }).then_some(own));
            value.push(event.nanos(own).unwrap_or(own));
        }
        self.out.sample.push(proto::Sample { location_id, value, label });
    }

    fn label(&mut self, key: &'a str, text: impl Into<Cow<'a, str>>, num: i64) -> proto::Label {
        proto::Label { key: self.string(key), str: self.string(text), num }
    }

    fn string(&mut self, text: impl Into<Cow<'a, str>>) -> u32 {
        self.strings.insert_full(text.into()).0 as u32
    }

    fn value_type(&mut self, name: &'a str, unit: &'a str) -> proto::ValueType {
        proto::ValueType { name: self.string(name), unit: self.string(unit) }
    }

    fn mapping(&mut self, mapping: &'a Mapping) -> u32 {
        let (id, is_new) = id_in(&mut self.mappings, mapping);
        if is_new {
            let has_path = self.has_paths && !mapping.path.is_empty();
            let entry = proto::Mapping {
                id,
                memory_start: mapping.start,
                memory_limit: mapping.limit,
                file_offset: mapping.file_offset,
                filename: self.string(if has_path { &mapping.path } else { &mapping.file_name }),
                build_id: self.string(mapping.build_ids.gnu.as_deref().unwrap_or_default()),
                // Otherwise pprof looks for the file, to name the frames again.
                has_functions: true,
            };
            self.out.mapping.push(entry);
        }
        id
    }

    fn function(&mut self, function: &'a Function) -> u32 {
        let (id, is_new) = id_in(&mut self.functions, function);
        if is_new {
            let [name, system_name, filename] =
                [&function.name, &function.system_name, &function.file].map(|text| self.string(&**text));
            self.out.function.push(proto::Function {
                id,
                name,
                system_name,
                filename,
                start_line: function.start_line,
            });
        }
        id
    }

    fn location(&mut self, frame: &'a Frame) -> u32 {
        let (id, is_new) = id_in(&mut self.locations, frame);
        if is_new {
            let line = frame
                .lines
                .iter()
                .map(|line| proto::Line { function_id: self.function(&line.function), line: line.number })
                .collect();
            let mapping_id = frame.mapping.as_ref().map_or(0, |mapping| self.mapping(mapping));
            self.out.location.push(proto::Location { id, mapping_id, address: frame.address, line });
        }
        id
    }
}

/// Returns the value's id, and whether the value is new. Ids start at 1, since 0 means "none".
fn id_in<T: Hash + Eq>(table: &mut Interned<T>, value: T) -> (u32, bool) {
    let (index, is_new) = table.insert_full(value);
    (index as u32 + 1, is_new)
}
