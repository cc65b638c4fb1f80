//! Gives the kernel side a walk configuration for each runtime, once a live process has borne it out.

mod attacher;
mod configs;
mod early;

pub use attacher::{Attacher, attach_now};
pub use configs::{FAMILY_LIFETIME, keep_configs_of_live_processes, share_with_forks};
pub use early::{EarlyAttacher, attach_to_running, executable_key};
