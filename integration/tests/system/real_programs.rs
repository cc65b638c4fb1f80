//! Programs as Debian ships them: stripped, optimised and without frame pointers.

use stacktap_integration::workloads::{perl_script, small_c_project, sql_script, write_text};
use stacktap_integration::*;

/// Judges by the root itself, not by the absence of a mark. A task that is inside `exec` or `exit`
/// has no user stack, and is not counted.
fn assert_reaches_first_function(samples: &Samples, what: &str) {
    let samples = samples.filter(|sample| sample.path() != ";");
    let reaches = |sample: &Sample| {
        let path = sample.path();
        let frames: Vec<_> = path.split(';').skip(1).collect();
        // A stripped program's own `_start` has no name.
        sample.is_whole()
            && (frames[1] == "__libc_start_main"
                || ["_start", "_dl_start_user", "clone3"].contains(&frames[0]))
    };
    println!("{what}: {:.4} of {} user stacks", samples.share(reaches), samples.len());
    assert!(samples.len() > 500, "{what}: only {} samples", samples.len());
    samples.assert_share(0.99, what, reaches);
}

/// Under `run`, which polls less often than `record` and so unwinds more in user space.
/// Only native stacks are judged, so Perl is not attached to.
fn profile(script: &str, executables: &[&str]) {
    let samples = Agent::profile("frequency: 997, runtimes: { perl: false }", || drop(shell(script))).samples;
    let own = samples.filter(|sample| {
        executables.iter().any(|name| sample.attribute("process.executable.name").contains(name))
    });
    assert_reaches_first_function(&own, executables[0]);
}

#[test]
#[ignore = "make test-all"]
fn xz() {
    isolated(|| {
        write_text("orders.txt", 400_000);
        profile("xz -T2 --block-size=4MiB -k orders.txt; xz -t orders.txt.xz", &["xz"]);
    });
}

#[test]
fn perl() {
    isolated(|| profile(&format!("perl -e '{}'", perl_script(400)), &["perl"]));
}

#[test]
#[ignore = "make test-all"]
fn sqlite3() {
    isolated(|| profile(&format!("sqlite3 :memory: \"{}\"", sql_script(2000)), &["sqlite3"]));
}

#[test]
#[ignore = "make test-all"]
fn git() {
    isolated(|| {
        write_text("orders.txt", 100_000);
        let git = "git -c user.name=test -c user.email=test@example.invalid";
        let script = format!(
            "{git} init -q repository; cd repository; for round in $(seq 25); do \
             sed \"s/costs $round/is free/\" ../orders.txt | split -l 5000; {git} add .; {git} commit -qm $round; done; \
             {git} log -p --stat >/dev/null; {git} gc -q --aggressive; {git} fsck 2>/dev/null; {git} blame xaa >/dev/null"
        );
        profile(&script, &["git"]);
    });
}

#[test]
fn redis_server() {
    alone(|| {
        let script = "redis-server --bind 127.0.0.1 --save '' >/dev/null & until redis-cli ping 2>/dev/null; do sleep 0.02; done; \
                      redis-benchmark -q -n 200000 -P 8 -r 50000 -t set,get,lpush,zadd,hset,lrange_100; redis-cli shutdown save; wait";
        profile(script, &["redis"]);
    });
}

#[test]
fn a_gcc_build() {
    alone(|| {
        let build = small_c_project(2);
        profile(&format!("{build}; {build}; {build}"), &["cc1", "gcc", "-as", "-ld", "collect2", "make"]);
    });
}
