//! The log is quiet, and never holds up the profiles.

use std::io::{self, BufRead, BufReader, PipeWriter, Write};
use std::process::{Child, Command};

use rustix::process::{Pid, Signal, kill_process};
use stacktap_integration::mock::{Mock, Reply};
use stacktap_integration::telemetry::Metrics;
use stacktap_integration::*;

use crate::export::spinner;

/// Both of its output streams are this pipe, which is full.
fn start_on_full_pipe(mut command: Command, mut pipe: PipeWriter) -> Child {
    let size = rustix::param::page_size();
    // SAFETY: the descriptor is an open pipe, and the call takes only numbers.
    let set = unsafe { libc::fcntl(std::os::fd::AsRawFd::as_raw_fd(&pipe), libc::F_SETPIPE_SZ, size) };
    assert_eq!(set as usize, size);
    pipe.write_all("\n".repeat(size).as_bytes()).unwrap();
    command.stdout(pipe.try_clone().unwrap()).stderr(pipe).spawn().unwrap()
}

fn signal(child: &Child, signal: Signal) {
    kill_process(Pid::from_child(child), signal).unwrap();
}

fn assert_ends_well(mut child: Child) {
    wait_until("it ends", || child.try_wait().unwrap().is_some());
    assert!(child.wait().unwrap().success());
}

/// Each of these exporters logs a summary of each batch.
fn start_talkative_agent(debug_exporters: usize, pipe: PipeWriter) -> Child {
    let debug = (0..debug_exporters).map(|number| (format!("debug/{number}"), ""));
    let exporters = Vec::from_iter(debug.chain([("otlp_grpc".into(), Agent::TO_COLLECTOR)]));
    Agent::configure_with("frequency: 199, collection_interval: 100ms", &exporters, "");
    start_on_full_pipe(stacktap(&["run", "--config=stacktap.yaml"]), pipe)
}

#[test]
fn a_healthy_agent_says_only_where_its_profiles_go() {
    isolated(|| {
        let (_spin, server) = (spinner(), Mock::start(false, |_, _| Reply::default()));
        let cgroup = Cgroups::with_memory(512 << 20);
        let url = format!("{}/hunter2", server.endpoint);
        let destination = format!("a profile goes to otlp_http ({}) every 10s", server.endpoint);
        for (endpoint, exporter, expected) in [
            (
                "",
                "viewer",
                &["the flame graph is at http://127.0.0.1:", "a profile goes to viewer every 10s"][..],
            ),
            (&url, "otlp_http", &[&destination]),
        ] {
            let mut command = cgroup.command("", &[&built("release/stacktap"), "run"]);
            let agent = Agent::launch(command.env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint));
            // The last batch leaves at once, and all that a batch logs is in by the end.
            wait_until("it has samples", || Metrics::scrape().sum("samples_taken_total", "") > 0.0);
            let log = agent.stop();
            let totals = ["stopped sampling: ", &format!("{exporter}: exported=")];
            let expected = [expected, &totals].concat();
            let is_expected = log.lines().zip(&expected).all(|(line, words)| line.contains(words));
            assert!(is_expected && log.lines().count() == expected.len(), "{log}");
        }
        assert_eq!(server.received()[0].target, "/hunter2/v1development/profiles");
    });
}

#[test]
fn with_a_full_pipe_it_exports_reloads_and_stops() {
    isolated(|| {
        let (_spin, collector, (_unread, pipe)) = (spinner(), Collector::start(), io::pipe().unwrap());
        let agent = start_talkative_agent(1, pipe);
        wait_until("batches arrive", || collector.requests().len() > 2);
        signal(&agent, Signal::HUP);
        wait_until("it has reloaded", || Metrics::scrape().sum("reloads_total", "success") == 1.0);
        let so_far = collector.requests().len();
        wait_until("more arrive", || collector.requests().len() > so_far + 2);
        signal(&agent, Signal::TERM);
        assert_ends_well(agent);
    });
}

#[test]
fn dropped_lines_are_counted_and_told_of_and_the_last_ones_arrive() {
    isolated(|| {
        let (_spin, collector, (reader, pipe)) = (spinner(), Collector::start(), io::pipe().unwrap());
        let agent = start_talkative_agent(200, pipe);
        let dropped = || Metrics::scrape().sum("log_lines_dropped_total", "");
        wait_until("lines are dropped", || !collector.samples().is_empty() && dropped() > 0.0);
        let (counted, mut lines) = (dropped(), BufReader::new(reader).lines().map(Result::unwrap));
        let notice = lines.find(|line| line.contains("lines were dropped")).unwrap();
        assert!(notice.split_whitespace().nth(2).unwrap().parse::<f64>().unwrap() >= counted, "{notice}");
        signal(&agent, Signal::TERM);
        let last = lines.last().unwrap();
        assert!(last.contains("otlp_grpc: exported="), "{last}");
        assert_ends_well(agent);
    });
}

#[test]
fn with_a_full_pipe_record_still_writes_its_file() {
    alone(|| {
        let (_spin, (_unread, pipe)) = (spinner(), io::pipe().unwrap());
        let recorder = stacktap(&["record", "--log-level=debug", "-d", "300ms", "-o", "out.otlp"]);
        assert_ends_well(start_on_full_pipe(recorder, pipe));
        decode_request(&std::fs::read("out.otlp").unwrap()).of("spin").assert_calls("main;a;b;c");
    });
}
