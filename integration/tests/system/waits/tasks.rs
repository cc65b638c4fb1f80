//! `await`, against the times that the programs measure themselves.

use stacktap_integration::workloads::script;
use stacktap_integration::*;

use super::{assert_within_a_tenth, record_for};

const UVLOOP_ROOT: &str = "run.<locals>.wrapper";

/// Both calls have the time that the program reports, and these script frames before them.
#[track_caller]
fn assert_awaits(words: &[&str], paths: [&[&str]; 2]) {
    let Recording { samples, log } = Recorder::start(&[&["-e", "await", "--"], words].concat()).finish();
    let took = log.lines().find_map(|line| line.strip_prefix("took ")).unwrap().split(' ');
    for (path, seconds) in paths.into_iter().zip(took) {
        let own = samples.within(path[path.len() - 1]);
        assert_within_a_tenth(own.seconds(), seconds.parse().unwrap(), &format!("{path:?} of {words:?}"));
        let has_path = |sample: &Sample| {
            sample.is_whole()
                && sample
                    .frames
                    .iter()
                    .map(|frame| &*frame.name)
                    .skip_while(|&name| name == UVLOOP_ROOT)
                    .take(path.len())
                    .eq(path.iter().copied())
        };
        assert_within_a_tenth(
            own.filter(has_path).seconds(),
            own.seconds(),
            &format!("{path:?}, and not {}", own.0[0].path()),
        );
    }
}

fn assert_python(python: &str, has_parents: bool, more: &[&str]) {
    let (row, bank) =
        (["main", "handle_order", "load_cart", "rows", "fetch_row"], ["main", "handle_order", "call_bank"]);
    let run =
        |way, paths| assert_awaits(&[&[python, &script("waits/tasks.py"), way, "3"], more].concat(), paths);
    let own = if has_parents { 0 } else { 2 };
    run("gather", [&row[own..], &bank[own..]]);
    run(if has_parents { "group" } else { "plain" }, [&row, &bank]);
}

#[test]
fn only_the_tasks_of_a_group_are_put_under_its_owner() {
    alone(|| {
        let words = ["-e", "await", "--", &python("3.15"), &script("waits/tasks.py"), "nested", "3"];
        let samples = Recorder::start(&words).finish().samples.within("handle_order");
        let is_child = |sample: &Sample| {
            sample.passes_through(&["wait_for_both", "_wait", "sleep"])
                && sample.attribute("stacktap.wait") == "timer"
        };
        assert_within_a_tenth(samples.filter(is_child).seconds(), 1.2, "both calls");
        assert_within_a_tenth(samples.seconds(), 1.2, "and not their parent");
    });
}

fn python(release: &str) -> String {
    built(&format!("rig/python-{release}/bin/python"))
}

#[test]
fn asyncio_tasks_have_their_logical_stacks() {
    alone(|| {
        assert_python("/usr/bin/python3", false, &[]);
        assert_python(&python("3.15"), true, &[]);
    });
}

#[test]
#[ignore = "make test-all"]
fn further_pythons_and_uvloop_have_their_logical_stacks() {
    alone(|| {
        assert_python(&built("rig/numerics/bin/python"), false, &["0", "uvloop"]);
        ["3.11", "3.12", "3.13", "3.13t"]
            .iter()
            .for_each(|release| assert_python(&python(release), false, &[]));
        ["3.14", "3.14t"].iter().for_each(|release| assert_python(&python(release), true, &[]));
    });
}

fn assert_go(program: &str) {
    let before = [
        "runtime.goexit",
        "runtime.main",
        "main.main",
        "main.orders",
        "runtime/pprof.Do",
        "main.orders.func1",
    ];
    let [row, bank] = ["main.fetchRow", "main.callBank"].map(|call| [&before[..], &[call]].concat());
    assert_awaits(&[&built(program), "orders", "3", "0"], [&row, &bank]);
    let by_route = report(&["recording.otlp", "--by=route", "--match=fetchRow"]);
    assert_eq!(
        by_route["rows"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| row["name"].as_str().unwrap())
            .collect::<Vec<_>>(),
        ["/order"]
    );
}

#[test]
fn goroutines_have_their_stacks_and_labels() {
    alone(|| assert_go("rig/gowaits"));
}

#[test]
#[ignore = "make test-all"]
fn further_releases_of_go_have_their_stacks_and_labels() {
    let releases = ["1.19", "1.21.13", "1.23.12", "1.24.9", "1.25.3", "1.27.5"];
    alone(|| releases.iter().for_each(|release| assert_go(&format!("rig/gowaits-go{release}"))));
}

#[test]
fn ten_thousand_tasks_are_thinned_without_bias() {
    isolated(|| {
        let (source, go) = (script("waits/tasks.py"), built("rig/gowaits"));
        let [older, newer] = ["3.12", "3.15"].map(python);
        for words in [
            [&older, &source, "plain", "999", "10000"],
            [&newer, &source, "plain", "999", "10000"],
            ["env", &go, "orders", "999", "10000"],
        ] {
            let samples = record_for(&Running::ready(&words), "1", &["await"]);
            let seconds = samples.0[0].interval_nanos as f64 / 1e9;
            assert_within_a_tenth(
                samples.filter(|sample| sample.passes_through(&["linger"])).seconds(),
                10_000.0 * seconds,
                words[0],
            );
        }
    });
}

#[test]
fn run_finds_old_and_new_processes_and_obeys_the_rules() {
    isolated(|| {
        let source = script("waits/tasks.py");
        let start = |name: &str| {
            Running::ready(&[
                "env",
                &format!("OTEL_SERVICE_NAME={name}"),
                "/usr/bin/python3",
                &source,
                "plain",
                "999",
            ])
        };
        let (_old, _unwanted, _too_old) = (
            start("old"),
            start("unwanted"),
            Running::ready(&[&python("3.8"), "-c", "print('ready', flush=True); input()"]),
        );
        let collector = Collector::start();
        let agent = Agent::start(
            "events: [await], collection_interval: 300ms, targets: { exclude: [{ service.name: unwanted }] }",
        );
        let _new = start("new");
        let has = |service| {
            !collector
                .samples()
                .with("service.name", service)
                .within("fetch_row")
                .with("stacktap.wait", "timer")
                .is_empty()
        };
        wait_until("both have their tasks", || has("old") && has("new"));
        let recording = agent.finish(collector);
        assert!(recording.samples.with("service.name", "unwanted").is_empty());
        assert!(
            recording.log.contains("cannot be read, since Python 3.8 is older than 3.11"),
            "{}",
            recording.log
        );
    });
}
