//! Coroot's upload: a gzipped pprof of CPU time, with its labels in the query. Coroot links it to an
//! application only if the names are those that its own agent would give.

mod names;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use stacktap_model::{Profile, Resource, Sample};

use self::names::Names;
use super::{Labels, Part, request, series, service_name, split, texts};
use crate::queue::Request;
use crate::transport::gzip;
use stacktap_formats::pprof::{self, Column};

const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');
/// Prefixes of the attributes that are not sent as labels, because Coroot knows them already or reads them
/// from `container.id`.
const IMPLIED: [&str; 8] =
    ["container.", "docker.", "host.arch", "k8s.", "os.", "process.", "service.", "systemd."];

pub fn encode(profile: &Profile, samples: &[Sample], limit_bytes: usize) -> Vec<Request> {
    // Coroot reads the time as the end of the window.
    let time_nanos = profile.span().end;
    let column = Column {
        name: "ebpf:cpu:nanoseconds",
        time_nanos,
        process_label: None,
        has_spans: false,
        max_depth: usize::MAX,
    };
    let mut requests = Vec::new();
    for (labels, samples) in series(profile, samples, |resource| labels_of(resource, time_nanos)) {
        let escape = |text| utf8_percent_encode(text, ESCAPED);
        let pairs: Vec<_> =
            labels.iter().map(|(key, value)| format!("{}={}", escape(key), escape(value))).collect();
        let query = format!("?{}", pairs.join("&"));
        let encode = |part: Part<'_>| Some(pprof::encode_column(profile, part.samples, &column));
        for (pprof, samples) in split(Part { samples: &samples, place: 0 }, limit_bytes, encode) {
            requests.extend(gzip(&pprof).map(|body| request(query.clone(), body, samples)));
        }
    }
    requests
}

fn labels_of(resource: &Resource, unix_nanos: u64) -> Labels {
    let all: Labels = texts(resource).map(|(key, value)| (key.into(), value)).collect();
    let get = |key: &str| all.get(key);
    let in_kubernetes = || {
        Some(Names::of_pod(
            get("k8s.namespace.name")?,
            get("k8s.pod.name")?,
            get("k8s.container.name")?,
            unix_nanos,
        ))
    };
    let slice = get("systemd.slice.name").map_or("system.slice", String::as_str);
    let names = in_kubernetes()
        .or_else(|| Some(Names::of_docker(get("container.name")?)))
        .or_else(|| Names::of_unit(get("systemd.unit.name")?, slice));
    let (container, service) = names.map(|names| (names.container, names.service)).unzip();
    let service = service.unwrap_or_else(|| service_name(resource));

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
    fn the_first_of_pod_container_and_unit_gives_the_names() {
        let attributes = [
            ("k8s.namespace.name", "shop"),
            ("k8s.pod.name", "cart-5d8f7c-x2x2x"),
            ("k8s.container.name", "app"),
            ("container.name", "db"),
            ("systemd.unit.name", "a.service"),
        ];
        let names = |attributes: &[(&str, &str)]| {
            Vec::from_iter(labels_of(&profile_of(&[attributes]).resources[0], 0).into_values())
        };
        assert_eq!(names(&attributes), ["/k8s/shop/cart-5d8f7c-x2x2x/app", "/k8s/shop/cart"]);
        assert_eq!(names(&attributes[3..]), ["/docker/db"; 2]);
        assert_eq!(names(&attributes[4..]), ["/system.slice/a.service"; 2]);
        let of_user = [attributes[4], ("systemd.slice.name", "app.slice"), ("service.name", "a")];
        assert_eq!(names(&of_user), ["a"]);
    }

    #[test]
    fn an_upload_has_escaped_labels_and_the_end_of_its_window() {
        let profile = profile_of(&[&[("service.name", "a&b=c #"), ("host.name", "n1"), ("team", "é")]]);
        let [upload] = &encode(&profile, &profile.samples[..1], 1000)[..] else { panic!("one upload") };
        assert_eq!(upload.route, "?host.name=n1&service.name=a%26b%3Dc%20%23&team=%C3%A9");
        assert_eq!(describe(&upload.body), "ebpf:cpu:nanoseconds/nanoseconds 21 at 110");
    }
}
