use proptest::prelude::*;
use stacktap_model::FrameKind;

use super::{read, write};
use crate::Recording;
use crate::reading::Builder;
use crate::testing::{self, Detail, gzip, totals};

proptest! {
    #![proptest_config(testing::seeded())]

    #[test]
    fn a_written_profile_reads_back(profile in testing::mixed_profiles()) {
        let mut text = Vec::new();
        write(&profile, &mut text).unwrap();
        prop_assert_eq!(totals(&testing::read("p.folded", &text), Detail::Names), totals(&profile, Detail::Names));
    }

    #[test]
    fn each_stack_has_one_line_and_keeps_its_depth(profile in testing::cpu_profiles()) {
        let mut text = Vec::new();
        write(&profile, &mut text).unwrap();
        let text = String::from_utf8(text).unwrap();
        let lines: Vec<_> = text.lines().map(|line| line.rsplit_once(' ').unwrap()).collect();
        prop_assert!(lines.windows(2).all(|pair| pair[0].0 < pair[1].0));

        let mut depths: Vec<_> = lines.iter().flat_map(|(stack, count)| vec![stack.matches(';').count(); count.parse().unwrap()]).collect();
        let mut expected: Vec<_> = testing::flatten(&profile).iter().map(|sample| sample.lines.len()).collect();
        depths.sort();
        expected.sort();
        prop_assert_eq!(depths, expected);
    }
}

#[test]
fn fuzz_folded() {
    let seed = "app;[cpu];rank (shop.py:12);total - cart.rb:7;vfs_read_[k] 3\r\napp;[off_cpu];main 4.0\n";
    stacktap_fuzz::run("folded", &[seed], |bytes| read(bytes, &mut Builder::default()).is_ok());
}

#[test]
fn folded_files_read_the_same_however_they_were_saved() {
    let plain = "main;größe 3\nmain;b c 4\n";
    let utf16: Vec<_> = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let variants = [
        plain.replace('\n', "\r\n").into_bytes(),
        plain.replace('\n', "\r").into_bytes(),
        format!("\u{feff}{plain}").into_bytes(),
        format!("\n \r\n{}", plain.replace('\n', "  \n\n")).into_bytes(),
        b"# a comment\nmain;gr\xc3\xb6\xc3\x9fe\t3.0\nmain;b c 4".to_vec(),
        gzip(plain.as_bytes()),
        utf16,
    ];
    let expected = Recording::decode("p.folded", plain.as_bytes()).unwrap().profile;
    assert_eq!(expected.samples.iter().map(|sample| sample.value).collect::<Vec<_>>(), [3, 4]);
    for variant in variants {
        assert_eq!(Recording::decode("p.txt", &variant).unwrap().profile, expected, "{variant:?}");
    }
}

#[test]
fn other_tools_annotations_give_kinds_and_lines() {
    let text = b"rank (app/shop.py:12);total - cart.rb:7;f(int (*)(a::b));vfs_read_[k] 1";
    let profile = Recording::decode("p.folded", text).unwrap().profile;
    let found: Vec<_> =
        profile.lines(0).map(|(frame, line)| (frame.kind, &*line.function.name, line.number)).collect();
    let expected = [
        (FrameKind::Kernel, "vfs_read", 0),
        (FrameKind::Native, "f(int (*)(a::b))", 0),
        (FrameKind::script("ruby"), "total", 7),
        (FrameKind::script("cpython"), "rank", 12),
    ];
    assert_eq!(found, expected);
}
