use proptest::prelude::*;
use stacktap_model::{Attribute, Frame, FrameKind, Merger, Profile, Sample, Value};

use super::{Chunk, ChunkReader, Effort, KEPT, decode};
use crate::testing::{self, Detail, totals};

/// With what only some formats keep, and with times in whole milliseconds.
fn profiles() -> impl Strategy<Value = Profile> {
    testing::mixed_profiles().prop_map(|profile| {
        let mut profile = testing::with_start_lines(profile);
        profile.samples.iter_mut().for_each(|sample| sample.unix_nanos *= 1000);
        profile.duration_nanos *= 1000;
        let tags = Value::List(vec!["1".into(), "latest".into()]);
        profile.resources[0].attributes.insert(1, Attribute::new("container.image.tags", tags));
        profile.resources[0].attributes.insert(1, Attribute::label("http.route", "/cart"));
        profile.samples[0].stack = profile.stacks.push([]);
        profile
    })
}

proptest! {
    #![proptest_config(testing::seeded())]

    #[test]
    fn merged_profiles_read_back(first in profiles(), second in profiles()) {
        let mut merger = Merger::new(KEPT);
        merger.add(&decode(&Chunk::of(&first).bytes).unwrap());
        merger.add(&second);
        let (chunk, mut both) = (Chunk::of_merged(merger, Effort::Thorough), first);
        both.append(second);
        prop_assert_eq!((chunk.span, chunk.samples), (both.span(), both.samples.len() as u64));
        prop_assert_eq!(totals(&decode(&chunk.bytes).unwrap(), Detail::All), totals(&both, Detail::All));
    }

    #[test]
    fn a_changed_byte_never_gives_other_samples(profile in profiles(), at: prop::sample::Index, change in 1..=255u8) {
        let mut bytes = Chunk::of(&profile).bytes;
        *at.get_mut(&mut bytes) ^= change;
        let read = decode(&bytes).ok().map(|read| totals(&read, Detail::All));
        prop_assert!(read.is_none_or(|read| read == totals(&profile, Detail::All)));
    }
}

#[test]
fn deep_stacks_come_in_parts() {
    let mut profile = Profile { frames: vec![Frame::named(FrameKind::Go, "f")], ..testing::example() };
    let sample = profile.samples[0];
    profile.stacks.clear();
    profile.samples =
        (0..1500).map(|depth| Sample { stack: profile.stacks.push(vec![0; depth]), ..sample }).collect();
    let mut reader = ChunkReader::open(&Chunk::of(&profile).bytes).unwrap();
    let (mut parts, mut depths) = (0, Vec::new());
    while let Some(part) = reader.next_part(|_, _, _| true).unwrap() {
        depths.extend(part.samples.iter().map(|sample| part.stacks.get(sample.stack).len()));
        parts += 1;
    }
    assert_eq!((parts, depths), (3, (0..1500).collect()));
}

#[test]
fn another_version_is_refused() {
    let mut bytes = Chunk::of(&testing::example()).bytes;
    bytes[0] = 2;
    assert!(decode(&bytes).unwrap_err().to_string().ends_with("it is not of version 1"));
}

#[test]
fn fuzz_chunk() {
    let seed = zstd::decode_all(&Chunk::of(&testing::example()).bytes[1..]).unwrap();
    stacktap_fuzz::run("chunk", &[seed], |bytes| {
        let Ok(mut reader) = ChunkReader::of_plain(bytes) else { return false };
        reader.next_part(|_, _, _| true).is_ok_and(|part| !totals(part.unwrap(), Detail::All).is_empty())
    });
}
