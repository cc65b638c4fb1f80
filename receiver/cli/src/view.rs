//! `stacktap view` and `stacktap diff`: saved profiles, on a page.

use std::io::Write;
use std::path::PathBuf;
use std::process::{ExitCode, Stdio};

use stacktap_formats::Recording;
use stacktap_model::clean_text;
use stacktap_query::{Basis, Comparison, Format, Gate};
use stacktap_viewer::{Page, Server, ServerOptions};
use tempfile::NamedTempFile;

use crate::config::{FromText, ListenAddress, variable};
use crate::output::Output;
use crate::process::{self, StopSignals};
use crate::sources::read_file;
use crate::usage;

/// The exit status of a comparison that fails its gate.
const REGRESSION: u8 = 3;

#[derive(clap::Args)]
pub struct ViewArguments {
    /// OTLP, pprof, folded stacks, speedscope, a .cpuprofile, `perf script` output or a page; - is standard input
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
    /// Exit with 3 if the total or a function grew by more than this part of BEFORE's total, such as 5%
    #[arg(long, value_name = "PERCENT", conflicts_with_all = ["listen", "no_open"])]
    fail_above: Option<Gate>,
    /// Compare shares of each side's total, for runs that did unequal amounts of work
    #[arg(long)]
    shares: bool,
    /// Only print the table, in this format, or write it to -o FILE
    #[arg(long, conflicts_with_all = ["listen", "no_open"])]
    format: Option<TableFormat>,
    #[command(flatten)]
    showing: Showing,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum TableFormat {
    Text,
    Json,
    Markdown,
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
    let recording = read_file(&arguments.file)?;
    arguments.showing.show(Page::of_recording(&recording), Some(recording), output).await?;
    Ok(ExitCode::SUCCESS)
}

pub async fn diff(mut arguments: DiffArguments) -> anyhow::Result<ExitCode> {
    let is_for_table =
        |path: &mut PathBuf| arguments.format.is_some() && Format::of(path).is_none_or(Format::is_table);
    let table_path = arguments.showing.output.take_if(is_for_table);
    let table_output = table_path.map(|path| Output::prepare(&path, Format::Text, None)).transpose()?;
    let output = arguments.showing.prepare()?;
    let (mut before, mut after) = (read_file(&arguments.before)?, read_file(&arguments.after)?);
    if before.title == after.title {
        [before.title, after.title] =
            [&arguments.before, &arguments.after].map(|path| clean_text(path.as_os_str().as_encoded_bytes()));
    }
    let basis = if arguments.shares { Basis::Shares } else { Basis::Amounts };
    let comparison = Comparison::new(before, after, basis, arguments.fail_above)?;
    let table = match arguments.format {
        None | Some(TableFormat::Text) => comparison.to_string(),
        Some(TableFormat::Json) => comparison.json().to_string(),
        Some(TableFormat::Markdown) => comparison.markdown()?,
    };
    match table_output {
        Some(output) => output.write_with(&|out| writeln!(out, "{table}").and_then(|()| out.flush()))?,
        None if output.as_ref().is_some_and(Output::is_stdout) => process::say(table),
        None => process::print(table),
    }
    let status = ExitCode::from(if comparison.fails() { REGRESSION } else { 0 });
    let is_for_a_program = arguments.text || arguments.format.is_some() || arguments.fail_above.is_some();
    if output.is_some() || !is_for_a_program {
        let page = Page::of_comparison(&comparison);
        drop(comparison);
        arguments.showing.show(page, None, output).await?;
    }
    Ok(status)
}

impl Showing {
    fn prepare(&self) -> anyhow::Result<Option<Output>> {
        let Some(path) = &self.output else { return Ok(None) };
        // Otherwise a mistyped command would overwrite a recording with a page.
        if Format::of(path).is_some_and(|format| format != Format::Html) {
            return Err(usage(format!("-o writes a page, so end {} in .html", path.display())));
        }
        Output::prepare(path, Format::Html, None).map(Some)
    }

    async fn show(
        self,
        page: Page,
        recording: Option<Recording>,
        output: Option<Output>,
    ) -> anyhow::Result<()> {
        if let Some(output) = output {
            let html = page.html();
            return output.write_with(&|out| out.write_all(html.as_bytes()).and_then(|()| out.flush()));
        }
        let mut signals = StopSignals::new()?.or_hang_up()?;
        let endpoint = self.listen.map(|address| address.0);
        let server =
            Server::start(&ServerOptions { endpoint, ..ServerOptions::default() }, &page, recording)?;
        drop(page);
        process::release_free_memory();
        process::say(format_args!("the flame graph is at {} (Ctrl-C stops)", server.url()));
        let _redirection = (!self.no_open).then(|| open_browser(server.url()));
        signals.next().await;
        Ok(())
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
