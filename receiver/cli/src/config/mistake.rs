//! What is wrong with a file or has no effect in it, and where.

use std::cell::RefCell;
use std::fmt::{self, Display};

use serde::de::{self, Expected, Unexpected};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Location {
    pub line: u32,
    pub column: u32,
    /// If the text came from a `${…}` at this place, its line within the variable or the other file.
    pub inner_line: Option<u32>,
}

impl Location {
    pub const START: Self = Self { line: 1, column: 1, inner_line: None };

    /// Text from a variable or another file may be a secret, so no message repeats it.
    pub fn is_secret(self) -> bool {
        self.inner_line.is_some()
    }

    /// What a message may show of the text here.
    pub fn quote(self, text: &str) -> String {
        if self.is_secret() { "`…`".into() } else { format!("`{}`", text.escape_debug()) }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Mistake {
    /// Serde creates errors without a location. The reader adds it as the error is returned.
    location: Option<Location>,
    message: String,
}

impl Mistake {
    pub fn at(location: Location, message: impl Display) -> Self {
        Self { location: Some(location), message: message.to_string() }
    }

    pub fn unknown(what: &str, name: &str, location: Location, known: &[&str]) -> Self {
        Self::at(location, format!("unknown {what} {}, {}", location.quote(name), one_of(known)))
    }

    pub fn or_at(self, location: Location) -> Self {
        Self { location: self.location.or(Some(location)), ..self }
    }

    pub fn location(&self) -> Location {
        self.location.unwrap_or(Location::START)
    }
}

fn one_of(known: &[&str]) -> String {
    match known {
        [] => "expected none".into(),
        [only] => format!("expected `{only}`"),
        _ => format!("expected one of `{}`", known.join("`, `")),
    }
}

impl Display for Mistake {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.write_str(&self.message)?;
        self.location().inner_line.map_or(Ok(()), |line| {
            write!(out, " (in line {line} of what `${{…}}` gives, which is not shown: it may be a secret)")
        })
    }
}

impl std::error::Error for Mistake {}

impl de::Error for Mistake {
    fn custom<T: Display>(message: T) -> Self {
        Self { location: None, message: message.to_string() }
    }

    /// Serde's default message would repeat the text, which may be a misplaced secret.
    fn invalid_type(found: Unexpected<'_>, expected: &dyn Expected) -> Self {
        let found = match found {
            Unexpected::Seq => "a list",
            Unexpected::Map => "a mapping",
            Unexpected::Unit => "nothing",
            _ => "text",
        };
        Self::custom(format!("expected {expected}, found {found}"))
    }

    fn unknown_field(key: &str, known: &'static [&'static str]) -> Self {
        Self::custom(format!("unknown key `{}`, {}", key.escape_debug(), one_of(known)))
    }

    fn missing_field(key: &'static str) -> Self {
        Self::custom(format!("missing key `{key}`"))
    }
}

/// The settings that have no effect, with one line of the log for each reason.
#[derive(Default)]
pub struct Notes(RefCell<Vec<Note>>);

struct Note {
    location: Location,
    settings: Vec<String>,
    reason: &'static str,
}

impl Notes {
    /// `setting` is one of our own words, never the file's text.
    pub fn ignore(&self, location: Location, setting: &str, reason: &'static str) {
        let (mut notes, setting) = (self.0.borrow_mut(), format!("`{setting}`"));
        match notes.iter_mut().find(|note| note.reason == reason) {
            Some(note) if note.settings.contains(&setting) => {}
            Some(note) => note.settings.push(setting),
            None => notes.push(Note { location, settings: vec![setting], reason }),
        }
    }

    /// Each starts with its line and column.
    pub fn into_lines(self) -> Vec<String> {
        let mut notes = self.0.into_inner();
        notes.sort_by_key(|note| note.location.line);
        let line = |Note { location: Location { line, column, .. }, settings, reason }| {
            format!("{line}:{column}: ignoring {}: {reason}", settings.join(", "))
        };
        notes.into_iter().map(line).collect()
    }
}
