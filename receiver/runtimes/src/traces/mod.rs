//! What a process publishes about itself and its spans: OpenTelemetry's process context and thread
//! context, and Go's labels.

mod architecture;
mod generations;
mod go_labels;
mod process_context;
mod thread_variable;

use std::sync::Arc;

pub use process_context::{ProcessContext, Reading, Schema, find_context};
use stacktap_binary::Executable;
use stacktap_ebpf::abi::{SpanRecord, TRACES_THREAD_CONTEXT, TraceConfig};
use stacktap_model::Link;
pub use thread_variable::{CLibrary, Places, is_still_loaded};

pub use self::go_labels::go_config;
pub(crate) use self::go_labels::go_layout;

/// A file in a process.
#[derive(Clone)]
pub struct Loaded {
    pub executable: Arc<Executable>,
    /// From a run-time address to the file's own, wrapping.
    pub bias: u64,
    pub is_program: bool,
}

/// Why a process's samples lack a name or a link that it meant them to have.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Problem {
    #[error("its OpenTelemetry process context is of version {0}, and only version 2 is known")]
    UnknownVersion(u32),
    #[error("its OpenTelemetry process context stays half-written")]
    HalfWritten,
    #[error("its OpenTelemetry process context is ignored: {0}")]
    BadContext(&'static str),
    #[error("its samples get no trace links: the thread context's schema `{0}` is unknown")]
    UnknownSchema(String),
    #[error("its samples get no trace links: it announces a thread context, but {0}")]
    NoVariable(&'static str),
    #[error("its samples get no trace links: it is not known where `{0}` keeps its labels")]
    UnknownGo(String),
    #[error("some samples get no trace link: a thread context is half-written or malformed")]
    BadRecord,
    #[error("some samples get no trace link: the label `trace_id` is not 32 hex digits, or `span_id` not 16")]
    BadLabel,
}

/// What the kernel side has found by this configuration. `None` outside any span.
pub fn link_in(record: &SpanRecord, config: &TraceConfig) -> Result<Option<Link>, Problem> {
    if config.source != TRACES_THREAD_CONTEXT {
        return go_labels::link_in(record);
    }
    let context = &record.context;
    // A writer clears `valid` while it changes a record in place.
    match (context.valid, context.trace_id != [0; 16], context.span_id != [0; 8]) {
        (0, ..) | (1, false, false) => Ok(None),
        (1, true, true) => Ok(Link::new(&context.trace_id, &context.span_id)),
        _ => Err(Problem::BadRecord),
    }
}

/// The keys and the values of a record's labels. A thread context has indices into `keys`.
pub fn labels_in<'a>(record: &'a SpanRecord, config: &TraceConfig, keys: &'a [String]) -> Vec<[&'a [u8]; 2]> {
    let is_indexed = config.source == TRACES_THREAD_CONTEXT;
    let bytes =
        record.labels.get(..record.label_bytes as usize).filter(|_| !is_indexed || record.context.valid == 1);
    let (mut rest, mut labels) = (bytes.unwrap_or_default(), Vec::new());
    let text = |rest: &mut &'a [u8]| {
        let length = *rest.split_off_first()?;
        rest.split_off(..usize::from(length))
    };
    while !rest.is_empty() {
        let key = match is_indexed {
            true => {
                rest.split_off_first().and_then(|&index| keys.get(usize::from(index))).map(String::as_bytes)
            }
            false => text(&mut rest),
        };
        let Some(value) = text(&mut rest) else { break };
        labels.extend(key.map(|key| [key, value]));
    }
    labels
}

#[cfg(test)]
mod tests {
    use stacktap_ebpf::abi::ThreadContext;

    use super::*;

    #[test]
    fn fuzz_labels() {
        let read = |source, bytes: &[u8]| {
            let mut record = SpanRecord { label_bytes: bytes.len() as u32, ..Default::default() };
            record.context.valid = 1;
            record.labels.iter_mut().zip(bytes).for_each(|(to, from)| *to = *from);
            let (config, keys) = (TraceConfig { source, ..Default::default() }, ["route".into()]);
            Vec::from_iter(labels_in(&record, &config, &keys).into_iter().map(|pair| pair.join(&b'=')))
        };
        let (indexed, of_go) = (b"\x07\x01x\x00\x02/a\x00\x09cut", b"\x05route\x02/a\x03cut");
        assert_eq!([read(TRACES_THREAD_CONTEXT, indexed), read(0, of_go)], [[b"route=/a"]; 2]);
        stacktap_fuzz::run("labels", &[&indexed[..], of_go], |bytes| {
            read(TRACES_THREAD_CONTEXT, bytes).len() + read(0, bytes).len() > 0
        });
    }

    #[test]
    fn only_a_whole_and_valid_record_gives_a_link() {
        let read = |valid, trace, span| {
            let context =
                ThreadContext { valid, trace_id: [trace; 16], span_id: [span; 8], ..Default::default() };
            let config = TraceConfig { source: TRACES_THREAD_CONTEXT, ..Default::default() };
            link_in(&SpanRecord { context, ..Default::default() }, &config)
        };
        assert_eq!(read(1, 2, 3), Ok(Some(Link { trace_id: [2; 16], span_id: [3; 8] })));
        assert_eq!([read(0, 2, 3), read(1, 0, 0)], [Ok(None), Ok(None)]);
        for bad in [read(2, 2, 3), read(1, 0, 3), read(1, 2, 0)] {
            assert_eq!(bad, Err(Problem::BadRecord));
        }
    }
}
