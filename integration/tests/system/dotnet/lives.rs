//! Code and processes that come and go, and real applications.

use stacktap_integration::survey::RealProgram;
use stacktap_integration::*;

use super::{PRIVATE, USUAL, assert_scenes_agree, home, programs, record_shop, record_whole, shop};

/// .NET uses no address of an assembly again until its first reservation is used up. That is a share of this limit.
const CRAMPED: &str =
    "DOTNET_InitialExecMemoryPercent=1 DOTNET_GCHeapHardLimit=4000000 prlimit --as=3000000000";

fn assert_reuse(series: &str) {
    for kind in ["dynamic", "collectible"] {
        let Recording { samples, log } = record_shop(series, CRAMPED, &format!("reuse {kind}"));
        assert!(log.contains("addresses were used again"), "{kind}: {log}");
        assert_no_old_names(&samples);
    }
}

mod freed_code_never_gives_its_name_to_other_code {
    use super::*;

    versions! {
        alone: assert_reuse;
        #[ignore = "make test-all"] v8: "8",
        #[ignore = "make test-all"] v9: "9",
        v10: "10",
    }
}

#[test]
fn processes_that_live_a_tenth_of_a_second_have_their_names() {
    alone(|| {
        let start = || shell(&shop(USUAL, "", "spin 30000000"));
        let samples =
            Agent::profile("frequency: 499", || (0..20).for_each(|_| drop(start()))).samples.of("dotnet");
        let is_good = |sample: &Sample| sample.is_whole() && !sample.path().contains("[unknown]");
        println!("{:.2}% of {} samples are whole and named", 100.0 * samples.share(is_good), samples.len());
        samples.assert_share(0.9, "whole and named", is_good);
        samples.assert_share(0.1, "in the program", |sample| {
            sample.passes_through(&["Program.Main", "Oracle.spin"])
        });
    });
}

#[test]
#[ignore = "make test-all"]
fn a_pdb_is_found_in_the_mount_namespace_of_its_process() {
    isolated(|| {
        let inside = format!(
            "mount -t tmpfs none /mnt; cp {}/* /mnt; exec env {PRIVATE} {}/dotnet /mnt/shop.dll scenes 5 $0",
            programs(USUAL),
            home(USUAL)
        );
        assert_scenes_agree(&record_whole(&format!("unshare --mount sh -c '{inside}'")));
    });
}

#[test]
#[ignore = "make test-all"]
fn the_pdb_of_another_build_gives_no_lines() {
    isolated(|| {
        shell(&format!("cp {}/* .; cp service.pdb shop.pdb", programs(USUAL)));
        let dotnet = format!("{}/dotnet", home(USUAL));
        let samples = record(&["env", PRIVATE, &dotnet, "shop.dll", "spin", "400000000"]).samples;
        samples.within("Oracle.spin").assert_share(1.0, "no file and no line", |sample| {
            sample
                .frames
                .iter()
                .filter(|frame| frame.is_script())
                .all(|frame| frame.file.is_empty() && frame.line == 0)
        });
    });
}

#[test]
#[ignore = "make test-all"]
fn a_program_in_one_file_with_its_runtime() {
    isolated(|| {
        assert_scenes_agree(&record_whole(&format!(
            "env {PRIVATE} {} scenes 5",
            built("rig/dotnet-extras/embedded")
        )));
    });
}

#[test]
#[ignore = "make test-all"]
fn ready_to_run_code_has_its_lines() {
    isolated(|| {
        let (home, program) = (home(USUAL), built("rig/dotnet-extras/precompiled.dll"));
        let listing = "DOTNET_JitDisasmSummary=1 DOTNET_JitStdOutFile=compiled";
        let recording = record_whole(&format!("env {PRIVATE} {listing} {home}/dotnet {program}"));
        assert_stacks_agree(&recording, true);
        let method = "Microsoft.FSharp.Core.StringModule.Exists";
        recording.samples.within("Oracle.spin").within(method).assert_share(
            1.0,
            "a file and a line",
            |sample| {
                sample
                    .frame(method)
                    .is_some_and(|frame| frame.file.ends_with("/string.fs") && frame.line != 0)
            },
        );
        let compiled = shell("cat compiled");
        assert!(
            compiled.contains("Oracle:Probe(") && !compiled.contains("StringModule:Exists("),
            "{compiled}"
        );
    });
}

/// Runs a program of the survey.
fn assert_application(name: &str, executable: &str, method: &str) {
    let work = || drop(run(&mut RealProgram::named(name).once()));
    let Recording { samples, log } = Agent::profile("frequency: 499", work);
    let samples = samples.of(executable);
    assert_whole_and_named(&samples, 500);
    assert!(samples.within(method).len() > 20 && !log.contains(" WARN "), "{log}");
}

#[test]
#[ignore = "make test-all"]
fn a_service_on_asp_net_core() {
    alone(|| assert_application("aspnet", "dotnet", "Shop.Orders.Find"));
}

#[test]
#[ignore = "make test-all"]
fn powershell() {
    alone(|| {
        assert_application(
            "powershell",
            "pwsh",
            "System.Management.Automation.CommandProcessor.ProcessRecord",
        )
    });
}
