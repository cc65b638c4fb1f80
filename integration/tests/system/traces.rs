//! Links from samples to spans, and the names that processes publish for themselves.

use std::collections::BTreeSet;
use std::fs;

use stacktap_integration::workloads::compile;
use stacktap_integration::*;

const EXAMPLE_LINK: [&str; 2] = ["4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"];

fn example(name: &str) -> String {
    repository().join("docs/examples").join(name).display().to_string()
}

fn link_of(sample: &Sample) -> [&str; 2] {
    ["trace_id", "span_id"].map(|key| sample.attribute(key))
}

/// Records `spans.c` or `gospans` from before its first span, so every sample counts.
fn assert_links(share: f64, words: &[&str]) -> Samples {
    let mut workload = Running::ready(words);
    let recording = Recorder::attach(&mut workload).finish();
    // The span that the stack shows. It is 0 in `outside`.
    let span_of = |sample: &Sample| {
        let names = ["outside", "span1", "span2", "span3", "span4"];
        names.iter().position(|name| sample.frames.iter().any(|frame| frame.name.ends_with(name)))
    };
    let is_right = |sample: &Sample| match span_of(sample) {
        Some(span @ 1..) => link_of(sample) == [format!("a{span}").repeat(16), format!("0{span}").repeat(8)],
        _ => link_of(sample) == ["", ""],
    };
    let known = recording.samples.filter(|sample| span_of(sample).is_some());
    let inside = known.filter(|sample| span_of(sample) != Some(0));
    println!("{words:?}: {:.4} of {} samples in spans", inside.share(is_right), inside.len());
    assert_eq!(known.iter().map(span_of).collect::<BTreeSet<_>>().len(), 5, "{words:?}");
    inside.assert_share(share, &format!("{words:?}: the right link\n{}", recording.log), is_right);
    known.assert_share(1.0, "never a wrong link", |sample| is_right(sample) || link_of(sample) == ["", ""]);
    recording.samples
}

fn assert_c_links(words: &[&str]) {
    assert_links(0.99, words)
        .assert_share(1.0, "the name", |sample| sample.attribute("service.name") == "shop");
}

/// Builds `otel_context.c` as `libcontext.so`, and checks that it has this kind of relocation.
fn build_library(compiler: &str, flags: &str, relocation: &str) {
    fs::write("neighbour.c", "__thread char before[24] = { 1 };").unwrap();
    let source = example("otel_context.c");
    shell(&format!(
        "{compiler} -O2 -Wall -Werror -shared -fPIC {flags} -o libcontext.so neighbour.c {source}"
    ));
    assert!(shell("readelf -rW libcontext.so").contains(relocation), "{flags} gives no {relocation}");
}

#[test]
fn threads_of_a_program_get_the_links_of_their_spans() {
    isolated(|| {
        for flag in ["-Wl,--export-dynamic-symbol=otel_thread_ctx_v1", "-static"] {
            compile("spans.c", "spans", &[&example("otel_context.c"), flag]);
            assert_c_links(&["./spans", "800"]);
        }
    });
}

#[test]
fn the_variable_is_found_in_a_library_whatever_its_model() {
    isolated(|| {
        compile("spans.c", "loader", &["-DDLOPEN"]);
        for (flags, relocation) in [
            ("-mtls-dialect=gnu2", "TLSDESC"),
            ("-mtls-dialect=gnu", "DTPMOD64"),
            ("-ftls-model=initial-exec", "TPOFF64"),
            ("-mtls-dialect=gnu2 -fvisibility=protected -Wl,-Bsymbolic", "TLSDESC"),
        ] {
            build_library("gcc", flags, relocation);
            compile("spans.c", "linked", &["./libcontext.so"]);
            assert_c_links(&["./linked", "200"]);
            // Without spare room at a fixed offset, each thread allocates the library's block.
            let tunable = "GLIBC_TUNABLES=glibc.rtld.optional_static_tls=0";
            assert_c_links(&["env", tunable, "./loader", "200", "./libcontext.so"]);
        }
    });
}

#[test]
fn a_library_that_is_replaced_gives_no_wrong_link() {
    isolated(|| {
        compile("spans.c", "loader", &["-DDLOPEN"]);
        build_library("gcc", "-ftls-model=initial-exec", "TPOFF64");
        fs::rename("libcontext.so", "libfirst.so").unwrap();
        build_library("gcc", "-mtls-dialect=gnu", "DTPMOD64");
        // More than either library alone could give.
        assert_links(0.7, &["./loader", "700", "./libfirst.so", "./libcontext.so"]);
    });
}

#[test]
fn a_span_ends_with_the_library_that_it_was_entered_through() {
    isolated(|| {
        compile("reloads.c", "reloads", &[]);
        let collector = Collector::start();
        let agent = Agent::start("frequency: 199, collection_interval: 200ms, group_by: process");
        for (flags, relocation) in
            [("-mtls-dialect=gnu", "DTPMOD64"), ("-ftls-model=initial-exec", "TPOFF64")]
        {
            build_library("gcc", flags, relocation);
            shell("cp --remove-destination libcontext.so libnext.so");
            let mut workload = Running::ready(&["./reloads", "./libcontext.so", "./libnext.so"]);
            let pid = workload.pid().to_string();
            let samples = |function| collector.samples().with("process.pid", &pid).within(function);
            // The main thread's span shows that the new library has been found.
            for (function, span) in
                [("in_first", "01"), ("unloaded", ""), ("main", "03"), ("in_second", "02")]
            {
                let is_right = |sample: &Sample| link_of(sample)[1] == span.repeat(8);
                wait_until(function, || samples(function).filter(is_right).len() >= 20);
                workload.release();
            }
            workload.finish();
            for function in ["unloaded", "replaced"] {
                samples(function).assert_share(1.0, function, |sample| link_of(sample) == ["", ""]);
            }
            fs::remove_file("libcontext.so").unwrap();
        }
        agent.stop();
    });
}

#[test]
#[ignore = "make test-all"]
fn the_variable_is_found_under_musl() {
    isolated(|| {
        shell(&format!("musl-gcc -O2 -DDLOPEN -o loader {}", workloads::script("spans.c")));
        for (flags, relocation) in [("-mtls-dialect=gnu2", "TLSDESC"), ("-mtls-dialect=gnu", "DTPMOD64")] {
            build_library("musl-gcc", flags, relocation);
            assert_c_links(&["./loader", "200", "./libcontext.so"]);
        }
    });
}

fn assert_go_links(builds: &[&str]) {
    for build in builds {
        assert_links(0.99, &[&built(&format!("rig/gospans-{build}")), "600"]);
    }
}

#[test]
fn goroutines_get_the_links_of_their_labels() {
    isolated(|| assert_go_links(&["plain", "cgo-stripped", "pie-stripped"]));
}

#[test]
#[ignore = "make test-all"]
fn labels_are_read_in_other_releases_of_go() {
    isolated(|| assert_go_links(&["go1.19", "go1.21.13", "go1.23.12", "go1.24.9", "go1.25.3", "go1.27.5"]));
}

fn publisher(arguments: &[&str]) -> Running {
    if !fs::exists("publisher").unwrap() {
        compile("publisher.c", "publisher", &[]);
    }
    Running::ready(&[&["env", "OTEL_SERVICE_NAME=unpublished", "./publisher"], arguments].concat())
}

#[test]
fn a_process_may_publish_its_name_late_and_change_it() {
    isolated(|| {
        let collector = Collector::start();
        let agent = Agent::start("frequency: 199, collection_interval: 1s, group_by: process");
        let mut workload = publisher(&[]);
        let pid = workload.pid().to_string();
        let named = |name| collector.samples().of("publisher").with("service.name", name);
        wait_until("it has the name from its environment", || !named("unpublished").is_empty());
        assert_eq!(named("unpublished").share(|sample| link_of(sample) == ["", ""]), 1.0);
        for name in ["first", "second"] {
            workload.say(name);
            wait_until(name, || named(name).iter().any(|sample| link_of(sample)[1] == "0100000000000000"));
        }
        workload.say("fork");
        let of_child =
            || collector.samples().of("publisher").filter(|sample| sample.attribute("process.pid") != pid);
        wait_until("the child is sampled", || of_child().len() >= 100);
        of_child().assert_share(1.0, "a child inherits nothing", |sample| {
            sample.attribute("service.name") == "unpublished" && link_of(sample) == ["", ""]
        });
        assert!(!agent.stop().contains("WARN"));
    });
}

#[test]
fn target_rules_see_the_published_name() {
    isolated(|| {
        let _workloads = [publisher(&["wanted"]), publisher(&["other"])];
        // A younger process is not searched at its first sample, which is all that a rule lets through.
        wait_until("they are a second old", || {
            shell("ps -o etimes= -C publisher | sort -n | head -1").trim() > "1"
        });
        let samples = Recorder::start(&["-d", "2", "--target", "service.name=wanted"]).finish().samples;
        samples.assert_share(1.0, "the rule", |sample| sample.attribute("service.name") == "wanted");
    });
}

#[test]
fn bad_contexts_give_one_warning_and_no_link() {
    isolated(|| {
        let cases = [
            ("version", "is of version 3", "unpublished"),
            ("half-written", "stays half-written", "unpublished"),
            ("garbled", "is not a ProcessContext", "unpublished"),
            ("schema", "schema `tls_v9` is unknown", "schema"),
            ("record", "thread context is half-written or malformed", "record"),
            ("changing", "", "changing"),
        ];
        let workloads = cases.map(|(fault, ..)| publisher(&[fault]));
        let mut recorder = Recorder::start(&[]);
        cases.iter().for_each(|(_, warning, _)| recorder.0.wait_for_output(warning));
        recorder.0.signal(rustix::process::Signal::INT);
        let Recording { samples, log } = recorder.finish();
        assert_eq!(log.matches("WARN").count(), 5, "{log}");
        for (workload, (fault, _, name)) in workloads.iter().zip(cases) {
            samples.with("process.pid", &workload.pid().to_string()).assert_share(1.0, fault, |sample| {
                sample.attribute("service.name") == name && link_of(sample) == ["", ""]
            });
        }
    });
}

#[test]
fn a_new_span_for_each_sample_adds_no_stacks() {
    isolated(|| {
        let workload = publisher(&["restless"]);
        let samples = Recorder::start(&["-p", &workload.pid().to_string()])
            .finish_after_work_of(workload.pid())
            .samples;
        let spans: BTreeSet<_> = samples.iter().map(link_of).collect();
        assert!(samples.len() > 50 && spans.len() * 10 > samples.len() * 9, "{} spans", spans.len());
        let stacks = stack_count(&fs::read("recording.otlp").unwrap());
        assert!(stacks * 2 < spans.len(), "{stacks} stacks for {} spans", spans.len());
    });
}

#[test]
fn the_examples_in_the_docs_work() {
    isolated(|| {
        let page = fs::read_to_string(repository().join("docs/traces.md")).unwrap();
        let blocks = |language: &str| -> Vec<&str> {
            page.split("```").filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
        };
        let words = |text: &str| text.split_whitespace().collect::<String>();
        for (language, file) in [("c", "service.c"), ("rust", "service.rs"), ("go", "go/service.go")] {
            assert!(words(&fs::read_to_string(example(file)).unwrap()).contains(&words(blocks(language)[0])));
        }
        for program in ["example-c", "example-rust", "example-go"] {
            let samples =
                record(&["env", "OTEL_SERVICE_NAME=from-outside", &built(&format!("rig/{program}"))]).samples;
            let handler = if program == "example-go" { "handleRequest" } else { "handle_request" };
            let handling = samples.filter(|sample| sample.passes_through(&[handler]));
            // The first samples come before the process has been looked at.
            handling.assert_share(0.5, program, |sample| link_of(sample) == EXAMPLE_LINK);
            let name = if program == "example-go" { "from-outside" } else { "checkout" };
            handling.assert_share(1.0, name, |sample| sample.attribute("service.name") == name);
        }
    });
}

#[test]
fn the_viewer_filters_by_trace() {
    alone(|| {
        compile("spans.c", "spans", &[&example("otel_context.c")]);
        assert_c_links(&["./spans", "300"]);
        run(&mut stacktap(&["view", "recording.otlp", "-o", "spans.html"]));
        let mut browser = Browser::start();
        browser.open("spans.html");
        assert_eq!(browser.evaluate("document.querySelectorAll('#traces option').length"), 4);
        browser.click("#filter-trace");
        browser.type_text(&"A2".repeat(16));
        assert!(
            browser.frame("span2").width > 0.9
                && !browser.has_frame("span1")
                && !browser.has_frame("outside")
        );
        for wanted in ["03".repeat(8), format!("00-{}-{}-01", "a3".repeat(16), "77".repeat(8))] {
            browser.open(&format!("spans.html#trace={wanted}"));
            assert!(browser.frame("span3").width > 0.9 && !browser.has_frame("span2"), "{wanted}");
        }
        browser.click("#download");
        wait_until("the download ends", || fs::exists("cpu.pb.gz").unwrap());
        let tags = run(&mut command(&[&built("rig/pprof"), "-tags", "cpu.pb.gz"]));
        assert!(tags.contains(&"03".repeat(8)) && !tags.contains(&"a2".repeat(16)), "{tags}");
        browser.open("spans.html#trace=b0");
        assert_eq!(browser.text("#empty-title"), "No samples match");
        browser.click("#empty-reset");
        assert!(browser.has_frame("outside"));
    });
}
