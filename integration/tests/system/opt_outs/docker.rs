//! Opt-outs by Docker's labels.

use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::net::{UnixListener, UnixStream};

use rustix::process::{Signal, Uid};
use stacktap_integration::telemetry::Metrics;
use stacktap_integration::workloads::compile;

use super::*;
use crate::delivery::BRISK;

const FOR_EVER: &str = "/spin 600000";
const SHY: &str = "--name=shy --label=stacktap/profile=false";

#[test]
fn a_silent_docker_lets_no_container_out_and_a_reload_loses_nothing() {
    isolated(|| {
        let (docker, _plain) = (Docker::start(), start_plain());
        let [shy, open] = [SHY, "--name=open"].map(|flags| docker.run(&format!("-d {flags}"), FOR_EVER));
        docker.signal(Signal::STOP);

        let collector = Collector::start();
        let configure = |receiver: &str| {
            let exporters = [("otlp_grpc", Agent::TO_COLLECTOR), ("file", "path: copy.otlp")];
            Agent::configure_with(&format!("collection_interval: 200ms, {receiver}"), &exporters, "");
        };
        configure("frequency: 199");
        let agent = Agent::from_file();
        wait_for_more(&collector, "");
        configure("frequency: 97");
        agent.reload("the sampler is restarted");
        wait_for_more(&collector, "");
        assert_none_of(&collector.samples(), &[&shy, &open]);

        docker.signal(Signal::CONT);
        let at = |rate: u64| collector.samples().filter(|sample| sample.period_nanos == 1_000_000_000 / rate);
        wait_until("what was held arrives, at its own rate", || {
            [199, 97].iter().all(|&rate| at(rate).with("container.name", "open").len() > 10)
        });

        // What is known outlasts a reload in the next outage.
        docker.signal(Signal::STOP);
        configure("frequency: 149");
        agent.reload("the sampler is restarted");
        wait_until("it goes on", || at(149).with("container.name", "open").len() > 20);
        let recording = finish(agent, collector);
        assert_none_of(&recording.samples, &[&shy]);
        let copies = shell("ls copy*.otlp");
        let copy =
            Samples(copies.lines().flat_map(Collector::requests_in).flat_map(|request| request.0).collect());
        assert_eq!(copy.len(), recording.samples.len());
        assert_none_of(&copy, &[&shy]);
        assert_eq!(recording.figure("dropped_undecided"), 0, "{}", recording.log);
    });
}

#[test]
fn a_rule_on_a_label_that_a_reload_brings_waits_for_that_label() {
    isolated(|| {
        let (docker, _plain) = (Docker::start(), start_plain());
        let id = docker.run("-d --label=tier=secret", FOR_EVER);
        let (collector, agent) = (Collector::start(), Agent::start(BRISK));
        wait_for_more(&collector, &id);
        docker.signal(Signal::STOP);
        let rules = "targets: { exclude: [{ container.label.tier: secret }], metadata_wait: 200ms }";
        Agent::configure(&format!("frequency: 97, collection_interval: 200ms, {rules}"));
        agent.reload("the sampler is restarted");
        wait_until("its samples are dropped", || {
            Metrics::scrape().sum("samples_dropped_total", "undecided") > 0.0
        });
        let samples = finish(agent, collector).samples;
        assert_none_of(&samples.filter(|sample| sample.period_nanos == 1_000_000_000 / 97), &[&id]);
    });
}

#[test]
fn an_early_end_drops_and_counts_what_docker_has_not_spoken_for() {
    isolated(|| {
        let (docker, _plain) = (Docker::start(), start_plain());
        let shy = docker.run(&format!("-d {SHY}"), FOR_EVER);
        docker.signal(Signal::STOP);
        let recorder = Recorder::start(&["-d", "300ms"]);
        let (collector, agent) = (Collector::start(), Agent::start(BRISK));
        wait_for_more(&collector, "");
        for recording in [finish(agent, collector), recorder.finish()] {
            assert_none_of(&recording.samples, &[&shy]);
            assert!(!recording.samples.of("plain").is_empty());
            assert!(recording.figure("dropped_undecided") > 0, "{}", recording.log);
            assert!(
                recording.log.contains("may have opted out: Docker has not answered"),
                "{}",
                recording.log
            );
        }
    });
}

#[test]
fn what_does_not_fit_in_memory_is_dropped_and_counted() {
    alone(|| {
        compile("maze.c", "maze", &[]);
        let (cgroups, id) = (Cgroups::new(), container_id(1));
        let _silent = UnixListener::bind(Docker::SOCKET).unwrap();
        let collector = Collector::start();
        let agent = Agent::start(
            "frequency: 4999, collection_interval: 200ms, memory_limit: 48MiB, targets: { metadata_wait: 1h }",
        );
        let maze = Running::start(&mut cgroups.command(&format!("docker/{id}"), &["./maze"]));
        wait_until("samples are dropped", || {
            Metrics::scrape().sum("samples_dropped_total", "undecided") > 0.0
        });
        drop(maze);
        agent.stop();
        assert_none_of(&collector.finish(), &[&id]);
    });
}

#[test]
fn containers_that_come_and_go_while_the_socket_is_away_are_judged_when_it_is_back() {
    isolated(|| {
        let (cgroups, docker, _plain) = (Cgroups::new(), Docker::start(), start_plain());
        let lasting = docker.run(&format!("-d {SHY}"), "/busybox sleep 600");
        // As with `--cgroup-parent`, as in a container inside it, and as under another runtime.
        let [nested, other] = [1, 2].map(container_id);
        let _busy = [
            format!("parent/{lasting}"),
            format!("docker/{lasting}/crio-{nested}"),
            format!("parent/{other}"),
        ]
        .map(|path| spin_in(&cgroups, &path));
        fs::rename(Docker::SOCKET, "/run/away").unwrap();

        let (collector, agent) = (Collector::start(), Agent::start(BRISK));
        for flags in ["--name=brief", "--name=coy --label=stacktap/profile=false"] {
            let line =
                format!("-H unix:///run/away run --rm --network=none {flags} {} /spin 200", Docker::IMAGE);
            docker.cli(&Vec::from_iter(line.split(' ')));
        }
        wait_for_more(&collector, &other);
        let early = collector.samples();
        fs::rename("/run/away", Docker::SOCKET).unwrap();
        assert!(early.of("spin").is_empty());
        wait_until("the open one arrives", || {
            !collector.samples().with("container.name", "brief").is_empty()
        });

        let recording = finish(agent, collector);
        assert_none_of(&recording.samples, &[&lasting, &nested]);
        recording
            .samples
            .of("spin")
            .assert_share(1.0, "brief", |sample| sample.attribute("container.name") == "brief");
        assert_eq!(recording.figure("dropped_undecided"), 0, "{}", recording.log);
    });
}

#[test]
fn a_dead_socket_holds_back_only_its_own_containers() {
    isolated(|| {
        let (cgroups, _plain) = (Cgroups::new(), start_plain());
        drop(UnixListener::bind(Docker::SOCKET).unwrap());
        let (collector, agent) = (Collector::start(), Agent::start(BRISK));
        for (number, prefix) in (1..).zip(["cri-containerd-", "libpod-", "default/"]) {
            let _busy = spin_in(&cgroups, &format!("{prefix}{}", container_id(number)));
            wait_for_more(&collector, &container_id(number));
        }
        assert!(!agent.0.output().contains("not answering"), "{}", agent.0.output());

        let _busy = spin_in(&cgroups, &format!("docker/{}", container_id(9)));
        wait_until("it is missed", || agent.0.output().contains("Docker is not answering"));
        let_intervals_pass(&collector);
        assert_none_of(&finish(agent, collector).samples, &[&container_id(9)]);
    });
}

#[test]
fn a_forbidden_socket_and_a_container_of_another_daemon_fail_closed_with_the_remedy() {
    isolated(|| {
        let (docker, _plain) = (Docker::start(), start_plain());
        let [shy, open] = [SHY, "--name=open"].map(|flags| docker.run(&format!("-d {flags}"), FOR_EVER));
        let assert_closed = |agent: Agent, collector: Collector, remedy: &str| {
            let has_remedy = |line: &str| line.contains("ERROR") && line.contains(remedy);
            wait_until(remedy, || agent.0.output().lines().any(has_remedy));
            let_intervals_pass(&collector);
            let recording = finish(agent, collector);
            assert_none_of(&recording.samples, &[&shy, &open]);
            assert!(recording.figure("dropped_undecided") > 0 && !recording.samples.of("plain").is_empty());
        };

        let receiver = format!("{BRISK}, targets: {{ metadata_wait: 200ms }}");
        shell(&format!("chown nobody:nogroup {}", Docker::SOCKET));
        Agent::configure(&receiver);
        let mut confined = command(&["setpriv", "--bounding-set=-dac_override", &built("release/stacktap")]);
        let (collector, agent) =
            (Collector::start(), Agent::launch(confined.args(["run", "--config=stacktap.yaml"])));
        assert_closed(agent, collector, "in the socket's group");

        let idle = "tcp://127.0.0.1:2375";
        let _idle = Docker::start_idle(idle);
        let (collector, agent) =
            (Collector::start(), Agent::start(&format!("{receiver}, docker: {{ endpoint: '{idle}' }}")));
        assert_closed(agent, collector, "list all their sockets in `docker.endpoint`");

        let both = format!("{BRISK}, docker: {{ endpoint: '{idle}, unix://{}' }}", Docker::SOCKET);
        let (collector, agent) = (Collector::start(), Agent::start(&both));
        wait_for_more(&collector, &open);
        assert_none_of(&finish(agent, collector).samples, &[&shy]);
    });
}

#[test]
fn a_rootless_daemon_speaks_for_its_users_containers_alone() {
    isolated(|| {
        let (cgroups, docker, _plain) = (Cgroups::new(), Docker::start(), start_plain());
        let [shy, open, linked] = [SHY, "--name=open", "--name=linked"]
            .map(|flags| docker.run(&format!("-d {flags}"), "/busybox sleep 600"));
        shell(
            "mkdir -p /run/user/100{0,1}; chown 1000 /run/user/1000; ln -s ../1000/docker.sock /run/user/1001",
        );
        let listen = || {
            rustix::thread::set_thread_uid(Uid::from_raw(1000)).unwrap();
            UnixListener::bind("/run/user/1000/docker.sock").unwrap()
        };
        let listener = thread::spawn(listen).join().unwrap();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let daemon = UnixStream::connect("/run/away").unwrap();
                relay((client.try_clone().unwrap(), client), (daemon.try_clone().unwrap(), daemon));
            }
        });
        fs::rename(Docker::SOCKET, "/run/away").unwrap();

        // The last user has no socket at all.
        let unserved = container_id(1);
        let _busy = [(1000, &shy), (1000, &open), (1001, &linked), (1002, &unserved)].map(|(user, id)| {
            spin_in(&cgroups, &format!("user.slice/user@{user}.service/user.slice/docker-{id}.scope"))
        });
        let (collector, agent) = (Collector::start(), Agent::start(BRISK));
        [&open, &unserved].iter().for_each(|id| wait_for_more(&collector, id));
        let recording = finish(agent, collector);
        fs::rename("/run/away", Docker::SOCKET).unwrap();
        assert_none_of(&recording.samples, &[&shy, &linked]);
        of_container(&recording.samples, &open)
            .assert_share(1.0, "named", |sample| sample.attribute("container.name") == "open");
        assert!(recording.log.contains("another user listens on it"), "{}", recording.log);
    });
}

#[test]
fn docker_is_asked_only_for_the_paths_that_the_manual_tells_a_proxy_to_allow() {
    isolated(|| {
        let (cgroups, docker, _plain) = (Cgroups::new(), Docker::start(), start_plain());
        let known = docker.run("-d --name=known", "/busybox sleep 600");
        let unknown = container_id(1);
        let proxy = UnixListener::bind("/run/proxy.sock").unwrap();
        thread::spawn(move || {
            for client in proxy.incoming().flatten() {
                let mut daemon = UnixStream::connect(Docker::SOCKET).unwrap();
                let (mut replies, mut to_client) = (daemon.try_clone().unwrap(), client.try_clone().unwrap());
                thread::spawn(move || io::copy(&mut replies, &mut to_client));
                thread::spawn(move || {
                    let mut log = fs::File::options().create(true).append(true).open("requests").unwrap();
                    for line in BufReader::new(client).lines().map_while(Result::ok) {
                        let line = line + "\r\n";
                        log.write_all(line.as_bytes()).unwrap();
                        daemon.write_all(line.as_bytes()).unwrap();
                    }
                });
            }
        });

        let _busy = [&known, &unknown].map(|id| spin_in(&cgroups, &format!("docker/{id}")));
        let collector = Collector::start();
        let agent = Agent::start(&format!("{BRISK}, docker: {{ endpoint: 'unix:///run/proxy.sock' }}"));
        wait_until("it is named", || !collector.samples().with("container.name", "known").is_empty());
        let requests = || fs::read_to_string("requests").unwrap();
        wait_until("the other is inspected", || requests().contains(&unknown));
        agent.stop();
        let requests = requests().replace(&unknown, "*");
        let paths = requests.lines().filter_map(|line| line.strip_suffix(" HTTP/1.1")?.split('?').next());
        assert_eq!(
            Vec::from_iter(std::collections::BTreeSet::from_iter(paths)),
            ["GET /containers/*/json", "GET /containers/json", "GET /events", "GET /version"]
        );
    });
}
