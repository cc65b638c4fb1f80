//! What the readers share.

mod builder;
mod kinds;
pub mod wire;

pub use builder::{Builder, Column, MAX_MEMORY, Owner, nanos_in};

/// The name of the event in a file that does not say what it counts.
pub const UNNAMED_EVENT: &str = "samples";

/// What stops a reader.
#[derive(Debug)]
pub enum Problem {
    Damage(String),
    TooComplex,
}

pub type Decoded<T = ()> = Result<T, Problem>;

impl<T: std::fmt::Display> From<T> for Problem {
    fn from(damage: T) -> Self {
        Self::Damage(damage.to_string())
    }
}

/// The lines that are not blank, trimmed at their ends, each with its number. Files that were joined have a
/// byte order mark each.
pub fn numbered_lines(text: &str) -> impl Iterator<Item = (&str, usize)> {
    let lines = text.lines().flat_map(|line| line.split('\r')).zip(1..);
    lines
        .map(|(line, number)| (line.trim_start_matches('\u{feff}').trim(), number))
        .filter(|line| !line.0.is_empty())
}

/// Three bytes of JSON can make an entry of 24.
pub fn json<T: serde::de::DeserializeOwned>(bytes: &[u8], builder: &mut Builder) -> Decoded<T> {
    builder.charge(8 * bytes.len())?;
    Ok(serde_json::from_str(&encoding_rs::UTF_8.decode(bytes).0)?)
}

/// The entry of a table that a file refers to.
pub fn entry<'a, T>(table: &'a [T], index: impl TryInto<usize>, what: &str) -> Decoded<&'a T> {
    let found = index.try_into().ok().and_then(|index| table.get(index));
    found.ok_or_else(|| format!("it refers to {what} that it does not have").into())
}
