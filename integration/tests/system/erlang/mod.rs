//! Every BEAM, against its own stack traces.

mod guests;
mod hosts;
mod waits;

use std::collections::BTreeSet;

use stacktap_integration::workloads::{compile, script};
use stacktap_integration::*;

const USUAL: &str = "otp-27";
/// Few schedulers, which sleep as soon as they have no work.
const QUIET: &[&str] =
    &["-noshell", "+S", "2", "+SDio", "1", "+sbwt", "none", "+sbwtdcpu", "none", "+sbwtdio", "none"];

fn tool(otp: &str, name: &str) -> String {
    built(&format!("rig/{otp}/bin/{name}"))
}

/// Into the present folder, from which the BEAM loads them.
fn build_workloads(otp: &str) {
    shell(&format!("{} {}/*.erl", tool(otp, "erlc"), script("erlang")));
    let include = built(&format!("rig/{otp}/lib/erlang/usr/include"));
    compile("erlang/relay.c", "relay.so", &["-shared", "-fPIC", "-I", &include]);
}

/// `erl` is the words that start a BEAM. Its workload waits in `oracle:hold/0`.
fn start(erl: &[&str], module: &str, function: &str) -> Running {
    Running::ready(&[erl, QUIET, &["-s", module, function]].concat())
}

fn record_running(mut workload: Running) -> Recording {
    let recorder = Recorder::start(&["-F", "499", "-p", &workload.pid().to_string()]);
    workload.release();
    let printed = workload.finish();
    let Recording { samples, log } = recorder.finish();
    assert!(!log.contains(" WARN "), "{log}");
    Recording { samples, log: log + &printed }
}

fn scripts(sample: &Sample) -> Vec<&str> {
    sample.frames.iter().filter(|frame| frame.is_script()).map(|frame| &*frame.name).collect()
}

fn assert_scenes_agree(recording: &Recording) {
    let samples = &recording.samples;
    assert_stacks_agree(recording, true);
    assert_whole_and_named(samples, 500);
    samples.assert_share(0.99, "whole", Sample::is_whole);
    samples.filter(|sample| sample.has_scripts() && sample.is_whole()).assert_share(
        1.0,
        "under its thread",
        |sample| !sample.frames[0].is_script() && sample.frame("erts_schedule").is_none(),
    );

    let counting = samples.within("oracle:count/1");
    counting.assert_share(1.0, "the leaf's file and line", |sample| {
        let frame = sample.frame("oracle:count/1").unwrap();
        frame.kind() == "beam" && frame.file.ends_with("/oracle.erl") && (33..=34).contains(&frame.line)
    });
    for (scene, thread, order) in [
        ("scenes:in_bif/0", "sched", &["-in_bif/0-fun", "phash2_1"][..]),
        ("scenes:in_match/0", "sched", &["-in_match/0-fun", "db_prog_match"]),
        ("scenes:in_helper/0", "sched", &["-in_helper/0-fun", "scenes:compare/2", "eq"]),
        ("scenes:in_fragment/0", "sched", &["-in_fragment/0-fun", "scenes:look_up/2"]),
        ("scenes:in_collector/0", "sched", &["erts_garbage_collect"]),
        ("scenes:in_dirty_collector/0", "dcpu", &["erts_execute_dirty_system_task"]),
        ("scenes:in_kernel/0", "dio", &["-in_kernel/0-fun", "prim_file:read", "readv", "vfs_readv"]),
        ("scenes:in_nif/0", "sched", &["-in_nif/0-fun", "relay_burn"]),
        ("scenes:in_dirty_nif/0", "dcpu", &["-in_dirty_nif/0-fun", "relay_burn"]),
        ("scenes:in_io_nif/0", "dio", &["-in_io_nif/0-fun", "relay_burn"]),
    ] {
        let order = [&[scene, "oracle:spin/2", "oracle:until/2"], order].concat();
        // Releases name their threads `erts_dcpus_1` or `1_dirty_cpu_sch`.
        let is_its_thread =
            |sample: &Sample| sample.attribute("thread.name").replace("irty_", "").contains(thread);
        let spinning = samples.within(scene).within("oracle:spin/2");
        spinning.assert_share(0.5, scene, |sample| sample.passes_through(&order) && is_its_thread(sample));
    }
}

fn assert_no_stale_frames(erl: &[&str]) {
    assert_fresh_frames_are_clean(&record_running(start(erl, "fresh", "main")).samples);
}

fn assert_fresh_frames_are_clean(samples: &Samples) {
    let samples = samples.within("fresh:compare/2");
    assert!(samples.len() >= 100, "{} samples", samples.len());
    let callers = ["oracle:until/2", "fresh:'-main/0-fun-2-'/2", "fresh:rounds/3", "fresh:compare/2"];
    samples.assert_share(0.99, "whole", Sample::is_whole);
    samples.filter(Sample::is_whole).assert_share(1.0, "only the calls that are under way", |sample| {
        let names = scripts(sample);
        names.strip_suffix(&["fresh:keep/1"]).unwrap_or(&names).ends_with(&callers)
    });
}

fn assert_reuse(erl: &[&str]) {
    assert_no_name_outlives_its_module(record_running(start(erl, "reuse", "main")));
}

fn assert_no_name_outlives_its_module(Recording { samples, log }: Recording) {
    let addresses: Vec<_> = log.lines().filter(|line| line.starts_with("address\t")).collect();
    assert!(BTreeSet::from_iter(&addresses).len() < addresses.len() / 2, "{addresses:?}");
    let working = samples.within("guest:same/0");
    let job = |sample: &Sample| {
        let number = |name: &str| name.strip_prefix("host:job")?.strip_suffix("/0")?.parse::<i64>().ok();
        scripts(sample).into_iter().find_map(number).unwrap_or(0)
    };
    assert!(working.iter().map(job).collect::<BTreeSet<_>>().len() >= 50);
    working.assert_share(1.0, "the names and lines of its own job", |sample| {
        sample.frame(&format!("guest:work{}/0", job(sample))).is_some()
            && sample.frame("guest:same/0").unwrap().line == 100 * job(sample)
    });
    assert_whole_and_named(&samples, 200);
}

fn assert_runs(erl: &[&str]) {
    assert_scenes_agree(&record_running(start(erl, "scenes", "main")));
    assert_no_stale_frames(erl);
    assert_reuse(erl);
}

fn assert_works(otp: &str) {
    build_workloads(otp);
    assert_runs(&[&tool(otp, "erl")]);
}

versions! {
    assert_works;
    #[ignore = "make test-all"] v25: "otp-25",
    #[ignore = "make test-all"] v26: "otp-26",
    v27: "otp-27",
    #[ignore = "make test-all"] v28: "otp-28",
    #[ignore = "make test-all"] v29: "otp-29",
}

#[test]
#[ignore = "make test-all"]
fn frame_pointers_and_code_without_a_second_mapping() {
    isolated(|| {
        build_workloads(USUAL);
        assert_runs(&[&tool(USUAL, "erl"), "+JPperf", "fp"]);
    });
}

#[test]
#[ignore = "make test-all"]
fn elixir_has_the_names_that_it_prints() {
    isolated(|| {
        build_workloads("elixir");
        let path = format!("PATH={}:/usr/bin:/bin", built("rig/elixir/bin"));
        let words = ["env", &path, "LC_ALL=C.UTF-8", "elixir", "-pa", ".", &script("erlang/cart.exs")];
        let recording = record_running(Running::ready(&words));
        assert_stacks_agree(&recording, true);
        assert_whole_and_named(&recording.samples, 100);
        let order = ["Shop.Cart.total/1", "anonymous fn/1 in Shop.Cart.total/1", "Shop.Cart.price/1"];
        assert!(recording.samples.iter().any(|sample| sample.passes_through(&order)));
    });
}

/// The agent reads an executable's layout from this one, and so has it before the next has started.
fn start_idle(otp: &str) -> Running {
    Running::ready(&[&tool(otp, "erl"), "-noshell", "-eval", r#"io:format("ready~n")."#])
}

#[test]
fn a_beam_that_ends_at_once_is_named() {
    alone(|| {
        build_workloads(USUAL);
        let _first = start_idle(USUAL);
        let once = format!("{} {} -s orders brief", tool(USUAL, "erl"), QUIET.join(" "));
        // `run` reads a process later than `record` does.
        let turns = format!("for name in a b c d; do OTEL_SERVICE_NAME=$name {once}; done");
        let samples = Agent::profile("frequency: 499", || drop(shell(&turns))).samples.of("beam.smp");
        // Each has a copy of its stack, and how many of those fit in the ring depends on the agent's speed.
        let samples = samples.filter(|sample| sample.frame("[truncated: copy budget]").is_none());
        // While it boots, the BEAM has not yet mapped in the header of each module that it runs.
        assert_whole_and_named(&samples.within("orders:brief/0"), 50);
        assert!(samples.within("[truncated: erlang not attached]").is_empty());
        let counting = samples.filter(|sample| sample.passes_through(&["orders:brief/0", "oracle:count/1"]));
        let names: BTreeSet<_> = counting.iter().map(|sample| sample.attribute("service.name")).collect();
        assert_eq!(names, ["a", "b", "c", "d"].into());
    });
}

#[test]
#[ignore = "make test-all"]
fn a_beam_that_is_attached_to_as_it_boots_has_frames_on_each_kind_of_scheduler() {
    isolated(|| {
        let reads = r#"[file:read_file("/proc/self/maps") || _ <- lists:seq(1, 3000)], halt()."#;
        let samples = record(&[&tool(USUAL, "erl"), "-noshell", "-eval", reads]).samples;
        let is_attached = |sample: &Sample| sample.frame("[truncated: erlang not attached]").is_none();
        let reading = samples.within("read_file_nif").filter(is_attached);
        reading.assert_share(0.99, "whole", |sample| sample.is_whole() && sample.has_scripts());
    });
}

#[test]
#[ignore = "make test-all"]
fn an_unknown_version_has_native_frames_and_one_warning() {
    isolated(|| {
        let once =
            format!("{} -noshell -eval 'lists:sort(lists:seq(1, 3000000)), halt().'", tool("otp-24", "erl"));
        let recording = record(&["sh", "-c", &format!("{once} && {once}")]);
        let warning = "Erlang OTP 24 is not a version that stacktap knows";
        assert_eq!((recording.log.matches(warning).count(), recording.log.matches(" WARN ").count()), (1, 1));
        recording.samples.assert_share(1.0, "only native frames", |sample| !sample.has_scripts());
        assert!(recording.samples.within("erts_garbage_collect_nobump").len() > 10);
    });
}
