//! The history of the `viewer` exporter.

use std::fs;
use std::time::{Duration, SystemTime};

use rustix::process::Signal;
use stacktap_integration::workloads::spin_with_leaf;
use stacktap_integration::*;

const RECEIVER: &str = "frequency: 199, collection_interval: 200ms";

fn start(viewer: &str) -> Agent {
    Agent::configure_with(RECEIVER, &[("viewer", viewer)], "");
    Agent::from_file()
}

fn nanos_in(function: &str, arguments: &[&str]) -> f64 {
    report(&[&["--match", function], arguments].concat())["matched"].as_f64().unwrap()
}

fn now() -> String {
    shell("date -u +%FT%T.%NZ").trim().into()
}

#[test]
fn the_history_outlives_a_kill_and_answers_by_time() {
    isolated(|| {
        spin_with_leaf("before_kill", "early", &[]);
        spin_with_leaf("after_kill", "late", &[]);
        assert!(
            refusal(&mut stacktap(&["report"])).contains("/var/lib/stacktap/history: it holds no history")
        );
        let mut agent = start("");
        shell("./early 300");
        let middle = now();
        wait_until("the disk has all of that", || {
            report(&["--from", &middle])["to"].is_string() && nanos_in("before_kill", &[]) > 0.0
        });
        let before = nanos_in("before_kill", &[]);
        agent.0.signal(Signal::KILL);
        agent.0.wait();
        assert_eq!(shell("stat -c %a /var/lib/stacktap/history{,/*} | xargs").trim(), "700 600 600 600");
        shell(&format!("cp {} stacktap", built("release/stacktap")));
        let stranger = &mut command(&[
            "setpriv",
            "--reuid=65534",
            "--regid=65534",
            "--clear-groups",
            "./stacktap",
            "report",
        ]);
        assert!(refusal(stranger).contains("only its owner can read it"));

        let mut agent = start("");
        let page = agent.0.viewer_url();
        Agent::configure_with(RECEIVER, &[("viewer", "storage: { size_mib: 9, retention: 2h }")], "");
        agent.reload("reloaded the");
        assert_eq!(nanos_in("before_kill", &[&page]), before);
        let mut browser = Browser::start();
        browser.open(&format!("{page}#search=_kill"));
        browser.evaluate("window.realFetch = fetch; window.fetch = () => Promise.reject(new Error()); 0");
        browser.select("#period", "1");
        browser.wait_for("document.querySelector('#empty-title').textContent.endsWith('cannot be read')");
        browser.evaluate("window.fetch = realFetch; app.choose({})");
        browser.wait_for("document.querySelector('td.name')?.textContent == 'before_kill'");
        browser.press("p");
        assert_ne!(browser.evaluate("document.querySelector('#live').textContent"), "Paused");
        let hour_ago =
            (SystemTime::now() - Duration::from_secs(3600)).duration_since(SystemTime::UNIX_EPOCH).unwrap();
        browser.open(&format!("{page}#period=1-{}", hour_ago.as_millis()));
        browser.wait_for(
            "document.querySelector('#empty-title').textContent == 'The history has nothing of this period'",
        );
        drop(browser);

        // The last interval is still open when the agent is stopped.
        shell("./late 100");
        let log = agent.stop();
        assert!(!log.contains("history"), "{log}");
        let amounts =
            |arguments: &[&str]| ["before_kill", "after_kill"].map(|name| nanos_in(name, arguments));
        let after = amounts(&[])[1];
        assert!(before > 2e8 && after > 6e7, "{before} {after}");
        assert_eq!(
            [amounts(&["--to", &middle]), amounts(&["--from", &middle]), amounts(&["--from=1h"])],
            [[before, 0.0], [0.0, after], [before, after]]
        );

        shell("mkdir copy; cp /var/lib/stacktap/history/* copy; mount --bind -o ro copy copy");
        assert_eq!(amounts(&["copy"]), [before, after]);
    });
}

#[test]
fn a_viewer_that_is_renamed_keeps_its_history_and_its_url() {
    isolated(|| {
        spin_with_leaf("after_reload", "spin", &[]);
        let mut agent = start("");
        let page = agent.0.viewer_url();
        Agent::configure_with(RECEIVER, &[("viewer/renamed", "")], "");
        agent.reload("reloaded the");
        shell("./spin 200");
        wait_until("the disk has that", || nanos_in("after_reload", &[]) > 0.0);
        assert!(nanos_in("after_reload", &[&page]) > 0.0);
    });
}

#[test]
fn a_full_disk_loses_nothing_that_memory_can_hold() {
    isolated(|| {
        spin_with_leaf("with_room", "early", &[]);
        spin_with_leaf("without_room", "late", &[]);
        shell("mkdir disk; mount -t tmpfs -o size=4m none disk");
        let mut agent = start("storage: { directory: disk/history }");
        let page = agent.0.viewer_url();
        shell("./early 200");
        wait_until("it is on the disk", || nanos_in("with_room", &["disk/history"]) > 0.0);

        shell("! cat /dev/zero >disk/filling 2>/dev/null");
        agent.0.wait_for_output("cannot write the history in disk/history: ");
        shell("./late 200");
        wait_until("the agent has it", || nanos_in("without_room", &[&page]) > 0.0);
        assert!(
            nanos_in("with_room", &["disk/history"]) > 0.0
                && nanos_in("without_room", &["disk/history"]) == 0.0
        );

        shell("rm disk/filling");
        agent.0.wait_for_output("is written again");
        let recording = agent.figures();
        assert_eq!(recording.log.matches("cannot write").count(), 1, "{}", recording.log);
        let period = 1_000_000_000 / 199;
        assert!(
            report(&["disk/history"])["total"].as_u64().unwrap() >= recording.figure("reported") * period
        );
        assert!(nanos_in("without_room", &["disk/history"]) > 1e8);
    });
}

#[test]
fn only_the_default_folder_may_be_done_without() {
    isolated(|| {
        spin_with_leaf("in_memory", "spin", &[]);
        fs::write("/var/lib/stacktap", "").unwrap();
        let mut agent = start("");
        shell("./spin 200");
        Agent::configure_with(RECEIVER, &[("viewer", "window_mib: 2")], "");
        agent.reload("reloaded the");
        let page = agent.0.viewer_url();
        wait_until("the agent has the samples", || nanos_in("in_memory", &[&page]) > 0.0);
        let log = agent.stop();
        assert_eq!(log.matches("so the viewer keeps profiles only in memory").count(), 1, "{log}");

        let _first = start("storage: { directory: shared }");
        let mut second = Running::start(&mut stacktap(&["run", "--config", "stacktap.yaml"]));
        assert_eq!(second.wait().code(), Some(1));
        assert!(
            second.output().contains("cannot keep a history in shared: another agent"),
            "{}",
            second.output()
        );
    });
}
