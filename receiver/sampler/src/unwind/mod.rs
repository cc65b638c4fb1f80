//! Finds the native frames of a sample, and the file that each is in.

mod blocked;
mod generated;
mod inferred;
mod kernel_code;
mod mapping_lists;
mod stack;
mod truncation;
mod unwinder;

pub use blocked::BlockedThread;
pub use mapping_lists::publish_mappings;
pub use stack::Stack;
pub use truncation::{Markers, Truncation};
pub use unwinder::Unwinder;
