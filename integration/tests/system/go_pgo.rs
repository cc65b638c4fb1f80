//! Our pprof as the input of Go's profile-guided optimisation.

use std::fs;
use std::process::Command;

use stacktap_integration::workloads::source;
use stacktap_integration::*;

fn go(arguments: &[&str]) -> Command {
    let mut go = command(&[&built("rig/goroot/bin/go")]);
    go.args(arguments).env("HOME", std::path::absolute("home").unwrap()).env("GOPROXY", "off");
    go
}

/// The number of the first line of `gospin` that has this text.
fn line_of(text: &str) -> usize {
    let program = fs::read_to_string(source("gospin/main.go")).unwrap();
    program.lines().position(|line| line.contains(text)).unwrap() + 1
}

fn record_as_pprof(program: &str) {
    run(&mut stacktap(&["record", "-F", "499", "-o", "cpu.pb.gz", "--", &built(program), "0.7"]));
}

#[test]
fn go_finds_each_hot_call_at_its_line_in_the_caller() {
    isolated(|| {
        record_as_pprof("rig/gospin-pie-stripped");
        // The first step of `go build -pgo`. It gives a caller, a callee, and the call's offset with its weight.
        let calls = run(&mut go(&["tool", "preprofile", "-i", "cpu.pb.gz"]));
        for (caller, callee, offset) in [
            ("main.main", "main.(*server).Serve", line_of("service.Serve()") - line_of("func main(")),
            ("main.(*server).Serve", "main.mix", line_of("= mix(state)") - line_of(") Serve()")),
        ] {
            assert!(calls.contains(&format!("\n{caller}\n{callee}\n{offset} ")), "{callee}:\n{calls}");
        }
    });
}

#[test]
fn otlp_has_the_first_line_of_a_go_function_also_where_it_is_inlined() {
    isolated(|| {
        let samples = record(&[&built("rig/gospin"), "0.7"]).samples;
        let expected = [line_of("func mix("), line_of(") Serve()")].map(|line| line as i64);
        samples.within("main.mix").assert_share(1.0, "with first lines", |sample| {
            ["main.mix", "main.(*server).Serve"].map(|name| sample.frame(name).unwrap().start_line)
                == expected
        });
    });
}

/// A profile makes Go compile its whole library again.
#[test]
#[ignore = "make test-all"]
fn go_build_optimises_with_our_profile() {
    isolated(|| {
        record_as_pprof("rig/gospin");
        let [profile, output] = ["cpu.pb.gz", "optimised"].map(|name| std::path::absolute(name).unwrap());
        let mut build = go(&["build", "-buildvcs=false", "-gcflags=-d=pgodebug=3", "-pgo"]);
        build.arg(profile).arg("-o").arg(output).env("CGO_ENABLED", "0").current_dir(source("gospin"));
        let output = build.output().unwrap();
        let log = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{log}");
        assert!(log.contains("hot-node enabled increased budget=2000 for func=main.mix"), "{log}");
        run(&mut command(&["./optimised", "0"]));
    });
}
