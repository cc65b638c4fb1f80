//! Each table entry is encoded as soon as it is first needed, so no tree of messages is ever built.

use std::collections::BTreeMap;

use opentelemetry_proto::tonic::common::v1::{InstrumentationScope, KeyValue};
use opentelemetry_proto::tonic::profiles::v1development as proto;
use opentelemetry_proto::tonic::resource::v1::Resource as ProtoResource;
use prost::encoding::{WireType, encode_key, encode_varint, encoded_len_varint, key_len, message};
use stacktap_model::{Attribute, Event, Interned, Measure, Profile, Sample, Value, Wait};

use super::dictionary::{Any, Dictionary};
use super::table::Tables;
use crate::differ_only_in_time;

/// Field numbers of the request.
const RESOURCE_PROFILES: u32 = 1;
const DICTIONARY: u32 = 2;

/// The whole profile as one request.
pub fn encode(profile: &Profile) -> Vec<u8> {
    encode_samples(profile, &profile.samples, None)
}

/// The additions that a request needs when it goes to a server rather than into a file.
#[derive(Clone, Copy)]
pub struct ForServer<'a> {
    /// For each resource, the attributes that its samples carry: their own, and those that they repeat.
    pub repeated: &'a [Vec<&'a Attribute>],
    /// The first Profile of these samples starts this many nanoseconds early, and each further one a nanosecond
    /// earlier still. They all end with the batch.
    pub place: u64,
}

/// Pyroscope takes several values in one sample only for `off_cpu`. Any other sample that has a weight
/// is therefore never merged, and goes into a separate Profile with the other weighted samples.
pub fn stands_alone(profile: &Profile, sample: &Sample) -> bool {
    let event = &profile.events[sample.event as usize];
    (sample.value != 1 && !is_off_cpu(event)) || event.is_level()
}

fn is_off_cpu(event: &Event) -> bool {
    event.name == Event::OFF_CPU && event.measure == Measure::Blocked
}

/// Whether it goes with the samples, and not with their resource. A saved page does not store that.
fn is_of_sample(attribute: &Attribute) -> bool {
    attribute.is_label || attribute.key == Wait::KEY
}

/// Whether the two samples are encoded as one, with two timestamps.
pub fn is_one_entry(profile: &Profile, a: &Sample, b: &Sample) -> bool {
    differ_only_in_time(a, b) && !stands_alone(profile, a) && !stands_alone(profile, b)
}

/// One request, with a dictionary of its own.
pub fn encode_samples(profile: &Profile, samples: &[Sample], server: Option<ForServer<'_>>) -> Vec<u8> {
    let mut request = Request::default();
    request.add(profile, samples, server);
    request.into_bytes()
}

/// A request that may take the samples of several profiles, which then share their names and stacks.
#[derive(Default)]
pub struct Request {
    resource_profiles: Vec<u8>,
    tables: Tables,
}

impl Request {
    fn add(&mut self, profile: &Profile, samples: &[Sample], server: Option<ForServer<'_>>) {
        let dictionary = Dictionary::new(&mut self.tables, profile, samples, server.is_none());
        encode_resources(profile, samples, server, dictionary, &mut self.resource_profiles);
    }

    /// Returns false, and stays as it was, if the samples would make it larger than the limit.
    pub fn add_within(
        &mut self,
        limit_bytes: usize,
        profile: &Profile,
        samples: &[Sample],
        server: ForServer<'_>,
    ) -> bool {
        let (length, table_lengths) = (self.resource_profiles.len(), self.tables.lengths());
        self.add(profile, samples, Some(server));
        let fits = self.size_bytes() <= limit_bytes;
        if !fits {
            self.resource_profiles.truncate(length);
            self.tables.truncate(table_lengths);
        }
        fits
    }

    pub fn size_bytes(&self) -> usize {
        let tables: usize = self.tables.lengths().iter().sum();
        self.resource_profiles.len() + key_len(DICTIONARY) + encoded_len_varint(tables as u64) + tables
    }

    pub fn into_bytes(self) -> Vec<u8> {
        let (size, Self { resource_profiles: mut bytes, tables }) = (self.size_bytes(), self);
        bytes.reserve_exact(size - bytes.len());
        encode_key(DICTIONARY, WireType::LengthDelimited, &mut bytes);
        encode_varint(tables.lengths().iter().sum::<usize>() as u64, &mut bytes);
        tables.all().iter().for_each(|table| bytes.extend_from_slice(&table.bytes));
        bytes
    }
}

fn encode_resources(
    profile: &Profile,
    samples: &[Sample],
    server: Option<ForServer<'_>>,
    mut dictionary: Dictionary<'_>,
    request: &mut Vec<u8>,
) {
    // Entries of equal value are merged, so each sample is renumbered before it is grouped.
    let (mut resources, mut attribute_lists) = (Interned::default(), Interned::default());
    let mut numbers = vec![None; profile.resources.len()];
    let mut groups = BTreeMap::<usize, Vec<_>>::new();
    for sample in samples {
        let resource = sample.resource as usize;
        let (number, attributes) = *numbers[resource].get_or_insert_with(|| {
            let (own, shared): (Vec<_>, Vec<_>) =
                profile.resources[resource].attributes.iter().partition(|pair| is_of_sample(pair));
            let on_samples = server.map_or(&own, |server| &server.repeated[resource]).iter();
            let indices = on_samples.map(|pair| dictionary.attribute(&pair.key, (&pair.value).into()));
            (resources.insert_full(shared).0, attribute_lists.insert_full(Vec::from_iter(indices)).0)
        });
        let group = groups.entry(number).or_default();
        let (stack, thread) =
            (dictionary.stack(sample.stack), sample.thread.map(|thread| dictionary.thread(thread)));
        group.push(Entry {
            event: sample.event,
            stands_alone: stands_alone(profile, sample),
            moment: if profile.is_level(sample) { sample.unix_nanos } else { 0 },
            attributes,
            stack,
            thread,
            link: dictionary.link(sample),
            unix_nanos: sample.unix_nanos,
            value: sample.value,
        });
    }

    let mut places = server.map(|server| server.place..);
    for (resource, mut group) in groups {
        group.sort_unstable();
        let profiles = group
            .chunk_by(|a, b| (a.event, a.stands_alone, a.moment) == (b.event, b.stands_alone, b.moment))
            .map(|entries| {
                let event = &profile.events[entries[0].event as usize];
                let early =
                    places.as_mut().and_then(Iterator::next).unwrap_or(0).min(profile.start_unix_nanos);
                proto::Profile {
                    time_unix_nano: profile.start_unix_nanos - early,
                    duration_nano: profile.duration_nanos + early,
                    ..profile_of(event, &event.sample_type(), entries, &attribute_lists, &mut dictionary)
                }
            });
        let entry = resource_profiles(&resources[resource], profiles.collect(), server.is_some());
        message::encode(RESOURCE_PROFILES, &entry, request);
    }
}

/// A sample, by the indices of the request's dictionary.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    event: u32,
    stands_alone: bool,
    /// Each reading of a level is a Profile of its own.
    moment: u64,
    /// The number of its list, which lacks the thread's.
    attributes: usize,
    stack: i32,
    thread: Option<[i32; 2]>,
    link: i32,
    unix_nanos: u64,
    value: u64,
}

/// The types are those that Pyroscope accepts: it names a profile after its period type, and knows
/// `off_cpu` only with no period.
fn profile_of(
    event: &Event,
    name: &str,
    entries: &[Entry],
    attribute_lists: &Interned<Vec<i32>>,
    dictionary: &mut Dictionary<'_>,
) -> proto::Profile {
    let (sample_type, period_type, period) = match event.measure {
        Measure::Ticks { period_nanos } => (["samples", "count"], [name, "nanoseconds"], period_nanos),
        _ if is_off_cpu(event) => ([name, "nanoseconds"], [name, "nanoseconds"], 0),
        other if event.name == Event::RESIDENT => ([name, other.unit()], [Event::RESIDENT, "bytes"], 1),
        other if event.is_of_memory() => ([name, other.unit()], ["space", "bytes"], 1),
        other => ([name, other.unit()], [name, other.unit()], 1),
    };
    let may_merge = !entries[0].stands_alone;
    let has_values = is_off_cpu(event) || !may_merge;
    let samples = entries
        .chunk_by(|a, b| {
            may_merge
                && (a.attributes, a.stack, a.thread, a.link) == (b.attributes, b.stack, b.thread, b.link)
        })
        .map(|equal| proto::Sample {
            stack_index: equal[0].stack,
            attribute_indices: [
                &attribute_lists[equal[0].attributes][..],
                equal[0].thread.as_ref().map_or(&[], |pair| pair),
            ]
            .concat(),
            timestamps_unix_nano: equal.iter().map(|entry| entry.unix_nanos).collect(),
            values: equal.iter().filter(|_| has_values).map(|entry| entry.value as i64).collect(),
            link_index: equal[0].link,
        });
    // A type's name cannot hold punctuation, so an attribute keeps the event's full name.
    let full_name =
        (event.name != name).then(|| dictionary.attribute("stacktap.event", Any::Text(&event.name)));
    proto::Profile {
        sample_type: Some(dictionary.value_type(sample_type[0], sample_type[1])),
        samples: samples.collect(),
        period_type: Some(dictionary.value_type(period_type[0], period_type[1])),
        period: period as i64,
        attribute_indices: full_name.into_iter().collect(),
        ..proto::Profile::default()
    }
}

fn resource_profiles(
    attributes: &[&Attribute],
    profiles: Vec<proto::Profile>,
    is_for_server: bool,
) -> proto::ResourceProfiles {
    let attribute = |Attribute { key, value, .. }: &Attribute| KeyValue {
        key: key.clone(),
        value: Some(match value {
            // A Collector passes a number on with its key as an index. Pyroscope reads that as a label with
            // no name, and refuses the profile. The samples' copy stays a number.
            Value::Integer(number) if is_for_server => Any::Text(&number.to_string()).into(),
            value => Any::from(value).into(),
        }),
        ..KeyValue::default()
    };
    let scope = InstrumentationScope {
        name: "stacktap".into(),
        version: env!("CARGO_PKG_VERSION").into(),
        ..Default::default()
    };
    proto::ResourceProfiles {
        resource: Some(ProtoResource {
            attributes: attributes.iter().copied().map(attribute).collect(),
            ..Default::default()
        }),
        scope_profiles: vec![proto::ScopeProfiles { scope: Some(scope), profiles, ..Default::default() }],
        ..Default::default()
    }
}
