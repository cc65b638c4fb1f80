//! `stacktap receiver`: the agent as the child of `receiver/collector`.
//!
//! The Collector writes its block to standard input, as one line of JSON. The agent answers `ready`
//! on standard output once it is sampling, and flushes and ends when standard input closes.

use std::io::{self, BufRead, Read};
use std::process::ExitCode;

use rustix::process::{Signal, getpid, kill_process};

use crate::config::Config;
use crate::process;
use crate::run::{Source, run};

/// This is more than a configuration may have, so that a large block is refused for its size and not as
/// truncated JSON.
const MAX_BLOCK_BYTES: u64 = 8 << 20;

pub async fn serve(socket: Option<String>) -> anyhow::Result<ExitCode> {
    let mut block = String::new();
    io::stdin().lock().take(MAX_BLOCK_BYTES).read_line(&mut block)?;
    let Some(socket) = socket else {
        Config::from_block(&block, "/unused")?;
        return Ok(ExitCode::SUCCESS);
    };
    run(Source::Collector { block, socket }).await
}

/// To be called once SIGTERM is handled.
pub fn report_ready() -> io::Result<()> {
    std::thread::Builder::new().name("lifeline".into()).spawn(|| {
        let _ = io::copy(&mut io::stdin(), &mut io::sink());
        let _ = kill_process(getpid(), Signal::TERM);
    })?;
    process::print("ready");
    Ok(())
}
