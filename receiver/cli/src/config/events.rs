//! The `events` list.

use serde::Deserialize;
use stacktap_ebpf::abi::MAX_EVENTS;
use stacktap_ebpf::{EventOptions, EventSource};
use stacktap_sampler::Options;

use super::discovery::EventTargets;
use super::mistake::Mistake;
use super::quantity::{Every, RateLimit};
use super::reader::Located;
use super::value::{FromText, ShortForm, TextOr, Value, or};

/// An event alone, or a mapping with its settings.
#[derive(Deserialize)]
#[serde(from = "TextOr<Settings>")]
pub struct EventEntry(Settings);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Settings {
    event: Value<EventSource>,
    every: Option<Value<Every>>,
    rate_limit: Option<Value<RateLimit>>,
    targets: Option<EventTargets>,
}

impl ShortForm for Settings {
    type Text = EventSource;
    const EXPECTED: &str = "an event, or a mapping with `event`";
}

impl From<TextOr<Settings>> for EventEntry {
    fn from(entry: TextOr<Settings>) -> Self {
        Self(match entry {
            TextOr::Text(event) => {
                Settings { event: Value(event), every: None, rate_limit: None, targets: None }
            }
            TextOr::Mapping(settings) => settings,
        })
    }
}

impl FromText for EventSource {
    const EXPECTED: &str = "an event";

    fn from_text(text: &str) -> Option<Self> {
        text.parse().ok()
    }

    fn parse(text: &str) -> Result<Self, String> {
        text.parse()
    }
}

pub fn check_events(events: &[EventSource]) -> Result<(), String> {
    if !(1..=MAX_EVENTS as usize).contains(&events.len()) {
        return Err(format!("expected from 1 to {MAX_EVENTS} events, found {}", events.len()));
    }
    let repeated = events.iter().enumerate().find(|&(index, event)| events[..index].contains(event));
    repeated.map_or(Ok(()), |(_, event)| Err(format!("expected each event once, found `{event}` twice")))
}

/// Call this after the `docker` and `kubernetes` blocks have been applied.
pub fn apply(entries: Located<Vec<EventEntry>>, options: &mut Options) -> Result<(), Mistake> {
    let sources: Vec<_> = entries.value.iter().map(|entry| entry.0.event.0.clone()).collect();
    check_events(&sources).map_err(|problem| Mistake::at(entries.location, problem))?;
    options.kernel.events.clear();
    for EventEntry(entry) in entries.value {
        let rate_limit =
            or(entry.rate_limit, RateLimit(EventOptions::of(entry.event.0.clone()).rate_limit)).0;
        options.kernel.events.push(EventOptions {
            source: entry.event.0,
            every: entry.every.map(|every| every.0.0),
            rate_limit,
        });
        let targets = entry.targets.map(|targets| targets.into_targets(&options.discovery)).transpose()?;
        options.discovery.event_targets.push(targets);
    }
    Ok(())
}
