//! Other kernels and the other architecture, under QEMU.

mod compilers;
mod events;
mod hosts;
mod interpreters;
mod memory;
mod native;
mod room;
mod traces;
mod waits;

use stacktap_integration::*;

pub const fn x86_64(kernel: &'static str) -> Machine {
    Machine { kernel, arm64_cpu: None }
}

pub const fn arm64(kernel: &'static str, cpu: &'static str) -> Machine {
    Machine { kernel, arm64_cpu: Some(cpu) }
}

/// With pointer authentication, by an algorithm that is quick to emulate.
pub const SIGNING_CPU: &str = "max,pauth-impdef=on,sve=off";

/// A little of everything, in one boot. It leaves out the C library's DWARF, which is slow to read there.
fn assert_basics(machine: Machine) {
    machine.compile("recurse.c", "recurse", &["-static"]);
    machine.compile("calls.c", "calls", &[]);
    traces::build(machine);
    memory::build(machine);
    let guest = &mut machine.boot_exact();
    let (report, series) = (guest.shell("./stacktap doctor"), machine.kernel.split('-').nth(1).unwrap());
    assert!(report.contains(&format!("ok    Linux {series}.")) && !report.contains("FAIL"), "{report}");

    native::assert_the_kernel_walks_deep_stacks(guest);
    interpreters::assert_both_have_frames(guest);
    events::assert_every_kind_is_counted(guest);
    events::assert_blocked_threads_are_read(guest);
    events::assert_throttling_is_told_from_waiting(guest);
    events::assert_python_probes_give_stacks(guest);
    traces::assert_samples_have_links(guest);
    memory::assert_kill_is_marked(guest);
}

macro_rules! guests {
    ($($(#[$quick:meta])? $name:ident: $machine:expr,)+) => {$(
        mod $name {
            use super::*;

            #[test]
            $(#[$quick])?
            fn basics() {
                isolated(|| assert_basics($machine));
            }

            #[test]
            #[ignore = "make test-all"]
            fn hosts() {
                alone(|| hosts::assert_all($machine));
            }

            #[test]
            #[ignore = "make test-all"]
            fn memory() {
                isolated(|| memory::assert_all($machine));
            }

            #[test]
            #[ignore = "make test-all"]
            fn waits() {
                isolated(|| waits::assert_all($machine));
            }

            #[test]
            #[ignore = "make test-all"]
            fn native() {
                isolated(|| native::assert_all($machine));
            }

            #[test]
            #[ignore = "make test-all"]
            fn interpreters() {
                isolated(|| interpreters::assert_all($machine));
            }
        }
    )+};
}

guests! {
    linux_5_10: x86_64("linux-5.10"),
    #[ignore = "make test-all"]
    linux_6_1: x86_64("linux-6.1"),
    #[ignore = "make test-all"]
    linux_6_12: x86_64("linux-6.12"),
    #[ignore = "make test-all"]
    arm64_5_10: arm64("linux-5.10-arm64", "cortex-a72"),
    #[ignore = "make test-all"]
    arm64_6_1: arm64("linux-6.1-arm64", SIGNING_CPU),
    // This kernel has pages of 16 KiB.
    #[ignore = "make test-all"]
    arm64_6_12: arm64("linux-6.12-arm64", SIGNING_CPU),
}

#[test]
fn linux_5_10_has_room_for_ten_more_runtimes() {
    isolated(|| room::assert_ten_more_runtimes_load(x86_64("linux-5.10")));
}

#[test]
#[ignore = "make test-all"]
fn arm64_5_10_has_room_for_ten_more_runtimes() {
    isolated(|| room::assert_ten_more_runtimes_load(arm64("linux-5.10-arm64", "cortex-a72")));
}

mod arm64_runtimes {
    use super::*;

    const MACHINE: Machine = arm64("linux-6.1-arm64", SIGNING_CPU);

    fn assert_java(jdk: &str) {
        compilers::assert_java(MACHINE, jdk);
    }

    fn assert_node(name: &str) {
        compilers::assert_node(MACHINE, name);
    }

    versions! {
        assert_java;
        #[ignore = "make test-all"] java_17: "openjdk-17",
        #[ignore = "make test-all"] java_25: "openjdk-25",
    }

    versions! {
        assert_node;
        #[ignore = "make test-all"] node_20: "nodejs-20",
        #[ignore = "make test-all"] node_24: "nodejs-24",
    }
}
