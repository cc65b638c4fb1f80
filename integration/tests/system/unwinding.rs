//! Whole stacks, whatever the code was built with and wherever it is interrupted.

use stacktap_integration::workloads::{compile, library_with_leaf};
use stacktap_integration::*;

const NO_TABLES: [&str; 2] = ["-fno-asynchronous-unwind-tables", "-fno-unwind-tables"];

fn spin(flags: &[&str]) -> Recording {
    println!("spin, built with {flags:?}");
    compile("spin.c", "spin", flags);
    record(&["./spin", "300"])
}

#[test]
fn every_way_of_linking_gives_the_same_stack() {
    isolated(|| {
        library_with_leaf("c", "libleaf.so", &[]);
        for flags in [
            &["-no-pie"][..],
            &["-pie", "-fPIE"],
            &["-static"],
            &["-static-pie"],
            &["-fuse-ld=lld"],
            &["-Wl,-z,max-page-size=0x200000,-z,common-page-size=0x200000"],
            &["-Wl,-z,noseparate-code"],
            &["-Wl,-z,execstack"],
            &["-DLEAF_IN_LIBRARY", "./libleaf.so"],
        ] {
            let recording = spin(flags);
            recording.samples.assert_calls("main;a;b;c");
            assert!(
                recording
                    .samples
                    .within("c")
                    .iter()
                    .all(|sample| sample.attribute("process.executable.path").ends_with("/spin"))
            );
            // The kernel did most of it alone.
            assert!(recording.figure("missed") * 2 < recording.figure("taken"), "{}", recording.log);
        }
    });
}

#[test]
fn debug_frame_or_frame_pointers_or_the_instructions_alone_are_enough() {
    isolated(|| {
        for extra in [&["-g"][..], &["-g", "-gz"], &["-fno-omit-frame-pointer"], &[], &["-Os"]] {
            spin(&[&NO_TABLES, extra].concat()).samples.assert_calls("main;a;b;c");
        }
    });
}

/// The instructions alone would lead on to `main`.
#[test]
fn debug_frame_counts_before_the_instructions() {
    isolated(|| {
        let return_address = if cfg!(target_arch = "aarch64") { 30 } else { 16 };
        let root = format!("-DUNDEFINED_REGISTER=\"{return_address}\"");
        for compression in ["-gz=none", "-gz"] {
            let samples = spin(&[&NO_TABLES[..], &["-g", compression, &root]].concat()).samples;
            samples
                .within("c")
                .assert_share(1.0, "b is the root", |sample| sample.path().starts_with(";b;c"));
        }
    });
}

#[test]
fn recursion_is_whole_up_to_the_limit_and_marked_beyond() {
    isolated(|| {
        compile("recurse.c", "recurse", &[]);
        for depth in [100, 500, 2000, 3000] {
            let calls = format!("main;{}bottom", "descend;".repeat(depth));
            record(&["./recurse", &depth.to_string(), "300"]).samples.assert_calls(&calls);
        }
        record(&["./recurse", "4000", "300"]).samples.within("bottom").assert_share(
            1.0,
            "3072 frames and a mark",
            |sample| {
                sample.path().starts_with(";[truncated: too deep];descend;")
                    && sample.path().matches(';').count() == 3072 + 2
            },
        );
    });
}

#[test]
fn a_signal_handler_leads_to_the_interrupted_stack() {
    isolated(|| {
        for flags in [&[][..], &["-static"]] {
            compile("signals.c", "signals", flags);
            for command in [&["./signals"][..], &["./signals", "altstack"]] {
                record(command).samples.assert_calls("main;interrupted;__restore_rt;handler");
            }
        }
    });
}

#[test]
fn prologues_epilogues_the_plt_and_the_vdso_are_whole() {
    alone(|| {
        for linking in ["-fuse-ld=bfd", "-fuse-ld=lld", "-Wl,-z,ibtplt"] {
            compile("edges.c", "edges", &["-fno-builtin", "-Wl,-z,lazy", linking]);
            let samples = Recorder::start(&["-F", "4999", "./edges", "600"]).finish().samples;
            samples.assert_calls("main;rounds");
            let samples = samples.within("rounds");
            samples.assert_share(1.0, "named", |sample| !sample.path().contains("edges+0x"));
            assert!(
                ["pushes", "realigned", "labs@plt"].iter().all(|name| !samples.within(name).is_empty()),
                "{linking}"
            );
            samples.assert_share(0.02, "in the vDSO", |sample| {
                sample.frames.iter().any(|frame| frame.mapping == "[vdso]" && frame.name == "clock_gettime")
            });

            // Every call is now resolved anew.
            let samples =
                Recorder::start(&["-F", "4999", "env", "LD_BIND_NOT=1", "./edges", "400"]).finish().samples;
            samples.assert_calls("main;rounds");
            samples.assert_share(0.5, "in lazy binding", |sample| {
                sample.path().contains(";rounds;_dl_runtime_resolve")
            });
        }
    });
}

#[test]
fn go_reaches_main_from_the_system_stack_and_from_c() {
    isolated(|| {
        for program in ["gospin", "gospin-cgo", "gospin-cgo-stripped", "gospin-pie-stripped"] {
            let samples = record(&[&built(&format!("rig/{program}")), "1.5"]).samples;
            let reaches = |callee: &str| {
                let expected = format!(";runtime.goexit;runtime.main;main.main;{callee};");
                move |sample: &Sample| sample.path().starts_with(&expected)
            };
            samples.assert_share(0.98, program, Sample::is_whole);
            samples.within("main.(*server).Serve").assert_share(
                1.0,
                program,
                reaches("main.(*server).Serve"),
            );
            samples.within("runtime.tracebackPCs").assert_share(0.97, program, reaches("main.onSystemStack"));
            if program != "gospin" {
                let in_c =
                    samples.filter(|sample| sample.path().contains(";runtime.cgocall;runtime.asmcgocall;"));
                in_c.assert_share(0.97, program, reaches("main.inC"));
                assert_eq!(in_c.within("c_leaf").is_empty(), program.ends_with("stripped"));
            }
        }
    });
}

#[test]
fn either_side_of_the_stack_can_be_switched_off() {
    isolated(|| {
        let copy = |flag: &[&str]| {
            Recorder::start(
                &[flag, &["dd", "if=/dev/urandom", "of=/dev/null", "bs=64k", "count=2000"]].concat(),
            )
            .finish()
            .samples
        };
        let has_kernel = |sample: &Sample| {
            sample.frames.iter().any(|frame| frame.kind() == "kernel" && frame.name.contains("sys_read"))
        };
        let has_user = |sample: &Sample| sample.frame("read").is_some();

        copy(&[]).assert_share(0.8, "both", |sample| {
            has_user(sample) && has_kernel(sample) && sample.frames.last().unwrap().kind() == "kernel"
        });
        copy(&["--no-kernel-stacks"])
            .assert_share(0.8, "user only", |sample| has_user(sample) && !has_kernel(sample));
        copy(&["--no-user-stacks"])
            .assert_share(0.8, "kernel only", |sample| has_kernel(sample) && sample.path() == ";");
    });
}
