//! OTLP profiles, protocol version 1.10: an `ExportProfilesServiceRequest`.
//!
//! Each table entry is encoded as soon as it is first needed, so no tree of messages is ever built.

use std::collections::BTreeMap;

use opentelemetry_proto::tonic::common::v1::{
    AnyValue, ArrayValue, InstrumentationScope, KeyValue, any_value,
};
use opentelemetry_proto::tonic::profiles::v1development as proto;
use opentelemetry_proto::tonic::resource::v1::Resource as ProtoResource;
use prost::encoding::{bytes, message};
use stacktap_model::{
    Attribute, Event, Frame, FrameKind, Function, Link, Mapping, Measure, Profile, Resource, Sample, Stack,
    Value,
};

use super::interner::Interner;

/// Field numbers of the request, and of its dictionary.
mod field {
    pub const RESOURCE_PROFILES: u32 = 1;
    pub const DICTIONARY: u32 = 2;

    pub const MAPPINGS: u32 = 1;
    pub const LOCATIONS: u32 = 2;
    pub const FUNCTIONS: u32 = 3;
    pub const LINKS: u32 = 4;
    pub const STRINGS: u32 = 5;
    pub const ATTRIBUTES: u32 = 6;
    pub const STACKS: u32 = 7;
}

/// The whole profile as one request.
pub fn encode(profile: &Profile) -> Vec<u8> {
    encode_samples(profile, &profile.samples)
}

/// One request, with a dictionary of its own.
pub(crate) fn encode_samples(profile: &Profile, samples: &[Sample]) -> Vec<u8> {
    let type_names: Vec<_> = profile.events.iter().map(Event::type_name).collect();
    let mut dictionary = Dictionary::new(profile);
    // Entries of equal value are merged, so each sample is renumbered before it is grouped.
    let mut resources = Interner::default();
    let resource_numbers: Vec<_> =
        profile.resources.iter().map(|resource| resources.intern(&resource.attributes).0).collect();
    let mut groups = BTreeMap::<u32, (&Resource, Vec<_>)>::new();
    for sample in samples {
        let resource = &profile.resources[sample.resource as usize];
        let (_, group) =
            groups.entry(resource_numbers[sample.resource as usize]).or_insert((resource, Vec::new()));
        let (stack, thread) =
            (dictionary.stack(sample.stack), sample.thread.map(|thread| dictionary.thread(thread)));
        group.push(Entry {
            event: sample.event,
            stack,
            thread,
            link: profile.link(sample).map_or(0, |link| dictionary.link(link)),
            unix_nanos: sample.unix_nanos,
            value: sample.value,
        });
    }

    let mut request = Vec::new();
    for (resource, mut group) in groups.into_values() {
        group.sort_unstable();
        let profiles = group.chunk_by(|a, b| a.event == b.event).map(|entries| {
            let index = entries[0].event as usize;
            proto::Profile {
                time_unix_nano: profile.start_unix_nanos,
                duration_nano: profile.duration_nanos,
                ..profile_of(&profile.events[index], &type_names[index], entries, &mut dictionary)
            }
        });
        message::encode(
            field::RESOURCE_PROFILES,
            &resource_profiles(resource, profiles.collect()),
            &mut request,
        );
    }
    bytes::encode(field::DICTIONARY, &dictionary.into_bytes(), &mut request);
    request
}

/// A sample, by the indices of the request's dictionary.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    event: u32,
    stack: i32,
    thread: Option<[i32; 2]>,
    link: i32,
    unix_nanos: u64,
    value: u64,
}

/// The types and shapes are those that Pyroscope accepts: it names a profile after its period
/// type, and takes several values in one sample only for `off_cpu` with no period.
fn profile_of<'a>(
    event: &'a Event,
    name: &'a str,
    entries: &[Entry],
    dictionary: &mut Dictionary<'a>,
) -> proto::Profile {
    let (sample_type, period_type, period) = match event.measure {
        Measure::Ticks { period_nanos } => (["samples", "count"], [name, "nanoseconds"], period_nanos),
        Measure::Blocked => ([name, "nanoseconds"], [name, "nanoseconds"], 0),
        Measure::Count => ([name, "count"], [name, "count"], 1),
    };
    let is_blocked = event.measure == Measure::Blocked;
    let has_values = is_blocked || entries.iter().any(|entry| entry.value != 1);
    let may_merge = is_blocked || !has_values;
    let samples = entries
        .chunk_by(|a, b| may_merge && (a.stack, a.thread, a.link) == (b.stack, b.thread, b.link))
        .map(|equal| proto::Sample {
            stack_index: equal[0].stack,
            attribute_indices: equal[0].thread.map(Vec::from).unwrap_or_default(),
            timestamps_unix_nano: equal.iter().map(|entry| entry.unix_nanos).collect(),
            values: equal.iter().filter(|_| has_values).map(|entry| entry.value as i64).collect(),
            link_index: equal[0].link,
        });
    // The type's name has lost the punctuation.
    let full_name =
        (event.name != name).then(|| dictionary.attribute("stacktap.event", Scalar::Text(&event.name)));
    proto::Profile {
        sample_type: Some(dictionary.value_type(sample_type[0], sample_type[1])),
        samples: samples.collect(),
        period_type: Some(dictionary.value_type(period_type[0], period_type[1])),
        period: period as i64,
        attribute_indices: full_name.into_iter().collect(),
        ..proto::Profile::default()
    }
}

fn resource_profiles(resource: &Resource, profiles: Vec<proto::Profile>) -> proto::ResourceProfiles {
    let attribute = |Attribute { key, value }: &Attribute| {
        let value = match value {
            Value::Text(text) => Scalar::Text(text).into(),
            Value::Integer(number) => Scalar::Integer(*number).into(),
            Value::List(texts) => {
                let values = texts.iter().map(|text| Scalar::Text(text).into()).collect();
                AnyValue { value: Some(any_value::Value::ArrayValue(ArrayValue { values })) }
            }
        };
        KeyValue { key: key.clone(), value: Some(value), ..KeyValue::default() }
    };
    let scope = InstrumentationScope {
        name: "stacktap".into(),
        version: env!("CARGO_PKG_VERSION").into(),
        ..Default::default()
    };
    proto::ResourceProfiles {
        resource: Some(ProtoResource {
            attributes: resource.attributes.iter().map(attribute).collect(),
            ..Default::default()
        }),
        scope_profiles: vec![proto::ScopeProfiles { scope: Some(scope), profiles, ..Default::default() }],
        ..Default::default()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Scalar<'a> {
    Text(&'a str),
    Integer(i64),
}

impl From<Scalar<'_>> for AnyValue {
    fn from(scalar: Scalar<'_>) -> Self {
        let value = match scalar {
            Scalar::Text(text) => any_value::Value::StringValue(text.into()),
            Scalar::Integer(number) => any_value::Value::IntValue(number),
        };
        Self { value: Some(value) }
    }
}

fn frame_type(kind: FrameKind) -> &'static str {
    match kind {
        FrameKind::Native => "native",
        FrameKind::Kernel => "kernel",
        FrameKind::Go => "go",
        FrameKind::Rust => "rust",
        FrameKind::Python => "cpython",
        FrameKind::Ruby => "ruby",
        FrameKind::Java => "jvm",
        FrameKind::JavaScript => "v8js",
        // No standard value fits. This is the one that OpenTelemetry's own profiler uses.
        FrameKind::Truncated => "abort-marker",
    }
}

struct Dictionary<'a> {
    profile: &'a Profile,
    /// Each table by its field number. Kept apart because like entries compress best together.
    tables: [Vec<u8>; 8],
    strings: Interner<&'a str>,
    attributes: Interner<(&'a str, Scalar<'a>)>,
    mappings: Interner<&'a Mapping>,
    functions: Interner<&'a Function>,
    locations: Interner<&'a Frame>,
    stacks: Interner<Vec<i32>>,
    links: Interner<&'a Link>,
    /// By the profile's own indices; 0 until first needed.
    location_of_frame: Vec<i32>,
    index_of_stack: Vec<i32>,
}

impl<'a> Dictionary<'a> {
    fn new(profile: &'a Profile) -> Self {
        let mut tables: [Vec<u8>; 8] = Default::default();
        // Entry 0 of every table is its zero value, which encodes as an empty field.
        for table in [
            field::MAPPINGS,
            field::LOCATIONS,
            field::FUNCTIONS,
            field::LINKS,
            field::STRINGS,
            field::ATTRIBUTES,
            field::STACKS,
        ] {
            message::encode(table, &(), &mut tables[table as usize]);
        }
        Self {
            profile,
            tables,
            strings: Interner::default(),
            attributes: Interner::default(),
            mappings: Interner::default(),
            functions: Interner::default(),
            locations: Interner::default(),
            stacks: Interner::default(),
            links: Interner::default(),
            location_of_frame: vec![0; profile.frames.len()],
            index_of_stack: vec![0; profile.stacks.len()],
        }
    }

    fn into_bytes(self) -> Vec<u8> {
        let tables = { self }.tables;
        tables.concat()
    }

    fn add(&mut self, table: u32, entry: &impl prost::Message) {
        message::encode(table, entry, &mut self.tables[table as usize]);
    }

    fn string(&mut self, text: &'a str) -> i32 {
        if text.is_empty() {
            return 0;
        }
        let (index, is_new) = self.strings.intern(text);
        if is_new {
            super::encode_text(field::STRINGS, text, &mut self.tables[field::STRINGS as usize]);
        }
        index as i32
    }

    fn value_type(&mut self, name: &'a str, unit: &'a str) -> proto::ValueType {
        proto::ValueType { type_strindex: self.string(name), unit_strindex: self.string(unit) }
    }

    fn attribute(&mut self, key: &'a str, value: Scalar<'a>) -> i32 {
        let (index, is_new) = self.attributes.intern((key, value));
        if is_new {
            let entry = proto::KeyValueAndUnit {
                key_strindex: self.string(key),
                value: Some(value.into()),
                unit_strindex: 0,
            };
            self.add(field::ATTRIBUTES, &entry);
        }
        index as i32
    }

    fn thread(&mut self, thread: u32) -> [i32; 2] {
        let thread = &self.profile.threads[thread as usize];
        [
            self.attribute("thread.id", Scalar::Integer(thread.id.into())),
            self.attribute("thread.name", Scalar::Text(&thread.name)),
        ]
    }

    fn link(&mut self, link: &'a Link) -> i32 {
        let (index, is_new) = self.links.intern(link);
        if is_new {
            self.add(
                field::LINKS,
                &proto::Link { trace_id: link.trace_id.into(), span_id: link.span_id.into() },
            );
        }
        index as i32
    }

    fn mapping(&mut self, mapping: &'a Mapping) -> i32 {
        let (index, is_new) = self.mappings.intern(mapping);
        if is_new {
            let ids = [
                ("process.executable.build_id.gnu", &mapping.build_ids.gnu),
                ("process.executable.build_id.go", &mapping.build_ids.go),
                ("process.executable.build_id.htlhash", &mapping.build_ids.htlhash),
            ];
            let entry = proto::Mapping {
                memory_start: mapping.start,
                memory_limit: mapping.limit,
                file_offset: mapping.file_offset,
                filename_strindex: self.string(&mapping.file_name),
                attribute_indices: ids
                    .into_iter()
                    .filter_map(|(key, id)| Some(self.attribute(key, Scalar::Text(id.as_ref()?))))
                    .collect(),
            };
            self.add(field::MAPPINGS, &entry);
        }
        index as i32
    }

    fn function(&mut self, function: &'a Function) -> i32 {
        let (index, is_new) = self.functions.intern(function);
        if is_new {
            let entry = proto::Function {
                name_strindex: self.string(&function.name),
                system_name_strindex: self.string(&function.system_name),
                filename_strindex: self.string(&function.file),
                start_line: 0,
            };
            self.add(field::FUNCTIONS, &entry);
        }
        index as i32
    }

    fn location(&mut self, frame_index: u32) -> i32 {
        if self.location_of_frame[frame_index as usize] == 0 {
            let frame = &self.profile.frames[frame_index as usize];
            let (index, is_new) = self.locations.intern(frame);
            self.location_of_frame[frame_index as usize] = index as i32;
            if is_new {
                let lines = frame.lines.iter().map(|line| proto::Line {
                    function_index: self.function(&line.function),
                    line: line.number.into(),
                    column: 0,
                });
                let entry = proto::Location {
                    lines: lines.collect(),
                    mapping_index: frame.mapping.as_ref().map_or(0, |mapping| self.mapping(mapping)),
                    address: frame.address,
                    attribute_indices: vec![
                        self.attribute("profile.frame.type", Scalar::Text(frame_type(frame.kind))),
                    ],
                };
                self.add(field::LOCATIONS, &entry);
            }
        }
        self.location_of_frame[frame_index as usize]
    }

    fn stack(&mut self, stack_index: u32) -> i32 {
        if self.index_of_stack[stack_index as usize] == 0 {
            let frames: &Stack = self.profile.stacks.get(stack_index);
            let entry =
                proto::Stack { location_indices: frames.iter().map(|&frame| self.location(frame)).collect() };
            let end = self.tables[field::STACKS as usize].len();
            self.add(field::STACKS, &entry);
            let (index, is_new) = self.stacks.intern(entry.location_indices);
            if !is_new {
                self.tables[field::STACKS as usize].truncate(end);
            }
            self.index_of_stack[stack_index as usize] = index as i32;
        }
        self.index_of_stack[stack_index as usize]
    }
}

#[cfg(test)]
mod tests;
