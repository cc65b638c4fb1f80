//! Perl on the oldest kernel, and on arm64.

use stacktap_integration::workloads::script;
use stacktap_integration::*;

use super::assert_scenes_agree;
use crate::guests::{SIGNING_CPU, arm64, x86_64};

fn assert_scenes_agree_in(machine: Machine, perl: &str) {
    shell(&format!("mkdir -p guest/app; cp -r {} guest/app", script("perl")));
    let guest = &mut machine.boot_exact_with(perl);
    guest.shell(
        "mkfifo /hold; : >/printed; HELD=1 PROBE_MILLISECONDS=200 perl /app/perl/scenes.pl </hold >/printed & held=$!; \
         exec 3>/hold; while kill -0 $held && ! grep -q ready /printed; do sleep 0.1; done",
    );
    let Recording { samples, log } = guest.record_to_end("--no-dwarf -F 99 -p $held", "echo >&3; wait $held");
    assert_scenes_agree(Recording { samples, log: log + &guest.shell("cat /printed") });
}

#[test]
#[ignore = "make test-all"]
fn linux_5_10() {
    isolated(|| assert_scenes_agree_in(x86_64("linux-5.10"), "perl-trixie"));
}

#[test]
#[ignore = "make test-all"]
fn arm64_6_1() {
    isolated(|| assert_scenes_agree_in(arm64("linux-6.1-arm64", SIGNING_CPU), "arm64-perl"));
}
