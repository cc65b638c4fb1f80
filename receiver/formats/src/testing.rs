//! Random profiles, and plain forms to compare them in.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::{RngSeed, TestRunner};
use stacktap_model::*;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flat {
    pub process: String,
    pub thread: Option<String>,
    pub link: Option<Link>,
    /// Leaf first.
    pub lines: Vec<(String, u32)>,
    pub time: u64,
}

pub fn seeded() -> ProptestConfig {
    ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

pub fn flatten(profile: &Profile) -> Vec<Flat> {
    let flat = |sample: &Sample| Flat {
        process: profile.resources[sample.resource as usize].name.clone(),
        thread: sample.thread.map(|thread| profile.threads[thread as usize].name.clone()),
        link: profile.link(sample).copied(),
        lines: profile
            .lines(sample.stack)
            .map(|(_, line)| (line.function.name.to_string(), line.number))
            .collect(),
        time: sample.unix_nanos,
    };
    let mut samples: Vec<_> = profile.samples.iter().map(flat).collect();
    samples.sort();
    samples
}

/// Profiles of one event. Names come from a small alphabet, so that the tables hold equal entries.
pub fn cpu_profiles() -> impl Strategy<Value = Profile> {
    const NAME: &str = "[a; é]{1,2}";
    let line = (NAME, 0..2u32).prop_map(|(name, number)| Line { function: Function::named(name), number });
    let frame = (vec(line, 1..3), 0..2u64, any::<bool>()).prop_map(|(lines, address, has_mapping)| Frame {
        kind: FrameKind::Native,
        mapping: has_mapping
            .then(|| Arc::new(Mapping { file_name: "lib".into(), limit: 2, ..Mapping::default() })),
        address,
        lines: lines.into(),
    });
    let sample = (0..3u32, prop::option::of(0..3u32), 0..10u32, 0..5u32, 1000..2000u64).prop_map(
        |(resource, thread, stack, link, unix_nanos)| Sample {
            event: 0,
            value: 1,
            resource,
            thread,
            stack,
            link,
            unix_nanos,
        },
    );
    (vec(NAME, 3), vec(frame, 12), vec(vec(0..12u32, 1..4), 10), vec(sample, 1..60)).prop_map(
        |(names, frames, lists, samples)| {
            let mut stacks = Stacks::default();
            for list in lists {
                stacks.push(list);
            }
            let resource = |name: &String| Resource {
                name: name.clone(),
                attributes: vec![Attribute::text("process.executable.name", name)],
            };
            Profile {
                start_unix_nanos: 1000,
                duration_nanos: 1000,
                events: vec![Event::cpu(7)],
                resources: names.iter().map(resource).collect(),
                threads: names.into_iter().map(|name| Thread { id: 1, name }).collect(),
                frames,
                stacks,
                links: [(1, 1), (1, 2), (0, 3), (1, 1)]
                    .map(|(trace, span)| Link { trace_id: [trace; 16], span_id: [span; 8] })
                    .into(),
                samples,
            }
        },
    )
}

/// Three events of three measures, each with a sample. Times are whole microseconds, as the page keeps them.
pub fn mixed_profiles() -> impl Strategy<Value = Profile> {
    let name = || select(vec!["a", "b c", "größe", "</script>", "<!--", "\"'&"]);
    let line = (name(), select(vec!["", "x.c"]), 0..3u32).prop_map(|(name, file, number)| Line {
        function: Arc::new(Function { name: name.into(), file: file.into(), ..Function::default() }),
        number,
    });
    let kinds = ["native", "kernel", "go", "rust", "cpython", "ruby", "abort-marker", "jvm", "v8js"];
    let kinds = kinds.map(|name| FrameKind::named(name).unwrap());
    let frame = (select(kinds.to_vec()), vec(line, 1..3)).prop_map(|(kind, lines)| Frame {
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

/// One of [`mixed_profiles`], always the same.
pub fn example() -> Profile {
    mixed_profiles().new_tree(&mut TestRunner::new(seeded())).unwrap().current()
}

/// Gives functions a line of declaration, which only some formats keep.
pub fn with_start_lines(mut profile: Profile) -> Profile {
    for line in profile.frames.iter_mut().flat_map(|frame| &mut frame.lines) {
        Arc::make_mut(&mut line.function).start_line = 7 * line.number;
    }
    profile
}

/// How much of a profile a format keeps.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Detail {
    Names,
    Labels,
    All,
}

/// The sum of the values for each distinct sample, described in so much detail.
pub fn totals(profile: &Profile, detail: Detail) -> BTreeMap<String, u64> {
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

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(bytes).unwrap();
    gzip.finish().unwrap()
}

pub fn read(name: &str, bytes: &[u8]) -> Profile {
    crate::Recording::decode(name, bytes).unwrap().profile
}
