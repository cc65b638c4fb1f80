//! OTLP requests for a server. stacktap cannot know which backend is behind a Collector, so each request has
//! a form from which Pyroscope loses nothing.

mod gathering;
mod gauge;
#[cfg(test)]
mod split_tests;

use stacktap_model::{Attribute, Profile, Resource, Sample, Value, Wait};

pub(crate) use self::gathering::Gathering;
use self::gauge::Gauge;
use super::pyroscope::{MAX_LABELS, MAX_NAME_BYTES, MAX_VALUE_BYTES, is_copied};
use super::{Part, request, split};
use crate::queue::Request;
use stacktap_formats::otlp::{self, ForServer, stands_alone};

/// Prefixes of the keys that samples do not repeat: they are not worth the bytes, or a sample has its own.
const DETAILS: [&str; 10] = [
    "container.image.",
    "container.runtime.",
    "docker.compose.",
    "host.arch",
    "host.id",
    "os.type",
    "process.command_line",
    "process.executable.path",
    "thread.id",
    "thread.name",
];
/// Keys that samples do not repeat if the pod's name is known, since the name already identifies the pod.
const IMPLIED_BY_POD: [&str; 11] = [
    "container.id",
    "k8s.cronjob.name",
    "k8s.daemonset.name",
    "k8s.deployment.name",
    "k8s.job.name",
    "k8s.node.name",
    "k8s.pod.uid",
    "k8s.replicaset.name",
    "k8s.replicationcontroller.name",
    "k8s.statefulset.name",
    "service.instance.id",
];

pub fn encode(profile: &Profile, batch: Part<'_>, limit_bytes: usize) -> Vec<Request> {
    let repeated: Vec<_> = profile.resources.iter().map(identity).collect();
    let sorted = by_program(profile, batch.samples);
    encode_sorted(profile, &repeated, Part { samples: &sorted, ..batch }, limit_bytes)
}

/// `repeated` has the [`identity`] of each resource, and the samples are sorted [`by_program`].
fn encode_sorted(
    profile: &Profile,
    repeated: &[Vec<&Attribute>],
    mut rest: Part<'_>,
    limit_bytes: usize,
) -> Vec<Request> {
    let (mut gauge, mut requests) = (Gauge::new(profile, repeated), Vec::new());
    while !rest.samples.is_empty() {
        let part;
        (part, rest) = rest.split_at(gauge.measure(rest.samples).0);
        let bodies = split(part, limit_bytes, |Part { samples, place }| {
            Some(otlp::encode_samples(profile, samples, Some(ForServer { repeated, place })))
        });
        requests.extend(bodies.into_iter().map(|(body, samples)| request(String::new(), body, samples)));
    }
    requests
}

/// Sorts the samples by the OTLP Profile that they go into. The replicas of a program become neighbours, so
/// that few requests need its function names.
fn by_program(profile: &Profile, samples: &[Sample]) -> Vec<Sample> {
    let mut groups: Vec<_> = profile.resources.iter().map(|resource| (&resource.name, Vec::new())).collect();
    samples.iter().for_each(|sample| groups[sample.resource as usize].1.push(*sample));
    groups.sort_by_key(|&(name, _)| name);
    let mut sorted = Vec::with_capacity(samples.len());
    for (_, mut group) in groups {
        group.sort_unstable_by_key(|sample| (sample.event, stands_alone(profile, sample), *sample));
        sorted.append(&mut group);
    }
    sorted
}

/// The attributes that a resource's samples carry. A Collector passes those of the resource on as
/// indices of strings, which Pyroscope does not read.
fn identity(resource: &Resource) -> Vec<&Attribute> {
    let has = |key: &str| resource.attributes.iter().any(|attribute| attribute.key == key);
    let (has_pod, has_container) = (has("k8s.pod.name") && has("k8s.container.name"), has("container.name"));
    let is_wanted = |key: &str| {
        let is_implied =
            (has_pod && IMPLIED_BY_POD.contains(&key)) || (has_container && key == "container.id");
        !is_implied && !DETAILS.iter().any(|start| key.starts_with(start))
    };
    // One label that Pyroscope refuses would cost the whole profile.
    let is_label = |Attribute { key, value, .. }: &Attribute| {
        let fits = match value {
            Value::Text(text) => text.len() <= MAX_VALUE_BYTES,
            Value::Integer(_) => true,
            Value::List(_) => false,
        };
        fits && (1..=MAX_NAME_BYTES).contains(&key.len())
    };
    let mut attributes: Vec<_> = resource
        .attributes
        .iter()
        .filter(|attribute| is_label(attribute) && is_wanted(&attribute.key))
        .collect();
    // No process can push out what says whose its samples are.
    attributes.sort_by_key(|Attribute { key, is_label, .. }| {
        (key != "service.name", key != Wait::KEY, is_copied(key), *is_label)
    });
    attributes.truncate(MAX_LABELS);
    attributes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::testing::profile_of;

    fn repeated(attributes: &[(&str, &str)]) -> Vec<String> {
        identity(&profile_of(&[attributes]).resources[0]).iter().map(|pair| pair.key.clone()).collect()
    }

    #[test]
    fn the_replicas_of_a_program_are_neighbours() {
        let mut profile = profile_of(&[&[], &[], &[]]);
        profile.resources[1].name = "other".into();
        let order = by_program(&profile, &profile.samples).into_iter().map(|sample| sample.resource);
        assert_eq!(Vec::from_iter(order), [0, 0, 0, 2, 2, 2, 1, 1, 1]);
    }

    #[test]
    fn an_id_is_repeated_only_where_no_name_tells_replicas_apart() {
        let ids = [("container.id", "ab"), ("service.instance.id", "1"), ("process.command_line", "secret")];
        let with = |names: &[(&str, &str)]| repeated(&[&ids, names].concat());
        assert_eq!(with(&[]), ["container.id", "service.instance.id"]);
        assert_eq!(with(&[("container.name", "db")]), ["service.instance.id", "container.name"]);
        let pod = [("k8s.pod.name", "p"), ("k8s.container.name", "c"), ("team", "blue")];
        assert_eq!(with(&pod), pod.map(|(key, _)| key));
    }

    #[test]
    fn copied_labels_and_long_values_give_way() {
        let (keys, long) = (Vec::from_iter((0..40).map(|n| format!("k8s.pod.label.{n}"))), "x".repeat(2049));
        let own = [("long", &*long), ("host.name", "n1"), ("service.name", "cart")];
        let kept = repeated(&Vec::from_iter(keys.iter().map(|key| (&**key, "v")).chain(own)));
        assert_eq!(kept[..2], ["service.name", "host.name"]);
        assert_eq!(kept[2..], keys[..20]);
    }
}
