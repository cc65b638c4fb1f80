//! Every HotSpot, against its own stack traces.

use std::collections::BTreeSet;

use stacktap_integration::workloads::{JAVA_ORACLE_FLAGS, compile, script};
use stacktap_integration::*;

const USUAL: &str = "openjdk-21";
/// The JVM would otherwise write to the machine's /tmp.
const PRIVATE: &str = "-XX:-UsePerfData";

fn tool(jdk: &str, name: &str) -> String {
    built(&format!("rig/{jdk}/bin/{name}"))
}

/// JDK 8 lies in the folder of its package, and the later ones beneath that.
pub fn in_home(jdk: &str, path: &str) -> String {
    built(&format!("rig/{jdk}/{}{path}", if jdk == "openjdk-8" { "" } else { "lib/jvm/" }))
}

pub fn compile_classes(jdk: &str, names: &[&str], folder: &str) {
    let sources = names.iter().map(|name| script(&format!("java/{name}.java")));
    run(command(&[&tool(jdk, "javac"), &format!("-J{PRIVATE}"), "-encoding", "UTF-8", "-d", folder])
        .args(sources));
}

fn build_workloads(jdk: &str) {
    compile_classes(jdk, &["Oracle", "Scenes", "Reuse"], ".");
    let include = in_home(jdk, "include");
    compile(
        "java/relay.c",
        "relay.so",
        &["-shared", "-fPIC", "-I", &include, "-I", &format!("{include}/linux")],
    );
}

fn record_oracle(jdk: &str, arguments: &[&str]) -> Recording {
    record(&[&[&*tool(jdk, "java")], JAVA_ORACLE_FLAGS, arguments].concat())
}

fn assert_scenes(jdk: &str, flags: &[&str]) {
    let library = std::fs::canonicalize("relay.so").unwrap();
    assert_scenes_agree(&record_oracle(jdk, &[flags, &["Scenes", library.to_str().unwrap()]].concat()));
}

pub fn assert_scenes_agree(recording: &Recording) {
    assert_stacks_agree(recording, true);
    assert_whole_and_named(&recording.samples, 200);
    assert!(!recording.log.contains(" WARN "), "{}", recording.log);

    let spinning = recording.samples.within("Oracle.spin");
    let line = |sample: &Sample| sample.frame("Oracle.spin").unwrap().line;
    // Beyond the last place that the compiler has recorded there is no line.
    let in_leaf = spinning.filter(|sample| sample.frames.last().unwrap().name == "Oracle.spin");
    in_leaf.assert_share(0.5, "a line in the leaf", |sample| line(sample) != 0);
    let with_line = spinning.filter(|sample| line(sample) != 0);
    with_line.assert_share(1.0, "the line being run", |sample| {
        let frame = sample.frame("Oracle.spin").unwrap();
        (frame.kind(), &*frame.file) == ("jvm", "Oracle.java") && (45..=54).contains(&frame.line)
    });
    let order =
        ["JavaMain", "Scenes.main", "Scenes.relay", "Java_Scenes_relay", "relay_call", "Scenes.callback"];
    spinning
        .within("Scenes.callback")
        .assert_share(0.99, "JNI in between", |sample| sample.passes_through(&order));
}

/// `javac` on the JDK's own collections, under `run`, which reads the process later than `record` does.
fn assert_compiler(jdk: &str) {
    let (sources, folder, flags) = match jdk {
        "openjdk-8" => ("src.zip", "java/util", "-XDignore.symbol.file"),
        _ => ("lib/src.zip", "java.base/java/util", "--patch-module java.base=java.base"),
    };
    shell(&format!("mkdir out; {} -J{PRIVATE} xf {} {folder}", tool(jdk, "jar"), in_home(jdk, sources)));
    let javac = format!("{} -J{PRIVATE} -nowarn {flags} -d out {folder}/*.java", tool(jdk, "javac"));
    let samples = Agent::profile("frequency: 499", || drop(shell(&javac))).samples.of("javac");
    assert_whole_and_named(&samples, 500);
    assert!(samples.within("com.sun.tools.javac.comp.Attr.attribTree").len() > 50);
}

fn assert_reuse(jdk: &str) {
    let samples = record(&[&tool(jdk, "java"), PRIVATE, "-Xbatch", "Reuse"]).samples;
    assert_no_old_names(&samples);
    assert_whole_and_named(&samples, 200);
}

fn assert_works(jdk: &str) {
    build_workloads(jdk);
    assert_scenes(jdk, &[]);
    assert_reuse(jdk);
    assert_compiler(jdk);
}

versions! {
    assert_works;
    #[ignore = "make test-all"] v8: "openjdk-8",
    #[ignore = "make test-all"] v11: "openjdk-11",
    #[ignore = "make test-all"] v17: "openjdk-17",
    v21: "openjdk-21",
    #[ignore = "make test-all"] v25: "openjdk-25",
}

#[test]
#[ignore = "make test-all"]
fn each_tier_and_collector() {
    isolated(|| {
        build_workloads(USUAL);
        assert_scenes(USUAL, &["-Xint"]);
        assert_scenes(USUAL, &["-XX:TieredStopAtLevel=1", "-XX:+UseG1GC"]);
        assert_scenes(USUAL, &["-XX:-TieredCompilation", "-XX:+UseZGC", "-Xmx256m"]);
        assert_scenes(
            USUAL,
            &["-XX:+PreserveFramePointer", "-XX:+DeoptimizeRandom", "-XX:+IgnoreUnrecognizedVMOptions"],
        );
    });
}

fn assert_virtual_threads(jdk: &str, flags: &[&str]) {
    compile_classes(jdk, &["Oracle", "Yielding"], ".");
    let recording = record_oracle(jdk, &[flags, &["-XX:+ShowCarrierFrames", "Yielding"]].concat());
    assert_virtual_threads_agree(&recording);
}

pub fn assert_virtual_threads_agree(recording: &Recording) {
    assert_stacks_agree(recording, true);
    // While frames are being copied to the heap or back, a stack may be marked. None may lack frames otherwise.
    let descending = recording.samples.within("Yielding.descend");
    descending.filter(Sample::is_whole).assert_share(
        1.0,
        "under the carrier, and each frame once",
        |sample| {
            let calls =
                ["java.util.concurrent.ForkJoinWorkerThread.run", "Yielding.outermost", "Yielding.descend"];
            let count = |name: &str| sample.frames.iter().filter(|frame| frame.name == name).count();
            sample.passes_through(&calls)
                && count("Yielding.outermost") == 1
                && count("Yielding.descend") <= 201
        },
    );
}

#[test]
fn a_virtual_thread_has_the_frames_that_it_has_left_on_the_heap() {
    // Half of all caches of this size span a multiple of 4 GiB, where a word with an empty low half lies in code.
    isolated(|| assert_virtual_threads(USUAL, &["-XX:ReservedCodeCacheSize=2g"]));
}

#[test]
#[ignore = "make test-all"]
fn virtual_threads_of_each_release_and_heap() {
    isolated(|| {
        assert_virtual_threads(USUAL, &["-Xint"]);
        assert_virtual_threads(USUAL, &["-XX:-UseCompressedOops", "-XX:+UseSerialGC"]);
        assert_virtual_threads("openjdk-25", &[]);
        assert_virtual_threads(
            "openjdk-25",
            &["-XX:+UseCompactObjectHeaders", "-Xmx8g", "-XX:TieredStopAtLevel=1"],
        );
    });
}

#[test]
fn a_running_jvm_is_named_from_its_first_sample_and_while_it_is_blocked() {
    isolated(|| {
        let mut service =
            Running::ready(&[&tool(USUAL, "java"), PRIVATE, &script("java/Orders.java"), "1500"]);
        let recorder = Recorder::start(&["-e", "cpu", "-e", "off_cpu", "-p", &service.pid().to_string()]);
        service.release();
        service.wait_for_output("done");
        service.wait_until_reading();
        recorder.0.signal(rustix::process::Signal::INT);
        let samples = recorder.finish().samples;
        assert_whole_and_named(&samples.of_event("cpu"), 100);
        let waits = samples.of_event("off_cpu").filter(|sample| {
            sample.is_whole() && sample.passes_through(&["Orders.main", "Orders.meetTest", "read"])
        });
        let lines: BTreeSet<_> =
            waits.iter().map(|sample| sample.frame("Orders.main").unwrap().line).collect();
        assert_eq!(lines.len(), 2, "one wait has ended, and one has not: {lines:?}");
    });
}
