use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use stacktap_export::encode;
use stacktap_model::*;

use super::*;
use crate::Page;

pub fn seeded() -> ProptestConfig {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(8);
    ProptestConfig { rng_seed, failure_persistence: None, ..ProptestConfig::with_cases(48) }
}

/// Three events of three measures, each with a sample. Times are whole microseconds, as the page keeps them.
fn profiles() -> impl Strategy<Value = Profile> {
    let name = || select(vec!["a", "b c", "größe", "</script>", "<!--", "\"'&"]);
    let line = (name(), select(vec!["", "x.c"]), 0..3u32).prop_map(|(name, file, number)| Line {
        function: Arc::new(Function { name: name.into(), file: file.into(), ..Function::default() }),
        number,
    });
    let frame = (select(crate::pack::KINDS.to_vec()), vec(line, 1..3)).prop_map(|(kind, lines)| Frame {
        kind,
        mapping: None,
        address: 0,
        lines: lines.into(),
    });
    let sample = (0..2u32, prop::option::of(0..2u32), 0..6u32, 0..4u32, 0..1000u64, 1..5u64);
    (vec(name(), 2), vec(frame, 8), vec(vec(0..8u32, 1..5), 6), vec(sample, 3..40)).prop_map(
        |(names, frames, stacks, samples)| {
            let mut profile = Profile { frames, duration_nanos: 1_000_000, ..Profile::default() };
            profile.events = vec![
                Event::cpu(7),
                Event { name: "off_cpu".into(), measure: Measure::Blocked },
                Event { name: "tracepoint:a:b".into(), measure: Measure::Count },
            ];
            for (name, id) in names.into_iter().zip(1..) {
                let attributes = vec![
                    Attribute::text("process.executable.name", name),
                    Attribute::integer("process.pid", id),
                ];
                profile.resources.push(Resource { name: name.into(), attributes });
                profile.threads.push(Thread { id, name: name.into() });
            }
            profile.links = [(1, 1), (1, 2), (0, 3)]
                .map(|(trace, span)| Link { trace_id: [trace; 16], span_id: [span; 8] })
                .into();
            stacks.into_iter().for_each(|stack| _ = profile.stacks.push(stack));
            for ((resource, thread, stack, link, micros, value), event) in
                samples.into_iter().zip((0..3).cycle())
            {
                profile.samples.push(Sample {
                    event,
                    resource,
                    thread,
                    stack,
                    link,
                    unix_nanos: micros * 1000,
                    value,
                });
            }
            profile
        },
    )
}

/// How much of a profile a format keeps.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Detail {
    Names,
    Labels,
    All,
}

fn totals(profile: &Profile, detail: Detail) -> BTreeMap<String, u64> {
    let mut totals = BTreeMap::new();
    for sample in &profile.samples {
        let (event, resource) =
            (&profile.events[sample.event as usize], &profile.resources[sample.resource as usize]);
        let lines = || profile.lines(sample.stack);
        let names: Vec<_> = lines().map(|(_, line)| &line.function.name).collect();
        let mut key = format!("{} {} {names:?}", event.type_name(), resource.name);
        if detail >= Detail::Labels {
            let (thread, lines) =
                (sample.thread.map(|thread| &profile.threads[thread as usize]), lines().map(|pair| pair.1));
            key += &format!("{:?} {resource:?} {thread:?} {:?}", event.measure, lines.collect::<Vec<_>>());
            key += &format!("{:?}", profile.link(sample));
        }
        if detail == Detail::All {
            let kinds: Vec<_> = lines().map(|(frame, _)| frame.kind).collect();
            key += &format!("{} {} {kinds:?}", event.name, sample.unix_nanos);
        }
        *totals.entry(key).or_default() += sample.value;
    }
    totals
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(bytes).unwrap();
    gzip.finish().unwrap()
}

fn files(profile: &Profile) -> [(&'static str, Vec<u8>, Detail); 4] {
    let (mut folded, mut pprof) = (Vec::new(), Vec::new());
    encode::folded::write(profile, &mut folded).unwrap();
    encode::pprof::write(profile, &mut pprof).unwrap();
    [
        ("p.folded", folded, Detail::Names),
        ("p.pb", inflate(&pprof).unwrap(), Detail::Labels),
        ("p.otlp", encode::otlp::encode(profile), Detail::All),
        ("p.html", Page::of(profile).html().into(), Detail::All),
    ]
}

fn error_of(name: &str, bytes: &[u8]) -> String {
    Recording::decode(name, bytes).unwrap_err().to_string()
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn our_own_files_come_back_under_any_name(profile in profiles()) {
        for (name, bytes, detail) in files(&profile) {
            for (name, bytes) in [(name, &bytes), ("nameless", &bytes)] {
                prop_assert_eq!(totals(&Recording::decode(name, bytes).unwrap().profile, detail), totals(&profile, detail));
            }
        }
    }

    #[test]
    fn pprof_and_otlp_keep_the_first_line_of_a_function(mut profile in profiles()) {
        for line in profile.frames.iter_mut().flat_map(|frame| &mut frame.lines) {
            Arc::make_mut(&mut line.function).start_line = 7 * line.number;
        }
        for (name, bytes, detail) in &files(&profile)[1..3] {
            prop_assert_eq!(totals(&Recording::decode(name, bytes).unwrap().profile, *detail), totals(&profile, *detail));
        }
    }

    #[test]
    fn a_damaged_file_is_refused_or_makes_a_readable_page(
        profile in profiles(),
        changes in vec((any::<Index>(), any::<u8>()), 12),
    ) {
        let pack = inflate(&crate::pack::pack(&profile, "", &[])).unwrap();
        let in_page = |pack: &[u8]| {
            let data = base64::Engine::encode(&base64::engine::general_purpose::STANDARD, gzip(pack));
            format!("{}1\">{data}<", crate::page::DATA_ELEMENT).into_bytes()
        };
        for (name, bytes, _) in files(&profile) {
            for (position, byte) in &changes {
                let mut bytes = if name == "p.html" { pack.clone() } else { bytes.clone() };
                *position.get_mut(&mut bytes) = *byte;
                let Ok(read) = Recording::decode(name, &if name == "p.html" { in_page(&bytes) } else { bytes }) else { continue };
                let page = in_page(&inflate(&crate::pack::pack(&read.profile, "", &read.units)).unwrap());
                prop_assert!(Recording::decode("p.html", &page).unwrap().profile.samples.len() <= read.profile.samples.len());
            }
        }
    }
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
        (FrameKind::Ruby, "total", 7),
        (FrameKind::Python, "rank", 12),
    ];
    assert_eq!(found, expected);
}

#[test]
fn a_page_of_version_1_opens() {
    let data = "H4sIAAAAAAACA1VNQQ7CMAxLBy/JuQfguD/wAtRD1kWi0tZObYqQpr2KD5JW4sAhke3YzsfsKEEWxhE3tFiEstyD\
                z6ngeLE410wSUvxJN4v84igKHztGWluw0LotXDReYxAVfKpRWpun1nw9nMXMJdXs+S+pHhLJYarSD6455ZmZ5k6V\
                8Ls/61adCd0xGAMAZtA1gELTIcCpqXD+AiAsRLHUAAAA";
    let page = format!("{}1\">{data}<", crate::page::DATA_ELEMENT);
    let profile = Recording::decode("p.html", page.as_bytes()).unwrap().profile;
    let leaf = |sample: &Sample| &*profile.lines(sample.stack).next().unwrap().1.function.name;
    let found: Vec<_> =
        profile.samples.iter().map(|sample| (leaf(sample), sample.value, sample.link)).collect();
    assert_eq!(found, [("a", 3, 0), ("b", 4, 0)]);
}

#[test]
fn errors_name_their_cause() {
    assert_eq!(
        error_of("p.folded", b"a 1\r\n\r\nb -2"),
        "it is not folded stacks: line 3 does not end in a space and a whole number"
    );
    assert_eq!(error_of("p.otlp", b""), "it is not valid OTLP profiles: it has no dictionary");
    assert!(error_of("p.pb", b"\x32\x7f").contains("ends in the middle"));
    assert!(error_of("p.pb", b"\x32\0\x12\x02\x08\x05").contains("refers to a location"));
    assert!(
        error_of("p.pb", b"\x32\0\x0a\0\x12\x0b\x10\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01")
            .contains("negative")
    );
    assert!(error_of("p.pb.gz", &gzip(b"\x32\0")[..12]).contains("compression is damaged"));
    assert!(
        error_of("p.html", format!("{}3\"><", crate::page::DATA_ELEMENT).as_bytes())
            .contains("not of version 1 to 2")
    );
}
