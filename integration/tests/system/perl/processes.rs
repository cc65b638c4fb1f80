//! Code that is freed, workers that are forked, and processes that live for moments.

use std::collections::BTreeSet;

use stacktap_integration::workloads::script;
use stacktap_integration::*;

use super::{SYSTEM, from_rig};

fn assert_no_old_places(perl: &str) {
    let recording = record(&[perl, &script("perl/reuse.pl")]);
    let addresses =
        recording.log.lines().find_map(|line| line.strip_prefix("addresses ")?.parse::<u32>().ok());
    assert!(addresses.unwrap() < 30, "too few are used again: {addresses:?}");
    assert_no_old_names(&recording.samples);
    recording.samples.within("main::count").filter(Sample::is_whole).assert_share(
        1.0,
        "its own place",
        |sample| {
            let number: i64 = sample.attribute("thread.name").trim_start_matches("job").parse().unwrap();
            let own = sample.frame(&format!("Job{number:06}::work{number:06}"));
            own.is_some_and(|frame| frame.file == format!("file{number:06}") && frame.line == number % 7 + 2)
        },
    );
}

#[test]
fn a_reused_address_never_gives_an_old_name_file_or_line() {
    isolated(|| assert_no_old_places(SYSTEM));
}

versions! {
    |name| assert_no_old_places(&from_rig(name));
    #[ignore = "make test-all"] reused_addresses_in_5_44: "5.44",
    #[ignore = "make test-all"] reused_addresses_without_threads: "unthreaded",
}

#[test]
fn forked_workers_share_the_names_of_all_but_their_own_code() {
    alone(|| {
        let recording = Recorder::start(&["-F", "997", "--", SYSTEM, &script("perl/prefork.pl")]).finish();
        let frames = || recording.samples.iter().flat_map(|sample| sample.frames.iter());
        let unknown = frames().filter(|frame| frame.name == "[unknown]").count();
        let number = |frame: &Frame| frame.name.strip_prefix("main::step_")?.parse::<i64>().ok();
        let steps: Vec<_> = frames().filter_map(|frame| Some((number(frame)?, frame))).collect();
        assert!(
            steps.len() > 10_000 && unknown * 100 < steps.len(),
            "{unknown} unknown, {} named",
            steps.len()
        );
        for (number, frame) in steps {
            assert_eq!((&frame.file, frame.line), (&format!("app_{}", number / 200), number % 200 + 1));
        }
        // The names of one worker take less than half a MiB.
        assert!(recording.figure("script_name_bytes") < 1 << 20, "{}", recording.log);

        let addresses: Vec<_> = recording.log.lines().filter(|line| line.starts_with("address ")).collect();
        assert!(BTreeSet::from_iter(&addresses).len() < addresses.len(), "none is reused: {addresses:?}");
        let own = recording.samples.filter(|sample| sample.path().contains(";main::work"));
        own.assert_share(1.0, "its own code", |sample| {
            let number = sample.attribute("thread.name").trim_start_matches("job");
            sample.frame(&format!("main::work{number}")).is_some_and(|frame| frame.line.to_string() == number)
        });
    });
}

fn assert_short_lives_are_named(perl: &str) {
    let mut log = String::new();
    let start = || run(&mut command(&[perl, "-e", "require $ARGV[0]; probe(30)", &script("perl/oracle.pl")]));
    let samples =
        Agent::profile("frequency: 499", || log.extend((0..40).map(|_| start()))).samples.of("perl");
    samples.assert_share(0.98, "whole", Sample::is_whole);
    // Perl counts time in hundredths of a second, so a probe may be that much shorter.
    assert!(samples.within("spin").seconds() > 40.0 * 0.020 * 0.8);
    assert_stacks_agree(&Recording { samples, log }, true);
}

#[test]
fn processes_that_end_before_the_agent_looks_have_their_names() {
    alone(|| assert_short_lives_are_named(SYSTEM));
}

versions! {
    alone: |name| assert_short_lives_are_named(&from_rig(name));
    #[ignore = "make test-all"] short_lives_with_a_library: "5.44",
    #[ignore = "make test-all"] short_lives_without_threads: "unthreaded",
}
