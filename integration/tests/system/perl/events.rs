//! Perl's frames on other events than `cpu`, and in `dump`.

use serde_json::Value;
use stacktap_integration::workloads::script;
use stacktap_integration::*;

use super::SYSTEM;

/// For each group of threads: what it waits for, and its script frames as the oracle prints them.
fn dump(process: &Running) -> Vec<(String, String)> {
    let text = run(&mut stacktap(&["dump", "--format=json", &process.pid().to_string()]));
    let text_of = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let group = |group: &Value| {
        let frames = group["stack"].as_array().unwrap().iter().rev().filter(|frame| frame["kind"] == "perl");
        let frames = frames.map(|frame| {
            format!("{}\t{}\t{}", text_of(&frame["function"]), text_of(&frame["file"]), frame["line"])
        });
        (text_of(&group["wait"]), Vec::from_iter(frames).join("\t"))
    };
    let dump: Value = serde_json::from_str(&text).unwrap();
    dump["processes"][0]["threads"].as_array().unwrap().iter().map(group).collect()
}

fn wait_until_threads_sleep(process: &Running, place: &str, count: usize) {
    let places = || shell(&format!("cat /proc/{}/task/*/wchan", process.pid()));
    wait_until("the threads sleep", || places().matches(place).count() == count);
}

#[test]
fn a_dump_has_perl_s_own_stack() {
    isolated(|| {
        let perl = Running::ready(&[SYSTEM, &script("perl/parked.pl"), "asleep"]);
        wait_until_threads_sleep(&perl, "nanosleep", 1);
        let (threads, output) = (dump(&perl), perl.output());
        let printed = output.lines().find_map(|line| line.strip_prefix("stack\t")).unwrap();
        let callers = threads.iter().map(|(wait, stack)| (&**wait, stack.split("\tspin").next().unwrap()));
        assert_eq!(Vec::from_iter(callers), [("timer", printed)]);
    });
}

#[test]
fn a_worker_in_its_queue_is_idle_and_one_at_a_semaphore_is_not() {
    isolated(|| {
        let perl = Running::ready(&[SYSTEM, &script("perl/queues.pl")]);
        wait_until_threads_sleep(&perl, "futex", 3);
        let threads = dump(&perl);
        let wait_of = |name| threads.iter().find(|(_, stack)| stack.contains(name)).map(|(wait, _)| &**wait);
        assert_eq!(
            ["main::work", "main::take_turn"].map(wait_of),
            [Some("idle"), Some("lock")],
            "{threads:#?}"
        );
    });
}

#[test]
fn waits_and_allocations_have_script_frames() {
    isolated(|| {
        let code = "require $ARGV[0]; my @kept; sub nap { select undef, undef, undef, 0.02 } \
                    sub keep { push @kept, 'x' x (1 << 20) } for (1 .. 20) { nap(); keep() }";
        let cases =
            [("off_cpu", "off_cpu", &["main::nap", "select"][..]), ("alloc", "alloc_space", &["main::keep"])];
        for (event, kind, calls) in cases {
            let mut perl = Running::ready(&["env", "HELD=1", SYSTEM, "-e", code, &script("perl/oracle.pl")]);
            let recorder = Recorder::start(&["-e", event, "-p", &perl.pid().to_string()]);
            perl.release();
            perl.finish();
            let samples = recorder.finish().samples.of_event(kind);
            let own = samples.within(calls[0]);
            own.assert_share(1.0, event, |sample| {
                sample.is_whole()
                    && sample.passes_through(&[&["__libc_start_main", "(top level)"], calls].concat())
            });
        }
    });
}
