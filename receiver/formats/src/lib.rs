//! The readers and writers of every profile format.
//!
//! Each format that is also written has a folder with a `read.rs` and a `write.rs`. A [`Recording`] is a file of any format,
//! read into the model. A frame's kind is stored by its name, so a new language needs no code here.

pub mod chunk;
mod cpuprofile;
mod detection;
pub mod folded;
#[cfg(test)]
mod other_tools_tests;
pub mod otlp;
pub mod page;
mod perf_script;
pub mod pprof;
mod reading;
mod recording;
#[cfg(test)]
mod released_tests;
pub mod speedscope;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod writing;

pub use reading::UNNAMED_EVENT;
pub use recording::{ReadError, Recording};
pub use writing::differ_only_in_time;
