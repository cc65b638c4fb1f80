//! `stacktap top`: the table of `report`, live in the terminal.

mod feed;
mod screen;
mod view;

use std::io::{IsTerminal, stdin, stdout};
use std::process::ExitCode;

use anyhow::Context;
use ratatui::crossterm::event::{self, Event, KeyEventKind};
use stacktap_query::Filter;
use tokio::sync::mpsc;

use self::feed::Feed;
use self::view::View;
use crate::process::StopSignals;
use crate::sources::Origin;
use crate::{standard_error, usage};

#[derive(clap::Args)]
pub struct Arguments {
    /// As for `report` [default: this host's agent or, if none runs, a sampler of its own]
    #[arg(value_name = "SOURCE")]
    sources: Vec<Origin>,
    #[command(flatten)]
    filter: Filter,
}

pub async fn top(Arguments { sources, filter }: Arguments) -> anyhow::Result<ExitCode> {
    if !stdin().is_terminal() || !stdout().is_terminal() {
        return Err(usage("`top` needs a terminal; `stacktap report` prints the same table".into()));
    }
    let mut feed = Feed::start(sources, &filter)?;
    // A source that cannot be read is a mistake in the command, not a state to show.
    let view = View::new(filter, feed.next().await?);

    standard_error::flush();
    standard_error::hold(true);
    let outcome = show(view, feed).await;
    let _ = ratatui::try_restore();
    standard_error::hold(false);
    outcome.map(|()| ExitCode::SUCCESS)
}

async fn show(mut view: View, mut feed: Feed) -> anyhow::Result<()> {
    let mut signals = StopSignals::new()?.or_hang_up()?;
    let mut terminal = ratatui::try_init().context("cannot use the terminal")?;
    let (sender, mut events) = mpsc::channel(64);
    let read_events = move || while event::read().is_ok_and(|event| sender.blocking_send(event).is_ok()) {};
    std::thread::Builder::new().name("stacktap-keys".into()).spawn(read_events)?;
    loop {
        terminal.draw(|frame| screen::draw(frame, &mut view, feed.is_live))?;
        tokio::select! {
            profile = feed.next(), if !view.is_paused => view.update(profile),
            event = events.recv() => match event {
                Some(Event::Key(key)) if key.kind != KeyEventKind::Release && !view.press(key) => return Ok(()),
                None => return Ok(()),
                Some(_) => {}
            },
            _ = signals.next() => return Ok(()),
        }
    }
}
