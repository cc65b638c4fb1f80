//! Bounded reads from files that may change, shrink or never answer.

mod allowance;
mod deadline;
mod file;
mod region;
mod root;
mod sorted_table;
mod status;
mod version;

pub(crate) use allowance::Allowance;
pub use deadline::{drop_within_deadline, is_abandoned, within_deadline};
pub use file::OpenFile;
pub(crate) use region::{Reader, Region};
pub use root::{Root, WeakRoot};
pub(crate) use sorted_table::SortedTable;
pub use status::Stamp;
pub(crate) use version::FileVersion;
