//! Answers questions about profiles. The commands and the server's routes all ask through here.
//!
//! A [`Source`] gives its samples in parts of bounded size. A [`Query`] narrows each part, and then either adds
//! it to a [`Table`] or merges it into one profile. So a table of a week takes little more memory than one of
//! an hour.

mod comparison;
mod options;
mod query;
mod readings;
mod selection;
mod source;
mod table;
#[cfg(test)]
mod tests;
mod time;
mod wall;
pub mod words;

pub use comparison::{Basis, Comparison, Gate};
pub use options::{By, Callee, Condition, Filter, Format, Frames, Question};
pub use query::{Answer, Query};
pub use readings::Kill;
pub use source::{Source, Sources, write_chunks};
pub use table::{Label, Row, Sum, Table};
pub use time::Moment;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The question makes no sense, or none for these profiles.
    #[error("{0}")]
    Question(String),
    #[error("cannot read {0}: {1}")]
    Source(String, String),
    #[error("the answer would take more than {} MiB of memory: choose a shorter time, or fewer samples", .0 >> 20)]
    TooLarge(usize),
    #[error("the answer is no longer wanted")]
    Abandoned,
}

pub type Result<T = ()> = std::result::Result<T, Error>;
