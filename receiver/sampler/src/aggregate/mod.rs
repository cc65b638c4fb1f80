//! Gathers the samples of an interval, and hands them to the naming thread.

mod backlog;
mod interval;
mod throttling;

pub use backlog::{Backlog, Work, WorkQueue};
pub use interval::{Batch, Interval, LossReason, RawThread, Site};
pub use throttling::{LostTicks, Throttling};
