//! Where samples come from.

use std::io::{self, Read};
use std::ops::Range;

use stacktap_formats::Recording;
use stacktap_formats::chunk::ChunkReader;
use stacktap_history::Snapshot;
use stacktap_model::{Event, Profile, Resource, Sample};

use crate::{Error, Result, words};

const MAX_CHUNK_BYTES: u32 = 64 << 20;

/// Each but a file has a name for messages.
pub enum Source {
    File(Box<Recording>),
    History(String, Snapshot),
    /// What [`write_chunks`] has written.
    Chunks(String, Box<dyn Read>),
}

/// Each is opened when its turn comes, so that many files take no more memory than one.
pub type Sources<'a> = &'a mut dyn Iterator<Item = Result<Source>>;

/// What stops a walk over a history.
enum Stop {
    History(stacktap_history::Error),
    Visitor(Error),
}

impl From<stacktap_history::Error> for Stop {
    fn from(error: stacktap_history::Error) -> Self {
        Self::History(error)
    }
}

/// Writes each chunk after its length, in four little-endian bytes. A length of 0 ends the stream, so that
/// one that was cut short is noticed.
pub fn write_chunks(
    history: &Snapshot,
    range: &Range<u64>,
    mut write: impl FnMut(Vec<u8>) -> io::Result<()>,
) -> stacktap_history::Result {
    let mut send = |bytes: &[u8]| Ok(write([&(bytes.len() as u32).to_le_bytes(), bytes].concat())?);
    history.each(range, |_, bytes| send(bytes))?;
    send(&[])
}

impl Source {
    pub fn alone(self) -> impl Iterator<Item = Result<Self>> {
        std::iter::once(Ok(self))
    }

    /// Visits parts that together have the samples in `range` that `keeps` accepts.
    pub(crate) fn each_part(
        &mut self,
        range: &Range<u64>,
        mut keeps: impl FnMut(&Event, &Resource, &mut Sample) -> bool,
        mut visit: impl FnMut(&mut Profile) -> Result,
    ) -> Result {
        let mut keeps = |event: &Event, resource: &Resource, sample: &mut Sample| {
            range.contains(&sample.unix_nanos) && keeps(event, resource, sample)
        };
        let mut visit = |part: &mut Profile| {
            let (start, end) = (part.span().start.max(range.start), part.span().end.min(range.end));
            (part.start_unix_nanos, part.duration_nanos) = (start, end.saturating_sub(start));
            visit(part)
        };
        let mut read_chunk = |bytes: &[u8], name: &dyn Fn() -> String| {
            let damaged = |error: stacktap_formats::ReadError| Error::Source(name(), error.to_string());
            let mut reader = ChunkReader::open(bytes).map_err(damaged)?;
            while let Some(part) = reader.next_part(&mut keeps).map_err(damaged)? {
                visit(part)?;
            }
            Ok(())
        };
        match self {
            Self::File(recording) => {
                if reaches_into(recording, range)? {
                    let Profile { samples, events, resources, .. } = &mut recording.profile;
                    samples.retain_mut(|sample| {
                        keeps(&events[sample.event as usize], &resources[sample.resource as usize], sample)
                    });
                    visit(&mut recording.profile)?;
                }
                Ok(())
            }
            Self::History(name, snapshot) => {
                let outcome = snapshot.each(range, |span, bytes| {
                    read_chunk(bytes, &|| format!("{name} {}", words::span(&span))).map_err(Stop::Visitor)
                });
                outcome.map_err(|stop| match stop {
                    Stop::History(error) => Error::Source(name.clone(), error.to_string()),
                    Stop::Visitor(error) => error,
                })
            }
            Self::Chunks(name, stream) => {
                let failed = |error: io::Error| match error.kind() {
                    io::ErrorKind::UnexpectedEof => {
                        Error::Source(name.clone(), "its answer was cut short".into())
                    }
                    _ => Error::Source(name.clone(), error.to_string()),
                };
                while let Some(bytes) = next_chunk(stream).map_err(failed)? {
                    read_chunk(&bytes, &|| name.clone())?;
                }
                Ok(())
            }
        }
    }
}

/// A file without times cannot be divided.
fn reaches_into(Recording { title, profile }: &Recording, range: &Range<u64>) -> Result<bool> {
    let span = profile.span();
    let (is_inside, is_outside) = (
        range.start <= span.start && span.end <= range.end,
        span.end <= range.start || range.end <= span.start,
    );
    let has_times = || profile.has_times() || profile.samples.iter().all(|sample| profile.is_level(sample));
    if *range == (0..u64::MAX) || (span.start > 0 && (is_inside || is_outside || has_times())) {
        return Ok(!is_outside);
    }
    Err(Error::Question(format!(
        "{title} does not say when each of its samples was taken, so no time can be chosen of it"
    )))
}

fn next_chunk(stream: &mut dyn Read) -> io::Result<Option<Vec<u8>>> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let length = u32::from_le_bytes(length);
    if length > MAX_CHUNK_BYTES {
        return Err(io::Error::other("it does not answer as stacktap does"));
    }
    let mut bytes = vec![0; length as usize];
    stream.read_exact(&mut bytes)?;
    Ok((length > 0).then_some(bytes))
}
