//! PHP's frames among native ones and the kernel's, on each kind of event.

use serde_json::Value;
use stacktap_integration::*;

use super::{MAIN, php, record_held, strings, workload};

/// With only the native functions that a stripped PHP names.
const CALLS: &[&str] = &[
    "__libc_start_main",
    "execute_ex",
    "{main}",
    "usort",
    "zend_call_function",
    "execute_ex",
    "compare",
    "array_map",
    "zend_call_function",
    "execute_ex",
    "{closure",
    "probe",
    "spin",
];

fn record_mixed(php: &[String], event: &str, work: [&str; 2]) -> Samples {
    record_held(&["--interpreter-frames", "-e", event], php, &[&workload("mixed"), work[0], work[1]]).samples
}

#[track_caller]
fn assert_order(samples: &Samples, leaves: &[&str]) {
    let order = [CALLS, leaves].concat();
    samples.assert_share(0.99, "the order of calls", |sample| {
        sample.is_whole() && sample.passes_through(&order)
    });
}

pub fn assert_order_down_to_the_kernel(php: &[String]) {
    let samples = record_mixed(php, "cpu", ["in_kernel", "500"]).within("random_bytes");
    assert_order(&samples.within("do_syscall_64"), &["in_kernel", "random_bytes", "entry_SYSCALL_64"]);
}

#[test]
fn on_a_cpu() {
    isolated(|| assert_order_down_to_the_kernel(&php(MAIN)));
}

#[test]
fn off_a_cpu() {
    isolated(|| {
        let samples =
            record_mixed(&php(MAIN), "off_cpu", ["in_sleep", "10"]).within("usleep").within("[sleeping]");
        assert_order(&samples, &["in_sleep", "usleep", "nanosleep", "entry_SYSCALL_64"]);
        samples.assert_share(0.99, "a timer", |sample| sample.attribute("stacktap.wait") == "timer");
    });
}

#[test]
fn in_malloc() {
    isolated(|| {
        let php = [vec!["env".into(), "USE_ZEND_ALLOC=0".into()], php(MAIN)].concat();
        let samples = record_mixed(&php, "alloc", ["in_allocator", "100"]).of_event("alloc_space");
        assert_order(&samples.within("str_repeat"), &["in_allocator", "str_repeat"]);
    });
}

#[test]
fn in_a_dump() {
    isolated(|| {
        let process =
            Running::ready(&[&strings(&php(MAIN))[..], &[&workload("mixed"), "for_ever", "1000"]].concat());
        process.wait_until_reading();
        let text = run(&mut stacktap(&["dump", "--format=json", &process.pid().to_string()]));
        let dump: Value = serde_json::from_str(&text).unwrap();
        let stack = dump["processes"][0]["threads"][0]["stack"].as_array().unwrap();
        let show = |frame: &Value| {
            format!(
                "{}\t{}\t{}",
                frame["function"].as_str().unwrap(),
                frame["file"].as_str().unwrap(),
                frame["line"]
            )
        };
        let frames = Vec::from_iter(stack.iter().rev().filter(|frame| frame["kind"] == "php").map(show));
        let [callers @ .., _spin, waiter, reader] = &frames[..] else { panic!("{text}") };
        assert!(process.output().contains(&format!("stack\t{}\n", callers.join("\t"))), "{text}");
        assert_eq!(
            [waiter, reader],
            ["for_ever", "fgets"].map(|name| format!("{name}\t{}\t24", workload("mixed"))).each_ref()
        );
    });
}
