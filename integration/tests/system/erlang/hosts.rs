//! Debian's stripped builds: on this machine, in a container, on the oldest kernel, and under RabbitMQ.

use stacktap_integration::survey::RealProgram;
use stacktap_integration::*;

use super::{QUIET, assert_runs, assert_scenes_agree, build_workloads, start_idle, tool};
use crate::guests::x86_64;

/// What Debian's `erl` does, without a shell.
fn debian_s_erl() -> String {
    let erts = shell(&format!("cd {}; echo usr/lib/erlang/erts-*", built("rig/otp-trixie")));
    format!("ROOTDIR=/usr/lib/erlang BINDIR=/{}/bin EMU=beam PROGNAME=erl", erts.trim())
}

#[test]
#[ignore = "make test-all"]
fn a_stripped_25() {
    isolated(|| {
        build_workloads("otp-25");
        assert_runs(&[&tool("otp-bookworm", "erl")]);
    });
}

#[test]
#[ignore = "make test-all"]
fn a_stripped_27_in_a_container() {
    isolated(|| {
        build_workloads("otp-27");
        shell("mkdir -p root/{usr,dev,app,old} && ln -s usr/{lib,lib64} root && cp *.beam relay.so root/app");
        let enter = format!(
            "mount --bind root root && mount --bind {}/usr root/usr && mount --rbind /dev root/dev && \
             export {} && cd root && pivot_root . old && cd /app && exec $BINDIR/erlexec \"$@\"",
            built("rig/otp-trixie"),
            debian_s_erl()
        );
        assert_runs(&["unshare", "--mount", "sh", "-c", &enter, "erl"]);
    });
}

#[test]
#[ignore = "make test-all"]
fn linux_5_10() {
    isolated(|| {
        build_workloads("otp-27");
        shell("mkdir -p guest/app && cp *.beam relay.so guest/app");
        let guest = &mut x86_64("linux-5.10").boot_exact_with("otp-trixie");
        guest.shell(&format!(
            "export {}; mkfifo /hold; : >/printed; \
             PROBE_MILLISECONDS=70 $BINDIR/erlexec {} -s scenes main </hold >/printed & held=$!; exec 3>/hold; \
             while kill -0 $held && ! grep -q ready /printed; do sleep 0.1; done",
            debian_s_erl(),
            QUIET.join(" ")
        ));
        let until = |lines| {
            format!("while kill -0 $held && [ $(wc -l </printed) -lt {lines} ]; do sleep 0.2; done\n")
        };
        let work = format!("echo >&3\n{}wait $held", String::from_iter((4..=22).step_by(3).map(until)));
        let Recording { samples, log } = guest.record_to_end("--no-dwarf -F 499 -p $held", &work);
        assert_scenes_agree(&Recording { samples, log: log + &guest.shell("cat /printed") });
    });
}

#[test]
#[ignore = "make test-all"]
fn rabbitmq_under_load() {
    isolated(|| {
        let _first = start_idle("otp-bookworm");
        let work = || drop(run(&mut RealProgram::named("rabbitmq").once()));
        let samples = Agent::profile("frequency: 499", work).samples.of("beam.smp");
        assert_whole_and_named(&samples, 1000);
        samples.assert_share(0.99, "whole", Sample::is_whole);
        for order in [
            ["proc_lib:", "rabbit_reader:", "rabbit_command_assembler:"],
            ["proc_lib:", "gen_server2:", "rabbit_variable_queue:"],
        ] {
            assert!(samples.iter().any(|sample| sample.passes_through(&order)), "{order:?}");
        }
    });
}
