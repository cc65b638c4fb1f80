//! `stacktap dump`, on deadlocks, against each runtime's own dump.

use rustix::process::Signal;
use serde_json::Value;
use stacktap_integration::workloads::{compile, script};
use stacktap_integration::*;

use super::{compile_waiter, java_threads};

fn dump(process: &Running) -> Value {
    let text = run(&mut stacktap(&["dump", "--format=json", &process.pid().to_string()]));
    serde_json::from_str::<Value>(&text).unwrap()["processes"][0].take()
}

/// `FUNCTION:LINE` for the frames of one kind, leaf first, of each group that waits for a lock.
fn locked(groups: &Value, kind: &str, function: impl Fn(&str) -> Option<&str>) -> Vec<Vec<String>> {
    let stack = |group: &Value| {
        let frames = group["stack"].as_array().unwrap().iter().filter(|frame| frame["kind"] == kind);
        frames
            .filter_map(|frame| Some(format!("{}:{}", function(frame["function"].as_str()?)?, frame["line"])))
            .collect()
    };
    sorted(groups.as_array().unwrap().iter().filter(|group| group["wait"] == "lock").map(stack))
}

#[track_caller]
fn sorted(stacks: impl Iterator<Item = Vec<String>>) -> Vec<Vec<String>> {
    let mut stacks = Vec::from_iter(stacks);
    stacks.sort();
    assert_eq!(stacks.len(), 2, "{stacks:?}");
    stacks
}

/// The stacks of a program's own dump, each after `separator`, that pass through `take`.
fn own(output: &str, separator: &str, frames: impl Fn(&str) -> Vec<String>) -> Vec<Vec<String>> {
    sorted(output.split(separator).filter(|stack| stack.contains("take")).map(frames))
}

#[test]
fn a_deadlock_in_c_has_the_lines_of_its_two_calls() {
    isolated(|| {
        compile("waits/blocked.c", "blocked", &["-pthread", "-g"]);
        let process = Running::start(&mut command(&["./blocked"]));
        let waits = || shell(&format!("cat /proc/{}/task/*/wchan", process.pid()));
        wait_until("both threads are stuck", || waits().matches("futex").count() == 2);
        let found =
            locked(&dump(&process)["threads"], "native", |name| name.contains("_then_").then_some(name));
        assert_eq!(found, [["a_then_b:8"], ["b_then_a:9"]]);
    });
}

#[test]
fn a_deadlock_in_python_has_python_s_own_stacks() {
    isolated(|| {
        let mut process = Running::ready(&["/usr/bin/python3", &script("waits/threads.py"), "deadlock"]);
        let found = locked(&dump(&process)["threads"], "cpython", |name| name.rsplit('.').next());
        process.signal(Signal::USR1);
        process.wait_for_output("<module>");
        let frame = |line: &str| {
            line.split_once(", line ")?.1.split_once(" in ").map(|(line, name)| format!("{name}:{line}"))
        };
        assert_eq!(
            found,
            own(&process.output(), "hread 0x", |stack| stack.lines().filter_map(frame).collect())
        );
    });
}

#[test]
fn a_deadlock_in_ruby_has_ruby_s_own_stacks() {
    isolated(|| {
        let process =
            Running::ready(&[&built("rig/ruby-4.0/bin/ruby"), &script("waits/threads.rb"), "deadlock"]);
        let frame = |line: &str| {
            line.split_once(".rb:")?
                .1
                .split_once(":in ")
                .map(|(line, name)| format!("{}:{line}", name.trim_matches('\'')))
        };
        let expected = own(&process.output(), "thread\n", |stack| stack.lines().filter_map(frame).collect());
        assert_eq!(locked(&dump(&process)["threads"], "ruby", |name| Some(name)), expected);
    });
}

#[test]
fn a_deadlock_in_java_has_java_s_own_stacks() {
    isolated(|| {
        let process = java_threads();
        // Java's own traces hide these.
        let found = locked(&dump(&process)["threads"], "jvm", |name| {
            (!name.starts_with('[') && !name.contains("$$Lambda") && !name.ends_with("runWith"))
                .then_some(name)
        });
        let is_frame =
            |line: &&str| line.contains(':') && !line.contains("$$Lambda") && !line.contains("runWith");
        assert_eq!(
            found,
            own(&process.output(), "thread\n", |stack| stack
                .lines()
                .filter(is_frame)
                .map(String::from)
                .collect())
        );
    });
}

#[test]
fn a_deadlock_in_go_has_go_s_own_stacks() {
    isolated(|| {
        let process = Running::ready(&[&built("rig/gowaits"), "deadlock"]);
        let is_shown = |name: &str| {
            !name.starts_with("runtime.") && !name.contains(".gowrap") && !name.starts_with("created by")
        };
        let found = locked(&dump(&process)["tasks"], "go", |name| is_shown(name).then_some(name));
        let frames = |stack: &str| {
            let lines: Vec<_> = stack.lines().skip(1).collect();
            let frame = |[call, place]: &[&str; 2]| {
                let (name, line) = (call.rsplit_once('(')?.0, place.rsplit_once(':')?.1.split(' ').next()?);
                is_shown(name).then(|| format!("{name}:{line}"))
            };
            lines.as_chunks().0.iter().filter_map(frame).collect()
        };
        assert_eq!(found, own(&process.output(), "\n\n", frames));
    });
}

#[test]
fn equal_threads_are_grouped_and_one_that_runs_has_its_stack() {
    isolated(|| {
        compile_waiter("crowd");
        let crowd = Running::ready(&["env", "OTEL_SERVICE_NAME=crowd", "./crowd", "200", "spin"]);
        let _other = Running::ready(&["./crowd", "1"]);
        let text = run(&mut stacktap(&["dump", "--target=service.name=crowd", "--kernel-stacks"]));
        let [process, spinning, resting] = Vec::from_iter(text.split("\n\n"))[..] else { panic!("{text}") };
        assert_eq!(process, format!("Process {} (crowd): 201 threads", crowd.pid()));
        assert!(
            spinning.starts_with(&format!("Thread {} (crowd): running", crowd.pid()))
                && spinning.contains("\n    spin "),
            "{text}"
        );
        assert!(resting.starts_with("200 threads, ") && resting.contains("…: sleeping (timer)\n"), "{text}");
        assert!(resting.contains("\n    do_syscall_64") && resting.contains("\n    rest "), "{text}");

        crowd.signal(Signal::STOP);
        wait_until("it has stopped", || {
            dump(&crowd)["threads"].as_array().unwrap().iter().all(|group| group["state"] == "stopped")
        });
        assert!(refusal(&mut stacktap(&["dump", "999999"])).contains("there is no process 999999"));
    });
}

#[test]
fn threads_that_begin_after_the_moment_are_left_out() {
    isolated(|| {
        let program = "import threading, time\nprint('ready', flush=True)\nwhile True: threading.Thread(target=time.sleep, args=[0.05]).start(); time.sleep(0.01)";
        let found = dump(&Running::ready(&["/usr/bin/python3", "-c", program]));
        let groups = found["threads"].as_array().unwrap();
        assert!(groups.len() >= 2 && groups.iter().all(|group| group["state"] != "unknown"), "{found}");
    });
}

#[test]
fn suspended_tasks_follow_the_threads() {
    isolated(|| {
        let process =
            Running::ready(&["/usr/bin/python3", &script("waits/tasks.py"), "plain", "999", "3000"]);
        let text = run(&mut stacktap(&["dump", &process.pid().to_string()]));
        assert!(text.contains("\n3000 tasks: suspended (lock)\n    Event.wait  /usr/lib/python3"), "{text}");
    });
}
