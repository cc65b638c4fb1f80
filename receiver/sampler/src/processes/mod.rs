//! What is known of each process, as it was at the moment that the timeline has reached.

mod address_space;
mod cgroups;
mod frame_pointers;
mod identity;
mod locator;
pub mod moved_environment;
mod perf_map;
mod publisher;
mod runtimes;
pub mod start_up;
mod table;

pub use address_space::{AddressSpace, Region};
pub use cgroups::Cgroups;
pub use identity::{Identity, Owner};
pub use locator::{Locator, Place, SampleContext};
pub use perf_map::Writer;
pub use publisher::Found;
pub use runtimes::{ReadBudget, RuntimeInstance, Runtimes, unwinder_key};
pub use table::{Process, Processes};
