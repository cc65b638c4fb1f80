//! The viewer's server, and the `viewer` exporter.

use std::fs;
use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rustix::process::Signal;
use stacktap_integration::workloads::{compile, spin_with_leaf};
use stacktap_integration::*;

const USUAL_ADDRESS: &str = "127.0.0.1:7117";
const TOKEN: &str = "a-configured-token";

/// The whole answer. It is empty if the server hangs up.
fn ask(address: &str, request_line: &str, host: &str) -> String {
    let mut stream = TcpStream::connect(address).unwrap();
    let mut answer = Vec::new();
    let _ = write!(stream, "{request_line} HTTP/1.1\r\nHost: {host}\r\n\r\n");
    let _ = stream.read_to_end(&mut answer);
    String::from_utf8_lossy(&answer).into_owned()
}

fn status(answer: &str) -> &str {
    answer.split(' ').nth(1).unwrap_or_default()
}

/// The address, and the path with its token.
fn parts_of(url: &str) -> (&str, &str) {
    let rest = url.strip_prefix("http://").unwrap();
    rest.split_at(rest.find('/').unwrap())
}

fn configure(viewer: &str) {
    Agent::configure_with("frequency: 199, collection_interval: 200ms", &[("viewer", viewer)], "");
}

fn start(viewer: &str) -> Agent {
    configure(viewer);
    Agent::from_file()
}

#[test]
fn the_server_wants_its_token_and_its_own_name_and_only_reads() {
    isolated(|| {
        fs::write("secret.folded", "main;secret 1\n").unwrap();
        fs::write("browser", "#!/bin/sh\nstat -c %a \"$1\" | cat - \"$1\" >part && mv part opened\n")
            .unwrap();
        shell("chmod +x browser");
        let mut view = Running::start(stacktap(&["view", "secret.folded"]).env("BROWSER", "./browser"));
        let url = view.viewer_url();
        let (address, page) = parts_of(&url);
        assert_eq!(address, USUAL_ADDRESS);
        wait_until("the browser is started", || fs::exists("opened").unwrap());
        assert!(
            fs::read_to_string("opened").is_ok_and(|file| file.starts_with("600\n") && file.contains(&url))
        );

        // More than the server keeps.
        let _idle: Vec<_> = (0..100).map(|_| TcpStream::connect(address).unwrap()).collect();
        for (request, host, expected) in [
            (format!("GET /{}", "x".repeat(100_000)), address, "431"),
            ("\x01nonsense".into(), address, "400"),
            ("GET /".into(), address, "401"),
            (format!("GET {page}0"), address, "401"),
            (format!("GET {page}"), "other.example:7117", "403"),
            (format!("POST {page}"), address, "405"),
            (format!("GET /../secret.folded{}", &page[1..]), address, "404"),
            (format!("GET {page}"), "localhost:9000", "200"),
        ] {
            let answer = ask(address, &request, host);
            assert!(status(&answer) == expected, "{request:.80}: {answer:.400}");
            assert_eq!(answer.contains("stacktap-data"), expected == "200");
        }

        let mut second = Running::start(&mut stacktap(&["view", "secret.folded"]));
        let other = second.viewer_url();
        assert!(parts_of(&other).0 != address && parts_of(&other).1 != page, "{other}");
        view.signal(Signal::INT);
        view.finish();
    });
}

#[test]
fn the_viewer_is_on_only_without_a_configuration_and_an_endpoint() {
    isolated(|| {
        let is_listening = || TcpStream::connect(USUAL_ADDRESS).is_ok();
        let collector = Collector::start();
        let exporting =
            Agent::launch(stacktap(&["run"]).env("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:4317"));
        let configured = Agent::start("");
        assert!(!is_listening());
        assert!(![exporting.stop(), configured.stop()].concat().contains("token="));
        drop(collector);

        let _taken = TcpListener::bind(USUAL_ADDRESS).unwrap();
        let mut agent = Agent::launch(&mut stacktap(&["run"]));
        let url = agent.0.viewer_url();
        assert!(url.starts_with("http://127.0.0.1:"), "{url}");
        let mut browser = Browser::start();
        browser.open(&url);
        compile("spin.c", "spin", &["-DLEAF=hot_spot"]);
        shell("./spin 1000");
        browser.wait_for("document.querySelector('tbody').textContent.includes('hot_spot')");
        assert!(
            browser
                .requests
                .iter()
                .all(|request| request.starts_with("data:") || request.contains(parts_of(&url).0))
        );

        configure(&format!("endpoint: '{USUAL_ADDRESS}'"));
        let mut refused = Running::start(&mut stacktap(&["run", "--config", "stacktap.yaml"]));
        assert!(
            refused.wait().code() == Some(1) && refused.output().contains("cannot listen on 127.0.0.1:7117")
        );
    });
}

#[test]
fn the_page_says_that_it_waits_until_the_first_interval_has_ended() {
    isolated(|| {
        Agent::configure_with("collection_interval: 1h", &[("viewer", "")], "");
        let (mut agent, mut browser) = (Agent::from_file(), Browser::start());
        browser.open(&agent.0.viewer_url());
        assert_eq!(browser.text("#empty-title"), "Waiting for the first profile");
    });
}

#[test]
fn the_live_page_follows_the_window_and_a_restart() {
    isolated(|| {
        spin_with_leaf("first_leaf", "first", &[]);
        spin_with_leaf("second_leaf", "second", &[]);
        let settings = format!(
            "endpoint: '127.0.0.1:8117', token: {TOKEN}, allowed_hosts: [node.example], retention: 3s"
        );
        let agent = start(&settings);
        let answer = |request: &str| ask("127.0.0.1:8117", request, "node.example");
        assert_eq!(status(&answer("GET /profiles")), "401");
        assert_eq!(status(&answer(&format!("GET /profiles?token={TOKEN}"))), "200");
        assert_eq!(status(&answer(&format!("GET /profiles?token={TOKEN}&from=soon"))), "400");

        let mut browser = Browser::start();
        browser.open(&format!("http://localhost:8117/?token={TOKEN}#search=_leaf"));
        let lists = |name: &str| format!("document.querySelector('td.name')?.textContent == '{name}'");
        let first = Running::start(&mut command(&["./first", "600000"]));
        browser.wait_for(&lists("first_leaf"));
        drop(first);
        let _second = Running::start(&mut command(&["./second", "600000"]));
        browser.wait_for(&format!(
            "{} && document.querySelectorAll('td.name').length == 1",
            lists("second_leaf")
        ));

        browser.tolerates_failed_requests = true;
        let recording = Recording { log: agent.stop(), samples: Samples(Vec::new()) };
        assert!(!recording.log.contains(TOKEN), "{}", recording.log);
        assert_eq!(
            (recording.figure("exported"), recording.figure("dropped")),
            (recording.figure("reported"), 0)
        );
        browser.wait_for("document.querySelector('#live').textContent.includes('does not answer')");

        let _agent = start(&settings);
        let _first = Running::start(&mut command(&["./first", "600000"]));
        browser.wait_for("document.querySelector('tbody').textContent.includes('first_leaf')");
        browser.press("p");
        assert_eq!(browser.text("#live"), "Paused");
    });
}

#[test]
fn a_reload_changes_the_token_and_keeps_the_port_and_the_profiles() {
    isolated(|| {
        compile("spin.c", "spin", &["-DLEAF=before_reload"]);
        let mut agent = start("");
        let url = agent.0.viewer_url();
        shell("./spin 300");
        let mut reload = |settings: &str, count: usize| {
            configure(settings);
            agent.0.signal(Signal::HUP);
            wait_until("it has reloaded", || {
                agent.0.is_alive() && agent.0.output().matches("reloaded the").count() == count
            });
            ask(USUAL_ADDRESS, &format!("GET {}", parts_of(&url).1), "localhost")
        };
        assert_eq!(status(&reload("window_mib: 1", 1)), "200");
        assert_eq!(status(&reload("endpoint: localhost:7117", 2)), "200");
        assert_eq!(status(&reload(&format!("token: {TOKEN}"), 3)), "401");

        let mut browser = Browser::start();
        browser.open(&format!("http://{USUAL_ADDRESS}/?token={TOKEN}"));
        browser.wait_for("document.querySelector('tbody').textContent.includes('before_reload')");
    });
}

#[test]
#[ignore = "make test-all"]
fn containers_and_versions_are_filters() {
    isolated(|| {
        let docker = Docker::start();
        let mut agent = start("");
        for (name, version) in [("cart", "1"), ("search", "2")] {
            docker.run(
                &format!("-d --name={name} -e OTEL_RESOURCE_ATTRIBUTES=service.version={version}"),
                "/spin 600000",
            );
        }
        let mut browser = Browser::start();
        browser.open(&agent.0.viewer_url());
        browser.wait_for(
            "['cart', 'search'].every((name) => document.querySelector(`#filter-container [value=${name}]`))",
        );
        browser.select("#filter-container", "cart");
        assert!(browser.has_frame("inside"));
        let versions = browser
            .evaluate("[...document.querySelector('#filter-version').options].map((option) => option.value)");
        assert!(
            versions
                .as_array()
                .is_some_and(|versions| versions.contains(&"1".into()) && !versions.contains(&"2".into()))
        );
    });
}

#[test]
fn a_bad_viewer_block_is_refused_without_its_secret() {
    isolated(|| {
        for (settings, message) in [
            ("token: hunter2", "expected a token of at least 16"),
            ("endpoint: 7117", "expected a host and a port"),
            ("window_mib: 0", "expected a whole number of MiB"),
            ("allowed_hosts: ['node:80']", "without a port"),
            ("port: 1", "unknown key `port`"),
        ] {
            configure(settings);
            let mut validate = Running::start(&mut stacktap(&["validate", "--config", "stacktap.yaml"]));
            let (status, error) = (validate.wait().code(), validate.output());
            assert!(
                status == Some(2) && error.contains("stacktap.yaml:3:") && error.contains(message),
                "{error}"
            );
            assert!(!error.contains("hunter2"));
        }
    });
}
