//! Every CRuby, against its own backtraces.

use stacktap_integration::workloads::{compile, script};
use stacktap_integration::*;

const GC: &str = "(garbage collection)";

fn from_rig(name: &str) -> String {
    built(&format!("rig/{name}/bin/ruby"))
}

fn assert_scenes(ruby: &[&str]) -> Samples {
    let release = run(command(ruby).args(["-e", "print RUBY_VERSION"]));
    let recording = record_held(&[&["env", "LC_ALL=C.UTF-8"], ruby, &[&script("ruby/scenes.rb")]].concat());
    assert_agrees_with_oracle(&recording, *release >= *"3.4");
    assert!(!recording.log.contains("WARN"), "{}", recording.log);

    let samples = recording.samples;
    let names = [
        "Shop::Cart#initialize",
        "Shop::Cart#total",
        "block in Shop::Cart#total",
        "block (2 levels) in Shop::Cart#total",
        "Shop::Cart.render",
        "Shop::Pricing#discount",
        "Shop::Cart#größe",
        "Array#each",
        "String#sub",
        "anonymous",
    ];
    for name in names {
        assert!(samples.within(name).len() >= 10, "too few samples in {name}");
    }
    let allocating = samples.within("Object#allocate");
    assert!((0.05..0.9).contains(&allocating.share(|sample| sample.frame(GC).is_some())));
    allocating.within(GC).assert_share(1.0, "the collector is called", |sample| {
        sample.passes_through(&["Object#allocate", GC])
    });
    samples.within("Object#count").assert_share(1.0, "no collector", |sample| sample.frame(GC).is_none());
    samples
}

fn assert_works(ruby: &[&str]) -> Samples {
    let samples = assert_scenes(ruby);
    samples.within("Zlib.deflate").assert_share(0.99, "its own stack, without the lock", |sample| {
        sample.frame("Object#count").is_none()
    });
    samples
        .filter(|sample| sample.frames.iter().any(|frame| frame.mapping.starts_with("libz.")))
        .assert_share(0.99, "zlib's caller", |sample| sample.frame("Zlib.deflate").is_some());

    let headers = run(command(ruby)
        .args(["-e", "print RbConfig::CONFIG.values_at('rubyhdrdir', 'rubyarchhdrdir').join(' ')"]));
    let includes = headers.split(' ').flat_map(|folder| ["-isystem", folder]);
    compile("ruby/extension.c", "relay.so", &includes.chain(["-shared", "-fPIC"]).collect::<Vec<_>>());
    let recording =
        Recorder::start(&[&["--interpreter-frames", "--"], ruby, &[&script("ruby/mixed.rb")]].concat())
            .finish();
    let calls = recording.samples.within("Random.urandom").within("do_syscall_64");
    assert!(calls.len() * 2 > recording.samples.len());
    let order = [
        "<main>",
        "Object#spin",
        "Relay.call",
        "relay_call",
        "Callback#call",
        "Random.urandom",
        "entry_SYSCALL_64",
    ];
    calls.assert_share(0.99, "the order of calls", |sample| {
        sample.is_whole()
            && sample.frames[0].name.contains("_start") | sample.frames[0].name.contains("+0x")
            && sample.passes_through(&order)
    });
    samples
}

fn assert_works_with_yjit(ruby: &str) {
    // Ruby 3.1 fills all of that memory before it runs a script, and its default is 256 MiB.
    assert_works(&[ruby, "--yjit", "--yjit-call-threshold=2", "--yjit-exec-mem-size=16"]);
    let recording = Recorder::start(&[
        "--interpreter-frames",
        "--",
        ruby,
        "--yjit",
        "-r",
        &script("ruby/oracle.rb"),
        "-e",
        "probe(1500)",
    ])
    .finish();
    recording.samples.within("Object#count").assert_share(0.9, "compiled code runs", |sample| {
        sample.is_whole() && sample.frame("[jit]").is_some()
    });
}

versions! {
    |name| drop(assert_works(&[&from_rig(name)]));
    v2_6: "ruby-2.6",
    #[ignore = "make test-all"] v2_7: "ruby-2.7",
    #[ignore = "make test-all"] v3_1: "ruby-3.1",
    #[ignore = "make test-all"] v3_2: "ruby-3.2",
    #[ignore = "make test-all"] v3_3: "ruby-3.3",
    #[ignore = "make test-all"] v3_4: "ruby-3.4",
}

#[test]
fn v4_0_with_the_collector_where_its_symbols_are() {
    isolated(|| {
        let samples = assert_works(&[&from_rig("ruby-4.0")]);
        let is_collecting =
            |sample: &Sample| sample.path().contains("gc_sweep_") || sample.path().contains("gc_mark");
        samples
            .filter(is_collecting)
            .assert_share(0.98, "marked as the collector", |sample| sample.frame(GC).is_some());
        samples
            .within(GC)
            .assert_share(0.98, "in the collector", |sample| sample.passes_through(&[GC, "gc_"]));
    });
}

#[test]
fn debians_stripped_one() {
    isolated(|| drop(assert_works(&["/usr/bin/ruby"])));
}

#[test]
fn v4_0_stripped_with_yjit() {
    isolated(|| {
        shell(&format!("strip -o libruby.so {}", built("rig/ruby-4.0/lib/libruby.so")));
        let preload = format!("LD_PRELOAD={}/libruby.so", std::env::current_dir().unwrap().display());
        let libraries = format!("LD_LIBRARY_PATH={}", built("rig/ruby-4.0/lib"));
        let load_path =
            format!("RUBYLIB={}", run(&mut command(&[&from_rig("ruby-4.0"), "-e", "print $:.join(':')"])));
        assert_scenes(&[
            "env",
            &preload,
            &libraries,
            &load_path,
            &from_rig("ruby-4.0"),
            "--yjit",
            "--yjit-call-threshold=2",
        ]);
    });
}

#[test]
#[ignore = "make test-all"]
fn every_yjit() {
    isolated(|| {
        for ruby in ["/usr/bin/ruby".into(), from_rig("ruby-3.4"), from_rig("ruby-4.0")] {
            println!("{ruby}");
            assert_works_with_yjit(&ruby);
        }
    });
}

#[test]
#[ignore = "make test-all"]
fn static_and_stripped() {
    isolated(|| drop(assert_scenes(&[&from_rig("static-ruby")])));
}
