//! `stacktap dump`: where every thread and task is now.
//!
//! It is a very short recording. Its ticks find the threads that run, and its end reads all others.

mod print;
mod snapshot;
mod threads;

use std::process::ExitCode;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use stacktap_ebpf::{EventOptions, EventSource};
use stacktap_model::Profile;
use stacktap_sampler::{Purpose, Sampler};

use self::snapshot::Snapshot;
use crate::selection::Selection;
use crate::{process, usage};

const FREQUENCY: u32 = 997;
/// A thread that runs has enough ticks in this time for stacktap to learn its runtime.
const DURATION: Duration = Duration::from_millis(60);
const RATE_LIMIT: u32 = 8000;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(value_name = "PID", required_unless_present_any = ["containers", "targets"], value_delimiter = ',')]
    pids: Vec<u32>,
    #[command(flatten)]
    selection: Selection,
    #[arg(long, default_value = "text")]
    format: Format,
    /// Also print the kernel's frames
    #[arg(long)]
    kernel_stacks: bool,
    /// Leave out files, lines and inlined frames from DWARF
    #[arg(long)]
    no_dwarf: bool,
    /// Start on a kernel that is known to deadlock, because its vendor has patched it
    #[arg(long)]
    allow_unsafe_kernel: bool,
}

pub async fn dump(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let find = |&id: &u32| process::of_thread(id).ok_or_else(|| usage(format!("there is no process {id}")));
    let pids = arguments.pids.iter().map(find).collect::<anyhow::Result<Vec<_>>>()?;
    let mut options = arguments.selection.sampler_options(&pids, false);
    (options.purpose, options.symbols.dwarf) = (Purpose::Dump, !arguments.no_dwarf);
    let kernel = &mut options.kernel;
    let event = |source| EventOptions { source, every: None, rate_limit: RATE_LIMIT };
    kernel.events = [EventSource::Cpu, EventSource::OffCpu, EventSource::Await].map(event).into();
    (kernel.frequency, kernel.kernel_stacks) = (FREQUENCY, arguments.kernel_stacks);
    kernel.allow_unsafe_kernel = arguments.allow_unsafe_kernel;
    kernel.targets.iter_mut().for_each(|targets| targets.with_descendants = false);
    let handover = options.discovery.handover.clone();
    process::raise_descriptor_limit();

    let (mut sampler, mut profile) = (Sampler::start(options)?, Profile::default());
    tokio::time::sleep(DURATION).await;
    let end = clock_gettime(ClockId::Boottime).try_into()?;
    sampler.stop();
    while let Some(part) = sampler.next().await {
        profile.append(part);
    }
    std::iter::from_fn(|| handover.take_released()).for_each(|late| profile.append(late.profile));

    let snapshot = Snapshot::of(&profile, end);
    match arguments.format {
        _ if snapshot.processes.is_empty() => {}
        Format::Text => process::print(snapshot.to_string().trim_end()),
        Format::Json => process::print(snapshot.json()),
    }
    if let Some(pid) = pids.iter().find(|pid| !snapshot.processes.contains_key(pid)) {
        anyhow::bail!("process {pid} has ended");
    }
    anyhow::ensure!(!snapshot.processes.is_empty(), "no process matched --container or --target");
    Ok(ExitCode::SUCCESS)
}
