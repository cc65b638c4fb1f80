//! A profile as the page reads it. Gzipped, it holds:
//!
//! - the length of the [`Header`], and the header as JSON;
//! - the places: kind, name, file, module and line, with texts by their index in the header;
//! - the stacks, root first and sorted: how many places each shares with the one before, how many
//!   follow, and those;
//! - the samples, by time: event, resource, thread plus one, stack, microseconds since the last, value;
//! - from version 2, and only if there are any, the links as 24 bytes each, then each sample's link plus one.
//!
//! Each list starts with its length, and every number is a varint. `page/unpack.js` and
//! `decode/html.rs` read this, and a change to it needs a new [`VERSION`].

use std::borrow::Cow;
use std::hash::Hash;
use std::io::Write;

use flate2::write::GzEncoder;
use hashbrown::HashMap;
use prost::encoding::encode_varint;
use serde::{Deserialize, Serialize};
use stacktap_model::{Event, FrameKind, Measure, Profile, Resource, Value};

pub const VERSION: u32 = 2;

/// By their numbers, from 1. `KINDS` in `page/colours.js` has the same order.
pub const KINDS: [FrameKind; 9] = [
    FrameKind::Native,
    FrameKind::Kernel,
    FrameKind::Go,
    FrameKind::Rust,
    FrameKind::Python,
    FrameKind::Ruby,
    FrameKind::Truncated,
    FrameKind::Java,
    FrameKind::JavaScript,
];

/// The kind of the place that names a stack's process.
pub const PROCESS: u32 = 0;

/// A match, so that a new kind does not compile until it has a number and a colour.
fn kind_number(kind: FrameKind) -> u32 {
    match kind {
        FrameKind::Native => 1,
        FrameKind::Kernel => 2,
        FrameKind::Go => 3,
        FrameKind::Rust => 4,
        FrameKind::Python => 5,
        FrameKind::Ruby => 6,
        FrameKind::Truncated => 7,
        FrameKind::Java => 8,
        FrameKind::JavaScript => 9,
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Header<'a> {
    pub title: Cow<'a, str>,
    pub start_micros: u64,
    pub duration_micros: u64,
    pub events: Vec<PackedEvent>,
    pub resources: Vec<PackedResource<'a>>,
    pub threads: Vec<(u32, Cow<'a, str>)>,
    pub texts: Vec<Cow<'a, str>>,
}

#[derive(Serialize, Deserialize)]
pub struct PackedEvent {
    pub name: String,
    pub unit: String,
    /// The units that a value of 1 stands for.
    pub scale: u64,
}

#[derive(Serialize, Deserialize)]
pub struct PackedResource<'a> {
    pub name: Cow<'a, str>,
    pub attributes: Vec<(Cow<'a, str>, Label<'a>)>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub enum Label<'a> {
    Text(Cow<'a, str>),
    Integer(i64),
}

/// `units` says what the events count, where a file has said so.
pub fn pack(profile: &Profile, title: &str, units: &[String]) -> Vec<u8> {
    let mut places = Places::new(profile);
    let mut keys = Table::default();
    let key_of_sample: Vec<_> = profile
        .samples
        .iter()
        .map(|sample| keys.index((places.of_resource[sample.resource as usize], sample.stack)))
        .collect();
    let mut stacks: Vec<_> = keys
        .entries
        .iter()
        .zip(0..)
        .map(|(&(process, stack), key)| (places.stack(process, stack), key))
        .collect();
    stacks.sort_unstable();

    let mut body = Vec::new();
    put(&mut body, [places.table.entries.len() as u64]);
    put(&mut body, places.table.entries.iter().flatten().map(|&number| number.into()));
    let stack_of_key = put_stacks(&mut body, &stacks);
    put_samples(&mut body, profile, key_of_sample.iter().map(|&key| stack_of_key[key as usize]));

    let header = Header {
        title: title.into(),
        start_micros: profile.start_unix_nanos / 1000,
        duration_micros: profile.duration_nanos.div_ceil(1000) + 1,
        events: profile
            .events
            .iter()
            .enumerate()
            .map(|(index, event)| pack_event(event, units.get(index)))
            .collect(),
        resources: profile.resources.iter().map(pack_resource).collect(),
        threads: profile.threads.iter().map(|thread| (thread.id, Cow::from(&thread.name))).collect(),
        texts: places.texts.entries.into_iter().map(Cow::from).collect(),
    };
    let header = serde_json::to_vec(&header).expect("a header is only texts and numbers");
    let mut length = Vec::new();
    put(&mut length, [header.len() as u64]);
    let mut gzip = GzEncoder::new(Vec::new(), flate2::Compression::new(3));
    let written = [length, header, body].iter().try_for_each(|part| gzip.write_all(part));
    written.and_then(|()| gzip.finish()).expect("memory takes every write")
}

fn put(out: &mut Vec<u8>, numbers: impl IntoIterator<Item = u64>) {
    numbers.into_iter().for_each(|number| encode_varint(number, out));
}

/// Writes equal stacks once, and returns the index that each key's stack got.
fn put_stacks(out: &mut Vec<u8>, sorted: &[(Vec<u32>, usize)]) -> Vec<u32> {
    let distinct = || sorted.chunk_by(|a, b| a.0 == b.0);
    put(out, [distinct().count() as u64]);
    let (mut stack_of_key, mut previous) = (vec![0; sorted.len()], &[][..]);
    for (equal, index) in distinct().zip(0..) {
        let stack = &equal[0].0[..];
        let shared = stack.iter().zip(previous).take_while(|(a, b)| a == b).count();
        put(out, [shared as u64, (stack.len() - shared) as u64]);
        put(out, stack[shared..].iter().map(|&place| place.into()));
        equal.iter().for_each(|&(_, key)| stack_of_key[key] = index);
        previous = stack;
    }
    stack_of_key
}

fn put_samples(out: &mut Vec<u8>, profile: &Profile, stacks: impl Iterator<Item = u32>) {
    let mut samples: Vec<_> = profile.samples.iter().zip(stacks).collect();
    samples.sort_unstable_by_key(|&(sample, stack)| (sample.unix_nanos, stack));
    put(out, [samples.len() as u64]);
    let mut clock = profile.start_unix_nanos / 1000;
    for &(sample, stack) in &samples {
        let step = (sample.unix_nanos / 1000).saturating_sub(clock);
        clock += step;
        let thread = sample.thread.map_or(0, |thread| thread + 1);
        put(out, [sample.event, sample.resource, thread, stack].map(u64::from));
        put(out, [step, sample.value]);
    }
    if !profile.links.is_empty() {
        put(out, [profile.links.len() as u64]);
        out.extend(profile.links.iter().flat_map(|link| link.trace_id.into_iter().chain(link.span_id)));
        put(out, samples.iter().map(|(sample, _)| sample.link.into()));
    }
}

fn pack_event(event: &Event, unit: Option<&String>) -> PackedEvent {
    let unit =
        if event.measure == Measure::Count { unit.map_or("count", |unit| unit) } else { "nanoseconds" };
    PackedEvent { name: event.name.clone(), unit: unit.into(), scale: event.nanos(1).unwrap_or(1) }
}

fn pack_resource(resource: &Resource) -> PackedResource<'_> {
    let attributes = resource.attributes.iter().map(|attribute| {
        let label = match &attribute.value {
            Value::Text(text) => Label::Text(text.into()),
            Value::Integer(number) => Label::Integer(*number),
            Value::List(texts) => Label::Text(texts.join(",").into()),
        };
        (Cow::from(&attribute.key), label)
    });
    PackedResource { name: Cow::from(&resource.name), attributes: attributes.collect() }
}

/// The lines of code that the samples pass through. Addresses are left behind.
struct Places<'a> {
    profile: &'a Profile,
    texts: Table<&'a str>,
    table: Table<[u32; 5]>,
    of_resource: Vec<Option<u32>>,
    /// Outermost first; empty until first needed.
    of_frame: Vec<Vec<u32>>,
}

impl<'a> Places<'a> {
    fn new(profile: &'a Profile) -> Self {
        let (mut texts, mut table) = (Table::default(), Table::default());
        let nothing = texts.index("");
        let names = profile.resources.iter().map(|resource| &*resource.name);
        let of_resource = names
            .map(|name| {
                (!name.is_empty()).then(|| table.index([PROCESS, texts.index(name), nothing, nothing, 0]))
            })
            .collect();
        Self { profile, texts, table, of_resource, of_frame: vec![Vec::new(); profile.frames.len()] }
    }

    fn stack(&mut self, process: Option<u32>, stack: u32) -> Vec<u32> {
        let frames = self.profile.stacks.get(stack);
        let mut places = Vec::with_capacity(frames.len() + 1);
        places.extend(process);
        for &index in frames.iter().rev() {
            let (frame, known) = (&self.profile.frames[index as usize], &mut self.of_frame[index as usize]);
            if known.is_empty() {
                let kind = kind_number(frame.kind);
                let module =
                    self.texts.index(frame.mapping.as_ref().map_or("", |mapping| &mapping.file_name));
                known.extend(frame.lines.iter().rev().map(|line| {
                    let [name, file] =
                        [&line.function.name, &line.function.file].map(|text| self.texts.index(text));
                    self.table.index([kind, name, file, module, line.number])
                }));
            }
            places.extend_from_slice(known);
        }
        places
    }
}

/// Numbers distinct values in the order that they come.
struct Table<T> {
    indices: HashMap<T, u32>,
    entries: Vec<T>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { indices: HashMap::new(), entries: Vec::new() }
    }
}

impl<T: Copy + Eq + Hash> Table<T> {
    fn index(&mut self, value: T) -> u32 {
        *self.indices.entry(value).or_insert_with(|| {
            self.entries.push(value);
            self.entries.len() as u32 - 1
        })
    }
}
