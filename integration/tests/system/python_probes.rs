//! Python stacks from the function probes, of a copy of Debian's interpreter.

use stacktap_integration::workloads::script;
use stacktap_integration::*;

const FLAGS: [&str; 3] = ["--no-python", "--python-probes", "./python3"];

fn scripts_of(sample: &Sample) -> Vec<&str> {
    sample.frames.iter().filter(|frame| frame.is_script()).map(|frame| &*frame.name).collect()
}

fn program(code: &str) -> String {
    shell("cp /usr/bin/python3 .");
    format!("import sys, os; sys.path.append('{}'); from oracle import *\n{code}", script("python"))
}

#[test]
fn they_are_attached_to_any_event() {
    alone(|| {
        let code = program(
            "def fail(): raise ValueError\ndef items(): yield probe(300)\n\
             def deep(left):\n try: fail()\n except ValueError: pass\n return deep(left - 1) if left else (os.getppid(), sorted([0], key=lambda _: list(items())))\n\
             deep(200)",
        );
        let events =
            ["-e", "cpu", "-e", "tracepoint:syscalls:sys_enter_getppid", "--", "./python3", "-c", &code];
        let samples = Recorder::start(&[&FLAGS[..], &events].concat()).finish().samples;
        let callers = [&["<module>"][..], &["deep"; 201]].concat();
        let expected = [&callers[..], &["<lambda>", "items", "probe", "spin", "count"]].concat();
        let counting = samples.of_event("cpu").within("count");
        counting
            .assert_share(0.99, "the stack", |sample| sample.is_whole() && scripts_of(sample) == expected);
        counting.assert_share(1.0, "the file", |sample| {
            sample.frame("count").unwrap().file == script("python/oracle.py")
        });
        assert_eq!(samples.of_event("tracepoint").iter().map(scripts_of).collect::<Vec<_>>(), [callers]);
    });
}

#[test]
fn calls_that_began_unseen_are_marked_and_never_made_up() {
    alone(|| {
        let code = program(
            "def outer():\n print('ready', flush=True); input(); probe(300)\n if not os.fork(): child()\n os.wait()\ndef child(): probe(300); os._exit(0)\nouter()",
        );
        let mut process = Running::ready(&["./python3", "-c", &code]);
        let recorder = Recorder::start(&[&FLAGS[..], &["-p", &process.pid().to_string()]].concat());
        process.release();
        let samples = recorder.finish().samples.within("count");
        samples.assert_share(1.0, "marked, with only what was seen", |sample| {
            sample.frames[0].name == "[truncated: python calls missed]"
                && ["child", "probe", "spin", "count"].ends_with(&scripts_of(sample))
        });
    });
}
