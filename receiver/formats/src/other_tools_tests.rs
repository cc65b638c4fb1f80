//! Files as other tools write them.

use proptest::prelude::*;
use stacktap_model::{Event, FrameKind, Measure, Profile};

use crate::reading::Builder;
use crate::testing::{self, Detail, read, totals};
use crate::{Recording, cpuprofile, folded, perf_script, speedscope};

fn file(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/tests/other-tools/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn folded(profile: &Profile) -> String {
    let mut text = Vec::new();
    folded::write(profile, &mut text).unwrap();
    String::from_utf8(text).unwrap()
}

fn error_of(name: &str, bytes: &[u8]) -> String {
    Recording::decode(name, bytes).unwrap_err().to_string()
}

const CASES: [(&str, &str); 7] = [
    ("comment-with-number.folded", "serve;price 75\nserve;render 25\n"),
    ("empty-stack.folded", " 20\nserve;price 60\nserve;render 20\n"),
    ("fractions.folded", "serve;price 7.5\nserve;render 2.5\n"),
    ("suffixes.folded", "serve;price 75\nserve;render 25\n"),
    ("shop.speedscope.json", "serve;price 3\nserve;render 1\n"),
    ("shop.cpuprofile", "serve;price 3\nserve;render 1\n"),
    ("perf-script.txt", "shop;main;serve;price 3\nshop;main;serve;render 1\n"),
];

#[test]
fn each_file_gives_its_stacks_however_it_was_named_and_saved() {
    for (name, expected) in CASES {
        let text = String::from_utf8(file(name)).unwrap();
        let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [file(name), format!("\u{feff}\n{}", text.replace('\n', "\r\n")).into(), utf16] {
            assert_eq!([name, "nameless"].map(|name| folded(&read(name, &bytes))), [expected; 2], "{name}");
        }
    }
}

#[test]
fn periods_files_and_languages_are_kept() {
    let leaf = |profile: &Profile| {
        let (frame, line) = profile.lines(profile.samples[0].stack).next().unwrap();
        (profile.events[0].measure.scale(), frame.kind.as_str(), line.function.file.to_string(), line.number)
    };
    let leaves = ["shop.speedscope.json", "shop.cpuprofile", "perf-script.txt"]
        .map(|name| leaf(&read(name, &file(name))));
    let expected = [
        (10_000_000, "cpython", "shop.py", 3),
        (1_000_000, "v8js", "/app/shop.js", 3),
        (10_101_010, "native", "", 0),
    ];
    assert_eq!(leaves, expected.map(|(period, kind, file, line)| (period, kind, file.to_owned(), line)));
}

const EVENTED: &str = r#"{"shared": {"frames": [{"name": "serve"}, {"name": "price"}]}, "profiles": [{"type": "evented",
    "name": "main", "unit": "milliseconds", "startValue": 0, "endValue": 10, "events": [{"type": "O", "frame": 0, "at": 2},
    {"type": "O", "frame": 1, "at": 3}, {"type": "C", "frame": 1, "at": 9}, {"type": "C", "frame": 0, "at": 10}]}]}"#;

#[test]
fn speedscopes_events_give_the_time_between_them() {
    let profile = read("p.json", EVENTED.as_bytes());
    assert_eq!(
        (folded(&profile), profile.events[0].nanos(1)),
        ("serve 2\nserve;price 6\n".into(), Some(1_000_000))
    );
    let crossed = EVENTED.replace(r#""C", "frame": 1"#, r#""C", "frame": 0"#);
    assert!(error_of("p.json", crossed.as_bytes()).ends_with("closes a frame that is not the innermost"));
}

const PERF_SCRIPT: &str = "# ========
# cmdline : perf record -g
GC Thread 1  70/71  [000]  1.000000:       3000 cycles:P:
	ffffffff81000010 schedule+0x10 ([kernel.kallsyms])
	            1149 std::vector<int>::at(unsigned long) const+0x9 (inlined)
	            2000 [unknown] (/opt/my app/libjvm.so (deleted))
	               0 [unknown] ([unknown])

              dd    72  1.500000:       2000 cycles:P:      7f0000001000 read+0x4 (/lib/libc.so.6)
dd    72 [001]  2.000000: sched:sched_switch: prev_comm=dd prev_pid=72 ==> next_comm=a: b (c)
	            1000 main+0x4 (/bin/dd)
";

#[test]
fn perfs_other_forms_are_read() {
    let profile = read("out.perf", PERF_SCRIPT.as_bytes());
    assert_eq!(
        folded(&profile),
        "GC Thread 1;[perf:cycles];[unknown];[libjvm.so];std::vector<int>::at(unsigned long) const;schedule 3000\n\
         dd;[perf:cycles];read 2000\ndd;[tracepoint:sched:sched_switch];main 1\n"
    );
    assert_eq!(profile.lines(0).next().unwrap().0.kind, FrameKind::Kernel);
    assert_eq!((profile.threads[0].id, profile.samples[1].unix_nanos), (71, 500_000_000));
    assert!(
        error_of("p", format!("{PERF_SCRIPT}  dd.c:12").as_bytes())
            .contains("line 12 is neither a sample nor a frame")
    );
}

#[test]
fn a_name_may_look_like_a_comment_or_a_count() {
    assert_eq!(
        folded(&read("p.folded", b"#interval: 9\n#total;add 2\nstage 1\t3\n")),
        "#total;add 2\nstage 1 3\n"
    );
}

#[test]
fn what_is_ambiguous_or_unsupported_is_named() {
    for (bytes, cause) in [
        (&file("two-counts.folded")[..], "each line ends in two counts"),
        (b"goroutine profile: total 4\n1 @ 0x43a1 0x44b2\n", "one of pprof's legacy formats"),
        (b"heap profile: 1: 8 [1: 8] @ heap/1048576\n", "one of pprof's legacy formats"),
        (b"--- contention:\ncycles/second=2\n", "one of pprof's legacy formats"),
        (b"PERFILE2\x68\0\0\0", "what `perf script` prints"),
        (br#"{"traceEvents": []}"#, "a trace of Chrome's"),
        (br#"[{"ph": "B"}]"#, "a trace of Chrome's"),
        (br#"{"resourceProfiles": []}"#, "OTLP in JSON"),
        (br#"{"name": "shop"}"#, "it has neither"),
        (&file("shop.cpuprofile")[..200], "EOF while parsing"),
    ] {
        assert!(error_of("profile", bytes).contains(cause), "{}", error_of("profile", bytes));
    }
}

proptest! {
    #![proptest_config(testing::seeded())]

    #[test]
    fn speedscope_keeps_names_and_amounts(profile in testing::mixed_profiles()) {
        let mut json = Vec::new();
        speedscope::write(&profile, &mut json).unwrap();
        let amounts = |mut profile: Profile| {
            profile.samples.iter_mut().for_each(|sample| sample.value *= profile.events[sample.event as usize].measure.scale());
            (Vec::from_iter(profile.events.iter().map(|event| event.measure.unit())), totals(&profile, Detail::Names))
        };
        prop_assert_eq!(amounts(read("p.json", &json)), amounts(profile));
    }

    #[test]
    fn every_unit_outlives_a_conversion(mut profile in testing::mixed_profiles()) {
        for (event, measure) in profile.events.iter_mut().zip([Measure::Bytes, Measure::Millionths]) {
            *event = Event { name: measure.unit().into(), measure };
        }
        let mut pprof = Vec::new();
        crate::pprof::write(&profile, &mut pprof).unwrap();
        for back in [read("p.pb.gz", &pprof), read("p.otlp", &crate::otlp::encode(&profile))] {
            prop_assert_eq!(totals(&back, Detail::Labels), totals(&profile, Detail::Labels));
        }
    }
}

#[test]
fn fuzz_speedscope() {
    let seeds = [file("shop.speedscope.json"), EVENTED.into()];
    stacktap_fuzz::run("speedscope", &seeds, |bytes| {
        speedscope::read(bytes, &mut Builder::default()).is_ok()
    });
}

#[test]
fn fuzz_cpuprofile() {
    let seeds = [file("shop.cpuprofile")];
    stacktap_fuzz::run("cpuprofile", &seeds, |bytes| {
        cpuprofile::read(bytes, &mut Builder::default()).is_ok()
    });
}

#[test]
fn fuzz_perf_script() {
    let seeds = [file("perf-script.txt"), PERF_SCRIPT.into()];
    stacktap_fuzz::run("perf_script", &seeds, |bytes| {
        perf_script::read(bytes, &mut Builder::default()).is_ok()
    });
}
