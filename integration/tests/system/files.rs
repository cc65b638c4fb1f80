//! Files that are deleted, replaced, confused with others, cut short or damaged.

use std::fs;

use stacktap_integration::workloads::{compile, library_with_leaf, spin_with_leaf};
use stacktap_integration::*;

#[test]
fn a_replaced_executable_or_library_keeps_its_old_names() {
    isolated(|| {
        for agent_starts_first in [false, true] {
            library_with_leaf("old", "libleaf.so", &[]);
            spin_with_leaf("old", "spin", &["-DLEAF_IN_LIBRARY", "./libleaf.so"]);
            let collector = Collector::start();
            let agent = agent_starts_first.then(|| Agent::start("frequency: 499"));
            let mut spin = Running::ready(&["./spin", "600", "wait"]);

            shell("rm spin libleaf.so");
            library_with_leaf("new", "libleaf.so", &[]);
            let agent = agent.unwrap_or_else(|| Agent::start("frequency: 499"));
            spin.release();
            spin.finish();
            agent.finish(collector).samples.of("spin").assert_calls("main;a;b;old");
        }
    });
}

#[test]
fn a_program_that_is_overwritten_between_runs_gets_each_builds_names() {
    isolated(|| {
        spin_with_leaf("first", "first", &[]);
        spin_with_leaf("second", "second", &[]);
        // As reproducible builds are: one size, one time.
        shell("truncate -s 20000 first second; touch -d 2020-01-01 first second");
        let collector = Collector::start();
        let agent = Agent::start("frequency: 499, collection_interval: 200ms, group_by: process");
        let mut pids = Vec::new();
        for (build, copy) in
            [("first", "cp -p"), ("second", "cp -p"), ("first", "cp"), ("first", "cp --remove-destination")]
        {
            let spin = Running::start(&mut command(&[
                "sh",
                "-c",
                &format!("{copy} {build} spin; exec ./spin 600000"),
            ]));
            let pid = spin.pid().to_string();
            let own =
                |samples: Samples| samples.of("spin").filter(|sample| sample.attribute("process.pid") == pid);
            wait_until("it is reported", || own(collector.samples()).len() > 50);
            own(collector.samples()).assert_calls(&format!("main;a;b;{build}"));
            pids.push((pid, if build == "first" { "second" } else { "first" }));
        }
        let samples = agent.finish(collector).samples;
        for (pid, other) in pids {
            assert!(samples.within(other).iter().all(|sample| sample.attribute("process.pid") != pid));
        }
    });
}

#[test]
fn files_with_one_path_and_one_inode_number_are_each_read_from_their_own_root() {
    isolated(|| {
        for root in ["left", "right"] {
            shell(&format!("mkdir {root}; mount -t tmpfs none {root}"));
            spin_with_leaf(root, &format!("{root}/spin"), &["-static"]);
        }
        assert_eq!(shell("stat -c %i left/spin"), shell("stat -c %i right/spin"));
        let recording = Agent::profile("frequency: 499, group_by: thread", || {
            shell("chroot left /spin 700 & chroot right /spin 700; wait");
        });
        let samples = recording.samples.of("spin");
        let pid_of = |leaf| samples.within(leaf).0[0].attribute("process.pid").to_owned();
        assert_ne!(pid_of("left"), pid_of("right"));
        for leaf in ["left", "right"] {
            samples
                .filter(|sample| sample.attribute("process.pid") == pid_of(leaf))
                .assert_calls(&format!("main;a;b;{leaf}"));
        }
    });
}

#[test]
fn short_programs_in_a_root_that_is_soon_gone_have_names() {
    isolated(|| {
        shell("mkdir lower layers root; cp /bin/busybox lower");
        spin_with_leaf("inside", "lower/spin", &["-static"]);
        let container = "mount -t tmpfs none layers; mkdir layers/upper layers/work; \
                         mount -t overlay none -o lowerdir=lower,upperdir=layers/upper,workdir=layers/work root; \
                         exec chroot root /busybox sh -c '/busybox sleep 0.7; for run in 1 2 3 4 5 6 7 8; do /spin 30; done'";
        let recording = Agent::profile("frequency: 499", || {
            drop(run(&mut command(&["unshare", "--mount", "sh", "-c", container])))
        });
        recording.samples.of("spin").assert_calls("main;a;b;inside");
    });
}

#[test]
fn a_file_that_is_truncated_while_it_is_read_harms_nothing_else() {
    isolated(|| {
        library_with_leaf("c", "whole.so", &["-g"]);
        shell("cp whole.so libleaf.so");
        compile("spin.c", "victim", &["-DLEAF_IN_LIBRARY", "./libleaf.so"]);
        compile("spin.c", "bystander", &[]);
        let whole = fs::read("whole.so").unwrap();
        let recording =
            Agent::profile("frequency: 999, collection_interval: 100ms, symbols: { dwarf: true }", || {
                let _victims = Running::start(&mut command(&["sh", "-c", "while :; do ./victim 20; done"]));
                let mut bystander = Running::start(&mut command(&["./bystander", "2000"]));
                for length in (0..whole.len()).rev().step_by(97).cycle().take_while(|_| bystander.is_alive())
                {
                    std::os::unix::fs::FileExt::write_all_at(
                        &fs::File::options().write(true).open("libleaf.so").unwrap(),
                        &whole,
                        0,
                    )
                    .unwrap();
                    std::thread::sleep(std::time::Duration::from_millis(8));
                    fs::File::options()
                        .write(true)
                        .open("libleaf.so")
                        .unwrap()
                        .set_len(length as u64)
                        .unwrap();
                    std::thread::sleep(std::time::Duration::from_millis(2));
                }
            });
        recording.samples.of("bystander").assert_calls("main;a;b;c");
        assert!(!recording.samples.of("victim").is_empty());
    });
}

#[test]
fn a_corrupt_file_costs_one_counted_error() {
    isolated(|| {
        compile("spin.c", "healthy", &[]);
        spin_with_leaf("other", "original", &[]);
        let original = fs::read("original").unwrap();
        let section = |name: &str| {
            let fields = shell(&format!("objdump -h original | awk '$2 == \"{name}\" {{ print $6, $3 }}'"));
            let [start, size] = [0, 1].map(|index| {
                usize::from_str_radix(fields.split_whitespace().nth(index).unwrap(), 16).unwrap()
            });
            start..start + size
        };
        // The last is the offset of the section headers.
        for damage in [section(".eh_frame"), section(".note.gnu.build-id"), 0x28..0x30] {
            let mut bytes = original.clone();
            bytes[damage.clone()].fill(0x7f);
            fs::write("corrupt.tmp", bytes).unwrap();
            shell("install corrupt.tmp corrupt");
            let recording = record(&["sh", "-c", "./corrupt 150; ./corrupt 150; ./healthy 200"]);
            assert_eq!(
                (recording.figure("unreadable_files"), recording.log.matches("cannot read all of").count()),
                (1, 1),
                "{damage:?}"
            );
            recording.samples.of("healthy").assert_calls("main;a;b;c");
            assert!(recording.samples.of("corrupt").len() > 50);
        }
    });
}

#[test]
fn dwarf_that_nests_without_end_costs_only_its_lines() {
    isolated(|| {
        // A unit, a function that covers `c`, and 200,000 inlined calls, each inside the last.
        let dwarf = ".section .debug_abbrev; .byte 1,0x11,1,0x11,1,0x12,1,0,0, 2,0x2e,1,0x11,1,0x12,1,0,0, 3,0x1d,1,0,0, 0\n\
                     .section .debug_line; .byte 0\n\
                     .section .debug_info; .long 2f-1f; 1: .short 4; .long 0; .byte 8\n\
                     .byte 1; .quad c, c+200; .byte 2; .quad c, c+200; .fill 200000,1,3; .fill 200002,1,0; 2:\n\
                     .section .note.GNU-stack,\"\",@progbits\n";
        fs::write("nested.s", dwarf).unwrap();
        compile("spin.c", "spin", &["nested.s"]);
        let recording = record(&["./spin", "200"]);
        recording.samples.assert_calls("main;a;b;c");
        assert!(recording.log.contains("nest too deeply"), "{}", recording.log);
    });
}
