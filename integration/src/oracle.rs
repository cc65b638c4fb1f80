//! Compares script frames with the stacks that a workload's interpreter has printed itself.

use std::cell::RefCell;
use std::collections::BTreeSet;

use crate::{Frame, Recording, Sample};

/// Before Ruby 3.4, Ruby's own names have no class.
fn without_class(name: &str) -> String {
    let (prefix, method) = name
        .rsplit_once(' ')
        .map_or((String::new(), name), |(prefix, method)| (format!("{prefix} "), method));
    prefix + method.rsplit(['#', '.']).next().unwrap()
}

/// The workload calls `spin` under each stack that it prints. Every one of those must have been
/// sampled, and 99% of the samples in `spin` must be whole and have one of them: names, files and lines.
#[track_caller]
pub fn assert_agrees_with_oracle(recording: &Recording, oracle_has_classes: bool) {
    let printed: BTreeSet<_> =
        recording.log.lines().filter_map(|line| line.strip_prefix("stack\t")).collect();
    assert!(!printed.is_empty(), "{}", recording.log);
    let is_spin = |frame: &Frame| frame.is_script() && without_class(&frame.name) == "spin";
    let callers = |sample: &Sample| {
        let scripts =
            sample.frames.iter().filter(|frame| frame.is_script()).take_while(|frame| !is_spin(frame));
        let name =
            |frame: &Frame| if oracle_has_classes { frame.name.clone() } else { without_class(&frame.name) };
        scripts
            .map(|frame| format!("{}\t{}\t{}", name(frame), frame.file, frame.line))
            .collect::<Vec<_>>()
            .join("\t")
    };

    let (unseen, strangers) = (RefCell::new(printed.clone()), RefCell::new(BTreeSet::new()));
    let samples = recording.samples.filter(|sample| sample.frames.iter().any(|frame| is_spin(frame)));
    let agrees = |sample: &Sample| {
        let stack = callers(sample);
        unseen.borrow_mut().remove(&*stack);
        printed.contains(&*stack) || (strangers.borrow_mut().insert(format!("{stack:.900}")), false).1
    };
    let share = samples.share(agrees);
    let unseen: Vec<_> = unseen.take().into_iter().map(|stack| format!("{stack:.900}")).collect();
    assert!(
        share >= 0.99 && unseen.is_empty(),
        "{share:.4} agree; never sampled: {unseen:#?}; never printed: {:#?}",
        strangers.borrow()
    );

    // All of them, from the process's first: a sample that lacks its script frames says so.
    recording.samples.assert_share(0.99, "whole", Sample::is_whole);
    let with_scripts = recording.samples.share(Sample::has_scripts);
    assert!(with_scripts > 0.9, "{with_scripts:.4} have script frames");
    println!(
        "{} samples: {:.2}% whole, {:.2}% of those in `spin` agree",
        recording.samples.len(),
        100.0 * recording.samples.share(Sample::is_whole),
        100.0 * share
    );
}
