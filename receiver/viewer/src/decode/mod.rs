//! Saved profiles, ours or another tool's, back into the model.

mod builder;
mod folded;
mod html;
mod otlp;
mod pprof;
#[cfg(test)]
pub(crate) mod tests;
mod wire;

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use flate2::read::MultiGzDecoder;
use stacktap_model::{Profile, clean_text};

use self::builder::Builder;
pub(crate) use self::folded::UNNAMED_EVENT;

const MAX_FILE_BYTES: u64 = 256 << 20;
const GZIP_MAGIC: &[u8] = b"\x1f\x8b";

/// A profile from a file.
#[derive(Debug)]
pub struct Recording {
    /// The file's name, without its folder.
    pub title: String,
    pub profile: Profile,
    /// What each event counts, which for another tool's may be `bytes`.
    pub units: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("it is larger than {} MiB{}", MAX_FILE_BYTES >> 20, .0)]
    TooLarge(&'static str),
    #[error("it would take more than {} GiB of memory", builder::MAX_MEMORY >> 30)]
    TooComplex,
    #[error("its compression is damaged: {0}")]
    Gzip(io::Error),
    #[error("it is not {0}: {1}")]
    Damaged(&'static str, String),
}

/// What stops a decoder.
#[derive(Debug)]
enum Problem {
    Damage(String),
    TooComplex,
}

type Decoded<T = ()> = Result<T, Problem>;

impl<T: std::fmt::Display> From<T> for Problem {
    fn from(damage: T) -> Self {
        Self::Damage(damage.to_string())
    }
}

#[derive(Clone, Copy)]
enum Format {
    Folded,
    Html,
    Otlp,
    Pprof,
}

impl Recording {
    /// `-` is standard input.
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
        let (format, outcome) = match Format::of(title, bytes) {
            Format::Folded => ("folded stacks", folded::decode(bytes, &mut builder)),
            Format::Html => ("a page that stacktap can read", html::decode(bytes, &mut builder)),
            Format::Otlp => ("valid OTLP profiles", otlp::decode(bytes, &mut builder)),
            Format::Pprof => ("a valid pprof profile", pprof::decode(bytes, &mut builder)),
        };
        outcome.map_err(|problem| match problem {
            Problem::Damage(damage) => ReadError::Damaged(format, damage),
            Problem::TooComplex => ReadError::TooComplex,
        })?;
        let (profile, units) = builder.finish();
        Ok(Self { title: title.into(), profile, units })
    }
}

impl Format {
    /// By the name's ending, or else by the content: other tools' names follow no rule.
    fn of(name: &str, bytes: &[u8]) -> Self {
        let start = &bytes[..bytes.len().min(512)];
        let is_text = start.starts_with(b"\xff\xfe")
            || start.starts_with(b"\xfe\xff")
            || start.iter().all(|byte| *byte >= b' ' || byte.is_ascii_whitespace());
        match name.trim_end_matches(".gz").rsplit_once('.').map(|(_, ending)| ending) {
            Some("folded") => Self::Folded,
            Some("html") => Self::Html,
            Some("otlp") => Self::Otlp,
            Some("pb" | "pprof") => Self::Pprof,
            _ if start.starts_with(b"<!doctype html>") => Self::Html,
            _ if is_text => Self::Folded,
            _ if otlp::has_lengths(bytes) => Self::Otlp,
            // A request has only fields 1 and 2, and pprof always has its strings in field 6.
            _ if wire::fields(bytes).all(|field| field.is_ok_and(|field| field.number <= 2)) => Self::Otlp,
            _ => Self::Pprof,
        }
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

fn inflate(bytes: &[u8]) -> Result<Vec<u8>, ReadError> {
    read_all(MultiGzDecoder::new(bytes), " when decompressed")?.map_err(ReadError::Gzip)
}

/// The entry of a table that a file refers to.
fn entry<'a, T>(table: &'a [T], index: impl TryInto<usize>, what: &str) -> Decoded<&'a T> {
    let found = index.try_into().ok().and_then(|index| table.get(index));
    found.ok_or_else(|| format!("it refers to {what} that it does not have").into())
}
