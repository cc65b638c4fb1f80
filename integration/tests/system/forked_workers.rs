//! Forked workers share their code, and so its names.

use std::collections::BTreeSet;

use stacktap_integration::workloads::script;
use stacktap_integration::*;

fn assert_shared(frequency: &str, command: &[&str]) {
    let recording = Recorder::start(&[&["-F", frequency, "--"], command].concat()).finish();
    let frames = || recording.samples.iter().flat_map(|sample| sample.frames.iter());
    let unknown = frames().filter(|frame| frame.name == "[unknown]").count();
    let number = |frame: &Frame| frame.name.rsplit_once("step_")?.1.parse::<i64>().ok();
    let steps: Vec<_> = frames().filter_map(|frame| Some((number(frame)?, frame))).collect();
    assert!(steps.len() > 10_000 && unknown * 100 < steps.len(), "{unknown} unknown, {} named", steps.len());
    for (number, frame) in steps {
        assert_eq!((&frame.file, frame.line), (&format!("app_{}", number / 200), number % 200 + 1));
    }
    // The names of one worker take less than a MiB.
    assert!(recording.figure("script_name_bytes") < 2 << 20, "{}", recording.log);
}

#[test]
fn a_hundred_busy_pythons() {
    alone(|| assert_shared("997", &["python3", &script("python/prefork.py"), "1.5"]));
}

#[test]
fn a_hundred_busy_rubies() {
    alone(|| assert_shared("997", &["ruby", &script("ruby/prefork.rb"), "1.5"]));
}

#[test]
#[ignore = "make test-all"]
fn a_hundred_busy_rubies_at_the_default_rate() {
    alone(|| assert_shared("19", &["ruby", &script("ruby/prefork.rb"), "15"]));
}

fn assert_each_has_its_own(name: &str) {
    let (workload, spin) = match name.starts_with("ruby") {
        true => ("ruby/diverging.rb", "Object#spin"),
        false => ("python/diverging.py", "spin"),
    };
    let recording = record(&[&interpreter!(name), &script(workload)]);
    let addresses: Vec<_> = recording.log.lines().filter(|line| line.starts_with("address ")).collect();
    assert!(BTreeSet::from_iter(&addresses).len() < addresses.len(), "none is reused: {addresses:?}");
    for number in 0..6 {
        let own = recording.samples.with("thread.name", &format!("job{number}"));
        own.within(spin).assert_share(1.0, "its own code", |sample| {
            let shared = sample.frames.iter().find(|frame| frame.name.ends_with("shared"));
            sample.passes_through(&[&format!("work{number}"), "shared", "spin"])
                && shared.is_some_and(|frame| frame.line == number + 2)
        });
    }
}

mod different_code_at_one_address {
    use super::*;

    versions! {
        assert_each_has_its_own;
        python_3_8: "python-3.8",
        debians_python: "python3",
        python_3_15: "python-3.15",
        ruby_2_6: "ruby-2.6",
        debians_ruby: "ruby",
        #[ignore = "make test-all"] ruby_3_2: "ruby-3.2",
        ruby_4_0: "ruby-4.0",
    }
}

/// A fork finds its names in another way, which must give the same.
fn assert_scenes_agree(name: &str) {
    let (is_ruby, interpreter) = (name.starts_with("ruby"), interpreter!(name));
    let ruby = format!(
        "require '{}'; probe(200); Process.wait(fork {{ load '{}' }})",
        script("ruby/oracle"),
        script("ruby/scenes.rb")
    );
    let python = format!(
        "import os, runpy, sys; sys.path.append('{}'); os.wait() if os.fork() else runpy.run_path('{}')",
        script("python"),
        script("python/scenes.py")
    );
    let [flag, code] = if is_ruby { ["-e", &ruby] } else { ["-c", &python] };
    let recording = record_held(&["env", "LC_ALL=C.UTF-8", &interpreter, flag, code]);
    assert_agrees_with_oracle(&recording, !is_ruby || name >= "ruby-3.4");
    let classes =
        ["Shop::Cart#total", "Shop::Cart.render", "Shop::Pricing#discount", "String#sub", "anonymous"];
    for name in classes.into_iter().filter(|_| is_ruby) {
        assert!(recording.samples.within(name).len() >= 10, "too few samples in {name}");
    }
}

mod every_way_to_run_code {
    use super::*;

    versions! {
        assert_scenes_agree;
        #[ignore = "make test-all"] python_3_8: "python-3.8",
        #[ignore = "make test-all"] python_3_15: "python-3.15",
        #[ignore = "make test-all"] ruby_2_6: "ruby-2.6",
        debians_ruby: "ruby",
        #[ignore = "make test-all"] ruby_3_2: "ruby-3.2",
        #[ignore = "make test-all"] ruby_3_4: "ruby-3.4",
        #[ignore = "make test-all"] ruby_4_0: "ruby-4.0",
    }
}
