//! Tells a file's format by its name's ending, or else by its content, since other tools name files freely.

use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::reading::wire;
use crate::{ReadError, otlp, perf_script};

/// Enough for the comments that `perf script --header` begins with.
const SNIFFED_BYTES: usize = 64 << 10;

const LEGACY_TEXT: (&str, &str) =
    ("a profile in one of pprof's legacy formats", "convert it with `go tool pprof -proto`");

/// How the files begin that people mistake for a profile that stacktap reads.
const UNSUPPORTED: [(&str, (&str, &str)); 13] = [
    ("PERFILE2", ("perf's own data file", "give what `perf script` prints of it")),
    ("FLR\0", ("a Java Flight Recorder file", "convert it to folded stacks or pprof")),
    (
        "SQLite format 3\0",
        ("an SQLite database", "for stacktap's history, give `stacktap report` its folder"),
    ),
    ("\0\0\0\0\0\0\0\0\x03\0\0\0", LEGACY_TEXT),
    ("heap profile:", LEGACY_TEXT),
    ("heap_v2/", LEGACY_TEXT),
    ("goroutine profile:", LEGACY_TEXT),
    ("threadcreate profile:", LEGACY_TEXT),
    ("--- contention", LEGACY_TEXT),
    ("--- heapz", LEGACY_TEXT),
    ("--- mutex", LEGACY_TEXT),
    ("--- symbol", LEGACY_TEXT),
    ("--- threadz", LEGACY_TEXT),
];

#[derive(Clone, Copy)]
pub enum Format {
    CpuProfile,
    Folded,
    Otlp,
    Page,
    PerfScript,
    Pprof,
    Speedscope,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct JsonKeys {
    nodes: Option<IgnoredAny>,
    profiles: Option<IgnoredAny>,
    resource_profiles: Option<IgnoredAny>,
    trace_events: Option<IgnoredAny>,
}

const TRACE: ReadError =
    ReadError::Unsupported("a trace of Chrome's", "save a `.cpuprofile`, or convert it with speedscope");

impl Format {
    pub fn of(name: &str, bytes: &[u8]) -> Result<Self, ReadError> {
        let (start, ..) = encoding_rs::UTF_8.decode(&bytes[..bytes.len().min(SNIFFED_BYTES)]);
        let is_text = start.chars().take(512).all(|letter| letter >= ' ' || letter.is_ascii_whitespace());
        let start = start.trim_start_matches(|letter: char| letter.is_whitespace() || letter == '\u{feff}');
        if let Some((_, (what, remedy))) = UNSUPPORTED.iter().find(|(magic, _)| start.starts_with(magic)) {
            return Err(ReadError::Unsupported(what, remedy));
        }
        // A folded stack may begin with a bracket too, as `[unknown]` does.
        let opening: String = start.chars().filter(|letter| !letter.is_whitespace()).take(2).collect();
        Ok(match name.trim_end_matches(".gz").rsplit_once('.').map(|(_, ending)| ending) {
            _ if is_text && opening == "[{" => return Err(TRACE),
            _ if is_text && opening == "{\"" => Self::of_json(bytes)?,
            Some("json" | "cpuprofile") => Self::of_json(bytes)?,
            Some("html") => Self::Page,
            Some("otlp") => Self::Otlp,
            Some("pb" | "pprof") => Self::Pprof,
            _ if start.starts_with("<!doctype html>") => Self::Page,
            _ if is_text && perf_script::begins(start) => Self::PerfScript,
            Some("folded") => Self::Folded,
            _ if is_text => Self::Folded,
            _ if otlp::has_lengths(bytes) => Self::Otlp,
            // A request has only fields 1 and 2, and pprof always has its strings in field 6.
            _ if wire::fields(bytes).all(|field| field.is_ok_and(|field| field.number <= 2)) => Self::Otlp,
            _ => Self::Pprof,
        })
    }

    fn of_json(bytes: &[u8]) -> Result<Self, ReadError> {
        let keys = serde_json::from_str(&encoding_rs::UTF_8.decode(bytes).0);
        match keys.map_err(|error| ReadError::Damaged("a profile in JSON", error.to_string()))? {
            JsonKeys { profiles: Some(_), .. } => Ok(Self::Speedscope),
            JsonKeys { nodes: Some(_), .. } => Ok(Self::CpuProfile),
            JsonKeys { trace_events: Some(_), .. } => Err(TRACE),
            JsonKeys { resource_profiles: Some(_), .. } => {
                Err(ReadError::Unsupported("OTLP in JSON", "have it written as protobuf"))
            }
            _ => Err(ReadError::Damaged(
                "a profile in JSON",
                "it has neither speedscope's `profiles` nor the `nodes` of a `.cpuprofile`".into(),
            )),
        }
    }
}
