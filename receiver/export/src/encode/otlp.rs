//! OTLP profiles, protocol version 1.10: an `ExportProfilesServiceRequest`.
//!
//! Each table entry is encoded as soon as it is first needed, so no tree of messages is ever built.

mod dictionary;
mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use opentelemetry_proto::tonic::common::v1::{
    AnyValue, ArrayValue, InstrumentationScope, KeyValue, any_value,
};
use opentelemetry_proto::tonic::profiles::v1development as proto;
use opentelemetry_proto::tonic::resource::v1::Resource as ProtoResource;
use prost::encoding::{bytes, message};
use stacktap_model::{Attribute, Event, Measure, Profile, Resource, Sample, Value};

use self::dictionary::{Dictionary, Scalar};
use super::interner::Interner;

/// Field numbers of the request.
const RESOURCE_PROFILES: u32 = 1;
const DICTIONARY: u32 = 2;

/// The whole profile as one request.
pub fn encode(profile: &Profile) -> Vec<u8> {
    encode_samples(profile, &profile.samples)
}

/// One request, with a dictionary of its own.
pub(crate) fn encode_samples(profile: &Profile, samples: &[Sample]) -> Vec<u8> {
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
            link: dictionary.link(sample),
            unix_nanos: sample.unix_nanos,
            value: sample.value,
        });
    }

    let mut request = Vec::new();
    for (resource, mut group) in groups.into_values() {
        group.sort_unstable();
        let profiles = group.chunk_by(|a, b| a.event == b.event).map(|entries| {
            let event = &profile.events[entries[0].event as usize];
            proto::Profile {
                time_unix_nano: profile.start_unix_nanos,
                duration_nano: profile.duration_nanos,
                ..profile_of(event, &event.type_name(), entries, &mut dictionary)
            }
        });
        message::encode(RESOURCE_PROFILES, &resource_profiles(resource, profiles.collect()), &mut request);
    }
    bytes::encode(DICTIONARY, &dictionary.into_bytes(), &mut request);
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
fn profile_of(
    event: &Event,
    name: &str,
    entries: &[Entry],
    dictionary: &mut Dictionary<'_>,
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
