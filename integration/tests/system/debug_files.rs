//! Traps in the place of a program's debug file.

use stacktap_integration::workloads::compile;
use stacktap_integration::*;

const DEBUG_FILE: &str = "root/usr/lib/debug/.build-id/ab/cdef0123456789.debug";

/// Records a stripped program in a root of its own, after `trap` has made `$debug` from `spin.debug`.
/// The agent has a quarter of the memory that the largest bomb would fill.
fn record_with(trap: &str) -> Recording {
    shell(&format!("debug={DEBUG_FILE}; rm -f $debug; strip -o root/spin spin; {trap}"));
    let cgroup = Cgroups::with_memory(256 << 20);
    let words =
        ["record", "--log-level=debug", "-o", "recording.otlp", "--", "chroot", "root", "/spin", "100"];
    let mut command = cgroup.command("", &[&[&*built("release/stacktap")], &words[..]].concat());
    let recording = Recorder(Running::start(&mut command)).finish();
    assert!(!recording.log.contains("does not answer"), "{}", recording.log);
    recording.samples.of("spin").assert_share(0.9, "whole", Sample::is_whole);
    recording
}

#[test]
fn a_fifo_a_link_out_of_the_root_and_bombs_are_refused() {
    isolated(|| {
        compile("spin.c", "spin", &["-g", "-static", "-Wl,--build-id=0xabcdef0123456789"]);
        shell(&format!("objcopy --only-keep-debug spin spin.debug; mkdir -p $(dirname {DEBUG_FILE})"));
        let leaves = |recording: &Recording| recording.samples.within("c");
        assert!(
            leaves(&record_with("cp spin.debug $debug"))
                .iter()
                .any(|sample| sample.frame("c").unwrap().line > 0)
        );
        for trap in
            ["mkfifo $debug", "ln -s $PWD/spin.debug $debug", "ln -s ../../../../../../spin.debug $debug"]
        {
            assert!(leaves(&record_with(trap)).is_empty(), "{trap}");
        }

        let mini = "head -c 80M /dev/zero | xz -0 >bomb; objcopy --add-section .gnu_debugdata=bomb root/spin";
        let recording = record_with(mini);
        assert!(recording.log.contains("MiniDebugInfo too large"), "{}", recording.log);

        // A zstd frame with a window of 1 GiB, and 8,192 blocks that each repeat a byte for 128 KiB.
        let frame =
            [&[0x28, 0xb5, 0x2f, 0xfd, 0, 20 << 3][..], &[2, 0, 16, 0].repeat(8191), &[3, 0, 16, 0]].concat();
        // One header asks for too much, and one for less than there is.
        for (claimed, reason) in [(1u64 << 40, "too large"), (1 << 20, "too small")] {
            std::fs::write("bomb", [&[2, claimed, 1].map(u64::to_le_bytes).concat()[..], &frame].concat())
                .unwrap();
            let recording = record_with(
                "objcopy --compress-debug-sections=zstd spin.debug packed; objcopy --update-section .debug_info=bomb packed $debug",
            );
            assert!(!leaves(&recording).is_empty() && recording.log.contains(reason), "{}", recording.log);
        }
    });
}
