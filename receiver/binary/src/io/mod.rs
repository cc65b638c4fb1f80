//! Bounded reads from files that may change, shrink or never answer.

mod allowance;
mod packed;
mod region;
mod sorted_table;
mod version;

pub(crate) use allowance::Allowance;
pub(crate) use region::{Reader, Region};
pub(crate) use sorted_table::SortedTable;
pub(crate) use version::FileVersion;
