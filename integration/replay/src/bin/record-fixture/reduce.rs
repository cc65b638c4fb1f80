//! Makes a fixture small, and free of anything from the machine that recorded it.

use std::collections::BinaryHeap;
use std::ops::Range;

use memchr::memmem;
use stacktap_replay::{Fixture, Manifest, Sparse, scenarios};

/// Shorter runs are kept as they are. Longer ones are tables that were searched, and copies of stacks.
const LEAST_RUN_BYTES: u64 = 6 << 10;
const LEAST_PART_BYTES: u64 = 384;
const MAX_TRIALS: usize = 2000;

/// A runtime may have the folder that it was installed in among its constants.
pub fn remove_traces_of_machine(sources: &mut [Sparse]) {
    let folder = stacktap_integration::repository().canonicalize().unwrap();
    let rig = folder.join("target/rig").canonicalize().unwrap();
    let host_name = rustix::system::uname().nodename().to_str().unwrap().to_owned();
    let traces = [rig.display().to_string(), folder.display().to_string(), host_name];
    // A shorter name is found everywhere, and says nothing.
    for trace in traces.iter().filter(|trace| trace.len() >= 6) {
        for source in sources.iter_mut() {
            let places = source.runs().flat_map(|(run, bytes)| {
                memmem::find_iter(bytes, trace).map(move |at| run.start + at as u64)
            });
            for place in places.collect::<Vec<_>>() {
                source.blank(place..place + trace.len() as u64);
            }
        }
    }
}

/// Puts zeros in place of the parts of long runs without which the stacks are the same. The largest parts are
/// tried first, and one that matters is tried again in halves.
pub fn blank_what_does_not_matter(manifest: &Manifest, sources: &mut [Sparse], stacks: &str) {
    let part = |source: usize, Range { start, end }: Range<u64>| (end - start, source, start);
    let runs = sources
        .iter()
        .enumerate()
        .flat_map(|(index, source)| source.runs().map(move |(run, _)| part(index, run)));
    let mut parts: BinaryHeap<_> = runs.filter(|&(length, ..)| length >= LEAST_RUN_BYTES).collect();
    for _ in 0..MAX_TRIALS {
        let Some((length, index, start)) = parts.pop() else { break };
        let before = sources[index].clone();
        sources[index].blank(start..start + length);
        let outcome = scenarios::all(&Fixture::new(manifest.clone(), sources));
        if !outcome.is_ok_and(|found| scenarios::text_of(&found) == stacks) {
            sources[index] = before;
            let middle = start + length / 2;
            let halves = [start..middle, middle..start + length].map(|half| part(index, half));
            parts.extend(halves.into_iter().filter(|&(length, ..)| length >= LEAST_PART_BYTES));
        }
    }
}
