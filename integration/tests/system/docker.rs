//! Containers of a real Docker daemon.

use rustix::process::Signal;
use stacktap_integration::*;

const FOR_EVER: &str = "/spin 600000";
const COMPOSE: &str = "--label=com.docker.compose.project=shop --label=com.docker.compose.service=cart";

#[test]
fn containers_are_fully_named_in_their_first_export() {
    isolated(|| {
        let docker = Docker::start();
        docker.run("-d --name=before", FOR_EVER);
        let collector = Collector::start();
        let agent = Agent::start("frequency: 199, collection_interval: 300ms, docker: { labels: ['te*'] }");
        let id = docker.run(
            &format!("-d --name=shop-cart-1 {COMPOSE} --label=team=payments --label=private=hunter2"),
            FOR_EVER,
        );
        wait_until("both are exported", || {
            ["before", "cart"].iter().all(|name| collector.samples().with("service.name", name).len() > 50)
        });
        docker.cli(&["rename", "before", "after"]);
        wait_until("the new name is exported", || {
            !collector.samples().with("service.name", "after").is_empty()
        });

        let recording = agent.finish(collector);
        let samples = recording.samples.with("container.id", &id);
        samples.of("spin").assert_calls("main;a;b;inside");
        let expected = [
            ("container.name", "shop-cart-1"),
            ("container.image.name", "example.invalid/shop/spin"),
            ("container.image.tags", "[1.2]"),
            ("container.runtime.name", "docker"),
            ("container.label.team", "payments"),
            ("container.label.private", ""),
            ("container.label.com.docker.compose.service", ""),
            ("docker.compose.project", "shop"),
            ("docker.compose.service", "cart"),
            ("service.name", "cart"),
            ("service.namespace", "shop"),
            ("service.version", "1.2"),
        ];
        samples.iter().for_each(|sample| sample.assert_attributes(&expected));
        assert!(
            recording.samples.of("spin").iter().all(|sample| !sample.attribute("container.name").is_empty())
        );
        assert!(!recording.log.contains("WARN"), "{}", recording.log);
    });
}

#[test]
fn a_container_that_is_removed_within_an_interval_keeps_its_names() {
    isolated(|| {
        let docker = Docker::start();
        // With no configuration at all, and one interval that ends long after the container.
        let collector = Collector::start();
        let agent =
            Agent::launch(stacktap(&["run"]).env("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:4317"));
        docker.run("--rm --name=brief", "/spin 2000");
        docker.run("--rm --name=other --env=OTEL_SERVICE_NAME=own", "/spin 2000");
        assert_eq!(docker.cli(&["ps", "-aq"]), "");

        let samples = agent.finish(collector).samples.of("spin");
        for (name, service) in [("brief", "brief"), ("other", "own")] {
            samples.with("container.name", name).assert_calls("main;a;b;inside");
            samples
                .with("container.name", name)
                .within("inside")
                .iter()
                .for_each(|sample| sample.assert_attributes(&[("service.name", service)]));
        }
        assert!(samples.with("container.name", "").is_empty());
    });
}

#[test]
fn a_containers_file_is_read_and_not_the_hosts_at_the_same_path() {
    isolated(|| {
        let docker = Docker::start();
        docker.run("--name=template", "/spin 0");
        shell("mkdir -p layer/usr/bin");
        docker.cli(&["cp", "template:/spin", "layer/usr/bin/perl"]);
        shell("tar -C layer -cf layer.tar .");
        docker.cli(&["import", "layer.tar", "lookalike"]);
        let samples = Agent::profile("frequency: 499", || {
            shell("/usr/bin/perl -e '1 for 1..2e7'");
            docker.cli(&[
                "run",
                "--rm",
                "--network=none",
                "--name=lookalike",
                "lookalike",
                "/usr/bin/perl",
                "700",
            ]);
        });
        let perl = samples.samples.with("process.executable.path", "/usr/bin/perl");
        perl.with("container.name", "lookalike").assert_calls("main;a;b;inside");
        perl.with("container.name", "")
            .assert_share(0.9, "the host's perl", |sample| sample.frame("perl_run").is_some());
    });
}

#[test]
fn rules_and_opt_outs_go_by_names_and_labels() {
    isolated(|| {
        let docker = Docker::start();
        let rules = "include: [{ container.name: 'web-*' }], exclude: [{ container.label.tier: secret }]";
        let recording = Agent::profile(
            &format!("frequency: 499, collection_interval: 200ms, targets: {{ {rules} }}"),
            || {
                for flags in [
                    "--name=web-1",
                    "--name=db",
                    "--name=web-2 --label=tier=secret",
                    "--name=web-3 --label=stacktap/profile=false",
                ] {
                    docker.run(&format!("--rm {flags}"), "/spin 800");
                }
            },
        );
        recording
            .samples
            .assert_share(1.0, "web-1 alone", |sample| sample.attribute("container.name") == "web-1");
        assert!(
            recording.samples.of("spin").seconds() > 0.7 && recording.figure("excluded_in_kernel") > 600,
            "{}",
            recording.log
        );
    });
}

#[test]
fn record_finds_a_container_by_name_or_id_even_if_it_has_opted_out() {
    alone(|| {
        let docker = Docker::start();
        let id = docker.run("-d --name=shy --label=stacktap/profile=false", FOR_EVER);
        docker.run("-d --name=bystander", FOR_EVER);
        for target in ["--container=shy", &format!("--container={}", &id[..12]), "--target=container.name=s*"]
        {
            let samples = Recorder::start(&[target, "-d", "500ms"]).finish().samples;
            samples.assert_calls("main;a;b;inside");
            samples.assert_share(1.0, target, |sample| sample.attribute("container.name") == "shy");
        }
        let everything = Recorder::start(&["-d", "500ms"]).finish().samples.of("spin");
        everything.assert_share(1.0, "the opt-out holds", |sample| {
            sample.attribute("container.name") == "bystander"
        });
        assert!(
            Recorder::start(&["--container=absent", "-d", "200ms"])
                .finish()
                .log
                .contains("no busy process matched")
        );
    });
}

#[test]
fn an_absent_then_hanging_then_restarted_daemon_only_delays_samples() {
    isolated(|| {
        let mut docker = Docker::start();
        let id = docker.run("-d --name=patient", FOR_EVER);
        docker.signal(Signal::STOP);
        shell(&format!("mv {0} {0}.away", Docker::SOCKET));

        let collector = Collector::start();
        let mut agent = Agent::start("frequency: 99, collection_interval: 200ms");
        let named = |name| collector.samples().with("container.id", &id).with("container.name", name).len();
        agent.0.wait_for_output("Docker is not answering");

        shell(&format!("mv {0}.away {0}", Docker::SOCKET));
        let taken = || telemetry::Metrics::scrape().sum("samples_taken_total", "");
        let so_far = taken();
        // Long enough for a request to time out.
        wait_until("sampling goes on while it hangs", || taken() > so_far + 700.0);
        assert_eq!(agent.0.output().matches("WARN").count(), 1, "{}", agent.0.output());
        assert!(collector.samples().with("container.id", &id).is_empty());

        docker.signal(Signal::CONT);
        wait_until("the samples arrive, with the name", || named("patient") > 500);
        docker.stop();
        let so_far = named("patient");
        wait_until("the name outlasts the daemon", || named("patient") > so_far + 50);
        docker.resume();
        docker.run("-d --name=later", FOR_EVER);
        wait_until("events are followed again", || {
            !collector.samples().with("container.name", "later").is_empty()
        });

        let recording = agent.finish(collector);
        recording.samples.with("container.id", &id).assert_calls("main;a;b;inside");
        assert_eq!(recording.figure("reported"), recording.figure("taken"));
    });
}

#[test]
fn what_a_rule_cannot_decide_is_held_and_then_dropped() {
    alone(|| {
        let docker = Docker::start();
        docker.run("-d --name=open", FOR_EVER);
        docker.run("-d --name=secret", FOR_EVER);
        let start = |wait| {
            let rules = format!("exclude: [{{ container.name: secret }}], metadata_wait: {wait}");
            Agent::configure(&format!("frequency: 99, collection_interval: 200ms, targets: {{ {rules} }}"));
            Agent::launch(&mut stacktap(&["run", "--log-level=debug", "--config=stacktap.yaml"]))
        };

        docker.signal(Signal::STOP);
        let (collector, mut agent) = (Collector::start(), start("500ms"));
        agent.0.wait_for_output("samples are being dropped");
        let recording = agent.finish(collector);
        assert!(recording.samples.of("spin").is_empty() && recording.figure("dropped_undecided") > 0);

        let (collector, agent) = (Collector::start(), start("1m"));
        wait_until("ten intervals have passed", || agent.0.output().matches("taken=").count() >= 10);
        assert!(collector.samples().of("spin").is_empty());
        docker.signal(Signal::CONT);
        wait_until("the held samples arrive", || collector.samples().of("spin").len() > 150);
        let recording = agent.finish(collector);
        recording
            .samples
            .of("spin")
            .assert_share(1.0, "open alone", |sample| sample.attribute("container.name") == "open");
        assert!(
            recording.figure("dropped_undecided") == 0 && recording.figure("excluded") > 100,
            "{}",
            recording.log
        );
    });
}

#[test]
fn docker_can_be_switched_off_and_podmans_socket_is_found() {
    isolated(|| {
        let docker = Docker::start();
        let id = docker.run("-d --name=named", FOR_EVER);
        let name_with = |settings: &str| {
            let collector = Collector::start();
            let _agent =
                Agent::start(&format!("frequency: 99, collection_interval: 200ms, docker: {{ {settings} }}"));
            wait_until("it is exported", || !collector.samples().with("container.id", &id).is_empty());
            collector.samples().with("container.id", &id).0[0].attribute("container.name").to_owned()
        };
        assert_eq!(name_with("enabled: false"), "");
        shell(&format!("mkdir /run/podman; mv {} /run/podman/podman.sock", Docker::SOCKET));
        let names = [name_with(""), name_with("endpoint: 'unix:///run/podman/podman.sock'")];
        shell(&format!("mv /run/podman/podman.sock {}", Docker::SOCKET));
        assert_eq!(names, ["named", "named"]);
    });
}
