//! The first stage: what the kernel reports, in the order in which it happened.

mod feed;
mod timeline;

pub use feed::{Feed, KernelFeed};
pub use timeline::{ProcessEvent, Timeline};
