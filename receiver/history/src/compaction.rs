//! Merges the chunks of each five minutes, and then those of each hour.

use rusqlite::OptionalExtension;
use stacktap_formats::ReadError;
use stacktap_formats::chunk::{Chunk, ChunkReader, Effort, KEPT};
use stacktap_model::Merger;

use crate::database::signed;
use crate::store::insert;
use crate::{Limits, Result, Store};

const MINUTE: i64 = 60_000_000_000;
/// For each level, the time that one chunk of the next covers.
const PERIODS: [i64; 2] = [5 * MINUTE, 60 * MINUTE];
/// `top` reads the last minute again and again, which is cheap while its chunks are small.
const LEAST_AGE: i64 = 2 * MINUTE;
/// A merge takes no further chunk once it holds this much.
const MERGER_BYTES: usize = 16 << 20;

impl Store {
    /// Does one merge that is due at the time `now`, and says whether there was one.
    pub fn compact(&mut self, now: u64, limits: &Limits) -> Result<bool> {
        for (level, period) in (0..).zip(PERIODS) {
            let sql = "SELECT start FROM chunks WHERE level = ?1 AND start < ?2 ORDER BY start LIMIT 1";
            let end = (signed(now) - LEAST_AGE) / period * period;
            let oldest =
                self.connection.query_row(sql, (level, end), |row| row.get::<_, i64>(0)).optional()?;
            if let Some(oldest) = oldest {
                // A full disk would refuse the result, after every batch again.
                if !self.disk_has_room_for(0)? {
                    return Ok(false);
                }
                self.bound_log(limits)?;
                return self.merge(level, (oldest / period + 1) * period, limits);
            }
        }
        Ok(false)
    }

    /// Takes the oldest chunks of a level that start before `end`.
    fn merge(&mut self, level: u8, end: i64, limits: &Limits) -> Result<bool> {
        let sql = "SELECT id, length(bytes) FROM chunks WHERE level = ?1 AND start < ?2 ORDER BY start";
        let mut statement = self.connection.prepare(sql)?;
        let rows =
            statement.query_map((level, end), |row| Ok((row.get::<_, i64>(0)?, row.get::<_, u32>(1)?)))?;
        let rows = rows.collect::<rusqlite::Result<Vec<_>>>()?;
        drop(statement);

        let max_bytes = MERGER_BYTES.min(stacktap_memory::free_bytes() / 4);
        let (mut merger, mut merged, mut stored_bytes) = (Merger::new(KEPT), Vec::new(), 0);
        for &(id, length) in &rows {
            stored_bytes += u64::from(length);
            // Decoded, a chunk takes some ten times its size.
            if stored_bytes > limits.log_bytes() / 4 || merger.size_bytes() + 8 * length as usize > max_bytes
            {
                break;
            }
            let bytes: Vec<u8> =
                self.connection
                    .query_row("SELECT bytes FROM chunks WHERE id = ?1", [id], |row| row.get(0))?;
            if add(&mut merger, &bytes).is_err() {
                return self.pass_on(id);
            }
            merged.push(id);
        }
        if merged.len() < 2 {
            return self.pass_on(rows[0].0);
        }
        let chunk = Chunk::of_merged(merger, Effort::Thorough);
        if !self.disk_has_room_for(chunk.bytes.len() as u64)? {
            return Ok(false);
        }
        let transaction = self.connection.transaction()?;
        merged
            .iter()
            .try_for_each(|id| transaction.execute("DELETE FROM chunks WHERE id = ?1", [id]).map(drop))?;
        insert(&transaction, &chunk, level + 1)?;
        transaction.commit()?;
        Ok(true)
    }

    /// Leaves a chunk as it is, because it is alone, large or damaged.
    fn pass_on(&self, id: i64) -> Result<bool> {
        self.connection.execute("UPDATE chunks SET level = level + 1 WHERE id = ?1", [id])?;
        Ok(true)
    }
}

fn add(merger: &mut Merger, bytes: &[u8]) -> std::result::Result<(), ReadError> {
    let mut reader = ChunkReader::open(bytes)?;
    while let Some(part) = reader.next_part(|_, _, _| true)? {
        merger.add(part);
    }
    Ok(())
}
