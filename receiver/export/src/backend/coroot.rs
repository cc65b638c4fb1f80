//! Coroot's upload: a gzipped pprof of CPU time, with its labels in the query. Coroot links it to an
//! application only if the names are those that its own agent would give.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use stacktap_model::{Profile, Resource, Sample};

use super::{Labels, request, series, service_name, split, texts};
use crate::encode::pprof::{self, Column};
use crate::queue::Request;
use crate::transport::gzip;

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
/// Attributes that Coroot knows by itself, or has in `container.id`.
const IMPLIED: [&str; 8] =
    ["container.", "docker.", "host.arch", "k8s.", "os.", "process.", "service.", "systemd."];

pub fn encode(profile: &Profile, samples: &[Sample], limit_bytes: usize) -> Vec<Request> {
    // Coroot reads the time as the end of the window.
    let time_nanos = profile.start_unix_nanos + profile.duration_nanos;
    let column = Column { name: "ebpf:cpu:nanoseconds", time_nanos, process_label: None, has_spans: false };
    let mut requests = Vec::new();
    for (labels, samples) in series(profile, samples, labels_of) {
        let escape = |text| utf8_percent_encode(text, ESCAPED);
        let pairs: Vec<_> =
            labels.iter().map(|(key, value)| format!("{}={}", escape(key), escape(value))).collect();
        let query = format!("?{}", pairs.join("&"));
        for (pprof, samples) in
            split(&samples, limit_bytes, usize::MAX, |part| pprof::encode_column(profile, part, &column))
        {
            requests.extend(gzip(&pprof).map(|body| request(query.clone(), body, samples)));
        }
    }
    requests
}

fn labels_of(resource: &Resource) -> Labels {
    let all: Labels = texts(resource).map(|(key, value)| (key.into(), value)).collect();
    let get = |key: &str| all.get(key);
    let in_kubernetes = || {
        let (namespace, container) = (get("k8s.namespace.name")?, get("k8s.container.name")?);
        if let Some(job) = get("k8s.cronjob.name") {
            return Some((format!("/k8s-cronjob/{namespace}/{job}/{container}"), None));
        }
        let workload = get("k8s.deployment.name")
            .or(get("k8s.daemonset.name"))
            .or(get("k8s.statefulset.name"))
            .or(get("k8s.job.name"));
        let path = format!("/k8s/{namespace}/{}/{container}", get("k8s.pod.name")?);
        Some((path, workload.map(|workload| format!("/k8s/{namespace}/{workload}"))))
    };
    let (container, service) = in_kubernetes()
        .or_else(|| Some((format!("/docker/{}", get("container.name")?), None)))
        .or_else(|| Some((format!("/system.slice/{}", get("systemd.unit.name")?), None)))
        .unzip();
    let service = service.flatten().or(container.clone()).unwrap_or_else(|| service_name(resource));

    let mut labels = all;
    labels.retain(|key, _| !IMPLIED.iter().any(|prefix| key.starts_with(prefix)));
    labels.insert("service.name".into(), service);
    labels.extend(container.map(|path| ("container.id".into(), path)));
    labels
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::backend::testing::{describe, profile_of};

    #[test]
    fn containers_and_services_have_the_names_that_coroot_gives_them() {
        let pod = [
            ("k8s.namespace.name", "shop"),
            ("k8s.pod.name", "cart-5d8f7c-x2x2x"),
            ("k8s.container.name", "app"),
        ];
        let owned = |key, name| [&pod[..], &[(key, name)]].concat();
        let pod_path = "/k8s/shop/cart-5d8f7c-x2x2x/app";
        for (attributes, container, service) in [
            (owned("k8s.deployment.name", "cart"), pod_path, "/k8s/shop/cart"),
            (owned("container.name", "ignored"), pod_path, pod_path),
            (owned("k8s.cronjob.name", "sum"), "/k8s-cronjob/shop/sum/app", "/k8s-cronjob/shop/sum/app"),
            (vec![("container.name", "db"), ("container.id", "ab12")], "/docker/db", "/docker/db"),
            (vec![("systemd.unit.name", "a.service")], "/system.slice/a.service", "/system.slice/a.service"),
        ] {
            let labels = labels_of(&profile_of(&[&attributes]).resources[0]);
            assert_eq!(labels.values().collect::<Vec<_>>(), [container, service]);
        }
    }

    #[test]
    fn an_upload_has_escaped_labels_and_the_end_of_its_window() {
        let profile = profile_of(&[&[("service.name", "a&b=c #"), ("host.name", "n1"), ("team", "é")]]);
        let [upload] = &encode(&profile, &profile.samples[..1], 1000)[..] else { panic!("one upload") };
        assert_eq!(upload.route, "?host.name=n1&service.name=a%26b%3Dc%20%23&team=%C3%A9");
        assert_eq!(describe(&upload.body), "ebpf:cpu:nanoseconds/nanoseconds 21 at 110");
    }
}
