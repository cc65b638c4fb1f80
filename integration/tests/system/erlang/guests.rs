//! Debian's BEAM on arm64.

use stacktap_integration::workloads::script;
use stacktap_integration::*;

use super::{
    QUIET, assert_fresh_frames_are_clean, assert_no_name_outlives_its_module, assert_scenes_agree, scripts,
    tool,
};
use crate::guests::{SIGNING_CPU, arm64};

/// It waits in `oracle:hold/0` for a line on descriptor 3. Its PID is `$held`.
fn start_held(guest: &mut Guest, module: &str, function: &str) {
    guest.shell(&format!(
        "export ROOTDIR=/usr/lib/erlang BINDIR=$(echo /usr/lib/erlang/erts-*/bin) EMU=beam PROGNAME=erl; \
         rm -f /hold; mkfifo /hold; : >/printed; \
         PROBE_MILLISECONDS=200 $BINDIR/erlexec {} -s {module} {function} </hold >/printed & held=$!; exec 3>/hold; \
         while kill -0 $held && ! grep -q ready /printed; do sleep 0.1; done",
        QUIET.join(" ")
    ));
}

fn record_held(guest: &mut Guest, module: &str) -> Recording {
    start_held(guest, module, "main");
    let until =
        |lines| format!("while kill -0 $held && [ $(wc -l </printed) -lt {lines} ]; do sleep 0.2; done\n");
    let work = format!("echo >&3\n{}wait $held", String::from_iter((4..=22).step_by(3).map(until)));
    let Recording { samples, log } = guest.record_to_end("--no-dwarf -F 499 -p $held", &work);
    assert!(!log.contains(" WARN "), "{log}");
    Recording { samples, log: log + &guest.shell("cat /printed") }
}

fn assert_short_calls_have_their_callers(samples: &Samples) {
    let samples = samples.filter(|sample| sample.passes_through(&["links:'-main/0-fun-"]));
    samples.assert_share(0.99, "whole", Sample::is_whole);
    let calls = |sample: &Sample| {
        let below = scripts(sample).into_iter().skip_while(|name| !name.starts_with("links:'-main/0-fun-"));
        Vec::from_iter(below.skip(1).map(|name| if name.contains("-fun-") { "fun" } else { name })).join(" ")
    };
    let callees = ["local/1", "remote/1", "by_fun/1", "last/1", "middle/1", "middle/1 links:last/1"];
    let deepest = (callees.map(|callee| format!("links:{callee}")).into_iter().chain(["fun".into()]))
        .map(|callee| format!("links:rounds/1 links:outer/1 {callee}"));
    let deepest = Vec::from_iter(deepest);
    samples.assert_share(1.0, "only calls that the program makes", |sample| {
        deepest.iter().any(|stack| stack.starts_with(&calls(sample)))
    });
    for stack in deepest {
        assert!(samples.iter().any(|sample| calls(sample) == stack), "{stack} was never sampled");
    }
}

fn assert_a_blocked_nif_is_dumped(guest: &mut Guest) {
    start_held(guest, "orders", "serve");
    let dump = guest.shell(
        "echo >&3; while kill -0 $held && ! grep -q waiting /printed; do sleep 0.1; done; \
         ./stacktap dump --no-dwarf $held",
    );
    let places = ["relay_wait", "orders:await/0", "orders:serve/0"].map(|name| dump.find(name));
    assert!(places[0].is_some() && places.is_sorted() && !dump.contains("[truncated"), "{dump}");
}

/// `otp` is this machine's build of the same release, which compiles the workloads.
fn assert_works(machine: Machine, otp: &str, root: &str) {
    let include = built(&format!("rig/{otp}/lib/erlang/usr/include"));
    machine.compile("erlang/relay.c", "relay.so", &["-shared", "-fPIC", "-I", &include]);
    shell(&format!("{0} -o guest/app {1}/*.erl {1}/arm64/*.erl", tool(otp, "erlc"), script("erlang")));
    let guest = &mut machine.boot_exact_with(root);
    // A scene reads it for a span of user time. Emulated, random bytes would take minutes, and outweigh all others.
    guest.shell("mount --bind /dev/zero /dev/urandom");
    let [scenes, fresh, reuse, links] =
        ["scenes", "fresh", "reuse", "links"].map(|module| record_held(guest, module));
    assert_scenes_agree(&scenes);
    assert_fresh_frames_are_clean(&fresh.samples);
    assert_no_name_outlives_its_module(reuse);
    assert_short_calls_have_their_callers(&links.samples);
    assert_a_blocked_nif_is_dumped(guest);
}

#[test]
#[ignore = "make test-all"]
fn arm64_otp_27() {
    isolated(|| assert_works(arm64("linux-6.1-arm64", SIGNING_CPU), "otp-27", "arm64-otp-trixie"));
}

#[test]
#[ignore = "make test-all"]
fn arm64_otp_25_on_linux_5_10() {
    isolated(|| assert_works(arm64("linux-5.10-arm64", SIGNING_CPU), "otp-25", "arm64-otp-bookworm"));
}
