//! The form in which the history keeps profiles: a byte that gives the [`VERSION`], and then [`Columns`] as
//! protobuf, compressed with zstd and checksummed.
//!
//! A chunk has times to the millisecond and no addresses, which makes it a fraction of the size.

mod read;
#[cfg(test)]
mod tests;
mod write;

use prost::Message;
pub use read::{ChunkReader, decode};
use stacktap_model::Kept;
pub use write::{Chunk, Effort};

/// A change that an earlier reader would misread needs a new one.
pub const VERSION: u8 = 1;

/// What a merger must keep of the profiles for a chunk.
pub const KEPT: Kept = Kept { times: true, addresses: false };

const NANOS_PER_MILLI: u64 = 1_000_000;

/// Columns whose names begin alike have one entry for each row of one table. A text is an index into `texts`,
/// and an index that may be absent is counted from 1.
#[derive(Message)]
struct Columns {
    #[prost(uint64, tag = "1")]
    start_millis: u64,
    #[prost(uint64, tag = "2")]
    duration_millis: u64,
    #[prost(string, repeated, tag = "3")]
    texts: Vec<String>,

    #[prost(uint32, repeated, tag = "4")]
    event_name: Vec<u32>,
    #[prost(uint32, repeated, tag = "5")]
    event_unit: Vec<u32>,
    /// 0 unless the event counts ticks.
    #[prost(uint64, repeated, tag = "6")]
    event_period: Vec<u64>,

    #[prost(uint32, repeated, tag = "7")]
    resource_name: Vec<u32>,
    /// How many of the attributes are this resource's.
    #[prost(uint32, repeated, tag = "8")]
    resource_attributes: Vec<u32>,
    #[prost(uint32, repeated, tag = "9")]
    attribute_key: Vec<u32>,
    /// [`TEXT`], [`INTEGER`], or [`LIST`] plus the length of a list.
    #[prost(uint32, repeated, tag = "10")]
    attribute_form: Vec<u32>,
    /// The integers and texts of all attributes.
    #[prost(sint64, repeated, tag = "11")]
    values: Vec<i64>,
    /// The rows of the attributes that are labels, in order.
    #[prost(uint32, repeated, tag = "36")]
    labels: Vec<u32>,

    #[prost(uint32, repeated, tag = "12")]
    thread_id: Vec<u32>,
    #[prost(uint32, repeated, tag = "13")]
    thread_name: Vec<u32>,
    /// 24 bytes for each.
    #[prost(bytes = "vec", tag = "14")]
    links: Vec<u8>,

    #[prost(uint32, repeated, tag = "15")]
    mapping_name: Vec<u32>,
    #[prost(uint32, repeated, tag = "16")]
    mapping_path: Vec<u32>,
    #[prost(uint32, repeated, tag = "17")]
    mapping_build_id: Vec<u32>,

    #[prost(uint32, repeated, tag = "18")]
    function_name: Vec<u32>,
    #[prost(uint32, repeated, tag = "19")]
    function_system_name: Vec<u32>,
    #[prost(uint32, repeated, tag = "20")]
    function_file: Vec<u32>,
    #[prost(uint32, repeated, tag = "21")]
    function_start_line: Vec<u32>,

    #[prost(uint32, repeated, tag = "22")]
    frame_kind: Vec<u32>,
    #[prost(uint32, repeated, tag = "23")]
    frame_mapping: Vec<u32>,
    /// How many of the lines are this frame's.
    #[prost(uint32, repeated, tag = "24")]
    frame_lines: Vec<u32>,
    #[prost(uint32, repeated, tag = "25")]
    line_function: Vec<u32>,
    #[prost(uint32, repeated, tag = "26")]
    line_number: Vec<u32>,

    /// The tree of calls, depth first: how many frames return before this node's is called.
    #[prost(uint32, repeated, tag = "27")]
    node_returns: Vec<u32>,
    #[prost(uint32, repeated, tag = "28")]
    node_frame: Vec<u32>,
    /// How many of the samples are this node's. The samples before those of the first node have no frames.
    #[prost(uint32, repeated, tag = "29")]
    node_samples: Vec<u32>,

    #[prost(uint32, repeated, tag = "30")]
    sample_event: Vec<u32>,
    #[prost(uint32, repeated, tag = "31")]
    sample_resource: Vec<u32>,
    #[prost(uint32, repeated, tag = "32")]
    sample_thread: Vec<u32>,
    #[prost(uint32, repeated, tag = "33")]
    sample_link: Vec<u32>,
    /// Since the node's sample before, or else since the start.
    #[prost(uint64, repeated, tag = "34")]
    sample_millis: Vec<u64>,
    #[prost(uint64, repeated, tag = "35")]
    sample_value: Vec<u64>,
}

const TEXT: u32 = 0;
const INTEGER: u32 = 1;
const LIST: u32 = 2;
