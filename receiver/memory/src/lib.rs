//! Divides the agent's memory limit among its caches, tables and queues.
//!
//! Memory belongs to the process, so the limit does too, and nothing has to be handed around. A cache
//! keeps the bound that it has without a limit, and asks its [`Share`] wherever it grows or is swept:
//!
//! ```
//! # use stacktap_memory::Share;
//! # const MAX_BYTES: usize = 8 << 20;
//! # let mut names = vec![0u8; 100];
//! if names.len() > MAX_BYTES || Share::JitNames.is_exceeded_by(names.len()) {
//!     names.clear();
//! }
//! ```
//!
//! Asking costs one load. The answer changes: shares shrink while the process is close to its limit.

mod allowance;
mod cgroup;
mod ledger;
mod share;

pub use allowance::Allowance;
pub use ledger::{KernelMemory, Limit, MIN_LIMIT, Watch, free_bytes, limit, used_bytes};
pub use share::{Lease, Portion, Share};

const MIB: usize = 1 << 20;
