//! What a process's cgroups and its own environment say of it, with no daemon to ask.

use std::collections::BTreeSet;

use stacktap_integration::workloads::compile;
use stacktap_integration::*;

const UID: &str = "11111111-2222-3333-4444-555555555555";

/// Each program is a copy of `spin`, and lives too briefly to be found in /proc.
fn assert_cgroups_are_read(cgroups: &Cgroups, agent_command: std::process::Command) {
    let (outer, inner) = (container_id(1), container_id(2));
    let pod =
        format!("kubepods.slice/kubepods-pod{}.slice/cri-containerd-{inner}.scope", UID.replace('-', "_"));
    let cases = [
        ("unit", "system.slice/nginx.service".into(), ["nginx", "nginx.service", "", ""]),
        ("pod", pod.clone(), ["unknown_service:pod", "", &inner, UID]),
        ("nested", format!("docker/{outer}/docker/{inner}"), ["unknown_service:nested", "", &inner, ""]),
        (
            "kind",
            format!("docker-{outer}.scope/kubelet.slice/{pod}"),
            ["unknown_service:kind", "", &inner, UID],
        ),
    ];
    let collector = Collector::start();
    Agent::configure("frequency: 997");
    let agent = Agent::launch(&mut { agent_command });
    for (program, path, _) in &cases {
        std::fs::copy("spin", program).unwrap();
        run(&mut cgroups.command(path, &[&format!("./{program}"), "30"]));
    }
    let samples = agent.finish(collector).samples;
    for (program, _, expected) in cases {
        let keys = ["service.name", "systemd.unit.name", "container.id", "k8s.pod.uid"];
        samples
            .of(program)
            .assert_share(1.0, program, |sample| keys.map(|key| sample.attribute(key)) == expected);
    }
}

#[test]
fn cgroups_are_read_in_each_hierarchy_and_from_a_private_cgroup_namespace() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        let run = [&*built("release/stacktap"), "run", "--config", "stacktap.yaml"].map(String::from);
        let run: Vec<_> = run.iter().map(String::as_str).collect();
        let hierarchies: Vec<_> =
            ["cgroup2", "cgroup"].into_iter().filter_map(Cgroups::in_hierarchy).collect();
        assert!(!hierarchies.is_empty(), "no cgroup hierarchy is mounted");
        for cgroups in hierarchies {
            assert_cgroups_are_read(&cgroups, command(&run));
            // From a sibling container in the same pod, /proc shows neither the pod nor the outer container.
            let sibling = format!("kubepods.slice/kubepods-pod{}.slice/agent.scope", UID.replace('-', "_"));
            assert_cgroups_are_read(
                &cgroups,
                cgroups.command(&sibling, &[&["unshare", "--cgroup"], &run[..]].concat()),
            );
        }
    });
}

#[test]
fn a_process_that_moves_is_reported_where_it_is() {
    isolated(|| {
        let cgroups = Cgroups::new();
        let count = "n=0; while [ $n -lt 200000 ]; do n=$((n + 1)); done";
        let second =
            cgroups.command("second.service", &[]).get_args().nth(2).unwrap().to_str().unwrap().to_owned();
        let script = format!("{count}; echo 0 >{second}/cgroup.procs; {count}");
        let samples = Agent::profile("frequency: 499", || {
            drop(run(&mut cgroups.command("first.service", &["dash", "-c", &script])))
        })
        .samples;
        let times = |service| {
            samples
                .with("service.name", service)
                .iter()
                .map(|sample| sample.unix_nanos)
                .collect::<BTreeSet<_>>()
        };
        let (first, second) = (times("first"), times("second"));
        assert!(first.len() > 20 && second.len() > 20 && first.last() < second.first());
    });
}

#[test]
fn a_processes_own_variables_name_its_service_and_nothing_else_leaves() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        let cgroups = Cgroups::new();
        let work = || {
            let resource = (
                "OTEL_RESOURCE_ATTRIBUTES",
                "service.name=listed,service.namespace=shop,service.version=1%2B2,token=hunter2",
            );
            let spin = |time| {
                let mut spin = cgroups.command("unit.service", &["./spin", time]);
                spin.envs([resource, ("PASSWORD", "hunter2"), ("REGION", "eu")]);
                spin
            };
            run(&mut spin("30"));
            run(spin("700").env("OTEL_SERVICE_NAME", "named"));
        };

        let samples = Agent::profile("frequency: 997", work).samples.of("spin").within("c");
        for service in ["listed", "named"] {
            samples.with("service.name", service).assert_share(1.0, service, |sample| {
                ["service.namespace", "service.version"].map(|key| sample.attribute(key)) == ["shop", "1+2"]
            });
        }
        let wire = String::from_utf8_lossy(&std::fs::read("received.bin").unwrap()).into_owned();
        assert!(
            ["hunter2", "REGION", "spin 700", "command_line"].iter().all(|secret| !wire.contains(secret))
        );

        let samples = Agent::profile(
            "frequency: 997, process: { environment_variables: ['REG*'], command_line: true }",
            work,
        )
        .samples;
        samples.with("service.name", "named").within("c").assert_share(1.0, "what was asked for", |sample| {
            [
                "process.environment_variable.REGION",
                "process.environment_variable.PASSWORD",
                "process.command_line",
            ]
            .map(|key| sample.attribute(key))
                == ["eu", "", "./spin 700"]
        });
    });
}

#[test]
fn process_churn_adds_no_series() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        let cgroups = Cgroups::new();
        let churn = || {
            run(cgroups
                .command("churn.service", &["sh", "-c", "for run in $(seq 400); do ./spin 2; done"])
                .env("OTEL_SERVICE_NAME", "jobs"))
        };
        let samples = Agent::profile("frequency: 997", || drop(churn())).samples.of("spin");
        assert!(samples.len() > 500);
        assert_eq!(samples.iter().map(|sample| &*sample.attributes).collect::<BTreeSet<_>>().len(), 1);
    });
}

#[test]
fn a_server_that_writes_a_title_over_its_environment_keeps_its_service() {
    isolated(|| {
        compile("retitled.c", "retitled", &[]);
        let start = |style, service: &str| {
            let variables = [format!("OTEL_SERVICE_NAME={service}"), format!("REGION={service}")];
            Running::ready(&["env", &variables[0], &variables[1], "./retitled", "100", style, "wait"])
        };
        let mut servers = vec![start("nginx", "old-nginx"), start("postgres", "old-postgres")];
        let receiver = "frequency: 499, group_by: process, process: { environment_variables: [REGION] }";
        let samples = Agent::profile(receiver, || {
            servers.extend(["nginx", "postgres", "wipe"].map(|style| start(style, style)));
            servers.iter_mut().for_each(Running::release);
            servers.into_iter().for_each(|server| drop(server.finish()));
        })
        .samples
        .of("retitled");
        let mut named = 0;
        for service in ["old-nginx", "old-postgres", "nginx", "postgres", "wipe"] {
            let own = samples.with("service.name", service);
            let pids: BTreeSet<_> = own.iter().map(|sample| sample.attribute("process.pid")).collect();
            assert_eq!(pids.len(), 3, "{service}: the master and its workers");
            // Of an environment that leaves no copy, only the service is certain to be read in time.
            if service != "wipe" {
                own.assert_share(1.0, service, |sample| {
                    sample.attribute("process.environment_variable.REGION") == service
                });
            }
            named += own.len();
        }
        assert_eq!(named, samples.len());
    });
}
