//! Books the waits of threads and tasks in the intervals that they span.

mod blocks;
mod pace;
mod tasks;

pub use blocks::Blocks;
pub use tasks::Tasks;

use crate::{Purpose, SECOND};

/// The finest slices in which waits are booked.
fn slice_length(purpose: Purpose) -> u64 {
    if purpose == Purpose::Continuous { SECOND } else { SECOND / 10 }
}
