//! Each allocator, linked in either way, and each kind of call.

use stacktap_integration::workloads::{compile, script};
use stacktap_integration::*;

use super::{MB, assert_near, record_with, total_in};

fn library(name: &str) -> String {
    built(&format!("rig/allocators/usr/lib/x86_64-linux-gnu/{name}"))
}

/// Builds `leaks` with the C library, or with another allocator's file.
fn build(allocator: &str) {
    let (source, folder) = (script("memory/leaks.c"), library(""));
    match allocator.split_once(' ').unwrap_or((allocator, "")) {
        ("glibc", flags) => compile("memory/leaks.c", "leaks", &Vec::from_iter(flags.split_whitespace())),
        ("musl", flags) => drop(shell(&format!("musl-gcc -O2 {flags} -o leaks {source}"))),
        (file, _) => compile(
            "memory/leaks.c",
            "leaks",
            &[&library(file), &format!("-Wl,-rpath,{folder}"), "-lstdc++", "-lm"],
        ),
    }
}

/// The scene has `realloc`, a call that fails, frees in another thread and at exit, `fork` and `exec`.
pub fn assert_calls_are_followed(Recording { samples, log }: &Recording) {
    let [live, allocated] =
        ["inuse_space", "alloc_space"].map(|event| move |function| total_in(samples, event, function));
    for function in ["keep_calloc", "keep_aligned", "keep_posix", "keep_realloc", "in_child", "after_exec"] {
        assert_near(live(function), 10.0 * MB, 0.03, &format!("{function} in {log}"));
        assert_near(allocated(function), 10.0 * MB, 0.03, &format!("{function} in {log}"));
        assert_near(total_in(samples, "inuse_objects", function), 1000.0, 0.06, function);
        assert_near(total_in(samples, "alloc_objects", function), 1000.0, 0.06, function);
    }
    for (function, megabytes) in [
        ("drop_calloc", 10.0),
        ("drop_memalign", 10.0),
        ("drop_posix", 10.0),
        ("before_exec", 10.0),
        ("fill", 20.0),
        ("fail", 0.0),
    ] {
        assert_eq!(live(function), 0.0, "{function} in {log}");
        assert_near(allocated(function), megabytes * MB, 0.03, &format!("{function} in {log}"));
    }
    assert_near(live("enlarge"), 20.0 * MB, 0.03, log);
    samples.within("keep_posix").assert_share(1.0, "the caller is the leaf", |sample| {
        sample.is_whole() && sample.path().ends_with(";keep_posix;")
    });
    assert!(!log.contains("WARN"), "{log}");
}

fn assert_allocator(allocator: &str) {
    build(allocator);
    assert_calls_are_followed(&record_with("heap alloc", &["./leaks", "calls"]));
}

versions! {
    assert_allocator;
    glibc: "glibc",
    static_musl: "musl -static",
    jemalloc: "libjemalloc.so.2",
    #[ignore = "make test-all"] static_glibc: "glibc -static",
    #[ignore = "make test-all"] musl: "musl",
    #[ignore = "make test-all"] static_jemalloc: "libjemalloc_pic.a",
    #[ignore = "make test-all"] tcmalloc: "libtcmalloc_minimal.so.4",
    #[ignore = "make test-all"] static_tcmalloc: "libtcmalloc_minimal.a",
    #[ignore = "make test-all"] mimalloc: "libmimalloc.so.2",
}

#[test]
fn a_full_table_is_thinned_without_bias() {
    isolated(|| {
        build("glibc");
        let Recording { samples, log } = record_with("heap", &["./leaks", "hoard"]);
        assert_near(total_in(&samples, "inuse_space", "hoard"), 4000.0 * MB, 0.05, &log);
        assert_near(total_in(&samples, "inuse_objects", "hoard"), 100_000.0, 0.05, &log);
        // It came when the table had no room for it at the usual rate.
        assert_near(total_in(&samples, "inuse_space", "leak"), 200.0 * MB, 0.15, &log);
    });
}

#[test]
fn a_strict_seccomp_filter_and_an_exception_do_no_harm() {
    isolated(|| {
        compile("memory/wary.cc", "wary", &[]);
        let Recording { samples, log } = record_with("heap", &["./wary"]);
        assert!(log.contains("survived"), "{log}");
        assert_near(total_in(&samples, "inuse_space", "keep()"), 10.0 * MB, 0.03, &log);
    });
}

#[test]
fn a_program_whose_malloc_cannot_be_found_is_named() {
    isolated(|| {
        build("glibc -static -s");
        let log = record_with("heap", &["./leaks", "exec"]).log;
        assert!(
            log.contains("leaks is static and stripped, so its `malloc` cannot be found: `resident` can"),
            "{log}"
        );
    });
}
