//! Docker answers only after a container has been sampled, and has ended.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use serde_json::{Value, json};
use stacktap_discovery::{Decision, DockerOptions, Membership};
use stacktap_integration::wait_until;
use stacktap_model::Attribute;
use stacktap_replay::{Fixture, Stack, World, default_options};

use crate::native_stack;

const PID: u32 = 1000;
const ID: &str = "4f66ad9a0b2e4f66ad9a0b2e4f66ad9a0b2e4f66ad9a0b2e4f66ad9a0b2e4f66";

/// Serves the three requests with which a client begins, for a daemon that has removed its one container.
fn answer(mut client: UnixStream, labels: &Value) {
    let mut lines = BufReader::new(client.try_clone().unwrap()).lines().map_while(Result::ok);
    while let Some(request) = lines.next() {
        lines.find(String::is_empty);
        let path = request.strip_prefix("GET ").and_then(|rest| rest.split(' ').next()).unwrap();
        let body = match path.split_once('?').unwrap_or((path, "")) {
            ("/version", _) => json!({"Components": [{"Name": "Engine", "Version": "20.10.24"}]}).to_string(),
            ("/containers/json", _) => "[]".into(),
            ("/events", query) if query.contains("until=") => {
                let event = json!({"Type": "container", "Action": "destroy", "Actor": {"ID": ID, "Attributes": labels}});
                format!("{event}\n")
            }
            // The stream of further events stays open, and empty.
            ("/events", _) => {
                client.write_all(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n").unwrap();
                continue;
            }
            _ => return client.write_all(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n").unwrap(),
        };
        write!(
            client,
            "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        )
        .unwrap();
    }
}

fn start_daemon(socket: &Path, labels: Value) {
    let listener = UnixListener::bind(socket).unwrap();
    std::thread::spawn(move || {
        for client in listener.incoming() {
            let labels = labels.clone();
            std::thread::spawn(move || answer(client.unwrap(), &labels));
        }
    });
}

/// Gives what is exported once `wait` has passed and, if there are labels, the daemon has given them.
fn export_after(wait: Duration, labels: Option<Value>) -> (Vec<Stack>, World) {
    let folder = tempfile::tempdir().unwrap();
    let (socket, cgroup) = (folder.path().join("docker.sock"), format!("/system.slice/docker-{ID}.scope"));
    let (mut world, mut options) = (World::without_agent(), default_options());
    options.discovery.docker =
        Some(DockerOptions { endpoints: vec![format!("unix://{}", socket.display())], labels: Vec::new() });
    world.start_agent(&options);
    world.spawn(PID, &Fixture::load("program-first"));
    world.move_to_cgroup(PID, &cgroup);
    world.tick(PID);
    world.exit(PID);
    assert!(world.export().is_empty(), "the container may have opted out");

    if let Some(labels) = labels {
        start_daemon(&socket, labels);
        let membership = Membership::of(&cgroup);
        wait_until("the daemon has answered", || {
            world.discovery().decide(&membership, None) != Decision::Undecided
        });
    }
    world.pass(wait);
    (world.export(), world)
}

#[test]
fn held_samples_leave_with_the_names_that_come_late() {
    let (stacks, _) =
        export_after(Duration::from_secs(20), Some(json!({"name": "cart", "image": "shop/cart:7"})));
    let [stack] = &stacks[..] else { panic!("{stacks:?}") };
    assert_eq!(stack.folded(), native_stack("first", "first"));
    assert!(
        stack.resource.attributes.contains(&Attribute::text("container.name", "cart")),
        "{:?}",
        stack.resource
    );
}

#[test]
fn held_samples_never_leave_if_their_container_turns_out_to_have_opted_out() {
    let labels = json!({"name": "vault", "image": "vault:1", "stacktap/profile": "false"});
    let (stacks, mut world) = export_after(Duration::from_secs(20), Some(labels));
    assert_eq!((stacks.len(), world.statistics().excluded), (0, 1));
}

#[test]
fn held_samples_are_dropped_and_counted_if_no_answer_comes() {
    let (stacks, mut world) = export_after(default_options().discovery.targets.decision_wait, None);
    assert_eq!((stacks.len(), world.statistics().dropped_undecided), (0, 1));
}
