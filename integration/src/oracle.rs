//! Compares script frames with the stacks that a workload's interpreter has printed itself.

use std::cell::RefCell;
use std::collections::BTreeSet;

use crate::workloads::script;
use crate::{Frame, Recorder, Recording, Running, Sample, Samples};

/// Records a Python or a Ruby that begins its program only once the recorder has attached to it.
pub fn record_held(words: &[&str]) -> Recording {
    let python = format!("PYTHONPATH={}", script("python/held"));
    let ruby = format!("RUBYOPT=-r{}", script("ruby/held.rb"));
    let mut workload = Running::ready(&[&["env", &python, &ruby], words].concat());
    let recorder = Recorder::attach(&mut workload);
    let printed = workload.finish();
    let Recording { samples, log } = recorder.finish();
    Recording { samples, log: log + &printed }
}

/// Before Ruby 3.4, Ruby's own names have no class. An Erlang function loses its module and its arity.
pub fn without_class(name: &str) -> String {
    if let Some((function, _)) = name.rsplit_once('/').filter(|(_, arity)| arity.parse::<u8>().is_ok()) {
        return function.rsplit(':').next().unwrap().into();
    }
    let (prefix, method) = name
        .rsplit_once(' ')
        .map_or((String::new(), name), |(prefix, method)| (format!("{prefix} "), method));
    prefix + method.rsplit(['#', '.']).next().unwrap()
}

/// The workload calls `spin` under each stack that it prints. Every one of those must have been
/// sampled, and 99% of the samples in `spin` must be whole and have one of them: names, files and lines.
#[track_caller]
pub fn assert_stacks_agree(recording: &Recording, oracle_has_classes: bool) {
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
        "{share:.4} agree; never sampled: {unseen:#?}; never printed: {:#?}; {:#?}",
        strangers.borrow(),
        Vec::from_iter(recording.log.lines().filter(|line| !line.starts_with("stack\t")))
    );
    println!("{:.2}% of {} samples in `spin` agree", 100.0 * share, samples.len());
}

/// The same, for an interpreter that does little else, and that was held until the agent had attached.
#[track_caller]
pub fn assert_agrees_with_oracle(recording: &Recording, oracle_has_classes: bool) {
    assert_stacks_agree(recording, oracle_has_classes);
    // A sample that lacks its script frames says so.
    recording.samples.assert_share(0.99, "whole", Sample::is_whole);
    let with_scripts = recording.samples.share(Sample::has_scripts);
    assert!(with_scripts > 0.9, "{with_scripts:.4} have script frames");
}

/// Of the samples in which a runtime runs generated code, or may have, 98% are whole and named.
#[track_caller]
pub fn assert_whole_and_named(samples: &Samples, least: usize) {
    let is_nameless = |frame: &Frame| {
        ["[anon]", "[unknown]", "[compiled code]"].iter().any(|mark| frame.name.starts_with(mark))
    };
    let in_code = samples.filter(|sample| {
        sample.has_scripts() || !sample.is_whole() || sample.frames.iter().any(|frame| is_nameless(frame))
    });
    let is_good =
        |sample: &Sample| sample.is_whole() && !sample.frames.iter().any(|frame| is_nameless(frame));
    println!("{:.2}% of {} samples are whole and named", 100.0 * in_code.share(is_good), in_code.len());
    assert!(in_code.len() >= least, "only {} samples in generated code", in_code.len());
    in_code.assert_share(0.98, "whole and named", is_good);
}

/// The workload runs `work<N>` only in the thread `job<N>`, and then drops its code for the next.
#[track_caller]
pub fn assert_no_old_names(samples: &Samples) {
    let number = |frame: &Frame| frame.name.rsplit_once("work")?.1.parse::<u32>().ok();
    let working = samples.filter(|sample| sample.frames.iter().any(|frame| number(frame).is_some()));
    let jobs: BTreeSet<_> = working.iter().map(|sample| sample.attribute("thread.name")).collect();
    assert!(jobs.len() >= 50, "only {jobs:?} were sampled");
    working.assert_share(1.0, "the names of its own job", |sample| {
        let mut numbers = sample.frames.iter().filter_map(|frame| number(frame));
        numbers.all(|number| sample.attribute("thread.name") == format!("job{number}"))
    });
}

/// The command of an interpreter: Debian's own, such as `ruby`, or one of the rig, such as `ruby-4.0`.
#[macro_export]
macro_rules! interpreter {
    ($name:expr) => {
        $name
            .split_once('-')
            .map_or($name.into(), |(language, _)| $crate::built(&format!("rig/{}/bin/{language}", $name)))
    };
}

/// One test for each runtime of the rig. With `alone:` before the check, they run [`alone`](crate::alone).
#[macro_export]
macro_rules! versions {
    ($host:ident: $check:expr; $($(#[$attribute:meta])? $test:ident: $name:literal,)+) => {
        $(#[test] $(#[$attribute])? fn $test() {
            $crate::$host(|| $check($name));
        })+
    };
    ($check:expr; $($tests:tt)+) => {
        $crate::versions! { isolated: $check; $($tests)+ }
    };
}
