//! What one process says of its runtime names no other's frames.

use std::fs;
use std::os::unix::fs::MetadataExt;

use stacktap_integration::workloads::{compile, script};
use stacktap_integration::*;

#[test]
fn a_false_jvm_layout_misleads_only_about_its_own_jvm() {
    isolated(|| {
        let tool = |name| built(&format!("rig/openjdk-21/bin/{name}"));
        compile("java/false_layout.c", "false_layout.so", &["-shared", "-fPIC"]);
        run(&mut command(&[&tool("javac"), "-J-XX:-UsePerfData", "-d", ".", &script("java/Orders.java")]));
        let java = format!("{} -XX:-UsePerfData", tool("java"));
        let both = format!(
            "exec </dev/null; OTEL_SERVICE_NAME=false {java} -agentpath:$PWD/false_layout.so Orders 400; \
             OTEL_SERVICE_NAME=true {java} Orders 400"
        );
        let samples = record(&["sh", "-c", &both]).samples;
        let in_main = |service| {
            samples
                .with("service.name", service)
                .filter(|sample| sample.passes_through(&["JavaMain", "Orders."]))
        };
        in_main("false").assert_share(0.9, "signatures", |sample| sample.passes_through(&["Orders.("]));
        in_main("true").assert_share(1.0, "names", |sample| !sample.passes_through(&["Orders.("]));
    });
}

#[test]
fn a_false_table_of_ruby_symbols_takes_no_names_from_others() {
    isolated(|| {
        let ruby = built("rig/ruby-4.0/bin/ruby");
        let headers = "print RbConfig::CONFIG.values_at('rubyhdrdir', 'rubyarchhdrdir').join(' ')";
        let headers = run(&mut command(&[&ruby, "-e", headers]));
        let includes = headers.split(' ').flat_map(|folder| ["-isystem", folder]);
        compile(
            "ruby/false_symbols.c",
            "false_symbols.so",
            &includes.chain(["-shared", "-fPIC"]).collect::<Vec<_>>(),
        );
        // It is there before the agent, which therefore reads it first.
        let _first = Running::ready(&[&ruby, "-r", "./false_symbols", "-e", ""]);
        let other = [&ruby, "-r", &script("ruby/oracle"), "-e", "[1].each { probe(400) }"];
        let samples = Agent::profile("frequency: 499", || drop(run(&mut command(&other)))).samples;
        samples.within("block in <main>").assert_share(1.0, "named", |sample| {
            sample.passes_through(&["Array#each", "block in <main>", "Object#probe"])
        });
    });
}

#[test]
fn two_interpreters_with_one_inode_number_and_size_each_have_their_frames() {
    isolated(|| {
        shell(
            "mkdir one two; mount -t tmpfs none one; mount -t tmpfs none two; \
             cp /usr/bin/python3 one/python3; cp /usr/bin/ruby two/ruby; truncate -r one/python3 two/ruby",
        );
        assert_eq!(fs::metadata("one/python3").unwrap().ino(), fs::metadata("two/ruby").unwrap().ino());
        let python =
            format!("PYTHONPATH={} one/python3 -c 'import oracle; oracle.probe(200)'", script("python"));
        let ruby = format!("two/ruby --disable-gems -r {} -e", script("ruby/oracle"));
        let all = format!(
            "{python}; {ruby} 'probe(200)'; export OTEL_SERVICE_NAME=later; \
             for turn in $(seq 20); do {ruby} 'probe(20)'; done; {python}"
        );
        let later = record(&["sh", "-c", &all]).samples.with("service.name", "later");
        later
            .of("ruby")
            .assert_share(1.0, "attached from the start", |sample| !sample.path().contains("not attached"));
        for (executable, spin) in [("python3", "spin"), ("ruby", "Object#spin")] {
            later.of(executable).assert_share(0.3, spin, |sample| sample.frame(spin).is_some());
        }
    });
}
