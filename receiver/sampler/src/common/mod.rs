//! What several stages need.

mod backoff;
mod moved_code;
pub mod procfs;
mod time_budget;
mod warnings;

pub use backoff::Backoff;
pub use time_budget::TimeBudget;
pub use warnings::warn_once;
