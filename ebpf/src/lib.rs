//! The kernel side of stacktap and its loader: typed tables in, raw events out.

mod chunk;
mod clock;
mod error;
mod event;
pub mod host;
mod kernel_code;
mod kernel_probes;
mod key_set;
mod limits;
mod loader;
mod losses;
mod memory;
mod perf;
mod programs;
mod refusal;
mod replay;
mod samples;
mod scripts;
mod sideband;
mod store;
mod user_probes;

/// The types and constants of `c/shared.h`.
pub mod shared {
    #![allow(non_camel_case_types, clippy::undocumented_unsafe_blocks)]
    include!(concat!(env!("OUT_DIR"), "/shared.rs"));
}

pub use chunk::{CHUNK_BYTES, Chunk, pack_chunk};
pub use clock::Clock;
pub use error::Error;
pub use event::{EventOptions, EventSource, Nearest};
pub use key_set::KeySet;
pub use limits::Brake;
pub use loader::{Control, Kernel, Options, Targets, load};
pub use losses::{Losses, Lost};
pub use perf::CpuClocks;
pub use replay::{StackCopy, frame_address};
pub use samples::{RawSample, Record, SampleRing};
pub use scripts::{Description, ScriptWalk, executable_key, walk_hotspot, walk_script};
pub use sideband::{Change, Event, InodeId, KernelSymbol, Mmap};
pub use store::TableStore;
pub use user_probes::{Handler, Probe, ProcessWatch, UserProbes};
