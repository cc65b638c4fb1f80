//! `stacktap record`: one profile, into a file.

mod command;
mod debuginfod;
mod languages;
mod small_objects;
mod user;

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};
use stacktap_binary::{Demangle, Downloads};
use stacktap_ebpf::{EventOptions, EventSource};
use stacktap_export::Summary;
use stacktap_model::Profile;
use stacktap_query::{Answer, Format};
use stacktap_sampler::{Sampler, Statistics};
use tokio::time::{Instant, interval, sleep_until};

use self::command::Subjects;
use self::languages::LanguageFlags;
use self::user::User;
use crate::config::{Every, Frequency, FromText, RateLimit, check_events, parse_duration};
use crate::output::Output;
use crate::process::{self, StopSignals};
use crate::selection::Selection;
use crate::usage;

const PROGRESS_PERIOD: Duration = Duration::from_millis(100);
/// Without a terminal, the progress of downloads is told in lines.
const PROGRESS_LINE_PERIOD: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Arguments {
    /// Samples per second on each CPU
    #[arg(short = 'F', long, value_name = "HZ", default_value = "499", value_parser = Frequency::parse)]
    frequency: Frequency,
    /// What to sample; may be repeated: cpu, off_cpu, await, alloc, heap, resident, tracepoint:CATEGORY:NAME,
    /// kprobe:SYMBOL, uprobe:FILE:SYMBOL, usdt:FILE:PROVIDER:NAME or perf:NAME
    #[arg(short, long = "event", value_name = "EVENT", default_value = "cpu")]
    events: Vec<EventSource>,
    /// Sample one in N occurrences of each event but cpu, and scale its value
    #[arg(long, value_name = "N", value_parser = Every::parse)]
    every: Option<Every>,
    /// The samples a second, on each CPU, above which an event is thinned
    #[arg(long, value_name = "HZ", default_value = "32000", value_parser = RateLimit::parse)]
    rate_limit: RateLimit,
    /// Stop after this long: 30s, 1m30s, or a number of seconds
    #[arg(short, long, value_parser = duration)]
    duration: Option<Duration>,
    /// Record this process and its descendants; may be repeated
    #[arg(short, long = "pid", value_name = "PID", value_delimiter = ',')]
    pids: Vec<u32>,
    #[command(flatten)]
    selection: Selection,
    /// The file to write, or - for standard output [default: profile.html]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// [default: by FILE's ending]
    #[arg(long)]
    format: Option<Format>,
    /// Who runs COMMAND and owns FILE [default: whoever called sudo]
    #[arg(long)]
    user: Option<String>,
    /// How to write C++ and Rust names: full, simplified or off
    #[arg(long, value_name = "FORM", default_value = "full", value_parser = Demangle::parse)]
    demangle: Demangle,
    /// Leave out files, lines and inlined frames from DWARF
    #[arg(long)]
    no_dwarf: bool,
    /// Leave out kernel frames
    #[arg(long, conflicts_with = "no_user_stacks")]
    no_kernel_stacks: bool,
    /// Leave out user frames
    #[arg(long)]
    no_user_stacks: bool,
    #[command(flatten)]
    languages: LanguageFlags,
    /// Do not name generated code from /tmp/perf-PID.map
    #[arg(long)]
    no_perf_maps: bool,
    /// Keep a runtime's internal native frames, such as those of its eval loop
    #[arg(long)]
    interpreter_frames: bool,
    /// Give a script's file by its base name, not its full path
    #[arg(long)]
    base_names: bool,
    /// Start on a kernel that is known to deadlock, because its vendor has patched it
    #[arg(long)]
    allow_unsafe_kernel: bool,
    /// Run this, and record it and its children
    #[arg(trailing_var_arg = true)]
    command: Vec<OsString>,
}

fn duration(text: &str) -> Result<Duration, String> {
    parse_duration(&format!("{text}s"))
        .filter(|time| !time.is_zero() && !text.ends_with(char::is_alphabetic))
        .map_or_else(|| Duration::parse(text), Ok)
}

impl Arguments {
    fn sampler_options(&self, pids: &[u32]) -> stacktap_sampler::Options {
        let mut options = self.selection.sampler_options(pids, !self.command.is_empty());
        let kernel = &mut options.kernel;
        (kernel.frequency, kernel.allow_unsafe_kernel) = (self.frequency.0, self.allow_unsafe_kernel);
        (kernel.kernel_stacks, kernel.user_stacks) = (!self.no_kernel_stacks, !self.no_user_stacks);
        let event = |source: &EventSource| EventOptions {
            source: source.clone(),
            every: self.every.filter(|_| *source != EventSource::Cpu).map(|every| every.0),
            rate_limit: self.rate_limit.0,
        };
        (kernel.events, kernel.memory.is_recording) = (self.events.iter().map(event).collect(), true);
        // A probed file must exist now, unless containers are selected: one that starts later may bring the file.
        options.probes.requires_files = self.selection.is_empty();
        (options.symbols.demangle, options.symbols.dwarf) = (self.demangle, !self.no_dwarf);
        self.languages.apply(&mut options);
        options.runtimes.perf_maps = !self.no_perf_maps;
        options.runtimes.full_paths = !self.base_names;
        options.runtimes.hide_interpreter_frames = !self.interpreter_frames;
        options
    }
}

pub async fn record(arguments: Arguments) -> anyhow::Result<ExitCode> {
    check_events(&arguments.events).map_err(|problem| usage(format!("--event: {problem}")))?;
    let user = User::choose(arguments.user.as_deref())?;
    let default_path = || format!("profile{}", arguments.format.unwrap_or(Format::Html).ending()).into();
    let path = arguments.output.clone().unwrap_or_else(default_path);
    let format = Output::format_of(&path, arguments.format, Format::Folded)?;
    let output =
        Output::prepare(&path, format, user.as_ref().map(|user| (user.uid.into(), user.gid.into())))?;
    let mut subjects = Subjects::of(&arguments.pids)?;
    let mut signals = StopSignals::new()?.or_hang_up()?;
    let (mut options, downloads) = (arguments.sampler_options(&subjects.pids()), Downloads::default());
    options.symbols.debuginfod = debuginfod::options(&downloads);
    let handover = options.discovery.handover.clone();
    process::raise_descriptor_limit();
    let traps_malloc =
        [EventSource::Alloc, EventSource::Heap].iter().any(|event| arguments.events.contains(event));
    let variable =
        if traps_malloc { small_objects::setting_for(&arguments.command, user.as_ref()).await } else { None };
    let mut sampler = Sampler::start(options)?;
    if let Err(failure) =
        subjects.launch(&arguments.command, variable, user.as_ref(), output.is_stdout(), sampler.prober())
    {
        process::say(format_args!("stacktap: cannot run {}: {failure}", arguments.command[0].display()));
        // These are the exit statuses that a shell gives.
        return Ok(ExitCode::from(if failure.kind() == std::io::ErrorKind::NotFound { 127 } else { 126 }));
    }

    let progress = progress_bar();
    let (mut profile, mut ticks) = (Profile::default(), interval(PROGRESS_PERIOD));
    let end = arguments.duration.map(|duration| Instant::now() + duration);
    process::release_free_memory();
    tracing::debug!("recording");
    let has_failed = loop {
        tokio::select! {
            part = sampler.next() => match part {
                Some(part) => profile.append(part),
                None => break true,
            },
            _ = ticks.tick(), if !progress.is_hidden() => {
                let Statistics { taken, unbooked, .. } = sampler.statistics();
                progress.set_message(format!("recording: {} samples (Ctrl-C stops)", taken + unbooked));
            }
            () = subjects.ended() => break false,
            () = sleep_until(end.unwrap_or_else(Instant::now)), if end.is_some() => break false,
            signal = signals.next() => if !subjects.forward(signal) { break false },
        }
    };
    sampler.stop();
    sampler.stopped().await;
    subjects.terminate();

    let mut next_line = Instant::now();
    loop {
        tokio::select! {
            part = sampler.next() => match part {
                Some(part) => profile.append(part),
                None => break,
            },
            now = ticks.tick() => match debuginfod::progress(&downloads) {
                Some(line) if progress.is_hidden() && now >= next_line => {
                    process::say(line);
                    next_line = now + PROGRESS_LINE_PERIOD;
                }
                line => progress.set_message(line.unwrap_or("naming frames".into())),
            },
            _ = signals.next() => if downloads.progress().is_some() {
                downloads.abandon();
            } else {
                progress.finish_and_clear();
                process::say("interrupted: the samples that have no names yet are left out");
                break;
            }
        }
    }
    progress.finish_and_clear();

    let mut statistics = sampler.statistics();
    while let Some(late) = handover.take_released() {
        statistics.reported += late.profile.samples.len() as u64;
        profile.append(late.profile);
    }
    tracing::debug!("{statistics}");
    // Only the page shows a level over time.
    if format != Format::Html {
        profile.keep_last_readings();
    }
    process::say(Summary::of(&profile));
    if statistics.dropped_behind() > 0 {
        process::say(format_args!(
            "{} samples show as [lost: …], because stacktap fell behind: try a lower -F",
            statistics.dropped_behind()
        ));
    }
    let lost = statistics.untracked_blocks;
    if lost > 0 {
        process::say(format_args!("{lost} blocks could not be followed, and the totals lack them"));
    }
    if statistics.skipped_by_rate_limit > 0 {
        process::say("events came faster than --rate-limit, so their values are estimates");
    }
    if statistics.dropped_undecided > 0 {
        process::say(format_args!(
            "{} samples were left out, because it was not known in time whose they were",
            statistics.dropped_undecided
        ));
    } else if profile.samples.is_empty() && !arguments.selection.is_empty() {
        process::say("no busy process matched --container or --target");
    }
    output.write(&Answer::of_recording(profile, format)?)?;
    anyhow::ensure!(!has_failed, "the sampler stopped by itself, so the profile ends early");
    Ok(subjects.exit_code().await)
}

/// Hidden unless standard error is a terminal.
fn progress_bar() -> ProgressBar {
    let style =
        ProgressStyle::with_template("{spinner} {elapsed:>3} {wide_msg}").expect("the template is valid");
    ProgressBar::new_spinner().with_style(style)
}
