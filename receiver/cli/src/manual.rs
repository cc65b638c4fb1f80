//! Manual pages and shell completions, made from the definition of the command line.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Context;
use clap::CommandFactory;

use crate::{Arguments, process};

pub fn print_completions(shell: clap_complete::Shell) -> ExitCode {
    // The generator would panic at a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "stacktap", &mut script);
    process::print(String::from_utf8_lossy(&script).trim_end());
    ExitCode::SUCCESS
}

pub fn write_pages(folder: &Path) -> anyhow::Result<ExitCode> {
    clap_mangen::generate_to(Arguments::command(), folder)
        .with_context(|| format!("cannot write into {}", folder.display()))?;
    Ok(ExitCode::SUCCESS)
}
