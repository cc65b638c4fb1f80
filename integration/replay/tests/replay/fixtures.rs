//! Each fixture gives exactly its stacks, however it is replayed.

use std::fs;

use stacktap_replay::{Fixture, fixtures_folder, scenarios};

const MAX_BYTES: u64 = 200 << 10;

fn assert_replays(name: &str) {
    let stacks = scenarios::all(&Fixture::load(name)).unwrap_or_else(|problem| panic!("{problem}"));
    let (found, expected) = (scenarios::text_of(&stacks), Fixture::expected_stacks(name));
    assert!(found == expected, "{name} gives\n\n{found}\nin place of\n\n{expected}");
}

macro_rules! fixtures {
    ($($test:ident: $name:literal,)+) => {
        const NAMES: &[&str] = &[$($name),+];
        $(#[test] fn $test() { assert_replays($name); })+
    };
}

fixtures! {
    program_first: "program-first",
    program_other: "program-other",
    plugin_first: "plugin-first",
    plugin_other: "plugin-other",
    two_languages: "two-languages",
    two_copies_of_python: "two-copies",
    python_3_8: "python-3.8",
    python_3_9: "python-3.9",
    python_3_10: "python-3.10",
    python_3_11: "python-3.11",
    python_3_12: "python-3.12",
    python_3_13: "python-3.13",
    python_3_13_free_threaded: "python-3.13t",
    python_3_14: "python-3.14",
    python_3_14_free_threaded: "python-3.14t",
    python_3_15: "python-3.15",
    ruby_2_6: "ruby-2.6",
    ruby_2_7: "ruby-2.7",
    ruby_3_1: "ruby-3.1",
    ruby_3_2: "ruby-3.2",
    ruby_3_3: "ruby-3.3",
    ruby_3_4: "ruby-3.4",
    ruby_4_0: "ruby-4.0",
    ruby_4_0_with_yjit: "ruby-4.0-yjit",
    php_7_4: "php-7.4",
    php_8_0: "php-8.0",
    php_8_1: "php-8.1",
    php_8_2: "php-8.2",
    php_8_2_with_the_jit: "php-8.2-jit",
    php_8_4: "php-8.4",
    php_8_5: "php-8.5",
    php_8_5_with_the_jit: "php-8.5-jit",
    php_8_5_in_a_fiber: "php-8.5-fiber",
    java_8: "openjdk-8",
    java_11: "openjdk-11",
    java_17: "openjdk-17",
    java_21: "openjdk-21",
    java_25: "openjdk-25",
    node_20: "nodejs-20",
    node_22: "nodejs-22",
    node_24: "nodejs-24",
    node_26: "nodejs-26",
    dotnet_8: "dotnet-8",
    dotnet_9: "dotnet-9",
    dotnet_10: "dotnet-10",
    perl_5_30: "perl-5.30",
    perl_5_32: "perl-5.32",
    perl_5_36: "perl-5.36",
    perl_5_40: "perl-trixie",
    perl_5_40_without_threads: "perl-unthreaded",
    perl_5_44: "perl-5.44",
    erlang_25: "otp-25",
    erlang_26: "otp-26",
    erlang_27: "otp-27",
    erlang_28: "otp-28",
    erlang_29: "otp-29",
    musl: "musl",
    openssl: "openssl",
    ocaml: "ocaml",
    openblas: "openblas",
    numba: "numba",
    greenlet: "greenlet",
    jit_of_python: "jit-of-python",
    perf_trampolines: "perf-trampolines",
    subinterpreter: "subinterpreter",
    virtual_thread: "virtual-thread",
    webassembly: "webassembly",
}

#[test]
fn every_fixture_is_replayed_and_small() {
    for folder in
        fs::read_dir(fixtures_folder()).unwrap().map(Result::unwrap).filter(|entry| entry.path().is_dir())
    {
        let name = folder.file_name().into_string().unwrap();
        assert!(NAMES.contains(&&*name), "{name} has no test");
        let bytes: u64 =
            fs::read_dir(folder.path()).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
        assert!(bytes <= MAX_BYTES, "{name} takes {bytes} bytes");
    }
}

#[test]
fn a_read_that_a_fixture_lacks_fails_its_replay() {
    let mut fixture = Fixture::clone(&Fixture::load("python-3.12"));
    fixture.manifest.threads[0].thread_pointer += 1 << 20;
    let problem = scenarios::started_later(&fixture.into()).unwrap_err();
    assert!(problem.starts_with("the fixture lacks"), "{problem}");
}
