//! Where names, files and lines come from.

use std::fs;

use rustix::process::Signal;
use stacktap_integration::workloads::{compile, library_with_leaf, source, spin_with_leaf};
use stacktap_integration::*;

fn marked_line(file: &str) -> i64 {
    let text = fs::read_to_string(source(file)).unwrap();
    text.lines().position(|line| line.ends_with("the line that the tests look for")).unwrap() as i64 + 1
}

fn build_id(file: &str) -> String {
    shell(&format!("readelf -n {file} | sed -n 's/.*Build ID: //p'")).trim().into()
}

#[test]
fn cpp_has_three_forms_and_its_files_lines_and_inlined_frames() {
    isolated(|| {
        const MANGLED: &str = "_ZNK4shop4CartIlE5totalEl";
        compile("names.cc", "names", &["-g"]);
        for (form, name) in [
            ("full", "shop::Cart<long>::total(long) const"),
            ("simplified", "shop::Cart::total"),
            ("off", MANGLED),
        ] {
            let samples = Recorder::start(&["--demangle", form, "./names", "200"]).finish().samples;
            samples.assert_calls(&format!("main;{name}"));
            samples.within(name).assert_share(0.95, "the line, and the inlined callee", |sample| {
                let (method, callee) = (sample.frame(name).unwrap(), sample.frame("burn"));
                method.system_name == if form == "off" { "" } else { MANGLED }
                    && (method.file.ends_with("workloads/names.cc"), method.line)
                        == (true, marked_line("names.cc"))
                    && callee.is_some_and(|callee| callee.is_inlined && callee.file.ends_with("burn.h"))
            });
        }
    });
}

#[test]
fn dwarf_is_an_option_of_run() {
    isolated(|| {
        compile("spin.c", "spin", &["-g"]);
        for dwarf in [false, true] {
            let recording = Agent::profile(&format!("frequency: 499, symbols: {{ dwarf: {dwarf} }}"), || {
                drop(shell("./spin 300"))
            });
            let samples = recording.samples.of("spin");
            samples.assert_calls("main;a;b;c");
            samples
                .within("c")
                .assert_share(1.0, "lines", |sample| (sample.frame("b").unwrap().line > 0) == dwarf);
        }
    });
}

#[test]
fn rust_is_demangled_without_its_hash() {
    isolated(|| {
        let samples = record(&[&built("rig/names-rs")]).samples;
        samples.assert_share(0.8, "a Rust frame", |sample| {
            let method = sample.frame("names::shop::Cart::total");
            sample.is_whole()
                && method.is_some_and(|frame| {
                    frame.kind() == "rust"
                        && frame.system_name.starts_with('_')
                        && frame.file.ends_with("names.rs")
                })
        });
    });
}

fn assert_go_lines(program: &str) {
    let samples = record(&[&built(program), "0.7"]).samples;
    samples.within("main.mix").assert_share(1.0, "an inlined Go call", |sample| {
        let (callee, caller) =
            (sample.frame("main.mix").unwrap(), sample.frame("main.(*server).Serve").unwrap());
        (callee.is_inlined, callee.line, callee.kind()) == (true, marked_line("gospin/main.go"), "go")
            && caller.file.ends_with("gospin/main.go")
            && caller.line > callee.line
            && caller.attributes.contains_key("process.executable.build_id.go")
            && sample.path().starts_with(";runtime.goexit;runtime.main;main.main;")
    });
}

#[test]
fn stripped_go_has_files_lines_and_inlined_frames() {
    isolated(|| ["rig/gospin-cgo-stripped", "rig/gospin-pie-stripped"].into_iter().for_each(assert_go_lines));
}

#[test]
#[ignore = "make test-all"]
fn go_1_19_has_them_too() {
    isolated(|| assert_go_lines("rig/gospin-1.19"));
}

#[test]
fn a_nameless_frame_is_its_file_and_its_functions_offset() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        let address = shell("nm spin | sed -n 's/^0*\\(.*\\) T c$/\\1/p'; strip spin");
        let leaf = format!("spin+0x{}", address.trim());
        record(&["./spin", "300"])
            .samples
            .assert_share(0.8, &leaf, |sample| sample.is_whole() && sample.frame(&leaf).is_some());
    });
}

#[test]
fn separate_debug_files_are_found_in_the_processes_own_root() {
    isolated(|| {
        let in_build_id = "folder=root/usr/lib/debug/.build-id/${id:0:2}; mkdir -p $folder; mv spin.debug $folder/${id:2}.debug";
        let link = "objcopy --add-gnu-debuglink=spin.debug root/bin/spin";
        let mini = "objcopy -S $(printf -- '-K %s ' _start __libc_start_main __libc_start_call_main main a b c) spin.debug mini; \
                    xz -f mini; objcopy --add-section .gnu_debugdata=mini.xz root/bin/spin";
        for (id_flag, compression, placement, has_lines) in [
            ("sha1", "none", in_build_id.into(), true),
            ("sha1", "zlib", format!("{link}; mv spin.debug root/bin"), true),
            ("sha1", "zstd", format!("{link}; mkdir root/bin/.debug; mv spin.debug root/bin/.debug"), true),
            (
                "none",
                "none",
                format!("{link}; mkdir -p root/usr/lib/debug/bin; mv spin.debug root/usr/lib/debug/bin"),
                true,
            ),
            ("sha1", "none", mini.into(), false),
        ] {
            println!("{placement}");
            compile("spin.c", "spin", &["-g", "-static", &format!("-Wl,--build-id={id_flag}")]);
            shell(&format!(
                "rm -rf root; mkdir -p root/bin; id={}; objcopy --only-keep-debug --compress-debug-sections={compression} spin spin.debug; \
                 strip -o root/bin/spin spin; rm spin; {placement}",
                build_id("spin")
            ));
            let samples = record(&["chroot", "root", "/bin/spin", "300"]).samples;
            samples.assert_calls("main;a;b;c");
            samples
                .within("c")
                .assert_share(1.0, "lines", |sample| (sample.frame("b").unwrap().line > 0) == has_lines);
        }
    });
}

#[test]
fn another_builds_debug_file_is_not_used() {
    isolated(|| {
        for id_flag in ["-Wl,--build-id=sha1", "-Wl,--build-id=none"] {
            spin_with_leaf("right", "spin", &["-g", id_flag]);
            spin_with_leaf("wrong", "other", &["-g", id_flag]);
            shell(
                "objcopy --only-keep-debug spin spin.debug; objcopy -S --add-gnu-debuglink=spin.debug spin; cp other spin.debug",
            );
            record(&["./spin", "200"]).samples.assert_share(0.8, "nameless", |sample| {
                sample.path().contains(";spin+0x") && sample.frame("wrong").is_none()
            });
        }
    });
}

#[test]
fn files_without_a_build_id_are_told_apart_by_their_content() {
    isolated(|| {
        // Same length, same first and last page.
        spin_with_leaf("leaf_1", "one", &["-static", "-Wl,--build-id=none"]);
        shell(
            r"perl -0777 -pe 's/leaf_1/leaf_2/' one >two; chmod +x two; cmp <(tail -c 4096 one) <(tail -c 4096 two)",
        );
        let samples = record(&["sh", "-c", "./one 200; ./two 200"]).samples;
        samples.of("one").assert_calls("main;a;b;leaf_1");
        samples.of("two").assert_calls("main;a;b;leaf_2");
    });
}

#[test]
fn a_stripped_copy_gets_names_once_any_copy_has_them() {
    isolated(|| {
        compile("spin.c", "full", &[]);
        shell("strip -o stripped full");
        let collector = Collector::start();
        let agent = Agent::start("frequency: 499, collection_interval: 300ms");
        shell("./stripped 300");
        wait_until("the stripped copy is reported", || !collector.samples().of("stripped").is_empty());
        assert!(collector.samples().of("stripped").within("c").is_empty());

        shell("./full 300; cp stripped again; rm full; ./again 300");
        agent.finish(collector).samples.of("again").assert_calls("main;a;b;c");
    });
}

#[test]
fn a_hundred_processes_of_one_binary_cost_one_table() {
    isolated(|| {
        compile("spin.c", "spin", &["-static"]);
        // Half of them are copies, as in containers.
        shell("for copy in $(seq 50); do mkdir $copy; cp spin $copy; done");
        let recording =
            record(&["busybox", "sh", "-c", "for copy in $(seq 50); do ./spin 10; $copy/spin 10; done"]);
        recording.samples.of("spin").assert_calls("main;a;b;c");
        // The others are busybox's and the vDSO's.
        assert!(recording.figure("symbol_tables_built") <= 3, "{}", recording.log);
    });
}

/// Builds `spin` stripped, and serves its full copy.
fn serve_symbols_of_spin() -> Debuginfod {
    shell("mkdir served");
    compile("spin.c", "served/spin", &["-g"]);
    shell("strip -o spin served/spin");
    Debuginfod::start(&build_id("spin"))
}

#[test]
fn debuginfod_fills_in_names_in_the_background() {
    isolated(|| {
        let _server = serve_symbols_of_spin();

        // The first server accepts connections and never answers.
        let _silent = std::net::TcpListener::bind("127.0.0.1:8001").unwrap();
        let collector = Collector::start();
        let agent = Agent::start(
            "frequency: 199, collection_interval: 200ms, symbols: { dwarf: true, debuginfod: { \
             urls: ['https://127.0.0.1:8001', 'http://127.0.0.1:8002/'], timeout: 1s, cache_directory: cache } }",
        );
        let _spin = Running::start(&mut command(&["./spin", "600000"]));
        wait_until("spin has names", || collector.samples().of("spin").within("c").len() > 50);

        let samples = agent.finish(collector).samples.of("spin");
        samples.within("c").assert_calls("main;a;b;c");
        assert!(samples.within("c").iter().all(|sample| sample.frame("b").unwrap().file.ends_with("spin.c")));
        assert!(samples.len() - samples.within("c").len() > 50, "export waited for the download");
        assert!(fs::exists(format!("cache/{}.debug", build_id("spin"))).unwrap());
    });
}

#[test]
fn record_waits_for_the_servers_in_debuginfod_urls() {
    isolated(|| {
        let server = serve_symbols_of_spin();
        let start = || {
            let mut record = stacktap(&["record", "-o", "spin.folded", "--", "./spin", "200"]);
            let mut record = Running::start(
                record.env("DEBUGINFOD_URLS", format!("ima:ignore http://127.0.0.1:1 {}", Debuginfod::URL)),
            );
            record.wait_for_output("from debuginfod, 0 so far");
            record
        };
        let stacks = || fs::read_to_string("spin.folded").unwrap();

        server.0.signal(Signal::STOP);
        let impatient = start();
        impatient.signal(Signal::INT);
        impatient.finish();
        assert!(stacks().contains(";spin+0x") && !stacks().contains(";main;"), "{}", stacks());

        let patient = start();
        server.0.signal(Signal::CONT);
        patient.finish();
        assert!(stacks().contains(";main;a;b;c") && !stacks().contains(";spin+0x"), "{}", stacks());
    });
}

#[test]
fn hidden_kernel_addresses_cost_one_warning_and_only_kernel_names() {
    isolated(|| {
        compile("spin.c", "spin", &[]);
        shell(
            "sed 's/^[0-9a-f]*/0000000000000000/' /proc/kallsyms >hidden; mount --bind hidden /proc/kallsyms",
        );
        let recording = Agent::profile("frequency: 499, collection_interval: 200ms", || {
            drop(shell("./spin 300; head -c 200M /dev/urandom >/dev/null"))
        });
        recording.samples.of("spin").assert_calls("main;a;b;c");
        recording
            .samples
            .of("head")
            .assert_share(0.5, "nameless", |sample| sample.frame("[kernel]").is_some());
        assert_eq!(recording.log.matches("kernel addresses are hidden").count(), 1);
    });
}

#[test]
fn a_symbol_without_a_size_does_not_name_the_functions_after_it() {
    isolated(|| {
        // As in MiniDebugInfo, `.symtab` keeps the C runtime's labels but not the exported function.
        library_with_leaf("c", "libleaf.so", &[]);
        compile("spin.c", "spin", &["-DLEAF_IN_LIBRARY", "./libleaf.so"]);
        shell("strip -N c libleaf.so; strip -N a spin");
        let samples = record(&["./spin", "300"]).samples;
        samples.assert_share(0.8, "in c", |sample| {
            sample.path().contains(";main;spin+0x") && sample.path().contains(";b;c;")
        });
    });
}

#[test]
fn programs_that_share_a_build_id_keep_their_own_names() {
    isolated(|| {
        spin_with_leaf("first", "first", &["-Wl,--build-id=0xdeadbeef"]);
        spin_with_leaf("second", "second", &["-Wl,--build-id=0xdeadbeef", "-O1"]);
        let samples = record(&["sh", "-c", "./first 200; ./second 200"]).samples;
        ["first", "second"]
            .iter()
            .for_each(|name| samples.of(name).assert_calls(&format!("main;a;b;{name}")));
    });
}

#[test]
fn dwarf_that_dwz_has_moved_out_still_names_inlined_frames() {
    isolated(|| {
        compile("spin.c", "spin", &["-g"]);
        shell("cp spin twin; dwz -m $PWD/common.debug spin twin");
        record(&["./spin", "300"])
            .samples
            .assert_share(0.8, "inlined", |sample| sample.frame("burn").is_some_and(|frame| frame.line > 0));
    });
}

#[test]
fn an_ebpf_programs_name_ends_where_its_code_does() {
    alone(|| {
        compile("neighbours.c", "neighbours", &[]);
        let mut neighbours = Running::ready(&["./neighbours", "300"]);
        let samples = Recorder::attach(&mut neighbours).finish().samples;
        let leaf = |sample: &Sample| sample.frames.last().unwrap().name.clone();
        samples.within("run_named").assert_share(0.5, "named", |sample| leaf(sample).ends_with("_neighbour"));
        let classic = samples.within("run_classic");
        classic.assert_share(0.3, "nameless", |sample| leaf(sample) == "[kernel]");
        classic.assert_share(1.0, "no neighbour's", |sample| !leaf(sample).ends_with("_neighbour"));
    });
}
