//! The history as it was at one moment.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use rusqlite::{Connection, OpenFlags};
use stacktap_formats::chunk::Chunk;

use crate::database::{self, FILE, signed};
use crate::{Error, Result};

/// The time that a batch may take from its end to the disk.
const DELAY_NANOS: i64 = 5_000_000_000;

pub struct Snapshot {
    /// Inside a transaction.
    disk: Option<Connection>,
    memory: Vec<Arc<Chunk>>,
}

/// What the chunks that reach into a range hold together.
#[derive(Debug, PartialEq)]
pub struct Extent {
    pub span: Range<u64>,
    pub samples: u64,
}

impl Snapshot {
    pub fn open(directory: &Path) -> Result<Self> {
        match directory.join(FILE).metadata() {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Err(Error::Missing),
            Err(error) => return Err(error.into()),
            Ok(status) if !status.is_file() => return Err(Error::Foreign),
            Ok(_) => {}
        }
        let connection = database::connect(directory, OpenFlags::SQLITE_OPEN_READ_ONLY)?;
        connection.execute_batch("BEGIN")?;
        database::check(&connection)?;
        Ok(Self { disk: Some(connection), memory: Vec::new() })
    }

    pub fn in_memory(chunks: Vec<Arc<Chunk>>) -> Self {
        Self { disk: None, memory: chunks }
    }

    pub(crate) fn followed_by(self, memory: Vec<Arc<Chunk>>) -> Self {
        Self { memory, ..self }
    }

    fn memory_in(&self, range: &Range<u64>) -> impl Iterator<Item = &Arc<Chunk>> {
        self.memory.iter().filter(|chunk| chunk.span.start < range.end && chunk.span.end > range.start)
    }

    /// `None` if there is no chunk.
    pub fn extent(&self, range: &Range<u64>) -> Result<Option<Extent>> {
        let sql = "SELECT min(start), max(end), sum(samples) FROM chunks WHERE start < ?2 AND end > ?1";
        let on_disk = self.disk.as_ref().map(|disk| {
            disk.query_row(sql, [range.start, range.end].map(signed), |row| {
                let number = |column| {
                    row.get::<_, Option<i64>>(column).map(|number| number.map(|number| number as u64))
                };
                Ok(number(0)?.zip(number(1)?).zip(number(2)?))
            })
        });
        let on_disk = on_disk
            .transpose()?
            .flatten()
            .map(|((start, end), samples)| Extent { span: start..end, samples });
        let in_memory =
            self.memory_in(range).map(|chunk| Extent { span: chunk.span.clone(), samples: chunk.samples });
        Ok(on_disk.into_iter().chain(in_memory).reduce(|a, b| Extent {
            span: a.span.start.min(b.span.start)..a.span.end.max(b.span.end),
            samples: a.samples.saturating_add(b.samples),
        }))
    }

    /// The end of what is on disk, if the next chunk should have followed by the time `now`.
    pub fn silent_since(&self, now: u64) -> Result<Option<u64>> {
        let Some(disk) = &self.disk else { return Ok(None) };
        // The agent's interval is taken from several chunks, since a reload cuts one short.
        let sql = "SELECT CASE WHEN max(end) + max(end - start) < ?1 THEN max(end) END
            FROM (SELECT start, end FROM chunks ORDER BY start DESC LIMIT 3)";
        let end: Option<i64> = disk.query_row(sql, [signed(now) - DELAY_NANOS], |row| row.get(0))?;
        Ok(end.map(|end| end as u64))
    }

    /// Visits the span and the bytes of each chunk that reaches into the range, the oldest first.
    pub fn each<E: From<Error>>(
        &self,
        range: &Range<u64>,
        mut visit: impl FnMut(Range<u64>, &[u8]) -> std::result::Result<(), E>,
    ) -> std::result::Result<(), E> {
        if let Some(disk) = &self.disk {
            let sql = "SELECT start, end, bytes FROM chunks WHERE start < ?2 AND end > ?1 ORDER BY start";
            let mut statement = disk.prepare(sql).map_err(Error::from)?;
            let mut rows = statement.query([range.start, range.end].map(signed)).map_err(Error::from)?;
            while let Some(row) = rows.next().map_err(Error::from)? {
                let time = |column| row.get::<_, i64>(column).map(|time| time as u64).map_err(Error::from);
                let bytes = row.get_ref_unwrap(2).as_blob().map_err(|_| Error::Foreign)?;
                visit(time(0)?..time(1)?, bytes)?;
            }
        }
        self.memory_in(range).try_for_each(|chunk| visit(chunk.span.clone(), &chunk.bytes))
    }
}
