//! `stacktap view` and `stacktap diff`: saved profiles, on a page.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{ExitCode, Stdio};

use stacktap_formats::Recording;
use stacktap_viewer::{Comparison, Page, Server, ServerOptions};
use tempfile::NamedTempFile;

use crate::UsageError;
use crate::config::{FromText, ListenAddress, variable};
use crate::process::{self, StopSignals};
use crate::record::output::{Format, Output};

#[derive(clap::Args)]
pub struct ViewArguments {
    /// OTLP, pprof, folded stacks or a page from `record`; - is standard input
    file: PathBuf,
    #[command(flatten)]
    showing: Showing,
}

#[derive(clap::Args)]
pub struct DiffArguments {
    /// The baseline, in any format that `view` reads
    before: PathBuf,
    /// What is compared with it
    after: PathBuf,
    /// Only print the table
    #[arg(long, conflicts_with_all = ["output", "listen", "no_open"])]
    text: bool,
    #[command(flatten)]
    showing: Showing,
}

#[derive(clap::Args)]
struct Showing {
    /// Write the page to this file, or - for standard output, and serve nothing
    #[arg(short, long, value_name = "FILE", conflicts_with_all = ["listen", "no_open"])]
    output: Option<PathBuf>,
    /// Serve the page here [default: 127.0.0.1:7117, or a free port]
    #[arg(long, value_name = "HOST:PORT", value_parser = ListenAddress::parse)]
    listen: Option<ListenAddress>,
    /// Only print the URL, and start no browser
    #[arg(long)]
    no_open: bool,
}

pub async fn view(arguments: ViewArguments) -> anyhow::Result<ExitCode> {
    let output = arguments.showing.prepare()?;
    let page = Page::of_recording(&read(&arguments.file)?);
    arguments.showing.show(page, output).await
}

pub async fn diff(arguments: DiffArguments) -> anyhow::Result<ExitCode> {
    let output = arguments.showing.prepare()?;
    let (mut before, mut after) = (read(&arguments.before)?, read(&arguments.after)?);
    if before.title == after.title {
        [before.title, after.title] =
            [&arguments.before, &arguments.after].map(|path| path.display().to_string());
    }
    let comparison = Comparison::new(before, after).map_err(|error| UsageError(error.to_string()))?;
    if output.as_ref().is_some_and(Output::is_stdout) {
        process::say(&comparison);
    } else {
        process::print(&comparison);
    }
    if arguments.text {
        return Ok(ExitCode::SUCCESS);
    }
    let page = comparison.page();
    drop(comparison);
    arguments.showing.show(page, output).await
}

fn read(path: &Path) -> Result<Recording, UsageError> {
    Recording::read(path).map_err(|error| UsageError(format!("cannot read {}: {error}", path.display())))
}

impl Showing {
    fn prepare(&self) -> anyhow::Result<Option<Output>> {
        let Some(path) = &self.output else { return Ok(None) };
        // Otherwise a mistyped command would overwrite a recording with a page.
        if Format::of(path).is_some_and(|format| format != Format::Html) {
            return Err(UsageError(format!("-o writes a page, so end {} in .html", path.display())).into());
        }
        Output::prepare(Some(path), Some(Format::Html), None).map(Some)
    }

    async fn show(self, page: Page, output: Option<Output>) -> anyhow::Result<ExitCode> {
        if let Some(output) = output {
            let html = page.html();
            output.write_with(&|out| out.write_all(html.as_bytes()).and_then(|()| out.flush()))?;
            return Ok(ExitCode::SUCCESS);
        }
        let mut signals = StopSignals::new()?.or_hang_up()?;
        let endpoint = self.listen.map(|address| address.0);
        let server = Server::start(&ServerOptions { endpoint, ..ServerOptions::default() }, &page)?;
        drop(page);
        process::release_free_memory();
        process::say(format_args!("the flame graph is at {} (Ctrl-C stops)", server.url()));
        let _redirection = (!self.no_open).then(|| open_browser(server.url()));
        signals.next().await;
        Ok(ExitCode::SUCCESS)
    }
}

/// Every user can read a command's arguments, so the browser gets the token from a private file.
/// Where there is no browser, the printed URL is enough.
fn open_browser(url: &str) -> Option<NamedTempFile> {
    // Under sudo the desktop belongs to another user, and no browser should run as root.
    let has_desktop =
        variable("DISPLAY").or(variable("WAYLAND_DISPLAY")).is_some() && variable("SUDO_UID").is_none();
    let browser = variable("BROWSER").or(has_desktop.then(|| "xdg-open".into()))?;
    let mut file = tempfile::Builder::new().prefix("stacktap-").suffix(".html").tempfile().ok()?;
    writeln!(file, r#"<!doctype html><meta http-equiv="refresh" content="0; url={url}">"#).ok()?;
    let mut command = tokio::process::Command::new(browser);
    // The browser gets a process group of its own, so that our Ctrl-C does not end it.
    command
        .arg(file.path())
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    command.spawn().ok().map(|_| file)
}
