//! Memory in `run`: readings over time, kills, backends, and who gets probes.

use std::fs;

use stacktap_integration::mock::pyroscope::Pyroscope;
use stacktap_integration::workloads::compile;
use stacktap_integration::*;

use super::{MB, MIB, assert_near, total_in};

/// 0 also if `report` fails, as it does until the history has that type or attribute.
fn matched(event: &str, function: &str, more: &[&str]) -> f64 {
    let table = stacktap(&["report", "--format=json", "--type", event, "--match", function])
        .args(more)
        .output()
        .unwrap();
    serde_json::from_slice::<serde_json::Value>(&table.stdout)
        .map_or(0.0, |table| table["matched"].as_f64().unwrap())
}

#[test]
fn levels_are_not_added_up_and_end_with_their_process() {
    isolated(|| {
        compile("memory/pages.c", "pages", &[]);
        let older = Running::start(command(&[&built("rig/goleaks"), "stay"]).env("OWN_PROFILE", "own.pb.gz"));
        wait_until("the Go program has leaked", || {
            fs::metadata("own.pb.gz").is_ok_and(|file| file.len() > 0)
        });
        let (collector, pyroscope) = (Collector::start(), Pyroscope::start(&[]));
        let exporters = [
            ("otlp_grpc", Agent::TO_COLLECTOR.into()),
            ("viewer", String::new()),
            ("pyroscope", format!("endpoint: '{}'", pyroscope.http.endpoint)),
        ];
        Agent::configure_with("events: [heap, alloc, resident], collection_interval: 200ms", &exporters, "");
        let agent = Agent::from_file();
        let staying = Running::start(&mut command(&["./pages", "stay"]));
        let readings = || {
            Vec::from_iter(
                collector
                    .requests()
                    .iter()
                    .map(|request| total_in(request, "resident", "stay"))
                    .filter(|&bytes| bytes > 0.0),
            )
        };
        wait_until("there are several readings", || readings().len() > 5);

        // The program's file is closed, and then gone.
        fs::remove_file("pages").unwrap();
        assert_near(matched("resident", "^stay$", &[]), 32.0 * MIB, 0.45, "at the rate of `run`");
        assert_eq!(Some(&matched("resident", "^stay$", &[])), readings().last());
        assert_near(matched("heap", "main.leak", &[]), 200.0 * MB, 0.1, "from before the agent");
        assert_eq!(matched("alloc", "main.churn", &[]), 0.0, "from before the agent");
        for name in ["before", "after"] {
            run(&mut stacktap(&["report", "--type=heap", "-o", &format!("{name}.html")]));
            let count = readings().len();
            wait_until("there are further readings", || readings().len() > count + 2);
        }
        run(&mut stacktap(&["diff", "before.html", "after.html", "--fail-above", "1%"]));

        let ended_at = shell("date -u +%FT%T.%NZ");
        drop((staying, older));
        let is_gone = |event: &str, function: &str| {
            report(&["--type", event, "--match", function])["matched"].as_f64() == Some(0.0)
        };
        wait_until("their memory is gone", || is_gone("resident", "^stay$") && is_gone("heap", "main.leak"));
        assert!(matched("resident", "^stay$", &["--to", ended_at.trim()]) > 0.0);
        let _newer =
            Running::start(command(&[&built("rig/goleaks"), "stay"]).env("OWN_PROFILE", "own.pb.gz"));
        wait_until("what a later program allocates is seen", || matched("alloc", "main.churn", &[]) > 0.0);
        assert!(agent.finish(collector).log.contains("`heap` sees only Go programs"));

        let names: Vec<_> = pyroscope.series().into_keys().map(|labels| labels["__name__"].clone()).collect();
        assert!(
            names.contains(&"memory".into())
                && names.contains(&"resident".into())
                && pyroscope.refusals().is_empty(),
            "{names:?}"
        );
    });
}

#[test]
fn the_last_readings_of_a_process_that_is_killed_for_memory_are_exported_at_once() {
    isolated(|| {
        compile("memory/pages.c", "pages", &[]);
        let (cgroups, collector) = (Cgroups::with_memory(128 << 20), Collector::start());
        Agent::configure_with(
            "events: [resident, heap], collection_interval: 10m",
            &[("otlp_grpc", Agent::TO_COLLECTOR), ("viewer", "")],
            "",
        );
        let agent = Agent::from_file();
        let _bystander = Running::start(&mut command(&["./pages", "stay"]));
        let mut pids = Vec::new();
        for (program, event, function) in
            [("./pages".into(), "resident", "leak"), (built("rig/goleaks"), "heap", "main.leak")]
        {
            let mut victim = Running::start(&mut cgroups.command("", &[&program, "grow"]));
            assert_eq!(std::os::unix::process::ExitStatusExt::signal(&victim.wait()), Some(9));
            let pid = victim.pid().to_string();
            wait_until("it is exported", || {
                !collector.samples().with("stacktap.oom_killed", "true").with("process.pid", &pid).is_empty()
            });
            wait_until("it is in the history", || {
                matched(event, function, &["--where", "stacktap.oom_killed=true"]) > 0.0
            });
            assert_near(
                matched(event, function, &["--where", "stacktap.oom_killed=true"]),
                120.0 * MIB,
                0.25,
                event,
            );
            pids.push(victim.pid());
        }
        let kills = report(&[])["oom_kills"].as_array().unwrap().clone();
        assert_eq!(Vec::from_iter(kills.iter().map(|kill| kill["pid"].as_u64().unwrap() as u32)), pids);
        assert!(
            matched("resident", "^leak$", &["--where", &format!("process.pid={}", pids[0])]) > 64.0 * MIB
        );
        let Recording { samples, log } = agent.finish(collector);
        assert!(
            !samples.within("stay").is_empty()
                && samples.with("stacktap.oom_killed", "true").within("stay").is_empty()
        );
        assert_eq!(log.matches("for lack of memory").count(), 2, "{log}");
    });
}

#[test]
fn only_an_event_s_own_targets_get_probes_on_malloc() {
    isolated(|| {
        let is_trapped =
            |process: &Running| shell(&format!("cat /proc/{}/maps", process.pid())).contains("[uprobes");
        let work = "import sys; kept = []\nfor line in sys.stdin: kept.append(bytes(20_000_000)); print('kept', len(kept), flush=True)";
        let mut programs = ["wanted", "other"].map(|name| {
            Running::start(command(&["/usr/bin/python3", "-c", work]).env("OTEL_SERVICE_NAME", name))
        });
        programs.iter().for_each(Running::wait_until_reading);
        for (round, (events, expected)) in [
            ("heap, alloc", [false; 2]),
            ("{ event: heap, targets: { include: [{ service.name: wanted }] } }", [true, false]),
        ]
        .into_iter()
        .enumerate()
        {
            let Recording { samples, log } = Agent::profile(&format!("events: [{events}]"), || {
                for program in &mut programs {
                    program.say("");
                    program.wait_for_output(&format!("kept {}", round + 1));
                }
            });
            assert_eq!(programs.each_ref().map(is_trapped), expected, "{log}");
            let kept =
                samples.of_event("inuse_space").filter(Sample::has_scripts).with("service.name", "wanted");
            assert_near(kept.total() as f64, if expected[0] { 20.0 * MB } else { 0.0 }, 0.03, &log);
            assert!(samples.with("service.name", "other").is_empty());
        }
    });
}
