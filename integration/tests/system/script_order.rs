//! Script frames are in their true order, or the stack is marked.

use stacktap_integration::workloads::{compile, script};
use stacktap_integration::*;

const EVAL: &str = "_PyEval_EvalFrameDefault";

/// The moments in question last a few instructions, so this samples often.
fn record_closely(command: &[&str]) -> Recording {
    Recorder::start(&[&["-F", "4999", "--interpreter-frames", "--"], command].concat()).finish()
}

fn script_names(sample: &Sample) -> Vec<&str> {
    sample.frames.iter().filter(|frame| frame.is_script()).map(|frame| &*frame.name).collect()
}

/// From the first sample with this function to the last.
fn during(samples: &Samples, function: &str) -> Samples {
    let within = samples.within(function);
    let times = || within.iter().map(|sample| sample.unix_nanos);
    let span = times().min().unwrap()..=times().max().unwrap();
    samples.filter(|sample| span.contains(&sample.unix_nanos))
}

fn assert_python_callbacks(name: &str) {
    let recording = record_closely(&[&interpreter!(name), &script("python/callbacks.py"), "0.6"]);
    let samples = during(&recording.samples, "serve");
    let calls: [&[&str]; 5] = [
        &["from_c", "numbers"],
        &["from_python", "numbers"],
        &["through_another", "relayed", "numbers"],
        &["in_another", "mapped", "numbers"],
        &["as_key", "weigh"],
    ];
    samples.assert_share(0.998, "whole", Sample::is_whole);
    samples.filter(Sample::is_whole).assert_share(1.0, "its callers, in order", |sample| {
        let names = script_names(sample);
        let callees = names.strip_prefix(&["<module>", "serve"]);
        callees.is_some_and(|callees| calls.iter().any(|calls| calls.starts_with(callees)))
            && sample.passes_through(&["__libc_start_main", EVAL, "<module>"])
            && (sample.frame("weigh").is_none() || sample.passes_through(&["as_key", EVAL, "weigh"]))
    });
}

mod generators_and_callbacks {
    use super::*;

    versions! {
        alone: assert_python_callbacks;
        v3_8: "python-3.8",
        #[ignore = "make test-all"] v3_9: "python-3.9",
        #[ignore = "make test-all"] v3_10: "python-3.10",
        debians: "python3",
        #[ignore = "make test-all"] v3_11: "python-3.11",
        v3_12: "python-3.12",
        #[ignore = "make test-all"] v3_13: "python-3.13",
        #[ignore = "make test-all"] v3_13_free_threaded: "python-3.13t",
        #[ignore = "make test-all"] v3_14: "python-3.14",
        #[ignore = "make test-all"] v3_14_free_threaded: "python-3.14t",
        v3_15: "python-3.15",
    }
}

#[test]
fn rubys_blocks_exceptions_and_fibers_stay_whole() {
    alone(|| {
        for (name, flag) in [("ruby-2.6", "-W0"), ("ruby-4.0", "--yjit")] {
            let recording = record_closely(&[&interpreter!(name), flag, &script("ruby/callbacks.rb"), "0.6"]);
            let samples = during(&recording.samples, "Object#serve");
            samples.assert_share(0.99, "whole", Sample::is_whole);
            let in_block = samples.within("block in Object#from_c").filter(Sample::is_whole);
            in_block.assert_share(1.0, "in order", |sample| {
                sample.passes_through(&["<main>", "Object#from_c", "Range#each", "range_each", "block in"])
            });
        }
    });
}

/// `sorting` is a native function between the two calls of the eval loop.
fn assert_ranking_is_whole(samples: &Samples, sorting: &str) {
    let samples = samples.within("weigh");
    samples.assert_share(0.99, "whole", Sample::is_whole);
    samples.filter(Sample::is_whole).assert_share(1.0, "in order", |sample| {
        sample.passes_through(&[EVAL, "serve", "rank", sorting, EVAL, "weigh"])
            && script_names(sample).ends_with(&["serve", "rank", "weigh"])
    });
}

fn assert_jit(name: &str) {
    let samples =
        record_closely(&["env", "PYTHON_JIT=1", &interpreter!(name), &script("python/ranking.py")]).samples;
    assert_ranking_is_whole(&samples, "list_sort");
    samples.assert_share(0.3, "in compiled code", |sample| sample.passes_through(&["weigh", "[jit]"]));
}

fn assert_trampolines(name: &str) {
    let python: String = interpreter!(name);
    let line = format!("{python} -X perf {} & wait; rm /tmp/perf-$!.map", script("python/ranking.py"));
    let samples = record_closely(&["sh", "-c", &line]).samples;
    assert_ranking_is_whole(&samples, "list_sort");
    samples.within("weigh").assert_share(1.0, "each function once", |sample| {
        sample.passes_through(&["[trampoline]", "weigh"]) && !sample.path().contains("py::")
    });
}

fn assert_greenlets(python: &str, sorting: &str) {
    for mode in ["fresh", "resumed"] {
        let samples = record_closely(&[python, "-B", &script("python/greenlets.py"), mode]).samples;
        assert_ranking_is_whole(&samples, sorting);
        samples.within("weigh").assert_share(0.99, "it begins with the greenlet", |sample| {
            sample.frames[0].mapping.starts_with("_greenlet") && sample.frame("<module>").is_none()
        });
    }
}

#[test]
fn a_greenlet_has_a_stack_of_its_own() {
    alone(|| assert_greenlets("/usr/bin/python3", "PyObject_CallOneArg"));
}

#[test]
#[ignore = "make test-all"]
fn a_later_greenlet_has_a_stack_of_its_own() {
    alone(|| assert_greenlets(&built("rig/numerics/bin/python"), "list_sort"));
}

mod pythons_jit_is_whole {
    use super::*;

    versions! {
        alone: assert_jit;
        #[ignore = "make test-all"] v3_14: "python-3.14",
        v3_15: "python-3.15",
    }
}

mod pythons_trampolines_are_whole {
    use super::*;

    versions! {
        alone: assert_trampolines;
        #[ignore = "make test-all"] v3_12: "python-3.12",
        v3_15: "python-3.15",
    }
}

/// Records a source text that runs in a subinterpreter. `ranking` can be imported there.
fn record_subinterpreter(name: &str, source: &str) -> Samples {
    let python = interpreter!(name);
    let headers =
        run(&mut command(&[&python, "-c", "import sysconfig; print(sysconfig.get_path('include'))"]));
    compile("python/nested.c", "nested.so", &["-shared", "-fPIC", "-isystem", headers.trim()]);
    let path = format!("PYTHONPATH={}", script("python"));
    record_closely(&["env", &path, &python, "-B", "-c", &format!("import nested; nested.run('{source}')")])
        .samples
}

const RANKING: &str = "import ranking; ranking.serve()";

fn assert_subinterpreter_is_whole(name: &str) {
    let samples = record_subinterpreter(name, RANKING);
    assert_ranking_is_whole(&samples, "list_sort");
    samples.within("weigh").filter(Sample::is_whole).assert_share(1.0, "both interpreters", |sample| {
        sample.passes_through(&[EVAL, "<module>", "nested_run", EVAL, "<module>", "serve"])
    });
}

fn assert_subinterpreter_is_marked(name: &str) {
    for source in [RANKING, "for _ in range(5_000_000): pass"] {
        let samples = record_subinterpreter(name, source);
        // The thread points to the outer one, from which nothing leads to the inner.
        let inside = samples.filter(|sample| sample.passes_through(&["nested_run", "PyRun_", EVAL]));
        assert_eq!(inside.filter(Sample::is_whole).len(), 0, "{source}");
        samples
            .assert_share(0.5, source, |sample| sample.frames[0].name == "[truncated: python order unknown]");
        samples
            .assert_share(1.0, "no false order", |sample| !sample.passes_through(&["serve", "nested_run"]));
    }
}

mod a_subinterpreter_is_whole {
    use super::*;

    versions! {
        alone: assert_subinterpreter_is_whole;
        v3_12: "python-3.12",
        #[ignore = "make test-all"] v3_13: "python-3.13",
        #[ignore = "make test-all"] v3_14_free_threaded: "python-3.14t",
        v3_15: "python-3.15",
    }
}

mod an_old_subinterpreter_is_marked {
    use super::*;

    versions! {
        alone: assert_subinterpreter_is_marked;
        #[ignore = "make test-all"] v3_8: "python-3.8",
        debians: "python3",
    }
}

#[test]
fn two_runtimes_in_one_process_both_have_their_frames() {
    alone(|| {
        let library = shell("ldd /usr/bin/ruby | grep -o '/[^ ]*libruby[^ ]*'");
        let samples = record_closely(&["python3", &script("python/with_ruby.py"), library.trim()]).samples;
        samples.within("spin").assert_share(0.99, "whole", Sample::is_whole);
        during(&samples, "Object#count").assert_share(0.99, "whole, with both languages", |sample| {
            sample.is_whole() && script_names(sample).starts_with(&["<module>", "<main>", "Object#count"])
        });
        samples.within("rb_vm_exec").assert_share(1.0, "marked if it lacks Ruby's frames", |sample| {
            !sample.is_whole() || sample.frames.iter().any(|frame| frame.kind() == "ruby")
        });
    });
}
