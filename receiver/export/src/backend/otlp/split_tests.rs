use std::collections::HashSet;

use opentelemetry_proto::tonic::collector::profiles::v1development::ExportProfilesServiceRequest;
use opentelemetry_proto::tonic::common::v1::{AnyValue, any_value};
use opentelemetry_proto::tonic::profiles::v1development as proto;
use proptest::prelude::*;
use prost::Message;
use stacktap_model::Link;

use stacktap_formats::testing::{self, Flat};

fn assert_sound<T: Default + PartialEq + std::fmt::Debug>(table: &[T]) {
    assert_eq!(table[0], T::default());
    assert_eq!(
        table.iter().map(|entry| format!("{entry:?}")).collect::<HashSet<_>>().len(),
        table.len(),
        "duplicates"
    );
}

fn text(value: Option<&AnyValue>) -> String {
    match value.and_then(|value| value.value.as_ref()) {
        Some(any_value::Value::StringValue(text)) => text.clone(),
        other => format!("{other:?}"),
    }
}

/// `starts` has the times of the other Profiles, and `ends` those of the batches.
fn decode(body: &[u8], starts: &mut HashSet<u64>, ends: &[u64]) -> Vec<Flat> {
    let request = ExportProfilesServiceRequest::decode(body).unwrap();
    let tables = request.dictionary.unwrap();
    assert_sound(&tables.mapping_table);
    assert_sound(&tables.location_table);
    assert_sound(&tables.function_table);
    assert_sound(&tables.link_table);
    assert_sound(&tables.string_table);
    assert_sound(&tables.attribute_table);
    assert_sound(&tables.stack_table);

    let (mut flat, mut identities) = (Vec::new(), HashSet::new());
    for resource in &request.resource_profiles {
        let process = text(resource.resource.as_ref().unwrap().attributes[0].value.as_ref());
        let [profile] = &resource.scope_profiles[0].profiles[..] else { panic!("one profile") };
        assert!(starts.insert(profile.time_unix_nano), "two profiles have one time");
        let end = profile.time_unix_nano + profile.duration_nano;
        assert!(ends.contains(&end) && profile.duration_nano >= 1000);
        for sample in &profile.samples {
            let value = |&index: &i32| text(tables.attribute_table[index as usize].value.as_ref());
            assert_eq!(value(&sample.attribute_indices[0]), process);
            assert!(
                identities.insert((
                    (process.clone(), end),
                    sample.stack_index,
                    sample.attribute_indices.clone(),
                    sample.link_index
                )),
                "unmerged"
            );
            let locations = &tables.stack_table[sample.stack_index as usize].location_indices;
            let lines = locations.iter().flat_map(|&index| &tables.location_table[index as usize].lines);
            let name = |line: &proto::Line| {
                &tables.string_table
                    [tables.function_table[line.function_index as usize].name_strindex as usize]
            };
            let link = &tables.link_table[sample.link_index as usize];
            let one = Flat {
                link: Link::new(&link.trace_id, &link.span_id),
                process: process.clone(),
                thread: sample.attribute_indices[1..].last().map(value),
                lines: lines.map(|line| (name(line).clone(), line.line as u32)).collect(),
                time: 0,
            };
            flat.extend(sample.timestamps_unix_nano.iter().map(|&time| Flat { time, ..one.clone() }));
        }
    }
    flat
}

proptest! {
    #![proptest_config(testing::seeded())]

    #[test]
    fn every_sample_arrives_however_the_profile_is_split(profile in testing::cpu_profiles(), limit in 500..4000usize) {
        let (mut arrived, mut starts) = (Vec::new(), HashSet::new());
        let client = crate::ClientOptions::new(crate::Protocol::Grpc, "");
        for request in (crate::Backend::Otlp { client, is_whole_url: false }).encode(&profile, &profile.samples, 0, limit) {
            let samples = decode(&request.body, &mut starts, &[2000]);
            prop_assert_eq!(samples.len(), request.samples as usize);
            prop_assert!(request.body.len() <= limit);
            arrived.extend(samples);
        }
        arrived.sort();
        prop_assert_eq!(arrived, testing::flatten(&profile));
    }

    #[test]
    fn every_sample_arrives_however_batches_are_gathered(
        mut profiles in prop::collection::vec(testing::cpu_profiles(), 1..5),
        limit in 500..8000usize,
    ) {
        let now = tokio::time::Instant::now();
        let (mut gathering, mut requests, mut expected) = (super::Gathering::new(now), Vec::new(), Vec::new());
        for (profile, delay) in profiles.iter_mut().zip((0..).step_by(2000)) {
            profile.start_unix_nanos += delay;
            profile.samples.iter_mut().for_each(|sample| sample.unix_nanos += delay);
            expected.extend(testing::flatten(profile));
            requests.extend(gathering.add((profile, &profile.samples, 0), limit, now));
        }
        let (mut arrived, mut starts) = (Vec::new(), HashSet::new());
        let ends = Vec::from_iter(profiles.iter().map(|profile| profile.span().end));
        for request in requests.into_iter().chain(gathering.close()) {
            let samples = decode(&request.body, &mut starts, &ends);
            prop_assert_eq!(samples.len(), request.samples as usize);
            prop_assert!(request.body.len() <= limit);
            arrived.extend(samples);
        }
        arrived.sort();
        expected.sort();
        prop_assert_eq!(arrived, expected);
    }
}
