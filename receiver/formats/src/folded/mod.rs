//! Folded stacks: one `root;…;leaf value` on each line.
//!
//! stacktap writes the process as the root. If there are several events, the event's name follows the
//! process as a frame of its own.

mod read;
#[cfg(test)]
mod tests;
mod write;

pub(crate) use read::read;
pub use write::write;
