//! One leak and one busy allocator, in each language.

use std::collections::BTreeSet;

use stacktap_integration::workloads::{compile, script};
use stacktap_integration::*;

use super::{MB, assert_leak_is_found, assert_near, record_with, total_in};

fn record_both(command: &[&str]) -> Recording {
    record_with("heap alloc", command)
}

#[test]
fn c() {
    isolated(|| {
        compile("memory/leaks.c", "leaks", &[]);
        let recording = record_both(&["./leaks"]);
        assert_leak_is_found(&recording, ["leak", "churn"]);
        assert_near(total_in(&recording.samples, "inuse_objects", "leak"), 50_000.0, 0.03, "objects");

        let types = |path: &str| {
            run(&mut command(&[&built("rig/pprof"), "-raw", path])).lines().nth(5).unwrap().to_owned()
        };
        for format in ["pb.gz", "folded", "html", "speedscope.json"] {
            let path = format!("converted.{format}");
            run(&mut stacktap(&["report", "recording.otlp", "--type=heap", "-o", &path]));
            assert_eq!(
                report(&[&path])["total"],
                recording.samples.of_event("inuse_space").total(),
                "{format}"
            );
        }
        run(&mut stacktap(&["report", "recording.otlp", "-o", "all.pb.gz"]));
        let mut types = Vec::from_iter(types("all.pb.gz").split(' ').map(String::from));
        types.sort();
        assert_eq!(
            types,
            ["alloc_objects/count", "alloc_space/bytes", "inuse_objects/count", "inuse_space/bytes"]
        );
    });
}

#[test]
fn cpp_whose_destructors_free_the_leak() {
    isolated(|| {
        compile("memory/leaks.cc", "leaks", &[]);
        let recording = record_both(&["./leaks"]);
        assert_leak_is_found(&recording, ["leak()", "churn()"]);
        recording
            .samples
            .within("churn()")
            .assert_share(1.0, "the leaf", |sample| sample.path().ends_with(";churn();"));
    });
}

#[test]
fn rust() {
    isolated(|| {
        assert_leak_is_found(&record_both(&[&built("rig/leaks-rs")]), ["leaks::leak", "leaks::churn"])
    });
}

fn assert_python(name: &str) {
    let recording =
        record_both(&[&built(&format!("rig/{name}/bin/python")), "-S", &script("memory/leaks.py")]);
    assert_leak_is_found(&recording, ["leak", "churn"]);
    assert_near(
        total_in(&recording.samples, "inuse_objects", "leak"),
        58_000.0,
        0.1,
        "with the small objects",
    );
    assert!(!recording.log.contains("WARN"), "{}", recording.log);
}

versions! {
    assert_python;
    python_3_15: "python-3.15",
    #[ignore = "make test-all"] python_3_8: "python-3.8",
    #[ignore = "make test-all"] python_3_12: "python-3.12",
}

#[test]
fn a_python_that_keeps_its_own_allocator_runs_and_is_named() {
    isolated(|| {
        let work = "kept = [bytes(100_000) for _ in range(100)]; print('done')";
        let log = record_with("heap", &[&built("rig/python-3.14t/bin/python"), "-c", work]).log;
        assert!(
            log.contains("done")
                && log.contains("`heap` cannot see Python's")
                && log.contains("`resident` can"),
            "{log}"
        );
    });
}

#[test]
#[ignore = "make test-all"]
fn numpy_s_arrays() {
    isolated(|| {
        let Recording { samples, log } =
            record_with("heap", &[&built("rig/numerics/bin/python"), &script("memory/leaks.py"), "numpy"]);
        let arrays = samples.within("arrays").within("ones");
        assert_near(arrays.of_event("inuse_space").total() as f64, 200.0 * MB, 0.01, &log);
    });
}

fn assert_ruby(name: &str) {
    let ruby = built(&format!("rig/{name}/bin/ruby"));
    assert_leak_is_found(
        &record_both(&[&ruby, "--disable-gems", &script("memory/leaks.rb")]),
        ["Object#leak", "Object#churn"],
    );
}

versions! {
    assert_ruby;
    ruby_4_0: "ruby-4.0",
    #[ignore = "make test-all"] ruby_3_3: "ruby-3.3",
}

fn assert_go(name: &str) {
    let recording = record_both(&["env", "OWN_PROFILE=own.pb.gz", &built(&format!("rig/{name}"))]);
    assert_leak_is_found(&recording, ["main.leak", "main.churn"]);
    let path =
        |sample: &Sample| Vec::from_iter(sample.frames.iter().map(|frame| frame.name.clone())).join(";");
    let paths = BTreeSet::from_iter(recording.samples.within("main.piece").iter().map(path));
    assert_eq!(Vec::from_iter(paths), ["runtime.goexit;runtime.main;main.main;main.leak;main.piece"]);
    for (event, function) in [("heap", "main.leak"), ("heap_objects", "main.piece"), ("alloc", "main.churn")]
    {
        let [own, ours] = ["own.pb.gz", "recording.otlp"]
            .map(|file| report(&[file, "--type", event, "--match", function])["matched"].as_f64().unwrap());
        assert_near(ours, own, 0.001, &format!("{event} beside Go's own profile"));
    }
}

versions! {
    assert_go;
    go: "goleaks",
    #[ignore = "make test-all"] go_1_19: "goleaks-go1.19",
    #[ignore = "make test-all"] go_1_21: "goleaks-go1.21.13",
    #[ignore = "make test-all"] go_1_23: "goleaks-go1.23.12",
    #[ignore = "make test-all"] go_1_24: "goleaks-go1.24.9",
    #[ignore = "make test-all"] go_1_25: "goleaks-go1.25.3",
    #[ignore = "make test-all"] go_1_27: "goleaks-go1.27.5",
}

#[test]
fn a_go_program_with_its_profile_off_is_named_and_resident_sees_it() {
    isolated(|| {
        let Recording { samples, log } = record_with("heap resident", &[&built("rig/goleaks-unprofiled")]);
        assert!(log.contains("its heap profile is off") && log.contains("`resident` can"), "{log}");
        assert!(
            samples.of_event("inuse").is_empty() && total_in(&samples, "resident", "main.leak") > 50.0 * MB,
            "{log}"
        );
    });
}

fn assert_java(jdk: &str) {
    let tool = |name: &str| built(&format!("rig/{jdk}/bin/{name}"));
    run(&mut command(&[&tool("javac"), "-J-XX:-UsePerfData", "-d", ".", &script("memory/Allocates.java")]));
    std::fs::copy(script("memory/refills.jfc"), "refills.jfc").unwrap();
    let flight = "-XX:StartFlightRecording=filename=own.jfr,settings=./refills.jfc";
    // Java 8's first compiler refills buffers by itself, unseen by JFR too.
    let refills = if jdk == "openjdk-8" { "-XX:-FastTLABRefill" } else { "-XX:+UseTLAB" };
    let Recording { samples, log } =
        record_with("alloc", &[&tool("java"), "-XX:-UsePerfData", "-Xmx1g", refills, flight, "Allocates"]);
    let printed = run(&mut command(&[&tool("jfr"), "-J-XX:-UsePerfData", "print", "--json", "own.jfr"]));
    let events: serde_json::Value = serde_json::from_str(&printed).unwrap();
    for (method, truth) in [("leak", 200.0 * MB), ("churn", 2000.0 * MB)] {
        let events = events["recording"]["events"].as_array().unwrap().iter().map(|event| &event["values"]);
        let own = events.filter(|event| event["stackTrace"]["frames"][0]["method"]["name"] == method);
        let own: f64 =
            own.map(|event| event["tlabSize"].as_f64().or(event["allocationSize"].as_f64()).unwrap()).sum();
        let leaf = format!(";Allocates.main;Allocates.{method};");
        let ours = samples
            .of_event("alloc_space")
            .filter(|sample| sample.is_whole() && sample.path().ends_with(&leaf))
            .total() as f64;
        assert_near(ours, own, 0.02, &format!("{method} beside JFR: {log}"));
        assert_near(ours, truth, 0.1, method);
    }
}

versions! {
    assert_java;
    java_21: "openjdk-21",
    #[ignore = "make test-all"] java_8: "openjdk-8",
    #[ignore = "make test-all"] java_11: "openjdk-11",
    #[ignore = "make test-all"] java_17: "openjdk-17",
    #[ignore = "make test-all"] java_25: "openjdk-25",
}
