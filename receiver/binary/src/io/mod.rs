//! Bounded reads from files that may change, shrink or never answer.

mod allowance;
mod deadline;
mod file;
mod region;
mod sorted_table;

pub(crate) use allowance::Allowance;
pub use deadline::{is_abandoned, within_deadline};
pub use file::{OpenFile, Root, Stamp};
pub(crate) use region::{Reader, Region};
pub(crate) use sorted_table::SortedTable;
