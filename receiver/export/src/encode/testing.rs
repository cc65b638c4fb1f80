//! Random profiles, and a plain form to compare them in.

use std::sync::Arc;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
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

/// Names come from a small alphabet, so that the tables hold equal entries.
pub fn profiles() -> impl Strategy<Value = Profile> {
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
