//! PHP on the oldest kernel, and on arm64.

use stacktap_integration::workloads::script;
use stacktap_integration::*;

use super::{assert_scenes_agree, opcache};
use crate::guests::{SIGNING_CPU, arm64, x86_64};

fn assert_scenes(machine: Machine) {
    shell(&format!("mkdir -p guest/app; cp -r {} guest/app", script("php")));
    let guest = &mut machine.boot_exact_with(if machine.is_arm64() { "arm64-php" } else { "amd64-php" });
    for (flags, has_jit) in [(String::new(), false), (opcache("php-8.4", "tracing").join(" "), true)] {
        guest.shell(&format!(
            "rm -f /hold; mkfifo /hold; : >/printed; PROBE_MILLISECONDS=200 php8.4 -n {flags} \
             -dauto_prepend_file=php/held.php php/scenes.php </hold >/printed & held=$!; exec 3>/hold; \
             while kill -0 $held && ! grep -q ready /printed; do sleep 0.1; done"
        ));
        let Recording { samples, log } =
            guest.record_to_end("--no-dwarf --interpreter-frames -F 199 -p $held", "echo >&3; wait $held");
        let recording = Recording { samples, log: log + &guest.shell("cat /printed") };
        assert_scenes_agree(&recording, true);
        recording.samples.within("count_up").assert_share(0.9, "compiled only by the JIT", |sample| {
            sample.frame("[jit]").is_some() == has_jit
        });
    }
}

#[test]
#[ignore = "make test-all"]
fn linux_5_10() {
    isolated(|| assert_scenes(x86_64("linux-5.10")));
}

#[test]
#[ignore = "make test-all"]
fn linux_6_1_on_arm64() {
    isolated(|| assert_scenes(arm64("linux-6.1-arm64", SIGNING_CPU)));
}
