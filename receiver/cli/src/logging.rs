//! The log: text or JSON on standard error, with repeated warnings held back.

use std::collections::HashMap;
use std::fmt::{self, Write};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};
use tracing_subscriber::util::SubscriberInitExt;

use crate::config::{self, LogEncoding, Telemetry};
use crate::{process, standard_error};

const WINDOW: Duration = Duration::from_secs(60);
const REPEATS_PER_WINDOW: u64 = 5;
const MAX_KINDS: usize = 256;

static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);

/// Flags win over the file, and the file over the environment.
#[derive(Default)]
struct State {
    /// From the flag, the file and the environment.
    levels: [Option<LevelFilter>; 3],
    /// From the flag and the file.
    encodings: [Option<LogEncoding>; 2],
    repeats: Repeats,
}

fn state() -> MutexGuard<'static, State> {
    STATE.lock().unwrap_or_else(PoisonError::into_inner)
}

fn is_json() -> bool {
    state().encodings.into_iter().flatten().next() == Some(LogEncoding::Json)
}

pub fn start(level: Option<LevelFilter>, encoding: Option<LogEncoding>) -> std::io::Result<()> {
    let from_environment = config::variable("OTEL_LOG_LEVEL").and_then(|level| level.parse().ok());
    *state() =
        State { levels: [level, None, from_environment], encodings: [encoding, None], ..State::default() };
    tracing_subscriber::registry().with(Logger).init();
    standard_error::start(|count| {
        format_line(Level::WARN, &format!("{count} lines were dropped, because the log was not read"), 0)
    })
}

pub fn configure(telemetry: &Telemetry) {
    let mut state = state();
    (state.levels[1], state.encodings[1]) = (telemetry.log_level, telemetry.log_encoding);
}

/// Is written at any level.
pub fn report_fatal(error: &anyhow::Error) {
    if is_json() {
        process::say(format_line(Level::ERROR, &format!("{error:#}"), 0));
    } else {
        process::say(format_args!("stacktap: {error:#}"));
    }
}

struct Logger;

impl<S: Subscriber> Layer<S> for Logger {
    /// Of the events of libraries only errors are logged, since they log headers at their lower levels.
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        let is_wanted = metadata.target().starts_with("stacktap") || *metadata.level() == Level::ERROR;
        if is_wanted && metadata.is_event() { Interest::sometimes() } else { Interest::never() }
    }

    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        *metadata.level() <= state().levels.into_iter().flatten().next().unwrap_or(LevelFilter::INFO)
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut message = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(message, " {name}={value:?}"),
            };
        });
        let (level, place) = (*event.metadata().level(), event.metadata().name());
        let held_back = if level <= Level::WARN {
            state().repeats.admit(place, &message, Instant::now())
        } else {
            Some(0)
        };
        if let Some(held_back) = held_back {
            standard_error::write_line(format_line(level, &message, held_back));
        }
    }
}

fn format_line(level: Level, message: &str, held_back: u64) -> String {
    let mut time = String::new();
    let _ = SystemTime.format_time(&mut Writer::new(&mut time));
    if is_json() {
        let mut line =
            serde_json::json!({ "ts": time, "level": level.as_str().to_lowercase(), "msg": message });
        if held_back > 0 {
            line["suppressed"] = held_back.into();
        }
        line.to_string()
    } else {
        // A name from a profiled process must not be able to send control codes to the terminal.
        let message = message.replace(|letter: char| letter.is_control() && letter != '\n', "\u{fffd}");
        let note =
            if held_back > 0 { format!(" ({held_back} like it were suppressed)") } else { String::new() };
        format!("{time} {level:>5} {message}{note}")
    }
}

/// For each kind of message: when its window began, and how often it has come in that.
#[derive(Default)]
struct Repeats(HashMap<(&'static str, u64), (Instant, u64)>);

impl Repeats {
    /// Returns `None` if the message is to be suppressed. Otherwise returns how many similar ones were
    /// suppressed before it.
    fn admit(&mut self, place: &'static str, message: &str, now: Instant) -> Option<u64> {
        // Messages that differ only in their figures are of one kind.
        let mut words = DefaultHasher::new();
        message.bytes().filter(|byte| !byte.is_ascii_digit()).for_each(|byte| byte.hash(&mut words));
        let mut kind = (place, words.finish());
        if self.0.len() >= MAX_KINDS && !self.0.contains_key(&kind) {
            self.0.retain(|_, (start, _)| now - *start < 2 * WINDOW);
            // In a flood of different messages, all from one place in the code are of one kind.
            kind.1 *= u64::from(self.0.len() < MAX_KINDS);
        }
        let (start, count) = self.0.entry(kind).or_insert((now, 0));
        let mut held_back = 0;
        if now - *start >= WINDOW {
            (*start, held_back) = (now, std::mem::take(count).saturating_sub(REPEATS_PER_WINDOW));
        }
        *count += 1;
        (*count <= REPEATS_PER_WINDOW).then_some(held_back)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repeats_are_held_back_and_counted_in_bounded_memory() {
        let (mut repeats, now) = (Repeats::default(), Instant::now());
        assert_eq!((0..20).filter_map(|index| repeats.admit("a", &format!("lost {index}"), now)).count(), 5);
        assert_eq!(repeats.admit("a", "another", now), Some(0));
        assert_eq!(repeats.admit("a", "lost 1", now + WINDOW), Some(15));
        let flood = (0..2000).filter_map(|length| repeats.admit("b", &"x".repeat(length), now + WINDOW));
        assert!(flood.count() < MAX_KINDS + 5 && repeats.0.len() <= MAX_KINDS + 1);
    }
}
