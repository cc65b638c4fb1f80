//! Hosts with far more of something than is usual.

use std::fmt::Write;
use std::fs;

use stacktap_integration::workloads::{DistinctPrograms, compile};
use stacktap_integration::*;

#[test]
fn sixty_thousand_mappings_and_generated_code() {
    alone(|| {
        compile("crowd.c", "crowd", &["-fno-omit-frame-pointer"]);
        for (backing, agent_starts_first) in
            [("anonymous", true), ("anonymous", false), ("file", true), ("file", false)]
        {
            println!("{backing} mappings; the agent starts first: {agent_starts_first}");
            let start = || Recorder::start(&["--no-dwarf"]);
            let recorder = agent_starts_first.then(start);
            let mut crowd = Running::ready(&["./crowd", "30000", backing, "wait"]);
            assert!(
                fs::read_to_string(format!("/proc/{}/maps", crowd.pid())).unwrap().lines().count() >= 60_000
            );
            let recorder = recorder.unwrap_or_else(start);
            crowd.release();
            crowd.finish();
            recorder.0.signal(rustix::process::Signal::TERM);

            let recording = recorder.finish();
            let samples = recording.samples.of("crowd");
            samples.within("plain").assert_share(0.9, "whole", |sample| {
                sample.is_whole() && sample.path().contains(";main;plain;")
            });
            samples.within("generated").assert_share(0.9, "whole", |sample| {
                sample.is_whole() && sample.path().contains(";main;generated;[anon]+0x")
            });
            assert!(recording.figure("rescans") < 15, "{}", recording.log);
            assert_eq!(recording.figure("dropped_ring_full"), 0);
        }
    });
}

#[test]
#[ignore = "make test-all"]
fn a_million_functions() {
    alone(|| {
        // `main` calls every thousandth of them, and each of those calls `c`.
        let mut assembly = String::from(".section .note.GNU-stack,\"\",@progbits\n.text\n");
        for number in 0..1_000_000 {
            let body = "push %rbx;.cfi_def_cfa_offset 16;call c;pop %rbx;.cfi_def_cfa_offset 8;ret";
            writeln!(assembly, ".type f{number},@function;f{number}:.cfi_startproc;{body};.cfi_endproc;.size f{number},.-f{number}").unwrap();
        }
        assembly += ".globl main;.type main,@function;main:.cfi_startproc;push %rbx;.cfi_def_cfa_offset 16\n";
        (0..1_000_000)
            .step_by(1000)
            .for_each(|number| writeln!(assembly, "mov $3,%edi;call f{number}").unwrap());
        fs::write("million.s", assembly + "pop %rbx;xor %eax,%eax;ret;.cfi_endproc;.size main,.-main\n")
            .unwrap();
        compile("spin.c", "million", &["-DLIBRARY", "million.s", "-fuse-ld=lld"]);

        // Its rows are several times the budget.
        let recording =
            Agent::profile("frequency: 499, stacks: { table_size_mib: 2 }", || drop(shell("./million")));
        let samples = recording.samples.of("million").within("c");
        samples.assert_share(1.0, "whole", |sample| {
            let path = sample.path();
            let called = path
                .strip_prefix(";_start;__libc_start_main;__libc_start_call_main;main;f")
                .and_then(|rest| rest.split_once(";c;"));
            called.is_some_and(|(number, _)| number.parse::<u32>().unwrap() % 1000 == 0)
        });
        assert!(
            samples.len() > 800 && recording.figure("unwind_table_bytes") == 2 << 20,
            "{}",
            recording.log
        );
    });
}

#[test]
#[ignore = "make test-all"]
fn thousands_of_binaries_come_and_go() {
    alone(|| {
        let programs = DistinctPrograms::new();
        (0..3000).for_each(|number| programs.write(number, &format!("spin-{number}")));

        let collector = Collector::start();
        let agent = Agent::start("frequency: 997, collection_interval: 1s, symbols: { cache_size_mib: 1 }");
        shell("for program in spin-*; do ./$program 3; done");
        let descriptors = format!("/proc/{}/fd", agent.0.pid());
        wait_until("their files are closed", || fs::read_dir(&descriptors).unwrap().count() < 400);

        let recording = agent.finish(collector);
        assert_each_has_its_own_names(&recording.samples, 3000 * 3);
        assert!(recording.figure("symbol_tables_built") > 2900, "{}", recording.log);
        assert!(
            recording.figure("symbol_table_bytes") <= 1 << 20
                && recording.figure("unwind_table_bytes") <= 2 << 20,
            "{}",
            recording.log
        );
    });
}

#[track_caller]
fn assert_each_has_its_own_names(samples: &Samples, milliseconds: usize) {
    let number =
        |sample: &Sample| sample.attribute("process.executable.name").strip_prefix("spin-")?.parse().ok();
    let own = samples.filter(|sample| number(sample).is_some());
    let is_in_program = |sample: &Sample| {
        sample.frames.iter().any(|frame| frame.name.starts_with("leaf_") || frame.name.starts_with("spin-"))
    };
    // What starting a program takes depends on the machine, so this goes by the time that they have spun.
    let count = own.filter(is_in_program).len();
    assert!(count * 10 >= milliseconds * 9, "{count} samples in {milliseconds} ms");
    own.filter(is_in_program).assert_share(0.999, "its own names", |sample| {
        let leaf = DistinctPrograms::leaf(number(sample).unwrap());
        sample
            .path()
            .starts_with(&format!(";_start;__libc_start_main;__libc_start_call_main;main;a;b;{leaf};"))
    });
}

/// They all still run when the profile ends.
fn assert_binaries_outnumber_descriptors(binaries: usize, descriptors: usize) {
    let programs = DistinctPrograms::new();
    (0..binaries).for_each(|number| programs.write(number, &format!("spin-{number}")));
    let collector = Collector::start();
    Agent::configure("frequency: 997");
    let (limit, stacktap) = (format!("--nofile={descriptors}:{descriptors}"), built("release/stacktap"));
    let agent =
        Agent::launch(&mut command(&["prlimit", &limit, &stacktap, "run", "--config", "stacktap.yaml"]));
    let mut all = Running::start(&mut command(&[
        "bash",
        "-c",
        "for program in spin-*; do read < <(./$program 5 stay); done; echo done; read",
    ]));
    all.wait_for_output("done");
    assert_each_has_its_own_names(&agent.finish(collector).samples, binaries * 5);
}

#[test]
fn more_binaries_than_descriptors() {
    alone(|| assert_binaries_outnumber_descriptors(300, 200));
}

#[test]
#[ignore = "make test-all"]
fn fifteen_hundred_binaries_and_1024_descriptors() {
    alone(|| assert_binaries_outnumber_descriptors(1500, 1024));
}
