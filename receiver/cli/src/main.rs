//! The `stacktap` command.

mod collector;
mod config;
mod direct;
mod doctor;
mod dump;
mod health;
mod logging;
mod manual;
mod name_service;
mod output;
mod pipelines;
mod process;
mod record;
mod report;
mod run;
mod sampling;
mod selection;
mod sources;
mod standard_error;
mod top;
mod view;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Parser, Subcommand};
use tracing::level_filters::LevelFilter;

use crate::config::{Config, LogEncoding};

/// A continuous profiler for Linux
#[derive(Parser)]
#[command(version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// error, warn, info or debug [default: OTEL_LOG_LEVEL, or info]
    #[arg(long, global = true, value_name = "LEVEL")]
    log_level: Option<LevelFilter>,
    /// The form of the log [default: text]
    #[arg(long, global = true, value_name = "FORMAT")]
    log_format: Option<LogEncoding>,
}

#[derive(Subcommand)]
enum Command {
    /// Profile this host and export on a timer
    Run {
        /// Without a file: the defaults, and the OTEL_* variables
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
        /// Start on a kernel that is known to deadlock, because its vendor has patched it
        #[arg(long)]
        allow_unsafe_kernel: bool,
    },
    /// Profile a command, some processes or everything, into a file
    Record(Box<record::Arguments>),
    /// Print where every thread and task of some processes is now
    Dump(dump::Arguments),
    /// List the uprobe and usdt events that a file, or the files of a process, offer
    Probes {
        #[arg(value_name = "FILE|PID")]
        target: PathBuf,
    },
    /// Print the hottest functions of files, a history or an agent, or convert their profiles
    Report(Box<report::Arguments>),
    /// Show what is hot, live in the terminal
    Top(Box<top::Arguments>),
    /// Show a saved profile as a flame graph
    View(view::ViewArguments),
    /// Show what grew and what shrank between two saved profiles, and fail on a regression
    Diff(view::DiffArguments),
    /// Check a configuration file; needs no privileges
    Validate {
        #[arg(long, value_name = "FILE")]
        config: PathBuf,
    },
    /// Say what this host allows, and how to mend what it does not
    Doctor {
        /// Also print the kernel's whole answer if it refuses the sampler
        #[arg(long)]
        verbose: bool,
        /// Try a kernel that is known to deadlock, because its vendor has patched it
        #[arg(long)]
        allow_unsafe_kernel: bool,
    },
    /// Print the completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Manual { folder: PathBuf },
    /// Serve the Collector's `stacktap` receiver, which writes its block to standard input
    #[command(hide = true)]
    Receiver {
        /// Where the profiles go. Without it, the block is only checked
        #[arg(long, value_name = "FILE")]
        socket: Option<String>,
    },
}

/// Something that the user wrote is wrong. It gives exit status 2, as a bad flag does.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct UsageError(String);

fn usage(message: String) -> anyhow::Error {
    UsageError(message).into()
}

fn main() -> ExitCode {
    process::tune_allocator();
    name_service::use_only_built_in_sources();
    let arguments = Arguments::parse();
    if let Err(error) = logging::start(arguments.log_level, arguments.log_format) {
        eprintln!("stacktap: cannot start a thread: {error}");
        return ExitCode::FAILURE;
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let outcome = runtime.map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(dispatch(arguments.command));
        // A name look-up that hangs must not hold up the exit.
        runtime.shutdown_background();
        outcome
    });
    let code = outcome.unwrap_or_else(|error| {
        logging::report_fatal(&error);
        let is_about_event = error.downcast_ref().is_some_and(stacktap_sampler::StartError::is_about_event);
        ExitCode::from(if error.is::<UsageError>() || error.is::<stacktap_query::Error>() || is_about_event {
            2
        } else {
            1
        })
    });
    standard_error::flush();
    code
}

async fn dispatch(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Run { config, allow_unsafe_kernel } => {
            run::run(run::Source::User { path: config, allow_unsafe_kernel }).await
        }
        Command::Record(arguments) => record::record(*arguments).await,
        Command::Dump(arguments) => dump::dump(arguments).await,
        Command::Probes { target } => {
            let mut out = std::io::BufWriter::new(std::io::stdout().lock());
            // A closed pipe, as after `head`, is not an error.
            stacktap_sampler::list_probes(&target, |event| drop(writeln!(out, "{event}")))
                .map_err(UsageError)?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Report(arguments) => report::report(&arguments),
        Command::Top(arguments) => top::top(*arguments).await,
        Command::View(arguments) => view::view(arguments).await,
        Command::Diff(arguments) => view::diff(arguments).await,
        Command::Validate { config } => {
            Config::from_file(&config)?.log_notes();
            process::print(format_args!("{} is valid", config.display()));
            Ok(ExitCode::SUCCESS)
        }
        Command::Doctor { verbose, allow_unsafe_kernel } => {
            Ok(doctor::examine(verbose, allow_unsafe_kernel).await)
        }
        Command::Completions { shell } => Ok(manual::print_completions(shell)),
        Command::Manual { folder } => manual::write_pages(&folder),
        Command::Receiver { socket } => collector::serve(socket).await,
    }
}
