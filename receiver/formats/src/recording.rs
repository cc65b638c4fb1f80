//! A saved profile of any format, written by stacktap or by another tool.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;
use stacktap_model::{Profile, clean_text};

use crate::detection::Format;
use crate::reading::{Builder, MAX_MEMORY, Problem};
use crate::{cpuprofile, folded, otlp, page, perf_script, pprof, speedscope};

pub(crate) const MAX_FILE_BYTES: u64 = 256 << 20;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

/// A profile from a file.
#[derive(Clone, Debug)]
pub struct Recording {
    /// The file's name, without its folder.
    pub title: String,
    pub profile: Profile,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is larger than {} MiB{}", MAX_FILE_BYTES >> 20, .0)]
    TooLarge(&'static str),
    #[error("it would take more than {} GiB of memory", MAX_MEMORY >> 30)]
    TooComplex,
    #[error("its compression is damaged: {0}")]
    Gzip(io::Error),
    #[error("it is not {0}: {1}")]
    Damaged(&'static str, String),
    #[error("it is {0}, which stacktap does not read: {1}")]
    Unsupported(&'static str, &'static str),
}

impl Problem {
    pub(crate) fn in_format(self, format: &'static str) -> ReadError {
        match self {
            Self::Damage(damage) => ReadError::Damaged(format, damage),
            Self::TooComplex => ReadError::TooComplex,
        }
    }
}

impl Recording {
    /// The path `-` means standard input.
    pub fn read(path: &Path) -> Result<Self, ReadError> {
        if path == Path::new("-") {
            return Self::decode("standard input", &read_all(io::stdin(), "")??);
        }
        let file = File::open(path)?;
        if file.metadata()?.len() > MAX_FILE_BYTES {
            return Err(ReadError::TooLarge(""));
        }
        let title = clean_text(path.file_name().unwrap_or_default().as_encoded_bytes());
        Self::decode(&title, &read_all(file, "")??)
    }

    pub fn decode(title: &str, bytes: &[u8]) -> Result<Self, ReadError> {
        let inflated = bytes.starts_with(GZIP_MAGIC).then(|| inflate(bytes)).transpose()?;
        let bytes = inflated.as_deref().unwrap_or(bytes);
        let mut builder = Builder::default();
        let (format, outcome) = match Format::of(title, bytes)? {
            Format::CpuProfile => ("a valid `.cpuprofile`", cpuprofile::read(bytes, &mut builder)),
            Format::PerfScript => ("the output of `perf script`", perf_script::read(bytes, &mut builder)),
            Format::Speedscope => ("a valid speedscope file", speedscope::read(bytes, &mut builder)),
            Format::Folded => ("folded stacks", folded::read(bytes, &mut builder)),
            Format::Page => ("a page that stacktap can read", page::read(bytes, &mut builder)),
            Format::Otlp => ("valid OTLP profiles", otlp::read(bytes, &mut builder)),
            Format::Pprof => ("a valid pprof profile", pprof::read(bytes, &mut builder)),
        };
        outcome.map_err(|problem| problem.in_format(format))?;
        Ok(Self { title: title.into(), profile: builder.finish() })
    }
}

fn read_all(source: impl Read, when: &'static str) -> Result<io::Result<Vec<u8>>, ReadError> {
    let mut bytes = Vec::new();
    let outcome = source.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes);
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(ReadError::TooLarge(when));
    }
    Ok(outcome.map(|_| bytes))
}

pub(crate) fn inflate(bytes: &[u8]) -> Result<Vec<u8>, ReadError> {
    read_all(MultiGzDecoder::new(bytes), " when decompressed")?.map_err(ReadError::Gzip)
}
