//! Every HotSpot, against its own stack traces.

use std::collections::BTreeSet;

use stacktap_integration::workloads::{compile, script};
use stacktap_integration::*;

const USUAL: &str = "openjdk-21";
/// The JVM would otherwise write to the machine's /tmp.
const PRIVATE: &str = "-XX:-UsePerfData";

fn tool(jdk: &str, name: &str) -> String {
    built(&format!("rig/{jdk}/bin/{name}"))
}

fn build_workloads(jdk: &str) {
    let sources = ["Oracle", "Scenes", "Reuse"].map(|name| script(&format!("java/{name}.java")));
    run(command(&[&tool(jdk, "javac"), &format!("-J{PRIVATE}"), "-encoding", "UTF-8", "-d", "."])
        .args(sources));
    let include = built(&format!("rig/{jdk}/lib/jvm/include"));
    compile(
        "java/relay.c",
        "relay.so",
        &["-shared", "-fPIC", "-I", &include, "-I", &format!("{include}/linux")],
    );
}

fn assert_scenes(jdk: &str, flags: &[&str]) -> Samples {
    let library = std::fs::canonicalize("relay.so").unwrap();
    // Where `spin` is inlined, the JVM records too little to say which instructions are its own.
    let java = [
        &*tool(jdk, "java"),
        PRIVATE,
        "-XX:CompileCommand=quiet",
        "-XX:CompileCommand=dontinline,Oracle.spin",
        "-XX:CompileCommand=dontinline,Oracle.endRound",
    ];
    let recording = record(&[&java[..], flags, &["Scenes", library.to_str().unwrap()]].concat());
    assert_stacks_agree(&recording, true);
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
        (frame.kind(), &*frame.file) == ("jvm", "Oracle.java") && (43..=52).contains(&frame.line)
    });
    let order =
        ["JavaMain", "Scenes.main", "Scenes.relay", "Java_Scenes_relay", "relay_call", "Scenes.callback"];
    spinning
        .within("Scenes.callback")
        .assert_share(0.99, "JNI in between", |sample| sample.passes_through(&order));
    recording.samples
}

/// `javac` on the JDK's own collections, under `run`, which reads the process later than `record` does.
fn assert_compiler(jdk: &str) {
    let (jar, sources) = (tool(jdk, "jar"), built(&format!("rig/{jdk}/lib/jvm/lib/src.zip")));
    shell(&format!("{jar} -J{PRIVATE} xf {sources} java.base/java/util"));
    let javac = format!(
        "{} -J{PRIVATE} -nowarn --patch-module java.base=java.base -d out java.base/java/util/*.java",
        tool(jdk, "javac")
    );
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

#[test]
#[ignore = "make test-all"]
fn an_unknown_version_has_native_frames_and_one_warning() {
    isolated(|| {
        let javac = format!("{} -J{PRIVATE} -d . {}", tool("openjdk-8", "javac"), script("java/Orders.java"));
        let recording = record(&["sh", "-c", &format!("{javac} && {javac}")]);
        let warning = "Java 8 or older is not a version that stacktap knows";
        assert_eq!(recording.log.matches(warning).count(), 1, "{}", recording.log);
        assert_eq!(recording.samples.share(Sample::has_scripts), 0.0);
        assert!(recording.samples.within("JavaMain").len() > 10);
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
