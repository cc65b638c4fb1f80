//! Gathers the samples of an interval, and hands them to the naming thread.

mod backlog;
mod batch;
mod interval;
mod slices;
mod throttling;

pub use backlog::{Backlog, Work, WorkQueue};
pub use batch::{Batch, LossReason, RawThread, Site, Tags};
pub use interval::Interval;
pub use slices::{Slicing, Waiter};
pub use throttling::{LostTicks, Throttling};
