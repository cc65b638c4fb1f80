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

/// The entry of a table that a file refers to.
pub fn entry<'a, T>(table: &'a [T], index: impl TryInto<usize>, what: &str) -> Decoded<&'a T> {
    let found = index.try_into().ok().and_then(|index| table.get(index));
    found.ok_or_else(|| format!("it refers to {what} that it does not have").into())
}
