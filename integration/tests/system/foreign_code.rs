//! Whole stacks through code that has no unwind tables, or unusual ones.

use stacktap_integration::workloads::{compile, script};
use stacktap_integration::*;

fn record_closely(command: &[&str]) -> Samples {
    Recorder::start(&[&["-F", "997", "--"], command].concat()).finish().samples
}

#[track_caller]
fn assert_whole_through(samples: &Samples, calls: &[&str]) {
    samples.assert_share(0.99, "whole", Sample::is_whole);
    samples
        .filter(Sample::is_whole)
        .assert_share(1.0, &calls.join(";"), |sample| sample.passes_through(calls));
}

#[test]
fn musl_is_whole() {
    isolated(|| {
        for linking in ["", "-static"] {
            shell(&format!("musl-gcc -O2 {linking} -o work {}", script("libc_work.c")));
            let samples = record_closely(&["./work", "0.6"]);
            samples.assert_share(0.95, "in b", |sample| sample.path().contains(";main;a;b;"));
            assert_whole_through(&samples.within("b"), &["_start", "main"]);
            assert_whole_through(&samples.within("strcmp"), &["main", "qsort", "strcmp"]);
        }
    });
}

#[test]
fn busybox_is_whole() {
    isolated(|| {
        let program = r#"BEGIN { for (i = 0; i < 600000; i++) seen[sprintf("%x %f", i % 9999, 1e30)] += i }"#;
        let samples = record_closely(&["busybox", "awk", program]);
        samples.assert_share(0.99, "whole", Sample::is_whole);
        // It has no symbols, but awk is always entered by the same calls.
        let outermost = |sample: &Sample| sample.path().split(';').take(7).collect::<String>();
        let usual = outermost(samples.iter().nth(samples.len() / 2).unwrap());
        samples.assert_share(0.98, &usual, |sample| outermost(sample) == usual);
    });
}

#[test]
fn openssls_assembly_is_whole() {
    isolated(|| {
        for (algorithm, caller) in
            [(&["-bytes", "16384", "-evp", "aes-256-gcm"][..], "EVP_"), (&["rsa2048"], "BN_mod_exp_mont")]
        {
            let samples = record_closely(&[&["openssl", "speed", "-seconds", "1"], algorithm].concat());
            samples.assert_share(0.99, "whole", Sample::is_whole);
            let inside = samples.filter(|sample| sample.passes_through(&[caller]));
            assert!(
                inside.len() * 2 > samples.len(),
                "{caller} has {} of {} samples",
                inside.len(),
                samples.len()
            );
            assert_whole_through(&inside, &["__libc_start_main", caller]);
        }
    });
}

#[test]
fn code_that_was_moved_to_anonymous_pages_keeps_its_names() {
    isolated(|| {
        for linker in ["-fuse-ld=bfd", "-fuse-ld=lld"] {
            compile("moved_text.c", "moved", &[linker]);
            let program = Running::start(&mut command(&["./moved", "60"]));
            let maps = format!("/proc/{}/maps", program.pid());
            wait_until("the code has moved", || {
                std::fs::read_to_string(&maps).unwrap().contains("r-xp 00000000 00:00 0 \n")
            });
            let recording =
                Recorder::start(&["-p", &program.pid().to_string()]).finish_after_work_of(program.pid());
            recording.samples.assert_calls("main;serve;price");
        }
    });
}

#[test]
#[ignore = "make test-all"]
fn ocaml_is_whole_across_its_stacks() {
    isolated(|| {
        let rig = built("rig/ocaml");
        shell(&format!(
            "cp {} .; PATH={rig}/bin:$PATH OCAMLLIB={rig}/lib/ocaml ocamlopt -g basket.ml -o basket",
            script("basket.ml")
        ));
        let Recording { samples, log } = Recorder::start(&["-F", "997", "./basket", "2"]).finish();
        assert!(!log.contains(" WARN "), "{log}");
        samples.assert_share(0.98, "whole", Sample::is_whole);
        let in_price = samples.filter(|sample| sample.passes_through(&["price"]));
        assert_whole_through(&in_price, &["main", "caml_start_program", "serve", "total", "price"]);
    });
}

#[test]
#[ignore = "make test-all"]
fn openblas_and_numba_are_whole_under_python() {
    isolated(|| {
        let python = built("rig/numerics/bin/python");
        let kernels = ["env", "OPENBLAS_NUM_THREADS=1", "OPENBLAS_CORETYPE=Haswell"];
        let samples = record_closely(&[&kernels[..], &[&python, &script("python/matmul.py"), "1"]].concat());
        let in_kernel = samples.filter(|sample| sample.passes_through(&["dgemm_kernel_HASWELL"]));
        assert_whole_through(&in_kernel, &["Thread.run", "serve", "multiply", "DOUBLE_matmul", "dgemm_nn"]);

        let samples = record_closely(&[&python, &script("python/compiled.py")]);
        let compiled = samples.filter(|sample| sample.passes_through(&["serve", "call_cfunc"]));
        assert_whole_through(&compiled, &["<module>", "serve", "Dispatcher_call"]);
        compiled.assert_share(0.99, "named", |sample| sample.frame("__main__::mix").is_some());
    });
}
