//! The labels of `runtime/pprof`, which Go keeps for each goroutine.

use stacktap_ebpf::abi::{
    LabelText, SpanRecord, TRACES_GO_MAP, TRACES_GO_SLICE, ThreadVariable, TraceConfig,
};
use stacktap_model::Link;

use super::architecture::{GoroutinePlace, goroutine_place, is_thread_offset};
use super::{Loaded, Problem};
use crate::common::memory::Memory;
use stacktap_host::ProcessMemory;

/// `None` for a program that cannot set a label, so that its samples are not searched for one.
pub fn go_config(file: &Loaded, memory: ProcessMemory) -> Result<Option<TraceConfig>, Problem> {
    let executable = &file.executable;
    if !executable.has_go_function("runtime_setProfLabel") {
        return Ok(None);
    }
    let version = executable.go_version().unwrap_or_else(|| "this Go".into());
    let checked = |offset: Option<u64>| offset.filter(|&offset| is_thread_offset(offset));
    let offset = match goroutine_place(executable) {
        Some(GoroutinePlace::Register) => Some(0),
        Some(GoroutinePlace::ThreadOffset(offset)) => checked(Some(offset as u64)),
        Some(GoroutinePlace::OffsetAt(address)) => checked(memory.word(address.wrapping_sub(file.bias), 0)),
        None => None,
    };
    match (executable.go_release().and_then(go_layout), offset) {
        (Some(layout), Some(offset)) => Ok(Some(TraceConfig {
            variable: ThreadVariable { offset: offset as i64, ..layout.variable },
            ..layout
        })),
        _ => Err(Problem::UnknownGo(version)),
    }
}

/// A release that is not listed is not guessed at.
pub(crate) fn go_layout(release: u32) -> Option<TraceConfig> {
    let (source, go_current_at, go_labels_at) = match release {
        18..=20 => (TRACES_GO_MAP, 192, 360),
        21..=22 => (TRACES_GO_MAP, 192, 344),
        23 => (TRACES_GO_MAP, 192, 352),
        24 => (TRACES_GO_SLICE, 192, 352),
        25 => (TRACES_GO_SLICE, 184, 344),
        26..=27 => (TRACES_GO_SLICE, 184, 352),
        _ => return None,
    };
    Some(TraceConfig { source, go_current_at, go_labels_at, ..TraceConfig::default() })
}

pub(super) fn link_in(record: &SpanRecord) -> Result<Option<Link>, Problem> {
    fn text(label: &LabelText) -> &[u8] {
        label.bytes.get(..label.length as usize).unwrap_or(b"?")
    }
    let (trace, span) = (text(&record.trace_label), text(&record.span_label));
    match Link::from_hex(trace, span) {
        // That is how OpenTelemetry writes the id of no span.
        None if span.is_empty() || span == [b'0'; 16] => Ok(None),
        None => Err(Problem::BadLabel),
        link => Ok(link),
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::{FromBytes, IntoBytes};

    use super::*;

    #[test]
    fn fuzz_go_labels() {
        let mut seed = SpanRecord::default();
        for (label, length) in [(&mut seed.trace_label, 32), (&mut seed.span_label, 16)] {
            label.bytes.fill(b'a');
            label.length = length;
        }
        stacktap_fuzz::run("go_labels", &[seed.as_bytes()], |bytes| {
            SpanRecord::read_from_prefix(bytes)
                .is_ok_and(|(record, _)| matches!(link_in(&record), Ok(Some(_))))
        });
    }

    #[test]
    fn only_known_releases_have_a_layout() {
        let source = |release| go_layout(release).map(|layout| layout.source);
        assert_eq!([2, 23, 24, 99].map(source), [None, Some(TRACES_GO_MAP), Some(TRACES_GO_SLICE), None]);
    }
}
