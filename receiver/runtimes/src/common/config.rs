//! Makes walk configurations.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use stacktap_ebpf::abi::WalkConfig;
use zerocopy::{Immutable, IntoBytes};

/// One with no paths to threads yet. Its id is odd, and follows from the walker and the layout.
pub fn new_config(walker: u32, flags: u32, layout: &(impl IntoBytes + Immutable)) -> WalkConfig {
    /// Secret, so that no process can make up a layout that passes for another.
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    let layout_id = HASHER.hash_one((walker, layout.as_bytes())) as u32 | 1;
    with_layout(WalkConfig { walker, layout_id, flags, ..WalkConfig::default() }, layout)
}

pub fn with_layout(mut config: WalkConfig, layout: &(impl IntoBytes + Immutable)) -> WalkConfig {
    config.layout.as_mut_bytes()[..size_of_val(layout)].copy_from_slice(layout.as_bytes());
    config
}
