//! The kernel side of stacktap and its loader: typed tables in, raw events out.

mod calls;
mod chunk;
mod configs;
mod description;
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
mod records;
mod refusal;
mod shared_memory;
mod sideband;
mod stack_copy;
mod store;
mod targets;
mod user_probes;
mod walks;

/// The types and constants of `c/abi`, and the layouts of the runtimes' walkers.
pub mod abi {
    #![allow(non_camel_case_types, clippy::undocumented_unsafe_blocks)]
    include!(concat!(env!("OUT_DIR"), "/abi.rs"));
}

pub use calls::Visit;
pub use chunk::{CHUNK_BYTES, Chunk, pack_chunk};
pub use configs::{ConfigKeys, executable_key};
pub use description::Description;
pub use error::Error;
pub use event::{EventOptions, EventSource, Nearest};
pub use key_set::KeySet;
pub use limits::Brake;
pub use loader::{Control, Kernel, Options, load, load_object};
pub use losses::{Losses, Lost};
pub use memory::{AllocatorProbe, GoHeapList, LiveTable, MemoryOptions, MemoryTables};
pub use perf::CpuClocks;
pub use records::{RawSample, Record, RecordParser, SampleRing};
pub use sideband::{Change, Event, InodeId, KernelSymbol, Mmap};
pub use stack_copy::{StackCopy, frame_address};
pub use store::TableStore;
pub use targets::Targets;
pub use user_probes::{Handler, Probe, ProcessWatch, UserProbes};
pub use walks::{ScriptFrames, ScriptWalk, StoppedThread, Tick, read_go_labels};

#[cfg(test)]
mod depth_tests;
