//! The readers and writers of every profile format.
//!
//! Each format has a folder with a `read.rs` and a `write.rs`. A [`Recording`] is a file of any format,
//! read into the model. A frame's kind is stored by its name, so a new language needs no code here.

pub mod folded;
pub mod otlp;
pub mod page;
pub mod pprof;
mod reading;
mod recording;
#[cfg(test)]
mod released_tests;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod writing;

pub use reading::UNNAMED_EVENT;
pub use recording::{ReadError, Recording};
pub use writing::differ_only_in_time;

/// Numbers distinct values in the order in which they are first inserted.
type Interned<T> = indexmap::IndexSet<T, hashbrown::DefaultHashBuilder>;
