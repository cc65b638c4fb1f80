//! Kernels in lockdown, which only a reboot can lift.

use stacktap_integration::*;

const MESSAGE: &str = "lockdown is in confidentiality mode";

#[test]
#[ignore = "make test-all"]
fn integrity_mode_is_no_obstacle_and_confidentiality_mode_is_named() {
    isolated(|| {
        // Their verifiers have different words for it.
        for kernel in ["linux-5.10", "linux-6.12"] {
            let mut guest = Machine { kernel, arm64_cpu: None }.boot();
            guest.shell(
                "cd /sys/kernel; mount -t securityfs none security; echo integrity >security/lockdown",
            );
            guest.shell("/app/stacktap doctor");
            guest.shell("echo confidentiality >security/lockdown");
            // The second time, securityfs is missing as in a container.
            for change in ["true", "umount security"] {
                guest.shell(change);
                for verb in ["doctor", "record -o /profile.otlp true"] {
                    let output = guest.shell(&format!("! /app/stacktap {verb} 2>&1"));
                    assert!(
                        output.contains(MESSAGE) && !output.contains("please report"),
                        "{kernel}: {output}"
                    );
                }
            }
        }
    });
}
