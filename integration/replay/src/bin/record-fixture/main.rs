//! Records a fixture: `record-fixture NAME…`. `make fixture NAME=…` runs it.
//!
//! It starts a workload, stops it, and replays it while the process and its files are still there to be
//! read. What was read becomes the fixture, if the script frames are those that the runtime itself has printed.

#[cfg(target_arch = "x86_64")]
mod capture;
mod dotnet;
mod erlang;
mod hard_cases;
mod oracle;
mod packages;
mod perl;
mod php;
mod reduce;
mod workloads;

use std::process::ExitCode;

use stacktap_integration::{Running, command, enter_own_host, wait_until};
use stacktap_replay::{Fixture, Manifest, Sparse, scenarios};

use self::workloads::Workload;

/// A thread may be stopped just outside the function that it spins in.
const MAX_STOPS: usize = 50;

fn main() -> ExitCode {
    let names: Vec<_> = std::env::args().skip(1).collect();
    if names.is_empty() {
        eprintln!("name a fixture, such as python-3.12 or ruby-4.0-yjit: `make fixture NAME=python-3.12`");
        return ExitCode::from(2);
    }
    if let Some(status) = enter_own_host(names.iter().map(Into::into)) {
        return ExitCode::from(!status.success() as u8);
    }
    for name in &names {
        let (mut manifest, mut sources, stacks) = record(name, &Workload::prepare(name));
        reduce::remove_traces_of_machine(&mut sources);
        reduce::blank_what_does_not_matter(&manifest, &mut sources, &stacks);
        manifest.packages = packages::of(&manifest, &sources);
        let replayed = scenarios::all(&Fixture::new(manifest.clone(), &sources))
            .unwrap_or_else(|problem| panic!("{problem}"));
        assert_eq!(scenarios::text_of(&replayed), stacks);
        Fixture::save(name, &manifest, &sources, &stacks);
        println!("recorded {name}");
    }
    ExitCode::SUCCESS
}

#[cfg(not(target_arch = "x86_64"))]
fn record(_: &str, _: &Workload) -> (Manifest, Vec<Sparse>, String) {
    panic!("fixtures are recorded on x86-64")
}

#[cfg(target_arch = "x86_64")]
fn record(name: &str, workload: &Workload) -> (Manifest, Vec<Sparse>, String) {
    // With no environment, and with the same addresses in every run.
    let words = ["env", "-i", "setarch", "-R"].into_iter().chain(workload.command.iter().map(String::as_str));
    let mut process = Running::start(command(&words.collect::<Vec<_>>()).current_dir(workloads::APP));
    wait_until("the workload has printed its stacks", || {
        assert!(process.is_alive(), "{}", process.output());
        workload.calls.is_some() || oracle::printed(&process.output()).is_some()
    });
    std::thread::sleep(workload.warm_up);
    let printed = || oracle::Truth::Printed(oracle::printed(&process.output()).unwrap());
    let (truth, mut problem) = (workload.calls.map_or_else(printed, oracle::Truth::Calls), String::new());
    for _ in 0..MAX_STOPS {
        assert!(process.is_alive(), "{}", process.output());
        let stopped = capture::Stopped::new(process.pid(), name, workload);
        match stopped.record(&truth) {
            Ok(recorded) => return recorded,
            Err(latest) => problem = latest,
        }
        drop(stopped);
        std::thread::sleep(std::time::Duration::from_millis(50));
    }
    panic!("{name}: {problem}")
}
