//! Where Perl's frames stand among the native ones, and which stacks cannot have them all.

use stacktap_integration::workloads::{compile, script};
use stacktap_integration::*;

use super::{SYSTEM, from_rig, record_script};

/// For each scene of `mixed.pl`: its subs and its XS subs, from the top level to the scene's own.
const SCENES: [&str; 12] = [
    "relay_call called",
    "outer relay_call inner relay_trap (eval) trapped",
    "relay_evaluate (eval) evaluated",
    "relay_evaluate (eval) (eval) BEGIN compiled",
    "relay_repeat __ANON__ repeated",
    "relay_call relay_call relay_call through_xs",
    "relay_call relay_repeat __ANON__ repeated_through_xs",
    "relay_call catching relay_call after_eval",
    "comparing relay_call sorted",
    "relay_call sorted_in_c",
    "deferring relay_call deferred",
    "(eval) relay_call (eval) Guard::DESTROY destroyed",
];

fn calls(sample: &Sample) -> String {
    let frames = sample.frames.iter().filter(|frame| frame.is_script() || frame.name.starts_with("relay_"));
    Vec::from_iter(frames.map(|frame| frame.name.trim_start_matches("main::"))).join(" ")
}

pub fn assert_calls_are_in_order(perl: &[&str]) {
    // Its headers may be in a container. An old release may want a header that the C library no longer has.
    run(&mut command(
        &[perl, &["-MConfig", "-e", "exec qw(cp -rL), qq($Config{archlibexp}/CORE), '.'"]].concat(),
    ));
    shell("touch CORE/xlocale.h");
    compile(
        "perl/relay.c",
        "relay.so",
        &["-isystem", "CORE", "-D_GNU_SOURCE", "-D_REENTRANT", "-shared", "-fPIC"],
    );
    assert_scenes_are_in_order(record_script(perl, "mixed"));
}

pub fn assert_scenes_are_in_order(recording: Recording) {
    assert_agrees_with_oracle(&recording, true);
    let in_kernel = recording.samples.within("spin").within("vfs_read");
    for scene in SCENES {
        let own = in_kernel.within(&format!("main::{}", scene.rsplit(' ').next().unwrap()));
        assert!(own.len() >= 5, "too few samples in {scene}");
        own.assert_share(1.0, scene, |sample| {
            // Where there is a `defer`, it comes from a string.
            calls(sample).replace("(eval) deferring", "deferring")
                == format!("(top level) {scene} draw probe spin __ANON__")
                && sample.passes_through(&[
                    "__libc_start_main",
                    "(top level)",
                    "spin",
                    "entry_SYSCALL_64",
                    "vfs_read",
                ])
        });
    }
    recording.samples.within("between_calls").assert_share(1.0, "the block is not running", |sample| {
        sample.is_whole() && calls(sample).replace("relay_call ", "") == "(top level) relay_repeat"
    });
}

#[test]
fn a_stack_beyond_the_limit_is_marked_and_keeps_its_native_frames() {
    isolated(|| {
        let code = "require $ARGV[0]; sub deep { $_[0] ? deep($_[0] - 1) : probe(300) } deep(1500)";
        let samples = record_held(&["HELD=1", SYSTEM, "-e", code, &script("perl/oracle.pl")]).samples;
        samples.within("spin").assert_share(0.99, "marked", |sample| {
            sample.frames[0].name == "[truncated: perl too deep]"
                && sample.frame("__libc_start_main").is_some()
                && sample.frames.iter().filter(|frame| frame.is_script()).count() >= 1020
        });
    });
}

/// While one `use` runs another, an older `caller` gives the inner file for the frames that compile the outer.
fn assert_compilations_have_true_places(perl: &str, has_all: bool) {
    shell("printf '\\nuse Inner; 1' >Outer.pm; printf '\\n\\n::probe(200); 1' >Inner.pm");
    let code = format!("BEGIN {{ require '{}' }}\nuse Outer", script("perl/oracle.pl"));
    let samples = record_held(&["HELD=1", perl, "-I.", "-e", &code]).samples;
    let [first, second] = if has_all { ["-e:2", "Outer.pm:2"] } else { [":0"; 2] };
    let expected = format!(
        "(top level) {first}, (eval) {first}, main::BEGIN -e:2, \
         (require) {second}, (eval) {second}, main::BEGIN Outer.pm:2, (require) Inner.pm:3"
    );
    samples.within("spin").assert_share(1.0, &expected, |sample| {
        let scripts = sample.frames.iter().filter(|frame| frame.is_script());
        let places =
            Vec::from_iter(scripts.map(|frame| format!("{} {}:{}", frame.name, frame.file, frame.line)));
        sample.is_whole() && places.join(", ").starts_with(&expected)
    });
}

#[test]
fn nested_compilations_have_their_places() {
    isolated(|| assert_compilations_have_true_places(SYSTEM, true));
}

#[test]
#[ignore = "make test-all"]
fn a_compilation_that_5_32_has_put_aside_has_no_place() {
    isolated(|| assert_compilations_have_true_places(&from_rig("5.32"), false));
}

#[test]
#[ignore = "make test-all"]
fn a_sub_that_is_being_entered_or_left_has_its_own_file() {
    isolated(|| {
        let mut perl = Running::ready(&["env", "HELD=1", SYSTEM, &script("perl/calls.pl"), "3000"]);
        let recorder = Recorder::start(&["-F", "1999", "-p", &perl.pid().to_string()]);
        perl.release();
        perl.finish();
        recorder.finish().samples.within("main::all").assert_share(
            0.99,
            "whole, with true files",
            |sample| {
                let frames = sample.frames.iter().skip_while(|frame| frame.name != "main::all");
                let mut subs =
                    frames.filter_map(|frame| Some((frame.name.strip_prefix("main::")?, &frame.file)));
                sample.is_whole() && subs.all(|(name, file)| name == file)
            },
        );
    });
}
