//! Loads another build of `events.bpf.c` as the agent loads its own: `load_object FILE`.
//!
//! It shows whether a kernel accepts a change to the C code, with no build of the agent. It samples no process.

use std::error::Error;
use std::time::Duration;

use stacktap_ebpf::{EventOptions, Options, Targets, abi};

/// One for each kind of program that takes samples.
const EVENTS: [&str; 4] = ["cpu", "off_cpu", "tracepoint:sched:sched_process_fork", "uprobe:/none:none"];

fn main() -> Result<(), Box<dyn Error>> {
    let object = std::fs::read(std::env::args().nth(1).ok_or("name a compiled object")?)?;
    let event = |name: &str| name.parse().map(|source| EventOptions { source, every: None, rate_limit: 1 });
    let options = Options {
        frequency: 19,
        events: EVENTS.into_iter().map(event).collect::<Result<_, _>>()?,
        kernel_stacks: true,
        user_stacks: true,
        script_stacks: true,
        probed_walker: Some(abi::WALKER_PYTHON),
        targets: Some(Targets::default()),
        min_process_age: Duration::ZERO,
        table_bytes: 0,
        has_cpu_limit: true,
        wants_labels: true,
        allow_unsafe_kernel: false,
        memory: Default::default(),
    };
    stacktap_ebpf::load_object(&options, &object)?;
    println!("loaded");
    Ok(())
}
