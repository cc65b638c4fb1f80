//! Pyroscope's push API: a gzipped pprof with its labels. Unlike `/ingest`, it lets the sender name
//! the profile type, and keeps labels apart from any syntax.

use prost::Message;
use stacktap_model::{Event, Measure, Profile, Resource};

use super::{Labels, Part, request, series, service_name, split, texts};
use crate::queue::Request;
use crate::retry::Failure;
use crate::transport::gzip;
use stacktap_formats::differ_only_in_time;
use stacktap_formats::pprof::{self, Column};

/// Pyroscope allows 30 labels in a series. `__name__`, the process or thread, and its own labels take the
/// rest.
pub const MAX_LABELS: usize = 22;
pub const MAX_NAME_BYTES: usize = 1024;
pub const MAX_VALUE_BYTES: usize = 2048;
pub const MAX_SAMPLES: usize = 16_000;
/// Pyroscope drops the innermost frames of a deeper stack, which gives their time to a caller.
const MAX_DEPTH: usize = 1000;
const PROCESS_LABEL: &str = "process_name";

#[derive(Message)]
struct PushRequest {
    #[prost(message, repeated, tag = "1")]
    series: Vec<Series>,
}

#[derive(Message)]
struct Series {
    #[prost(message, repeated, tag = "1")]
    labels: Vec<Label>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<RawSample>,
}

#[derive(Clone, Message)]
struct Label {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    value: String,
}

#[derive(Message)]
struct RawSample {
    #[prost(bytes = "vec", tag = "1")]
    raw_profile: Vec<u8>,
}

pub fn encode(profile: &Profile, batch: Part<'_>, limit_bytes: usize) -> Vec<Request> {
    let (mut requests, mut place) = (Vec::new(), batch.place);
    for (mut labels, samples) in series(profile, batch.samples, labels_of) {
        let event = &profile.events[samples[0].event as usize];
        let (name, is_memory) = (event.sample_type(), event.is_of_memory() && event.name != Event::RESIDENT);
        let is_cpu = matches!(event.measure, Measure::Ticks { .. });
        let series_name = if is_cpu {
            "process_cpu".into()
        } else if is_memory {
            "memory".into()
        } else {
            event.type_name()
        };
        labels.insert("__name__".into(), series_name);
        // Otherwise Pyroscope takes allocations to be counted from the program's start, as Go's are.
        labels.extend(is_memory.then(|| ("__delta__".into(), "false".into())));
        let labels: Vec<_> = labels.into_iter().map(|(name, value)| Label { name, value }).collect();
        let parts = split(Part { samples: &samples, place }, limit_bytes, |part| {
            // Pyroscope keeps `span_id` out of the labels that identify a series. A trace id might create a
            // series for each trace, so it is not sent.
            let column = Column {
                name: &name,
                time_nanos: profile.start_unix_nanos + part.place,
                process_label: Some(PROCESS_LABEL),
                has_spans: true,
                max_depth: MAX_DEPTH,
            };
            let fits = part.samples.chunk_by(differ_only_in_time).nth(MAX_SAMPLES).is_none();
            fits.then(|| pprof::encode_column(profile, part.samples, &column))
        });
        place += samples.len() as u64;
        requests.extend(parts.into_iter().filter_map(|(pprof, samples)| {
            let series = Series {
                labels: labels.clone(),
                samples: vec![RawSample { raw_profile: gzip(&pprof).ok()? }],
            };
            Some(request(String::new(), PushRequest { series: vec![series] }.encode_to_vec(), samples))
        }));
    }
    requests
}

pub fn with_hint(mut failure: Failure) -> Failure {
    if failure.message.contains("ingestion window") {
        failure.message += " (check the clock, or raise Pyroscope's `-validation.reject-older-than`)";
    }
    failure
}

/// Whether the attribute is a label, annotation or variable that a glob selected. These are dropped first
/// when there are too many.
pub fn is_copied(key: &str) -> bool {
    [".label.", ".annotation.", ".environment_variable."].iter().any(|part| key.contains(part))
}

fn labels_of(resource: &Resource) -> Labels {
    let is_of_process = |key: &str| {
        ["process.pid", "process.command_line"].contains(&key) || key.starts_with("process.executable.")
    };
    let mut attributes: Vec<_> = texts(resource).filter(|(key, _)| !is_of_process(key)).collect();
    attributes.sort_by_key(|(key, _)| is_copied(key));
    let mut labels = Labels::new();
    for (key, mut value) in [("service.name", service_name(resource))].into_iter().chain(attributes) {
        let name = label_name(key);
        if name == PROCESS_LABEL || labels.contains_key(&name) {
            continue;
        }
        if labels.len() == MAX_LABELS {
            tracing::warn!("Pyroscope takes only so many labels: `{name}` and those after it are left out");
            break;
        }
        value.truncate(value.floor_char_boundary(MAX_VALUE_BYTES));
        labels.insert(name, value);
    }
    labels
}

/// Letters, digits and underscores. Pyroscope keeps names that start with `__` for itself.
fn label_name(key: &str) -> String {
    let prefix = if key.starts_with(|first: char| first.is_ascii_alphabetic()) { "" } else { "key_" };
    let letters = key.chars().map(|letter| if letter.is_ascii_alphanumeric() { letter } else { '_' });
    prefix.chars().chain(letters).take(MAX_NAME_BYTES).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use stacktap_model::{Attribute, Link};

    use super::*;
    use crate::backend::testing::{describe, profile_of};

    #[test]
    fn each_service_and_event_is_one_named_upload() {
        let process = |pid| [("service.name", "a{b=c}"), ("k8s.pod.name", "p"), ("process.pid", pid)];
        let profile = profile_of(&[&process("1"), &process("2")]);
        let uploads =
            encode(&profile, Part { samples: &profile.samples, place: 0 }, 1000).into_iter().map(|request| {
                let series = PushRequest::decode(request.body).unwrap().series.remove(0);
                let labels: Vec<_> =
                    series.labels.iter().map(|label| format!("{}={}", label.name, label.value)).collect();
                assert_eq!(labels[1..], ["k8s_pod_name=p", "service_name=a{b=c}"]);
                format!("{} {}", labels[0], describe(&series.samples[0].raw_profile))
            });
        let expected = [
            "__name__=process_cpu cpu/nanoseconds 42 at 100",
            "__name__=off_cpu off_cpu/nanoseconds 6 at 102",
            "__name__=tracepoint_sched_wake_up tracepoint_sched_wake_up/count 6 at 104",
        ];
        assert_eq!(uploads.collect::<Vec<_>>(), expected);
    }

    #[test]
    fn memory_has_the_types_that_pyroscope_knows() {
        let mut profile = profile_of(&[&[]]);
        profile.events = ["alloc", "heap", "resident"]
            .map(|name| Event { name: name.into(), measure: Measure::Bytes })
            .into();
        let uploads =
            encode(&profile, Part { samples: &profile.samples, place: 0 }, 1000).into_iter().map(|request| {
                let series = PushRequest::decode(request.body).unwrap().series.remove(0);
                let own = series
                    .labels
                    .iter()
                    .filter(|label| label.name.starts_with("__"))
                    .map(|label| &*label.value);
                format!("{} {}", own.collect::<Vec<_>>().join(" "), describe(&series.samples[0].raw_profile))
            });
        let expected = [
            "false memory alloc_space/bytes 3 at 100",
            "false memory inuse_space/bytes 3 at 101",
            "resident inuse_space/bytes 3 at 102",
        ];
        assert_eq!(uploads.collect::<Vec<_>>(), expected);
    }

    #[test]
    fn a_span_is_a_label_of_its_samples_and_makes_no_series() {
        let mut profile = profile_of(&[&[], &[], &[]]);
        profile.samples.retain(|sample| sample.event == 0);
        profile.links = [1, 2].map(|id| Link { trace_id: [7; 16], span_id: [id; 8] }).into();
        profile.samples.iter_mut().zip(0..).for_each(|(sample, link)| sample.link = link);
        let [upload] = &encode(&profile, Part { samples: &profile.samples, place: 0 }, 1000)[..] else {
            panic!("one upload")
        };
        let series = PushRequest::decode(upload.body.clone()).unwrap().series.remove(0);
        let bytes = crate::transport::gunzip(&series.samples[0].raw_profile).unwrap();
        let pprof = pprof::proto::Profile::decode(&*bytes).unwrap();
        let labels = pprof.sample.iter().flat_map(|sample| &sample.label[1..]);
        let labels =
            labels.map(|label| [label.key, label.str].map(|index| &*pprof.string_table[index as usize]));
        assert_eq!(
            labels.collect::<Vec<_>>(),
            [["span_id", "0101010101010101"], ["span_id", "0202020202020202"]]
        );
    }

    proptest! {
        #![proptest_config(stacktap_formats::testing::seeded())]

        #[test]
        fn any_attributes_give_labels_that_pyroscope_takes(pairs in prop::collection::vec(("[_a1.é]{0,4}", "é{0,1100}"), 0..60)) {
            let attributes = pairs.into_iter().map(|(key, value)| Attribute::text(key, value)).collect();
            let labels = labels_of(&Resource { name: "app".into(), attributes });
            prop_assert!(labels.len() <= MAX_LABELS && labels["service_name"] == "unknown_service:app");
            for (name, value) in labels {
                prop_assert!(name.as_bytes()[0].is_ascii_alphabetic() && (1..=2048).contains(&value.len()));
                prop_assert!(name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_'));
            }
        }
    }
}
