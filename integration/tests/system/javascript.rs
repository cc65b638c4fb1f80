//! Every Node.js, against its own stack traces.

use stacktap_integration::workloads::{compile, script};
use stacktap_integration::*;

const USUAL: &str = "nodejs-24";
const TYPESCRIPT: &str = "/usr/share/nodejs/typescript/lib/tsc.js";

fn node(name: &str) -> String {
    built(&format!("rig/{name}/bin/node"))
}

fn assert_scenes(name: &str, flags: &[&str]) {
    compile(
        "javascript/relay.c",
        "relay.node",
        &["-shared", "-fPIC", "-I", &built(&format!("rig/{name}/include/node"))],
    );
    let add_on = std::fs::canonicalize("relay.node").unwrap();
    let scenes = [&*script("javascript/scenes.js"), add_on.to_str().unwrap()];
    let recording = record(&[&[&*node(name)], flags, &scenes].concat());
    assert_scenes_agree(&recording);
    assert_builtins_are_named(&recording.samples);
}

pub fn assert_scenes_agree(recording: &Recording) {
    assert_stacks_agree(recording, true);
    assert_whole_and_named(&recording.samples, 200);
    assert!(!recording.log.contains(" WARN "), "{}", recording.log);

    let spinning = recording.samples.within("spin");
    spinning.assert_share(0.95, "the line being run", |sample| {
        let frame = sample.frame("spin").unwrap();
        frame.kind() == "v8js" && frame.file.ends_with("/oracle.js") && (17..=23).contains(&frame.line)
    });
    let order = ["uv_run", "main", "relay_call", "napi_call_function", "callback"];
    spinning
        .within("callback")
        .assert_share(0.99, "an add-on in between", |sample| sample.passes_through(&order));
}

pub fn assert_builtins_are_named(samples: &Samples) {
    let sorting = samples.within("spin").filter(|sample| {
        sample.passes_through(&["shop.price", "Builtins_ArrayPrototypeSort", "(anonymous)"])
    });
    assert!(!sorting.is_empty(), "no builtin in between");
}

/// The compiler translates itself, under `run`, which reads the process later than `record` does.
fn assert_compiler(name: &str) {
    let tsc = format!(
        "{} {TYPESCRIPT} --allowJs --noResolve --noLib --target es2020 --outDir out {TYPESCRIPT} || test -s out/tsc.js",
        node(name)
    );
    let samples = Agent::profile("frequency: 499", || drop(shell(&tsc))).samples.of("node");
    assert_whole_and_named(&samples, 500);
    let parsing = samples.within("parseSourceFile");
    assert!(parsing.len() > 20);
    let source = std::fs::read_to_string(TYPESCRIPT).unwrap();
    let first =
        1 + source.lines().position(|line| line.contains("function parseSourceFile(")).unwrap() as i64;
    parsing.assert_share(1.0, "a line of its own", |sample| {
        (first..first + 40).contains(&sample.frame("parseSourceFile").unwrap().line)
    });
}

pub fn build_webassembly(output: &str) {
    let flags = ["--target=wasm32", "-O1", "-Wall", "-Werror", "-nostdlib", "-Wl,--no-entry"];
    run(command(&["clang", "-o", output, &script("javascript/prices.c")]).args(flags));
}

pub fn assert_webassembly_is_named(samples: &Samples) {
    let serving = samples.within("serve");
    assert_whole_and_named(&serving, 100);
    for (leaf, calls) in [("price", "serve;total;price"), ("ask", "serve;total;discount;ask")] {
        samples.within(leaf).assert_share(0.99, calls, |sample| {
            let scripts = sample.frames.iter().filter(|frame| frame.is_script()).map(|frame| &*frame.name);
            scripts.collect::<Vec<_>>().join(";").ends_with(calls)
        });
    }
}

fn assert_webassembly(name: &str, flags: &[&str]) {
    build_webassembly("prices.wasm");
    let prices = [&*script("javascript/prices.js"), "prices.wasm", "500"];
    assert_webassembly_is_named(&record(&[&[&*node(name)], flags, &prices].concat()).samples);
}

/// New functions come faster here than they may be named, so many are `[unknown]`.
fn assert_each_of_many_functions_has_its_own_frame(name: &str) {
    let samples = record(&[&node(name), "--max-opt=0", &script("javascript/many.js")]).samples.within("spin");
    let callers = |sample: &Sample| {
        let scripts = sample.frames.iter().filter(|frame| frame.is_script() || frame.name == "[unknown]");
        Vec::from_iter(scripts.map(|frame| frame.name.clone()).take_while(|name| name != "spin"))
    };
    let deepest = samples.iter().map(|sample| callers(sample).len()).max().unwrap();
    assert!(deepest > 483, "{deepest}");
    samples.assert_share(1.0, "every frame", |sample| callers(sample).len() == deepest);
    samples.assert_share(1.0, "no name of a callee", |sample| {
        callers(sample).windows(2).all(|pair| pair[0] != pair[1] || !pair[0].starts_with('f'))
    });
}

fn assert_works(name: &str) {
    assert_scenes(name, &[]);
    assert_webassembly(name, &[]);
    let samples = record(&[&node(name), "--expose-gc", &script("javascript/reuse.js")]).samples;
    assert_no_old_names(&samples);
    assert_whole_and_named(&samples, 200);
    assert_each_of_many_functions_has_its_own_frame(name);
    assert_compiler(name);
}

versions! {
    alone: assert_works;
    #[ignore = "make test-all"] v20: "nodejs-20",
    #[ignore = "make test-all"] v22: "nodejs-22",
    v24: "nodejs-24",
    #[ignore = "make test-all"] v26: "nodejs-26",
}

#[test]
#[ignore = "make test-all"]
fn each_tier() {
    alone(|| {
        for name in ["nodejs-20", "nodejs-26"] {
            assert_scenes(name, &["--max-opt=0"]);
            assert_scenes(name, &["--max-opt=1", "--always-sparkplug"]);
        }
        assert_scenes(USUAL, &["--max-opt=2"]);
        assert_webassembly(USUAL, &["--liftoff-only"]);
        assert_webassembly("nodejs-20", &["--no-liftoff", "--no-wasm-generic-wrapper"]);
        assert_scenes(USUAL, &["--interpreted-frames-native-stack", "--max-opt=0"]);
    });
}

#[test]
#[ignore = "make test-all"]
fn an_unknown_version_has_native_frames_and_one_warning() {
    alone(|| {
        let once = format!("{} --expose-gc {}", node("nodejs-18"), script("javascript/reuse.js"));
        let recording = record(&["sh", "-c", &format!("{once} && {once}")]);
        let warning = "V8 10.2 is not a version that stacktap knows";
        assert_eq!(recording.log.matches(warning).count(), 1, "{}", recording.log);
        assert_eq!(recording.samples.share(Sample::has_scripts), 0.0);
        assert!(
            recording.samples.filter(|sample| sample.passes_through(&["node::Start", "[anon]"])).len() > 10
        );
    });
}

#[test]
fn a_running_node_is_named_from_its_first_sample_and_while_it_is_blocked() {
    alone(|| {
        let mut service = Running::ready(&[&node(USUAL), &script("javascript/orders.js"), "1500"]);
        let recorder = Recorder::start(&["-e", "cpu", "-e", "off_cpu", "-p", &service.pid().to_string()]);
        service.release();
        service.wait_for_output("done");
        service.wait_until_reading();
        recorder.0.signal(rustix::process::Signal::INT);
        let samples = recorder.finish().samples;
        assert_whole_and_named(&samples.of_event("cpu"), 100);
        assert!(!samples.within("[regular expression]").is_empty());
        let is_waiting = |sample: &Sample| {
            sample.is_whole() && sample.passes_through(&["uv_run", "serve", "meetTest", "read"])
        };
        assert!(samples.of_event("off_cpu").iter().any(is_waiting));
    });
}
