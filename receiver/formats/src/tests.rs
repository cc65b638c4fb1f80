//! Tests across all the formats.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use stacktap_model::Profile;

use crate::page::tests::page_of;
use crate::recording::inflate;
use crate::testing::{self, gzip, read};
use crate::{Recording, folded, otlp, page, pprof};

fn files(profile: &Profile) -> [(&'static str, Vec<u8>); 4] {
    let (mut folded, mut pprof) = (Vec::new(), Vec::new());
    folded::write(profile, &mut folded).unwrap();
    pprof::write(profile, &mut pprof).unwrap();
    [
        ("p.folded", folded),
        ("p.pb", inflate(&pprof).unwrap()),
        ("p.otlp", otlp::encode(profile)),
        ("p.html", page_of(page::pack(profile, ""))),
    ]
}

fn error_of(name: &str, bytes: &[u8]) -> String {
    Recording::decode(name, bytes).unwrap_err().to_string()
}

proptest! {
    #![proptest_config(testing::seeded())]

    #[test]
    fn the_content_tells_the_format_of_a_file_without_an_ending(profile in testing::mixed_profiles()) {
        for (name, bytes) in files(&profile) {
            prop_assert_eq!(read("nameless", &bytes), read(name, &bytes));
        }
    }

    #[test]
    fn a_damaged_file_is_refused_or_makes_a_readable_page(
        profile in testing::mixed_profiles(),
        changes in vec((any::<Index>(), any::<u8>()), 12),
    ) {
        let pack = inflate(&page::pack(&profile, "")).unwrap();
        for (name, bytes) in files(&profile) {
            for (position, byte) in &changes {
                let mut bytes = if name == "p.html" { pack.clone() } else { bytes.clone() };
                *position.get_mut(&mut bytes) = *byte;
                let Ok(read) = Recording::decode(name, &if name == "p.html" { page_of(gzip(&bytes)) } else { bytes }) else { continue };
                let page = page_of(page::pack(&read.profile, ""));
                prop_assert!(Recording::decode("p.html", &page).unwrap().profile.samples.len() <= read.profile.samples.len());
            }
        }
    }
}

#[test]
fn errors_name_their_cause() {
    assert_eq!(
        error_of("p.folded", b"a 1\r\n\r\nb -2"),
        "it is not folded stacks: line 3 does not end in a space and a count"
    );
    assert_eq!(error_of("p.otlp", b""), "it is not valid OTLP profiles: it has no dictionary");
    assert!(error_of("p.pb", b"\x32\x7f").contains("ends in the middle"));
    assert!(error_of("p.pb", b"\x32\0\x12\x02\x08\x05").contains("refers to a location"));
    assert!(
        error_of("p.pb", b"\x32\0\x0a\0\x12\x0b\x10\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01")
            .contains("negative")
    );
    assert!(error_of("p.pb.gz", &gzip(b"\x32\0")[..12]).contains("compression is damaged"));
}
