//! The profile inside the viewer's HTML page. It is stored as base64 of a gzip stream, which holds:
//!
//! - the length of the [`Header`], and the header as JSON;
//! - the places, each a line of code: its kind, name, file, module and line number, where a text is
//!   given by its index in the header;
//! - the stacks, sorted and root first: how many places each shares with the stack before it, how many
//!   more follow, and those places;
//! - the samples, by time: event, resource, thread plus one, stack, microseconds since the last, value;
//! - only if there are any, the links as 24 bytes each, and then each sample's link plus one.
//!
//! Each list starts with its length, and every number is a varint. The viewer's `page/unpack.js` reads
//! this too. A change that an earlier reader would misread needs a new [`VERSION`].

mod read;
#[cfg(test)]
pub(crate) mod tests;
mod write;

use std::borrow::Cow;

pub(crate) use read::read;
use serde::{Deserialize, Serialize};
pub use write::{data_element, pack};

pub const VERSION: u32 = 2;

/// The start of the element that holds the profiles. The version and `"` follow.
const DATA_ELEMENT: &str = r#"<script type="text/plain" id="stacktap-data" data-version=""#;

/// The kind of the place that names a stack's process.
const PROCESS: u32 = 0;

/// The kinds of frame that the format numbers from 1 without storing their names. Saved pages depend
/// on this list, so it never changes: any other kind is named in the header.
const NUMBERED_KINDS: [&str; 9] =
    ["native", "kernel", "go", "rust", "cpython", "ruby", "abort-marker", "jvm", "v8js"];

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Header<'a> {
    title: Cow<'a, str>,
    start_micros: u64,
    duration_micros: u64,
    events: Vec<PackedEvent>,
    resources: Vec<PackedResource<'a>>,
    threads: Vec<(u32, Cow<'a, str>)>,
    texts: Vec<Cow<'a, str>>,
    /// The names of any further kinds of frame. Their numbers follow those of [`NUMBERED_KINDS`].
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    kinds: Vec<Cow<'a, str>>,
}

#[derive(Serialize, Deserialize)]
struct PackedEvent {
    name: String,
    unit: String,
    /// The units that a value of 1 stands for.
    scale: u64,
}

#[derive(Serialize, Deserialize)]
struct PackedResource<'a> {
    name: Cow<'a, str>,
    attributes: Vec<(Cow<'a, str>, Label<'a>)>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
enum Label<'a> {
    Text(Cow<'a, str>),
    Integer(i64),
}
