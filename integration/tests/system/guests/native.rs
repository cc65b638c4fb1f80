//! Native and Go stacks in a guest.

use stacktap_integration::*;

const NO_TABLES: [&str; 2] = ["-fno-asynchronous-unwind-tables", "-fno-unwind-tables"];

pub fn assert_the_kernel_walks_deep_stacks(guest: &mut Guest) {
    let recording = guest.record("-F 99 ./recurse 500 2000");
    recording.samples.assert_calls(&format!("main;{}bottom", "descend;".repeat(500)));
    assert!(recording.figure("missed") * 4 < recording.figure("taken"), "{}", recording.log);
    let architecture = if guest.machine.is_arm64() { "arm64" } else { "amd64" };
    assert!(recording.samples.iter().all(|sample| sample.attribute("host.arch") == architecture));
}

pub fn assert_all(machine: Machine) {
    // Return addresses are signed, and the PLT has landing pads.
    let protected = if machine.is_arm64() { "-mbranch-protection=standard" } else { "-fcf-protection" };
    let builds: [&[&str]; 8] = [
        &["-no-pie"],
        &["-static-pie"],
        &[protected, "-fno-omit-frame-pointer"],
        &[if machine.is_arm64() { "-mbranch-protection=pac-ret+leaf+b-key" } else { "-O0" }, "-static"],
        &["-Wl,-z,separate-code"],
        &["-DLEAF_IN_LIBRARY", "-Lguest/app", "-lleaf", "-Wl,-rpath=/app"],
        &[NO_TABLES[0], NO_TABLES[1], "-g"],
        &[NO_TABLES[0], NO_TABLES[1], "-fno-omit-frame-pointer", protected],
    ];
    machine.compile("spin.c", "libleaf.so", &["-DLIBRARY", "-shared", "-fPIC"]);
    for (number, flags) in builds.iter().enumerate() {
        machine.compile("spin.c", &format!("spin-{number}"), flags);
    }
    machine.compile("signals.c", "signals", &[protected]);
    machine.compile("edges.c", "edges", &["-fno-builtin", "-Wl,-z,lazy", protected]);
    machine.compile("frames.c", "frames", &[]);
    let go = if machine.is_arm64() { "rig/gospin-arm64" } else { "rig/gospin-cgo" };
    shell(&format!("cp {} guest/app/gospin", built(go)));
    let guest = &mut machine.boot_exact();

    // The agent is slow to start in a guest, so programs share a recording.
    let work = "for spin in spin-*; do ./$spin 250; done; ./signals; ./signals altstack; ./frames 300; LD_BIND_NOT=1 ./edges 400";
    let Recording { samples, log } = guest.record(&format!("-F 199 sh -c '{work}'"));
    assert!(!log.contains("WARN"), "{log}");
    for (number, flags) in builds.iter().enumerate() {
        println!("spin, built with {flags:?}");
        samples.of(&format!("spin-{number}")).assert_calls("main;a;b;c");
    }
    let trampoline = if machine.is_arm64() { "__kernel_rt_sigreturn" } else { "__restore_rt" };
    samples.of("signals").assert_calls(&format!("main;interrupted;{trampoline};handler"));
    let in_leaf = samples.of("frames").within("leaf");
    let generated =
        in_leaf.iter().flat_map(|sample| sample.frames.iter()).find(|frame| frame.name.starts_with("[anon]"));
    in_leaf.assert_calls(&format!("main;large;{};called_back;leaf", generated.expect("generated code").name));
    samples.of("edges").assert_calls("main;rounds");
    samples
        .of("edges")
        .assert_share(0.5, "in lazy binding", |sample| sample.path().contains(";rounds;_dl_runtime_resolve"));
    assert_edges_are_whole(guest);
    assert_go_reaches_main(guest);
}

fn assert_edges_are_whole(guest: &mut Guest) {
    let samples = guest.record("-F 499 ./edges 2000").samples;
    samples.assert_calls("main;rounds");
    let samples = samples.within("rounds");
    samples.assert_share(1.0, "named", |sample| !sample.path().contains("edges+0x"));
    for name in ["pushes", "realigned", "touch", "labs@plt"] {
        assert!(!samples.within(name).is_empty(), "no sample in {name}");
    }
    samples
        .within("touch")
        .assert_share(1.0, "a leaf's caller", |sample| sample.path().ends_with(";realigned;touch;"));
    samples.assert_share(0.02, "in the vDSO", |sample| {
        sample.frames.iter().any(|frame| frame.mapping == "[vdso]")
    });
}

fn assert_go_reaches_main(guest: &mut Guest) {
    let samples = guest.record("-F 199 ./gospin 5").samples;
    samples.assert_share(0.98, "whole", Sample::is_whole);
    for (leaf, callee) in [
        ("main.(*server).Serve", "main.(*server).Serve"),
        ("runtime.tracebackPCs", "main.onSystemStack"),
        ("c_leaf", "main.inC"),
    ] {
        let expected = format!(";runtime.goexit;runtime.main;main.main;{callee};");
        samples.within(leaf).assert_share(0.97, leaf, |sample| sample.path().starts_with(&expected));
    }
    let inlined = samples.within("main.mix");
    inlined.assert_share(1.0, "its line", |sample| sample.frame("main.mix").unwrap().line == 15);
}
