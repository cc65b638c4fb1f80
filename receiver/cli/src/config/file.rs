//! The configuration file as a whole.

use std::fmt::Display;
use std::io::Read;
use std::path::Path;

use serde::Deserialize;
use serde_saphyr::Location;
use stacktap_export::Backend;

use super::components::Components;
use super::exporters::{Exporter, ExporterConfig};
use super::processors::Processor;
use super::receiver::Receiver;
use super::service::Service;
use super::{Config, MIB};
use crate::UsageError;

const MAX_FILE_BYTES: u64 = MIB;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    receivers: Receivers,
    processors: Option<Components<Processor>>,
    exporters: Components<Exporter>,
    service: Service,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Receivers {
    /// `stacktap:` with nothing under it takes every default, but the key must be there.
    #[serde(deserialize_with = "Option::deserialize")]
    stacktap: Option<Receiver>,
}

/// What is wrong with a file, and where.
pub struct Mistake {
    pub(super) line_and_column: (u64, u64),
    pub(super) message: String,
}

impl Mistake {
    pub fn at(location: Location, message: impl Display) -> Self {
        Self {
            line_and_column: (location.line().max(1), location.column().max(1)),
            message: message.to_string(),
        }
    }
}

impl From<serde_saphyr::Error> for Mistake {
    fn from(error: serde_saphyr::Error) -> Self {
        // A snippet of the file could show a secret on the next line.
        let message = error.without_snippet().render_with_formatter(&serde_saphyr::UserMessageFormatter);
        let message = message.rsplit_once(" at line ").map_or(&*message, |(message, _)| message);
        let plain_words = [
            (" field `", " key `"),
            ("expected sequence start", "expected a list"),
            ("expected mapping start", "expected a mapping"),
        ];
        let message = plain_words
            .iter()
            .fold(message.to_owned(), |message, (jargon, plain)| message.replace(jargon, plain));
        Self::at(error.location().unwrap_or(Location::UNKNOWN), message)
    }
}

impl Config {
    pub fn from_file(path: &Path) -> Result<Self, UsageError> {
        let mut bytes = Vec::new();
        let read =
            std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes));
        read.map_err(|error| UsageError(format!("cannot read {}: {error}", path.display())))?;
        Self::from_bytes(&bytes).map_err(|Mistake { line_and_column: (line, column), message }| {
            UsageError(format!("{}:{line}:{column}: {message}", path.display()))
        })
    }

    pub(super) fn from_bytes(bytes: &[u8]) -> Result<Self, Mistake> {
        let whole_file = |message| Mistake::at(Location::UNKNOWN, message);
        if bytes.len() as u64 > MAX_FILE_BYTES {
            return Err(whole_file("expected a file of at most 1 MiB"));
        }
        let file: Option<File> = serde_saphyr::from_str(&decode(bytes)?)?;
        let file = file.ok_or_else(|| {
            whole_file("the file is empty; expected `receivers`, `exporters` and `service`")
        })?;

        let sampler = file.receivers.stacktap.unwrap_or_default().into_options()?;
        let mut processors = Vec::new();
        for (id, processor) in file.processors.into_iter().flat_map(|block| block.0) {
            processors.push((id.value, processor.build(id.referenced)?));
        }
        let (mut exporters, mut paths) = (Vec::new(), Vec::new());
        for (id, exporter) in file.exporters.0 {
            let exporter = exporter.into_config(id.referenced, sampler.interval)?;
            if let ExporterConfig::Queued(options) = &exporter
                && let Backend::File(file) = &options.backend
            {
                if paths.contains(&file.path) {
                    return Err(Mistake::at(id.referenced, "expected a `path` that no other exporter has"));
                }
                paths.push(file.path.clone());
            }
            exporters.push((id.value, exporter));
        }
        file.service.into_config(sampler, &processors, exporters)
    }
}

/// UTF-8, or UTF-16 as Windows saves it, with or without a byte order mark before UTF-8.
fn decode(bytes: &[u8]) -> Result<String, Mistake> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = rest.as_chunks().0.iter().map(|&pair| unit(pair)).collect();
        String::from_utf16(&units).map_err(|_| Mistake::at(Location::UNKNOWN, "expected valid UTF-16"))
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => str::from_utf8(rest).map(String::from).map_err(|error| {
            let line = rest[..error.valid_up_to()].split(|&byte| byte == b'\n').count() as u64;
            Mistake {
                line_and_column: (line, 1),
                message: "expected UTF-8: save the file in that encoding".into(),
            }
        }),
    }
}
