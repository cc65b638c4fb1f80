//! Choosing what to profile.

use std::collections::BTreeSet;

use stacktap_integration::workloads::{compile, spin_with_leaf};
use stacktap_integration::*;

fn programs(samples: &Samples) -> BTreeSet<&str> {
    samples.iter().map(|sample| sample.attribute("process.executable.name")).collect()
}

#[test]
fn an_excluded_process_is_dropped_in_the_kernel_and_costs_no_tables() {
    isolated(|| {
        spin_with_leaf("open", "web-open", &["-static"]);
        spin_with_leaf("confidential", "web-secret", &["-static"]);
        spin_with_leaf("confidential", "other", &["-static"]);
        let rules = "include: [{ process.executable.name: 'web-*' }], exclude: [{ process.executable.path: '*/web-secret' }]";
        let recording = Agent::profile(&format!("frequency: 499, targets: {{ {rules} }}"), || {
            shell(
                "./web-open 300; ./web-secret 1500; ./other 1500; for run in $(seq 20); do ./web-secret 5; done",
            );
        });

        assert_eq!(programs(&recording.samples), ["web-open"].into());
        recording.samples.assert_calls("main;a;b;open");
        let wire = String::from_utf8_lossy(&std::fs::read("received.bin").unwrap()).into_owned();
        assert!(!wire.contains("confidential") && !wire.contains("secret"));
        assert!(recording.figure("excluded_in_kernel") > 1000, "{}", recording.log);
        // Its own, and perhaps the vDSO's.
        assert!(recording.figure("symbol_tables_built") <= 2, "{}", recording.log);
    });
}

#[test]
fn rules_take_pids_services_and_variables() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        shell("for name in by-pid by-service by-variable unmatched; do cp spin $name; done");
        let mut by_pid = Running::ready(&["./by-pid", "200", "wait"]);
        let rules = format!(
            "[{{ process.pid: {} }}, {{ service.name: 'ca?t' }}, {{ process.environment_variable.PROFILE: 'yes' }}]",
            by_pid.pid()
        );
        let recording = Agent::profile(&format!("frequency: 499, targets: {{ include: {rules} }}"), || {
            by_pid.release();
            shell(
                "OTEL_SERVICE_NAME=cart ./by-service 200; PROFILE=yes ./by-variable 200; PROFILE=no ./unmatched 200",
            );
            by_pid.wait();
        });
        assert_eq!(programs(&recording.samples.within("c")), ["by-pid", "by-service", "by-variable"].into());
        assert!(recording.samples.iter().all(|sample| {
            sample.attributes.keys().all(|key| !key.contains("PROFILE") && key != "process.pid")
        }));
    });
}

#[test]
fn containers_only_drops_whole_cgroups_in_the_kernel() {
    alone(|| {
        compile("spin.c", "contained", &[]);
        shell("cp contained bare");
        let cgroups = Cgroups::new();
        let recording = Agent::profile("frequency: 997, targets: { containers_only: true }", || {
            run(&mut cgroups.command(&format!("crio-{}.scope", container_id(1)), &["./contained", "200"]));
            // Each is gone before a decision on it alone could arrive.
            shell("for run in $(seq 200); do ./bare 10; done");
        });
        assert!(recording.samples.of("bare").is_empty() && recording.samples.of("contained").len() > 150);
        assert!(recording.figure("excluded_in_kernel") > 1500, "{}", recording.log);
    });
}

#[test]
fn young_processes_are_left_out() {
    alone(|| {
        compile("spin.c", "old", &[]);
        shell("cp old young");
        let samples = Agent::profile("frequency: 499, targets: { min_process_age: 600ms }", || {
            drop(shell("./young 100; ./old 1600"))
        })
        .samples;
        assert!(samples.of("young").is_empty());
        assert!((0.9..1.5).contains(&samples.of("old").seconds()), "{}", samples.of("old").seconds());
    });
}

#[test]
fn record_takes_targets_beside_a_command() {
    isolated(|| {
        compile("spin.c", "command", &[]);
        shell("for name in first second third; do cp command $name; done");
        let _busy = [("first", "a"), ("second", "a"), ("third", "b")].map(|(name, service)| {
            Running::start(command(&[&format!("./{name}"), "600000"]).env("OTEL_SERVICE_NAME", service))
        });
        let targets = ["process.executable.name=first", "process.executable.name=t*", "service.name=a"]
            .map(|target| format!("--target={target}"));
        let recording =
            Recorder::start(&[&targets[0], &targets[1], &targets[2], "./command", "400"]).finish();
        assert_eq!(programs(&recording.samples), ["command", "first"].into());
    });
}
