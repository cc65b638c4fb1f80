use proptest::prelude::*;
use prost::encoding::encode_varint;
use stacktap_model::FrameKind;

use super::read::unpack;
use super::{data_element, pack};
use crate::Recording;
use crate::reading::Builder;
use crate::recording::inflate;
use crate::testing::{self, Detail, gzip, totals};

pub fn page_of(pack: Vec<u8>) -> Vec<u8> {
    format!("<!doctype html>\n{}", data_element("single", &[pack])).into_bytes()
}

proptest! {
    #![proptest_config(testing::seeded())]

    #[test]
    fn a_written_profile_reads_back(profile in testing::mixed_profiles()) {
        let page = page_of(pack(&profile, ""));
        prop_assert_eq!(totals(&testing::read("p.html", &page), Detail::All), totals(&profile, Detail::All));
    }
}

#[test]
fn fuzz_page() {
    let seed = inflate(&pack(&testing::example(), "")).unwrap();
    stacktap_fuzz::run("page", &[seed], |bytes| unpack(bytes, &mut Builder::default()).is_ok());
}

#[test]
fn kinds_past_the_numbered_ones_are_read_by_their_names() {
    let header = r#"{"title":"","startMicros":0,"durationMicros":1,"threads":[],"texts":["","f","g"],
        "events":[{"name":"cpu","unit":"count","scale":1}],"resources":[{"name":"","attributes":[]}],
        "kinds":["kernel","of a later release"]}"#;
    let mut bytes = Vec::new();
    encode_varint(header.len() as u64, &mut bytes);
    let (places, stacks, samples) =
        ([2, 11, 1, 0, 0, 0, 10, 2, 0, 0, 0], [1, 0, 2, 0, 1], [1, 0, 0, 0, 0, 0, 3]);
    bytes.extend([header.as_bytes(), &places, &stacks, &samples].concat());

    let profile = testing::read("p.html", &page_of(gzip(&bytes)));
    let names: Vec<_> = profile.lines(0).map(|(_, line)| &*line.function.name).collect();
    assert_eq!((names, profile.samples[0].value), (vec!["g", "f"], 3));
    assert_eq!(profile.lines(0).next().unwrap().0.kind, FrameKind::Kernel);
}

#[test]
fn other_versions_are_refused() {
    let page = String::from_utf8(page_of(pack(&testing::example(), ""))).unwrap();
    for version in ["\"1\"", "\"3\"", "\"21\""] {
        let error = Recording::decode("p.html", page.replace("\"2\"", version).as_bytes()).unwrap_err();
        assert_eq!(
            error.to_string(),
            "it is not a page that stacktap can read: its data is not of version 2"
        );
    }
}
