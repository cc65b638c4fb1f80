//! What holds for Python and Ruby alike.

use std::fs;

use stacktap_integration::web_apps::WebApp;
use stacktap_integration::workloads::script;
use stacktap_integration::*;

/// Each with the folder and the ending of its workloads.
const DEBIANS: [[&str; 3]; 2] = [["/usr/bin/python3", "python", "py"], ["/usr/bin/ruby", "ruby", "rb"]];

fn workload([_, folder, ending]: [&str; 3], name: &str) -> String {
    script(&format!("{folder}/{name}.{ending}"))
}

/// Runs `code` with the oracle's functions at hand.
fn one_liner([interpreter, folder, _]: [&str; 3], code: &str) -> Vec<String> {
    let words = match folder {
        "python" => [
            "-c".into(),
            format!("import sys; sys.path.append('{}'); from oracle import *; {code}", script(folder)),
        ],
        _ => ["-e".into(), format!("require '{}'; {code}", script("ruby/oracle"))],
    };
    [interpreter.into()].into_iter().chain(words).collect()
}

fn record_with(flags: &[&str], words: &[String]) -> Recording {
    Recorder::start(
        &flags.iter().copied().chain(["--"]).chain(words.iter().map(String::as_str)).collect::<Vec<_>>(),
    )
    .finish()
}

fn assert_served_whole(app: &WebApp, executable: &str, handler: &str) {
    let recording = Agent::profile("frequency: 499", || {
        let report = app.load(8).finish();
        assert!(!report.contains("Non-2xx"), "{report}");
    });
    let samples = recording
        .samples
        .filter(|sample| sample.attribute("process.executable.name").starts_with(executable));
    let is_good = |sample: &Sample| sample.is_whole() && sample.has_scripts();
    println!(
        "{executable}: {:.2}% of {} samples are whole, with script frames",
        100.0 * samples.share(is_good),
        samples.len()
    );
    samples.assert_share(0.99, "whole, with script frames", is_good);
    samples.assert_share(0.3, handler, |sample| sample.frame(handler).is_some());
}

#[test]
fn a_web_application_under_gunicorn() {
    alone(|| assert_served_whole(&WebApp::python(), "python3", "Flask.wsgi_app"));
}

#[test]
#[ignore = "make test-all"]
fn a_web_application_under_puma() {
    alone(|| assert_served_whole(&WebApp::ruby(), "ruby", "YARD::Server::RackAdapter#call"));
}

#[test]
fn the_workers_of_an_idle_master_have_script_frames_from_their_first_sample() {
    alone(|| {
        for language in DEBIANS {
            let mut master = Running::ready(&[language[0], &workload(language, "workers")]);
            let (pid, mut log) = (master.pid().to_string(), String::new());
            let recording = Agent::profile("frequency: 499, group_by: process", || {
                master.release();
                master.wait();
                log = master.output();
            });
            let is_worker = |sample: &Sample| ![&*pid, ""].contains(&sample.attribute("process.pid"));
            let is_interpreter =
                |sample: &Sample| sample.attribute("process.executable.name").starts_with(language[1]);
            let workers = recording.samples.filter(|sample| is_worker(sample) && is_interpreter(sample));
            workers.assert_share(1.0, "attached", |sample| !sample.path().contains("not attached"));
            // The rest is the end of a process, after its interpreter has freed its stack.
            let samples = workers.filter(Sample::has_scripts);
            assert!(samples.seconds() > 40.0 * 0.030 * 0.9);
            assert_agrees_with_oracle(&Recording { samples, log }, language[1] == "python");
        }
    });
}

#[test]
fn processes_that_end_before_the_agent_looks_have_their_names() {
    alone(|| {
        for language in DEBIANS {
            let words = one_liner(language, "probe(20)");
            let start = || run(command(&[&words[0]]).args(&words[1..]));
            let recording = Agent::profile("frequency: 499", || (0..40).for_each(|_| drop(start())));
            let samples = recording
                .samples
                .filter(|sample| sample.attribute("process.executable.name").starts_with(language[1]));
            samples.assert_share(0.98, "whole", Sample::is_whole);
            assert!(
                samples.filter(|sample| sample.passes_through(&["probe", "spin"])).seconds()
                    > 40.0 * 0.020 * 0.8
            );
        }
    });
}

#[test]
fn a_reused_address_never_gives_an_old_name_file_or_line() {
    isolated(|| {
        let others = [
            ("python-3.8/bin/python", 0),
            ("python-3.15/bin/python", 0),
            ("ruby-2.6/bin/ruby", 1),
            ("ruby-4.0/bin/ruby", 1),
        ];
        let others = others.map(|(path, language)| (built(&format!("rig/{path}")), DEBIANS[language]));
        for (interpreter, language) in
            DEBIANS.map(|language| (language[0].into(), language)).into_iter().chain(others)
        {
            let recording = record(&[&interpreter, &workload(language, "reuse")]);
            let mut jobs: Vec<_> = (recording.samples.iter())
                .filter_map(|sample| {
                    let frame = sample.frames.iter().rfind(|frame| frame.is_script())?;
                    Some((sample.unix_nanos, frame.name.split_once("job_")?.1.parse::<i64>().ok()?, frame))
                })
                .collect();
            jobs.sort_by_key(|&(time, ..)| time);
            assert!(jobs.is_sorted_by_key(|&(_, number, _)| number), "{interpreter}");
            for &(_, number, frame) in &jobs {
                assert_eq!(frame.file, format!("<job_{number:06}>"), "{interpreter}");
                assert!(
                    [number % 3 + 1, number % 3 + number % 7 + 2].contains(&frame.line),
                    "{interpreter}: {number}: {}",
                    frame.line
                );
            }
            // An old name would linger over many samples. A job gets two or three.
            let longest = jobs.chunk_by(|a, b| a.1 == b.1).map(<[_]>::len).max().unwrap();
            assert!(jobs.len() > 100 && longest < 12, "{interpreter}: {longest} of {}", jobs.len());
        }
    });
}

#[test]
fn a_stack_beyond_the_limit_is_marked_and_keeps_its_native_frames() {
    isolated(|| {
        let python = "sys.setrecursionlimit(9000); deep = lambda left: deep(left - 1) if left else probe(500); deep(1500)";
        let ruby = "def deep(left); left.zero? ? probe(500) : deep(left - 1); end; deep(1500)";
        for (language, code) in DEBIANS.into_iter().zip([python, ruby]) {
            let recording = record_with(&[], &one_liner(language, code));
            let samples =
                recording.samples.within(if language[1] == "ruby" { "Object#spin" } else { "spin" });
            samples.assert_share(0.99, "marked", |sample| {
                sample.frames[0].name == format!("[truncated: {} too deep]", language[1])
                    && sample.frame("__libc_start_main").is_some()
                    && sample.frames.iter().filter(|frame| frame.is_script()).count() >= 1020
            });
            assert!(
                recording.figure(&format!("cut_{}_too_deep", language[1])) as usize
                    >= samples.len() * 99 / 100
            );
        }
    });
}

/// Writes a copy of `file` in which the symbol holds other bytes.
fn patch(file: &str, symbol: &str, at: usize, bytes: &[u8], copy: &str) {
    let dump = shell(&format!(
        "address=0x$(nm -D {file} | awk '$3 ~ /^{symbol}(@|$)/ {{ print $1 }}'); \
         objdump -sF --start-address=$address --stop-address=$((address + 1)) {file}"
    ));
    let offset = dump.split_once("file offset: 0x").unwrap().1.split(')').next().unwrap();
    let mut content = fs::read(file).unwrap();
    content[usize::from_str_radix(offset, 16).unwrap() + at..][..bytes.len()].copy_from_slice(bytes);
    shell(&format!("cp {file} {copy}"));
    fs::write(copy, content).unwrap();
}

#[test]
#[ignore = "make test-all"]
fn an_unknown_version_or_layout_gives_native_frames_and_one_warning() {
    isolated(|| {
        let library = shell("ldd /usr/bin/ruby | grep -o '/[^ ]*libruby[^ ]*'");
        let cases = [
            (99, "9.9.9", ["Python 3.99 is not a version", "Ruby 9.9.9 is not a version"]),
            (10, "2.7.0", ["Python 3.10 is not laid out", "Ruby 2.7.0 has threads"]),
        ];
        for (minor, release, warnings) in cases {
            patch("/usr/bin/python3", "Py_Version", 2, &[minor], "python3");
            patch(library.trim(), "ruby_version", 0, release.as_bytes(), "libruby.so");
            let twice = "for turn in 1 2; do ./python3 -c 'for _ in range(9000000): pass'; \
                         LD_PRELOAD=./libruby.so ruby --disable-gems -e 'nil while Process.times.utime < 1.5'; done";
            let recording = record(&["sh", "-c", twice]);
            for warning in warnings {
                assert_eq!(recording.log.matches(warning).count(), 1, "{}", recording.log);
            }
            assert_eq!(recording.log.matches("WARN").count(), 2, "{}", recording.log);
            recording.samples.assert_share(1.0, "only native frames", |sample| !sample.has_scripts());
            recording.samples.assert_share(0.99, "whole", Sample::is_whole);
        }
    });
}

#[test]
fn each_runtime_can_be_switched_off_and_its_frames_shown_in_other_ways() {
    isolated(|| {
        let [python, ruby] = DEBIANS.map(|language| one_liner(language, "probe(400)"));
        for (flag, off, on) in [("--no-python", &python, &ruby), ("--no-ruby", &ruby, &python)] {
            record_with(&[flag], off)
                .samples
                .assert_share(0.99, flag, |sample| sample.is_whole() && !sample.has_scripts());
            record_with(&[flag, "--base-names"], on).samples.assert_share(0.5, "base names", |sample| {
                sample.frames.iter().any(|frame| ["oracle.py", "oracle.rb"].contains(&&*frame.file))
            });
        }

        let both = || [&python, &ruby].map(|words| run(command(&[&words[0]]).args(&words[1..])));
        let by_default = Agent::profile("frequency: 499", || drop(both())).samples;
        by_default.within("count").assert_share(0.99, "`run` keeps the eval loop", |sample| {
            let count = sample.frame("count").unwrap();
            sample.passes_through(&["_PyEval_EvalFrameDefault", "count"])
                && count.file == script("python/oracle.py")
                && count.kind() == "cpython"
        });
        let settings =
            "frequency: 499, runtimes: { ruby: false, full_paths: false, hide_interpreter_frames: true }";
        let samples = Agent::profile(settings, || drop(both())).samples;
        assert!(!by_default.within("Object#count").is_empty() && samples.within("Object#count").is_empty());
        samples.within("count").assert_share(1.0, "hidden, with base names", |sample| {
            !sample.path().contains("_PyEval") && sample.frame("count").unwrap().file == "oracle.py"
        });
    });
}
