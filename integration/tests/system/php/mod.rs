//! Every PHP, against its own stack traces.

mod events;
mod guests;
mod servers;

use std::fs;

use stacktap_integration::workloads::{compile, script};
use stacktap_integration::*;

/// Debian 12's, which is stripped.
const MAIN: &str = "php-8.2";

/// Without the machine's own settings.
fn php(name: &str) -> Vec<String> {
    vec![built(&format!("rig/{name}/bin/php")), "-n".into()]
}

/// `jit` is `tracing`, `function` or `off`.
fn opcache(name: &str, jit: &str) -> Vec<String> {
    let extension = (name < "php-8.5").then(|| "-dzend_extension=opcache".into());
    let settings = ["enable_cli=1", "file_update_protection=0", "jit_buffer_size=16M", &format!("jit={jit}")];
    extension.into_iter().chain(settings.map(|setting| format!("-dopcache.{setting}"))).collect()
}

fn workload(name: &str) -> String {
    script(&format!("php/{name}.php"))
}

fn strings(words: &[String]) -> Vec<&str> {
    words.iter().map(String::as_str).collect()
}

/// Records a workload that begins only once the recorder has attached to it.
fn record_held(flags: &[&str], php: &[String], arguments: &[&str]) -> Recording {
    let hold = format!("-dauto_prepend_file={}", workload("held"));
    let mut process = Running::ready(&[&strings(php), &[&*hold][..], arguments].concat());
    let recorder = Recorder::start(&[flags, &["-p", &process.pid().to_string()]].concat());
    process.release();
    let printed = process.finish();
    let Recording { samples, log } = recorder.finish();
    Recording { samples, log: log + &printed }
}

fn assert_scenes_agree(recording: &Recording, has_fibers: bool) {
    assert_agrees_with_oracle(recording, true);
    assert!(!recording.log.contains("WARN"), "{}", recording.log);
    let samples = &recording.samples;
    let names = [
        "Shop\\Basket::price",
        "Shop\\Cart::__call",
        "Shop\\Cart::größe",
        "Shop\\middle",
        "usort",
        "require",
    ];
    for name in names.into_iter().chain(has_fibers.then_some("Fiber::resume")) {
        assert!(samples.within(name).len() >= 10, "too few samples in {name}");
    }
}

fn assert_scenes(name: &str, flags: &[String]) -> Samples {
    let recording =
        record_held(&["--interpreter-frames"], &[&php(name), flags].concat(), &[&workload("scenes")]);
    assert_scenes_agree(&recording, name >= "php-8.1");
    let samples = recording.samples;
    samples.within("preg_match_all").assert_share(0.5, "in a compiled expression", |sample| {
        sample.is_whole() && sample.frame("[regular expression]").is_some()
    });
    // The second destructor runs under the call of the eval loop that was made for it, and not under the callback's.
    samples.within("Shop\\Receipt::__destruct").assert_share(0.99, "after its caller", |sample| {
        sample.passes_through(&["zend_objects_destroy_object", "execute_ex", "Shop\\Receipt::__destruct"])
    });
    samples
}

fn assert_scenes_with_jit(name: &str, jit: &str) {
    let samples = assert_scenes(name, &opcache(name, jit));
    samples.within("count_up").assert_share(0.9, "compiled code runs", |sample| {
        sample.is_whole() && sample.passes_through(&["execute_ex", "[jit]", "count_up"])
    });
    samples.within("Shop\\shuffle_types").assert_share(0.98, "whole in the JIT's stubs", Sample::is_whole);
}

/// The line of a leaf is in a register.
fn assert_lines_of_leaves(name: &str) {
    let samples = record_held(&[], &php(name), &[&workload("lines")]).samples.within("loops");
    let is_at = |line| move |sample: &Sample| sample.frame("loops").unwrap().line == line;
    samples.assert_share(0.1, "in the first loop", is_at(8));
    samples.assert_share(0.6, "in the second loop", is_at(9));
    samples.assert_share(0.99, "in either", |sample| is_at(8)(sample) || is_at(9)(sample));
}

/// No moment of a call, a return or a switch gives a function another caller than its own.
fn assert_whole_in_transitions(name: &str, flags: &[String]) {
    let samples = record_held(&["-F", "1999"], &[&php(name), flags].concat(), &[&workload("churn")]).samples;
    samples.within("spin").assert_share(0.99, "whole", Sample::is_whole);
    samples.filter(Sample::is_whole).within("spin").assert_share(1.0, "called by their callers", |sample| {
        let is_own =
            |name: &&str| name.len() <= 4 && name.bytes().all(|letter| (b'a'..=b'g').contains(&letter));
        let names =
            sample.frames.iter().filter(|frame| frame.is_script()).map(|frame| &*frame.name).filter(is_own);
        // A destructor runs after the function that has made its object has returned.
        names.zip(1..).all(|(name, depth)| name.len() == depth || (name, depth) == ("def", 2))
            && sample.passes_through(&["{main}", "spin"])
    });
}

fn assert_works(name: &str) {
    assert_scenes(name, &[]);
    assert_scenes(name, &opcache(name, "off"));
    assert_lines_of_leaves(name);
    assert_whole_in_transitions(name, &[]);
    events::assert_order_down_to_the_kernel(&php(name));
    for jit in ["tracing", "function"].into_iter().filter(|_| name >= "php-8.0") {
        assert_scenes_with_jit(name, jit);
        assert_whole_in_transitions(name, &opcache(name, jit));
    }
}

#[test]
fn every_way_to_run_code() {
    isolated(|| drop(assert_scenes(MAIN, &[])));
}

#[test]
fn every_way_to_run_code_with_the_jit() {
    isolated(|| assert_scenes_with_jit(MAIN, "tracing"));
}

#[test]
fn a_leaf_has_the_line_that_it_runs() {
    isolated(|| assert_lines_of_leaves(MAIN));
}

versions! {
    assert_works;
    #[ignore = "make test-all"] v7_4: "php-7.4",
    #[ignore = "make test-all"] v8_0: "php-8.0",
    #[ignore = "make test-all"] v8_1: "php-8.1",
    #[ignore = "make test-all"] v8_2: "php-8.2",
    #[ignore = "make test-all"] v8_4: "php-8.4",
    #[ignore = "make test-all"] v8_5: "php-8.5",
}

#[test]
fn a_library_s_thread_does_not_get_the_frames_of_the_one_that_runs_php() {
    isolated(|| {
        compile("php/helper.c", "helper.so", &["-shared", "-fPIC", "-pthread"]);
        let rig = built(&format!("rig/{MAIN}/usr"));
        let libraries = format!("LD_LIBRARY_PATH={rig}/lib/x86_64-linux-gnu");
        let php = ["env", "LD_PRELOAD=./helper.so", &libraries, &format!("{rig}/bin/php8.2"), "-n"]
            .map(String::from);
        let code = format!(
            "<?php require '{}'; probe(null, 400); (new Fiber(fn () => probe(null, 400)))->start();",
            workload("oracle")
        );
        fs::write("busy.php", code).unwrap();
        let recording = record_held(&[], &php, &["busy.php"]);
        assert_stacks_agree(&recording, true);
        recording
            .samples
            .within("help")
            .assert_share(1.0, "only native frames", |sample| !sample.has_scripts());
    });
}

#[test]
fn processes_that_end_before_the_agent_looks_have_their_names() {
    alone(|| {
        let code = format!("require '{}'; probe(null, 40);", workload("oracle"));
        let start = || run(command(&strings(&php(MAIN))).args(["-r", &code]));
        let recording = Agent::profile("frequency: 499", || (0..30).for_each(|_| drop(start())));
        let samples = recording.samples.of("php8.2");
        samples.assert_share(0.95, "whole", Sample::is_whole);
        let named = samples.filter(|sample| sample.passes_through(&["{main}", "probe", "spin"])).seconds();
        assert!(named > 30.0 * 0.040 * 0.8, "{named} s");
    });
}

#[test]
fn in_a_mount_namespace_with_a_root_of_its_own() {
    isolated(|| {
        let (rig, app) = (built(&format!("rig/{MAIN}")), script("php"));
        let enter = format!(
            "mkdir root; mount -t tmpfs none root; cd root; mkdir -p usr opt app old; mount --rbind /usr usr; \
             mount --bind {rig} opt; mount --bind {app} app; cp -d /bin /lib /lib64 .; pivot_root . old; exec \"$@\""
        );
        let words = ["unshare", "--mount", "sh", "-ec", &enter, "sh", "/opt/bin/php", "-n"];
        let code = "require '/app/held.php'; require '/app/oracle.php'; probe(null, 500);";
        let mut process = Running::ready(&[&words[..], &["-r", code]].concat());
        let recorder = Recorder::attach(&mut process);
        let log = process.finish();
        assert_agrees_with_oracle(&Recording { log, ..recorder.finish() }, true);
    });
}

#[test]
fn an_unknown_version_gives_native_frames_and_one_warning() {
    isolated(|| {
        let rig = built(&format!("rig/{MAIN}"));
        shell(&format!(
            "sed 's|X-Powered-By: PHP/8.2|X-Powered-By: PHP/9.9|' {rig}/usr/bin/php8.2 >php; chmod +x php"
        ));
        fs::write("busy.php", format!("<?php require '{}'; probe(null, 300);", workload("oracle"))).unwrap();
        let twice = format!(
            "export LD_LIBRARY_PATH={rig}/usr/lib/x86_64-linux-gnu; ./php -n busy.php; ./php -n busy.php"
        );
        let Recording { samples, log } = record(&["sh", "-c", &twice]);
        let warnings = Vec::from_iter(log.lines().filter(|line| line.contains("WARN")));
        assert!(
            matches!(warnings[..], [one] if one.contains("PHP 9.9.") && one.contains("not a version")),
            "{log}"
        );
        samples.assert_share(1.0, "only native frames", |sample| !sample.has_scripts());
        samples.within("execute_ex").assert_share(0.99, "whole", Sample::is_whole);
    });
}
