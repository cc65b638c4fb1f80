//! Perl, against what its `caller` says.

mod events;
mod guests;
mod order;
mod processes;

use stacktap_integration::survey::RealProgram;
use stacktap_integration::workloads::script;
use stacktap_integration::*;

const SYSTEM: &str = "/usr/bin/perl";

fn from_rig(name: &str) -> String {
    built(&format!("rig/perl-{name}/bin/perl"))
}

/// The command of another Debian's Perl, which has the system's path in a mount namespace of its own.
fn in_container(suite: &str) -> Vec<String> {
    let layers = format!("lowerdir={}:/usr", built(&format!("rig/perl-{suite}/usr")));
    let line = format!("mount -t overlay -o {layers} none /usr && exec {SYSTEM} \"$@\"");
    ["unshare", "--mount", "sh", "-c", &line, "sh"].map(String::from).into()
}

/// Records a Perl that goes on from `oracle.pl` only once the recorder has attached to it.
fn record_script(perl: &[&str], name: &str) -> Recording {
    record_held(&[&["HELD=1"], perl, &[&script(&format!("perl/{name}.pl"))]].concat())
}

fn assert_scenes_agree(recording: Recording) {
    assert_agrees_with_oracle(&recording, true);
    assert!(!recording.log.contains("WARN"), "{}", recording.log);
    // `caller` does not tell the innermost sub's own line.
    recording.samples.within("main::count").assert_share(0.99, "the line of the loop", |sample| {
        sample
            .frame("main::count")
            .is_some_and(|frame| frame.file.ends_with("/oracle.pl") && frame.line == 24)
    });
    for name in ["Shop::Cart::price", "Shop::Cart::größe", "Shop::Cart::価格", "lexical", "(require)"] {
        assert!(recording.samples.within(name).len() >= 10, "too few samples in {name}");
    }
}

fn assert_works(perl: &[&str]) {
    assert_scenes_agree(record_script(perl, "scenes"));
    order::assert_calls_are_in_order(perl);
}

#[test]
fn the_system_s_own() {
    isolated(|| assert_works(&[SYSTEM]));
}

versions! {
    |name| assert_works(&[&from_rig(name)]);
    #[ignore = "make test-all"] v5_30: "5.30",
    #[ignore = "make test-all"] v5_32_as_a_library: "5.32",
    #[ignore = "make test-all"] v5_44_as_a_library: "5.44",
}

versions! {
    |suite| assert_works(&Vec::from_iter(in_container(suite).iter().map(String::as_str)));
    #[ignore = "make test-all"] v5_32_in_a_container: "bullseye",
    #[ignore = "make test-all"] v5_40_in_a_container: "trixie",
}

#[test]
#[ignore = "make test-all"]
fn v5_40_without_threads() {
    isolated(|| assert_scenes_agree(record_script(&[&from_rig("unthreaded")], "scenes")));
}

#[test]
#[ignore = "make test-all"]
fn an_unknown_version_gives_native_frames_and_one_warning() {
    isolated(|| {
        let twice = format!("for turn in 1 2; do {} -e '1 for 1..2e7'; done", from_rig("5.26"));
        let recording = record(&["sh", "-c", &twice]);
        assert_eq!(recording.log.matches("Perl 5.26.2 is not a version").count(), 1, "{}", recording.log);
        assert_eq!(recording.log.matches("WARN").count(), 1, "{}", recording.log);
        recording.samples.assert_share(1.0, "only native frames", |sample| !sample.has_scripts());
        recording.samples.assert_share(0.99, "whole", Sample::is_whole);
    });
}

#[test]
#[ignore = "make test-all"]
fn exiftool() {
    alone(|| {
        let work = || drop(run(&mut RealProgram::named("exiftool").once()));
        let samples = Agent::profile("frequency: 499", work).samples.of("perl");
        assert_whole_and_named(&samples, 500);
        let running = samples.within("Perl_runops_standard");
        running.assert_share(0.99, "whole, with script frames", |sample| {
            sample.is_whole() && sample.has_scripts()
        });
        for name in ["Image::ExifTool::ExtractInfo", "Image::ExifTool::WriteInfo"] {
            running
                .within(name)
                .assert_share(0.99, name, |sample| sample.passes_through(&["perl_run", "(top level)", name]));
        }
    });
}
