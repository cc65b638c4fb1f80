//! An opt-out holds while the source that knows it is silent, slow or unusable.

mod docker;
mod kubernetes;

use std::io::{self, Read, Write};
use std::thread;

use stacktap_integration::workloads::spin_with_leaf;
use stacktap_integration::*;

/// A busy process in no container. It shows that intervals go by.
fn start_plain() -> Running {
    spin_with_leaf("outside", "plain", &[]);
    Running::start(&mut command(&["./plain", "600000"]))
}

fn spin_in(cgroups: &Cgroups, path: &str) -> Running {
    Running::start(&mut cgroups.command(path, &["./plain", "600000"]))
}

fn of_container(samples: &Samples, id: &str) -> Samples {
    samples.with("container.id", id)
}

fn wait_for_more(collector: &Collector, id: &str) {
    let count = || of_container(&collector.samples(), id).len();
    let before = count();
    wait_until(&format!("more samples of `{id}` arrive"), || count() > before + 20);
}

fn let_intervals_pass(collector: &Collector) {
    let before = collector.requests().len();
    wait_until("three more batches arrive", || collector.requests().len() >= before + 3);
}

#[track_caller]
fn assert_none_of(samples: &Samples, ids: &[&str]) {
    ids.iter().for_each(|id| assert_eq!(of_container(samples, id).len(), 0, "samples of {id}"));
}

/// Stops both, and checks that every sample has arrived or is counted, across reloads too.
fn finish(agent: Agent, collector: Collector) -> Recording {
    let recording = Recording { log: agent.stop(), samples: collector.finish() };
    let left_out = ["excluded", "dropped_undecided", "dropped_overlap"].map(|name| recording.figure(name));
    let arrived = recording.samples.len() as u64;
    assert_eq!(recording.figure("taken"), arrived + left_out.iter().sum::<u64>(), "{}", recording.log);
    assert_eq!(recording.figure("reported"), arrived, "{}", recording.log);
    recording
}

/// Each is a stream's reading and its writing end.
fn relay(
    one: (impl Read + Send + 'static, impl Write + Send + 'static),
    other: (impl Read + Send + 'static, impl Write + Send + 'static),
) {
    let ((mut from_one, mut to_one), (mut from_other, mut to_other)) = (one, other);
    thread::spawn(move || io::copy(&mut from_one, &mut to_other));
    thread::spawn(move || io::copy(&mut from_other, &mut to_one));
}
